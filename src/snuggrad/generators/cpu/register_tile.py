"""CPU micro-kernels in vector registers: a register tile of a GEMM, and a transposition."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from snuggrad.core.index import Size
from snuggrad.generators.config import powers_of_two
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Register, Value

Factors = Callable[[int, Size], Value]  # by a row or a vector of the tile, and a position along K


def registers_for(rows: int, vectors: int) -> int:
    return rows * vectors + vectors + 1


def step_cost(rows: int, vectors: int) -> float:
    """The cost of one step along K: its FMAs, unless loads or the FMA latency take longer."""
    return max(rows * vectors, rows + vectors, 8) + (rows + vectors) / 4


def add_products(
    code: Builder,
    sums: Mapping[tuple[int, int], Register],
    lefts: Factors,
    rights: Factors,
    k_size: Size,
    unroll: int,
    in_words: bool = False,
) -> None:
    """The GEMM micro-kernel. `sums` are indexed by row and vector.

    An element of the left operand is a scalar, which is broadcast, and one of the right is a
    vector. With `in_words`, each holds four bytes, or two bfloat16 if the sums are floats.
    """
    dot = code.pair_dot if sums[0, 0].dtype.is_float else code.byte_dot
    step = dot if in_words else code.multiply_add
    rows, vectors = (max(places) + 1 for places in zip(*sums, strict=True))
    with code.loop(k_size, unroll=unroll) as k:
        across = [rights(vector, k) for vector in range(vectors)]
        for row in range(rows):
            left = lefts(row, k)
            for vector, right in enumerate(across):
                total = sums[row, vector]
                code.assign(total, step(left, right, code.read(total)))


def transposed(code: Builder, square: list[Value]) -> list[Value]:
    """Transpose with butterfly shuffles: swap each bit of the vector's index with the lane's."""
    size = len(square)
    for bit in powers_of_two(1, size // 2):
        lower = [size + n - bit if n & bit else n for n in range(size)]
        upper = [size + n if n & bit else n + bit for n in range(size)]
        square = [
            code.shuffle([square[n & ~bit], square[n | bit]], upper if n & bit else lower)
            for n in range(size)
        ]
    return square
