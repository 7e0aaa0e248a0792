"""What the GEMM families share: the two operands and the epilogue, as callbacks."""

from __future__ import annotations

from dataclasses import dataclass

from snuggrad.core.dtypes import DType
from snuggrad.core.index import Size, Var, high, substitute
from snuggrad.fusion.kernel import Contraction, Kernel, Product, Ref
from snuggrad.generators.config import CACHE_LINE, is_contiguous
from snuggrad.generators.frame import Frame
from snuggrad.loops.ir import Value


def sum_dtype(kernel: Kernel) -> DType:
    return next(value.dtype for value in kernel.values if isinstance(value, Product))


@dataclass(frozen=True)
class Side:
    """One operand: a matrix whose axes are `outer` (M or N) and K."""

    frame: Frame
    anchor: Contraction
    ref: Ref
    outer: Var

    @property
    def is_k_contiguous(self) -> bool:
        loads = self.frame.kernel.loads(self.ref)
        return is_contiguous(loads, self.anchor.k) and not is_contiguous(loads, self.outer)

    def load(self, batch: Size, outer: Size, k: Size) -> Value:
        """Elements in the accumulator's dtype. Past the end of K, they are zero."""
        code, anchor = self.frame.code, self.anchor
        point = self.frame.at({anchor.batch: batch, self.outer: outer, anchor.k: k})
        value = code.convert(point.value(self.ref), sum_dtype(self.frame.kernel))
        return code.select(point.is_inside(anchor.k), value, 0)

    def prefetch(self, batch: Size, outer: Size, k: Size, lines: Size = 0) -> None:
        """Prefetch an element's cache line, or one `lines` further, in the largest buffers read."""
        kernel, anchor = self.frame.kernel, self.anchor
        at = {anchor.batch: batch, self.outer: outer, anchor.k: k}
        loads = [x for x in kernel.loads(self.ref) if not kernel.lookups_in(x.offset)]
        largest = max((high(kernel.operands[x.operand].size) for x in loads), default=0)
        for load in loads:
            if high(kernel.operands[load.operand].size) == largest:
                memory = self.frame.operands[load.operand]
                ahead = lines * (CACHE_LINE // memory.dtype.itemsize)
                self.frame.code.prefetch(memory, substitute(load.offset, at) + ahead)


def sides_of(frame: Frame) -> tuple[Side, Side]:
    anchor = frame.kernel.anchor_as(Contraction)
    return Side(frame, anchor, anchor.left, anchor.row), Side(
        frame, anchor, anchor.right, anchor.column
    )


def finish(frame: Frame, batch: Size, row: Size, column: Size, sums: Value) -> None:
    """Run the epilogue on finished accumulators, and store its results."""
    kernel = frame.kernel
    anchor = kernel.anchor_as(Contraction)
    known = {ref: sums for ref, value in enumerate(kernel.values) if isinstance(value, Product)}
    frame.at({anchor.batch: batch, anchor.row: row, anchor.column: column}, known).store(
        kernel.stores
    )
