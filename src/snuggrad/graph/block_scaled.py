"""Block-scaled values: small integers, of which each block along the last axis shares a scale.

They have no operation of their own. These formulas spell them out, so that every device computes
the same, and `fusion/block_scaled.py` recognises them as the operands of a product.
"""

from __future__ import annotations

from snuggrad.core.dtypes import float32, int8, int32
from snuggrad.core.operators import Op
from snuggrad.graph import build
from snuggrad.graph.formula import Term, apply, where
from snuggrad.graph.node import Node

BLOCK = 32  # activations that share a scale


def in_blocks(x: Node, size: int) -> Node:
    """The last axis becomes two, of which the second has this `size`."""
    return build.reshape(x, (*x.shape[:-1], x.shape[-1] // size, size))


def joined(blocks: Node) -> Node:
    *others, count, size = blocks.shape
    return build.reshape(blocks, (*others, count * size))


def unpacked(packed: Node, bits: int) -> Term:
    """The int32 fields of the bytes along the last axis: the lowest of each byte, then the next.

    So a vector of bytes gives whole vectors of neighbours.
    """
    shifts = build.cast((Term(build.arange(8 // bits, packed.device)) * bits).node, int32)
    wide = build.reshape(build.cast(packed, int32), (*packed.shape[:-1], 1, packed.shape[-1]))
    shifted = apply(Op.SHIFT_RIGHT, Term(wide), Term(build.reshape(shifts, (8 // bits, 1))))
    return Term(joined(apply(Op.AND, shifted, (1 << bits) - 1).node))


def rounded_in_blocks(input: Node) -> Node:
    """float32 values, each rounded to one of 255 even steps up to the largest in its block.

    The last axis has whole blocks. One value that is not finite spoils its block.
    """
    x = Term(in_blocks(input, BLOCK))
    # Sizes have the order of their bits, with NaN last, and integers are faster to compare.
    largest = Term(build.bitcast(apply(Op.ABS, x).node, int32)).reduce(Op.MAXIMUM, len(input.shape))
    scales = Term(build.bitcast(largest.node, float32)) / 127
    steps = apply(Op.RINT, x / scales)
    # Zeros and infinities give steps that are NaN, and a subnormal scale some that are too large.
    steps = where(steps > -127, steps, -127)
    codes = build.cast(where(steps < 127, steps, 127).node, int8)
    value = Term(build.cast(codes, float32)) * scales
    return joined(value.node)
