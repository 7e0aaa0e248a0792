"""Matrix products and norms."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.frontend.base.sizes import as_axis
from snuggrad.nn import functional as F
from snuggrad.onnx.table import dtype_of, rule

rule("Einsum")(lambda *xs, equation: sg.einsum(equation.replace(" ", ""), *xs).astype(xs[0].dtype))
rule("MatMul")(lambda a, b: (a @ b).astype(a.dtype))


@rule("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = (a.mT if transA else a) @ (b.mT if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else c * beta)
    return y.astype(a.dtype)


def _wide(x: Tensor) -> Tensor:
    return x.astype(x.dtype.computed_as)


def _by_channel(vector: Tensor, like: Tensor) -> Tensor:
    return _wide(vector).reshape(-1, *[1] * (like.ndim - 2))


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = sg.mean(x, tuple(axes), keepdims=True)
    return mean, sg.mean((x - mean) * (x - mean), tuple(axes), keepdims=True)


@rule("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    axis, stash = as_axis(axis, x.ndim), dtype_of(stash_type)
    y = F.layer_norm(_wide(x), x.shape[axis:], eps=epsilon)
    y = y if scale is None else y * scale
    mean, variance = _moments(_wide(x), range(axis, x.ndim))
    y = y if bias is None else y + bias
    return y.astype(x.dtype), mean.astype(stash), (1 / sg.sqrt(variance + epsilon)).astype(stash)


@rule("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[as_axis(axis, x.ndim) :]
    return (F.rms_norm(_wide(x), shape, eps=epsilon) * scale).astype(scale.dtype)


@rule("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Tensor]:
    used, running = (mean, variance), []
    if training_mode:
        used = _moments(_wide(x), [0, *range(2, x.ndim)])
        running = [
            (old * momentum + new.reshape(-1) * (1 - momentum)).astype(old.dtype)
            for old, new in zip((mean, variance), used, strict=True)
        ]
    factor = _by_channel(scale, x) / sg.sqrt(_by_channel(used[1], x) + epsilon)
    y = (_wide(x) - _by_channel(used[0], x)) * factor + _by_channel(bias, x)
    return [y.astype(x.dtype), *running]


@rule("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, x.shape[1], scale, bias, epsilon)


@rule("GroupNormalization", since=21)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return F.group_norm(x, num_groups, scale, bias, epsilon)


@rule("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = sg.sum(sg.abs(_wide(x)) ** p, axis, keepdims=True) ** (1 / p)
    return sg.where(norm == 0, 0, x / norm).astype(x.dtype)


@rule("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = sg.pad(_wide(x) ** 2, widths)
    total = functools.reduce(sg.add, (squares[:, n : n + x.shape[1]] for n in range(size)))
    return (x / (bias + alpha / size * total) ** beta).astype(x.dtype)
