"""Dropout's mask, as a hash of one random word for each row and one for each column.

That takes three integer operations for an element, where a draw of its own takes about eighty. So
any kernel that needs the mask computes it again, FlashAttention too, and it is never stored.

Each hash is uniform, and any three are independent, as in tabulation hashing. The product breaks
up the relation that the exclusive or leaves among the four corners of a rectangle.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from snuggrad.core.operators import Op
from snuggrad.graph.formula import Term, apply, where
from snuggrad.graph.node import Node

MULTIPLIER = 0x9E3779B1  # odd, and close to 2**32 over the golden ratio


def level_of(p: float) -> float:
    """The threshold before it is rounded, to float32 and then down."""
    return min(p, 1 - 2**-24) * 2**32


def threshold_of(p: float) -> int:
    """An element is kept if its hash is at least this."""
    return int(np.float32(level_of(p)))


def scale_of(p: float) -> float:
    """The factor of what is kept."""
    return 1 / (1 - p) if p < 1 else 0.0


def is_kept(row_seeds: Node, column_seeds: Node, threshold: Term | int) -> Term:
    """The seeds are uint32, and broadcast against each other."""
    return apply(Op.XOR, Term(row_seeds), Term(column_seeds)) * MULTIPLIER >= threshold


def dropped(x: Term, p: float, seeds: Sequence[Node]) -> Term:
    """`x` itself if there are no seeds."""
    return where(is_kept(seeds[0], seeds[1], threshold_of(p)), x * scale_of(p), 0) if seeds else x
