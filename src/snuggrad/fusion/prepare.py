"""Legalisation: rewrites a graph into operations that the target's generators run well."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

from snuggrad.core.index import Size, counter, high, stride_along
from snuggrad.core.operators import Op
from snuggrad.core.shapes import strides_of
from snuggrad.core.target import Target
from snuggrad.fusion.attention import lower_attention
from snuggrad.fusion.attention_bias import with_bias_gradients_summed
from snuggrad.fusion.batch_gather import with_gathers_in_place
from snuggrad.fusion.block_scaled import rounded_activations
from snuggrad.fusion.channels_last import with_channels_last
from snuggrad.fusion.custom import with_real_operands
from snuggrad.fusion.draw import with_peaks
from snuggrad.fusion.layout import (
    behind_views,
    uses_tensor_cores,
    with_image_source,
    with_layout,
    with_own_dequantization,
    with_transposed_operands,
)
from snuggrad.fusion.scan_sort import merge_sort, split_scan
from snuggrad.fusion.splits import split_k, split_reduction
from snuggrad.fusion.weight_packing import bytes_behind
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.custom import Custom
from snuggrad.graph.decompose import decompose_contract, decompose_fold, decompose_scatter
from snuggrad.graph.node import Node
from snuggrad.graph.simplify import simplify
from snuggrad.graph.walk import rewrite, unreshaped

SMALL_TABLE, MANY_STEPS = 8192, 1024  # a scatter's elements, and its indices


def prepare(outputs: Sequence[Node], target: Target) -> list[Node]:
    """Needs a verified graph. Gives outputs that are distinct, and each computed by a kernel."""
    outputs = with_gathers_in_place(simplify(outputs))
    outputs = _simplified_if_new(with_channels_last(outputs, target), outputs)
    outputs = _simplified_if_new(with_bias_gradients_summed(outputs, target), outputs)
    outputs = _rewritten(outputs, lambda node: _decomposed(node, target))
    outputs = _rewritten(outputs, lambda node: _without_vector_products(node, target))
    if target.decisions or not target.capabilities.uses_thread_pool:
        outputs = _rewritten(outputs, lambda node: _fitted_product(node, target))
    outputs = rewrite(outputs, lambda node: split_reduction(_with_real_base(node), target))
    outputs = with_own_dequantization(outputs, target)
    distinct: dict[Node, None] = {}
    for node in map(unreshaped, outputs):
        is_taken = node in distinct or isinstance(node.op, ops.Input | ops.Parameter)
        distinct[build.elementwise(Op.COPY, node) if is_taken else node] = None
    return list(distinct)


def _rewritten(outputs: list[Node], rule: Callable[[Node], Node]) -> list[Node]:
    return _simplified_if_new(rewrite(outputs, rule), outputs)


def _simplified_if_new(outputs: list[Node], simple: list[Node]) -> list[Node]:
    return simple if outputs == simple else simplify(outputs)


def _decomposed(node: Node, target: Target) -> Node:
    match node.op:
        case ops.Attention() | ops.AttentionGradient():
            return lower_attention(node, target)
        case ops.Fold():
            return decompose_fold(node)
        case ops.Scatter(op) if op is not Op.COPY and _is_crowded(node, target):
            return decompose_scatter(node)
        case ops.Scan():
            return split_scan(node)
        case ops.Sort():
            return merge_sort(node)
        case ops.Draw(chunk=0):
            return with_peaks(node)
        case Custom():
            return with_real_operands(node)
    return node


def _is_crowded(scatter: Node, target: Target) -> bool:
    """Whether it has too few rows to keep a GPU busy, since each row is combined serially."""
    return (
        not target.capabilities.has_simd_registers
        and (scatter.dtype.is_integer or (scatter.dtype.is_float and not scatter.dtype.is_half))
        and 0 < high(scatter.size) <= SMALL_TABLE
        and high(scatter.inputs[1].shape[0]) >= MANY_STEPS
    )


def _without_vector_products(node: Node, target: Target) -> Node:
    """A GEMV becomes a reduction, along the last axis if the matrix is contiguous along K."""
    if not isinstance(node.op, ops.Contract) or 1 not in node.shape[1:]:
        return node
    left, right = node.inputs
    if target.capabilities.has_byte_dot and rounded_activations(node):
        return node  # one family serves any number of rows, and gives each the same bits
    if (
        target.capabilities.has_byte_dot
        and node.shape[2] != 1
        and all(map(bytes_behind, node.inputs))
    ):
        return node  # its weights are packed in words, which only the GEMM reads well
    stride = _stride_in_memory(left, 2) if node.shape[2] == 1 else _stride_in_memory(right, 1)
    return decompose_contract(node, depth_last=stride == 1 or node.shape[1:] == (1, 1))


def _stride_in_memory(node: Node, axis: int) -> Size | None:
    """The step along `axis` in the data behind the views and casts of `node`."""
    along = counter("along", node.shape[axis])
    _, offset = behind_views(node, along * strides_of(node.shape)[axis], casts_too=True)
    return stride_along(offset, along)


def _fitted_product(node: Node, target: Target) -> Node:
    if not isinstance(node.op, ops.Contract):
        return node
    if uses_tensor_cores(node, target):
        node = node.with_inputs(tuple(with_layout(x, target) for x in node.inputs))
    elif not target.capabilities.has_simd_registers:  # a CPU packs its operands anyway
        node = with_transposed_operands(node, target)
    if target.image_channel_bytes:
        node = node.with_inputs(tuple(with_image_source(x, target) for x in node.inputs))
    return split_k(node, target)


def _with_real_base(node: Node) -> Node:
    """A parameter is one number, so it has no elements that an update could change.

    A constant is filled in for each update, since a shared one would stay live between them.
    """
    if isinstance(node.op, ops.Update | ops.Scatter):
        base, *others = node.inputs
        if isinstance(unreshaped(base).op, ops.Parameter):
            return node.with_inputs((build.elementwise(Op.COPY, base), *others))
        if isinstance(base.op, ops.Constant):
            return node.with_inputs((copy.copy(base), *others))
    return node
