"""The gradient rule (VJP) of each operation. Rules build nodes, so they are differentiable too."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.index import Size, high
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, with_size
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.attention_gradient import attention_gradients
from snuggrad.graph.derivatives import DERIVATIVES
from snuggrad.graph.formula import Term, apply, where, widened
from snuggrad.graph.node import Node, Operation
from snuggrad.graph.tape import GradientError, Tracked


def gradients(
    op: Operation, g: Node, result: Node, inputs: tuple[Node, ...], wanted: Sequence[bool]
) -> Sequence[Node | None]:
    """For each of the `wanted` inputs, its gradient, given the gradient `g` of the result."""
    if isinstance(op, ops.Attention):
        found = _of_attention(op, g, result, inputs)
        return [*found, *(None for _mask_or_seeds in inputs[len(found) :])]
    return [_gradient(op, g, result, inputs, n) if x else None for n, x in enumerate(wanted)]


def _gradient(op: Operation, g: Node, result: Node, inputs: tuple[Node, ...], n: int) -> Node:
    x = inputs[n]
    match op:
        case ops.Elementwise(Op.ADD | Op.COPY):
            return g
        case ops.Elementwise(kind):
            operands = map(widened, (g, result, *inputs))
            return build.cast(DERIVATIVES[kind][n](*operands).node, x.dtype)
        case ops.Cast():
            return build.cast(g, x.dtype)
        case ops.Reshape():
            return build.reshape(g, x.shape)
        case ops.Permute(axes):
            return build.permute(g, sorted(range(len(axes)), key=axes.__getitem__))
        case ops.Broadcast():
            return build.reduce(Op.ADD, g, [a for a, s in enumerate(x.shape) if s != g.shape[a]])
        case ops.Slice(starts, steps):
            return _placed(g, starts, steps, x)
        case ops.Windows(axis, step, dilation):
            return build.fold(g, axis, x.shape[axis], step, dilation)
        case ops.Fold(axis, step, dilation):
            windows = build.windows(g, axis, x.shape[axis + 1], step, dilation)
            return build.narrow(windows, axis, 0, x.shape[axis])
        case ops.Concat(axis):
            start = sum(part.shape[axis] for part in inputs[:n])
            return build.narrow(g, axis, start, x.shape[axis])
        case ops.Gather():
            wide = widened(g).node
            zeros = build.constant(0, x.shape, wide.dtype, x.device)
            return build.cast(build.scatter(Op.ADD, zeros, inputs[1:], wide), x.dtype)
        case ops.Update(starts, steps) if n == 0:
            return build.update(g, starts, steps, build.filled_like(inputs[1], 0))
        case ops.Update(starts, steps):
            return build.strided_slice(g, starts, steps, x.shape)
        case ops.Scatter(Op.ADD):
            return build.gather(g, inputs[2:]) if n else g
        case ops.Scatter(Op.COPY) if n == 0:
            return build.scatter(Op.COPY, g, inputs[2:], build.filled_like(inputs[1], 0))
        case ops.Scatter(Op.COPY):
            return _of_last_writes(g, inputs[2:])
        case ops.Reduce(Op.ADD, _):
            return build.broadcast(g, x.shape)
        case ops.Reduce(Op.MULTIPLY, axis):
            after = _flipped(_products_before(_flipped(x, axis), axis), axis)
            return (Term(g) * Term(_products_before(x, axis)) * Term(after)).node
        case ops.Reduce(Op.MAXIMUM | Op.MINIMUM, axis):
            is_best = Term(x).equals(Term(result)) | apply(Op.NOT_EQUAL, Term(x), Term(x))
            ties = Term(build.cast(is_best.node, x.dtype)).reduce(Op.ADD, axis)
            return where(is_best, Term(g) / ties, 0).node
        case ops.Scan(Op.ADD, axis):
            return _flipped(build.scan(Op.ADD, _flipped(g, axis), axis), axis)
        case ops.Scan(Op.MULTIPLY, axis):
            return _of_running_products(g, x, axis)
        case ops.Contract():
            left, right = (build.permute(build.cast(side, g.dtype), (0, 2, 1)) for side in inputs)
            return build.cast(build.matmul(left, g) if n else build.matmul(g, right), x.dtype)
        case ops.Conv(geometry) if n == 0:
            return build.conv_image(g, inputs[1], geometry, x.shape)
        case ops.Conv(geometry):
            return build.conv_weights(inputs[0], g, geometry, x.shape)
        case ops.ConvImage(geometry) if n == 0:
            return build.conv(g, inputs[1], geometry)
        case ops.ConvImage(geometry):
            return build.conv_weights(g, inputs[0], geometry, x.shape)
        case ops.ConvWeights(geometry) if n == 0:
            return build.conv_image(inputs[1], g, geometry, x.shape)
        case ops.ConvWeights(geometry):
            return build.conv(inputs[0], g, geometry)
    raise GradientError(f"{op} has no gradient. Detach its input, or use sg.custom_gradient.")


def _of_attention(op: ops.Attention, g: Node, result: Node, inputs: tuple[Node, ...]) -> list[Node]:
    """One fusable operation each. For second derivatives they are decomposed instead."""
    operands = (result, g, *inputs)
    if any(isinstance(x, Tracked) for x in operands):
        return attention_gradients(op, g, result, inputs)
    return [
        build.derive(ops.AttentionGradient(op, n), operands, x.shape, x.dtype)
        for n, x in enumerate(op.unpacked(inputs)[0][:4])
    ]


def _placed(g: Node, starts: Shape, steps: tuple[int, ...], whole: Node) -> Node:
    """`g` in its slice of `whole`, with zeros around it."""
    if any(abs(step) != 1 for step in steps):
        return build.update(build.filled_like(whole, 0), starts, steps, g)
    for axis, start in enumerate(starts):  # padding fuses, where an update would be stored
        if steps[axis] == -1:
            g, start = _flipped(g, axis), start - g.shape[axis] + 1
        g = build.pad(g, axis, start, whole.shape[axis] - start - g.shape[axis], 0)
    return g


def _of_last_writes(g: Node, indices: Sequence[Node]) -> Node:
    """Of the values that are written to one place, only the last has any effect."""
    order = build.arange(indices[0].size, g.device)
    places = build.constant(0, g.shape[: len(indices)], order.dtype, g.device)
    last = build.gather(build.scatter(Op.COPY, places, indices, order), indices)
    taken, is_last = build.gather(g, indices), Term(last).equals(Term(order)).node
    is_last = build.reshape(is_last, with_size((1,) * len(taken.shape), 0, order.size))
    return where(Term(is_last), Term(taken), 0).node


def _flipped(x: Node, axis: int) -> Node:
    rank = len(x.shape)
    steps = tuple(-1 if a == axis else 1 for a in range(rank))
    return build.strided_slice(x, with_size((0,) * rank, axis, x.shape[axis] - 1), steps, x.shape)


def _ahead(x: Node, axis: int, distance: Size) -> Node:
    """At each place, the element `distance` further on, or zero past the end."""
    return build.narrow(build.pad(x, axis, 0, distance, 0), axis, distance, x.shape[axis])


def _products_before(x: Node, axis: int) -> Node:
    shifted = build.narrow(build.pad(x, axis, 1, 0, 1), axis, 0, x.shape[axis])
    return build.scan(Op.MULTIPLY, shifted, axis)


def _of_running_products(g: Node, x: Node, axis: int) -> Node:
    """Solves `total[i] = g[i] + x[i + 1] * total[i + 1]` by doubling, so zeros need no division."""
    total, factor = Term(g), Term(_ahead(x, axis, 1))
    for level in range(max(high(x.shape[axis]) - 1, 0).bit_length()):
        total = total + factor * Term(_ahead(total.node, axis, 1 << level))
        factor = factor * Term(_ahead(factor.node, axis, 1 << level))
    return (total * Term(_products_before(x, axis))).node
