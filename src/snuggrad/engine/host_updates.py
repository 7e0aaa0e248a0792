"""Runs updates of offloaded state on the host's cores, in its pinned memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from snuggrad.core.forks import at_fork
from snuggrad.engine.compile_cache import remembered_source
from snuggrad.fusion.kernel import Kernel
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.cpu.device import CpuDevice
from snuggrad.runtime.device import Device, Launch, Region
from snuggrad.runtime.kernels import load_kernels


@functools.cache
def _cores_for(device: Device) -> CpuDevice:
    """It has its own thread pool, since waiting for the lock of `cpu` could end in a deadlock."""
    return CpuDevice()


at_fork(after_in_child=_cores_for.cache_clear)


def host_launcher(kernel: Kernel, device: Device) -> Callable[[Sequence[int]], None]:
    """A function of the operands' addresses. For each `device`, one thread at a time may call."""
    cores = _cores_for(device)
    _, source = remembered_source(kernel, None, cores.target)
    (loaded,) = load_kernels(cores, [source])

    def run(addresses: Sequence[int]) -> None:
        cores.record([Launch(source, loaded, [Region(Block(x, 0), 0) for x in addresses])]).run()

    return run
