"""Operators along whole axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.frontend.base.sizes import as_axes
from snuggrad.nn import functional as F
from snuggrad.onnx.rules import integer_math
from snuggrad.onnx.table import rule

Axes = tuple[int, ...]


def _extreme(x: Tensor, axes: Axes, is_max: bool) -> Tensor:
    if x.dtype is sg.bool:
        return (sg.any if is_max else sg.all)(x, axes, keepdims=True)
    if any(isinstance(x.shape[axis], int) and x.shape[axis] == 0 for axis in axes):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return sg.full(shape, x.dtype.lowest if is_max else x.dtype.highest, dtype=x.dtype)
    return (sg.max if is_max else sg.min)(x, axes, keepdims=True)


def _sum(x: Tensor, axes: Axes) -> Tensor:
    return sg.sum(x, axes, keepdims=True)


def _real(x: Tensor) -> Tensor:
    if x.dtype.is_float:
        return x
    return x.astype(sg.float64 if integer_math.has_float64(x) else sg.float32)


def _is_real(x: Tensor) -> bool:
    """Whether `_real` keeps all the digits that matter."""
    return x.dtype.is_float or integer_math.has_float64(x)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    return sg.mean(_real(x), axes, keepdims=True) if _is_real(x) else integer_math.mean(x, axes)


def _norm(x: Tensor, axes: Axes) -> Tensor:
    return sg.sqrt(_sum(_real(x) ** 2, axes)) if _is_real(x) else integer_math.norm(x, axes)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    if _is_real(x):
        return sg.logsumexp(_real(x), axes, keepdims=True)
    return integer_math.log_sum_exp(x, _extreme(x, axes, True), axes)


def _reduction(name: str, combine: Callable[[Tensor, Axes], Tensor]) -> None:
    @rule(name, host="axes")
    def reduce(
        x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        axes = as_axes(axes or (() if noop_with_empty_axes else None), x.ndim)
        result = combine(x.astype(x.dtype.computed_as), axes).astype(x.dtype)
        return result if keepdims else sg.squeeze(result, axes)


_reduction("ReduceSum", _sum)
_reduction("ReduceMax", lambda x, axes: _extreme(x, axes, True))
_reduction("ReduceMin", lambda x, axes: _extreme(x, axes, False))
_reduction("ReduceMean", _mean)
_reduction("ReduceProd", lambda x, axes: sg.prod(x, axes, keepdims=True))
_reduction("ReduceL1", lambda x, axes: _sum(sg.abs(x), axes))
_reduction("ReduceL2", _norm)
_reduction("ReduceSumSquare", lambda x, axes: _sum(x * x, axes))
_reduction("ReduceLogSum", lambda x, axes: sg.log(_sum(_real(x), axes)))
_reduction("ReduceLogSumExp", _log_sum_exp)


def _position(name: str, find: Callable[..., Tensor]) -> None:
    @rule(name)
    def position(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(sg.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))


_position("ArgMax", sg.argmax)
_position("ArgMin", sg.argmin)


def _running(name: str, accumulate: Callable[..., Tensor]) -> None:
    @rule(name, host="axis")
    def running(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = axis[0] if isinstance(axis, list) else axis
        y = sg.moveaxis(sg.flip(x, axis) if reverse else x, axis, -1)
        y = accumulate(y, axis=-1, include_initial=bool(exclusive))[..., : x.shape[axis]]
        y = sg.moveaxis(y, -1, axis).astype(x.dtype)
        return sg.flip(y, axis) if reverse else y


_running("CumSum", sg.cumulative_sum)
_running("CumProd", sg.cumulative_prod)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    x = sg.moveaxis(x, axis, -1)
    is_first = sg.argmax(x, -1, keepdims=True) == sg.arange(x.shape[-1])
    return sg.moveaxis(is_first.astype(x.dtype), -1, axis)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The largest term is kept out of the sum, or a probability near 1 would round to it."""
    shifted = (wide := x.astype(x.dtype.computed_as)) - sg.max(wide, axis, keepdims=True)
    rest = sg.sum(sg.where(shifted == 0, 0, sg.exp(shifted)), axis, keepdims=True)
    ties = sg.count_nonzero(shifted == 0, axis, keepdims=True) - 1
    return (shifted - sg.log1p(rest + ties)).astype(x.dtype)


def _normalizer(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    rule(name, since=13)(lambda x, axis=-1: function(x, axis))

    @rule(name)
    def over_all_later_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        return function(sg.flatten(x, axis), -1).reshape(x.shape)


_normalizer("Softmax", F.softmax)
_normalizer("LogSoftmax", _log_softmax)
_normalizer("Hardmax", _hardmax)
