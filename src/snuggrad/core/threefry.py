"""Threefry-2x32 with 20 rounds (Salmon and others, 2011): random bits from a key and a counter.

It is written once, over any arithmetic, so that NumPy and the kernels cannot disagree.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from snuggrad.core.operators import Op

Word = TypeVar("Word")

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_IN_NUMPY: dict[Op, Any] = {
    Op.ADD: np.add,
    Op.XOR: np.bitwise_xor,
    Op.OR: np.bitwise_or,
    Op.SHIFT_LEFT: np.left_shift,
    Op.SHIFT_RIGHT: np.right_shift,
}


def encrypt(
    apply: Callable[[Op, Word, Word | int], Word], key: list[Word], counter: list[Word]
) -> list[Word]:
    """The key, the counter and the result are each two uint32 words, the low one first."""
    keys = [*key, apply(Op.XOR, apply(Op.XOR, key[0], key[1]), _PARITY)]
    a, b = apply(Op.ADD, counter[0], keys[0]), apply(Op.ADD, counter[1], keys[1])
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = apply(Op.ADD, a, b)
            b = apply(Op.OR, apply(Op.SHIFT_LEFT, b, bits), apply(Op.SHIFT_RIGHT, b, 32 - bits))
            b = apply(Op.XOR, a, b)
        a = apply(Op.ADD, a, keys[group % 3])
        b = apply(Op.ADD, b, apply(Op.ADD, keys[(group + 1) % 3], group))
    return [a, b]


def threefry(key: Any, counter: Any) -> Any:
    """`Op.THREEFRY` on NumPy arrays of uint64."""
    words = ([x.astype(np.uint32), (x >> 32).astype(np.uint32)] for x in (key, counter))
    low, high = encrypt(lambda op, a, b: _IN_NUMPY[op](a, b), *words)
    return high.astype(np.uint64) << 32 | low
