"""Layout propagation: images become channels-last (NHWC) from each convolution on.

A value of shape (outer, channels, inner) is channels-last if it is a view of one that is laid out
as (outer, inner, channels). An operation on such values is applied to what lies behind the views,
and its result is channels-last too. Any other operation reads through the view, so no value
changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from snuggrad.core.index import Size, exact_quotient
from snuggrad.core.shapes import Shape, product, with_size
from snuggrad.core.target import Target
from snuggrad.fusion.convolution import (
    convolve,
    convolve_channels_first,
    image_gradient,
    stays_channels_first,
    weights_gradient,
)
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.build import permute, reshape
from snuggrad.graph.node import Node
from snuggrad.graph.walk import rewrite, topological, unreshaped

_CONVOLUTIONS = ops.Conv | ops.ConvImage | ops.ConvWeights


def with_channels_last(outputs: Sequence[Node], target: Target) -> list[Node]:
    """Returns the same values with no convolution left: each has become an implicit GEMM."""
    if not any(isinstance(node.op, _CONVOLUTIONS) for node in topological(outputs)):
        return list(outputs)
    return rewrite(outputs, _LayoutPropagation(target).visit)


class _LayoutPropagation:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.views: set[Node] = set()  # the permutations from NHWC back to the user's order

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, _CONVOLUTIONS):
            return self._convolution(node)
        first = next((x for x in node.inputs if unreshaped(x) in self.views), None)
        if first is None:
            return node
        parts = unreshaped(first).shape
        if isinstance(node.op, ops.Elementwise | ops.Cast | ops.Bitcast):
            inputs = tuple(_as_nhwc(x, parts) for x in node.inputs)
            nhwc = build.derive(node.op, inputs, inputs[0].shape, node.dtype)
            return self._view(nhwc, parts, node.shape)
        if span := _channel_axes(first.shape, parts):
            return self._moved(node, *span) or node
        return _reduced_by_channel(node, parts) or node

    def _convolution(self, node: Node) -> Node:
        first, second = node.inputs
        match node.op:
            case ops.Conv(geometry):
                if stays_channels_first(first, second, geometry, self.target):
                    return convolve_channels_first(first, second, geometry)
                result = convolve(_last(first), _last(second), geometry, self.target)
            case ops.ConvImage(geometry):
                space = node.shape[2:]
                result = image_gradient(_last(first), _last(second), geometry, space, self.target)
            case ops.ConvWeights(geometry):
                taps = node.shape[2:]
                result = weights_gradient(_last(first), _last(second), geometry, taps, self.target)
                # Not channels-last, since it will meet the weights and their optimizer's state.
                return permute(result, (0, len(taps) + 1, *range(1, len(taps) + 1)))
        return self._view(result, _parts(node.shape, 1, 2), node.shape)

    def _moved(self, node: Node, start: int, stop: int) -> Node | None:
        """`node` on inputs whose channels, which are the axes in `start:stop`, come last."""
        rank, op = len(node.inputs[0].shape), node.op
        order = _order(rank, start, stop)
        match op:
            case ops.Broadcast():
                pass
            case ops.Slice(starts, steps):
                op = ops.Slice(tuple(starts[a] for a in order), tuple(steps[a] for a in order))
            case ops.Fold(axis) if axis + 1 in (start, stop):
                return None
            case ops.Concat(axis) | ops.Reduce(_, axis) | ops.Windows(axis) | ops.Fold(axis):
                op = replace(op, axis=order.index(axis))
                gained = len(node.shape) - rank
                start, stop = (end + gained if axis < end else end for end in (start, stop))
            case _:
                return None
        inputs = tuple(permute(x, order) for x in node.inputs)
        shape = tuple(node.shape[axis] for axis in _order(len(node.shape), start, stop))
        nhwc = build.derive(op, inputs, shape, node.dtype)
        return self._view(nhwc, _parts(node.shape, start, stop), node.shape)

    def _view(self, nhwc: Node, parts: Shape, shape: Shape) -> Node:
        outer, channels, inner = parts
        view = permute(reshape(nhwc, (outer, inner, channels)), (0, 2, 1))
        if 1 not in (channels, inner):
            self.views.add(view)
        return reshape(view, shape)


def _last(x: Node) -> Node:
    return permute(x, _order(len(x.shape), 1, 2))


def _as_nhwc(x: Node, parts: Shape) -> Node:
    return permute(reshape(x, parts), (0, 2, 1))


def _order(rank: int, start: int, stop: int) -> tuple[int, ...]:
    return (*range(start), *range(stop, rank), *range(start, stop))


def _parts(shape: Shape, start: int, stop: int) -> tuple[Size, Size, Size]:
    return product(shape[:start]), product(shape[start:stop]), product(shape[stop:])


def _channel_axes(shape: Shape, parts: Shape) -> tuple[int, int] | None:
    """The fewest axes of `shape` that make up the channels, if no reshape has mixed those up."""
    spans = ((a, b) for b in range(len(shape) + 1) for a in reversed(range(b)))
    return next((span for span in spans if _parts(shape, *span) == parts), None)


def _reduced_by_channel(node: Node, parts: Shape) -> Node | None:
    """A reduction over several whole channels, as in a group norm, first reduces each of them."""
    if not isinstance(node.op, ops.Reduce):
        return None
    (x,), axis, (outer, channels, inner) = node.inputs, node.op.axis, parts
    count = exact_quotient(x.shape[axis], inner)
    if count is None or product(x.shape[axis + 1 :]) != 1:
        return None
    along_inner = replace(node.op, axis=1)
    each = build.derive(along_inner, (_as_nhwc(x, parts),), (outer, 1, channels), node.dtype)
    each = reshape(each, with_size(x.shape, axis, count))
    return build.derive(node.op, (each,), node.shape, node.dtype)
