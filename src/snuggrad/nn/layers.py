"""Layers with weights: linear maps, embeddings and convolutions."""

from __future__ import annotations

import math
from typing import ClassVar

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError
from snuggrad.frontend.ops.creation import zeros
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn import functional as F
from snuggrad.nn import init
from snuggrad.nn.functional.convolution import (
    Sizes,
    convolution,
    margins_of,
    per_axis,
    transposed_convolution,
)
from snuggrad.nn.module import Module, Parameter


class _Affine(Module):
    """Weights and biases start uniform within 1 / sqrt(fan in), as in PyTorch."""

    def _create(
        self, shape: tuple[int, ...], biases: int | None, device: str | None, dtype: DType | None
    ) -> None:
        self.weight = Parameter(zeros(shape, dtype=dtype, device=device))
        self.bias = None if biases is None else Parameter(zeros(biases, dtype=dtype, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fan_in = math.prod(self.weight.shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)


class Linear(_Affine):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self._create((out_features, in_features), out_features if bias else None, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Embedding(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        self.weight = Parameter(zeros((num_embeddings, embedding_dim), dtype=dtype, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)


class _Sliding(_Affine):
    _rank: ClassVar[int]

    def _slide(
        self,
        channels: tuple[int, int],
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
    ) -> None:
        if groups < 1 or any(count % groups for count in channels):
            raise InputError(
                f"{groups} groups do not divide {channels[0]} and {channels[1]} channels."
            )
        (self.in_channels, self.out_channels), self.groups = channels, groups
        self.kernel_size = per_axis(kernel_size, self._rank, "kernel_size")
        self.stride = per_axis(stride, self._rank, "stride")
        self.dilation = per_axis(dilation, self._rank, "dilation")


class _Conv(_Sliding):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self._slide((in_channels, out_channels), kernel_size, stride, dilation, groups)
        margins_of(padding, self.kernel_size, self.stride, self.dilation)  # which checks it
        self.padding = padding
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self._create(shape, out_channels if bias else None, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.dilation, self.groups
        return convolution(self._rank)(input, self.weight, self.bias, *geometry)


class Conv1d(_Conv):
    _rank = 1


class Conv2d(_Conv):
    _rank = 2


class Conv3d(_Conv):
    _rank = 3


class _ConvTranspose(_Sliding):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self._slide((in_channels, out_channels), kernel_size, stride, dilation, groups)
        self.padding = per_axis(padding, self._rank, "padding", least=0)
        self.output_padding = per_axis(output_padding, self._rank, "output_padding", least=0)
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self._create(shape, out_channels if bias else None, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return transposed_convolution(self._rank)(input, self.weight, self.bias, *geometry)


class ConvTranspose1d(_ConvTranspose):
    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    _rank = 3
