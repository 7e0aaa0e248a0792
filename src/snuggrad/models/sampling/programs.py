"""The programs of sampling. Each serves every value of the options, and any number of rows."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import snuggrad as sg
from snuggrad.frontend.base.context import promise_valid_indices
from snuggrad.models.sampling.options import MAX_LOGPROBS
from snuggrad.models.sampling.schema import mask_words

TURNS = 32  # choices that one upload of options and uniform numbers serves
BROKEN = -1  # in the log, in place of a token, where the scores are not finite
SETTINGS = 4  # the columns before a row's uniform numbers: 1 / temperature, top_k, top_p, min_p


def greedy(scores: sg.Tensor, log: sg.Tensor, turn: int) -> sg.Tensor:
    return _logged(sg.where(sg.isfinite(scores.max(1)), scores.argmax(1), BROKEN), log, turn)


def draw(scores: sg.Tensor, table: sg.Tensor, log: sg.Tensor, turn: int) -> sg.Tensor:
    scale, top_k, top_p, min_p = (table[:, n : n + 1] for n in range(SETTINGS))
    uniform, top = table[:, SETTINGS + turn][:, None], scores.max(1, keepdims=True)
    order = sg.argsort(scores, descending=True)
    least = sg.take_along_axis(scores, sg.take_along_axis(order, top_k.astype(sg.int64) - 1))
    order = sg.where(top_p < 1, order, sg.arange(scores.shape[1], device=scores.device))
    ordered = sg.take_along_axis(scores, order)
    weights = sg.where(ordered >= least, sg.exp((ordered - top) * scale), 0)
    totals = sg.cumulative_sum(weights, 1, include_initial=True)
    is_kept = (totals[:, :-1] < top_p * totals[:, -1:]) | (totals[:, :-1] == 0) | (top_p >= 1)
    weights = sg.where(is_kept & (weights >= min_p), weights, 0)
    totals = sg.cumulative_sum(weights, 1)
    place = ((totals >= uniform * totals[:, -1:]) & (weights > 0)).argmax(1, keepdims=True)
    return _logged(
        sg.where(sg.isfinite(top), sg.take_along_axis(order, place), BROKEN)[:, 0], log, turn
    )


def _logged(chosen: sg.Tensor, log: sg.Tensor, turn: int) -> sg.Tensor:
    """The log lets the host fetch the tokens of many turns at once."""
    log[:, turn] = chosen
    return sg.maximum(chosen, 0)


def adjust(
    scores: sg.Tensor, slots: sg.Tensor, penalties: sg.Tensor, counts: sg.Tensor, biases: sg.Tensor
) -> sg.Tensor:
    """`counts` has twice a token's count in the reply, and one more if it is in the prompt."""
    repetition, presence, frequency = (penalties[:, n : n + 1] for n in range(3))
    own = sg.maximum(slots, 0)
    marks, biased = counts[own], scores + biases[own]
    repeated = sg.where(biased < 0, biased * repetition, biased / repetition)
    times = (marks >> 1).astype(sg.float32)
    adjusted = sg.where(marks > 0, repeated, biased) - frequency * times - presence * (marks > 1)
    return sg.where(slots[:, None] >= 0, adjusted, scores)


def count(tokens: sg.Tensor, slots: sg.Tensor, counts: sg.Tensor) -> None:
    places = sg.maximum(slots, 0) * counts.shape[1] + tokens
    amounts = 2 * (slots >= 0).astype(counts.dtype)
    counts[...] = sg.index_add(counts.reshape(-1), 0, places, amounts).reshape(counts.shape)


def fill_slot(
    own_counts: sg.Tensor, own_biases: sg.Tensor, counts: sg.Tensor, biases: sg.Tensor, slot: int
) -> None:
    counts[slot], biases[slot] = own_counts, own_biases


def constrain(scores: sg.Tensor, masks: sg.Tensor) -> sg.Tensor:
    bits = masks[:, :, None] >> sg.arange(32, dtype=sg.uint32, device=masks.device) & 1
    is_allowed = bits.reshape(masks.shape[0], 32 * masks.shape[1])[:, : scores.shape[1]] != 0
    return sg.where(is_allowed, scores, -math.inf)


def logprobs(scores: sg.Tensor, tokens: sg.Tensor) -> sg.Tensor:
    """Pairs of an id and its log-probability: the token's, and then the likeliest ones'.

    The ids of a vocabulary are exact in float32.
    """
    likeliest = sg.topk(scores, min(MAX_LOGPROBS, scores.shape[1])).indices
    ids = sg.concat([tokens[:, None], likeliest], 1)
    shifted = scores - scores.max(1, keepdims=True)
    values = sg.take_along_axis(shifted, ids) - sg.log(sg.exp(shifted).sum(1, keepdims=True))
    return sg.stack([ids.astype(sg.float32), values], 2)


class Programs:
    """The functions above under `jit`, and the sizes of their arguments, by name."""

    def __init__(self, vocabulary: int, device: str, max_batch: int) -> None:
        def spec(dtype: Any, *shape: int) -> sg.Spec:
            return sg.Spec(shape, dtype, device)

        by_row = {
            "scores": spec(sg.float32, max_batch, vocabulary),
            "table": spec(sg.float32, max_batch, SETTINGS + TURNS),
            "log": spec(sg.int64, max_batch, TURNS),
            "tokens": spec(sg.int64, max_batch),
            "slots": spec(sg.int64, max_batch),
            "penalties": spec(sg.float32, max_batch, 3),
            "masks": spec(sg.uint32, max_batch, mask_words(vocabulary)),
        }
        self.specs: dict[str, Any] = by_row | {
            "counts": spec(sg.int32, max_batch, vocabulary),
            "biases": spec(sg.float32, max_batch, vocabulary),
            "own_counts": spec(sg.int32, vocabulary),
            "own_biases": spec(sg.float32, vocabulary),
            "turn": 0,
            "slot": 0,
        }
        self._dynamic: dict[str, Any] = {"turn": sg.Dim("turn", max=TURNS - 1)}
        if max_batch > 1:
            self._dynamic |= {key: {0: sg.Dim("rows", min=1, max=max_batch)} for key in by_row}
            self._dynamic["slot"] = sg.Dim("slot", max=max_batch - 1)
        self.greedy, self.draw = self._jit(greedy), self._jit(draw)
        self.adjust, self.count = self._jit(adjust), self._jit(count)
        self.fill_slot, self.constrain = self._jit(fill_slot), self._jit(constrain)
        self.logprobs = self._jit(logprobs)

    def largest_arguments(self, program: Any) -> list[Any]:
        return [self.specs[name] for name in inspect.signature(program).parameters]

    def _jit(self, function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def promised(*arguments: Any) -> Any:
            promise_valid_indices()
            return function(*arguments)

        names = inspect.signature(function).parameters
        dynamic = {name: x for name, x in self._dynamic.items() if name in names}
        return sg.jit(promised, dynamic=dynamic, tune=0, offload=False)
