"""Micro-batching: computes large values in slices along a batch axis, so they never exist whole.

A cut starts at a large matmul and follows its axis through the large values computed from it. Where
it ends, the slices are concatenated, or summed if that axis is reduced. Any choice of cuts gives
the right values, since an uncut value can always be sliced, and a cut one concatenated.

A cut along an axis takes the axes after it along where it must: (2, n, 64) can be cut into eight as
if it were (2 * n, 64). So the number of slices does not depend on the batch size.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad.core.index import Size, high
from snuggrad.core.operators import Op
from snuggrad.core.shapes import product
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.origin import stamp
from snuggrad.graph.walk import topological, unreshaped
from snuggrad.planning.slices import Slices, common_divisor, slices_of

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
    affordable = max(max(len(order), MIN_ALLOWANCE) // max(len(cuts), 1), 2)
    largest = max((cut.chain.root.largest for cut in cuts.values()), default=0)
    slicer, chosen = _Slicer(large), dict[_Chain, Slices]()
    for node in order:
        if (cut := cuts.get(node)) is None:
            slicer.add(node)
            continue
        if (chain := cut.chain.root) not in chosen:
            # Whatever the graph's size, no slice need be larger than one of the largest value.
            needed = -(-max_slices * chain.largest // largest)
            chosen[chain] = slices_of(chain.divisor, min(max_slices, max(affordable, needed)))
        slicer.add_cut(node, cut, chosen[chain])
    if slicer.slices == 1:
        return None
    outputs = [slicer.whole[node] for node in outputs]
    used = set(topological(outputs)).difference(map(unreshaped, outputs))
    return Split(outputs, [node for node in slicer.stored if node in used], slicer.slices)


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
        case ops.Attend(_, part):
            sums_heads = part == "bias" and node.shape[0] != node.inputs[0].shape[0]
            return same if axis == 0 and not sums_heads else None
        case ops.Contract():
            return ((0, 0), (1, None), (None, 2))[axis]
    return None


def _length(node: Node, axis: int) -> Size:
    """Into how many slices `node` could be cut along `axis`, with the axes that can go along."""
    shape = node.shape

    def goes_along(other: int) -> bool:
        match node.op:
            case ops.Contract() | ops.Attend():
                return False
            case ops.Permute(axes):
                return axes[other] == axes[other - 1] + 1
            case ops.Broadcast() if shape[other] != 1:
                return (node.inputs[0].shape[other] == 1) == (node.inputs[0].shape[axis] == 1)
            case ops.Reshape() | ops.Broadcast():
                return True
        return sources_along(node, other) is not None

    stop = next((x for x in range(axis + 1, len(shape)) if not goes_along(x)), len(shape))
    return product(shape[axis:stop])


def _summed_axes(node: Node) -> Axes | None:
    match node.op:
        case ops.Reduce(_, axis):
            return (axis,)
        case ops.Contract():
            return 2, 1
    return None


class _Chain:
    """A union-find set of connected cuts, which must all have the same slices."""

    def __init__(self, divisor: Size, largest: int) -> None:
        self.divisor = divisor  # of the length of every cut
        self.largest = largest  # the elements of its largest value
        self.joined: _Chain | None = None

    @property
    def root(self) -> _Chain:
        chain = self
        while chain.joined:
            chain = chain.joined
        return chain

    def absorb(self, other: _Chain) -> None:
        if (theirs := other.root) is not (ours := self.root):
            theirs.joined, ours.divisor = ours, common_divisor(ours.divisor, theirs.divisor)
            ours.largest = max(ours.largest, theirs.largest)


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
        starts = node in big and _starts_cuts(node)
        if (given or starts) and (cut := _choose_cut(node, given, held[node])):
            cuts[node] = cut
    return cuts


def _starts_cuts(node: Node) -> bool:
    """A matmul, or the gradient of attention's bias, which is as large as the scores."""
    op = node.op
    return isinstance(op, ops.Contract) or (isinstance(op, ops.Attend) and op.part == "bias")


def _choose_cut(node: Node, given: dict[int, _Cut], held: int) -> _Cut | None:
    """The first cut of `node` that agrees with the cut of an input, if any input has one."""
    options: list[tuple[int | None, Axes | None]] = [
        (axis, sources_along(node, axis)) for axis, size in enumerate(node.shape) if size != 1
    ]
    for axis, sources in [*options, (None, _summed_axes(node))]:
        if sources is None:
            continue
        agreeing = [cut.chain for n, cut in given.items() if cut.axis == sources[n]]
        if given and not agreeing:
            continue
        length = node.inputs[0].shape[sources[0] or 0] if axis is None else _length(node, axis)
        divisor = functools.reduce(common_divisor, (x.root.divisor for x in agreeing), length)
        if high(divisor) > 1:
            chain = _Chain(divisor, held)
            for other in agreeing:
                other.absorb(chain)
            return _Cut(axis, sources, chain.root)
    return None


class _Slicer:
    """Builds the sliced graph. Many of its nodes are dead, and are never computed."""

    def __init__(self, large: int) -> None:
        self.large, self.slices = large, 1
        self.whole: dict[Node, Node] = {}
        self.stored: list[Node] = []
        self._parts: dict[tuple[Node, int, Slices], list[Node]] = {}

    def add(self, node: Node) -> None:
        self.whole[node] = node.with_inputs(tuple(self.whole[x] for x in node.inputs))

    def add_cut(self, node: Node, cut: _Cut, slices: Slices) -> None:
        self.slices = max(self.slices, len(slices.lengths))
        parts = self._rebuilt(node, cut.axis, cut.sources, slices, MAX_DEPTH)
        if cut.axis is None:
            self.whole[node] = self._total(node, parts)
        else:
            self._parts[node, cut.axis, slices] = parts
            self.stored.append(slices.concatenated(parts, node.shape, cut.axis))
            self.whole[node] = build.reshape(self.stored[-1], node.shape)
        stamp(self.whole[node], node.origin)

    def _total(self, node: Node, parts: list[Node]) -> Node:
        op = node.op.op if isinstance(node.op, ops.Reduce) else Op.ADD
        total, *others = (build.cast(part, node.dtype.computed_as) for part in parts)
        for part in others:
            total = build.elementwise(op, total, part)
            self.stored.append(total)
        return build.cast(total, node.dtype)

    def _rebuilt(
        self, node: Node, axis: int | None, sources: Axes, slices: Slices, depth: int
    ) -> list[Node]:
        count = len(slices.lengths)
        shapes = [node.shape] * count if axis is None else slices.shapes(node.shape, axis)
        inputs = [
            [self.whole[x]] * count if along is None else self._sliced(x, along, slices, depth)
            for x, along in zip(node.inputs, sources, strict=True)
        ]
        parts = [
            Node(node.op, tuple(each[n] for each in inputs), shape, node.dtype, node.device)
            for n, shape in enumerate(shapes)
        ]
        for part in parts:
            stamp(part, node.origin)
        return parts

    def _sliced(self, node: Node, axis: int, slices: Slices, depth: int) -> list[Node]:
        """A large value that no cut reached, such as a mask, is computed slice by slice too."""
        if (node, axis, slices) not in self._parts:
            is_worth_it = depth and high(node.size) >= self.large
            sources = sources_along(node, axis) if is_worth_it else None
            is_possible = sources is not None and slices.fit(_length(node, axis))
            if sources is not None and is_possible and not isinstance(node.op, ops.Contract):
                parts = self._rebuilt(node, axis, sources, slices, depth - 1)
            else:
                parts = slices.taken_from(self.whole[node], axis)
            self._parts[node, axis, slices] = parts
        return self._parts[node, axis, slices]
