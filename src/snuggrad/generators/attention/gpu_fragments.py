"""What the tensor-core families of attention share: rows that lie in the fragments of a warp."""

from __future__ import annotations

import abc

from snuggrad.core.index import Size, Var
from snuggrad.generators.attention.gpu_common import RowBlock
from snuggrad.generators.gpu.mma_tiles import Epilogue, FragmentRow
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Value


class FragmentRowBlock(RowBlock):
    """For tensor cores: a warp has 16 rows, in the fragments of `loops/intrinsics.py`."""

    own_rows = score_run = sum_run = 2
    epilogue: Epilogue

    @abc.abstractmethod
    def warp_top(self) -> Size: ...

    def own_row(self, number: Size) -> Size:
        return self.warp_top() + self.code.thread % intrinsics.WARP // 4 + 8 * number

    def own_column(self, number: Size) -> Size:
        return number // 2 * 8 + self.code.thread % 4 * 2 + number % 2

    def over_row(self, value: Value, is_maximum: bool) -> Value:
        for distance in (1, 2):
            value = self.combine(value, self.code.exchange(value, distance), is_maximum)
        return value

    def corner(self, axis: Var, position: Size) -> dict[Var, Size]:
        return {self.anchor.batch: self.batch, axis: position, self.anchor.feature: 0}

    def store(self, part: str, sums: Value) -> None:
        if store := self.parts.stores.get(part):
            fragment_row = FragmentRow(self.corner(self.row, self.top + self.warp_top()), sums)
            self.epilogue.run([fragment_row], [store], prefetch=0)
