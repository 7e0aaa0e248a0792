"""Adding overlapping windows up, written with views and a short sum."""

from __future__ import annotations

from snuggrad.core.index import Size, minimum
from snuggrad.core.operators import Op
from snuggrad.core.shapes import with_size
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.build import reshape
from snuggrad.graph.decompose import slice_along
from snuggrad.graph.node import Node


def decompose_fold(node: Node) -> Node:
    """Each element sums the few windows that reach it, so nothing is written twice."""
    assert isinstance(node.op, ops.Fold)
    (x,), axis, dilation = node.inputs, node.op.axis, node.op.dilation
    size, length = x.shape[axis + 1], node.shape[axis]
    before, after = x.shape[:axis], x.shape[axis + 2 :]
    if size == node.op.step and dilation == 1:  # the windows lie side by side
        return spaced(reshape(x, (*before, x.shape[axis] * size, *after)), axis, 1, 0, length)
    assert isinstance(size, int), "windows that overlap have a fixed size"
    reach = (size - 1) * dilation
    apart = spaced(x, axis, node.op.step, reach, length + reach)
    pairs = reshape(
        build.windows(apart, axis, size, 1, dilation), (*before, length, size**2, *after)
    )
    reaching = slice_along(pairs, axis + 1, size - 1, max(size - 1, 1), size)  # the antidiagonal
    return reshape(build.reduce(Op.ADD, reaching, [axis + 1]), node.shape)


def spaced(x: Node, axis: int, step: int, first: Size, length: Size) -> Node:
    """Zeros of this `length` along `axis`, with element `i` of `x` at `first + i * step`."""
    count = x.shape[axis]
    x = build.pad(reshape(x, with_size(x.shape, axis, count, 1)), axis + 1, 0, step - 1, 0)
    x = reshape(x, (*x.shape[:axis], count * step, *x.shape[axis + 2 :]))
    cut, short = -minimum(first, 0), -minimum(first + count * step - length, 0)
    return slice_along(build.pad(x, axis, first + cut, short, 0), axis, cut, 1, length)
