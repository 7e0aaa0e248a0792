"""Captures a function as a graph, and replays that on the tensors of later calls."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from snuggrad.core.dtypes import DType, Number
from snuggrad.core.errors import CaptureError, IndexingError
from snuggrad.core.index import Var, evaluate
from snuggrad.core.shapes import Shape
from snuggrad.core.signals import uninterrupted
from snuggrad.engine.executable import Executable
from snuggrad.engine.partition import Part, parts_of
from snuggrad.engine.realize import buffer_of, realize
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import (
    ACROSS_JIT,
    Capture,
    Requirements,
    Slot,
    active,
    enable_grad,
)
from snuggrad.frontend.base.floats import FloatTape, RunTimeFloat
from snuggrad.frontend.base.handle import (
    Changes,
    Handle,
    gradient_kind,
    node_of,
    point_at,
    traits,
    value_of,
    wrap,
)
from snuggrad.frontend.base.ownership import take_ownership
from snuggrad.frontend.base.sizes import Dynamic
from snuggrad.frontend.jit.guards import Guards
from snuggrad.frontend.jit.snapshots import plain_key
from snuggrad.frontend.weight_layout import Packing, packing_of
from snuggrad.graph.backward import USED
from snuggrad.graph.node import Data, Graph, Input, Node
from snuggrad.graph.tape import Leaf, Tracked, detached
from snuggrad.graph.walk import rewrite, topological
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device, while_locked
from snuggrad.runtime.faults import BAD_INDEX
from snuggrad.runtime.registry import get_device

STALE: Any = object()


@dataclass(frozen=True)
class _Computed:
    """In what a function returned: the tensor that is this output of the program."""

    output: int
    is_tracked: bool  # then a gradient from outside must raise, and not just end here


@dataclass(frozen=True)
class _Given:
    """In what a function returned: the very tensor that is this input."""

    slot: int


@dataclass(frozen=True)
class _Gradients:
    """What a function has to do with the gradients of its inputs. Each key is an input's slot."""

    kinds: dict[int, type]  # the `gradient_kind` that it must have before the call
    inputs: dict[int, int]  # it is itself the `.grad` of this other input
    left: dict[int, _Computed | _Given | None]  # its `.grad` after the call
    tracked: list[int]  # it is given a value that depends on tensors that require gradients


@dataclass(eq=False)
class Trace:
    """The program's inputs are the distinct tensors among the arguments, and then `captured`."""

    roots: list[Node]  # the outputs and then the host steps, with their numbers as captured
    host_steps: list[Node]  # of `graph`
    graph: Graph
    parts: list[Part]
    inputs: list[Node]
    captured: list[Handle]
    returned: tuple[list[Any], pytree.Structure]
    requirements: Requirements
    guards: Guards
    gradients: _Gradients
    traits: list[Any]  # of the arguments, and then of the captured tensors
    views: set[int]  # the arguments that were views of a live tensor
    numbers: Sequence[Number] = ()  # for each parameter, its value or a stand-in on `tape`
    tape: FloatTape | None = None
    packed: dict[int, Packing] = field(default_factory=dict)  # inputs that are their packed data
    has_valid_indices: bool = False  # as the function has promised
    executable: Executable | None = None
    index_test: Executable | None = None  # of a function with effects, if an index can be bad
    _changes: int = -1  # the count at which the captured tensors were last looked at

    def holds(self, arguments: list[Handle]) -> bool:
        """Whether a capture of this call would give this trace again."""
        for tensor, (is_plain, kind, *_) in zip(arguments, self.traits, strict=False):
            if (tensor._leaf is None) != is_plain or type(tensor._node) is not kind:
                return False
        for slot in self._written_arguments:  # a capture refuses to assign into a view
            if _is_view(arguments[slot]) and slot not in self.views:
                return False
        return self._tensors_hold(arguments) and self.guards.hold()

    def _tensors_hold(self, arguments: list[Handle]) -> bool:
        """A replay asks this again under its locks, since another thread may have been quicker."""
        if self._changes != (changes := Changes.count):
            if list(map(traits, self.captured)) != self.traits[len(arguments) :]:
                return False
            self._changes = changes
        if not (self.gradients.kinds or self.packed):
            return True
        tensors = arguments + self.captured
        return all(
            gradient_kind(tensors[n]) is kind for n, kind in self.gradients.kinds.items()
        ) and all(packing.stored_for(tensors[n]) for n, packing in self.packed.items())

    def read_only_slots(self) -> set[int]:
        """The tensors from outside that the function neither changes, nor returns as they are."""
        count = len(self.inputs)
        given = [
            x.slot for x in (*self.returned[0], *self.gradients.left.values()) if type(x) is _Given
        ]
        changed = *self.graph.state.values(), *self.gradients.left, *self.gradients.inputs
        others = {*given, *changed, *self.gradients.kinds, *self.gradients.tracked}
        return set(range(count - len(self.captured), count)) - others

    @functools.cached_property
    def has_effects(self) -> bool:
        """Whether a call does more than return new values on one device."""
        has_host_steps = len(self.parts) > 1 or self.host_steps
        return bool(
            self.graph.state or self.gradients.left or self.gradients.kinds or has_host_steps
        )

    def with_roots(self, roots: Sequence[Node], parameters: Sequence[DType] = ()) -> Trace:
        """This trace with a program that computes `roots` in place of its own."""
        count = len(self.graph.outputs)
        graph, steps = Graph((*roots[:count],), self.graph.state, (*parameters,)), [*roots[count:]]
        parts = parts_of(graph, steps, self.parts[0].device)
        return replace(self, host_steps=steps, graph=graph, parts=parts)

    def numbers_for(self, floats: Sequence[float]) -> Sequence[Number] | None:
        """The parameters of a call with these float arguments, unless it needs another capture."""
        if self.tape is None:
            return self.numbers
        if (values := self.tape.values_for(floats)) is None:
            return None
        return [values[x.position] if isinstance(x, RunTimeFloat) else x for x in self.numbers]

    @functools.cached_property
    def devices(self) -> list[Device]:
        return [get_device(part.device) for part in self.parts]

    def tensors_of(self, arguments: list[Handle]) -> list[Handle]:
        """The tensor that each input of the program is, in this call."""
        tensors: list[Any] = arguments + self.captured
        for slot, owner in self.gradients.inputs.items():
            tensors[slot] = tensors[owner]._grad
        for slot, packing in self.packed.items():
            if stored := packing.stored():
                tensors[slot] = wrap(stored)
        return tensors

    def replay(
        self, arguments: list[Handle], numbers: Sequence[Number], sizes: Mapping[Var, int]
    ) -> Any:
        """Gives STALE if the trace has ceased to hold, and then nothing has run."""
        executable = self.executable
        assert executable is not None
        for condition, error in self.requirements.items():
            if evaluate(condition, sizes) < 0:
                values = ", ".join(f"{symbol} = {value}" for symbol, value in sizes.items())
                raise type(error)(f"{error} Here {values}.")
        if not self.has_effects:
            with self.devices[0].lock:
                if not self._tensors_hold(arguments):
                    return STALE
                tensors = self.tensors_of(arguments)
                return self._returned(
                    tensors, executable.run(_buffers(tensors), numbers, sizes), sizes
                )

        def checked() -> Any:
            if not self._tensors_hold(arguments):
                return STALE
            tensors = self.tensors_of(arguments)
            self._refuse_aliases(tensors, arguments)
            buffers = _buffers(tensors)
            self._refuse_bad_indices(buffers, numbers, sizes)
            return uninterrupted(lambda: commit(tensors, buffers))

        def commit(tensors: list[Handle], buffers: list[Buffer]) -> Any:
            """Only taking memory can fail, and all of it is taken before the first launch."""
            if sum([take_ownership(tensors[slot]) for slot in self.graph.state.values()]):
                buffers = _buffers(tensors)
            return self._returned(tensors, executable.run(buffers, numbers, sizes), sizes)

        return while_locked(self.devices, checked)

    def _refuse_bad_indices(
        self, buffers: list[Buffer], numbers: Sequence[Number], sizes: Mapping[Var, int]
    ) -> None:
        if not all(device.faults.is_clean for device in self.devices):
            for slot in self._read_slots:
                buffers[slot].check()
        verdicts = self.index_test.run(buffers, numbers, sizes) if self.index_test else ()
        if any(verdict.read()[0] for verdict in verdicts):
            raise IndexingError(f"{BAD_INDEX} The call has changed nothing.")

    def _returned(
        self, tensors: list[Handle], buffers: list[Buffer], sizes: Mapping[Var, int]
    ) -> Any:
        """Hands the results of a run to the caller, and to the `.grad` of tensors."""
        results: dict[int, Handle] = {}

        def result(leaf: Any) -> Any:
            if isinstance(leaf, _Computed):
                if leaf.output not in results:
                    like = self.graph.outputs[leaf.output]
                    shape = tuple([evaluate(size, sizes) for size in like.shape])
                    node = Node(Data(buffers[leaf.output]), (), shape, like.dtype, like.device)
                    results[leaf.output] = wrap(
                        Tracked(node, ACROSS_JIT) if leaf.is_tracked else node
                    )
                return results[leaf.output]
            if isinstance(leaf, _Given):
                return tensors[leaf.slot]
            return evaluate(leaf.size, sizes) if isinstance(leaf, Dynamic) else leaf

        for slot, leaf in self.gradients.left.items():
            tensors[slot]._grad = result(leaf)
        for slot in self.gradients.tracked:
            point_at(tensors[slot], Tracked(value_of(tensors[slot]), ACROSS_JIT))
        return pytree.unflatten(self.returned[1], map(result, self.returned[0]))

    @functools.cached_property
    def _written_arguments(self) -> list[int]:
        count = len(self.inputs) - len(self.captured)
        return [slot for slot in self.graph.state.values() if slot < count]

    @functools.cached_property
    def _read_slots(self) -> list[int]:
        return [x.op.slot for x in topological(self.roots) if isinstance(x.op, Input)]

    @functools.cached_property
    def _captured_ids(self) -> set[int]:
        return set(map(id, self.captured))

    def _refuse_aliases(self, tensors: list[Handle], arguments: list[Handle]) -> None:
        varying = [*map(id, arguments), *[id(tensors[slot]) for slot in self.gradients.inputs]]
        if self._captured_ids.isdisjoint(varying) and len(set(varying)) == len(varying):
            return
        ids = list(map(id, tensors))
        if any(
            ids.count(ids[slot]) > 1 for slot in (*self.graph.state.values(), *self.gradients.left)
        ):
            raise CaptureError(
                "The function writes to a tensor that it reaches both as an argument and "
                "from outside. Pass it one way only, or pass a `.copy()`."
            )


def _is_view(tensor: Handle) -> bool:
    return tensor._base is not None and tensor._base() is not None


def _buffers(tensors: Sequence[Handle]) -> list[Any]:
    try:
        return [tensor._node.op.buffer for tensor in tensors]  # type: ignore[union-attr]
    except AttributeError:  # not all are computed yet
        realize([tensor._node for tensor in tensors])
        return [buffer_of(tensor._node) for tensor in tensors]


def capture(
    run: Callable[[list[Handle]], Any], arguments: Sequence[tuple[Handle, Shape]], guards: Guards
) -> Trace:
    """Call `run` with a stand-in of the given shape for each argument, and note what it does."""
    recording = Capture(guards.watch)
    active.capture = recording
    try:
        stand_ins: list[Handle] = []
        for tensor, shape in arguments:
            stand_ins.append(stand_in := _stand_in(tensor, shape, len(stand_ins)))
            recording.slots[id(stand_in)] = Slot(stand_in, stand_in._node, stand_in._node)
        leaves, structure = pytree.flatten(run(stand_ins), dataclass_too=True)
        guards.settle()
        for slot in recording.slots.values():
            if slot.tensor._born is recording:
                slot.current = slot.tensor._node
        outputs: list[Node] = []
        changed = {
            k: x.current
            for k, x in recording.gradients.items()
            if x.kind is None or x.current is not x.initial
        }
        returned = _describe_returned([*leaves, *changed.values()], recording, outputs)
        left = dict(zip(changed, returned[len(leaves) :], strict=True))
    finally:
        active.capture = None
    slots, state = list(recording.slots.values()), {}
    for number, slot in enumerate(slots):
        if detached(slot.current) is not detached(slot.initial):
            if slot.current.device != slot.initial.device:
                raise CaptureError(
                    f"A replay would not move a tensor from {slot.initial.device} to "
                    f"{slot.current.device} for good. Move it before the call, or use a copy: "
                    "`y = x.to(device)`."
                )
            state[len(outputs)] = number
            outputs.append(detached(slot.current))
    inputs = [detached(slot.initial) for slot in slots]
    captured = [slot.tensor for slot in slots[len(arguments) :]]
    gradients = _describe_gradients(recording, left)
    for number in gradients.inputs:  # a replay looks them up, so they need not be kept alive
        captured[number - len(arguments)] = wrap(inputs[number])

    def as_input(node: Node) -> Node:
        """Data that the function made for itself is one more input, the same for every call."""
        if not isinstance(node.op, Data):
            return node
        captured.append(wrap(node))
        inputs.append(Node(Input(len(inputs)), (), node.shape, node.dtype, node.device))
        return inputs[-1]

    roots = rewrite([*outputs, *recording.host_steps], as_input)
    graph = Graph(tuple(roots[: len(outputs)]), state)
    usual = get_device(next((node.device for node in (*roots, *inputs)), None)).name
    parts = parts_of(graph, steps := roots[len(outputs) :], usual)
    seen = list(map(traits, [*(tensor for tensor, _ in arguments), *captured]))
    described = returned[: len(leaves)], structure
    views = {slot for slot, (tensor, _) in enumerate(arguments) if _is_view(tensor)}
    needs = recording.requirements
    trace = Trace(
        roots,
        steps,
        graph,
        parts,
        inputs,
        captured,
        described,
        needs,
        guards,
        gradients,
        seen,
        views,
        has_valid_indices=recording.has_valid_indices,
    )
    return _on_packed_data(trace)


def _on_packed_data(trace: Trace) -> Trace:
    """A weight that is pre-packed is given to the program as it lies, and viewed there."""
    first, views, inputs = len(trace.inputs) - len(trace.captured), {}, trace.inputs[:]
    found = {n: packing_of(trace.captured[n - first]) for n in trace.read_only_slots()}
    if not (packed := {slot: packing for slot, packing in found.items() if packing}):
        return trace
    for slot, packing in packed.items():
        plain = inputs[slot]
        inputs[slot] = Node(plain.op, (), packing.layout.stored, plain.dtype, plain.device)
        views[plain] = packing.layout.restored(trace.captured[slot - first].shape, inputs[slot])
    roots = rewrite(trace.roots, lambda node: views.get(node, node))
    return replace(trace.with_roots(roots), roots=roots, inputs=inputs, packed=packed)


def _stand_in(tensor: Handle, shape: Shape, slot: int) -> Handle:
    node = Node(Input(slot), (), shape, tensor._node.dtype, tensor._node.device)
    stand_in: Handle = wrap(Tracked(node, ACROSS_JIT) if type(tensor._node) is Tracked else node)
    stand_in._base, stand_in._grad = tensor._base, tensor._grad
    stand_in._leaf = tensor._leaf and Leaf(weakref.ref(stand_in))
    return stand_in


def _describe_gradients(recording: Capture, left: dict[int, Any]) -> _Gradients:
    slots = {key: number for number, key in enumerate(recording.slots)}
    seen = {slots[key]: x for key, x in recording.gradients.items() if x.kind}
    return _Gradients(
        {owner: x.kind for owner, x in seen.items() if x.kind},
        {slots[id(x.initial)]: owner for owner, x in seen.items() if x.initial is not None},
        {slots[key]: leaf for key, leaf in left.items()},
        [
            number
            for number, slot in enumerate(recording.slots.values())
            if isinstance(slot.current, Tracked) and slot.current.record is not USED
        ],
    )


def _describe_returned(leaves: list[Any], recording: Capture, outputs: list[Node]) -> list[Any]:
    described: dict[int, Any] = {}
    for leaf in leaves:
        if isinstance(leaf, Handle):
            with enable_grad():
                node = node_of(leaf)
            if id(leaf) in recording.slots:
                described[id(leaf)] = _Given(list(recording.slots).index(id(leaf)))
            elif id(leaf) not in described:
                described[id(leaf)] = _Computed(
                    len(outputs), isinstance(node, Tracked) and node.record is not USED
                )
                outputs.append(detached(node))
        elif not isinstance(leaf, Dynamic) and plain_key(leaf) is None:
            raise CaptureError(
                f"A function under jit cannot return a {type(leaf).__name__}. It may return "
                "tensors, numbers and strings, in tuples, lists, dicts and dataclasses."
            )
    return [described.get(id(leaf), leaf) for leaf in leaves]
