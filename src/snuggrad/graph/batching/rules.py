"""The batching rule of each operation. Rules build nodes, so their results have gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from snuggrad.core.errors import CaptureError
from snuggrad.core.index import Size, high
from snuggrad.core.shapes import Shape, with_size
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node, Operation

Convolution = ops.Conv | ops.ConvImage | ops.ConvWeights
# Which of an image, weights and a result its two operands are, and which it makes.
_ROLES = {
    ops.Conv: ("i", "w", "r"),
    ops.ConvImage: ("r", "w", "i"),
    ops.ConvWeights: ("i", "r", "w"),
}


def batched(
    op: Operation, like: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size
) -> Node:
    """`op` for each of `size` examples, of which `like` is one result. Some inputs are `mapped`."""
    whole = [
        x if is_mapped else repeated(x, size) for x, is_mapped in zip(inputs, mapped, strict=True)
    ]

    def leading(op: Operation, inputs: Sequence[Node] = whole) -> Node:
        return build.derive(op, tuple(inputs), (size, *like.shape), like.dtype)

    match op:
        case ops.Elementwise() | ops.Cast() | ops.Bitcast() | ops.Broadcast():
            return leading(op)
        case ops.Reshape():
            return build.reshape(whole[0], (size, *like.shape))
        case ops.Transfer():
            return build.transfer(whole[0], like.device)
        case ops.Permute(axes):
            return build.permute(whole[0], (0, *(axis + 1 for axis in axes)))
        case ops.Slice(starts, steps) | ops.Update(starts, steps):
            return leading(type(op)((0, *starts), (1, *steps)))
        case ops.Windows() | ops.Fold() | ops.Concat() | ops.Reduce() | ops.Scan() | ops.Sort():
            return leading(replace(op, axis=op.axis + 1))
        case ops.Gather() if not mapped[0]:
            return leading(op, [inputs[0], *whole[1:]])
        case ops.Gather() if not any(mapped[1:]):  # the batch is part of each row
            found = build.gather(moved(whole[0], 0, len(inputs) - 1), inputs[1:])
            return moved(found, len(inputs[1].shape), 0)
        case ops.Gather():
            examples = build.positions(whole[1].shape, 0, like.device)
            return build.gather(whole[0], [examples, *whole[1:]])
        case ops.Scatter(kind) if not any(mapped[2:]):
            base, values = moved(whole[0], 0, len(inputs) - 2), moved(whole[1], 0, 1)
            return moved(build.scatter(kind, base, inputs[2:], values), len(inputs) - 2, 0)
        case ops.Scatter(kind):
            examples = build.positions(whole[2].shape, 0, like.device)
            return build.scatter(kind, whole[0], [examples, *whole[2:]], whole[1])
        case ops.Contract():  # beside a shared matrix, the batch is more rows or more columns
            axis = 0 if all(mapped) else 1 if mapped[0] else 2
            a, b = (_merged(x, axis) if m else x for x, m in zip(inputs, mapped, strict=True))
            return _split(build.matmul(a, b, like.dtype is not a.dtype), axis, size, like.shape)
        case ops.Conv() | ops.ConvImage() | ops.ConvWeights():
            return _convolution(op, like, inputs, mapped, size)
        case ops.Attention() | ops.AttentionGradient():
            shape = with_size(like.shape, 0, size * like.shape[0])
            result = build.derive(op, tuple(_merged(x, 0) for x in whole), shape, like.dtype)
            return _split(result, 0, size, like.shape)
    raise CaptureError(f"vmap has no rule for {type(op).__name__}. Call it outside vmap.")


def repeated(x: Node, size: Size) -> Node:
    """A shared value, as if each example had its own."""
    return build.broadcast(x, (size, *x.shape))


def moved(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    return build.permute(x, [*order[:destination], source, *order[destination:]])


def _merged(x: Node, axis: int, groups: int = 1) -> Node:
    """Merge the batch into an `axis` of the examples, which becomes (group, example, element)."""
    size, shape = x.shape[0], x.shape[1:]
    x = build.reshape(x, (size, *with_size(shape, axis, groups, shape[axis] // groups)))
    return build.reshape(moved(x, 0, axis + 1), with_size(shape, axis, size * shape[axis]))


def _split(x: Node, axis: int, size: Size, shape: Shape, groups: int = 1) -> Node:
    """The reverse of `_merged`, for examples of this `shape`."""
    x = build.reshape(x, with_size(shape, axis, groups, size, shape[axis] // groups))
    return build.reshape(moved(x, axis + 1, 0), (size, *shape))


def _convolution(
    op: Convolution, like: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size
) -> Node:
    """The batch joins the axis that the batched tensors have in common, or else the groups."""
    *given, made = _ROLES[type(op)]
    roles = {made, *(role for role, is_mapped in zip(given, mapped, strict=True) if is_mapped)}
    groups = op.geometry.groups
    options = (  # for each role, the axis and the groups that come before the batch on it
        {"i": (0, 1), "r": (0, 1)},
        {"w": (0, groups), "r": (1, groups)},
        {"i": (1, groups), "w": (1, 1)},
        {"i": (1, 1), "w": (0, 1), "r": (1, 1)},
    )
    places = next(x for x in options if x.keys() == roles)
    count = max(high(size), 1) if "w" in roles else size  # weights have a fixed shape
    if len(roles) == 3:
        op = type(op)(replace(op.geometry, groups=groups * high(count)))
    operands = tuple(
        _merged(build.pad(x, 0, 0, count - size, 0), *places[role]) if role in roles else x
        for x, role in zip(inputs, given, strict=True)
    )
    axis, outer = places[made]
    shape = with_size(like.shape, axis, count * like.shape[axis])
    result = _split(build.derive(op, operands, shape, like.dtype), axis, count, like.shape, outer)
    return build.narrow(result, 0, 0, size)
