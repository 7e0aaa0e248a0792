"""The public collectives: all-reduce, reduce-scatter, all-gather and broadcast, with gradients."""

from __future__ import annotations

from typing import Any

from snuggrad.core import dtypes
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.distributed.collective_step import exchanged
from snuggrad.distributed.transport import Kind
from snuggrad.distributed.world import rank, size
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.autograd import custom_gradient
from snuggrad.frontend.base.operands import tensor_node
from snuggrad.frontend.tensor import Tensor


def all_reduce(x: Tensor, op: str = "sum") -> Tensor:
    """The "sum", "mean", "max" or "min" over the ranks, of each element."""
    _check(x, op, ("sum", "mean", "max", "min"))
    if op in ("max", "min"):  # those of MPI and NCCL may lose a NaN
        everyone = all_gather(x[None])
        return everyone.max(0) if op == "max" else everyone.min(0)
    return _finished(_summed(_summable(x)), op, x)


def reduce_scatter(x: Tensor, op: str = "sum") -> Tensor:
    """This rank's equal part, along the first axis, of the "sum" or "mean" over the ranks."""
    _check(x, op, ("sum", "mean"))
    if not x.ndim or x.shape[0] % size():
        raise ShapeError(
            f"reduce_scatter cuts the first axis into {size()} equal parts, one for each rank, "
            f"which the shape {x.shape} does not allow."
        )
    return _finished(_scattered(_summable(x)), op, x)


def all_gather(x: Tensor) -> Tensor:
    """The tensors of all ranks, joined along the first axis. Single numbers make a vector."""
    return _gathered(x if tensor_node(x).shape else x[None])


def broadcast(x: Tensor, root: int = 0) -> Tensor:
    """The tensor of the rank `root`. The others give one of the same shape and dtype."""
    tensor_node(x)
    if root not in range(size()):
        raise InputError(f"root must be a rank, from 0 to {size() - 1}, not {root!r}.")
    return _copied(x, int(root))


def _check(x: Any, op: str, known: tuple[str, ...]) -> None:
    dtype = tensor_node(x).dtype
    if op not in known:
        raise InputError(f"op must be one of {', '.join(map(repr, known))}, not {op!r}.")
    if (op == "mean" and not dtype.is_float) or (op == "sum" and dtype is dtypes.bool_):
        raise DTypeError(f"A {op} over the ranks does not take {dtype}. Convert it with astype.")


def _summable(x: Tensor) -> Tensor:
    """Widen for summing: 16-bit floats round only once, and short integers still wrap the same."""
    is_short = x.dtype.is_integer and x.dtype.itemsize < 4
    return x.astype(dtypes.int32 if is_short else x.dtype.computed_as)


def _finished(total: Tensor, op: str, like: Tensor) -> Tensor:
    result: Tensor = total / size() if op == "mean" else total
    return result.astype(like.dtype)


def _shaped(kind: Kind, x: Tensor, shape: tuple[int, ...], root: int = 0) -> Tensor:
    about = f"shape {x.shape}" + (f", from rank {root}" if kind is Kind.BROADCAST else "")
    return exchanged(kind, [x], about, root).reshape(shape)


@custom_gradient(lambda g, result, x: all_reduce(g))
def _summed(x: Tensor) -> Tensor:
    return _shaped(Kind.ALL_REDUCE, x, x.shape)


@custom_gradient(lambda g, result, x: all_gather(g))
def _scattered(x: Tensor) -> Tensor:
    return _shaped(Kind.REDUCE_SCATTER, x, (x.shape[0] // size(), *x.shape[1:]))


@custom_gradient(lambda g, result, x: reduce_scatter(g))
def _gathered(x: Tensor) -> Tensor:
    return _shaped(Kind.ALL_GATHER, x, (x.shape[0] * size(), *x.shape[1:]))


def _gradient_at_root(g: Tensor, result: Tensor, x: Tensor, root: int) -> Tensor:
    """Other ranks get zeros, since earlier collectives need all ranks in their backward pass."""
    return xp.where(xp.full((), rank() == root, device=g.device), all_reduce(g), 0)


@custom_gradient(_gradient_at_root)
def _copied(x: Tensor, root: int) -> Tensor:
    return _shaped(Kind.BROADCAST, x, x.shape, root)
