"""Activations. Where the plain gradient would overflow or cancel, each has a rule of its own."""

from __future__ import annotations

from snuggrad.core.errors import InputError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.autograd import custom_gradient
from snuggrad.frontend.base.context import no_grad
from snuggrad.frontend.base.handle import value_of, wrap
from snuggrad.frontend.base.sizes import as_axes
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph import composites
from snuggrad.graph.tape import recorded
from snuggrad.nn.functional.precision import behind_barrier, float_node, narrowed, widened


def shifted(x: Tensor, axis: int) -> Tensor:
    """`x` minus its largest element along `axis`, which keeps `exp` from overflowing."""
    is_empty = isinstance(x.size, int) and not x.size
    return x if is_empty else x - x.detach().max(axis, keepdims=True)


def softmax(input: Tensor, axis: int = -1) -> Tensor:
    node = float_node(input)
    with no_grad():
        powers = shifted(widened(input), axis).exp()
        value = value_of(narrowed(powers / powers.sum(axis, keepdims=True), input))
    return wrap(recorded(value, composites.SoftmaxGradient(as_axes(axis, input.ndim)), (node,)))


def _log_softmax_gradient(g: Tensor, result: Tensor, input: Tensor, axis: int) -> Tensor:
    g = widened(g)
    return g - widened(result).exp() * g.sum(axis, keepdims=True)


@custom_gradient(_log_softmax_gradient)
def _log_softmax(input: Tensor, axis: int) -> Tensor:
    x = shifted(widened(input), axis)
    return narrowed(x - x.exp().sum(axis, keepdims=True).log(), input)


def log_softmax(input: Tensor, axis: int = -1) -> Tensor:
    return _log_softmax(input, axis)


@custom_gradient(lambda g, result, input: xp.where(result <= 0, 0, g))
def relu(input: Tensor, /) -> Tensor:
    return xp.maximum(input, 0)


def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    x = widened(input)
    return xp.where(x > 0, x, x * negative_slope).astype(input.dtype)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    return xp.where(input <= min_val, min_val, xp.where(input >= max_val, max_val, input))


def relu6(input: Tensor) -> Tensor:
    return hardtanh(input, 0, 6)


def hardsigmoid(input: Tensor) -> Tensor:
    return (relu6(widened(input) + 3) / 6).astype(input.dtype)


def hardswish(input: Tensor) -> Tensor:
    x = widened(input)
    return (x * hardsigmoid(x)).astype(input.dtype)


def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    x = widened(input)
    return xp.where(x > 0, x, alpha * xp.expm1(xp.where(x > 0, 0, x))).astype(input.dtype)


def tanh(input: Tensor) -> Tensor:
    return xp.tanh(input)


def sigmoid(input: Tensor, /) -> Tensor:
    return wrap(composites.sigmoid(float_node(input)))


@custom_gradient(lambda g, result, input: widened(g) * sigmoid(-behind_barrier(input)))
def logsigmoid(input: Tensor, /) -> Tensor:
    x = widened(input)
    return (xp.minimum(x, 0) - xp.log1p((-x.abs()).exp())).astype(input.dtype)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    x = widened(input)
    return xp.where(x * beta > threshold, x, -logsigmoid(x * -beta) / beta).astype(input.dtype)


def mish(input: Tensor) -> Tensor:
    x = widened(input)
    return (x * softplus(x).tanh()).astype(input.dtype)


def _silu_gradient(g: Tensor, result: Tensor, input: Tensor) -> Tensor:
    x = behind_barrier(input)
    gate = sigmoid(x)
    return widened(g) * gate * (1 + x * (1 - gate))


@custom_gradient(_silu_gradient)
def silu(input: Tensor, /) -> Tensor:
    x = widened(input)
    return (x / (1 + (-x).exp())).astype(input.dtype)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise InputError(f"approximate must be 'none' or 'tanh', not {approximate!r}.")
    return wrap(composites.gelu(float_node(input), is_exact=approximate == "none"))
