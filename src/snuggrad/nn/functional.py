"""Layers as functions. Halves are computed in float32 and rounded once, as in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence

from snuggrad.core.dtypes import float32, uint64
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.frontend import elementwise
from snuggrad.frontend.attention import scaled_dot_product_attention
from snuggrad.frontend.tensor import Tensor

__all__ = [
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "relu",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
]


def _widened(x: Tensor, name: str) -> Tensor:
    if not x.dtype.is_float:
        raise DTypeError(f"{name} takes floats, not {x.dtype}. Convert with astype.")
    return x.astype(float32, copy=False) if x.dtype.is_half else x


def _shifted(x: Tensor, axis: int) -> Tensor:
    """`x` less its largest element along `axis`, which keeps `exp` from overflowing."""
    return x if isinstance(x.size, int) and not x.size else x - x.max(axis, keepdims=True)


def softmax(input: Tensor, axis: int = -1) -> Tensor:
    powers = _shifted(_widened(input, "softmax"), axis).exp()
    return (powers / powers.sum(axis, keepdims=True)).astype(input.dtype)


def log_softmax(input: Tensor, axis: int = -1) -> Tensor:
    shifted = _shifted(_widened(input, "log_softmax"), axis)
    return (shifted - shifted.exp().sum(axis, keepdims=True).log()).astype(input.dtype)


def relu(input: Tensor) -> Tensor:
    return elementwise.maximum(input, 0)


def sigmoid(input: Tensor) -> Tensor:
    return (1 / (1 + (-_widened(input, "sigmoid")).exp())).astype(input.dtype)


def silu(input: Tensor) -> Tensor:
    x = _widened(input, "silu")
    return (x / (1 + (-x).exp())).astype(input.dtype)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    x = _widened(input, "gelu")
    if approximate == "none":
        result = 0.5 * x * (1 + elementwise.erf(x * math.sqrt(0.5)))
    elif approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper
        factor = -2 * math.sqrt(2 / math.pi)
        result = x / (1 + (x * (factor + factor * 0.044715 * (x * x))).exp())
    else:
        raise InputError(f"approximate must be 'none' or 'tanh', not {approximate!r}.")
    return result.astype(input.dtype)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    result = input @ weight.T
    return result if bias is None else result + bias


def embedding(input: Tensor, weight: Tensor) -> Tensor:
    """The rows of `weight` that `input` names. A negative id is out of range."""
    if not input.dtype.is_integer:
        raise DTypeError(f"embedding takes integer ids, not {input.dtype}.")
    return weight[input.astype(uint64)]


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ShapeError(f"layer_norm over {shape} cannot take an input of shape {input.shape}.")
    x, axes = _widened(input, "layer_norm"), tuple(range(-len(shape), 0))
    centred = x - x.mean(axes, keepdims=True)
    result = centred * (1 / ((centred * centred).mean(axes, keepdims=True) + eps).sqrt())
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).astype(input.dtype)
