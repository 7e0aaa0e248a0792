"""The transport interface for collectives, and the MPI transport, which works for every device."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from snuggrad.distributed.channel import Channel
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.host import HostDevice, host_bytes


class Kind(enum.Enum):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    BROADCAST = "broadcast"


@dataclass(frozen=True)
class Exchange:
    """All but `REDUCE_SCATTER` work in place: `sent` is then this rank's part of `result`."""

    kind: Kind
    root: int
    what: str  # the same on all ranks, unless they disagree
    sent: Buffer
    result: Buffer


class Transport(Protocol):
    def start(self, exchange: Exchange) -> Callable[[], None]:
        """Start after the work in the device's queue.

        After the wait, that queue sees the result.
        """


@dataclass(frozen=True)
class Mpi:
    """Memory that the host cannot address goes through a copy on the host."""

    channel: Channel

    def start(self, exchange: Exchange) -> Callable[[], None]:
        sent, result, device = exchange.sent, exchange.result, exchange.result.device
        if isinstance(device, HostDevice):
            own, whole = (host_bytes(x.block.handle, x.nbytes, x) for x in (sent, result))
            return self.channel.start(exchange.what, lambda: self._run(exchange, own, whole))
        own = whole = np.empty(result.nbytes, np.uint8)
        if exchange.kind is Kind.REDUCE_SCATTER:
            own = np.empty(sent.nbytes, np.uint8)
        elif exchange.kind is Kind.ALL_GATHER:
            own = whole.reshape(self.channel.size, -1)[self.channel.rank]
        device.copy_out(sent.block, own)
        wait = self.channel.start(exchange.what, lambda: self._run(exchange, own, whole))

        def finish() -> None:
            wait()
            device.copy_in(result.block, whole)

        return finish

    def _run(self, exchange: Exchange, own: NDArray[Any], whole: NDArray[Any]) -> None:
        from mpi4py.MPI import IN_PLACE

        ranks, numbers = self.channel.communicator, exchange.result.dtype.numpy
        match exchange.kind:
            case Kind.ALL_REDUCE:
                ranks.Allreduce(IN_PLACE, whole.view(numbers))
            case Kind.REDUCE_SCATTER:
                ranks.Reduce_scatter_block(own.view(numbers), whole.view(numbers))
            case Kind.ALL_GATHER:
                ranks.Allgather(IN_PLACE, whole)
            case Kind.BROADCAST:
                ranks.Bcast(whole, exchange.root)
