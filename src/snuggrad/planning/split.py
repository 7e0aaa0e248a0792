"""Micro-batching: computes large values in slices along a batch axis, so they never exist whole.

A cut starts at a large matmul and follows its axis through the large values computed from it. Where
it ends, the slices are concatenated, or summed if that axis is reduced. Any choice of cuts gives
the right values, since an uncut value can always be sliced, and a cut one concatenated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad.core.index import high
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, product, with_size
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.origin import stamp
from snuggrad.graph.walk import topological, unreshaped

Axes = tuple[int | None, ...]  # for each input, the axis that is sliced, or None for all of it

MAX_DEPTH = 32  # how far back an uncut value is computed in slices too
MIN_ALLOWANCE = 2000  # new nodes allowed; a larger graph may double, which bounds planning time


@dataclass(frozen=True)
class Split:
    outputs: list[Node]
    stored: list[Node]  # partial sums and concatenations, which fusion must materialise
    slices: int  # the largest number of slices in any chain


def split(
    outputs: Sequence[Node], large: int, max_slices: int, is_deep: bool = False
) -> Split | None:
    """Cut the values that have `large` elements or more. None if no value can be cut.

    A cut that `is_deep` goes on through small products too, as far as the last large value.
    """
    order = topological(outputs)
    cuts = _find_cuts(order, large, is_deep)
    max_slices = min(max_slices, max(max(len(order), MIN_ALLOWANCE) // max(len(cuts), 1), 2))
    slicer = _Slicer(large)
    for node in order:
        cut = cuts.get(node)
        slicer.add(node, cut, cut.chain.slices(max_slices) if cut else 1)
    if slicer.slices == 1:
        return None
    outputs = [slicer.whole[node] for node in outputs]
    needed = set(topological(outputs)).difference(map(unreshaped, outputs))
    return Split(outputs, [node for node in slicer.stored if node in needed], slicer.slices)


def sources_along(node: Node, axis: int) -> Axes | None:
    """The input axes to slice for a slice of `node` along `axis`, or None if there are none."""
    same = (axis,) * len(node.inputs)
    match node.op:
        case op if isinstance(op, ops.Elementwise | ops.Cast | ops.Bitcast | ops.Fill):
            return same
        case ops.Reshape():
            source, outer = node.inputs[0].shape, product(node.shape[:axis])
            matches = (a for a, n in enumerate(source) if n != 1 and product(source[:a]) == outer)
            return next(((other,) for other in matches), None)
        case ops.Permute(axes):
            return (axes[axis],)
        case ops.Broadcast():
            return (None,) if node.inputs[0].shape[axis] == 1 else same
        case ops.Slice(starts, steps):
            is_whole = (starts[axis], steps[axis]) == (0, 1)
            return same if is_whole and node.inputs[0].shape[axis] == node.shape[axis] else None
        case ops.Concat(own) | ops.Reduce(_, own):
            return same if axis != own else None
        case ops.Windows(own):
            return same if axis < own else None
        case ops.Gather():
            return (None, *same[1:]) if axis < len(node.inputs[1].shape) else None
        case ops.Attend():
            return same if axis == 0 else None
        case ops.Contract():
            return ((0, 0), (1, None), (None, 2))[axis]
    return None


def _summed_axes(node: Node) -> Axes | None:
    match node.op:
        case ops.Reduce(_, axis):
            return (axis,)
        case ops.Contract():
            return 2, 1
    return None


class _Chain:
    """A union-find set of connected cuts, which must all have the same number of slices."""

    def __init__(self) -> None:
        self.divisor = 0  # of the length of every cut axis
        self.joined: _Chain | None = None

    @property
    def root(self) -> _Chain:
        chain = self
        while chain.joined:
            chain = chain.joined
        return chain

    def absorb(self, other: _Chain) -> None:
        if (theirs := other.root) is not (ours := self.root):
            theirs.joined, ours.divisor = ours, math.gcd(ours.divisor, theirs.divisor)

    def slices(self, most: int) -> int:
        return max(n for n in range(1, most + 1) if self.root.divisor % n == 0)


@dataclass(frozen=True)
class _Cut:
    axis: int | None  # None where the slices are summed
    sources: Axes
    chain: _Chain


def _find_cuts(order: Sequence[Node], large: int, is_deep: bool) -> dict[Node, _Cut]:
    held: dict[Node, int] = {}  # a view, padded or not, holds no more than what it shows
    for node in order:
        behind = [held[x] for x in node.inputs if not isinstance(x.op, ops.Fill)]
        is_view = isinstance(node.op, ops.View | ops.Concat) and len(behind) == 1
        held[node] = min(high(node.size), *behind) if is_view else high(node.size)
    big = {node for node in order if held[node] >= large}
    # Small values between large ones, such as a row's maximum, would make each slice wait for all.
    between: set[Node] = set()
    for node in reversed(order):
        if (node in big or node in between) and (is_deep or not isinstance(node.op, ops.Contract)):
            between.update(node.inputs)
    cuts: dict[Node, _Cut] = {}
    for node in order:
        is_passed = is_deep or not isinstance(node.op, ops.Contract)
        is_inside = node in big or (node in between and is_passed)
        given = {
            position: cuts[x]
            for position, x in enumerate(node.inputs)
            if x in cuts and cuts[x].axis is not None and (is_inside or x in big)
        }
        starts = node in big and isinstance(node.op, ops.Contract)
        if (given or starts) and (cut := _choose_cut(node, given)):
            cuts[node] = cut
    return cuts


def _choose_cut(node: Node, given: dict[int, _Cut]) -> _Cut | None:
    """The first cut of `node` that agrees with the cut of an input, if any input has one."""
    options: list[tuple[int | None, Axes | None]] = [
        (axis, sources_along(node, axis)) for axis, size in enumerate(node.shape) if size != 1
    ]
    for axis, sources in [*options, (None, _summed_axes(node))]:
        if sources is None:
            continue
        lengths = [x.shape[a] for x, a in zip(node.inputs, sources, strict=True) if a is not None]
        lengths += [] if axis is None else [node.shape[axis]]
        agreeing = [cut.chain for n, cut in given.items() if cut.axis == sources[n]]
        if (agreeing or not given) and all(isinstance(length, int) for length in lengths):
            chain = agreeing[0] if agreeing else _Chain()
            for other in agreeing:
                chain.absorb(other)
            chain.root.divisor = math.gcd(chain.root.divisor, *map(high, lengths))
            return _Cut(axis, sources, chain)
    return None


class _Slicer:
    """Builds the sliced graph. Many of its nodes are dead, and are never computed."""

    def __init__(self, large: int) -> None:
        self.large, self.slices = large, 1
        self.whole: dict[Node, Node] = {}
        self.stored: list[Node] = []
        self._parts: dict[tuple[Node, int, int], list[Node]] = {}

    def add(self, node: Node, cut: _Cut | None, count: int) -> None:
        if cut is None or count == 1:
            self.whole[node] = node.with_inputs(tuple(self.whole[x] for x in node.inputs))
            return
        self.slices = max(self.slices, count)
        parts = self._rebuilt(node, cut.axis, cut.sources, count, MAX_DEPTH)
        if cut.axis is None:
            self.whole[node] = self._total(node, parts)
        else:
            self._parts[node, cut.axis, count] = parts
            self.whole[node] = build.concat(parts, cut.axis)
            self.stored.append(self.whole[node])
        stamp(self.whole[node], node.origin)

    def _total(self, node: Node, parts: list[Node]) -> Node:
        op = node.op.op if isinstance(node.op, ops.Reduce) else Op.ADD
        total, *others = (build.cast(part, node.dtype.computed_as) for part in parts)
        for part in others:
            total = build.elementwise(op, total, part)
            self.stored.append(total)
        return build.cast(total, node.dtype)

    def _rebuilt(
        self, node: Node, axis: int | None, sources: Axes, count: int, depth: int
    ) -> list[Node]:
        shape = node.shape if axis is None else _narrowed(node.shape, axis, count)
        inputs = [
            [self.whole[x]] * count if along is None else self._sliced(x, along, count, depth)
            for x, along in zip(node.inputs, sources, strict=True)
        ]
        parts = [
            Node(node.op, tuple(each[n] for each in inputs), shape, node.dtype, node.device)
            for n in range(count)
        ]
        for part in parts:
            stamp(part, node.origin)
        return parts

    def _sliced(self, node: Node, axis: int, count: int, depth: int) -> list[Node]:
        if (node, axis, count) not in self._parts:
            sources = sources_along(node, axis)
            is_worth_it = depth and high(node.size) >= self.large
            if is_worth_it and sources is not None and _divides(count, node, sources):
                parts = self._rebuilt(node, axis, sources, count, depth - 1)
            else:
                shape, zeros = _narrowed(node.shape, axis, count), (0,) * len(node.shape)
                starts = (with_size(zeros, axis, n * shape[axis]) for n in range(count))
                ones = (1,) * len(shape)
                parts = [build.strided_slice(self.whole[node], x, ones, shape) for x in starts]
            self._parts[node, axis, count] = parts
        return self._parts[node, axis, count]


def _narrowed(shape: Shape, axis: int, count: int) -> Shape:
    return with_size(shape, axis, shape[axis] // count)


def _divides(count: int, node: Node, sources: Axes) -> bool:
    """Whether a value that no cut reached, such as a mask, can be computed slice by slice."""
    lengths = (x.shape[a] for x, a in zip(node.inputs, sources, strict=True) if a is not None)
    is_even = all(isinstance(length, int) and length % count == 0 for length in lengths)
    return is_even and not isinstance(node.op, ops.Contract)
