"""Convolutions as matrix products over windows, which are views and so are never stored."""

from __future__ import annotations

from snuggrad.core.index import Size, minimum
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, product, with_size
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.build import permute, reshape
from snuggrad.graph.decompose import slice_along
from snuggrad.graph.node import Geometry, Node


def decompose_conv(node: Node) -> Node:
    first, second = node.inputs
    match node.op:
        case ops.Conv(geometry):
            return reshape(_correlate(first, second, geometry), node.shape)
        case ops.ConvImage(geometry):
            return reshape(_spread_back(first, second, geometry, node.shape), node.shape)
        case ops.ConvWeights(geometry):
            patches = _patches(first, node.shape[2:], geometry)
            batch, groups, terms, places = patches.shape
            outputs = node.shape[0] // groups
            results = permute(reshape(second, (batch, groups, outputs, places)), (1, 2, 0, 3))
            patches = reshape(permute(patches, (1, 0, 3, 2)), (groups, batch * places, terms))
            results = reshape(results, (groups, outputs, batch * places))
            return reshape(build.matmul(results, patches), node.shape)
    raise AssertionError(node)


def _patches(image: Node, filter_shape: Shape, geometry: Geometry) -> Node:
    """(batch, group, channel and place in the filter, place in the result)."""
    batch, channels, rank = *image.shape[:2], len(filter_shape)
    for axis, (before, after) in enumerate(geometry.padding, 2):
        image = build.pad(image, axis, before, after, 0)
    for n in reversed(range(rank)):
        image = build.windows(
            image, 2 + n, filter_shape[n], geometry.steps[n], geometry.dilations[n]
        )
    image = permute(image, (0, 1, *range(3, 2 + 2 * rank, 2), *range(2, 2 + 2 * rank, 2)))
    terms = channels // geometry.groups * product(filter_shape)
    return reshape(image, (batch, geometry.groups, terms, product(image.shape[2 + rank :])))


def _correlate(image: Node, weights: Node, geometry: Geometry) -> Node:
    patches = _patches(image, weights.shape[2:], geometry)
    _, groups, terms, _ = patches.shape
    return build.matmul(reshape(weights, (groups, weights.shape[0] // groups, terms)), patches)


def _spread_back(result: Node, weights: Node, geometry: Geometry, shape: Shape) -> Node:
    """Space the result out by the steps, and correlate it with the mirrored weights."""
    groups, (outputs, channels, *filter_shape) = geometry.groups, weights.shape
    for n, size in enumerate(filter_shape):
        reach = (size - 1) * geometry.dilations[n]
        before = reach - geometry.padding[n][0]
        result = _spaced(result, 2 + n, geometry.steps[n], before, shape[2 + n] + reach)
    starts, steps = (0, 0, *(size - 1 for size in filter_shape)), (1, 1, *[-1] * len(filter_shape))
    weights = build.strided_slice(weights, starts, steps, weights.shape)
    weights = reshape(weights, (groups, outputs // groups, channels, product(filter_shape)))
    weights = reshape(permute(weights, (0, 2, 1, 3)), (shape[1], outputs // groups, *filter_shape))
    plain = Geometry(
        (1,) * len(filter_shape), ((0, 0),) * len(filter_shape), geometry.dilations, groups
    )
    return _correlate(result, weights, plain)


def decompose_fold(node: Node) -> Node:
    """Each element sums the few windows that reach it, so nothing is written twice."""
    assert isinstance(node.op, ops.Fold)
    (x,), axis, dilation = node.inputs, node.op.axis, node.op.dilation
    size, length = x.shape[axis + 1], node.shape[axis]
    before, after = x.shape[:axis], x.shape[axis + 2 :]
    if size == node.op.step and dilation == 1:  # the windows lie side by side
        return _spaced(reshape(x, (*before, x.shape[axis] * size, *after)), axis, 1, 0, length)
    assert isinstance(size, int), "windows that overlap have a fixed size"
    reach = (size - 1) * dilation
    spaced = _spaced(x, axis, node.op.step, reach, length + reach)
    pairs = reshape(
        build.windows(spaced, axis, size, 1, dilation), (*before, length, size**2, *after)
    )
    reaching = slice_along(pairs, axis + 1, size - 1, max(size - 1, 1), size)  # the antidiagonal
    return reshape(build.reduce(Op.ADD, reaching, [axis + 1]), node.shape)


def _spaced(x: Node, axis: int, step: int, first: Size, length: Size) -> Node:
    """Zeros of this `length` along `axis`, with element `i` of `x` at `first + i * step`."""
    count = x.shape[axis]
    x = build.pad(reshape(x, with_size(x.shape, axis, count, 1)), axis + 1, 0, step - 1, 0)
    x = reshape(x, (*x.shape[:axis], count * step, *x.shape[axis + 2 :]))
    cut, short = -minimum(first, 0), -minimum(first + count * step - length, 0)
    return slice_along(build.pad(x, axis, first + cut, short, 0), axis, cut, 1, length)
