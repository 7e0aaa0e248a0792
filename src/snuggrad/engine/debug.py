"""What the `debug` setting prints to standard error. Each level adds to those before it."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from snuggrad.core.settings import settings
from snuggrad.core.units import format_bytes
from snuggrad.fusion.inspect import format_kernel
from snuggrad.generators.source import Source
from snuggrad.graph.inspect import format_graph
from snuggrad.graph.node import Node
from snuggrad.planning.plan import MemoryPlan
from snuggrad.runtime.device import Device

PLANS, TIMES, SOURCES, ASSEMBLY, GRAPHS = range(1, 6)


def show_program(
    outputs: Sequence[Node],
    plan: MemoryPlan,
    configs: Sequence[object],
    sources: Sequence[Source],
    device: Device,
) -> None:
    """Called once, when a program is built."""
    if (level := settings().debug) < PLANS:
        return
    sizes = plan.arena_bytes, plan.lower_bound_bytes, plan.unshared_bytes
    arena, least, unshared = map(format_bytes, sizes)
    parts = [
        f"{device.name}: {len(plan.calls)} kernels, arena {arena} "
        f"(lower bound {least}, {unshared} without reuse)"
    ]
    if level >= GRAPHS:
        parts.append(format_graph(outputs))
    distinct = dict(zip(sources, zip(plan.calls, configs, strict=True), strict=True))
    for source, (call, config) in distinct.items():
        if level >= SOURCES:
            parts += [f"{source.name} {config}", format_kernel(call.kernel), source.text]
        if level >= ASSEMBLY:
            parts.append(device.assembly(source))
    print("\n".join(parts), file=sys.stderr)


def show_launch(device: Device, name: str, seconds: float, nbytes: int, flops: int) -> None:
    rate = 1e-9 / max(seconds, 1e-9)
    print(
        f"{device.name}: {name:<36} {seconds * 1e6:10.1f} us "
        f"{nbytes * rate:8.1f} GB/s {flops * rate:10.1f} GFLOP/s",
        file=sys.stderr,
    )
