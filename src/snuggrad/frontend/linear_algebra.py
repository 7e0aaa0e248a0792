"""Matrix products."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snuggrad.core.dtypes import bool_
from snuggrad.core.errors import DTypeError, ShapeError
from snuggrad.frontend.handle import wrap
from snuggrad.frontend.operands import Operand, as_number, promoted
from snuggrad.graph import build

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """As in NumPy: a vector counts as one row or one column, and leading axes broadcast."""
    a, b = promoted([x1, x2])
    if not (a.shape and b.shape) or as_number(x1) is not None or as_number(x2) is not None:
        raise ShapeError("matmul takes vectors and matrices, not single numbers. Use * for those.")
    if a.dtype is bool_:
        raise DTypeError("matmul takes numbers, not bool. Convert with astype.")
    left = build.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else a
    right = build.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    if left.shape[-1] != right.shape[-2]:
        raise ShapeError(
            f"matmul cannot multiply shapes {a.shape} and {b.shape}: "
            f"the inner sizes {left.shape[-1]} and {right.shape[-2]} differ."
        )
    result = build.matmul(left, right)
    *batch, rows, columns = result.shape
    kept = [rows] * (len(a.shape) > 1) + [columns] * (len(b.shape) > 1)
    return wrap(build.reshape(result, (*batch, *kept)))
