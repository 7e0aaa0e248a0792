"""Decomposes scans (prefix sums) and merge sorts into passes in which every core has work."""

from __future__ import annotations

from snuggrad.core.dtypes import SIGNED, bool_, int32, int64, uint8
from snuggrad.core.index import ceil_divide, high
from snuggrad.core.operators import Op, identity
from snuggrad.core.shapes import product, with_size
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.build import elementwise, filled_like, reshape
from snuggrad.graph.decompose import slice_along
from snuggrad.graph.node import Node

SCAN_CHUNK = 256
FIRST_RUNS, RUNS = 32, 4  # merged in the first pass of a sort, and in each later one


def split_scan(node: Node) -> Node:
    """Scan each chunk of a long axis, then add the total of the chunks before it."""
    assert isinstance(node.op, ops.Scan)
    (x,), op, axis = node.inputs, node.op.op, node.op.axis
    length, neutral = x.shape[axis], identity(op, x.dtype)
    if high(length) <= 4 * SCAN_CHUNK:
        return node
    chunks = ceil_divide(length, SCAN_CHUNK)
    padded = build.pad(x, axis, 0, chunks * SCAN_CHUNK - length, neutral)
    parts = build.scan(op, reshape(padded, with_size(x.shape, axis, chunks, SCAN_CHUNK)), axis + 1)
    totals = split_scan(build.scan(op, slice_along(parts, axis + 1, SCAN_CHUNK - 1, 1, 1), axis))
    earlier = slice_along(build.pad(totals, axis, 1, 0, neutral), axis, 0, 1, chunks)
    return slice_along(reshape(elementwise(op, earlier, parts), padded.shape), axis, 0, 1, length)


def merge_sort(node: Node) -> Node:
    assert isinstance(node.op, ops.Sort)
    (x,), axis, last = node.inputs, node.op.axis, len(node.shape) - 1
    swap = [{axis: last, last: axis}.get(a, a) for a in range(last + 1)]
    x = build.permute(x, swap)
    shape = product(x.shape[:-1]), x.shape[-1]
    keys, length = _as_integers(reshape(x, shape)), high(x.shape[-1])
    order = build.cast(build.positions(shape, 1, x.device), int32 if length < 2**31 else int64)
    width = 1
    while width < length:
        runs = min(RUNS if width > 1 else FIRST_RUNS, -(-length // width))
        merge = ops.Merge(width, runs)
        keys, order = (build.derive(merge, (keys, y), shape, y.dtype) for y in (keys, order))
        width *= runs
    return build.permute(reshape(build.cast(order, int64), x.shape), swap)


def _as_integers(x: Node) -> Node:
    """Integers in the same order. Both zeros are equal, and NaN is the largest."""
    if not x.dtype.is_float:
        return build.cast(x, uint8) if x.dtype is bool_ else x
    x = build.cast(x, x.dtype.computed_as)
    bits = build.bitcast(elementwise(Op.ABS, x), SIGNED[x.dtype.itemsize])
    is_negative = elementwise(Op.LESS, x, filled_like(x, 0))
    bits = elementwise(Op.WHERE, is_negative, elementwise(Op.NEGATIVE, bits), bits)
    return elementwise(
        Op.WHERE, elementwise(Op.EQUAL, x, x), bits, filled_like(bits, bits.dtype.highest)
    )
