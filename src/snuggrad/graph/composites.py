"""Composite operations: each is a formula of primitives with a gradient rule of its own.

`nn.functional` builds them, and so does `patterns/` where a model spells one out. Tuning files name
kernels by their exact arithmetic, so the order of the operands here must not change.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad.core.operators import Op
from snuggrad.core.shapes import product
from snuggrad.graph import build
from snuggrad.graph.formula import Term, apply, widened
from snuggrad.graph.node import Fill, Node
from snuggrad.graph.tape import detached, recorded

# GELU's tanh form is x * sigmoid(x * (_LINEAR + _CUBIC * x * x)), which is cheaper than tanh.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


@dataclass(frozen=True)
class SoftmaxGradient:
    """The gradient rule of softmax. It is a class so that a pattern can find it on the tape."""

    axes: tuple[int, ...]

    def __call__(self, gradient: Node, result: Node, inputs: tuple[Node, ...]) -> list[Node]:
        g, y = widened(gradient), widened(result)
        return _cast_like(inputs, y * (g - (g * y).reduce(Op.ADD, *self.axes)))


def sigmoid(x: Node) -> Node:
    def rule(g: Node, y: Node, inputs: tuple[Node, ...]) -> list[Node]:
        return _cast_like(inputs, widened(g) * widened(y) * (1 - widened(y)))

    value = 1 / _plus(1, apply(Op.EXP, -widened(detached(x))))
    return recorded(build.cast(value.node, x.dtype), rule, (x,))


def gelu(input: Node, is_exact: bool) -> Node:
    def rule(gradient: Node, _: Node, inputs: tuple[Node, ...]) -> list[Node]:
        g, x = widened(gradient), widened(build.optimization_barrier(inputs[0]))
        if is_exact:
            density = _times(math.tau**-0.5, apply(Op.EXP, _times(-0.5, x) * x))
            return _cast_like(inputs, g * (_times(0.5, _erf_gate(x)) + x * density))
        gate = Term(sigmoid((x * _plus(_LINEAR, _times(_CUBIC, x) * x)).node))
        slope = _plus(_LINEAR, _times(3 * _CUBIC, x) * x)
        return _cast_like(inputs, g * gate * _plus(1, x * (1 - gate) * slope))

    x = widened(detached(input))
    if is_exact:
        value = _times(0.5, x) * _erf_gate(x)
    else:
        value = x / _plus(1, apply(Op.EXP, x * _plus(-_LINEAR, _times(-_CUBIC, x * x))))
    return recorded(build.cast(value.node, input.dtype), rule, (input,))


def standardized(input: Node, axes: Sequence[int], eps: Node, centres: bool) -> Node:
    """Layer norm without its weights or, unless it `centres`, RMS norm. `eps` is one number."""

    def rule(gradient: Node, result: Node, inputs: tuple[Node, ...]) -> list[Node]:
        g, y = Term(gradient), Term(result)
        rest = g - y * _mean(g * y, axes)
        rest = rest - _mean(g, axes) if centres else rest
        return [(rest * _inverse_deviation(moments(inputs[0], axes, centres)[1], eps)).node]

    centred, variance = moments(detached(input), axes, centres)
    return recorded((centred * _inverse_deviation(variance, eps)).node, rule, (input,))


def batch_normalized(input: Node, scale: Node, shift: Node, axes: Sequence[int], eps: Node) -> Node:
    """`scale` and `shift` have size one along `axes`.

    So their gradients are the two sums that the input's needs, and one pass finds both.
    """

    def rule(gradient: Node, _: Node, inputs: tuple[Node, ...]) -> list[Node]:
        g, y = Term(gradient), Term(standardized(inputs[0], axes, eps, True))
        rest = g - _mean(g, axes) - y * _mean(g * y, axes)
        factor = Term(inputs[1]) * _inverse_deviation(moments(inputs[0], axes, True)[1], eps)
        return [x.node for x in (rest * factor, *(x.reduce(Op.ADD, *axes) for x in (g * y, g)))]

    y = Term(standardized(detached(input), axes, eps, True))
    value = y * Term(detached(scale)) + Term(detached(shift))
    return recorded(value.node, rule, (input, scale, shift))


def moments(input: Node, axes: Sequence[int], centres: bool) -> tuple[Term, Term]:
    """`input` minus its mean if it `centres`, and the mean square of that."""
    x = Term(input)
    centred = x - _mean(x, axes) if centres else x
    return centred, _mean(centred * centred, axes)


def spread(number: Node, like: Node) -> Node:
    """A number with the shape and dtype of `like`."""
    if isinstance(number.op, Fill):
        number = Node(number.op, (), like.shape, number.dtype, number.device)
    return build.cast(number, like.dtype)


def _inverse_deviation(variance: Term, eps: Node) -> Term:
    return 1 / apply(Op.SQRT, variance + Term(spread(eps, variance.node)))


def _mean(x: Term, axes: Sequence[int]) -> Term:
    total, count = x.reduce(Op.ADD, *axes), product([x.node.shape[axis] for axis in axes])
    if isinstance(count, int):
        return total / count
    size = build.reshape(build.arange(1, x.node.device, start=count), ())
    return total / Term(build.cast(size, x.node.dtype))


def _erf_gate(x: Term) -> Term:
    return _plus(1, apply(Op.ERF, x * math.sqrt(0.5)))


def _plus(number: float, x: Term) -> Term:
    """With the number as the first operand. `number + x` would make it the second."""
    return apply(Op.ADD, number, x)


def _times(number: float, x: Term) -> Term:
    return apply(Op.MULTIPLY, number, x)


def _cast_like(inputs: tuple[Node, ...], gradient: Term) -> list[Node]:
    return [build.cast(gradient.node, inputs[0].dtype)]
