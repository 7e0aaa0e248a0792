"""Finds a formula for integers and booleans that are made of `arange` and constants alone."""

from __future__ import annotations

import functools

from snuggrad.core.dtypes import bool_, int64
from snuggrad.core.index import Size, Var, counter, is_nonnegative, reach, substitute
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, flatten, unflatten
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.patterns.matching import definition

_MAX_DEPTH = 64


def axes_of(node: Node) -> tuple[Var, ...]:
    """The variables of its formula."""
    return tuple(counter(f"axis{n}", size) for n, size in enumerate(node.shape))


class KnownValues:
    """It remembers what it has found, since masks use the same positions many times."""

    def __init__(self) -> None:
        self._found: dict[Node, Size | None] = {}

    def formula(self, node: Node, depth: int = _MAX_DEPTH) -> Size | None:
        """An element as an index expression of `axes_of(node)`. A boolean is 0 or 1."""
        if node.dtype not in (int64, bool_) or not depth:
            return None
        if node not in self._found:
            found = self._derived(node, depth - 1)
            may_wrap = found is not None and reach(found) > int64.highest
            self._found[node] = None if may_wrap else found
        return self._found[node]

    def _at(self, node: Node, position: Shape, depth: int) -> Size | None:
        found = self.formula(node, depth)
        places = dict(zip(axes_of(node), position, strict=True))
        return None if found is None else substitute(found, places)

    def _derived(self, node: Node, depth: int) -> Size | None:
        position = tuple(axis + 0 for axis in axes_of(node))
        at = functools.partial(self._at, depth=depth)
        match definition(node):
            case ops.Constant(bits), _:
                return int(node.dtype.decode(bits))
            case ops.Arange(start), _:
                return start + position[0]
            case ops.Reshape(), (x,):
                return at(x, unflatten(flatten(position, node.shape), x.shape))
            case ops.Broadcast(), (x,):
                return at(
                    x, tuple(0 if n == 1 else i for n, i in zip(x.shape, position, strict=True))
                )
            case ops.Slice(starts, steps), (x,):
                return at(
                    x, tuple(a + b * i for a, b, i in zip(starts, steps, position, strict=True))
                )
            case ops.Cast(), (x,) if node.dtype is int64:
                return self.formula(x, depth)
            case ops.Scan(Op.ADD), (x,):
                return 0 if self.formula(x, depth) == 0 else None
            case ops.Gather(), (x, *indices):
                return self._gathered(x, indices, position, depth)
            case ops.Concat(axis), inputs:
                return self._joined(inputs, axis, position, depth)
            case ops.Elementwise(Op.WHERE), (condition, x, y):
                truth = self.formula(condition, depth)
                return self.formula(x if truth else y, depth) if truth in (0, 1) else None
            case ops.Elementwise(Op.AND), inputs if node.dtype is bool_:
                return 1 if all(self.formula(x, depth) == 1 for x in inputs) else None
            case ops.Elementwise(op), (x, y) if x.dtype is int64:
                if (a := self.formula(x, depth)) is None or (b := self.formula(y, depth)) is None:
                    return None
                return _applied(op, a, b)
        return None

    def _gathered(self, x: Node, indices: list[Node], position: Shape, depth: int) -> Size | None:
        """An index that may be out of range is left to raise its error."""
        rank, places = len(indices[0].shape), []
        for index, size in zip(indices, x.shape, strict=False):
            place = self._at(index, position[:rank], depth)
            if place is None or not (is_nonnegative(place) and is_nonnegative(size - 1 - place)):
                return None
            places.append(place)
        return self._at(x, (*places, *position[rank:]), depth)

    def _joined(self, pieces: tuple[Node, ...], axis: int, at: Shape, depth: int) -> Size | None:
        """The formula of the last piece, if those before it follow that too, as in `diff`."""

        def extended(position: Shape, back: Size) -> Size | None:
            moved = (*position[:axis], position[axis] - back, *position[axis + 1 :])
            return self._at(pieces[-1], moved, depth)

        back: Size = 0
        for x in pieces[-2::-1]:
            back += x.shape[axis]
            if extended(tuple(i + 0 for i in axes_of(x)), back) != self.formula(x, depth):
                return None
        return extended(at, back)


def _applied(op: Op, a: Size, b: Size) -> Size | None:
    match op:
        case Op.ADD | Op.SUBTRACT:
            return a + b if op is Op.ADD else a - b
        case Op.MINIMUM | Op.MAXIMUM:
            return a if is_nonnegative(a - b if op is Op.MAXIMUM else b - a) else None
        case Op.LESS | Op.LESS_EQUAL:
            room = b - a - (op is Op.LESS)
            return 1 if is_nonnegative(room) else 0 if is_nonnegative(-1 - room) else None
        case Op.EQUAL | Op.NOT_EQUAL if isinstance(gap := a - b, int):
            return int((gap == 0) is (op is Op.EQUAL))
    return None
