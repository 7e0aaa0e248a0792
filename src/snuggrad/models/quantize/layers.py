"""Products with packed matrices, and the layers that hold them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.graph import build
from snuggrad.graph.block_scaled import rounded_in_blocks
from snuggrad.models.quantize.kinds import OWN_KINDS
from snuggrad.models.quantize.matrix import Quantized
from snuggrad.models.weights import HEAD
from snuggrad.nn import functional as F
from snuggrad.nn.functional.dense import with_bias

ROUNDING_DEVICES = ("cpu", "reference")


def linear(
    x: sg.Tensor, weight: sg.Tensor | Quantized, experts: sg.Tensor | None = None
) -> sg.Tensor:
    """`x @ weight.mT`, or with `experts`, `x @ weight[experts].mT`.

    Under `no_grad`, a CPU rounds `x` to 8 bits by blocks, so that the product is one of integers.
    """
    if not isinstance(weight, Quantized):
        return x @ (weight if experts is None else F.embedding(experts, weight)).mT
    if x.shape[-1:] != (weight.inputs,):
        raise ShapeError(f"A matrix of {weight.shape} cannot take inputs of the shape {x.shape}.")
    if x.ndim == 1:
        return linear(x[None], weight, experts)[..., 0, :]
    dtype = active.autocast or x.dtype
    if x.device in ROUNDING_DEVICES and not active.is_recording:
        right, left = node_of(weight.padded(experts).mT), node_of(x.astype(sg.float32))
        left = rounded_in_blocks(build.pad(left, x.ndim - 1, 0, right.shape[-2] - weight.inputs, 0))
    else:
        # Tensor cores need 16-bit factors. One row's sum is faster with the scales taken out of it.
        is_vector = all(n == 1 for n in node_of(x).shape[-2 if len(weight.shape) > 2 else 0 : -1])
        factors = dtype if dtype.is_half and not is_vector else sg.float32
        left = node_of(x.astype(factors))
        right = node_of(weight.dequantized(experts).astype(factors).mT)
    return wrap(build.cast(build.matmul(left, right), dtype))


class QuantizedLinear(nn.Module):
    def __init__(self, weight: Quantized, bias: nn.Parameter | None) -> None:
        self.in_features, self.out_features = weight.inputs, weight.outputs
        self.weight, self.bias = weight, bias

    def forward(self, input: sg.Tensor) -> sg.Tensor:
        return with_bias(linear(input, self.weight), self.bias)


class QuantizedEmbedding(nn.Module):
    """It gives float32, which the model converts to the dtype of its activations."""

    def __init__(self, weight: Quantized) -> None:
        self.weight = weight

    def forward(self, input: sg.Tensor) -> sg.Tensor:
        return self.weight.dequantized(input)


def quantize_layers(
    model: nn.Module, kinds: str | Mapping[str, str] | None, table: str
) -> dict[str, Quantized]:
    """Give empty packed weights to linear layers, stacks of experts, and the embedding `table`.

    `kinds` is one of our own kinds for all of them, or a kind for each parameter that is to be
    packed. Each weight is returned under the name of the parameter that it replaces. A stack is a
    module's `weight` with three axes. That module stays, and passes its weight to `linear`.
    A layer whose `is_quantizable` is false is left alone.
    """
    if kinds is None:
        return {}
    names = {id(x): name for name, x in model.named_parameters() if x.ndim in (2, 3)}
    if isinstance(kinds, str) and kinds in OWN_KINDS:
        # The matrices of the vocabulary suffer the most from int4.
        kinds = dict.fromkeys(names.values(), kinds) | {table: "int8", HEAD: "int8"}
    elif not isinstance(kinds, Mapping):
        raise InputError(f"quantize may be {' or '.join(map(repr, OWN_KINDS))}, not {kinds!r}.")
    quantized: dict[str, Quantized] = {}
    for parent in list(model.modules()):
        for attribute, layer in list(parent.named_children()):
            weight: Any = getattr(layer, "weight", None)
            name, is_lookup = names.get(id(weight)), isinstance(layer, nn.Embedding)
            if name is None or name not in kinds or (is_lookup and name != table):
                continue
            if not getattr(layer, "is_quantizable", True):
                continue
            if name not in quantized:  # or it is tied to an earlier layer's
                is_transposed = getattr(layer, "is_transposed", False)
                quantized[name] = Quantized(kinds[name], weight, is_transposed)
            own, bias = quantized[name], getattr(layer, "bias", None)
            if weight.ndim == 3:
                delattr(layer, "weight")
                layer.add_module("weight", own)
            else:
                packed = QuantizedEmbedding(own) if is_lookup else QuantizedLinear(own, bias)
                parent.add_module(attribute, packed)
    return quantized
