"""Weight-only quantisation to 8 or 4 bits. Dequantising is arithmetic that fuses into products."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.errors import InputError
from snuggrad.models.weights import HEAD
from snuggrad.nn import functional as F
from snuggrad.nn.functional.dense import with_bias
from snuggrad.nn.module import overwrite

GROUPS = {"int8": 64, "int4": 32}  # weights along a row that share a scale
REFITS = 3  # rounds that fit an int4 group's scale and minimum to its codes
BLOCK = 1 << 20  # weights that are quantised at once


class Quantized(nn.Module):
    """A matrix of (outputs, inputs), with each row cut into groups.

    In int8 a weight is `code * scale`. In int4 it is `code * scale + minimum`, and a byte holds
    a code from each half of its group, so that a vector of bytes gives two contiguous vectors.
    """

    codes: sg.Tensor
    scales: sg.Tensor
    leasts: sg.Tensor  # the minimums, under the key that stored state dicts have

    _state_aliases: ClassVar[Mapping[str, str]] = {"minimums": "leasts"}

    def __init__(self, kind: str, like: sg.Tensor, is_transposed: bool) -> None:
        """With `is_transposed`, `like` and what `quantize` takes are (inputs, outputs)."""
        self.kind, self.is_transposed = kind, is_transposed
        blank = sg.zeros(like.shape[::-1] if is_transposed else like.shape, device=like.device)
        self.inputs = blank.shape[1]
        for name, part in self._parts(blank).items():
            self.register_buffer(name, sg.zeros_like(part))

    @property
    def minimums(self) -> sg.Tensor:
        return self.leasts

    def quantize(self, weight: NDArray[Any]) -> None:
        """A block of rows at a time, so that the device never holds the whole matrix in floats."""
        weight, own = weight.T if self.is_transposed else weight, dict(self.named_buffers())
        quantized = {name: np.empty(x.shape, x.dtype.numpy) for name, x in own.items()}
        rows = max(BLOCK // self.inputs, 1)
        for start in range(0, len(weight), rows):
            parts = self._parts(sg.asarray(weight[start : start + rows], device=self.codes.device))
            sg.realize(parts)
            for name, part in parts.items():
                quantized[name][start : start + rows] = part.numpy()
        overwrite((own[name], array) for name, array in quantized.items())

    def assign(self, weight: sg.Tensor) -> None:
        """Like `quantize`, but lazily, for a weight that is itself lazy."""
        parts = self._parts(weight.T if self.is_transposed else weight)
        overwrite((x, parts[name]) for name, x in self.named_buffers())

    def _parts(self, weight: sg.Tensor) -> dict[str, sg.Tensor]:
        size = GROUPS[self.kind]
        padded = F.pad(weight.astype(sg.float32), (0, -self.inputs % size))
        groups = padded.reshape(len(weight), -1, size)
        if self.kind == "int8":
            scales = abs(groups).max(-1, keepdims=True) / 127
            return {"codes": _codes(groups, scales, -127, 127).astype(sg.int8), "scales": scales}
        minimum = groups.min(-1, keepdims=True)
        scale = (groups.max(-1, keepdims=True) - minimum) / 15
        for _ in range(REFITS):
            scale, minimum = _fitted(_codes(groups - minimum, scale, 0, 15), groups)
        scales, minimums = scale.astype(sg.bfloat16), minimum.astype(sg.bfloat16)
        codes = _codes(groups - minimums, scales, 0, 15).astype(sg.uint8)
        codes = codes[..., : size // 2] | codes[..., size // 2 :] << 4
        return {"codes": codes, "scales": scales, "leasts": minimums}

    def dequantized(self, rows: sg.Tensor | None = None) -> sg.Tensor:
        """The matrix, or some of its rows, in float32."""
        codes, scales, *minimums = (
            x if rows is None else F.embedding(rows, x) for x in self.buffers()
        )
        if self.kind == "int8":
            groups = codes.astype(sg.float32) * scales
        else:
            shifts = (sg.arange(2, device=codes.device) * 4).astype(sg.int32)[:, None]
            nibbles = (codes.astype(sg.int32)[..., None, :] >> shifts & 15).astype(sg.float32)
            groups = nibbles.reshape(*codes.shape[:-1], GROUPS["int4"]) * scales + minimums[0]
        whole = groups.reshape(*groups.shape[:-2], groups.shape[-2] * groups.shape[-1])
        return whole[..., : self.inputs]


def _fitted(codes: sg.Tensor, groups: sg.Tensor) -> tuple[sg.Tensor, sg.Tensor]:
    """The scale and the minimum that fit these codes best, by least squares."""
    middle = codes.mean(-1, keepdims=True)
    spread = ((codes - middle) ** 2).sum(-1, keepdims=True)
    scale = ((codes - middle) * groups).sum(-1, keepdims=True) / sg.maximum(spread, 0.5)
    return scale, groups.mean(-1, keepdims=True) - scale * middle


def _codes(values: sg.Tensor, scales: sg.Tensor, lowest: int, highest: int) -> sg.Tensor:
    """The nearest codes. A scale that is NaN still gives NaN when they are dequantised."""
    return sg.clip(sg.round(sg.where(scales > 0, values / scales, 0)), lowest, highest)


def linear(x: sg.Tensor, weight: sg.Tensor | Quantized) -> sg.Tensor:
    if not isinstance(weight, Quantized):
        return F.linear(x, weight)
    product = F.linear(x.astype(sg.float32), weight.dequantized())
    return product.astype(x.dtype) if product.dtype is sg.float32 else product  # else autocast


class QuantizedLinear(nn.Module):
    def __init__(self, weight: Quantized, bias: nn.Parameter | None) -> None:
        self.in_features, self.out_features = weight.inputs, len(weight.codes)
        self.weight, self.bias = weight, bias

    def forward(self, input: sg.Tensor) -> sg.Tensor:
        return with_bias(linear(input, self.weight), self.bias)


class QuantizedEmbedding(nn.Module):
    """It gives float32, which the model converts to the dtype of its activations."""

    def __init__(self, weight: Quantized) -> None:
        self.weight = weight

    def forward(self, input: sg.Tensor) -> sg.Tensor:
        return self.weight.dequantized(input)


def quantize_layers(model: nn.Module, kind: str | None, table: str) -> dict[str, Quantized]:
    """Give empty quantised weights to the linear layers, and to the embedding called `table`.

    Each is returned under the name of the parameter that it replaces.
    """
    if kind is None:
        return {}
    if not isinstance(kind, str) or kind not in GROUPS:
        raise InputError(f"quantize may be {' or '.join(map(repr, GROUPS))}, not {kind!r}.")
    names = {id(x): name for name, x in model.named_parameters() if x.ndim == 2}
    quantized: dict[str, Quantized] = {}
    for parent in list(model.modules()):
        for attribute, layer in list(parent.named_children()):
            weight: Any = getattr(layer, "weight", None)
            name, is_lookup = names.get(id(weight)), isinstance(layer, nn.Embedding)
            if name is None or (is_lookup and name != table):
                continue
            if name not in quantized:  # or it is tied to an earlier layer's
                # The matrices of the vocabulary suffer the most from int4.
                own_kind = "int8" if name in (table, HEAD) else kind
                quantized[name] = Quantized(
                    own_kind, weight, getattr(layer, "is_transposed", False)
                )
            own, bias = quantized[name], getattr(layer, "bias", None)
            parent.add_module(
                attribute, QuantizedEmbedding(own) if is_lookup else QuantizedLinear(own, bias)
            )
    return quantized
