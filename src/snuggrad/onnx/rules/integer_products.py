"""Products and convolutions of 8-bit integers, which are summed exactly in int32.

All are brought to uint8 by int8, which a CPU multiplies fastest. The zero points are applied to the
sums: `(x - a) @ (w - b) = x @ w - a * sum(w) - b * (sum(x) - K * a)`. For a constant `w`,
`quantized_graph.py` converts it at load, and passes `sum(w)` as the further input `sums`.
"""

from __future__ import annotations

import math
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.core.index import high
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.base.sizes import as_size, as_sizes
from snuggrad.graph import build
from snuggrad.graph.node import Geometry
from snuggrad.nn.functional.convolution import require_room
from snuggrad.onnx.rules.quantization import quantize, quantize_dynamically
from snuggrad.onnx.rules.windows import WINDOW, windows_of
from snuggrad.onnx.table import MICROSOFT, OWN, UnsupportedError, rule

Maybe = Tensor | None

DEEPEST = 2**31 // 255**2  # the longest sum that cannot overflow


def _as(dtype: Any, x: Tensor, zero: Maybe) -> tuple[Tensor, Maybe]:
    """The same differences `x - zero`, with `x` in `dtype` and `zero` in int32."""
    if x.dtype.is_float:
        raise UnsupportedError("A quantised product of floats is not supported.")
    if x.dtype not in (sg.int8, sg.uint8):
        raise DTypeError(f"It multiplies int8 and uint8, not {x.dtype}.")
    zero = None if zero is None else zero.astype(sg.int32)
    if x.dtype is dtype:
        return x, zero
    shift = sg.full((), dtype.lowest - x.dtype.lowest, dtype=sg.int32)
    return (x.astype(sg.uint8) ^ 128).astype(dtype), shift if zero is None else zero + shift


def _by_row(parameter: Tensor) -> Tensor:
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 else parameter


def _by_column(parameter: Tensor) -> Tensor:
    return parameter.reshape(()) if parameter.size == 1 else parameter


@rule("MatMulInteger")
def matmul(
    x: Tensor, weight: Tensor, zero: Maybe = None, weight_zero: Maybe = None, sums: Maybe = None
) -> Tensor:
    if weight.ndim == 1:
        return matmul(x, weight[:, None], zero, weight_zero)[..., 0]
    if x.ndim == 1:
        return matmul(x[None], weight, zero, weight_zero, sums)[..., 0, :]
    (x, zero), (weight, weight_zero) = _as(sg.uint8, x, zero), _as(sg.int8, weight, weight_zero)
    x, weight = x.astype(sg.int32), weight.astype(sg.int32)
    y = x @ weight
    if zero is not None:
        sums = weight.sum(-2, dtype=sg.int32) if sums is None else sums
        y, x = y - _by_row(zero) * sums[..., None, :], x - _by_row(zero)
    if weight_zero is not None:
        y = y - _by_column(weight_zero) * x.sum(-1, keepdims=True, dtype=sg.int32)
    return y


@rule(MICROSOFT + "MatMulIntegerToFloat")
def matmul_to_float(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    zero: Maybe = None,
    weight_zero: Maybe = None,
    bias: Maybe = None,
    sums: Maybe = None,
) -> Tensor:
    wide = scale.dtype.computed_as
    if x.ndim and high(as_size(x.shape[-1])) > DEEPEST:
        left = x.astype(wide) - (0 if zero is None else _by_row(zero).astype(wide))
        y = left @ (weight.astype(wide) - (0 if weight_zero is None else weight_zero.astype(wide)))
    else:
        y = matmul(x, weight, zero, weight_zero, sums).astype(wide)
    y = y * (_by_column(scale).astype(wide) * _by_column(weight_scale).astype(wide))
    return (y if bias is None else y + bias).astype(scale.dtype)


@rule(MICROSOFT + "DynamicQuantizeMatMul")
def dynamic_matmul(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Maybe = None,
    bias: Maybe = None,
    sums: Maybe = None,
) -> Tensor:
    x, scale, zero = quantize_dynamically(x)
    return matmul_to_float(x, weight, scale, weight_scale, zero, weight_zero, bias, sums)


def _requantized(total: Tensor, a: Tensor, b: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    """As in ONNX Runtime, the three scales become one float32 factor."""
    a, b, y_scale = (x.astype(sg.float32) for x in (a, b, y_scale))
    return quantize(total.astype(sg.float32) * (a * b / y_scale), sg.ones(()), y_zero, axis=-2)


@rule("QLinearMatMul")
def quantized_matmul(
    x: Tensor,
    scale: Tensor,
    zero: Maybe,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Maybe,
    y_scale: Tensor,
    y_zero: Tensor,
    sums: Maybe = None,
) -> Tensor:
    total = matmul(x, weight, zero, weight_zero, sums)
    return _requantized(total, _by_row(scale), _by_column(weight_scale), _by_row(y_scale), y_zero)


@rule(MICROSOFT + "QGemm")
def gemm(
    x: Tensor,
    scale: Tensor,
    zero: Maybe,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Maybe,
    bias: Maybe = None,
    y_scale: Maybe = None,
    y_zero: Maybe = None,
    sums: Maybe = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """An int32 bias is in the units of the sums. A float one, from a QDQ group, is a real value."""
    total = matmul(x.mT if transA else x, weight.mT if transB else weight, zero, weight_zero, sums)
    scale, weight_scale = _by_row(scale) * alpha, _by_column(weight_scale)
    return _finished(total, scale, weight_scale, bias, y_scale, y_zero)


def _finished(
    total: Tensor, scale: Tensor, weight_scale: Tensor, bias: Maybe, y_scale: Maybe, y_zero: Maybe
) -> Tensor:
    if bias is not None and not bias.dtype.is_float:
        total, bias = total + bias, None
    if (y_scale is None) != (y_zero is None):
        raise InputError("Its result needs both a scale and a zero point, or neither.")
    if y_scale is not None and y_zero is not None:
        return _requantized(total, scale, weight_scale, y_scale.reshape(()), y_zero)
    wide = scale.dtype.computed_as
    y = total.astype(wide) * (scale.astype(wide) * weight_scale.astype(wide))
    return (y if bias is None else y + bias).astype(scale.dtype)


def _by_channel(parameter: Tensor, image: Tensor) -> Tensor:
    return parameter.reshape(-1, *[1] * (image.ndim - 2))


@rule("ConvInteger", attributes=WINDOW)
def conv(
    x: Tensor,
    weight: Tensor,
    zero: Maybe = None,
    weight_zero: Maybe = None,
    sums: Maybe = None,
    *,
    group: int = 1,
    **window: Any,
) -> Tensor:
    if (
        not x.ndim == weight.ndim > 2
        or x.shape[1] != weight.shape[1] * group
        or weight.shape[0] % group
    ):
        raise ShapeError(f"Weights of {weight.shape} in {group} groups do not fit {x.shape}.")
    (x, zero), (weight, weight_zero) = _as(sg.uint8, x, zero), _as(sg.int8, weight, weight_zero)
    window["kernel_shape"] = weight.shape[2:]
    windows = windows_of(x, **window)
    margins = [(0, 0), (0, 0), *((w.before, w.after) for w in windows)]
    if any(as_sizes(margin) != (0, 0) for margin in margins):
        inside = sg.pad(sg.ones((1, 1, *x.shape[2:]), dtype=sg.bool), margins)
        fill = 0 if zero is None else zero.reshape(()).astype(sg.uint8)
        x = sg.where(inside, sg.pad(x, margins), fill)
    steps, dilations = tuple(w.step for w in windows), tuple(w.dilation for w in windows)
    geometry = Geometry(steps, ((0, 0),) * len(windows), dilations, group)

    def convolved(filters: Tensor) -> Tensor:
        result = build.conv(
            node_of(x.astype(sg.int32)), node_of(filters.astype(sg.int32)), geometry
        )
        for size in result.shape[2:]:
            require_room(size, x)
        return wrap(result)

    y, (outputs, *taps) = convolved(weight), weight.shape
    if zero is not None:
        sums = weight.reshape(outputs, -1).sum(1, dtype=sg.int32) if sums is None else sums
        y = y - zero.reshape(()) * _by_channel(sums, x)
    if weight_zero is not None:
        seen = convolved(sg.ones((group, *taps), dtype=sg.int8))
        seen = seen if zero is None else seen - zero.reshape(()) * math.prod(taps)
        y = y - _by_channel(weight_zero, x) * sg.repeat(seen, outputs // group, axis=1)
    return y


@rule("QLinearConv", MICROSOFT + "QLinearConv", OWN + "QDQConv", attributes=f"group {WINDOW}")
def quantized_conv(
    x: Tensor,
    scale: Tensor,
    zero: Maybe,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Maybe,
    y_scale: Maybe = None,
    y_zero: Maybe = None,
    bias: Maybe = None,
    sums: Maybe = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Tensor:
    x = sg.moveaxis(x, -1, 1) if channels_last else x
    total = conv(x, weight, zero, weight_zero, sums, **attributes)
    bias = None if bias is None else _by_channel(bias, x)
    y = _finished(total, scale.reshape(()), _by_channel(weight_scale, x), bias, y_scale, y_zero)
    return sg.moveaxis(y, 1, -1) if channels_last else y
