"""The dtypes that layers work in. Halves are computed in float32 and rounded once."""

from __future__ import annotations

from snuggrad.core.errors import DTypeError
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import wrap
from snuggrad.frontend.base.operands import tensor_node
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph import build


def widened(x: Tensor) -> Tensor:
    node = tensor_node(x)
    if not node.dtype.is_float:
        raise DTypeError(f"This function takes floats, not {node.dtype}. Convert with astype.")
    return wrap(build.cast(node, node.dtype.computed_as))


def narrowed(result: Tensor, like: Tensor) -> Tensor:
    """For results that `autocast` leaves in float32."""
    return result if active.autocast else result.astype(like.dtype)


def afresh(x: Tensor) -> Tensor:
    """`x` widened for a gradient rule, which then shares no large value with the forward pass."""
    return widened(wrap(build.optimization_barrier(tensor_node(x))))
