"""Operators along whole axes."""

from __future__ import annotations

import math
from typing import Any

from snuggrad.nn.functional.precision import widened
from snuggrad.pytorch.rules.common import (
    Rule,
    power,
    xp,
)


def _axes(x: Any, axes: Any) -> Any:
    return None if axes == () or not x.ndim else axes


def _reduction(function: Rule) -> Rule:
    return lambda x, axes=None, keep=False: function(x, _axes(x, axes), keepdims=keep)


def _typed_reduction(function: Rule) -> Rule:
    def rule(x: Any, axes: Any = None, keep: bool = False, *, dtype: Any) -> Any:
        return function(x.astype(dtype), _axes(x, axes), keepdims=keep)

    return rule


def _variance(x: Any, axes: Any, *, correction: Any, keepdim: bool) -> Any:
    correction = 1 if correction is None else correction
    return xp.var(x, _axes(x, axes), correction=correction, keepdims=keepdim)


def _extreme(find: Rule) -> Rule:
    """The value is looked up, so that among equals only one gets the gradient."""

    def rule(x: Any, axis: int, keep: bool) -> Any:
        where = find(x, axis, keepdims=True)
        return [y if keep else y.squeeze(axis) for y in (xp.take_along_axis(x, where, axis), where)]

    return rule


def _norm(x: Any, p: float, axes: Any, keep: bool) -> Any:
    size = abs(widened(x))
    if math.isinf(p):
        return (xp.max if p > 0 else xp.min)(size, axes, keepdims=keep)
    if p in (0, 1):
        return xp.sum(size if p else size != 0, axes, keepdims=keep)
    total = xp.sum(power(size, p), axes, keepdims=keep)
    # The root has no slope at zero, where PyTorch's gradient is zero.
    return xp.where(total == 0, 0, xp.where(total == 0, 1, total) ** (1 / p))


def _sort(x: Any, axis: int, descending: bool) -> Any:
    order = xp.argsort(x, axis, descending=descending)
    return xp.take_along_axis(x, order, axis), order


RULES: dict[str, Rule] = {
    "sum.dim_IntList": _typed_reduction(xp.sum),
    "mean mean.dim": _typed_reduction(xp.mean),
    "prod prod.dim_int": _typed_reduction(xp.prod),
    "amax max": _reduction(xp.max),
    "amin min": _reduction(xp.min),
    "argmax": _reduction(xp.argmax),
    "argmin": _reduction(xp.argmin),
    "any any.dim any.dims": lambda x, axes=None, keep=False: xp.any(x, axes, keepdims=keep),
    "max.dim": _extreme(xp.argmax),
    "min.dim": _extreme(xp.argmin),
    "var.correction": _variance,
    "cumsum": lambda x, axis, *, dtype: xp.cumulative_sum(x.astype(dtype), axis),
    "cumprod": lambda x, axis, *, dtype: xp.cumulative_prod(x.astype(dtype), axis),
    "sort": _sort,
    "sort.stable": lambda x, *, dim, descending: _sort(x, dim, descending),
    "topk": lambda x, k, axis, largest: xp.topk(x, k, axis, largest=largest),
    "linalg_vector_norm": lambda x, p, axes, keep: _norm(x, p, _axes(x, axes), keep),
}
