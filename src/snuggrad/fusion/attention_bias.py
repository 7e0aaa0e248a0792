"""Sums the gradient of attention's bias over the batch within its kernel.

A learned bias, such as T5's, is shared by the batch and often by the layers. Its gradient would
otherwise be stored for every example, which takes as much memory as the scores.
"""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, exact_quotient, high
from snuggrad.core.operators import Op
from snuggrad.core.shapes import product
from snuggrad.core.target import Target
from snuggrad.fusion.attention import BIAS, bias_gradient, can_fuse
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.walk import rewrite, topological

_ADD = ops.Elementwise(Op.ADD)
_TILE = 64  # the usual side of a block of scores


def with_bias_gradients_summed(outputs: Sequence[Node], target: Target) -> list[Node]:
    sums: set[Node] = set()  # that have such a gradient among their terms

    def rule(node: Node) -> Node:
        match node.op:
            case ops.AttentionGradient(_, operand) if operand == BIAS:
                sums.update([node] if can_fuse(node.inputs[2:], target) else [])
            case ops.Reshape() | ops.Cast() | ops.Elementwise(Op.ADD):
                if node.dtype.computed_as is float32 and not sums.isdisjoint(node.inputs):
                    sums.add(node)
            case ops.Reduce(Op.ADD, axis) if (
                node.inputs[0] in sums and product(node.shape[:axis]) == 1
            ):
                return _summed(node, sums, target)
        return node

    return rewrite(outputs, rule)


def _summed(total: Node, sums: set[Node], target: Target) -> Node:
    """The reduction `total`, moved into each of its terms."""
    assert isinstance(total.op, ops.Reduce)
    (source,), axis, found = total.inputs, total.op.axis, dict[Node, Node]()

    def reduced(term: Node) -> Node:
        if term in found:
            return found[term]
        whole = build.reshape(build.cast(term, float32), source.shape)
        return build.reduce(Op.ADD, whole, [axis])

    terms, pending = set[Node](), [source]
    while pending:
        if (node := pending.pop()) in sums and node not in terms:
            terms.add(node)
            pending += () if isinstance(node.op, ops.AttentionGradient) else node.inputs
    for node in filter(terms.__contains__, topological([source])):
        if node.op == _ADD:
            found[node] = build.elementwise(Op.ADD, *map(reduced, node.inputs))
        elif not isinstance(node.op, ops.AttentionGradient):
            found[node] = reduced(node.inputs[0])
        elif matrices := exact_quotient(total.size, product(node.shape[2:])):
            found[node] = build.reshape(_in_kernel(node, matrices, target), total.shape)
        else:
            return total  # the sum is over queries too
    return found[source]


def _in_kernel(gradient: Node, matrices: Size, target: Target) -> Node:
    """Where the result has too few blocks for the cores, shares of the batch are summed apart."""
    heads, queries, keys = product(gradient.shape[:2]), *gradient.shape[2:]
    blocks = high(matrices) * -(-high(queries) // _TILE) * -(-high(keys) // _TILE)
    wanted = target.cores if target.capabilities.uses_thread_pool else 4 * target.cores
    shares = max(min(wanted // blocks, high(heads) // high(matrices)), 1)
    partial = bias_gradient(gradient, shares * matrices, float32, target)
    return build.reduce(Op.ADD, build.reshape(partial, (shares, matrices, queries, keys)), [0])
