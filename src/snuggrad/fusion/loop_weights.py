"""Loop-invariant code motion for a CPU's products: a scan packs its weights only once."""

from __future__ import annotations

import functools
from dataclasses import replace

from snuggrad.core.index import high
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.layout import contiguous_source
from snuggrad.fusion.weight_packing import panel_width
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.custom import Custom
from snuggrad.graph.node import Node
from snuggrad.graph.regions import Body, ScanLoop, placeholders, region_of
from snuggrad.graph.walk import rewrite

MIN_STEPS = 8  # that repay the copy
MAX_BYTES = 16 << 20  # of one copy, which adds to the peak


def with_packed_weights(node: Node, target: Target) -> Node:
    """For an output of a scan, the same output of one that takes packed weights as well."""
    loop = region_of(node)
    if not (isinstance(loop, ScanLoop) and isinstance(node.op, Custom)):
        return node
    if high(loop.length) < MIN_STEPS or not target.capabilities.has_simd_registers:
        return node
    packed, packing = _packed(loop, target, node.device)
    panels = packing(node.inputs[loop.carries + loop.sequences :], node.device)
    inputs = *node.inputs, *map(_stored, panels)
    own = Node(Custom(packed, node.op.output), inputs, node.shape, node.dtype, node.device)
    return own if packing.results else node


def _stored(panels: Node) -> Node:
    """A copy of that view, unless the weight was pre-packed in just that layout."""
    is_in_place = isinstance(contiguous_source(panels).op, ops.Input)
    return panels if is_in_place else build.elementwise(Op.COPY, panels)


@functools.lru_cache(maxsize=16)  # each output asks
def _packed(loop: ScanLoop, target: Target, device: str) -> tuple[ScanLoop, Body]:
    """The new loop, and what makes its further operands from the invariants."""
    parameters, copies = placeholders(loop.body.parameters, device), list[Node]()
    invariants = parameters[loop.carries + loop.sequences :]

    def packed(node: Node) -> Node:
        if not isinstance(node.op, ops.Contract) or not (width := _width(node, target)):
            return node
        source = weights = node.inputs[1]
        while isinstance(source.op, ops.View | ops.Cast):
            source = source.inputs[0]
        if source not in invariants:
            return node
        _, depth, columns = weights.shape
        panels = -(-columns // width)
        padded = build.pad(weights, 2, 0, panels * width - columns, 0)
        stored = build.permute(build.reshape(padded, (depth, panels, width)), (1, 0, 2))
        copies.append(stored)
        parameters.append(Node(ops.Input(len(parameters)), (), stored.shape, stored.dtype, device))
        if node.shape[1] == 1:  # a product for each panel, whose sums then stay in registers
            sums = build.reshape(
                build.matmul(node.inputs[0], parameters[-1]), (1, 1, panels * width)
            )
            return build.narrow(sums, 2, 0, columns)
        view = build.reshape(build.permute(parameters[-1], (1, 0, 2)), padded.shape)
        return node.with_inputs((node.inputs[0], build.narrow(view, 2, 0, columns)))

    results = rewrite(loop.body(parameters, device), packed)
    return replace(loop, body=Body.of(parameters, results)), Body.of(invariants, copies)


def _width(product: Node, target: Target) -> int | None:
    """Of the panels, if its right operand is worth packing."""
    weights = product.inputs[1]
    batch, depth, columns = weights.shape
    if batch != 1 or not (isinstance(depth, int) and isinstance(columns, int)):
        return None
    if not 0 < weights.nbytes <= MAX_BYTES or columns == 1:
        return None
    # For one row, panels save the horizontal sums, which count only within the cache.
    if product.shape[1] == 1 and weights.nbytes > target.core_cache_bytes:
        return None
    width = panel_width(columns, weights.dtype, target)
    return width and min(width, columns)
