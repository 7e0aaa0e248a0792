"""Sums the gradient of attention's bias over the batch within its kernel.

A learned bias, such as T5's, is shared by the batch and often by the layers. Its gradient would
otherwise be stored for every example, which takes as much memory as the scores.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Sequence

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, exact_quotient, high
from snuggrad.core.operators import Op
from snuggrad.core.shapes import product
from snuggrad.core.target import Target
from snuggrad.fusion.attention import BIAS, bias_gradient, can_fuse
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.formula import Term, where
from snuggrad.graph.node import Node
from snuggrad.graph.walk import rewrite

_ADD, _WHERE = build.ELEMENTWISE[Op.ADD], build.ELEMENTWISE[Op.WHERE]
_MAX_DEPTH = 200  # of the operations between a gradient and its sum
_TILE = 64  # the usual side of a block of scores


def with_bias_gradients_summed(outputs: Sequence[Node], target: Target) -> list[Node]:
    depths: dict[Node, int] = {}  # of the sums that have such a gradient among their terms

    def rule(node: Node) -> Node:
        if isinstance(node.op, ops.AttentionGradient):
            if node.op.operand == BIAS and can_fuse(node.inputs[2:], target):
                depths[node] = 0
        elif below := [depths[x] for x in node.inputs if x in depths]:
            if node.op == ops.Reduce(Op.ADD, 0):
                return _summed(node, depths, target)
            if _is_linear(node) and max(below) < _MAX_DEPTH:
                depths[node] = max(below) + 1
        return node

    return rewrite(outputs, rule)


def _is_linear(node: Node) -> bool:
    """Whether it only adds terms, or zeroes some of their elements."""
    if node.op == _WHERE:
        return any(x.op == ops.Constant(0) for x in node.inputs[1:])
    is_plain = node.op == _ADD or isinstance(node.op, ops.Reshape | ops.Cast)
    return is_plain and node.dtype.computed_as is float32


def _summed(total: Node, sums: Container[Node], target: Target) -> Node:
    """The reduction `total`, moved into each of its terms."""
    shape = total.inputs[0].shape

    @functools.cache
    def reduced(term: Node, gate: Node | None) -> Node:
        """Of the elements for which `gate` is true."""
        if term in sums and isinstance(term.op, ops.AttentionGradient):
            if matrices := exact_quotient(total.size, product(term.shape[2:])):
                return build.reshape(_in_kernel(term, gate, matrices, target), total.shape)
        elif term in sums and term.op == _WHERE:
            condition, chosen, other = term.inputs
            if chosen.op == ops.Constant(0):
                condition, chosen = build.elementwise(Op.NOT, condition), other
            own = build.reshape(condition, shape)
            return reduced(chosen, build.elementwise(Op.AND, gate, own) if gate else own)
        elif term in sums:
            parts = (Term(reduced(x, gate)) for x in term.inputs)
            return functools.reduce(operator.add, parts).node
        whole = Term(build.reshape(build.cast(term, float32), shape))
        return (where(Term(gate), whole, 0) if gate else whole).reduce(Op.ADD, 0).node

    return reduced(total.inputs[0], None)


def _in_kernel(gradient: Node, gate: Node | None, matrices: Size, target: Target) -> Node:
    """Where the result has too few blocks for the cores, shares of the batch are summed apart."""
    heads, queries, keys = product(gradient.shape[:2]), *gradient.shape[2:]
    blocks = high(matrices) * -(-high(queries) // _TILE) * -(-high(keys) // _TILE)
    wanted = target.cores if target.capabilities.uses_thread_pool else 4 * target.cores
    shares = max(min(wanted // blocks, high(heads) // high(matrices)), 1)
    partial = bias_gradient(gradient, shares * matrices, float32, target, gate)
    return build.reduce(Op.ADD, build.reshape(partial, (shares, matrices, queries, keys)), [0])
