"""Finds attention: `softmax(q @ k.mT * scale + bias) @ v`, with any masks that `where` applies.

The replacement is one `Attention` node, which the back ends run as FlashAttention. It keeps the
formula's special cases: a fill replaces a score, even a NaN, and a row of `-inf` gives NaN.
Dropout on the weights keeps its mask, and `cap * tanh(scores / cap)` is soft-capping.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from snuggrad.core.dtypes import DType, float16
from snuggrad.core.index import high
from snuggrad.core.operators import Op
from snuggrad.core.shapes import product
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.composites import SoftmaxGradient, spread
from snuggrad.graph.formula import Term
from snuggrad.graph.node import Node
from snuggrad.graph.patterns.dropout import as_dropout
from snuggrad.graph.patterns.matching import (
    behind,
    definition,
    fill_of,
    is_same,
    number_of,
    tolerance_of,
    uncast,
)
from snuggrad.graph.tape import detached

_MAX_STEPS = 16  # from the product of queries and keys to the softmax
_DIVIDE, _WHERE = build.ELEMENTWISE[Op.DIVIDE], build.ELEMENTWISE[Op.WHERE]

_Scaling = tuple[Op, Node]  # multiply or divide, and the fill to do that by


@dataclass(frozen=True)
class _Scores:
    """`where(mask, capped(scaled(query @ keys)), 0) + bias`. Mask and bias have its shape."""

    query: Node
    keys: Node  # in its columns
    scalings: tuple[_Scaling, ...] = ()
    bias: Node | None = None
    mask: Node | None = None  # never without a bias
    cap: tuple[_Scaling, ...] | None = None  # after a `tanh`, the scalings that follow it


def may_be_softmax(node: Node) -> bool:
    """A quick test, since it runs for every matrix product that is built."""
    while (inputs := node.inputs) and type(node.op) in (ops.Reshape, ops.Cast):
        node = inputs[0]
    return node.op is _DIVIDE or node.op is _WHERE


def as_attention(result: Node) -> Node | None:
    """The matrix product `result` as one operation, if its left side is a softmax of scores."""
    op, operands = definition(behind(result, ops.Reshape))
    if type(op) is not ops.Contract:
        return None
    weights, value = behind(operands[0], ops.Reshape), operands[1]
    if weights.shape[-1:] != operands[0].shape[-1:]:
        return None
    found = _attention(uncast(weights), value)
    return found and build.reshape(found, result.shape)


def _attention(weights: Node, value: Node) -> Node | None:
    """`value` is a batch of matrices. The result has the leading axes of `weights`."""
    dropout, seeds = 0.0, tuple[Node, ...]()
    match definition(weights):
        case ops.Elementwise(Op.WHERE), (condition, zero, inner) if number_of(zero) == 0:
            return _guarded(condition, inner, value)
        case ops.Elementwise(Op.WHERE), _ if dropped := as_dropout(weights):
            weights, dropout, seeds = uncast(dropped[0]), *dropped[1:]
    if not (source := _softmax_input(weights)) or not (scores := _scores(source, _MAX_STEPS)):
        return None
    (batch, queries, _), keys = scores.query.shape, scores.keys.shape[2]
    if (
        value.shape[:2] != (batch, keys)
        or weights.shape[-1] != keys
        or scores.query.dtype is not value.dtype
        or (scores.bias and scores.bias.dtype.itemsize > value.dtype.computed_as.itemsize)
        or (softcap := _softcap(scores)) is None
        or not (factors := _factors(scores, softcap or 1))
    ):
        return None
    lead = weights.shape[:-2] if weights.shape[-2:] == (queries, keys) else (batch,)
    heads = product(lead[:-1]), product(lead[-1:])
    query, key, scale = factors
    query, key, value = (build.reshape(x, (*heads, *x.shape[1:])) for x in (query, key, value))
    inputs = [query, build.permute(key, (0, 1, 3, 2)), value]
    if bias := scores.bias:
        # In 16 bits, a float32 bias would lose its digits, and a finite mask would be infinite.
        bias = bias if bias.dtype is value.dtype else _cast(bias, value.dtype.computed_as)
        inputs += [build.reshape(x, (*heads, queries, keys)) for x in (bias, scores.mask) if x]
    for x, sizes in zip(seeds, ((queries, 1), (1, keys)), strict=False):
        if weights.shape[-2:] != (queries, keys):
            return None
        inputs.append(build.reshape(build.broadcast(x, (*lead, *sizes)), (*heads, *sizes)))
    result = build.attention(
        inputs, scale, None, zeroes_masked_rows=False, dropout=dropout, softcap=softcap
    )
    return build.reshape(result, (*weights.shape[:-1], value.shape[3]))


def _guarded(condition: Node, weights: Node, value: Node) -> Node | None:
    """Exporters zero the weights of a query whose keys are all masked."""
    if weights is not detached(weights) or value is not detached(value):
        return None  # the gradient would meet the NaNs that the guard hides
    if len(weights.shape) < 2 or not (result := _attention(uncast(weights), value)):
        return None
    match definition(condition):
        case ops.Elementwise(Op.NOT_EQUAL), (a, b) if a is b is weights:  # NaN fills whole rows
            is_zeroed = build.elementwise(Op.NOT_EQUAL, result, result)
        case ops.Broadcast(), (rows,) if rows.shape[-1] == 1:
            is_zeroed = rows
        case _:
            return None
    # What zero weights give: zero, or NaN in a feature where some value is not finite.
    zeros = (Term(value) * 0).reduce(Op.ADD, 1).node
    shape = value.shape[0], weights.shape[-2], value.shape[2]
    if product(shape) != result.size:
        return None
    zeros = build.reshape(build.broadcast(zeros, shape), result.shape)
    return build.elementwise(Op.WHERE, is_zeroed, zeros, result)


def _softmax_input(weights: Node) -> Node | None:
    """What `weights` are the softmax of, along the last axis."""
    last = len(weights.shape) - 1
    match definition(weights):
        case SoftmaxGradient(axes), (x,) if axes == (last,):
            return x
        case ops.Elementwise(Op.DIVIDE), (powers, total):
            match definition(powers), definition(behind(total, ops.Broadcast)):
                case (ops.Elementwise(Op.EXP), (shifted,)), (ops.Reduce(Op.ADD, axis), (summed,)):
                    return _unshifted(shifted) if axis == last and is_same(summed, powers) else None
    return None


def _unshifted(node: Node) -> Node | None:
    """`x`, if `node` is `x - max(x)`. The maximum may be detached, since softmax ignores it."""
    match definition(node):
        case ops.Elementwise(Op.SUBTRACT), (x, top):
            match definition(behind(top, ops.Broadcast)):
                case ops.Reduce(Op.MAXIMUM, axis), (source,) if axis == len(x.shape) - 1:
                    return x if is_same(source, x) or source is detached(x) else None
    return None


def _scores(node: Node, steps: int) -> _Scores | None:
    if not steps:
        return None
    if scaled := _scaled(node):
        x, scaling = scaled
        if not (found := _scores(x, steps - 1)):
            return None
        bias = found.bias and _apply(scaling, found.bias)
        if found.cap is not None:
            return replace(found, cap=(*found.cap, scaling), bias=bias)
        return replace(found, scalings=(*found.scalings, scaling), bias=bias)
    match definition(node):
        case ops.Contract(), (query, keys):
            return _Scores(query, keys)
        case ops.Cast(), (x,) if x.dtype.is_float and (found := _scores(x, steps - 1)):
            return replace(found, bias=found.bias and _cast(found.bias, node.dtype))
        case ops.Reshape(), (x,) if found := _scores(x, steps - 1):
            bias, mask = (y and build.reshape(y, node.shape) for y in (found.bias, found.mask))
            return replace(found, bias=bias, mask=mask)
        case ops.Elementwise(Op.TANH), (x,) if found := _scores(x, steps - 1):
            return None if found.bias or found.cap is not None else replace(found, cap=())
        case ops.Elementwise(Op.ADD), (a, b):
            for x, term in (a, b), (b, a):
                if found := _scores(x, steps - 1):
                    bias = _compact(Op.ADD, found.bias, term) if found.bias else term
                    return replace(found, bias=bias)
        case ops.Elementwise(Op.WHERE), (condition, a, b):
            for x, fill in (a, b), (b, a):
                if found := _scores(x, steps - 1):
                    mask = condition if x is a else _compact(Op.NOT, condition)
                    kept = found.bias or build.filled_like(x, 0)
                    bias = _compact(Op.WHERE, mask, kept, fill)
                    mask = _compact(Op.AND, found.mask, mask) if found.mask else mask
                    return replace(found, bias=bias, mask=mask)
    return None


def _softcap(scores: _Scores) -> float | None:
    """Zero if there is no `tanh`, and None if what multiplies it cannot be compiled in."""
    if scores.cap is None:
        return 0.0
    cap = _product(scores.cap)
    return cap if cap and 2.0**-32 < cap < 2.0**32 else None


def _factors(scores: _Scores, cap: float) -> tuple[Node, Node, float] | None:
    """The query, the keys, and the scale that is compiled into the kernel.

    Only the usual scale, one over the root of the head size, is compiled in. Any other may change
    from call to call, so the query is multiplied by it. The kernel divides by the `cap` itself, so
    that a query of 16 bits does not underflow, nor its gradient overflow.
    """
    (query, first), (keys, second) = _unscaled(scores.query), _unscaled(scores.keys)
    usual = 1 / math.sqrt(max(high(query.shape[2]), 1))
    if (scale := _product(scalings := (*first, *second, *scores.scalings))) is not None:
        scale *= cap
        tolerance = max((tolerance_of(fill.dtype) for _, fill in scalings), default=0)
        if math.isclose(scale, usual, rel_tol=tolerance):
            return query, keys, scale
    scalings = (*scores.scalings, *(scores.cap or ()))
    query, scale = scores.query, _product(scalings)
    if query.dtype is float16 and (scale is None or abs(scale) > 1):  # the query could overflow
        return None
    if scalings:
        query = build.cast(query, query.dtype.computed_as)
        for scaling in scalings:
            query = _apply(scaling, query)
    return build.cast(query, scores.query.dtype), scores.keys, 1.0


def _scaled(node: Node) -> tuple[Node, _Scaling] | None:
    match definition(node):
        case ops.Elementwise(Op.MULTIPLY | Op.DIVIDE as op), (x, y) if fill := fill_of(y):
            return x, (op, fill)
        case ops.Elementwise(Op.MULTIPLY), (y, x) if fill := fill_of(y):
            return x, (Op.MULTIPLY, fill)
    return None


def _unscaled(factor: Node) -> tuple[Node, tuple[_Scaling, ...]]:
    """Models often scale queries and keys before the product, which would take a copy of each."""
    scaled = _scaled(uncast(behind(factor, ops.Reshape)))
    if scaled:
        for x in (scaled[0], uncast(scaled[0])):
            if x.dtype is factor.dtype:
                return build.reshape(x, factor.shape), (scaled[1],)
    return factor, ()


def _apply(scaling: _Scaling, x: Node) -> Node:
    return _compact(scaling[0], x, spread(scaling[1], x))


def _compact(op: Op, *operands: Node) -> Node:
    """An elementwise operation, done before the broadcasts, so that it is small if it is stored."""
    return build.broadcast(build.elementwise(op, *map(_unrepeated, operands)), operands[0].shape)


def _cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else build.broadcast(build.cast(_unrepeated(x), dtype), x.shape)


def _unrepeated(x: Node) -> Node:
    if fill := fill_of(x):
        return build.cast(Node(fill.op, (), (), fill.dtype, fill.device), x.dtype)
    return behind(x, ops.Broadcast)


def _product(scalings: tuple[_Scaling, ...]) -> float | None:
    """The number that they multiply by, if it is known and not zero."""
    total = 1.0
    for op, fill in scalings:
        if not (number := number_of(fill)):
            return None
        total *= number if op is Op.MULTIPLY else 1 / number
    return total
