"""The process group: joins the ranks, and gives each its device and its cores."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from snuggrad.core.errors import CaptureError, InputError
from snuggrad.core.settings import set_defaults, settings
from snuggrad.core.system import allowed_cores
from snuggrad.distributed import launcher
from snuggrad.distributed.channel import Channel, DistributedError
from snuggrad.distributed.transport import Mpi, Transport
from snuggrad.frontend import serialization
from snuggrad.frontend.base.context import active
from snuggrad.runtime.device import Device
from snuggrad.runtime.registry import get_device, local_device

MAX_SECONDS = 1e9  # threads cannot wait for much longer


@dataclass(frozen=True)
class World:
    channel: Channel
    device: Device
    transport: Transport  # for tensors on `device`

    def transport_for(self, device: Device) -> Transport:
        return self.transport if device is self.device else Mpi(self.channel)


_world: World | None = None

if launcher.is_launched():
    launcher.end_loudly_before_mpi()


def joined() -> World | None:
    """None without a launcher, where this process is the only rank."""
    if _world is None and launcher.is_launched():
        raise DistributedError("A launcher started this process. Call sg.distributed.init() first.")
    return _world


def init(*, timeout: float = 1800) -> None:
    """Join the other ranks, and make this rank's share of the machine the default.

    Call it before making any tensor. From then on, an error in one rank ends them all, and so does
    a wait of more than `timeout` seconds for another. Without a launcher it does nothing.
    """
    global _world
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise DistributedError("torchrun cannot start snuggrad's ranks. Use `mpiexec -n N`.")
    if _world or not launcher.is_launched():
        return
    timeout = min(timeout, MAX_SECONDS)
    everyone, machine = launcher.communicators(timeout)
    channel = Channel(everyone, timeout)
    device = local_device(machine.Get_rank())
    set_defaults(device=device.name)
    _share_cores(machine)
    _world = World(channel, device, _transport(channel, device))


def _share_cores(machine: Any) -> None:
    """Divide the cores among ranks that the launcher has not bound, to avoid oversubscription."""
    allowed = allowed_cores()
    sharers = sum(not allowed.isdisjoint(theirs) for theirs in machine.allgather(allowed))
    if sharers > 1 and not settings().threads:
        set_defaults(threads=max(get_device("cpu").target.cores // sharers, 1))


def _transport(channel: Channel, device: Device) -> Transport:
    """NCCL if every rank has a CUDA device to itself, which is all that NCCL allows."""
    if all(channel.share("init", device.target.language == "cuda")):
        from snuggrad.distributed import nccl

        if len(set(channel.share("the choice of NCCL", nccl.identity(device)))) == channel.size:
            return nccl.Nccl(channel, device)
    return Mpi(channel)


def rank() -> int:
    """The number of this process, from 0."""
    return world.channel.rank if (world := joined()) else 0


def size() -> int:
    """How many ranks there are."""
    return world.channel.size if (world := joined()) else 1


def barrier() -> None:
    """Return once every rank has called this."""
    _share("barrier", None)


def save(value: Any, path: str | os.PathLike[str]) -> None:
    """`sg.save` by rank 0 alone. Every rank calls it, and returns once the file is whole."""
    complaint = None
    if rank() == 0 and not active.capture:
        try:
            serialization.save(value, path)
        except InputError as error:
            complaint = str(error)
    if complaint := _share("save", complaint)[0]:
        raise InputError(complaint)


def _share(name: str, value: str | None) -> list[str | None]:
    if active.capture:
        raise CaptureError(f"sg.distributed.{name} cannot be inside jit: a replay would skip it.")
    return world.channel.share(name, value) if (world := joined()) else [value]
