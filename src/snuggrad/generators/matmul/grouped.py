"""What a GEMM does for a grouped matmul: it looks up a matrix once, and skips padded rows.

The padding is recognised from the epilogue `where(row < lengths[batch], product, other)`. That
still runs on every row, so whatever the skipped accumulators hold is never seen.
"""

from __future__ import annotations

from snuggrad.core.index import Size, high
from snuggrad.core.operators import Op
from snuggrad.fusion.kernel import Apply, Contraction, Convert, Kernel, Position, Product, Ref
from snuggrad.generators.frame import Frame
from snuggrad.loops.arithmetic import compute


def begin_matrix(frame: Frame, batch: Size) -> Size | None:
    """Call it before any point of this `batch`. Gives the rows that are needed, if not all."""
    code, anchor = frame.code, frame.kernel.anchor_as(Contraction)
    point = frame.hoist_lookups({anchor.batch: batch})
    if (length := length_of_rows(frame.kernel)) is None:
        return None
    rows = compute(code, Op.MINIMUM, point.value(length), code.position(anchor.row.extent))
    rows = code.select(code.less(0, rows), rows, 0)
    return code.bind(rows, high(anchor.row.extent) + 1)


def length_of_rows(kernel: Kernel) -> Ref | None:
    """The value from which on no row's product is used, if it is one for each matrix."""
    anchor = kernel.anchor_as(Contraction)
    ref = next(n for n, value in enumerate(kernel.values) if isinstance(value, Product))
    while all(store.value != ref for store in kernel.stores):
        users = [n for n, sources in enumerate(kernel.sources) if ref in sources]
        match [kernel.values[n] for n in users]:
            case [Convert()]:
                ref = users[0]
            case [Apply(_, Op.WHERE, (test, _, other))] if ref not in (test, other):
                match kernel.values[test]:
                    case Apply(_, Op.LESS, (row, length)):
                        is_row = kernel.values[row] == Position(
                            kernel.values[row].dtype, anchor.row
                        )
                        if is_row and kernel.varies_with[length] <= {anchor.batch}:
                            return length
                return None
            case _:
                return None
    return None
