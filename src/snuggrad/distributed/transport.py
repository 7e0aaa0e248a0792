"""The transport interface for collectives, and the MPI transport, which works for every device."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from snuggrad.distributed.channel import Channel
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.host import HostDevice, host_bytes

PIECE_BYTES = 1 << 30  # the most in one call, since Open MPI's counts have 32 bits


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
    sent: Buffer
    result: Buffer


class Transport(Protocol):
    def start(self, what: str, exchanges: Sequence[Exchange]) -> Callable[[], None]:
        """Start them in order, after the work in their device's queue.

        `what` is the same on all ranks, unless they disagree. After the wait, that queue sees the
        results.
        """


@dataclass(frozen=True)
class Mpi:
    """Memory that the host cannot address goes through a copy on the host."""

    channel: Channel

    def start(self, what: str, exchanges: Sequence[Exchange]) -> Callable[[], None]:
        staged = [(exchange, *self._on_host(exchange)) for exchange in exchanges]

        def run() -> None:
            for each in staged:
                self._run(*each)

        wait = self.channel.start(what, run)

        def finish() -> None:
            wait()
            for exchange, _, whole in staged:
                if not isinstance(device := exchange.result.device, HostDevice):
                    device.copy_in(exchange.result.block, whole)

        return finish

    def _on_host(self, exchange: Exchange) -> tuple[NDArray[Any], NDArray[Any]]:
        """The bytes to send, and those of the result."""
        sent, result, device = exchange.sent, exchange.result, exchange.result.device
        if isinstance(device, HostDevice):
            own, whole = (host_bytes(x.block.handle, x.nbytes, x) for x in (sent, result))
            return own, whole
        own = whole = np.empty(result.nbytes, np.uint8)
        if exchange.kind is Kind.REDUCE_SCATTER:
            own = np.empty(sent.nbytes, np.uint8)
        elif exchange.kind is Kind.ALL_GATHER:
            own = whole.reshape(self.channel.size, -1)[self.channel.rank]
        device.copy_out(sent.block, own)
        return own, whole

    def _run(self, exchange: Exchange, own: NDArray[Any], whole: NDArray[Any]) -> None:
        from mpi4py.MPI import IN_PLACE

        ranks, numbers = self.channel.communicator, exchange.result.dtype.numpy
        is_small = max(len(own), len(whole)) <= PIECE_BYTES
        match exchange.kind:
            case Kind.ALL_REDUCE:
                for piece in _pieces(whole):
                    ranks.Allreduce(IN_PLACE, piece.view(numbers))
            case Kind.REDUCE_SCATTER if is_small:
                ranks.Reduce_scatter_block(own.view(numbers), whole.view(numbers))
            case Kind.REDUCE_SCATTER:
                for root, part in enumerate(own.reshape(self.channel.size, -1)):
                    for piece, total in zip(_pieces(part), _pieces(whole), strict=True):
                        ranks.Reduce(piece.view(numbers), total.view(numbers), root=root)
            case Kind.ALL_GATHER if is_small:
                ranks.Allgather(IN_PLACE, whole)
            case Kind.ALL_GATHER:
                for root, part in enumerate(whole.reshape(self.channel.size, -1)):
                    for piece in _pieces(part):
                        ranks.Bcast(piece, root)
            case Kind.BROADCAST:
                for piece in _pieces(whole):
                    ranks.Bcast(piece, exchange.root)


def _pieces(data: NDArray[Any]) -> list[NDArray[Any]]:
    return [data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)]
