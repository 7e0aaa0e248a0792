"""Finds a range of keys for each query in attention's mask, as in `positions <= own`.

Causal masks at any offset, sliding windows and lengths are such ranges. They become the bounds of
the `Attention` node, so that kernels never visit the keys outside.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from snuggrad.core.dtypes import Kind, bool_, int32, int64
from snuggrad.core.index import Size, high, is_fixed, low
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.formula import Term, apply
from snuggrad.graph.node import Node
from snuggrad.graph.patterns.known_values import KnownValues, axes_of
from snuggrad.graph.patterns.matching import definition, number_of

_MAX_DEPTH = 16  # of the operations that make a mask
_FAR = 1 << 32  # beyond any key


@dataclass(frozen=True)
class Ranges:
    """A mask as a conjunction. Each limit is a column, with the mask's other axes."""

    firsts: tuple[Node, ...] = ()  # no key before any of these is seen
    stops: tuple[Node, ...] = ()  # nor any from one of these on
    others: tuple[Node, ...] = ()  # nor where one of these masks is false


@dataclass(frozen=True)
class Masking:
    """What `Attention` takes in place of a mask."""

    mask: Node | None
    diagonal: Size | None = None
    bounds: tuple[Node, ...] = ()


def as_masking(mask: Node, queries: Size, keys: Size) -> Masking:
    """`mask` is boolean or additive. What is left of it broadcasts to the scores, as do bounds."""
    shape = (*mask.shape[:-2], queries, keys)
    seen = mask if mask.dtype is bool_ else where_seen(mask)
    if not seen:
        return Masking(mask)
    found = _ranges(build.broadcast(seen, shape), _MAX_DEPTH)
    rest = _unrepeated(_combined(Op.AND, found.others)) if found.others else None
    if not (found.firsts or found.stops):
        return Masking(rest if mask.dtype is bool_ else mask)
    if not found.firsts and len(found.stops) == 1:
        diagonal = _diagonal(found.stops[0])
        # Under a diagonal, kernels read keys that no query sees. So there must be none.
        if diagonal is not None and queries + diagonal == keys:
            return Masking(rest, diagonal)
    shape = (*shape[:-1], 1)
    first = build.constant(0, shape, int32, mask.device)
    stop = build.broadcast(build.arange(1, mask.device, start=keys), shape)
    bounds = (
        _stored(_combined(Op.MAXIMUM, found.firsts)) if found.firsts else first,
        _stored(_combined(Op.MINIMUM, found.stops or (stop,))),
    )
    return Masking(rest, None, bounds)


def where_seen(bias: Node, depth: int = _MAX_DEPTH) -> Node | None:
    """The boolean mask, if `bias` is zero where that is true and -inf elsewhere."""
    match definition(bias) if depth else None:
        case ops.Elementwise(Op.WHERE), (condition, a, b):
            if (fills := (number_of(a), number_of(b))) == (0, -math.inf):
                return condition
            return build.elementwise(Op.NOT, condition) if fills == (-math.inf, 0) else None
        case ops.Cast(), (x,) if x.dtype.is_float:
            return where_seen(x, depth - 1)
        case view, (x,) if isinstance(view, ops.View) and (seen := where_seen(x, depth - 1)):
            return build.derive(view, (seen,), bias.shape, bool_)
    return None


def _ranges(mask: Node, depth: int) -> Ranges:
    found = None
    match definition(mask) if depth else None:
        case _ if _is_always(mask, True) or KnownValues().formula(mask) == 1:
            return Ranges()
        case ops.Elementwise(Op.AND), (a, b):
            found = _both(a, b, depth)
        case ops.Elementwise(Op.WHERE), (a, b, otherwise) if _is_always(otherwise, False):
            found = _both(a, b, depth)
        case ops.Elementwise(Op.LESS | Op.LESS_EQUAL as op), (a, b):
            found = _compared(a, b, op is Op.LESS, depth)
        case ops.Elementwise(Op.NOT), (hidden,):
            match definition(hidden):
                case ops.Elementwise(Op.LESS | Op.LESS_EQUAL as op), (a, b):
                    found = _compared(b, a, op is Op.LESS_EQUAL, depth)
        case view, (x,) if _keeps_keys(view, x, mask):
            inner = _ranges(x, depth - 1)
            found = Ranges(
                tuple(_viewed(view, y, mask) for y in inner.firsts),
                tuple(_viewed(view, y, mask) for y in inner.stops),
                tuple(build.derive(view, (y,), mask.shape, bool_) for y in inner.others),
            )
    return found or Ranges(others=(mask,))


def _both(a: Node, b: Node, depth: int) -> Ranges:
    x, y = _ranges(a, depth - 1), _ranges(b, depth - 1)
    return Ranges(x.firsts + y.firsts, x.stops + y.stops, x.others + y.others)


def _is_always(mask: Node, truth: bool) -> bool:
    while isinstance(mask.op, ops.View) and (inputs := mask.inputs):
        mask = inputs[0]
    match mask.op:
        case ops.Constant(bits):
            return bool(bits) is truth
        case ops.Scalar(value):
            return value is truth
    return False


def _compared(a: Node, b: Node, is_strict: bool, depth: int) -> Ranges | None:
    """The keys for which `a <= b`, or `a < b`."""
    if not ((left := _line(a, depth)) and (right := _line(b, depth))):
        return None
    x, y = Term(left[1]), Term(right[1])
    match left[0] - right[0]:
        case 1:
            return Ranges(stops=((_difference(y, x) + (not is_strict)).node,))
        case -1:
            return Ranges(firsts=((_difference(x, y) + is_strict).node,))
    return None


def _difference(a: Term, b: Term) -> Term:
    """`a - b`, which saturates at `_FAR` and so never overflows."""
    least = apply(Op.MAXIMUM, b, int64.lowest + _FAR) - _FAR
    most = apply(Op.MINIMUM, b, int64.highest - _FAR) + _FAR
    return apply(Op.MINIMUM, apply(Op.MAXIMUM, a, least), most) - b


def _line(node: Node, depth: int) -> tuple[int, Node] | None:
    """The slope and an int64 column, if `node` is `slope * key + column`."""
    if node.dtype.kind is not Kind.SIGNED or not depth:
        return None
    op, inputs = definition(node)
    if node.shape[-1] == 1:
        return 0, build.cast(node, int64)
    match op, inputs:
        case fill, _ if isinstance(fill, ops.Fill):
            return 0, build.cast(
                Node(fill, (), _column_shape(node), node.dtype, node.device), int64
            )
        case ops.Arange(start), _:
            return 1, build.arange(1, node.device, start)
        case ops.Gather(), _ if (offset := _offset_along(node, -1)) is not None:
            first = build.reshape(build.arange(1, node.device, offset), (1,) * len(node.shape))
            return 1, build.broadcast(first, _column_shape(node))
        case ops.Broadcast(), (x,) if x.shape[-1] == 1:
            return 0, build.broadcast(build.cast(x, int64), _column_shape(node))
        case view, (x,) if _keeps_keys(view, x, node) and (line := _line(x, depth - 1)):
            return line[0], _viewed(view, line[1], node)
        case ops.Cast(), (x,) if node.dtype is int64 or _fits_int32(x, node):
            return _line(x, depth - 1)
        case ops.Elementwise(Op.ADD | Op.SUBTRACT as kind), (a, b):
            if not ((left := _line(a, depth - 1)) and (right := _line(b, depth - 1))):
                return None
            slope = left[0] + right[0] if kind is Op.ADD else left[0] - right[0]
            if node.dtype is int64 or not (left[0] or right[0]):  # others may wrap between keys
                columns = (build.cast(x, node.dtype) for _, x in (left, right))
                return slope, build.cast(build.elementwise(kind, *columns), int64)
    return None


def _fits_int32(x: Node, cast: Node) -> bool:
    if cast.dtype is not int32 or not isinstance(op := x.op, ops.Arange):
        return False
    return low(op.start) >= int32.lowest and high(op.start + x.shape[0]) <= int32.highest


def _keeps_keys(view: object, source: Node, result: Node) -> bool:
    """Whether it is a view in which each key has the position that it has in `source`."""
    match view:
        case ops.Reshape() | ops.Broadcast():
            return source.shape[-1:] == result.shape[-1:]
        case ops.Permute(axes):
            return axes[-1] == len(axes) - 1
        case ops.Slice(starts, steps):
            return (starts[-1], steps[-1]) == (0, 1)
    return False


def _column_shape(node: Node) -> Shape:
    return (*node.shape[:-1], 1)


def _viewed(view: ops.Operation, column: Node, like: Node) -> Node:
    """The `view` that gave `like`, taken of a column."""
    return build.derive(view, (column,), _column_shape(like), column.dtype)


def _combined(op: Op, nodes: tuple[Node, ...]) -> Node:
    """It is computed before the broadcasts, so that it is small if it is stored."""
    small = functools.reduce(functools.partial(build.elementwise, op), map(_unrepeated, nodes))
    return build.broadcast(small, nodes[0].shape)


def _stored(limit: Node) -> Node:
    clamped = apply(Op.MINIMUM, apply(Op.MAXIMUM, Term(_unrepeated(limit)), 0), int32.highest)
    return build.broadcast(build.cast(clamped.node, int32), limit.shape)


def _unrepeated(x: Node) -> Node:
    while isinstance((found := definition(x))[0], ops.Broadcast):
        x = found[1][0]
    return x


def _diagonal(stop: Node) -> Size | None:
    """The offset, if query `i` sees the keys up to `i + offset` whatever the data."""
    found = _offset_along(stop, -2)
    return None if found is None else found - 1


def _offset_along(node: Node, axis: int) -> Size | None:
    """The offset, if each element is its position along `axis` plus that."""
    value = KnownValues().formula(node)
    return None if value is None or not is_fixed(offset := value - axes_of(node)[axis]) else offset
