"""Moves the norm of a vector into the small matrix-vector product that reads it.

Every row of the product then computes the norm again. On a GPU that takes less time than a launch,
unless it is a dependent launch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

from snuggrad.core.target import Target
from snuggrad.fusion import kernel as ir
from snuggrad.fusion.kernel import Call, Ref
from snuggrad.graph.node import Node

MAX_POINTS = 1 << 22  # of a product that waits longer for its loads than it computes


def with_norms_in_products(
    calls: Sequence[Call], outputs: Container[Node], target: Target
) -> list[Call]:
    traits = target.capabilities
    if traits.uses_thread_pool or traits.serializes_threads or traits.has_dependent_launch:
        return list(calls)
    readers: defaultdict[Node, list[int]] = defaultdict(list)
    for number, call in enumerate(calls):
        for node in call.reads:
            readers[node].append(number)
    kept = dict(enumerate(calls))
    for number, norm in enumerate(calls):
        if _is_norm(norm) and norm.writes[0] not in outputs:
            match readers[norm.writes[0]]:
                case [reader] if _takes(kept[reader], norm, target):
                    kept[reader] = _joined(kept.pop(number), kept[reader])
    return list(kept.values())


def _is_norm(call: Call) -> bool:
    kernel = call.kernel
    return (
        isinstance(anchor := kernel.anchor, ir.Rows)
        and anchor.outer.extent * anchor.row.extent == 1
        and [store.offset for store in kernel.stores] == [anchor.column + 0]
        and not kernel.lookups
    )


def _takes(product: Call, norm: Call, target: Target) -> bool:
    """Quantised weights are left alone, since their families need the vector in memory."""
    kernel, column = product.kernel, norm.kernel.anchor_as(ir.Rows).column
    vector = product.reads.index(norm.writes[0])
    own = ((x.offset, x.valid) for x in kernel.loads() if x.operand == vector)
    return (
        isinstance(anchor := kernel.anchor, ir.Rows)
        and anchor.column == column
        and anchor.row.high > 0
        and kernel.points <= MAX_POINTS
        and all(x == (column + 0, ()) for x in own)
        and all(x.dtype.is_float for x in kernel.operands)
        and len(kernel.operands) + len(norm.reads) <= target.max_operands // 2
    )


def _joined(norm: Call, product: Call) -> Call:
    vector = norm.writes[0]
    operands = {
        node: operand
        for call in (norm, product)
        for node, operand in zip(call.reads, call.kernel.operands, strict=False)
        if node is not vector
    }
    reads, values = list(operands), list[ir.Value]()

    def copied(call: Call, normalised: Ref = -1) -> list[Ref]:
        """Append the call's values. Gives the new place of each."""
        refs: list[Ref] = []
        for value in call.kernel.values:
            match value:
                case ir.Load(operand=operand) if call.reads[operand] is vector:
                    refs.append(normalised)
                    continue
                case ir.Load(operand=operand):
                    value = replace(value, operand=reads.index(call.reads[operand]))
                case ir.Apply(arguments=arguments):
                    value = replace(value, arguments=tuple(refs[x] for x in arguments))
                case ir.Convert() | ir.Reinterpret() | ir.Lookup() | ir.Reduction():
                    value = replace(value, argument=refs[value.argument])
            refs.append(len(values))
            values.append(value)
        return refs

    refs, kernel = copied(product, copied(norm)[norm.kernel.stores[0].value]), product.kernel
    stores = (ir.Store(n, x.offset, refs[x.value]) for n, x in enumerate(kernel.stores, len(reads)))
    both = *operands.values(), *kernel.operands[len(product.reads) :]
    return Call(ir.Kernel(kernel.anchor, both, (*values,), (*stores,)), (*reads,), product.writes)
