"""Running sums and products along an axis, and the differences that undo them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snuggrad.core.dtypes import DType, bool_
from snuggrad.core.errors import InputError, ShapeError
from snuggrad.core.index import minimum
from snuggrad.core.operators import Op, identity
from snuggrad.frontend.base.handle import Handle, wrap
from snuggrad.frontend.base.operands import tensor_node
from snuggrad.frontend.base.sizes import as_axis, as_integer
from snuggrad.frontend.ops.manipulation import concat
from snuggrad.frontend.ops.reductions import summable
from snuggrad.graph import build
from snuggrad.graph.node import Node

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


def _running(op: Op, x: Node, axis: int | None, include_initial: bool) -> Tensor:
    if axis is None and len(x.shape) != 1:
        raise ShapeError(f"Only a vector may leave out the axis, and the shape is {x.shape}.")
    axis = as_axis(axis or 0, len(x.shape))
    result = build.scan(op, x, axis)
    return wrap(build.pad(result, axis, int(include_initial), 0, identity(op, x.dtype)))


def cumulative_sum(
    x: Handle,
    /,
    axis: int | None = None,
    *,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """In the dtype that `sum` would give. With `include_initial`, a zero comes first."""
    return _running(Op.ADD, summable(x, dtype), axis, include_initial)


def cumulative_prod(
    x: Handle,
    /,
    axis: int | None = None,
    *,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """In the dtype that `prod` would give. With `include_initial`, a one comes first."""
    return _running(Op.MULTIPLY, summable(x, dtype), axis, include_initial)


def diff(
    x: Handle,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Handle | None = None,
    append: Handle | None = None,
) -> Tensor:
    """Each element minus the one before it, `n` times over. For booleans, whether they differ."""
    axis = as_axis(axis, len(tensor_node(x).shape))
    if as_integer(n, "n") < 0:
        raise InputError(f"diff needs n >= 0, not {n}.")
    node = tensor_node(concat([part for part in (prepend, x, append) if part is not None], axis))
    op = Op.NOT_EQUAL if node.dtype is bool_ else Op.SUBTRACT
    for _ in range(n):
        lost = minimum(node.shape[axis], 1)
        later, earlier = (build.narrow(node, axis, at, node.shape[axis] - lost) for at in (lost, 0))
        node = build.elementwise(op, later, earlier)
    return wrap(node)
