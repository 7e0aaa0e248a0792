"""Operators along whole axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from snuggrad.core.index import high
from snuggrad.frontend.base.sizes import as_size
from snuggrad.frontend.ops.norms import root
from snuggrad.pytorch.rules.common import (
    Rule,
    along_axis,
    at,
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


def _with_mean(spread: Rule) -> Rule:
    return lambda x, axes, *, correction, keepdim: (
        spread(x, axes, correction=correction, keepdim=keepdim),
        xp.mean(x, _axes(x, axes), keepdims=keepdim),
    )


def _running_logsumexp(x: Any, axis: int) -> Any:
    """Each round doubles the number of elements that a place has seen."""
    x, length = widely(x), x.shape[axis]
    for level in range(max(high(as_size(length)) - 1, 0).bit_length()):
        widths = [(1 << level if n == axis % x.ndim else 0, 0) for n in range(x.ndim)]
        earlier = xp.pad(x, widths, constant_values=-math.inf)[at(x, axis, slice(length))]
        x = xp.where(earlier == -math.inf, x, xp.logaddexp(x, earlier))
    return x


def _farthest_gradient(g: Any, result: Any, x: Any) -> Any:
    """Unlike in a norm, equals each get all of it."""
    return xp.where(abs(x) == result[..., None], g[..., None] * xp.sign(x), 0)


def _distance(gaps: Any, p: float) -> Any:
    if p == math.inf and not is_size(gaps.shape[-1], 0):
        return differentiable(_farthest_gradient)(lambda x: abs(x).max(-1))(gaps)
    return xp.vector_norm(gaps, -1, ord=1 if p == math.inf else p)


def _pair_distances(x: Any, p: float) -> Any:
    first, second = map(xp.asarray, np.triu_indices(x.shape[0], 1))
    return _distance(x[first] - x[second], p)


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
    "var.correction": _variance,
    "std.correction": _deviation,
    "logsumexp": _reduction(xp.logsumexp),
    "diagonal": xp.diagonal,
    "_euclidean_dist": _distances,
    "cumsum": along_axis(lambda x, axis, *, dtype: xp.cumulative_sum(x.astype(dtype), axis)),
    "cumprod": along_axis(lambda x, axis, *, dtype: xp.cumulative_prod(x.astype(dtype), axis)),
    "linalg_vector_norm": lambda x, p, axes, keep, *, dtype: xp.vector_norm(
        x.astype(xp.result_type(x.dtype, dtype)), _axes(x, axes), keepdims=keep, ord=p
    ),
    "var_mean.correction": _with_mean(_variance),
    "std_mean.correction": _with_mean(_deviation),
    "logcumsumexp": along_axis(_running_logsumexp),
    "dist": lambda a, b, p: xp.vector_norm(a - b, ord=p),
    "_cdist_forward": lambda a, b, p, _mode: _distance(a[..., None, :] - b[..., None, :, :], p),
    "_pdist_forward": _pair_distances,
}
