"""Quantising and dequantising, and the operators that are a float one between those two."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import InputError
from snuggrad.frontend.base.sizes import as_axis
from snuggrad.nn import functional as F
from snuggrad.onnx.narrow import NARROW, NarrowFloat, unpacked
from snuggrad.onnx.rules import windows
from snuggrad.onnx.rules.elementwise import leaky_relu
from snuggrad.onnx.table import MICROSOFT, OWN, dtype_of, require_among, rule


@rule(OWN + "Unpack")
def unpack(packed: Tensor, *, code: int, shape: tuple[int, ...]) -> Tensor:
    """A constant of a narrow type."""
    return NARROW[code].decoded(packed)[: math.prod(shape)].reshape(shape)


def _spread(parameter: Tensor, x: Tensor, axis: int, block: int) -> Tensor:
    """A scale or a zero point: for all of `x`, or for each place or block along `axis`."""
    if parameter.size == 1 and not block:
        return parameter.reshape(())
    axis = as_axis(axis, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = -(-length // max(block, 1))
    if parameter.shape != (wanted := (*before, blocks, *after) if block else (length,)):
        raise InputError(
            f"For {x.shape}, scales and zero points must be {wanted}, not {parameter.shape}."
        )
    if not block:
        return parameter.reshape(length, *[1] * len(after))
    each = sg.broadcast_to(
        sg.expand_dims(parameter, axis=axis + 1), (*before, blocks, block, *after)
    )
    return each.reshape(*before, blocks * block, *after)[(*[slice(None)] * axis, slice(length))]


@rule("QuantizeLinear", MICROSOFT + "QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    exact = dtype_of(precision) if precision else scale.dtype
    exact = exact if exact.is_float else sg.float32
    y = x.astype(exact) / _spread(scale, x, axis, block_size).astype(exact)
    y = y.astype(exact.computed_as)
    shift = None if zero is None else _spread(zero, x, axis, block_size).astype(y.dtype)
    if isinstance(narrow := NARROW.get(output_dtype), NarrowFloat):
        return narrow.converted(y if shift is None else y + shift, saturate)
    dtype = sg.uint8 if zero is None else zero.dtype
    dtype = narrow.holder if narrow else dtype_of(output_dtype) if output_dtype else dtype
    y, bounds = sg.round(y) if shift is None else sg.round(y) + shift, narrow or dtype
    y = sg.where(y > bounds.lowest, y, bounds.lowest)  # and so is NaN
    return sg.where(y < bounds.highest, y, bounds.highest).astype(sg.int32).astype(dtype)


@rule("DequantizeLinear", MICROSOFT + "DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    y = x.astype(wide := dtype.computed_as)
    y = y if zero is None else y - _spread(zero, x, axis, block_size).astype(wide)
    return (y * _spread(scale, x, axis, block_size).astype(wide)).astype(dtype)


@rule("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows = x if x.size != 0 and x.ndim else sg.pad(x.reshape(-1), [(0, 1)])
    # Rows first: that step fuses into the kernel that makes `x`, if it works by rows.
    low, high = sg.minimum(rows.min(-1).min(), 0), sg.maximum(rows.max(-1).max(), 0)
    scale = sg.where(low == high, 1, (high - low) / 255)
    zero = quantize(-low, scale)
    return quantize(x, scale, zero), scale, zero


def _blocks(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, count: int) -> Tensor:
    """Rows of `count` blocks. Zero points are floats, or packed like the codes, or the middle."""
    *rows, length = codes.shape
    codes, wide = codes.reshape(*rows, count, length // count), scales.dtype.computed_as
    zero: Any = 1 << bits - 1
    if zeros is not None:
        zero = (zeros if zeros.dtype.is_float else unpacked(zeros, bits, sg.int32))[
            ..., :count, None
        ]
    if bits == 8 or (zeros is not None and zeros.dtype.is_float):
        centred: Tensor = codes.astype(wide) - zero
    else:  # as a signed byte, which `generators/reduce/dequantize.py` recognises
        centred = (codes - zero).astype(sg.int8).astype(wide)
    return (centred * scales[..., None].astype(wide)).astype(scales.dtype).reshape(*rows, length)


@rule(MICROSOFT + "MatMulNBits")
def matmul_n_bits(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` allows rounding `x` to fewer bits, which is never done."""
    require_among("bits", bits, (2, 4, 8))
    require_among("g_idx", None if g_idx is None else "an input", [None])
    count = -(-K // block_size)
    codes = unpacked(codes.reshape(N, count * block_size * bits // 8), bits, sg.int32)
    zeros = None if zeros is None else zeros.reshape(N, -1)
    y = x @ _blocks(codes, scales.reshape(N, count), zeros, bits, count)[:, :K].mT
    return y if bias is None else y + bias


@rule(MICROSOFT + "GatherBlockQuantized")
def gather_blocks(
    codes: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    is_packed: bool = True,
) -> Tensor:
    """The codes are packed in uint8, unless their type is a narrow one."""
    require_among("bits", bits, (2, 4, 8))
    if is_packed:
        require_among("quantize_axis", quantize_axis, (-1, codes.ndim - 1))
        codes = unpacked(codes, bits)
        middle = sg.full(scales.shape, 1 << bits - 1, dtype=sg.uint8)
        zeros = middle if zeros is None else unpacked(zeros, bits)[..., : scales.shape[-1]]
    table = dequantize(codes, scales, zeros, axis=quantize_axis, block_size=block_size)
    return sg.take(table, indices, axis=gather_axis)


def _average(x: Tensor, *, count_include_pad: int = 0, ceil_mode: int = 0, **window: Any) -> Tensor:
    """Unlike `AveragePool`, it also counts what `ceil_mode` adds beyond the padding."""
    return windows.averaged(x, ceil_mode, count_include_pad, count_include_pad, **window)


def _between(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A float operator, for one quantised input."""

    def quantized(
        x: Tensor,
        scale: Tensor,
        zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Tensor:
        real = dequantize(sg.moveaxis(x, -1, 1) if channels_last else x, scale, zero)
        y = _like(x, plain(real, **attributes), y_scale, y_zero)
        return sg.moveaxis(y, 1, -1) if channels_last else y

    return quantized


def _like(x: Tensor, real: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return quantize(real, scale, sg.zeros((), dtype=x.dtype) if zero is None else zero)


_POOL = "auto_pad ceil_mode count_include_pad kernel_shape pads strides"
rule(MICROSOFT + "QLinearAveragePool", attributes=_POOL)(_between(_average))
rule(MICROSOFT + "QLinearGlobalAveragePool")(_between(windows.global_average_pool))
rule(MICROSOFT + "QLinearLeakyRelu", attributes="alpha")(_between(leaky_relu))
rule(MICROSOFT + "QLinearSigmoid")(_between(F.sigmoid))


@rule(MICROSOFT + "QLinearSoftmax")
def softmax(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    real = dequantize(x, scale, zero)
    if opset < 13:  # over all axes from `axis` on
        real, axis = real.reshape(*x.shape[: as_axis(axis, x.ndim)], -1), -1
    return _like(x, F.softmax(real, axis).reshape(x.shape), y_scale, y_zero)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def quantized(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        real = function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return _like(a, real, y_scale, y_zero)

    return quantized


rule(MICROSOFT + "QLinearAdd")(_binary(sg.add))
rule(MICROSOFT + "QLinearMul")(_binary(sg.multiply))


@rule(MICROSOFT + "QLinearWhere")
def where(condition: Tensor, *others: Tensor) -> Tensor:
    if len(others) != 8 or any(x is None for x in others):
        raise InputError("It takes 9 inputs.")
    return _binary(lambda a, b: sg.where(condition, a, b))(*others)


@rule(MICROSOFT + "QLinearConcat")
def concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if len(triples) % 3 or any(x is None for x in triples):
        raise InputError("Each of its tensors needs a scale and a zero point.")
    parts = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return quantize(sg.concat([dequantize(*part) for part in parts], axis=axis), scale, zero)
