"""Finds layer norm and RMS norm: `c / sqrt(mean(c * c) + eps)`, where `c` may be `x - mean(x)`.

The weight and the bias are not part of the pattern. Fusion adds them to the same kernel.
"""

from __future__ import annotations

from snuggrad.core.dtypes import DType
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, product
from snuggrad.graph import build, composites
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.patterns.matching import behind, definition, fill_of, is_same, number_of, uncast

_Reduced = tuple[Node, tuple[int, ...]]  # a value, and the axes that a mean of it is taken over


def as_norm(result: Node) -> Node | None:
    """`result` as one composite operation, if it is a norm."""
    matcher = _Matcher(result.shape, result.dtype)
    match definition(result):
        case ops.Elementwise(Op.DIVIDE), (x, divisor):
            return matcher.norm(x, matcher.radicand(divisor, 0.5))
        case ops.Elementwise(Op.MULTIPLY), (a, b):
            first = matcher.norm(a, matcher.radicand(b, -0.5))
            return first or matcher.norm(b, matcher.radicand(a, -0.5))
    return None


class _Matcher:
    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype, self.dtypes = shape, dtype, (dtype, dtype.computed_as)

    def bare(self, node: Node) -> Node:
        return uncast(node, self.dtypes)

    def radicand(self, node: Node, power: float) -> Node | None:
        """`x`, if `node` is `x ** power`. The power is 0.5 or -0.5."""
        match definition(self.bare(behind(node, ops.Broadcast))):
            case ops.Elementwise(Op.SQRT), (x,) if power > 0:
                return self.bare(x)
            case ops.Elementwise(Op.POW), (x, exponent) if number_of(exponent) == power:
                return self.bare(x)
            case ops.Elementwise(Op.DIVIDE), (one, x) if power < 0 and number_of(one) == 1:
                return self.radicand(x, 0.5)
        return None

    def norm(self, numerator: Node, radicand: Node | None) -> Node | None:
        op, terms = definition(radicand) if radicand else (None, ())
        if op != ops.Elementwise(Op.ADD):
            return None
        variance, eps = terms if fill_of(terms[1]) else terms[::-1]
        if not (fill := fill_of(eps)) or not (found := self.mean(variance)):
            return None
        (squares, axes), x = found, self.bare(numerator)
        if not (base := self.squared(squares)):
            return None
        # `var` centres its input again, so the two differences may be distinct nodes.
        first, second = self.centred(x, axes), self.centred(base, axes)
        if first and second and is_same(first, second):
            x, centres = first, True
        elif is_same(x, base):
            centres = False
        else:
            return None
        wide = build.cast(x, self.dtype.computed_as)
        return build.cast(composites.standardized(wide, axes, fill, centres), self.dtype)

    def squared(self, node: Node) -> Node | None:
        """`x`, if `node` is `x * x`."""
        match definition(self.bare(node)):
            case ops.Elementwise(Op.MULTIPLY), (a, b) if is_same(self.bare(a), self.bare(b)):
                return self.bare(a)
            case ops.Elementwise(Op.POW), (x, exponent) if number_of(exponent) == 2:
                return self.bare(x)
        return None

    def centred(self, node: Node, axes: tuple[int, ...]) -> Node | None:
        """`x`, if `node` is `x - mean(x, axes)`."""
        match definition(node):
            case ops.Elementwise(Op.SUBTRACT), (x, mean) if found := self.mean(mean):
                if found[1] == axes and is_same(self.bare(x), found[0]):
                    return found[0]
        return None

    def mean(self, node: Node) -> _Reduced | None:
        """What `node` is the mean of, if it is over neighbouring axes of the result's shape."""
        kept = self.bare(behind(node, ops.Broadcast))
        if len(kept.shape) != len(self.shape):
            return None
        axes = [n for n, size in enumerate(self.shape) if kept.shape[n] != size]
        op, operands = definition(self.bare(behind(kept, ops.Reshape)))
        if not axes or op != ops.Elementwise(Op.DIVIDE):
            return None
        first, stop = axes[0], axes[-1] + 1
        match definition(behind(operands[0], ops.Reshape)):
            case ops.Reduce(Op.ADD, axis), (merged,):
                count = merged.shape[axis]
                if (
                    number_of(operands[1]) == count == product(self.shape[first:stop])
                    and product(merged.shape[:axis]) == product(self.shape[:first])
                    and all(size == 1 for size in kept.shape[first:stop])
                ):
                    if merged.shape != self.shape and type(definition(merged)[0]) is ops.Reshape:
                        (merged,) = definition(merged)[1]
                    return (self.bare(merged), tuple(axes)) if merged.shape == self.shape else None
        return None
