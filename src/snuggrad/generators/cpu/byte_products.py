"""A register tile of exact sums of byte products, with the best instruction that a CPU has."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from snuggrad.core.dtypes import int8, int16, int32
from snuggrad.core.operators import Op
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value

Sums = dict[tuple[int, int], Value]  # int32, by row and vector
Words = Callable[[int, int], Value]  # by a row or a vector, and a step along K


def add_byte_products(
    code: Builder, sums: Sums, lefts: Words, rights: Words, steps: Sequence[int], highest: int
) -> None:
    """A left is one int32 of four signed bytes, and a right a vector of bytes up to `highest`.

    Those are unsigned, unless the target has `sdot`.
    """
    target = code.target
    if target.has_vnni or not target.has_pmaddubsw:
        for step in steps:
            across = {n: code.regroup(rights(n, step), int32) for row, n in sums if row == 0}
            words = {row: lefts(row, step) for row, vector in sums if vector == 0}
            for (row, vector), total in sums.items():
                sums[row, vector] = code.byte_dot(
                    across[vector], words[row], total, target.has_sdot
                )
    elif highest < 64:
        _add_in_halves(code, sums, lefts, rights, steps, highest, 1)
    else:  # their products could saturate, so each nibble gets a pass of its own

        def nibbles(op: Op, operand: int) -> Words:
            return lambda vector, step: code.apply(op, rights(vector, step), operand)

        _add_in_halves(code, sums, lefts, nibbles(Op.AND, 15), steps, 15, 1)
        _add_in_halves(code, sums, lefts, nibbles(Op.SHIFT_RIGHT, 4), steps, 15, 16)


def _add_in_halves(
    code: Builder,
    sums: Sums,
    lefts: Words,
    rights: Words,
    steps: Sequence[int],
    highest: int,
    factor: int,
) -> None:
    """Sum in 16 bits for as many steps as cannot overflow, and only then widen."""
    count, lanes = (1 << 15) // (2 * 128 * max(highest, 1)), sums[0, 0].lanes
    for first in range(0, len(steps), count):
        halves: Sums = {}
        for step in steps[first : first + count]:
            across = {n: rights(n, step) for row, n in sums if row == 0}
            words = {row: lefts(row, step) for row, vector in sums if vector == 0}
            for place in sums:
                left = code.regroup(code.splat(words[place[0]], lanes), int8)
                pairs = code.pair_sums(across[place[1]], left)
                halves[place] = code.add(halves[place], pairs) if place in halves else pairs
        for place, half in halves.items():
            wide = code.pair_sums(half, code.literal(factor, int16, 2 * lanes))
            sums[place] = code.add(sums[place], wide)
