"""The dtypes that layers work in. 16-bit floats are computed in float32 and rounded once."""

from __future__ import annotations

from snuggrad.core.errors import DTypeError
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import wrap
from snuggrad.frontend.base.operands import tensor_node
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph import build
from snuggrad.graph.node import Node


def float_node(x: Tensor) -> Node:
    node = tensor_node(x)
    if not node.dtype.is_float:
        raise DTypeError(f"This function takes floats, not {node.dtype}. Convert with astype.")
    return node


def widened(x: Tensor) -> Tensor:
    node = float_node(x)
    return wrap(build.cast(node, node.dtype.computed_as))


def narrowed(result: Tensor, like: Tensor) -> Tensor:
    """For results that `autocast` leaves in float32."""
    return result if active.autocast else result.astype(like.dtype)


def behind_barrier(x: Tensor) -> Tensor:
    """`x` widened, so that a gradient rule recomputes what the forward pass made from it."""
    return widened(wrap(build.optimization_barrier(tensor_node(x))))
