"""Quantised weights, which stay packed. Dequantising is arithmetic that fuses into products."""

from snuggrad.models.quantize.kinds import GGUF_KINDS, KINDS, OWN_KINDS
from snuggrad.models.quantize.layers import (
    QuantizedEmbedding,
    QuantizedLinear,
    linear,
    quantize_layers,
)
from snuggrad.models.quantize.matrix import Quantized

__all__ = [
    "GGUF_KINDS",
    "KINDS",
    "OWN_KINDS",
    "Quantized",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "linear",
    "quantize_layers",
]
