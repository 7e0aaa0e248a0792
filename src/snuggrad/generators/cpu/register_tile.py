"""What a CPU does in its vector registers: a tile of a matrix product, and a transposition."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from snuggrad.core.index import Size
from snuggrad.generators.config import powers_of_two
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Register, Value

Factors = Callable[[int, Size], Value]  # for a row or a vector of the tile, and a term


def registers_for(rows: int, vectors: int) -> int:
    return rows * vectors + vectors + 1


def step_cost(rows: int, vectors: int) -> float:
    """For one term: the multiply-adds, unless loads or the adder's latency take longer."""
    return max(rows * vectors, rows + vectors, 8) + (rows + vectors) / 4


def add_products(
    code: Builder,
    sums: Mapping[tuple[int, int], Register],
    lefts: Factors,
    rights: Factors,
    terms: Size,
    unroll: int,
) -> None:
    """`sums` are by row and vector. A left factor is a scalar, and a right one a vector."""
    rows, vectors = (max(places) + 1 for places in zip(*sums, strict=True))
    with code.loop(terms, unroll=unroll) as term:
        across = [rights(vector, term) for vector in range(vectors)]
        for row in range(rows):
            left = lefts(row, term)
            for vector, right in enumerate(across):
                total = sums[row, vector]
                code.assign(total, code.multiply_add(left, right, code.read(total)))


def transposed(code: Builder, square: list[Value]) -> list[Value]:
    """Swap one bit of the vector's number with the same bit of the lane's, for each bit."""
    size = len(square)
    for bit in powers_of_two(1, size // 2):
        lower = [size + n - bit if n & bit else n for n in range(size)]
        upper = [size + n if n & bit else n + bit for n in range(size)]
        square = [
            code.shuffle([square[n & ~bit], square[n | bit]], upper if n & bit else lower)
            for n in range(size)
        ]
    return square
