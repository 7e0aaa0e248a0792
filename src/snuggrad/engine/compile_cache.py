"""Keeps plans and generated source on disk, so that the next process neither fuses nor plans.

A key is a fingerprint of all that the entry was computed from. The choice of configs is not kept
here but looked up afresh, so a search or an import takes effect in the next program that is built.
Autotuning's decisions do shape a plan, which is made again if they change at one of its sites.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from snuggrad.core.fingerprint import fingerprint, spelled
from snuggrad.core.settings import settings
from snuggrad.core.target import Target
from snuggrad.engine.decided import is_current
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.source import Source
from snuggrad.graph.node import Graph, Node
from snuggrad.graph.structure import structure_of
from snuggrad.graph.walk import topological
from snuggrad.planning.plan import MemoryPlan
from snuggrad.planning.routine import inner_plans
from snuggrad.runtime.disk_cache import PLANS, SOURCES

if TYPE_CHECKING:
    from snuggrad.generators.config import Config
    from snuggrad.generators.user_kernel import AsWritten
    from snuggrad.planning.offload.request import Offloading

# Any other setting is taken to bear on plans, so a new one cannot make them stale.
_IRRELEVANT = {"device", "debug", "cache_dir", "cache_limit", "tune", "tune_width", "use_tuned"}
_IRRELEVANT.add("offload")  # which reaches the planner as an argument


def remembered_plan(
    graph: Graph,
    target: Target,
    room: float,
    make: Callable[[], MemoryPlan],
    offloading: Offloading | None = None,
    tuning: tuple[bool, Mapping[str, int]] | None = None,
) -> MemoryPlan:
    """What `make` gives for these arguments, from the disk if it has been made before.

    `tuning` says whether the room is a budget, and has the stored decisions.
    """
    if not settings().cache:
        return make()
    nodes = topological(graph.outputs)
    if not (key := _plan_key(graph, nodes, target, (offloading, tuning and tuning[0]))):
        return make()

    def read(key: str) -> MemoryPlan | None:
        plan = _read_plan(key, nodes)
        return plan if plan and (not tuning or is_current(plan, tuning[1])) else None

    # The room changes with whatever else is on the device, but most plans are far from its edge.
    plan = None if offloading else read(key)
    if plan and _ignores_room(plan, target, room):
        return plan
    if plan := read(tight_key := f"{key} {float(room)}"):
        return plan
    plan = make()
    is_general = not offloading and _ignores_room(plan, target, room)
    PLANS.put(key if is_general else tight_key, _pickled(plan, nodes))
    return plan


def remembered_source(
    kernel: Kernel, config: Config | AsWritten | None, target: Target
) -> tuple[str, Source]:
    """The source of a kernel, and its config as text. For `config`, None asks for the default."""
    key = fingerprint(kernel, config, target) if settings().cache else None
    if key and (data := SOURCES.get(key)):
        with contextlib.suppress(Exception):  # unpickling has no list of the errors it may raise
            found: tuple[str, Source] = pickle.loads(data)
            return found
    from snuggrad.generators.families import default_configs, generate  # only a miss needs them

    config = config or default_configs(kernel, target)[0]
    made = repr(config), generate(kernel, config, target)
    if key:
        SOURCES.put(key, pickle.dumps(made))
    return made


def _plan_key(graph: Graph, nodes: Sequence[Node], target: Target, request: object) -> str | None:
    spell = functools.cache(spelled)  # layers repeat their operations
    structure = structure_of(nodes, graph.outputs, {x: spell(x.op) for x in nodes})
    origins = [x.origin for x in nodes]
    rest = dataclasses.replace(graph, outputs=())
    relevant = {name: x for name, x in vars(settings()).items() if name not in _IRRELEVANT}
    return fingerprint(structure, origins, rest, target, relevant, request)


def _ignores_room(plan: MemoryPlan, target: Target, room: float) -> bool:
    """Whether any order would have fitted, so that the planner took the first that it tried."""
    is_plain = not plan.repeats and plan.slices == 1 and not target.image_channel_bytes
    is_plain &= not (plan.rejected and plan.room and plan.room.is_budget)
    return is_plain and max(plan.unshared_bytes, plan.arena_bytes) <= room


def _pickled(plan: MemoryPlan, nodes: Sequence[Node]) -> bytes:
    """The graph's own nodes are only named. The others come first, so that nothing recurses."""
    numbers = {id(node): number for number, node in enumerate(nodes)}

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return numbers.get(id(value))

        def reducer_override(self, value: Any) -> Any:
            if type(value) is Node:
                parts = value.op, value.inputs, value.shape, value.dtype, value.device
                return Node, parts, (None, {"origin": value.origin})
            return NotImplemented

    # Equal kernels become one object, which is quicker to read back and to compare.
    kernels: dict[Kernel, Kernel] = {}
    calls = [
        dataclasses.replace(x, kernel=kernels.setdefault(x.kernel, x.kernel)) for x in plan.calls
    ]
    plans = plan, *inner_plans(plan.calls)
    used = topological([x for own in plans for x in (*own.outputs, *own.places)])
    Writer(data := io.BytesIO()).dump((used, dataclasses.replace(plan, calls=tuple(calls))))
    return data.getvalue()


def _read_plan(key: str, nodes: Sequence[Node]) -> MemoryPlan | None:
    class Reader(pickle.Unpickler):
        def persistent_load(self, number: int) -> Node:
            return nodes[number]

    if data := PLANS.get(key):
        with contextlib.suppress(Exception):
            plan: MemoryPlan = Reader(io.BytesIO(data)).load()[1]
            return plan
    return None
