"""Convolutions, on (batch, channels, *space). The batch may be left out."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.core.index import Size
from snuggrad.frontend.base.context import product_dtype, require
from snuggrad.frontend.base.handle import wrap
from snuggrad.frontend.base.operands import promoted
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph import build
from snuggrad.graph.node import Geometry, Node
from snuggrad.nn.functional.dense import with_bias

Sizes = int | Sequence[int]  # one for every spatial axis, or one for each


def per_axis(value: Sizes, rank: int, name: str, least: int = 1) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, value if isinstance(value, Sequence) else [value]))
    sizes = sizes * rank if len(sizes) == 1 else sizes
    if len(sizes) != rank or min(sizes) < least:
        raise InputError(f"{name} must be one or {rank} integers of at least {least}, not {value}.")
    return sizes


def require_room(size: Size, input: Tensor) -> None:
    """`size` is that of the result along some axis."""
    shape = input.shape
    require(size - 1, lambda: ShapeError(f"The input of shape {shape} is smaller than the window."))


def _operands(rank: int, input: Tensor, weight: Tensor, groups: int) -> tuple[Node, Node]:
    image, weights = promoted([input, weight])
    if not image.dtype.is_float:
        raise DTypeError(f"A convolution takes floats, not {image.dtype}.")
    if len(image.shape) not in (rank + 1, rank + 2) or len(weights.shape) != rank + 2:
        raise ShapeError(
            f"A convolution over {rank} axes cannot take an input of shape {image.shape} and "
            f"weights of shape {weights.shape}."
        )
    if groups < 1 or weight.shape[0] % groups:
        raise ShapeError(f"{groups} groups do not divide the weights of shape {weights.shape}.")
    image = build.reshape(image, (1, *image.shape)[-rank - 2 :])
    dtype = product_dtype(image.dtype)
    return build.cast(image, dtype), build.cast(weights, dtype)


def _check_channels(image: Node, channels: Size) -> None:
    if image.shape[1] != channels:
        raise ShapeError(
            f"The weights take {channels} channels, but the input of shape {image.shape} has "
            f"{image.shape[1]}."
        )


def _finished(result: Node, input: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        if bias.shape != result.shape[1:2]:
            raise ShapeError(f"{result.shape[1]} channels cannot take a bias of {bias.shape}.")
        bias = bias.reshape(*bias.shape, *[1] * (len(result.shape) - 2))
    return with_bias(wrap(build.reshape(result, result.shape[-input.ndim :])), bias)


def convolution(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """`weight` is (outputs, channels // groups, *filter). `padding` may also be "same"."""
        image, weights = _operands(rank, input, weight, groups)
        _check_channels(image, weights.shape[1] * groups)
        steps, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
        margins = margins_of(padding, weight.shape[2:], steps, dilations)
        result = build.conv(image, weights, Geometry(steps, margins, dilations, groups))
        for size in result.shape[2:]:
            require_room(size, input)
        return _finished(result, input, bias)

    return conv


def margins_of(
    padding: Sizes | str, window: Sequence[int], steps: Sequence[int], dilations: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    if not isinstance(padding, str):
        return tuple((n, n) for n in per_axis(padding, len(window), "padding", least=0))
    if padding == "valid":
        return ((0, 0),) * len(window)
    if padding != "same" or set(steps) != {1}:
        raise InputError(f"padding may be 'valid', or 'same' at stride 1, but not {padding!r}.")
    totals = [(size - 1) * apart for size, apart in zip(window, dilations, strict=True)]
    return tuple((total // 2, total - total // 2) for total in totals)


def transposed_convolution(rank: int) -> Callable[..., Tensor]:
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """`weight` is (channels, outputs // groups, *filter)."""
        image, weights = _operands(rank, input, weight, groups)
        _check_channels(image, weights.shape[0])
        steps, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
        cuts = per_axis(padding, rank, "padding", least=0)
        extras = per_axis(output_padding, rank, "output_padding", least=0)
        shape, margins = [image.shape[0], weights.shape[1] * groups], []
        for axis, (cut, extra) in enumerate(zip(cuts, extras, strict=True)):
            if extra >= max(steps[axis], dilations[axis]):
                raise InputError("output_padding must be less than the stride or the dilation.")
            margins.append((cut, max(cut - extra, 0)))
            reach = (weights.shape[2 + axis] - 1) * dilations[axis]
            shape.append((image.shape[2 + axis] - 1) * steps[axis] + reach + 1 - sum(margins[-1]))
            require_room(shape[-1], input)
        geometry = Geometry(steps, tuple(margins), dilations, groups)
        result = build.conv_image(image, weights, geometry, tuple(shape))
        for axis, (cut, extra) in enumerate(zip(cuts, extras, strict=True), 2):
            result = build.pad(result, axis, 0, max(extra - cut, 0), 0)  # beyond every filter
        return _finished(result, input, bias)

    return conv_transpose


conv1d, conv2d, conv3d = map(convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(transposed_convolution, (1, 2, 3))
