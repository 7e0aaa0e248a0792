"""The gradient of each elementwise operation. At kinks and ties they follow PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable

from snuggrad.core.operators import Op
from snuggrad.graph import build
from snuggrad.graph.formula import Term, apply, where


def _sign(x: Term) -> Term:
    return where(apply(Op.ABS, x) > 0, apply(Op.COPYSIGN, 1, x), 0)


def _share(g: Term, is_tie: Term, loses: Term) -> Term:
    return where(loses, 0, where(is_tie, g * 0.5, g))


def _root(x: Term) -> Term:
    return apply(Op.SQRT, x)


def _over_squares(x: Term, a: Term, b: Term) -> Term:
    """`x / (a*a + b*b)`, without overflow, and zero at the origin."""
    length = apply(Op.HYPOT, a, b)
    return where(length.equals(0), 0, x / length / length)


def _none(g: Term, *_: Term) -> Term:
    return Term(build.filled_like(g.node, 0))


# One rule for each operand. It takes the gradient `g` of the result, the result `y`, the operands.
DERIVATIVES: dict[Op, tuple[Callable[..., Term], ...]] = {
    Op.COPY: (lambda g, y, x: g,),
    Op.NEGATIVE: (lambda g, y, x: -g,),
    Op.ABS: (lambda g, y, x: g * _sign(x),),
    Op.ADD: (lambda g, y, a, b: g, lambda g, y, a, b: g),
    Op.SUBTRACT: (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    Op.MULTIPLY: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    Op.DIVIDE: (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    Op.FLOOR_DIVIDE: (_none, _none),
    Op.REMAINDER: (lambda g, y, a, b: g, lambda g, y, a, b: -g * apply(Op.FLOOR_DIVIDE, a, b)),
    Op.FMOD: (lambda g, y, a, b: g, lambda g, y, a, b: -g * apply(Op.TRUNC, a / b)),
    Op.MAXIMUM: (
        lambda g, y, a, b: _share(g, a.equals(b), a < b),
        lambda g, y, a, b: _share(g, a.equals(b), a > b),
    ),
    Op.MINIMUM: (
        lambda g, y, a, b: _share(g, a.equals(b), a > b),
        lambda g, y, a, b: _share(g, a.equals(b), a < b),
    ),
    Op.WHERE: (_none, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
    Op.SQRT: (lambda g, y, x: g / (2 * y),),
    Op.EXP: (lambda g, y, x: g * y,),
    Op.EXPM1: (lambda g, y, x: g * (y + 1),),
    Op.LOG: (lambda g, y, x: g / x,),
    Op.LOG1P: (lambda g, y, x: g / (x + 1),),
    Op.LOG2: (lambda g, y, x: g / (x * math.log(2)),),
    Op.LOG10: (lambda g, y, x: g / (x * math.log(10)),),
    Op.SIN: (lambda g, y, x: g * apply(Op.COS, x),),
    Op.COS: (lambda g, y, x: -g * apply(Op.SIN, x),),
    Op.TAN: (lambda g, y, x: g * (1 + y * y),),
    Op.ASIN: (lambda g, y, x: g / _root((1 - x) * (1 + x)),),
    Op.ACOS: (lambda g, y, x: -g / _root((1 - x) * (1 + x)),),
    Op.ATAN: (lambda g, y, x: g / (1 + x * x),),
    Op.SINH: (lambda g, y, x: g * apply(Op.COSH, x),),
    Op.COSH: (lambda g, y, x: g * apply(Op.SINH, x),),
    Op.TANH: (lambda g, y, x: g * (1 - y * y),),
    Op.ASINH: (lambda g, y, x: g / apply(Op.HYPOT, x, 1),),
    Op.ACOSH: (lambda g, y, x: g / (_root(apply(Op.ABS, x) - 1) * _root(apply(Op.ABS, x) + 1)),),
    Op.ATANH: (lambda g, y, x: g / ((1 - x) * (1 + x)),),
    Op.ERF: (lambda g, y, x: g * (2 / math.sqrt(math.pi)) * apply(Op.EXP, -(x * x)),),
    Op.FLOOR: (_none,),
    Op.CEIL: (_none,),
    Op.TRUNC: (_none,),
    Op.RINT: (_none,),
    Op.POW: (
        lambda g, y, a, b: where(b.equals(0), 0, g * b * apply(Op.POW, a, b - 1)),
        lambda g, y, a, b: where(a.equals(0) & (b >= 0), 0, g * y * apply(Op.LOG, a)),
    ),
    Op.ATAN2: (
        lambda g, y, a, b: g * _over_squares(b, a, b),
        lambda g, y, a, b: g * _over_squares(-a, a, b),
    ),
    Op.HYPOT: (lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)),
    Op.COPYSIGN: (lambda g, y, a, b: g * _sign(a) * _sign(y), _none),
}
