"""A collective as a graph operation: a host step that a program starts and later waits for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import ShapeError
from snuggrad.distributed.transport import Exchange, Kind
from snuggrad.distributed.world import joined, size
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.handle import value_of, wrap
from snuggrad.frontend.base.host_steps import on_host
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph.host_step import HostStep
from snuggrad.runtime.buffer import Buffer


@dataclass(frozen=True)
class Collective(HostStep):
    """Its operands are flattened into one vector, so that many small tensors make one message."""

    kind: Kind
    root: int
    what: str

    @property
    def name(self) -> str:
        return self.kind.value

    def start(self, operands: Sequence[Buffer], result: Buffer) -> Callable[[], None]:
        world = joined()
        assert world is not None
        sent = operands[0]
        if self.kind is not Kind.REDUCE_SCATTER:
            length, dtype = sum(x.size for x in operands), result.dtype
            at = world.channel.rank * length * dtype.itemsize * (self.kind is Kind.ALL_GATHER)
            sent = result.view(at, length, dtype)
            for x in operands:
                result.device.copy(result.view(at, x.size, dtype).block, x.block, x.nbytes)
                at += x.nbytes
        exchange = Exchange(self.kind, self.root, sent, result)
        return world.transport_for(result.device).start(self.what, [exchange])


def exchanged(kind: Kind, tensors: Sequence[Tensor], about: str, root: int = 0) -> Tensor:
    """The result as a vector, with no gradient. `about` must be the same on all ranks."""
    nodes = [value_of(x) for x in tensors]
    if not all(type(n) is int for x in nodes for n in x.shape):
        raise ShapeError(f"{kind.value} needs fixed sizes, but this tensor has a dynamic one.")
    if not joined():
        return xp.concat([wrap(x).reshape(-1) for x in nodes])
    length, (dtype, device) = sum(x.size for x in tensors), _kind_of(tensors[0])
    what = f"{kind.value} of {length} {dtype} ({about})"
    if kind is Kind.ALL_GATHER:
        length *= size()
    elif kind is Kind.REDUCE_SCATTER:
        length //= size()
    operands = [x for x in nodes if x.size]
    return wrap(on_host(Collective(kind, root, what), operands, (length,), dtype, device))


def buckets(tensors: Iterable[Tensor], nbytes: int) -> list[list[Tensor]]:
    """Runs of one dtype and device, each of at most `nbytes` unless it is a single tensor."""
    closed: list[list[Tensor]] = []
    filling: dict[tuple[DType, str], tuple[list[Tensor], int]] = {}
    for x in tensors:
        run, used = filling.pop(_kind_of(x), ([], 0))
        if run and used + x.size * x.dtype.itemsize > nbytes:
            closed.append(run)
            run, used = [], 0
        run.append(x)
        filling[_kind_of(x)] = run, used + x.size * x.dtype.itemsize
    return closed + [run for run, _ in filling.values()]


def pieces(joint: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Cut the last axis of `joint` into a run for each of `tensors`."""
    found, start = [], 0
    for x in tensors:
        found.append(joint[..., start : start + x.size])
        start += x.size
    return found


def _kind_of(x: Tensor) -> tuple[DType, str]:
    return x.dtype, x.device
