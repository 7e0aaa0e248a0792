"""Scratch matrices of float32 for the CPU's attention, indexed by row and vector."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size
from snuggrad.generators.cpu.register_tile import Factors, add_products, transposed
from snuggrad.loops.builder import Builder, Operand
from snuggrad.loops.ir import Memory, Value, lane


@dataclass(frozen=True)
class Matrix:
    code: Builder
    memory: Memory
    pitch: int
    first: Size = 0  # the line that counts as 0

    @property
    def lanes(self) -> int:
        return self.code.target.vector_bytes // 4

    def below(self, lines: Size) -> Matrix:
        return replace(self, first=self.first + lines)

    def scalar(self, line: Size, along: Size) -> Value:
        return self.code.load(self.memory, (self.first + line) * self.pitch + along)

    def __getitem__(self, place: tuple[Size, Size]) -> Value:
        return self.scalar(place[0], place[1] * self.lanes + lane(self.lanes))

    def __setitem__(self, place: tuple[Size, Size], value: Operand) -> None:
        start = (self.first + place[0]) * self.pitch + place[1] * self.lanes
        self.code.store(self.memory, start + lane(self.lanes), value)

    def column(self, vector: Size) -> Callable[[Size, Value], None]:
        """A function that writes that vector of a line."""
        return lambda line, value: self.__setitem__((line, vector), value)

    def transpose(
        self, read: Callable[[Size], Value], write: Callable[[Size, Value], None]
    ) -> None:
        """Transpose a square, with this matrix as scratch. Both functions take a vector's index."""
        code, lanes = self.code, self.lanes
        with code.loop(lanes) as n:
            self[n, 0] = read(n)
        for n, value in enumerate(transposed(code, [self[n, 0] for n in range(lanes)])):
            self[n, 0] = value
        with code.loop(lanes) as n:
            write(n, self[n, 0])

    def times(
        self, lefts: Factors, rows: int, vectors: range, k_size: Size, unroll: int
    ) -> Iterator[tuple[int, int, Value]]:
        """A register tile of `lefts` times this matrix. Yields each row, vector and sum."""
        code, places = self.code, itertools.product(range(rows), range(len(vectors)))
        sums = {place: code.register(0, float32, self.lanes) for place in places}
        add_products(code, sums, lefts, lambda n, k: self[k, vectors[n]], k_size, unroll)
        return ((row, vectors[n], code.read(total)) for (row, n), total in sums.items())
