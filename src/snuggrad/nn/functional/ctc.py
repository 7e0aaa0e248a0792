"""Connectionist temporal classification: the forward algorithm, as one scan over the frames."""

from __future__ import annotations

import math
from collections.abc import Sequence

from snuggrad.core.errors import InputError, ShapeError
from snuggrad.core.index import high, minimum
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.sizes import as_size
from snuggrad.frontend.control_flow import scan
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.functional.dense import check_ids, checked_ids
from snuggrad.nn.functional.losses import reduced
from snuggrad.nn.functional.precision import widened

Lengths = Tensor | Sequence[int] | int
_IMPOSSIBLE = -1e30  # stands for the logarithm of zero, whose gradients would be NaN


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """For `log_probs` of (frames, batch, classes). The batch may be left out.

    `targets` is (batch, labels) with any padding, or a vector of all targets one after another.
    "mean" divides each loss by the length of its target first. A target that does not fit its
    frames has no gradient, and an infinite loss, or zero with `zero_infinity`.
    """
    check_ids(targets, "ctc_loss")
    if log_probs.ndim not in (2, 3) or targets.ndim not in (1, 2):
        raise ShapeError(
            "ctc_loss takes log_probs of (frames, batch, classes) and targets of one or two axes, "
            f"not the shapes {log_probs.shape} and {targets.shape}."
        )
    x = widened(log_probs if log_probs.ndim == 3 else log_probs[:, None])
    if not 0 <= blank < x.shape[2]:
        raise InputError(f"blank is {blank}, but there are {x.shape[2]} classes.")
    frames = checked_ids(as_lengths(input_lengths, x), x.shape[0] + 1)
    lengths = checked_ids(as_lengths(target_lengths, x), targets.shape[-1] + 1)
    labels = _padded(targets, lengths, blank, x.shape[0])
    likelihood = _log_likelihood(x, checked_ids(labels, x.shape[2]), frames, lengths, blank)
    is_impossible = (likelihood < _IMPOSSIBLE / 2) | (lengths > frames)
    losses = xp.where(is_impossible, 0 if zero_infinity else math.inf, -likelihood)
    if reduction == "mean":
        losses = losses / xp.maximum(lengths, 1).astype(losses.dtype)
    return reduced(losses.reshape(log_probs.shape[1:-1]), reduction, log_probs)


def as_lengths(lengths: Lengths, x: Tensor) -> Tensor:
    """One for each example of `x`, which is (frames, batch, classes)."""
    vector = xp.asarray(lengths, device=x.device).reshape(-1)
    check_ids(vector, "ctc_loss")
    if vector.shape != x.shape[1:2]:
        raise ShapeError(f"A batch of {x.shape[1]} cannot take {vector.size} lengths.")
    return vector


def _padded(targets: Tensor, lengths: Tensor, blank: int, frames: int) -> Tensor:
    """A row for each target, which is filled up with blanks."""
    if targets.ndim == 2:
        if targets.shape[:1] != lengths.shape:
            raise ShapeError(f"A batch of {lengths.size} cannot take targets of {targets.shape}.")
        places = xp.arange(targets.shape[1], device=targets.device)
        return xp.where(places < lengths[:, None], targets, blank)
    longest = high(minimum(as_size(targets.size), as_size(frames)))  # a longer one cannot fit
    places = xp.arange(longest, device=targets.device)
    starts = xp.cumulative_sum(lengths) - lengths
    places = xp.where(places < lengths[:, None], starts[:, None] + places + 1, 0)
    return xp.pad(targets, (1, 0), constant_values=blank)[places]


def _log_likelihood(
    x: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """The states of an alignment are the labels, with a blank before, between and after them."""
    states = xp.stack([xp.full_like(labels, blank), labels], -1)
    states = states.reshape(labels.shape[0], 2 * labels.shape[1])
    states = xp.pad(states, [(0, 0), (0, 1)], constant_values=blank)
    places = xp.arange(states.shape[1], device=x.device)
    may_skip = (places % 2 == 1) & (states != _shifted(states, 2, blank))
    emissions = xp.maximum(xp.take_along_axis(x, states[None], 2), _IMPOSSIBLE)
    is_heard = xp.arange(x.shape[0], device=x.device)[:, None, None] < frames[:, None]

    def step(alpha: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        skipping = xp.where(may_skip, _shifted(alpha, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        following = _log_sum(alpha, _shifted(alpha, 1, _IMPOSSIBLE), skipping) + frame[0]
        return xp.where(frame[1], following, alpha), None

    start = xp.where(places == 0, xp.zeros_like(states, dtype=x.dtype), _IMPOSSIBLE)
    alpha, _ = scan(step, start, (xp.where(is_heard, emissions, 0), is_heard))
    ends = (xp.where(places == 2 * lengths[:, None] - n, alpha, _IMPOSSIBLE) for n in (0, 1))
    return _log_sum(*(end.max(1) for end in ends))


def _shifted(x: Tensor, distance: int, fill: float) -> Tensor:
    return xp.pad(x, [(0, 0), (distance, 0)], constant_values=fill)[:, : x.shape[1]]


def _log_sum(first: Tensor, *others: Tensor) -> Tensor:
    """Unlike those of `logsumexp`, its gradients add up to one however large the terms are."""
    top = first.detach()
    for x in others:
        top = xp.maximum(top, x.detach())
    return top + sum(((x - top).exp() for x in others), (first - top).exp()).log()
