"""Recognises attention in the lazy values that the rules have built.

Shapes and scales are known there, whichever nodes an exporter made them with, and so branches and
the function that defines `Attention` need no case of their own.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from snuggrad.core.operators import Op
from snuggrad.core.shapes import product
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node

_MAX_STEPS = 12  # from the product of queries and keys to the softmax
_ABSORBS = -1e30  # adding a score to this changes nothing, so a fill below it is a bias too


@dataclass(frozen=True)
class _Scores:
    """`query @ keys * scale + bias`. The bias has the scores' shape."""

    query: Node
    keys: Node  # in its columns
    scale: float
    bias: Node | None = None

    def biased(self, bias: Node) -> _Scores:
        if self.bias is not None:
            bias = build.elementwise(Op.ADD, build.cast(self.bias, bias.dtype), bias)
        return dataclasses.replace(self, bias=bias)


def as_attention(weights: Node, value: Node) -> Node | None:
    """`weights @ value` as one operation, if the weights are a softmax of scaled products."""
    match (weights := _uncast(weights)).op, weights.inputs:
        case ops.Elementwise(Op.WHERE), (is_fully_masked, zero, inner) if _number(zero) == 0:
            return _guarded(is_fully_masked, inner, value)
    if not (source := _softmax_input(weights)) or not (scores := _scores(source, _MAX_STEPS)):
        return None
    *lead, queries, keys = weights.shape
    if (
        value.shape[:-1] != (*lead, keys)
        or scores.query.dtype is not value.dtype
        or not 0 < scores.scale < math.inf
        or (scores.bias and scores.bias.dtype.itemsize > value.dtype.computed_as.itemsize)
    ):
        return None
    heads = product(lead[:-1]), product(lead[-1:])

    def by_head(x: Node) -> Node:
        # In a half, a float32 bias would lose its digits, and a finite mask would be infinite.
        dtype = x.dtype if x.dtype is value.dtype else value.dtype.computed_as
        return build.cast(build.reshape(x, (*heads, *x.shape[-2:])), dtype)

    inputs = [by_head(scores.query), build.permute(by_head(scores.keys), (0, 1, 3, 2))]
    inputs += [by_head(x) for x in (value, scores.bias) if x is not None]
    result = build.attention(inputs, scores.scale, diagonal=None)
    return build.reshape(result, (*lead, queries, value.shape[-1]))


def _guarded(is_fully_masked: Node, weights: Node, value: Node) -> Node | None:
    """Exporters zero the weights of a query that sees no key, as the operation itself does."""
    if not (result := as_attention(weights, value)):
        return None
    match is_fully_masked.op, is_fully_masked.inputs:
        case ops.Elementwise(Op.NOT_EQUAL), (a, b) if a is b is weights:  # that is, NaN
            return result
        case ops.Broadcast(), (rows,) if rows.shape[-1] == 1:
            return build.elementwise(Op.WHERE, rows, build.filled_like(result, 0), result)
    return None


def _softmax_input(weights: Node) -> Node | None:
    """What `weights` are the softmax of, along the last axis."""
    powers = _against_own(weights, Op.DIVIDE, Op.ADD)
    if powers is None or powers.op != ops.Elementwise(Op.EXP):
        return None
    return _against_own(powers.inputs[0], Op.SUBTRACT, Op.MAXIMUM)


def _against_own(node: Node, op: Op, reduction: Op) -> Node | None:
    """`x`, if `node` is `op(x, reduction(x))` along the last axis."""
    if node.op != ops.Elementwise(op):
        return None
    x, total = node.inputs
    total = total.inputs[0] if isinstance(total.op, ops.Broadcast) else total
    return (
        x if (total.op, total.inputs) == (ops.Reduce(reduction, len(x.shape) - 1), (x,)) else None
    )


def _scores(node: Node, steps: int) -> _Scores | None:
    if not steps:
        return None
    if scaled := _scaled(node):
        found = _scores(scaled[0], steps - 1)
        if found is None or found.bias is not None:
            return None
        return dataclasses.replace(found, scale=found.scale * scaled[1])
    match node.op, node.inputs:
        case ops.Contract(), (query, keys):
            (query, first), (keys, second) = _unscaled(query), _unscaled(keys)
            return _Scores(query, keys, first * second)
        case ops.Cast(), (x,) if x.dtype.is_float:
            return _scores(x, steps - 1)
        case ops.Reshape(), (x,) if x.shape[-2:] == node.shape[-2:]:
            if (found := _scores(x, steps - 1)) and found.bias:
                return dataclasses.replace(found, bias=build.reshape(found.bias, node.shape))
            return found
        case ops.Elementwise(Op.ADD), (a, b):
            for x, bias in (a, b), (b, a):
                if found := _scores(x, steps - 1):
                    return found.biased(bias)
        case ops.Elementwise(Op.WHERE), (condition, a, b):
            for x, fill in (a, b), (b, a):
                if (_number(fill) or 0) < _ABSORBS and (found := _scores(x, steps - 1)):
                    bias = build.cast(found.bias or build.filled_like(x, 0), x.dtype)
                    sides = (bias, fill) if x is a else (fill, bias)
                    bias = build.elementwise(Op.WHERE, condition, *sides)
                    return dataclasses.replace(found, bias=bias)
    return None


def _scaled(node: Node) -> tuple[Node, float] | None:
    """The tensor and the number that `node` is the product of."""
    match node.op, node.inputs:
        case ops.Elementwise(Op.MULTIPLY), (a, b):
            for x, factor in (a, b), (b, a):
                if number := _number(factor):
                    return x, number
        case ops.Elementwise(Op.DIVIDE), (x, divisor) if number := _number(divisor):
            return x, 1 / number
    return None


def _unscaled(factor: Node) -> tuple[Node, float]:
    """Exporters scale queries and keys before the product, which would take a copy of each."""
    source = factor.inputs[0] if isinstance(factor.op, ops.Reshape) else factor
    x, number = _scaled(source) or (source, 1.0)
    return build.reshape(x, factor.shape), number


def _uncast(node: Node) -> Node:
    while isinstance(node.op, ops.Cast) and node.dtype.is_float:
        node = node.inputs[0]
    return node


def _number(node: Node) -> float | None:
    """The one value of all its elements, if that is known."""
    while isinstance(node.op, ops.View):
        node = node.inputs[0]
    match node.op:
        case ops.Scalar(value):
            return float(value)
        case ops.Constant(bits):
            return float(np.array(bits, f"u{node.dtype.itemsize}").view(node.dtype.numpy))
    return None
