"""Losses, which stay whole for their checks and for their gradients at the edges."""

from __future__ import annotations

import math
from typing import Any

from snuggrad.nn.functional.ctc import as_lengths
from snuggrad.nn.functional.dense import checked_ids
from snuggrad.pytorch.rules.common import F, Rule, checked, differentiable, unsigned, widely, xp

_REDUCTIONS = "none", "mean", "sum"


def _reduced(losses: Any, how: int) -> Any:
    return (losses, losses.mean(), losses.sum())[how]


def _cross_entropy(x: Any, y: Any, weight: Any, how: int, ignored: int, smoothing: float) -> Any:
    return F.cross_entropy(
        x, y, weight, ignore_index=ignored, reduction=_REDUCTIONS[how], label_smoothing=smoothing
    )


def _nll(x: Any, y: Any, weight: Any, how: int, ignored: int) -> Any:
    y = y.reshape(()) if x.ndim == 1 else y
    loss = F.nll_loss(x, y, weight, ignore_index=ignored, reduction=_REDUCTIONS[how])
    if how == 0 and x.ndim > 1:
        return loss, xp.zeros(())
    weights = 1.0 if weight is None else widely(weight)[xp.where(y == ignored, 0, y)]
    return loss, xp.where(y == ignored, 0.0, weights).sum()


def _binary(x: Any, y: Any, weight: Any, how: int) -> Any:
    y = y.reshape(x.shape)
    x = checked(x, (x >= 0) & (x <= 1) & (y >= 0) & (y <= 1))
    return F.binary_cross_entropy(x, y, weight, reduction=_REDUCTIONS[how])


def _hinge(x: Any) -> Any:
    return xp.where(x > 0, x, 0)


def _as_rows(x: Any) -> Any:
    return x if x.ndim == 2 else x.reshape(1, -1)


def _multi_margin(x: Any, y: Any, p: int, margin: float, weight: Any, how: int) -> Any:
    rows = _as_rows(widely(x))
    labels = unsigned(y.reshape(-1, 1))
    excess = margin - xp.take_along_axis(rows, labels, 1) + rows
    is_label = xp.arange(rows.shape[1]) == y.reshape(-1, 1)
    losses = _hinge(xp.where(is_label, 0, excess))
    losses = (losses if p == 1 else losses * losses).mean(1)
    losses = losses if weight is None else losses * weight[labels[:, 0]]
    return _reduced(losses if x.ndim == 2 else losses.reshape(()), how)


def _multilabel_margin(x: Any, y: Any, how: int) -> Any:
    """The labels of a row end at its first -1."""
    rows, labels = _as_rows(widely(x)), _as_rows(y)
    classes = rows.shape[1]
    labels = checked_ids(labels + 1, classes + 1) - 1
    counts = xp.cumulative_sum(labels < 0, 1) == 0
    labels = xp.where(counts, labels, 0)
    is_label = xp.any((labels[..., None] == xp.arange(classes)) & counts[..., None], 1)
    excess = 1 - xp.take_along_axis(rows, labels, 1)[..., None] + rows[:, None]
    losses = _hinge(xp.where(counts[..., None] & ~is_label[:, None], excess, 0)).sum(1).mean(1)
    return _reduced(losses if x.ndim == 2 else losses.reshape(()), how)


def _ctc_gradient(g: Any, _: Any, x: Any, is_counted: Any) -> Any:
    return xp.where(is_counted[..., None], g[:, None] * xp.exp(x), 0), None


def _ctc(x: Any, y: Any, frames: Any, lengths: Any, blank: int, how: int, zeroes: bool) -> Any:
    """PyTorch adds the probabilities to the gradient, which a `log_softmax` takes off again."""
    whole = widely(x if x.ndim == 3 else x[:, None])
    frames, lengths = as_lengths(frames, whole), as_lengths(lengths, whole)
    losses = F.ctc_loss(whole, y, frames, lengths, blank, "none")
    is_counted = (xp.arange(x.shape[0])[:, None] < frames) & (losses != math.inf)
    losses = losses + differentiable(_ctc_gradient)(lambda *_: xp.zeros_like(losses))(
        whole, is_counted
    )
    losses = xp.where(losses == math.inf, 0, losses) if zeroes else losses
    losses = losses / xp.maximum(lengths, 1) if _REDUCTIONS[how] == "mean" else losses
    return _reduced(losses.reshape(x.shape[1:-1]), how)


RULES: dict[str, Rule] = {
    "cross_entropy_loss": _cross_entropy,
    "nll_loss_forward nll_loss2d_forward": _nll,
    "binary_cross_entropy": _binary,
    "binary_cross_entropy_with_logits": lambda x, y, weight, positive, how: (
        F.binary_cross_entropy_with_logits(
            x, y, weight, reduction=_REDUCTIONS[how], pos_weight=positive
        )
    ),
    "huber_loss": lambda x, y, how, delta: F.huber_loss(
        *xp.broadcast_arrays(x, y), _REDUCTIONS[how], delta
    ),
    "smooth_l1_loss": lambda x, y, how, beta: F.smooth_l1_loss(
        *xp.broadcast_arrays(x, y), reduction=_REDUCTIONS[how], beta=beta
    ),
    "snuggrad.multi_margin_loss": _multi_margin,
    "snuggrad.multilabel_margin_loss": _multilabel_margin,
    "ctc_loss.IntList ctc_loss.Tensor snuggrad.ctc_loss": _ctc,
}
