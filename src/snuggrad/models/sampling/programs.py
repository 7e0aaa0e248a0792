"""The programs of sampling. Each serves every value of the options, and any number of rows."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import snuggrad as sg
from snuggrad.core.dtypes import DType
from snuggrad.frontend.base.context import promise_valid_indices
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.graph import build
from snuggrad.models.sampling.options import MAX_LOGPROBS
from snuggrad.models.sampling.schema import mask_words

# A row's tape has its settings for the graph's `Draw`, and a queue. Each choice takes a uniform
# number from the queue's front, and puts its token at the back, where float32 holds any id exactly.
# So the host uploads once for many choices, and one read fetches all their tokens.
SETTINGS, TURNS = 4, 60
BROKEN = -1  # on the tape, in place of a token, where the scores are not finite


def greedy(scores: sg.Tensor, tape: sg.Tensor) -> tuple[sg.Tensor, sg.Tensor]:
    return _advanced(tape, sg.where(sg.isfinite(scores.max(1)), scores.argmax(1), BROKEN))


def draw(scores: sg.Tensor, tape: sg.Tensor) -> tuple[sg.Tensor, sg.Tensor]:
    return _advanced(tape, wrap(build.draw(node_of(scores), node_of(tape[:, : SETTINGS + 1]))))


def _advanced(tape: sg.Tensor, chosen: sg.Tensor) -> tuple[sg.Tensor, sg.Tensor]:
    parts = tape[:, :SETTINGS], tape[:, SETTINGS + 1 :], chosen[:, None].astype(sg.float32)
    return sg.maximum(chosen, 0), sg.concat(parts, 1)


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
    rows, length = scores.shape
    chunk = max(1 << (length // MAX_LOGPROBS).bit_length() // 2, 1)  # as many chunks as candidates
    chunks = -(-length // chunk)
    padded = sg.nn.functional.pad(scores, (0, chunks * chunk - length), value=-math.inf)
    peaks = padded.reshape(rows, chunks, chunk).max(2)
    # The n likeliest tokens lie in the n chunks that have the highest peaks.
    best = _largest(peaks, sg.arange(chunks, device=scores.device)[None])
    candidates = best[:, :, None] * chunk + sg.arange(chunk, device=scores.device)
    candidates = candidates.reshape(rows, best.shape[1] * chunk)
    likeliest = _largest(sg.take_along_axis(padded, candidates), candidates)
    ids, top = sg.concat([tokens[:, None], likeliest], 1), peaks.max(1, keepdims=True)
    total = sg.exp(scores - top).sum(1, keepdims=True)
    values = sg.take_along_axis(padded, ids) - top - sg.log(total)
    return sg.stack([ids.astype(sg.float32), values], 2)


def _largest(values: sg.Tensor, ids: sg.Tensor) -> sg.Tensor:
    """The ids of each row's largest values, the lower id first in a tie. Each counts its rank."""
    ids = ids.astype(sg.int32)
    own, other = values[:, :, None], values[:, None, :]
    is_ahead = (other > own) | ((other == own) & (ids[:, None, :] < ids[:, :, None]))
    ranks = is_ahead.sum(2, dtype=sg.int32)
    places = sg.arange(min(MAX_LOGPROBS, values.shape[1]), dtype=sg.int32, device=values.device)
    return (
        sg.where(ranks[:, None, :] == places[:, None], ids[:, None, :], 0).max(2).astype(sg.int64)
    )


class Programs:
    """The functions above under `jit`. The name of an argument says what it holds."""

    def __init__(self, vocabulary: int, device: str, max_batch: int) -> None:
        def spec(dtype: DType, *shape: int) -> sg.Spec:
            return sg.Spec(shape, dtype, device)

        by_row = {
            "scores": spec(sg.float32, max_batch, vocabulary),
            "tape": spec(sg.float32, max_batch, SETTINGS + TURNS),
            "tokens": spec(sg.int64, max_batch),
            "slots": spec(sg.int64, max_batch),
            "penalties": spec(sg.float32, max_batch, 3),
            "masks": spec(sg.uint32, max_batch, mask_words(vocabulary)),
        }
        self._largest: dict[str, Any] = by_row | {
            "counts": spec(sg.int32, max_batch, vocabulary),
            "biases": spec(sg.float32, max_batch, vocabulary),
            "own_counts": spec(sg.int32, vocabulary),
            "own_biases": spec(sg.float32, vocabulary),
            "slot": 0,
        }
        self._dynamic: dict[str, Any] = {}
        if max_batch > 1:
            rows, slot = sg.Dim("rows", min=1, max=max_batch), sg.Dim("slot", max=max_batch - 1)
            self._dynamic = {name: {0: rows} for name in by_row} | {"slot": slot}
        self.greedy, self.draw = self._jit(greedy), self._jit(draw)
        self.adjust, self.count = self._jit(adjust), self._jit(count)
        self.fill_slot, self.constrain = self._jit(fill_slot), self._jit(constrain)
        self.logprobs = self._jit(logprobs)

    def largest_arguments(self, program: Any) -> list[Any]:
        return [self._largest[name] for name in inspect.signature(program).parameters]

    def _jit(self, function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def promised(*arguments: Any) -> Any:
            promise_valid_indices()
            return function(*arguments)

        names = inspect.signature(function).parameters
        dynamic = {name: x for name, x in self._dynamic.items() if name in names}
        # A search would time them on noise, and the draw's time depends on its data.
        return sg.jit(promised, dynamic=dynamic, tune=0, offload=False)


def device_bytes(vocabulary: int, max_batch: int, unread: int) -> int:
    """A bound on all that the programs take besides the logits, with so many unread choices."""
    scores = 4 * vocabulary
    # The counts and biases, and the scores after `adjust` and after `constrain`.
    each_row = 4 * scores + 4 * mask_words(vocabulary)
    each_row += 8192 + 32 * math.isqrt(MAX_LOGPROBS * vocabulary)  # the arena
    each_row += unread * (4 * (SETTINGS + TURNS) + 8 * (1 + MAX_LOGPROBS) + 32)
    padding = (5 * unread + 32) * 1024  # each small block is aligned
    return (max_batch * each_row + padding) * 9 // 8  # a block that is reused may be larger
