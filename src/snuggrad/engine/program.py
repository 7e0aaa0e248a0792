"""A program: launches and the places of their arguments, as plain data with no addresses."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import DType
from snuggrad.core.index import Size, Var
from snuggrad.core.settings import settings
from snuggrad.core.target import Target
from snuggrad.fusion.fuse import fuse
from snuggrad.fusion.inspect import format_kernel
from snuggrad.generators.families import Source, generate
from snuggrad.graph.inspect import format_graph, verify_graph
from snuggrad.graph.node import Node
from snuggrad.planning.check import check_plan
from snuggrad.planning.plan import Home, MemoryPlan, Place, plan_memory
from snuggrad.runtime.device import Device
from snuggrad.search.tune import choose_configs


@dataclass(frozen=True)
class Graph:
    """A computation from `Input` and `Parameter` nodes, with no data in it."""

    outputs: tuple[Node, ...]
    state: Mapping[int, int]  # for some outputs, the input that each overwrites
    parameters: tuple[DType, ...] = ()


@dataclass(frozen=True)
class Step:
    source: Source
    arguments: tuple[Place, ...]
    checks_indices: bool  # then the device's fault flag is one more argument


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    outputs: tuple[tuple[Size, DType], ...]
    state: Mapping[int, int]
    parameters: tuple[DType, ...]  # in the parameter block, the symbols follow them
    symbols: tuple[Var, ...]
    arenas: tuple[int, ...]  # the bytes of each; none if there are no temporaries

    @property
    def arena_bytes(self) -> int:
        return sum(self.arenas)


def plan_graph(graph: Graph, target: Target) -> MemoryPlan:
    """All that can be done without a device."""
    verify_graph(graph.outputs)
    plan = plan_memory(fuse(graph.outputs, target), graph.state, target, settings().plan_memory)
    check_plan(plan, graph.state.values())
    return plan


def build_program(graph: Graph, plan: MemoryPlan, device: Device, tune: float) -> Program:
    """Choose how each kernel of a plan is built, searching for up to `tune` seconds."""
    kernels = [call.kernel for call in plan.calls]
    configs = choose_configs(kernels, device, tune)
    sources = [generate(*pair, device.target) for pair in zip(kernels, configs, strict=True)]
    if settings().debug:
        _show(graph, plan, configs, sources)
    symbols = tuple(dict.fromkeys(symbol for kernel in kernels for symbol in kernel.symbols))
    slots = {
        symbol: Place(Home.PARAMETER, n) for n, symbol in enumerate(symbols, len(graph.parameters))
    }
    steps = tuple(
        Step(
            source,
            (
                *(plan.places[x] for x in (*call.reads, *call.writes)),
                *(slots[s] for s in call.kernel.symbols),
            ),
            bool(call.kernel.lookups),
        )
        for call, source in zip(plan.calls, sources, strict=True)
    )
    outputs = tuple((node.size, node.dtype) for node in graph.outputs)
    arenas = (plan.arena_bytes,) if plan.arena_bytes else ()
    return Program(steps, outputs, graph.state, graph.parameters, symbols, arenas)


def _show(
    graph: Graph, plan: MemoryPlan, configs: Sequence[object], sources: Sequence[Source]
) -> None:
    level = settings().debug
    parts = [
        f"{len(plan.calls)} kernels, arena {plan.arena_bytes} B, unshared {plan.unshared_bytes} B"
    ]
    parts += [format_graph(graph.outputs)] * (level >= 3)
    for call, config, source in zip(plan.calls, configs, sources, strict=True):
        parts += [f"{source.name} {config}", format_kernel(call.kernel), source.text][: level - 1]
    print("\n".join(parts), file=sys.stderr)
