"""Finds the weights of a captured function that would be read faster in another layout."""

from __future__ import annotations

from collections import defaultdict

from snuggrad.core.index import high
from snuggrad.frontend.base.handle import Handle
from snuggrad.frontend.jit.trace import Trace
from snuggrad.frontend.weight_layout import WeightLayout, convolution_layout, product_layout
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.walk import topological
from snuggrad.runtime.registry import get_device

_REORDERING = ops.Reshape, ops.Permute


def wanted_layouts(trace: Trace) -> list[tuple[Handle, WeightLayout]]:
    """For each tensor from outside that is only read, and by operations that want one layout."""
    wanted: defaultdict[int, set[WeightLayout | None]] = defaultdict(set)
    for node in topological(trace.roots):
        for number, x in () if isinstance(node.op, _REORDERING) else enumerate(node.inputs):
            is_transposed = False
            while isinstance(x.op, _REORDERING):
                x, is_transposed = x.inputs[0], is_transposed ^ isinstance(x.op, ops.Permute)
            if isinstance(x.op, ops.Input):
                wanted[x.op.slot].add(_layout(node, x, is_transposed) if number == 1 else None)
    first = len(trace.inputs) - len(trace.captured)
    return [
        (trace.captured[slot - first], layout)
        for slot in sorted(trace.read_only_slots() & wanted.keys() - trace.packed.keys())
        if len(wanted[slot]) == 1 and (layout := wanted[slot].pop())
    ]


def _layout(reader: Node, weight: Node, is_transposed: bool) -> WeightLayout | None:
    shape, target = tuple(map(high, weight.shape)), get_device(weight.device).target
    if not weight.nbytes or weight.device in ("meta", "reference"):
        return None
    match reader.op:
        # A matrix-vector product reads rows as they are.
        case ops.Contract() if reader.shape[1] != 1:
            return product_layout(shape, is_transposed, weight.dtype, target)
        case ops.Conv(geometry) if reader.inputs[1] is weight:
            return convolution_layout(shape, geometry.groups, weight.dtype, target)
    return None
