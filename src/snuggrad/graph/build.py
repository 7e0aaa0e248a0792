"""Constructors for nodes. They expect valid arguments; the front end checks what users give."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.dtypes import DType, Number, int64, uint8
from snuggrad.core.index import Size, high
from snuggrad.core.operators import Op, result_dtype
from snuggrad.core.shapes import Shape, broadcast_shapes, product, with_size
from snuggrad.graph import node as ops
from snuggrad.graph.custom import Custom
from snuggrad.graph.host_step import HostStep
from snuggrad.graph.node import Node, Operation
from snuggrad.graph.tape import Tracked, recorded
from snuggrad.graph.tape import detached as detached

CONCAT_INPUTS = 4  # each element of a concatenation tests every input, so long ones become trees

ELEMENTWISE = {op: ops.Elementwise(op) for op in Op}


def derive(op: Operation, inputs: tuple[Node, ...], shape: Shape, dtype: DType) -> Node:
    """Every operation is made here, so here it goes on the tape if any of its inputs is on it."""
    for x in inputs:
        if type(x) is Tracked:
            value = Node(op, tuple(map(detached, inputs)), shape, dtype, x.device)
            return recorded(value, op, inputs)
    return Node(op, inputs, shape, dtype, x.device)


def constant(value: Number, shape: Shape, dtype: DType, device: str) -> Node:
    return Node(ops.Constant(dtype.encode(value)), (), shape, dtype, device)


def filled_like(x: Node, value: Number) -> Node:
    return constant(value, x.shape, x.dtype, x.device)


def arange(length: Size, device: str, start: Size = 0) -> Node:
    return Node(ops.Arange(start), (), (length,), int64, device)


def positions(shape: Shape, axis: int, device: str, start: Size = 0) -> Node:
    """Each element's own index along `axis`."""
    along = with_size((1,) * len(shape), axis, shape[axis])
    return broadcast(reshape(arange(shape[axis], device, start), along), shape)


def elementwise(op: Op, *inputs: Node) -> Node:
    last = inputs[-1]
    shape = last.shape
    for x in inputs:
        if x.shape != shape:
            shape = broadcast_shapes(*(x.shape for x in inputs))
            inputs = tuple(broadcast(x, shape) for x in inputs)
            break
    return derive(ELEMENTWISE[op], inputs, shape, result_dtype(op, last.dtype))


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else derive(ops.Cast(), (x,), x.shape, dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else derive(ops.Bitcast(), (x,), x.shape, dtype)


def transfer(x: Node, device: str) -> Node:
    if not high(x.size):
        return constant(0, x.shape, x.dtype, device)
    return Node(ops.Transfer(), (x,), x.shape, x.dtype, device)


def host_step(
    step: HostStep, operands: Sequence[Node], shape: Shape, dtype: DType, device: str
) -> Node:
    """It follows no other step yet."""
    return Node(Custom(step, 0), (constant(0, (), uint8, device), *operands), shape, dtype, device)


def reshape(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else derive(ops.Reshape(), (x,), shape, x.dtype)


def permute(x: Node, axes: Sequence[int]) -> Node:
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return derive(ops.Permute(tuple(axes)), (x,), shape, x.dtype)


def broadcast(x: Node, shape: Shape) -> Node:
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == shape else derive(ops.Broadcast(), (x,), shape, x.dtype)


def strided_slice(x: Node, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Node:
    if _is_whole(x, starts, steps, shape):
        return x
    return derive(ops.Slice(starts, steps), (x,), shape, x.dtype)


def narrow(x: Node, axis: int, start: Size, length: Size) -> Node:
    rank = len(x.shape)
    starts, shape = with_size((0,) * rank, axis, start), with_size(x.shape, axis, length)
    return strided_slice(x, starts, (1,) * rank, shape)


def optimization_barrier(x: Node) -> Node:
    """An identity that common-subexpression elimination keeps, so its users are recomputed."""
    rank = len(x.shape)
    return derive(ops.Slice((0,) * rank, (1,) * rank), (x,), x.shape, x.dtype)


def update(base: Node, starts: Shape, steps: tuple[int, ...], values: Node) -> Node:
    if _is_whole(base, starts, steps, values.shape):
        return values
    return derive(ops.Update(starts, steps), (base, values), base.shape, base.dtype)


def _is_whole(x: Node, starts: Shape, steps: tuple[int, ...], shape: Shape) -> bool:
    return shape == x.shape and all(s == 0 for s in starts) and all(s == 1 for s in steps)


def concat(parts: Sequence[Node], axis: int) -> Node:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    while len(parts) > 1:
        bunches = [parts[i : i + CONCAT_INPUTS] for i in range(0, len(parts), CONCAT_INPUTS)]
        parts = [_concat_few(tuple(bunch), axis) for bunch in bunches]
    return parts[0]


def _concat_few(parts: tuple[Node, ...], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return derive(ops.Concat(axis), parts, shape, parts[0].dtype)


def pad(x: Node, axis: int, before: Size, after: Size, value: Number) -> Node:
    def margin(size: Size) -> Node:
        return constant(value, with_size(x.shape, axis, size), x.dtype, x.device)

    return concat([margin(before), x, margin(after)], axis)


def gather(source: Node, indices: Sequence[Node]) -> Node:
    shape = broadcast_shapes(*(index.shape for index in indices))
    inputs = (source, *(broadcast(cast(index, int64), shape) for index in indices))
    return derive(ops.Gather(), inputs, shape + source.shape[len(indices) :], source.dtype)


def scatter(op: Op, base: Node, indices: Sequence[Node], values: Node) -> Node:
    shape = broadcast_shapes(*(index.shape for index in indices))
    count, trailing = product(shape), base.shape[len(indices) :]
    vectors = (reshape(broadcast(cast(index, int64), shape), (count,)) for index in indices)
    values = reshape(broadcast(values, shape + trailing), (count, *trailing))
    return derive(ops.Scatter(op), (base, values, *vectors), base.shape, base.dtype)


def reduce(op: Op, x: Node, axes: Sequence[int]) -> Node:
    """Reduce `axes` to size one: each run of neighbouring axes at once, the innermost first."""
    runs: list[list[int]] = []
    for axis in sorted(axes):
        if runs and runs[-1][-1] == axis - 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    result = cast(x, x.dtype.computed_as)
    for run in reversed(runs):
        before, after = result.shape[: run[0]], result.shape[run[-1] + 1 :]
        length = product([result.shape[axis] for axis in run])
        merged = reshape(result, (*before, length, *after))
        result = derive(ops.Reduce(op, run[0]), (merged,), (*before, 1, *after), merged.dtype)
        result = reshape(result, (*before, *[1] * len(run), *after))
    return cast(result, x.dtype)


def scan(op: Op, x: Node, axis: int) -> Node:
    wide = cast(x, x.dtype.computed_as)
    return cast(derive(ops.Scan(op, axis), (wide,), x.shape, wide.dtype), x.dtype)


def argsort(x: Node, axis: int) -> Node:
    return derive(ops.Sort(axis), (x,), x.shape, int64)


def draw(scores: Node, settings: Node) -> Node:
    return derive(ops.Draw(), (detached(scores), detached(settings)), scores.shape[:1], int64)


def window_count(length: Size, size: Size, step: int, dilation: int) -> Size:
    return (length - (size - 1) * dilation - 1) // step + 1


def windows(x: Node, axis: int, size: Size, step: int = 1, dilation: int = 1) -> Node:
    """Every whole window along `axis`, which becomes the two axes (count, size)."""
    shape = with_size(x.shape, axis, window_count(x.shape[axis], size, step, dilation), size)
    return derive(ops.Windows(axis, step, dilation), (x,), shape, x.dtype)


def fold(x: Node, axis: int, length: Size, step: int = 1, dilation: int = 1) -> Node:
    """The transpose of taking `windows` from an axis of this `length`."""
    shape = (*x.shape[:axis], length, *x.shape[axis + 2 :])
    return derive(ops.Fold(axis, step, dilation), (x,), shape, x.dtype)


def conv(image: Node, weights: Node, geometry: ops.Geometry) -> Node:
    padded = (size + sum(pad) for size, pad in zip(image.shape[2:], geometry.padding, strict=True))
    space = map(window_count, padded, weights.shape[2:], geometry.steps, geometry.dilations)
    shape = (image.shape[0], weights.shape[0], *space)
    return derive(ops.Conv(geometry), (image, weights), shape, image.dtype)


def conv_image(result: Node, weights: Node, geometry: ops.Geometry, shape: Shape) -> Node:
    """Needs the `shape` of an image for which `conv` gives the shape of `result`."""
    return derive(ops.ConvImage(geometry), (result, weights), shape, result.dtype)


def conv_weights(image: Node, result: Node, geometry: ops.Geometry, shape: Shape) -> Node:
    """Needs the `shape` of weights for which `conv` gives the shape of `result`."""
    return derive(ops.ConvWeights(geometry), (image, result), shape, image.dtype)


def matmul(a: Node, b: Node, is_wide: bool = False) -> Node:
    """Multiply the matrices in the last two axes. The leading axes broadcast.

    If it `is_wide`, a product of 16-bit floats stays in float32.
    """
    (m, k), n = a.shape[-2:], b.shape[-1]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if product(b.shape[:-2]) == 1:  # one matrix on the right: the batch is just more rows
        left, right = reshape(a, (1, product(a.shape[:-1]), k)), reshape(b, (1, k, n))
    else:
        left = reshape(broadcast(a, (*batch, m, k)), (product(batch), m, k))
        right = reshape(broadcast(b, (*batch, k, n)), (product(batch), k, n))
    dtype = a.dtype.computed_as if is_wide else a.dtype
    result = derive(ops.Contract(), (left, right), (*left.shape[:2], n), dtype)
    return reshape(result, (*batch, m, n))


def attention(
    inputs: Sequence[Node],
    scale: float,
    diagonal: Size | None,
    zeroes_masked_rows: bool = True,
    dropout: float = 0.0,
    is_bounded: bool = False,
    softcap: float = 0.0,
) -> Node:
    query, _, value = inputs[:3]
    shape = (*query.shape[:3], value.shape[3])
    op = ops.Attention(scale, diagonal, zeroes_masked_rows, dropout, is_bounded, softcap)
    inputs, bounds, seeds = op.unpacked(inputs)
    inputs += tuple(broadcast(x, (*shape[:2], *x.shape[-2:])) for x in (*bounds, *seeds))
    return derive(op, tuple(inputs), shape, query.dtype)
