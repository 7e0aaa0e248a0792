"""Measures of size and of nearness: vector norms, `logsumexp` and `isclose`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from snuggrad.core.dtypes import uint64
from snuggrad.core.errors import InputError
from snuggrad.core.operators import Op
from snuggrad.frontend.base.handle import Handle, node_of, wrap
from snuggrad.frontend.base.operands import Operand, apply, promoted
from snuggrad.frontend.base.sizes import as_axes
from snuggrad.frontend.ops import elementwise, reductions
from snuggrad.frontend.ops.linear_algebra import grouped
from snuggrad.frontend.ops.reductions import Axes, finish
from snuggrad.graph import build
from snuggrad.graph.formula import widened
from snuggrad.graph.node import Node
from snuggrad.graph.tape import detached, recorded

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


def logsumexp(x: Handle, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow. Of no elements it is `-inf`."""
    (node,) = promoted([x], to_float=True)
    axes, wide = as_axes(axis, len(node.shape)), widened(node).node
    top = build.reduce(Op.MAXIMUM, detached(wide), axes)
    top = apply(Op.WHERE, apply(Op.EQUAL, apply(Op.ABS, top), math.inf), 0, top)
    total = build.reduce(Op.ADD, apply(Op.EXP, apply(Op.SUBTRACT, detached(wide), top)), axes)
    result = recorded(apply(Op.ADD, apply(Op.LOG, total), top), _logsumexp_gradient, (wide,))
    return finish(build.cast(result, node.dtype), axes, keepdims)


def _logsumexp_gradient(g: Node, result: Node, inputs: tuple[Node, ...]) -> list[Node]:
    return [apply(Op.MULTIPLY, g, apply(Op.EXP, apply(Op.SUBTRACT, inputs[0], result)))]


def vector_norm(
    x: Handle, /, axis: Axes = None, *, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)`. At zero its gradient is zero.

    The order 0 counts the elements that are not zero, and `inf` and `-inf` give the largest and the
    smallest magnitude.
    """
    if not isinstance(ord, int | float) or math.isnan(ord):
        raise InputError(f"The order of a vector norm must be a number, not {ord!r}.")
    (node,) = promoted([x], to_float=True)
    axes, wide = as_axes(axis, len(node.shape)), widened(node).node
    if math.isinf(ord):  # along one axis, so that ties share the gradient evenly
        others = ([a] for a in range(len(node.shape)) if a not in axes)
        lines = wrap(grouped(wide, *others, axes)).abs()
        norm = lines.max(-1) if ord > 0 else lines.min(-1)
    else:
        norm = _norm(wrap(wide), axes, ord)
    kept = tuple(1 if a in axes else size for a, size in enumerate(node.shape))
    return finish(build.reshape(build.cast(node_of(norm), node.dtype), kept), axes, keepdims)


def _norm(x: Tensor, axes: tuple[int, ...], order: float) -> Tensor:
    if order in (0, 1):
        return (x.abs() if order else x != 0).sum(axes, keepdims=True)
    powers = x * x if order == 2 else x.abs() ** order if order > 1 else root(x.abs(), order)
    return root(powers.sum(axes, keepdims=True), 1 / order)


def root(x: Tensor, power: float) -> Tensor:
    """`x ** power` for a power below 1. It has no slope at zero, where the gradient is zero."""
    safe = elementwise.where(x == 0, 1, x)
    value = safe.sqrt() if power == 0.5 else safe**power
    return elementwise.where(x == 0, 0 if power > 0 else math.inf, value)


def isclose(
    x1: Operand, x2: Operand, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where `abs(x1 - x2) <= atol + rtol * abs(x2)`. An infinity is close only to itself."""
    if rtol < 0 or atol < 0:
        raise InputError(f"Tolerances must not be negative, but rtol is {rtol} and atol {atol}.")
    a, b = map(wrap, promoted([x1, x2]))
    if a.dtype.is_float:
        a, b = (x.astype(x.dtype.computed_as) for x in (a, b))
        gap = (a - b).abs()
    else:  # exactly, since floats would round large integers to the same value
        high, low = elementwise.maximum(a, b), elementwise.minimum(a, b)
        gap = high.astype(uint64) - low.astype(uint64)
    is_close = (a == b) | (gap.isfinite() & (gap <= atol + (float(rtol) * b).abs()))
    return is_close | (a.isnan() & b.isnan()) if equal_nan else is_close


def allclose(
    x1: Operand, x2: Operand, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `isclose` holds everywhere, as a tensor of one boolean."""
    return reductions.all(isclose(x1, x2, rtol, atol, equal_nan))
