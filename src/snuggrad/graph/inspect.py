"""The graph's printer and verifier."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.dtypes import bool_, float32, int32, int64, uint32
from snuggrad.core.errors import VerificationError
from snuggrad.core.operators import Op, result_dtype
from snuggrad.core.shapes import with_size
from snuggrad.graph import node as ops
from snuggrad.graph.build import window_count
from snuggrad.graph.custom import Custom, Region, UserKernel
from snuggrad.graph.node import Node
from snuggrad.graph.walk import topological


def format_graph(outputs: Sequence[Node]) -> str:
    names = {node: f"%{number}" for number, node in enumerate(topological(outputs))}
    lines = [
        " ".join([f"{name}: {node.dtype}{list(node.shape)} =", _format_operation(node)])
        + "".join(f" {names[x]}" for x in node.inputs)
        for node, name in names.items()
    ]
    return "\n".join([*lines, "return " + " ".join(names[node] for node in outputs)])


def _format_operation(node: Node) -> str:
    match node.op:
        case ops.Elementwise(op):
            return op.value
        case ops.Constant(bits):
            return str(node.dtype.decode(bits))
        case ops.Reduce(op, axis):
            return f"reduce({op}, axis={axis})"
        case Custom(Region() as region, output):
            return f"{type(region).__name__.lower()}[{output}]"
    return repr(node.op).lower().removesuffix("()")


def verify_graph(outputs: Sequence[Node]) -> None:
    for node in topological(outputs):
        if not _is_well_formed(node) or any(x.device != node.device for x in node.inputs):
            raise VerificationError(f"{node} cannot be made from {list(node.inputs)}.")


def _is_well_formed(node: Node) -> bool:
    shapes, dtypes = [x.shape for x in node.inputs], [x.dtype for x in node.inputs]
    same_shape, same_dtype = set(shapes) == {node.shape}, set(dtypes) == {node.dtype}
    match node.op:
        case ops.Elementwise(Op.WHERE):
            return same_shape and dtypes == [bool_, node.dtype, node.dtype]
        case ops.Elementwise(op):
            return (
                same_shape and len(set(dtypes)) == 1 and result_dtype(op, dtypes[0]) is node.dtype
            )
        case ops.Cast():
            return same_shape
        case ops.Bitcast():
            return same_shape and dtypes[0].itemsize == node.dtype.itemsize
        case ops.Reshape():
            return same_dtype and node.inputs[0].size == node.size
        case ops.Permute(axes):
            return same_dtype and node.shape == tuple(shapes[0][axis] for axis in axes)
        case ops.Broadcast():
            return same_dtype and all(
                a in (1, b) for a, b in zip(shapes[0], node.shape, strict=True)
            )
        case ops.Slice(starts, steps) | ops.Update(starts, steps):
            return same_dtype and len({len(x) for x in (starts, steps, node.shape, *shapes)}) == 1
        case ops.Concat(axis):
            length = sum(shape[axis] for shape in shapes)
            return same_dtype and {with_size(s, axis, length) for s in shapes} == {node.shape}
        case ops.Gather():
            expected = {shape + shapes[0][len(shapes) - 1 :] for shape in shapes[1:]}
            return set(dtypes[1:]) == {int64} and expected == {node.shape}
        case ops.Scatter():
            expected = {shape + node.shape[len(shapes) - 2 :] for shape in shapes[2:]}
            return set(dtypes[2:]) == {int64} and expected == {shapes[1]}
        case ops.Reduce(_, axis):
            return same_dtype and node.shape == with_size(shapes[0], axis, 1)
        case ops.Scan():
            return same_shape and same_dtype
        case ops.Sort():
            return same_shape and node.dtype is int64
        case ops.Windows(axis, step, dilation) | ops.Fold(axis, step, dilation):
            plain, split = sorted((node.shape, shapes[0]), key=len)
            count = window_count(plain[axis], split[axis + 1], step, dilation)
            return same_dtype and split == with_size(plain, axis, count, split[axis + 1])
        case ops.Conv() | ops.ConvImage() | ops.ConvWeights():
            return same_dtype and {len(shape) for shape in shapes} == {len(node.shape)}
        case ops.Contract():
            (batch, m, n), k = node.shape, shapes[0][2]
            is_typed = len(set(dtypes)) == 1 and node.dtype in (dtypes[0], dtypes[0].computed_as)
            return is_typed and shapes == [(batch, m, k), (batch, k, n)]
        case (ops.Attention() as attention) | ops.AttentionGradient(attention):
            factors = 3 if isinstance(node.op, ops.Attention) else 5
            given, bounds, seeds = attention.unpacked(dtypes)
            is_bias_fit = set(given[factors : factors + 1]) <= {dtypes[0], dtypes[0].computed_as}
            is_bias_fit &= set(given[factors + 1 :]) <= {bool_} and set(seeds) <= {uint32}
            is_even = set(dtypes[:factors]) == {dtypes[0]} and set(bounds) <= {int32}
            is_even &= (
                node.dtype
                is dtypes[2 + node.op.operand if isinstance(node.op, ops.AttentionGradient) else 0]
            )
            return is_even and is_bias_fit and all(len(shape) == 4 for shape in shapes)
        case ops.Attend():
            return all(len(shape) == 3 for shape in (node.shape, *shapes))
        case ops.Draw():
            is_typed = set(dtypes) == {float32} and node.dtype is int64
            return is_typed and shapes[1] == (*node.shape, 5) and shapes[0][:-1] == node.shape
        case ops.Merge():
            return same_shape and dtypes[1] is node.dtype
        case Custom(UserKernel(outputs=outputs), output):
            return (node.shape, node.dtype) == outputs[output]
        case Custom(Region() as region, output):
            return (node.shape, node.dtype) == region.outputs[output]
        case Custom():
            return bool(node.inputs) and all(x.nbytes for x in (node, *node.inputs))
    return not node.inputs
