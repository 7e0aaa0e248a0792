"""Normalization layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from snuggrad.core.dtypes import DType, int64
from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend.base.handle import value_of, write_later
from snuggrad.frontend.base.transaction import atomic
from snuggrad.frontend.ops.creation import ones, zeros
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn import functional as F
from snuggrad.nn.module import Module, Parameter


class _Norm(Module):
    def _create(
        self,
        shape: int | Sequence[int],
        scales: bool,
        shifts: bool,
        device: str | None,
        dtype: DType | None,
    ) -> None:
        self.weight = Parameter(ones(shape, dtype=dtype, device=device)) if scales else None
        self.bias = (
            Parameter(zeros(shape, dtype=dtype, device=device)) if scales and shifts else None
        )


class LayerNorm(_Norm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape, self.eps = normalized_shape, eps
        self._create(normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape, self.eps = normalized_shape, eps
        self._create(normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise InputError(f"{num_groups} groups do not divide {num_channels} channels.")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self._create(num_channels, affine, True, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(_Norm):
    """With `momentum=None`, the running statistics are the plain average over all batches."""

    _ranks: ClassVar[tuple[int, ...]]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self._create(num_features, affine, True, device, dtype)
        for name, buffer in {
            "running_mean": zeros(num_features, dtype=dtype, device=device),
            "running_var": ones(num_features, dtype=dtype, device=device),
            "num_batches_tracked": zeros((), dtype=int64, device=device),
        }.items():
            self.register_buffer(name, buffer if track_running_stats else None)

    @atomic
    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._ranks:
            raise ShapeError(f"{type(self).__name__} cannot take the shape {input.shape}.")
        count, momentum = self.num_batches_tracked, self.momentum or 0.0
        share: Tensor | float = momentum
        if self.training and count is not None and self.momentum is None:
            share = 1 / (count + 1).astype(input.dtype.computed_as)
        state = self.running_mean, self.running_var, self.weight, self.bias
        result = F.batch_norm(input, *state, self.training or count is None, share, self.eps)
        if self.training and count is not None:
            write_later(count, value_of(count + 1))
        return result


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)
