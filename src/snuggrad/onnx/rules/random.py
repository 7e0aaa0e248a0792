"""Random numbers, which are new on each call.

A node with a `seed` has a stream of its own, which starts again at each load. The others draw from
the device's, which `sg.random.seed` sets.
"""

from __future__ import annotations

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.dtypes import DType
from snuggrad.onnx.table import dtype_of, rule
from snuggrad.random import Stream, drawing_from


def _or(code: int | None, default: DType) -> DType:
    return default if code is None else dtype_of(code)


@rule("RandomNormal", draws=True)
def normal(
    *,
    shape: list[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: Stream | None = None,
) -> Tensor:
    with drawing_from(seed):
        return sg.random.normal(shape, mean, abs(scale), dtype=dtype_of(dtype))


@rule("RandomNormalLike", draws=True)
def normal_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: Stream | None = None,
) -> Tensor:
    with drawing_from(seed):
        return sg.random.normal(x.shape, mean, abs(scale), dtype=_or(dtype, x.dtype))


@rule("RandomUniform", draws=True)
def uniform(
    *,
    shape: list[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: Stream | None = None,
) -> Tensor:
    with drawing_from(seed):
        return sg.random.uniform(shape, low, high, dtype=dtype_of(dtype))


@rule("RandomUniformLike", draws=True)
def uniform_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: Stream | None = None,
) -> Tensor:
    with drawing_from(seed):
        return sg.random.uniform(x.shape, low, high, dtype=_or(dtype, x.dtype))


@rule("Bernoulli", draws=True)
def bernoulli(p: Tensor, *, dtype: int | None = None, seed: Stream | None = None) -> Tensor:
    with drawing_from(seed):
        drawn = sg.random.uniform(p.shape, dtype=p.dtype.computed_as)
    return (drawn < p).astype(_or(dtype, p.dtype))


@rule("Multinomial", draws=True)
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: Stream | None = None
) -> Tensor:
    batch, classes = logits.shape
    repeated = sg.broadcast_to(logits[:, None], (batch, sample_size, classes))
    with drawing_from(seed):
        return sg.random.categorical(repeated).astype(dtype_of(dtype))
