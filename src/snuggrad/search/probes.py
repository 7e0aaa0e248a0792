"""Times a few typical kernels on a device, and finds the rates that explain those times."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from snuggrad.core.dtypes import DType, bfloat16, float32
from snuggrad.core.operators import Op
from snuggrad.core.rates import Rates
from snuggrad.core.target import Target
from snuggrad.fusion.fuse import fuse
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.families import default_configs, generate
from snuggrad.graph import build
from snuggrad.graph.node import Input, Node
from snuggrad.planning.cost import kernel_seconds
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.device import Device, Launch, Region
from snuggrad.search.sampling import MIB, Timer, least_seconds, scratch, wall_seconds

SAMPLE_SECONDS = 2e-3  # short enough that some sample escapes other processes
MAX_LAUNCHES = 64  # in one sample
KINDS = "launch_seconds", "memory", "read", "float32", "half"


def measure_kernels(
    device: Device, nominal: Rates, nbytes: int, kinds: Sequence[str] = KINDS
) -> dict[str, float]:
    """These fields of `Rates`, in `nbytes` of memory: a whole number of MiB, and 4 at least."""
    target = device.target
    kernels = {kind: _kernel(kind, nominal, nbytes, target) for kind in kinds}
    sources = [generate(x, default_configs(x, target)[0], target) for x in kernels.values()]
    with ThreadPoolExecutor(len(kinds) if device.compiles_in_parallel else 1) as pool:
        loaded = list(pool.map(device.compile, sources))
    with scratch(device, nbytes) as block:
        timers = {
            kind: _timer(device, Launch(source, code, _regions(kind, kernels[kind], block)))
            for kind, source, code in zip(kinds, sources, loaded, strict=True)
        }
        seconds = least_seconds(timers, 0.1 * len(timers))
    rates = replace(nominal, launch_seconds=seconds.get("launch_seconds", nominal.launch_seconds))
    for kind in kinds:
        busy = max(seconds[kind] - rates.launch_seconds, seconds[kind] / 2)
        if kind == "memory":
            rates = replace(rates, memory=2 * nbytes / busy)
        elif kind == "read":
            rates = replace(rates, read=(nbytes - MIB) / busy)
        elif kind != "launch_seconds":
            rates = _solved(rates, kind, kernels[kind], seconds[kind])
    return {kind: getattr(rates, kind) for kind in kinds}


def _solved(rates: Rates, kind: str, kernel: Kernel, seconds: float) -> Rates:
    """With the rate at which the cost model, which also counts tiles and loads, gives `seconds`."""
    for _ in range(4):
        rate = getattr(rates, kind) * kernel_seconds(kernel, rates, {}) / seconds
        rates = replace(rates, half=rate) if kind == "half" else replace(rates, float32=rate)
    return rates


def _kernel(kind: str, nominal: Rates, nbytes: int, target: Target) -> Kernel:
    def given(slot: int, rows: int, columns: int, dtype: DType = float32) -> Node:
        return Node(Input(slot), (), (rows, columns), dtype, "meta")

    match kind:
        case "launch_seconds":
            result = build.reduce(Op.ADD, given(0, 4, 256), [1])
        case "memory":
            result = build.elementwise(Op.NEGATIVE, given(0, nbytes // 4096, 1024))
        case "read":
            result = build.matmul(given(0, (nbytes - MIB) // 4096, 1024), given(1, 1024, 1))
        case _:
            dtype, side = bfloat16 if kind == "half" else float32, 4096
            while side > 512 and (
                3 * side**2 * dtype.itemsize > nbytes
                or 2 * side**3 / getattr(nominal, kind) > 2 * SAMPLE_SECONDS
            ):
                side //= 2
            result = build.matmul(given(0, side, side, dtype), given(1, side, side, dtype))
    # For one core, no sum is split into a second kernel.
    (call,) = fuse([result], replace(target, cores=1)).calls
    return call.kernel


def _regions(kind: str, kernel: Kernel, block: Block) -> list[Region]:
    """The operands side by side. Memory is timed by an update in place, like an optimizer's."""
    regions, start = [], 0
    for operand in kernel.operands:
        assert isinstance(operand.size, int)
        regions.append(Region(block, start))
        start += 0 if kind == "memory" else operand.size * operand.dtype.itemsize
    return regions


def _timer(device: Device, launch: Launch) -> Timer:
    once = device.record([launch])
    seconds = min(once.time(), once.time())  # a driver may finish compiling at the first launch
    count = min(max(round(SAMPLE_SECONDS / max(seconds, 1e-9)), 1), MAX_LAUNCHES)
    replay = device.record([launch] * count)

    def run() -> None:
        replay.run()
        device.synchronize()

    if device.target.language == "opencl":  # whose clock leaves out the gaps between kernels
        return lambda: wall_seconds(run) / count
    return lambda: replay.time() / count
