"""Initialisers. Each writes a lazy value into a tensor and returns that tensor."""

from __future__ import annotations

import math
from typing import TypeVar

from snuggrad import random
from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.tensor import Tensor

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

T = TypeVar("T", bound=Tensor)


def _filled(tensor: T, value: Tensor) -> T:
    tensor[...] = value.astype(tensor.dtype)
    return tensor


def constant_(tensor: T, val: float) -> T:
    return _filled(tensor, xp.full_like(tensor, val))


def zeros_(tensor: T) -> T:
    return constant_(tensor, 0)


def ones_(tensor: T) -> T:
    return constant_(tensor, 1)


def uniform_(tensor: T, a: float = 0.0, b: float = 1.0) -> T:
    value = random.uniform(tensor.shape, a, b, dtype=tensor.dtype, device=tensor.device)
    return _filled(tensor, value)


def normal_(tensor: T, mean: float = 0.0, std: float = 1.0) -> T:
    value = random.normal(tensor.shape, mean, std, dtype=tensor.dtype, device=tensor.device)
    return _filled(tensor, value)


def trunc_normal_(
    tensor: T, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> T:
    """Normally distributed between `a` and `b`, by inverting the CDF."""
    if not (std > 0 and a < b):
        raise InputError(f"trunc_normal_ needs std > 0 and a < b, not {std}, {a} and {b}.")
    low, high = (math.erf((x - mean) / std / math.sqrt(2)) for x in (a, b))
    dtype = tensor.dtype.computed_as
    chance = random.uniform(tensor.shape, low, high, dtype=dtype, device=tensor.device)
    spread = _inverse_erf(chance.clip(-1 + 2**-24, 1 - 2**-24))
    return _filled(tensor, (spread * (std * math.sqrt(2)) + mean).clip(a, b))


def _inverse_erf(y: Tensor) -> Tensor:
    """Winitzki's approximation, good to 2e-3, and then two Newton steps."""
    log = xp.log1p(-y * y)
    middle = 2 / (math.pi * 0.147) + log / 2
    x = xp.copysign(((middle * middle - log / 0.147).sqrt() - middle).abs().sqrt(), y)
    for _ in range(2):
        x = x - (xp.erf(x) - y) * (x * x).exp() * (math.sqrt(math.pi) / 2)
    return x


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    gains = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
    name = "linear" if nonlinearity.startswith("conv") else nonlinearity
    if name not in gains:
        raise InputError(f"No gain is known for {name!r}, only for leaky_relu, {', '.join(gains)}.")
    return gains[name]


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ShapeError(f"Fan in and fan out need two dimensions, not the shape {tensor.shape}.")
    outputs, inputs, *window = (max(size, 1) for size in tensor.shape)
    return {"fan_in": inputs * math.prod(window), "fan_out": outputs * math.prod(window)}


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(tensor)):
        raise InputError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}.")
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])


def xavier_uniform_(tensor: T, gain: float = 1.0) -> T:
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: T, gain: float = 1.0) -> T:
    return normal_(tensor, 0, _xavier_std(tensor, gain))


def kaiming_uniform_(
    tensor: T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> T:
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(
    tensor: T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> T:
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity))
