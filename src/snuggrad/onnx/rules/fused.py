"""The products, activations and norms that ONNX Runtime's optimiser fuses, but for attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import InputError
from snuggrad.frontend.base.sizes import as_axis
from snuggrad.nn import functional as F
from snuggrad.onnx.rules import layers, windows
from snuggrad.onnx.rules.quantization import dequantize
from snuggrad.onnx.table import MICROSOFT, find_rule, require_among, rule

Maybe = Tensor | None

# The activations that follow a product, and their parameters in order.
_ACTIVATIONS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), 0),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), 1),
    **dict.fromkeys(("Clip", "HardSigmoid", "Selu"), 2),
}


def plus(x: Tensor, *others: Maybe) -> Tensor:
    for other in others:
        x = x if other is None else x + other
    return x


rule(MICROSOFT + "Gelu")(lambda x: F.gelu(x))
rule(MICROSOFT + "BiasGelu")(lambda x, bias: F.gelu(x + bias))
rule(MICROSOFT + "FastGelu")(lambda x, bias=None: F.gelu(plus(x, bias), "tanh"))
rule(MICROSOFT + "GemmFastGelu")(lambda x, w, bias=None: F.gelu(plus(x @ w, bias), "tanh"))
rule(MICROSOFT + "BiasAdd")(lambda x, bias, skip: x + bias + skip)


@rule(MICROSOFT + "QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * F.sigmoid(x * alpha)


@rule(MICROSOFT + "BiasSplitGelu")
def split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    x, half = x + bias, x.shape[-1] // 2
    return x[..., :half] * F.gelu(x[..., half:])


@rule(MICROSOFT + "FusedMatMul")
def matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def operand(x: Tensor, is_transposed: int, has_batch_inside: int) -> Tensor:
        x = sg.moveaxis(x, 0, -2) if has_batch_inside else x
        return x.mT if is_transposed and x.ndim > 1 else x

    y = operand(a, transA, transBatchA) @ operand(b, transB, transBatchB)
    return y if alpha == 1 else y * alpha


def _activated(x: Tensor, name: str, parameters: Sequence[float | None]) -> Tensor:
    require_among("activation", name, ("", *_ACTIVATIONS))
    if not (found := find_rule(name, 13)):
        return x
    given = zip(found.parameters[1 : 1 + _ACTIVATIONS[name]], parameters, strict=False)
    y: Tensor = found.function(x, **{key: value for key, value in given if value is not None})
    return y


@rule(MICROSOFT + "FusedGemm", attributes="alpha beta transA transB")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Maybe = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    y = layers.gemm(a, b, c, **attributes)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(y, activation, (activation_alpha, second))


@rule(MICROSOFT + "FusedConv", attributes=f"group {windows.WINDOW}")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Maybe = None,
    skip: Maybe = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = plus(windows.conv(x, weight, bias, **attributes), skip)
    return _activated(y, activation, activation_params)


@rule("SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    wide, axes = x.astype(x.dtype.computed_as), tuple(range(as_axis(axis, x.ndim), x.ndim))
    inverse = 1 / sg.sqrt(sg.mean(wide * wide, axes, keepdims=True) + epsilon)
    return layers.rms_norm(x, scale, axis=axis, epsilon=epsilon), inverse


@rule(MICROSOFT + "SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Maybe = None,
    bias: Maybe = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = plus(x, bias, skip)
    return *layers.layer_norm(total, scale, shift, epsilon=epsilon), total


@rule(MICROSOFT + "SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Maybe = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = plus(x, bias, skip)
    y, inverse = rms_norm(total, scale, epsilon=epsilon)
    return y, sg.zeros_like(inverse), inverse, total


@rule(MICROSOFT + "EmbedLayerNormalization")
def embed(
    ids: Tensor,
    segment_ids: Maybe,
    words: Tensor,
    positions: Tensor,
    segments: Maybe,
    scale: Tensor,
    shift: Tensor,
    mask: Maybe = None,
    position_ids: Maybe = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The second result counts the ones of each row's mask."""
    places = sg.arange(ids.shape[1]) if position_ids is None else position_ids
    total = sg.take(words, ids, axis=0) + sg.take(positions, places, axis=0)
    if segments is not None and segment_ids is not None:
        total = total + sg.take(segments, segment_ids, axis=0)
    is_seen = sg.zeros(ids.shape, dtype=sg.bool) if mask is None else mask == 1
    y = layers.layer_norm(total, scale, shift, epsilon=epsilon)[0]
    return y, is_seen.sum(1, dtype=sg.int32), total


@rule(MICROSOFT + "QEmbedLayerNormalization")
def quantized_embed(
    ids: Tensor, segment_ids: Maybe, *inputs: Any, epsilon: float = 1e-12
) -> tuple[Tensor, Tensor]:
    """The inputs are the five tables of `embed`, its mask, their scales and their zero points."""
    if len(inputs) != 16 or any(x is None for x in (*inputs[:2], *inputs[3:5])):
        raise InputError("It needs its tables, their scales and their zero points.")
    parts = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    tables: list[Any] = [None if x is None else dequantize(x, *rest) for x, *rest in parts]
    return embed(ids, segment_ids, *[*tables, inputs[5]], epsilon=epsilon)[:2]
