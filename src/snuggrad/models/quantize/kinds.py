"""The kinds of packed weights: the tensors that each is stored in, and what those mean."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from snuggrad.core.dtypes import DType, bfloat16, float16, float32, int8, uint8
from snuggrad.core.operators import Op
from snuggrad.graph import build
from snuggrad.graph.block_scaled import in_blocks, joined, unpacked
from snuggrad.graph.formula import Term, apply
from snuggrad.graph.node import Node

RUN = 32  # weights whose bit fields share bytes
SUPER_BLOCK = 256  # weights of a K-quant that share a float


@dataclass(frozen=True)
class Part:
    """A tensor of (..., outputs, spans, `length`), with a span for so many `weights` of a row."""

    dtype: DType
    weights: int
    length: int = 1


@dataclass(frozen=True)
class Kind:
    """A weight is `(code - zero) * scale + minimum`.

    | Part | Holds |
    | `codes` | a code's low 4 bits, or all 8 |
    | `highs` | its fifth and sixth bit |
    | `scales`, `leasts` | the scales and the minimums |
    | `subscales`, `subleasts` | in a K-quant, integers by which each group multiplies those |
    """

    group: int  # weights along a row that share a scale
    parts: Mapping[str, Part]
    zero: int = 0

    @property
    def block(self) -> int:
        """A stored row has a multiple of this many weights."""
        return max(part.weights for part in self.parts.values())

    def dequantized(self, parts: Mapping[str, Node]) -> Node:
        """Rows of float32."""
        codes = (
            Term(parts["codes"]) if parts["codes"].dtype is int8 else unpacked(parts["codes"], 4)
        )
        if "highs" in parts:
            highs = unpacked(parts["highs"], self.parts["highs"].length * 8 // RUN)
            codes = apply(Op.OR, codes, apply(Op.SHIFT_LEFT, highs, 4))
        codes = codes - self.zero if self.zero else codes
        groups = _widened(in_blocks(joined(codes.node), self.group)) * _factors(parts, "scales")
        return joined((groups + _factors(parts, "leasts") if "leasts" in parts else groups).node)


def _widened(x: Node) -> Term:
    return Term(build.cast(x, float32))


def _factors(parts: Mapping[str, Node], name: str) -> Term:
    """One for each group."""
    if (integers := parts.get("sub" + name)) is None:
        return _widened(parts[name])
    factors = _widened(parts[name]) * _widened(integers)
    return Term(in_blocks(joined(factors.node), 1))


_NIBBLES = {"codes": Part(uint8, RUN, RUN // 2)}
_FIFTH = {"highs": Part(uint8, RUN, RUN // 8)}
_SCALES = {"scales": Part(float16, 32)}
_TWO_LEVELS = {
    "scales": Part(float16, SUPER_BLOCK),
    "subscales": Part(uint8, SUPER_BLOCK, 8),
    "leasts": Part(float16, SUPER_BLOCK),
    "subleasts": Part(uint8, SUPER_BLOCK, 8),
}
_SIXTEENS = {"scales": Part(float16, SUPER_BLOCK), "subscales": Part(int8, SUPER_BLOCK, 16)}

OWN_KINDS = {
    "int8": Kind(64, {"codes": Part(int8, 64, 64), "scales": Part(float32, 64)}),
    "int4": Kind(32, _NIBBLES | {"scales": Part(bfloat16, 32), "leasts": Part(bfloat16, 32)}),
}
GGUF_KINDS = {
    "Q4_0": Kind(32, _NIBBLES | _SCALES, zero=8),
    "Q5_0": Kind(32, _NIBBLES | _FIFTH | _SCALES, zero=16),
    "Q8_0": Kind(32, {"codes": Part(int8, 32, 32)} | _SCALES),
    "Q4_K": Kind(32, _NIBBLES | _TWO_LEVELS),
    "Q5_K": Kind(32, _NIBBLES | _FIFTH | _TWO_LEVELS),
    "Q6_K": Kind(16, _NIBBLES | {"highs": Part(uint8, RUN, RUN // 4)} | _SIXTEENS, zero=32),
}
KINDS = OWN_KINDS | GGUF_KINDS
