"""Random numbers. They come from `sg.random`, so only their distributions are PyTorch's."""

from __future__ import annotations

import math
from typing import Any

from snuggrad import random
from snuggrad.nn.functional.dense import with_dropout
from snuggrad.pytorch.rules.common import F, Rule, checked, widely, xp


def _fractions(like: Any) -> Any:
    """In (0, 1), so that their logarithms are finite and not zero."""
    return xp.maximum(random.uniform(like.shape, dtype=widely(like).dtype), 2.0**-54)


def _normal(mean: Any, std: Any) -> Any:
    """PyTorch passes no gradient through it."""
    mean, std = xp.broadcast_arrays(*(widely(xp.asarray(x)).detach() for x in (mean, std)))
    return checked(mean + std * random.normal(mean.shape, dtype=mean.dtype), std >= 0)


def _multinomial(weights: Any, count: int, replaces: bool) -> Any:
    x = widely(weights.detach())
    totals = xp.cumulative_sum(x, -1)
    is_valid = xp.all((x >= 0) & xp.isfinite(x), -1, keepdims=True) & (totals[..., -1:] > 0)
    if replaces:
        logits = xp.broadcast_to(xp.log(x)[..., None, :], (*x.shape[:-1], count, x.shape[-1]))
        return checked(random.categorical(logits), is_valid)
    # Each position waits for an exponential time, and the first to come are drawn.
    return checked(xp.topk(x / -xp.log(_fractions(x)), count).indices, is_valid)


def _dropout(x: Any, p: float, training: Any) -> Any:
    """The mask costs nothing unless it is read."""
    if training is False or p == 0:
        return x.copy(), xp.ones(x.shape, dtype=xp.bool)
    return with_dropout(x, p, x.shape)


def _rrelu(x: Any, noise: Any, low: float, high: float, training: bool) -> Any:
    if not training:
        return F.leaky_relu(x, (low + high) / 2), noise
    slopes = xp.where(x > 0, 1, random.uniform(x.shape, low, high, dtype=x.dtype))
    return x * slopes, slopes


RULES: dict[str, Rule] = {
    "rand": lambda shape, *, dtype: random.uniform(shape, dtype=dtype),
    "randn": lambda shape, *, dtype: random.normal(shape, dtype=dtype),
    "rand_like": lambda x, *, dtype: random.uniform(x.shape, dtype=dtype),
    "randn_like": lambda x, *, dtype: random.normal(x.shape, dtype=dtype),
    "randint": lambda high, shape, *, dtype: random.randint(0, high, shape),
    "randint.low": lambda low, high, shape, *, dtype: random.randint(low, high, shape),
    "randint_like": lambda x, high, *, dtype: random.randint(0, high, x.shape),
    "randint_like.low_dtype": lambda x, low, high, *, dtype: random.randint(low, high, x.shape),
    "randperm": lambda n, *, dtype: random.permutation(n),
    "bernoulli.p bernoulli.Tensor": lambda x, p: random.uniform(x.shape) < p,
    "bernoulli": lambda p: random.uniform(p.shape) < p,
    "uniform": lambda x, low, high: random.uniform(x.shape, low, high, dtype=x.dtype),
    "normal_functional": lambda x, mean, std: random.normal(x.shape, mean, std, dtype=x.dtype),
    "normal.float_float": lambda mean, std, shape, *, dtype: random.normal(
        shape, mean, std, dtype=dtype
    ),
    "normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor": _normal,
    "log_normal": lambda x, mean, std: xp.exp(random.normal(x.shape, mean, std)),
    "exponential": lambda x, rate: xp.log(_fractions(x)) / -rate,
    "geometric": lambda x, p: xp.ceil(xp.log(_fractions(x)) / math.log1p(-p)),
    "cauchy": lambda x, median, scale: median + scale * xp.tan(math.pi * (_fractions(x) - 0.5)),
    "multinomial": _multinomial,
    "native_dropout": _dropout,
    "rrelu_with_noise_functional": _rrelu,
}
