"""Turns captured functions into an export: their programs for a target, and their tensors."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from snuggrad.core.errors import CaptureError, InputError, OutOfMemoryError
from snuggrad.core.index import Size, Var, high
from snuggrad.engine.fallback import LoadedKernels
from snuggrad.engine.faults import FaultMarker, index_test
from snuggrad.engine.pipeline import lowered, plan_graph
from snuggrad.engine.program import Program
from snuggrad.engine.realize import buffer_of, with_buffer
from snuggrad.export import weights
from snuggrad.export.bundle import (
    Bundle,
    Function,
    Generation,
    OpenCl,
    Port,
    Result,
    Route,
    Stored,
    route_of,
)
from snuggrad.export.destination import Destination, TargetArgument, find_destination
from snuggrad.export.folder import drafting, name_of, write_bundle
from snuggrad.export.layout import Layout
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.handle import Handle, value_of
from snuggrad.frontend.base.sizes import Dynamic
from snuggrad.frontend.base.versions import Stateful
from snuggrad.frontend.jit.arguments import Arguments
from snuggrad.frontend.jit.budget import Budget, plan_trace
from snuggrad.frontend.jit.guards import Guards
from snuggrad.frontend.jit.snapshots import plain_key
from snuggrad.frontend.jit.trace import Computed, Given, Trace
from snuggrad.graph.node import Graph
from snuggrad.planning.plan import Home, MemoryPlan, Place
from snuggrad.runtime.faults import bad_index

_PLAIN = bool, int, float, str, type(None)


@dataclass(frozen=True)
class Entry:
    """One function of an export."""

    name: str
    positional: tuple[str, ...]  # the names of its parameters
    trace: Trace
    arguments: Arguments
    budget: Budget
    tune: float
    leaves: Sequence[tuple[Route, Any]]  # of the arguments
    returned: tuple[list[Any], pytree.Structure]
    requirements: Sequence[tuple[Size, str]]

    @classmethod
    def of(
        cls,
        name: str,
        positional: tuple[str, ...],
        trace: Trace,
        arguments: Arguments,
        budget: Budget,
        tune: float,
    ) -> Entry:
        leaves = [(route_of(route), leaf) for route, leaf in arguments.leaves()]
        needs = [(size, str(error)) for size, error in trace.requirements.items()]
        return cls(name, positional, trace, arguments, budget, tune, leaves, trace.returned, needs)

    @property
    def tensors(self) -> list[Handle]:
        return self.trace.tensors_of(self.arguments.tensors)


def export(
    folder: str | os.PathLike[str],
    entries: Sequence[Entry],
    target: TargetArgument,
    generation: Generation | None = None,
) -> Layout:
    folder = os.path.expanduser(folder)
    for entry in entries:
        _require_exportable(entry)
    destination = find_destination(target, entries[0].trace.parts[0].device)
    if not destination.is_present and any(x.tune for x in entries):
        warnings.warn("A target that is not this machine's cannot be tuned here.", stacklevel=3)
    with drafting(folder) as draft, _without_offloading():
        functions = [_function(x, destination) for x in entries]
        tensors = _Tensors(entries, functions)
        file, offsets = weights.write_weights(draft / weights.FILE, tensors.arrays())
        functions = [
            replace(x, stored=own) for x, own in zip(functions, tensors.slots, strict=True)
        ]
        stored = tensors.described(offsets)
        platform = destination.platform
        bundle = Bundle(name_of(folder), platform, tuple(functions), stored, file, generation)
        return write_bundle(bundle, draft)


@contextlib.contextmanager
def _without_offloading() -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError as error:
        error.args = (f"{error} An export, however, cannot offload.",)
        raise


def _require_exportable(entry: Entry) -> None:
    trace, gradients = entry.trace, entry.trace.gradients
    if len(trace.parts) > 1 or trace.host_steps:
        raise CaptureError(
            "An export runs on one device, in one process, but this function moves tensors "
            "between devices or processes."
        )
    if trace.guards.consumed:
        raise CaptureError(
            f"The function uses up {trace.guards.consumed}, so its program serves one call only. "
            "Keep such state in a tensor."
        )
    if gradients.inputs or any(gradients.left.get(slot) for slot in gradients.kinds):
        raise CaptureError(
            "The function adds to gradients that outlast the call, which an export does not keep. "
            "Clear them before exporting, and end the function with the optimizer's step."
        )
    trace.refuse_aliases(entry.tensors, entry.arguments.tensors)
    for value, name in entry.arguments.objects:
        fields = pytree.flatten([value, getattr(value, "__dict__", ())], dataclass_too=True)[0]
        if not isinstance(value, Stateful) and any(isinstance(x, Handle) for x in fields):
            warnings.warn(
                f"The tensors in {name}, a {type(value).__name__}, become weights of the export. "
                "Pass inputs by themselves, or in tuples, lists and dicts.",
                stacklevel=4,
            )


def _function(entry: Entry, destination: Destination) -> Function:
    trace, graph, arguments = entry.trace, entry.trace.graph, entry.arguments
    target = destination.device.target
    (planned,) = plan_trace(trace, arguments.tensors, entry.budget, False, target)
    planned.require_fit()
    seconds = entry.tune if destination.is_present else 0
    program, test = _program(graph, planned.memory, destination, seconds), None
    is_fallible = FaultMarker(graph).is_fallible and not trace.has_valid_indices
    if is_fallible and graph.state and (found := index_test(graph, ())):
        plan = plan_graph(found[0], target, planned.memory.arena_bytes)
        test = _program(found[0], plan, destination, 0)
    routes = [route for route, x in entry.leaves if isinstance(x, Handle)]
    ports = zip(routes, trace.inputs, range(len(arguments.tensors)), strict=False)
    results, returned = _results(entry)
    return Function(
        entry.name,
        entry.positional,
        tuple(Port(route, x.shape, x.dtype, Place(Home.INPUT, slot)) for route, x, slot in ports),
        tuple((route, x.size) for route, x in entry.leaves if isinstance(x, Dynamic)),
        tuple(
            (route, repr(x if plain_key(x) else None))
            for route, x in entry.leaves
            if not isinstance(x, Handle | Dynamic)
        ),
        (),
        results,
        returned,
        tuple((x, n) for x, n in arguments.sizes.items() if isinstance(x, Var) and x.low < x.high),
        tuple(entry.requirements),
        tuple(x.encode(n) for x, n in zip(graph.parameters, arguments.numbers, strict=True)),
        program,
        test,
        bad_index(trace.checks) if is_fallible else "",
    )


def _program(graph: Graph, plan: MemoryPlan, destination: Destination, seconds: float) -> Program:
    device = destination.device
    with device.lock:
        program, _, _ = lowered(graph, plan, device, seconds)
        if not (destination.is_present and isinstance(destination.platform, OpenCl)):
            return program
        kernels = LoadedKernels(program.steps, device)  # the driver may take only smaller ones
    steps = (replace(x, source=kernels.launch(x.source, (), {}).source) for x in program.steps)
    return replace(program, steps=tuple(steps))


def _results(entry: Entry) -> tuple[tuple[Port, ...], Any]:
    (leaves, structure), trace = entry.returned, entry.trace
    ports, described = list[Port](), list[Any]()
    for route, leaf in zip(pytree.paths(structure), leaves, strict=True):
        if isinstance(leaf, Computed | Given):
            if isinstance(leaf, Given):
                node, place = trace.inputs[leaf.slot], Place(Home.INPUT, leaf.slot)
            else:
                node, place = trace.graph.outputs[leaf.output], Place(Home.OUTPUT, leaf.output)
            described.append(Result(len(ports)))
            ports.append(Port(route_of(route), node.shape, node.dtype, place))
        elif isinstance(leaf, Dynamic) or type(leaf) in _PLAIN:
            described.append(leaf.size if isinstance(leaf, Dynamic) else leaf)
        else:
            raise CaptureError(f"An exported function cannot return a {type(leaf).__name__}.")
    return tuple(ports), pytree.unflatten(_plain(structure), described)


def _plain(structure: pytree.Structure) -> pytree.Structure:
    """Named tuples become tuples, and dataclasses dicts, since an export holds no classes."""
    if structure is None:
        return None
    kind, keys, parts = structure
    kind = dict if keys is not None else list if kind is list else tuple
    return kind, keys and route_of(keys), tuple(map(_plain, parts))


class _Tensors:
    """The weights and then the state that some functions use, each of them once."""

    def __init__(self, entries: Sequence[Entry], functions: Sequence[Function]) -> None:
        each = [entry.tensors for entry in entries]
        self._written = {
            id(own[slot])
            for own, entry in zip(each, entries, strict=True)
            for slot in entry.trace.graph.state.values()
        }
        self._names = {key: x for entry in entries for key, x in _names(entry.trace.guards).items()}
        used = [_stored_inputs(*x) for x in zip(each, functions, strict=True)]
        ordered = sorted((x for own in used for x in own if x is not None), key=self._is_state)
        self._tensors = {self._key(x): x for x in ordered}
        numbers = {key: number for number, key in enumerate(self._tensors)}
        self.slots = [
            tuple(None if x is None else numbers[self._key(x)] for x in own) for own in used
        ]

    def _is_state(self, tensor: Handle) -> bool:
        return id(tensor) in self._written

    def _key(self, tensor: Handle) -> Any:
        if (value := value_of(tensor)).device == "meta":
            raise InputError("The function's weights are on meta, so there is no data to export.")
        return id(tensor) if self._is_state(tensor) else buffer_of(value)

    def arrays(self) -> Iterator[NDArray[Any] | None]:
        """None for state that is all zeros, as a KV cache is."""
        for tensor in self._tensors.values():
            array = with_buffer(value_of(tensor), lambda x: x.read())
            yield None if self._is_state(tensor) and not array.view("u1").any() else array

    def described(self, offsets: Sequence[int]) -> tuple[Stored, ...]:
        found: dict[str, Stored] = {}
        for tensor, offset in zip(self._tensors.values(), offsets, strict=True):
            name, node = self._names.get(id(tensor), "tensor"), value_of(tensor)
            name = f"{name} {len(found)}" if name in found else name
            shape = tuple(map(high, node.shape))
            found[name] = Stored(name, shape, node.dtype, self._is_state(tensor), offset)
        return tuple(found.values())


def _names(guards: Guards) -> dict[int, str]:
    """By a tensor's id: its name in the nearest module or optimizer, else in the function."""
    found = {id(x): name for x, name in guards.objects() if isinstance(x, Handle)}
    owners: list[tuple[Any, str]] = [x for x in guards.objects() if isinstance(x[0], Stateful)]
    for owner, name in reversed(owners):
        if hasattr(owner, "named_parameters"):
            named = *owner.named_parameters(), *owner.named_buffers()
            found |= {id(tensor): f"{name}.{key}" for key, tensor in named}
    for owner, name in owners:
        for weight, state in owner.state.items() if hasattr(owner, "param_groups") else ():
            found |= {id(x): f"{name}.{found.get(id(weight))}.{key}" for key, x in state.items()}
    return found


def _stored_inputs(tensors: Sequence[Handle], function: Function) -> list[Handle | None]:
    places = {x for own in function.programs for step in own.steps for x in step.arguments}
    places |= {x.place for x in function.results}
    places |= {Place(Home.INPUT, slot) for slot in function.program.state.values()}
    own = list(enumerate(tensors))[len(function.arguments) :]
    return [x if Place(Home.INPUT, slot) in places else None for slot, x in own]
