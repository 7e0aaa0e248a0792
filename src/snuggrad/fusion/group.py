"""A fusion group: materialised nodes with one anchor (iteration space), which become one kernel."""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from snuggrad.core import index
from snuggrad.core.index import Size, counter, exact_quotient, high, stride_along, substitute
from snuggrad.core.shapes import Shape, flatten, product
from snuggrad.fusion import kernel as ir
from snuggrad.fusion.attention import attention_call, kernel_of
from snuggrad.fusion.draw import draw_call
from snuggrad.fusion.kernel import Call, Ref
from snuggrad.fusion.lower import Body, view_offset
from snuggrad.fusion.materialize import ANCHORED
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.walk import unreshaped


def anchor_of(node: Node) -> ir.Anchor:
    """The iteration space that `node` would have in a kernel of its own."""
    match node.op:
        case ops.Reduce(_, axis):
            return ir.Rows(*_around(node.inputs[0].shape, axis))
        case ops.Scan(combine, axis):
            return ir.Scan(*_around(node.shape, axis), combine)
        case ops.Merge(width, runs):
            points = _map(*node.shape)
            return ir.Merge(points.row, points.column, width, runs, key=-1)
        case ops.Contract():
            extents = (*node.shape, node.inputs[0].shape[2])
            batch, row, column, k = map(counter, ("batch", "row", "column", "depth"), extents)
            return ir.Contraction(batch, row, column, k, left=-1, right=-1)
        case ops.Scatter(combine):
            steps, *trailing = node.inputs[1].shape
            return ir.Scatter(counter("step", steps), counter("column", product(trailing)), combine)
        case ops.Update():
            return _map(1, node.inputs[1].size)
    return _map(1, node.size)


def sibling_key(node: Node) -> Hashable | None:
    """For the outputs of a multi-output kernel, which nothing else joins: equal for siblings."""
    if isinstance(node.op, ops.Merge):
        return node.op, node.inputs[0]
    return kernel_of(node) if isinstance(node.op, ops.Attend) else None


def _around(shape: Shape, axis: int) -> tuple[index.Var, index.Var, index.Var]:
    """(outer, row, column), where the columns run along `axis`."""
    outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
    outer, rows = (1, outer) if inner == 1 else (outer, inner)
    return counter("outer", outer), counter("row", rows), counter("column", shape[axis])


def _map(rows: Size, columns: Size) -> ir.Map:
    return ir.Map(counter("row", rows), counter("column", columns))


@functools.lru_cache(maxsize=1 << 10)
def _offset(*axes: index.Var) -> Size:
    return flatten(axes, tuple(axis.extent for axis in axes))


@dataclass(frozen=True)
class Group:
    """Each member is computed at its own offset, and reads the others only at theirs."""

    anchor: ir.Anchor
    members: tuple[Node, ...]
    is_strided: bool  # for `Rows`: a full-size member is contiguous along rows, not columns

    @classmethod
    def of(cls, node: Node) -> Group:
        is_strided = (
            isinstance(node.op, ops.Reduce | ops.Scan)
            and product(node.shape[node.op.axis + 1 :]) != 1
        )
        return cls(anchor_of(node), (node,), is_strided)

    def with_member(self, node: Node, materialized: Container[Node]) -> Group | None:
        """This group with `node` added, if it fits the same iteration space."""
        first, grown = self.members[0], replace(self, members=(*self.members, node))
        if (key := sibling_key(first)) is not None:
            return grown if key == sibling_key(node) else None
        if isinstance(first.op, ops.Update | ops.Scatter | ops.Scan | ops.Draw):
            return None
        if isinstance(node.op, ops.Reduce):
            own = Group.of(node)
            if isinstance(self.anchor, ir.Map) and self.members[0].size == node.inputs[0].size:
                grown = replace(own, members=grown.members)
            elif (self.anchor, self.is_strided) != (own.anchor, own.is_strided):
                return None
        elif isinstance(node.op, ANCHORED):
            return None
        if grown.offset_of(node) is None:
            return None
        trial = Body(materialized)
        grown._define(node, trial)
        read = list(trial.reads)
        for load in (value for value in trial.values if isinstance(value, ir.Load)):
            source = read[load.operand]
            if source in self.members and load.offset != grown.offset_of(source):
                return None
        return grown

    def offset_of(self, node: Node) -> Size | None:
        """Which element of `node` a point computes, or None if its size does not fit the anchor."""
        layouts: list[tuple[index.Var, ...]]
        match self.anchor:
            case ir.Map(row, column) | ir.Merge(row, column):
                layouts = [(row, column)]
            case ir.Contraction(batch, row, column):
                layouts = [(batch, row, column)]
            case ir.Rows(outer, row, column) | ir.Scan(outer, row, column):
                whole = (outer, column, row) if self.is_strided else (outer, row, column)
                layouts = [whole, (outer, row)]
            case ir.Scatter(step, column):
                layouts = [(step, column)]
        fitting = (a for a in layouts if product([axis.extent for axis in a]) == node.size)
        return next((_offset(*axes) for axes in fitting), None)

    def _at(self, node: Node) -> Size:
        offset = self.offset_of(node)
        assert offset is not None
        return offset

    def _define(self, node: Node, body: Body) -> tuple[Ref, Size]:
        """The value that a point gives to `node`, and the offset at which it belongs."""
        match node.op:
            case ops.Scan() | ops.Merge():
                return body.element(node.inputs[-1], self._at(node)), self._at(node)
            case ops.Reduce(op, _):
                argument = body.element(node.inputs[0], self._at(node.inputs[0]))
                return body.add(ir.Reduction(node.dtype, op, argument)), self._at(node)
            case ops.Contract():
                value = body.add(ir.Product(node.dtype.computed_as))
                if node.dtype.is_half:
                    value = body.add(ir.Convert(node.dtype, value))
                return value, self._at(node)
            case ops.Update(starts, steps):
                values = node.inputs[1]
                at = self._at(values)
                offset = view_offset(ops.Slice(starts, steps), node.shape, values.shape, at)
                return body.element(values, at), offset
            case ops.Scatter():
                assert isinstance(self.anchor, ir.Scatter)
                values, step, column = node.inputs[1], self.anchor.step, self.anchor.column
                start, _ = body.look_up(node.inputs[2:], node.shape, step + 0)
                return body.element(values, self._at(values)), start * column.extent + column
        return body.define(node, self._at(node)), self._at(node)

    def to_call(self, materialized: Container[Node], written: Container[Node]) -> Call:
        """`written` are the nodes that another kernel or the caller reads."""
        if isinstance(self.members[0].op, ops.Attend):
            return attention_call(self.members, materialized)
        if isinstance(self.members[0].op, ops.Draw):
            return draw_call(self.members[0], materialized)
        call = self._lowered(materialized, written)
        if isinstance(self.anchor, ir.Map):
            best = _affine_map(self.anchor, list(call.kernel.indices()))
            if best != self.anchor:
                return replace(self, anchor=best)._lowered(materialized, written)
        return call

    def _lowered(self, materialized: Container[Node], written: Container[Node]) -> Call:
        body, anchor, first = Body(materialized), self.anchor, self.members[0]
        if isinstance(anchor, ir.Contraction):
            left = body.element(first.inputs[0], _offset(anchor.batch, anchor.row, anchor.k))
            right = body.element(first.inputs[1], _offset(anchor.batch, anchor.k, anchor.column))
            anchor = replace(anchor, left=left, right=right)
        elif isinstance(anchor, ir.Merge):
            anchor = replace(anchor, key=body.element(first.inputs[0], self._at(first)))
        offsets = {}
        for node in self.members:
            body.computed[node], offsets[node] = self._define(node, body)
        results = {x: (offsets[x], body.computed[x]) for x in self.members if x in written}
        is_update = isinstance(first.op, ops.Update | ops.Scatter)
        return body.to_call(anchor, results, unreshaped(first.inputs[0]) if is_update else None)


def _affine_map(flat: ir.Map, indices: list[Size]) -> ir.Map:
    """Split the points into the longest rows along which every index moves by a constant step."""
    size = flat.column.extent
    for columns in [size, *sorted(set(_divisors(indices)), key=lambda d: (-high(d), repr(d)))]:
        if index.is_fixed(columns) and (rows := exact_quotient(size, columns)) is not None:
            split = _map(rows, columns)
            point = {flat.column: _offset(split.row, split.column)}
            if all(stride_along(substitute(i, point), split.column) is not None for i in indices):
                return split
    return flat


def _divisors(indices: Iterable[Size]) -> Iterator[Size]:
    for expression in indices:
        for atoms, _ in index.terms_of(expression):
            for atom in atoms:
                if isinstance(atom, index.Division):
                    yield atom.divisor
                    yield from _divisors([atom.numerator])
