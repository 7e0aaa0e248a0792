"""Operators along whole axes."""

from __future__ import annotations

from typing import Any

from snuggrad.frontend.ops.norms import root
from snuggrad.pytorch.rules.common import (
    Rule,
    along_axis,
    differentiable,
    is_size,
    widely,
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


def _deviation(x: Any, axes: Any, *, correction: Any, keepdim: bool) -> Any:
    """The mean of a constant row may be rounded, and the root would blow that error up."""
    x, axes = widely(x), _axes(x, axes)
    if not is_size(x.size, 0):
        x = x - xp.max(x.detach(), axes, keepdims=True)
    return xp.std(x, axes, correction=1 if correction is None else correction, keepdims=keepdim)


def _with_axes(reduced: Any, x: Any, axes: Any) -> Any:
    """The result of a reduction of `x`, with the reduced axes back."""
    gone = range(x.ndim) if axes is None else [axis % x.ndim for axis in axes]
    return reduced.reshape([1 if n in gone else size for n, size in enumerate(x.shape)])


def _sharing_ties(find: Rule) -> Rule:
    """Equals share the gradient evenly, also over axes that are reduced one after another."""

    def gradient(g: Any, best: Any, x: Any, axes: Any, keepdims: bool) -> Any:
        is_best = (x == _with_axes(best, x, axes)) | xp.isnan(x)
        ties = xp.sum(is_best, axes, dtype=g.dtype.computed_as, keepdims=True)
        return xp.where(is_best, _with_axes(g, x, axes) / ties, 0)

    return differentiable(gradient)(lambda x, axes, keepdims: find(x, axes, keepdims=keepdims))


_max, _min = _sharing_ties(xp.max), _sharing_ties(xp.min)


def _distances(a: Any, b: Any) -> Any:
    squares = (a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :] - 2 * (a @ b.mT)
    return root(xp.where(squares < 0, 0, squares), 0.5)


def _extreme(find: Rule) -> Rule:
    """The value is looked up, so that among equals only one gets the gradient."""

    def rule(x: Any, axis: int, keep: bool) -> Any:
        where = find(x, axis, keepdims=True)
        return [y if keep else y.squeeze(axis) for y in (xp.take_along_axis(x, where, axis), where)]

    return along_axis(rule)


def _sort(x: Any, axis: int, descending: bool) -> Any:
    order = xp.argsort(x, axis, descending=descending)
    return xp.take_along_axis(x, order, axis), order


RULES: dict[str, Rule] = {
    "sum.dim_IntList": _typed_reduction(xp.sum),
    "mean mean.dim": _typed_reduction(xp.mean),
    "prod prod.dim_int": _typed_reduction(xp.prod),
    "amax max": _reduction(_max),
    "amin min": _reduction(_min),
    "argmax": _reduction(xp.argmax),
    "argmin": _reduction(xp.argmin),
    "any any.dim any.dims": lambda x, axes=None, keep=False: xp.any(
        x, axes if x.ndim else None, keepdims=keep
    ),
    "max.dim": _extreme(xp.argmax),
    "min.dim": _extreme(xp.argmin),
    "var.correction": _variance,
    "std.correction": _deviation,
    "logsumexp": _reduction(xp.logsumexp),
    "diagonal": xp.diagonal,
    "_euclidean_dist": _distances,
    "cumsum": along_axis(lambda x, axis, *, dtype: xp.cumulative_sum(x.astype(dtype), axis)),
    "cumprod": along_axis(lambda x, axis, *, dtype: xp.cumulative_prod(x.astype(dtype), axis)),
    "sort": along_axis(_sort),
    "sort.stable": along_axis(lambda x, *, dim, descending: _sort(x, dim, descending)),
    "topk": along_axis(lambda x, k, axis, largest: xp.topk(x, k, axis, largest=largest)),
    "linalg_vector_norm": lambda x, p, axes, keep: xp.vector_norm(
        x, _axes(x, axes), keepdims=keep, ord=p
    ),
}
