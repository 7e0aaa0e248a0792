"""Lowers graph nodes to a kernel's values. Views become index arithmetic here."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping

from snuggrad.core.dtypes import bool_, int64
from snuggrad.core.index import (
    Size,
    counter,
    is_nonnegative,
    recombined,
    substitute,
    variables,
    within,
)
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, flatten, product, strides_of, unflatten, with_size
from snuggrad.fusion import kernel as ir
from snuggrad.fusion.kernel import Conditions, Ref
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node


class Body:
    """The values of one kernel as they are collected. An element is named by its flat offset."""

    def __init__(self, materialized: Container[Node]) -> None:
        self.materialized = materialized
        self.values: dict[ir.Value, Ref] = {}
        self.reads: dict[Node, int] = {}
        self.computed: dict[Node, Ref] = {}  # materialised nodes that this very kernel computes
        self._elements: dict[tuple[Node, Size, Conditions], Ref] = {}

    def add(self, value: ir.Value) -> Ref:
        return self.values.setdefault(value, len(self.values))

    def element(self, node: Node, offset: Size, valid: Conditions = ()) -> Ref:
        """One element of `node`: loaded if the node is materialised, and otherwise inlined.

        This recurses, but only as deep as `choose_materialized` lets an inlined expression grow.
        """
        if node in self.computed:
            return self.computed[node]
        key = node, offset, valid
        if key not in self._elements:
            fetch = self._load if node in self.materialized else self.define
            self._elements[key] = fetch(node, offset, valid)
        return self._elements[key]

    def define(self, node: Node, offset: Size, valid: Conditions = ()) -> Ref:
        """Compute one element of `node` from its inputs."""
        dtype, inputs = node.dtype, node.inputs
        match node.op:
            case ops.Constant(bits):
                return self.add(ir.Literal(dtype, bits))
            case ops.Parameter():
                return self._load(node, 0, ())
            case ops.Arange(start):
                return self.add(ir.Position(dtype, substitute(start + offset, {})))
            case ops.Elementwise(op):
                arguments = tuple([self.element(x, offset, valid) for x in inputs])
                return arguments[0] if op is Op.COPY else self.add(ir.Apply(dtype, op, arguments))
            case ops.Cast():
                return self.add(ir.Convert(dtype, self.element(inputs[0], offset, valid)))
            case ops.Bitcast():
                return self.add(ir.Reinterpret(dtype, self.element(inputs[0], offset, valid)))
            case ops.Reshape():
                return self.element(inputs[0], offset, valid)
            case ops.Permute() | ops.Broadcast() | ops.Slice() | ops.Windows():
                moved = view_offset(node.op, inputs[0].shape, node.shape, offset)
                return self.element(inputs[0], moved, valid)
            case ops.Concat(axis):
                return self._concatenated(node, axis, offset, valid)
            case ops.Gather():
                trailing = product(inputs[0].shape[len(inputs) - 1 :])
                which, rest = unflatten(offset, (inputs[1].size, trailing))
                start, checks = self.look_up(inputs[1:], inputs[0].shape, which, valid)
                value = self.element(inputs[0], start * trailing + rest, valid)
                if node.op.is_in_place and self._are_used(checks):
                    return value  # a plain load, as cp.async needs
                # A bad index is reported even where the source is the same at every position.
                return self.add(ir.Apply(dtype, Op.COPY, (*checks, value))) if checks else value
        raise AssertionError(f"{node} must be materialised before it is used")

    def look_up(
        self, indices: tuple[Node, ...], shape: Shape, offset: Size, valid: Conditions = ()
    ) -> tuple[Size, list[Ref]]:
        """The flat position that `indices` hold at `offset`, and the lookups that check it."""
        position: list[Size] = []
        checks = []
        for index, size in zip(indices, shape, strict=False):
            if (only := _only_position(index)) is not None and within(only, size) == only:
                position.append(only)  # which can then move into the launch, like a slice's start
                continue
            ref = self.element(index, offset, valid)
            value = list(self.values)[ref]
            if isinstance(value, ir.Position) and within(value.index, size) == value.index:
                position.append(value.index)  # known to be in range, with nothing to look up
            else:
                var = counter(f"at{ref}.{len(self.values)}", size)
                checks.append(self.add(ir.Lookup(int64, var, ref, valid)))
                position.append(var)
        return flatten(position, shape[: len(indices)]), checks

    def to_call(
        self, anchor: ir.Anchor, results: Mapping[Node, tuple[Size, Ref]], base: Node | None = None
    ) -> ir.Call:
        """`results` has, for each node that is written, an offset and the value that goes there."""
        stores = (
            ir.Store(n, *result) for n, result in enumerate(results.values(), len(self.reads))
        )
        operands = tuple(
            ir.Operand(node.dtype, 1 if isinstance(node.op, ops.Parameter) else node.size)
            for node in (*self.reads, *results)
        )
        kernel = ir.Kernel(anchor, operands, tuple(self.values), tuple(stores))
        return ir.Call(kernel, tuple(self.reads), tuple(results), base)

    def _load(self, node: Node, offset: Size, valid: Conditions) -> Ref:
        operand = self.reads.setdefault(node, len(self.reads))
        return self.add(ir.Load(node.dtype, operand, recombined(substitute(offset, {})), valid))

    def _concatenated(self, node: Node, axis: int, offset: Size, valid: Conditions) -> Ref:
        outer, inner = product(node.shape[:axis]), product(node.shape[axis + 1 :])
        before, along, after = unflatten(offset, (outer, node.shape[axis], inner))
        result, start = None, 0 * along
        filled = [part for part in node.inputs if part.op != ops.Constant(0)]
        for part in node.inputs:
            length = part.shape[axis]
            reached = _unproven(along - start)
            inside = reached + _unproven(start + length - 1 - along)
            position = (before, within(along - start, length), after)
            value = self.element(part, flatten(position, (outer, length, inner)), valid + inside)
            if filled == [part] and self._is_zero_unless(value, inside):
                return value  # the load's own conditions give the padding
            if result is not None and reached:
                holds = self.add(ir.Holds(bool_, reached))
                value = self.add(ir.Apply(node.dtype, Op.WHERE, (holds, value, result)))
            result, start = value, start + length
        assert result is not None
        return result

    def _are_used(self, lookups: list[Ref]) -> bool:
        values = list(self.values)
        used = {var for x in values if isinstance(x, ir.Load) for var in variables(x.offset)}
        return all(x.var in used for ref in lookups if isinstance(x := values[ref], ir.Lookup))

    def _is_zero_unless(self, ref: Ref, conditions: Conditions) -> bool:
        value = list(self.values)[ref]
        return isinstance(value, ir.Load) and set(conditions) <= set(value.valid)


def _only_position(index: Node) -> Size | None:
    while isinstance(index.op, ops.Reshape | ops.Broadcast):
        index = index.inputs[0]
    return index.op.start if isinstance(index.op, ops.Arange) and index.size == 1 else None


def _unproven(condition: Size) -> Conditions:
    return () if is_nonnegative(condition) else (substitute(condition, {}),)


@functools.lru_cache(maxsize=1 << 12)
def view_offset(
    view: ops.Permute | ops.Broadcast | ops.Slice | ops.Windows,
    source: Shape,
    shape: Shape,
    offset: Size,
) -> Size:
    """Where the view's element at `offset` lies in its source."""
    strides = strides_of(source)
    start: Size = 0
    match view:
        case ops.Permute(axes):
            strides = tuple(strides[axis] for axis in axes)
        case ops.Broadcast():
            strides = tuple(0 if n == 1 else s for n, s in zip(source, strides, strict=True))
        case ops.Slice(starts, steps):
            start = flatten(starts, source)
            strides = tuple(stride * step for stride, step in zip(strides, steps, strict=True))
        case ops.Windows(axis, step, dilation):
            strides = with_size(strides, axis, strides[axis] * step, strides[axis] * dilation)
    # Axes that lie back to back count as one, so that they cost no division.
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    position = unflatten(offset, tuple(size for size, _ in runs))
    return start + sum(index * stride for index, (_, stride) in zip(position, runs, strict=True))
