"""What the matmul families share: the two operands and the epilogue, as callbacks."""

from __future__ import annotations

from dataclasses import dataclass

from snuggrad.core.dtypes import DType
from snuggrad.core.index import Size, Var, high, substitute
from snuggrad.fusion.kernel import Contraction, Kernel, Product, Ref
from snuggrad.generators.config import is_contiguous
from snuggrad.generators.frame import Frame
from snuggrad.loops.ir import Value


def sum_dtype(kernel: Kernel) -> DType:
    return next(value.dtype for value in kernel.values if isinstance(value, Product))


@dataclass(frozen=True)
class Side:
    """One operand: a matrix whose axes are `outer` (rows or columns) and the depth."""

    frame: Frame
    anchor: Contraction
    ref: Ref
    outer: Var

    @property
    def is_depth_contiguous(self) -> bool:
        loads = self.frame.kernel.loads(self.ref)
        return is_contiguous(loads, self.anchor.depth) and not is_contiguous(loads, self.outer)

    def load(self, batch: Size, outer: Size, depth: Size) -> Value:
        """Elements in the dtype of the sum. Past the end of the depth, they are zero."""
        code, anchor = self.frame.code, self.anchor
        point = self.frame.at({anchor.batch: batch, self.outer: outer, anchor.depth: depth})
        value = code.convert(point.value(self.ref), sum_dtype(self.frame.kernel))
        return code.select(point.is_inside(anchor.depth), value, 0)

    def prefetch(self, batch: Size, outer: Size, depth: Size) -> None:
        """Start to fetch one element's cache line, from each of the operands that are as large."""
        kernel, anchor = self.frame.kernel, self.anchor
        at = {anchor.batch: batch, self.outer: outer, anchor.depth: depth}
        loads = [x for x in kernel.loads(self.ref) if not kernel.lookups_in(x.offset)]
        largest = max((high(kernel.operands[x.operand].size) for x in loads), default=0)
        for load in loads:
            if high(kernel.operands[load.operand].size) == largest:
                memory = self.frame.operands[load.operand]
                self.frame.code.prefetch(memory, substitute(load.offset, at))


def sides_of(frame: Frame) -> tuple[Side, Side]:
    anchor = frame.kernel.anchor_as(Contraction)
    return Side(frame, anchor, anchor.left, anchor.row), Side(
        frame, anchor, anchor.right, anchor.column
    )


def finish(frame: Frame, batch: Size, row: Size, column: Size, sums: Value) -> None:
    """Run the epilogue on finished sums, and store what it gives."""
    kernel = frame.kernel
    anchor = kernel.anchor_as(Contraction)
    known = {ref: sums for ref, value in enumerate(kernel.values) if isinstance(value, Product)}
    frame.at({anchor.batch: batch, anchor.row: row, anchor.column: column}, known).store(
        kernel.stores
    )
