"""A captured function: when it holds, and how it is replayed on the tensors of later calls."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from snuggrad.core.dtypes import DType, Number
from snuggrad.core.errors import CaptureError, IndexingError
from snuggrad.core.index import Var, evaluate
from snuggrad.core.relocations import Memo
from snuggrad.core.signals import uninterrupted
from snuggrad.core.tiers import Offload, Tier
from snuggrad.engine.executable import Executable
from snuggrad.engine.partition import Part, parts_of
from snuggrad.engine.realize import buffer_of, realize
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import (
    ACROSS_JIT,
    Requirements,
)
from snuggrad.frontend.base.floats import FloatTape, RunTimeFloat
from snuggrad.frontend.base.handle import (
    Changes,
    Handle,
    gradient_kind,
    point_at,
    traits,
    value_of,
    wrap,
)
from snuggrad.frontend.base.ownership import take_ownership
from snuggrad.frontend.base.sizes import Dynamic
from snuggrad.frontend.jit.guards import Guards
from snuggrad.frontend.weight_layout import Packing
from snuggrad.graph.node import Data, Graph, Input, Node
from snuggrad.graph.tape import Tracked
from snuggrad.graph.walk import topological, unreshaped
from snuggrad.runtime.buffer import Buffer, Inputs
from snuggrad.runtime.device import Device, while_locked
from snuggrad.runtime.faults import bad_index
from snuggrad.runtime.offloaded import move_out
from snuggrad.runtime.registry import get_device

MANY_TENSORS = 16  # from outside, from which on it pays to remember their buffers
STALE: Any = object()


@dataclass(frozen=True)
class Computed:
    """In what a function returned: the tensor that is this output of the program."""

    output: int
    is_tracked: bool  # then a gradient from outside must raise, and not just end here


@dataclass(frozen=True)
class Given:
    """In what a function returned: the very tensor that is this input."""

    slot: int


@dataclass(frozen=True)
class Gradients:
    """What a function has to do with the gradients of its inputs. Each key is an input's slot."""

    kinds: dict[int, type]  # the `gradient_kind` that it must have before the call
    inputs: dict[int, int]  # it is itself the `.grad` of this other input
    left: dict[int, Computed | Given | None]  # its `.grad` after the call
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
    gradients: Gradients
    traits: list[Any]  # of the arguments, and then of the captured tensors
    views: set[int]  # the arguments that were views of a live tensor
    numbers: Sequence[Number] = ()  # for each parameter, its value or a stand-in on `tape`
    tape: FloatTape | None = None
    packed: dict[int, Packing] = field(default_factory=dict)  # inputs that are their packed data
    checks: str = ""  # a line for each of the function's checks of values
    has_valid_indices: bool = False  # as the function has promised
    executable: Executable | None = None
    index_test: Executable | None = None  # of a function with effects, if an index can be bad
    offload: Offload = False  # the tiers that its program was allowed
    offloaded: dict[int, Tier | None] = field(default_factory=dict)  # inputs, by slot
    _changes: int = -1  # the count at which the captured tensors were last looked at

    def holds(self, arguments: list[Handle]) -> bool:
        """Whether a capture of this call would give this trace again."""
        for tensor, (is_plain, kind, *_) in zip(arguments, self.traits, strict=False):
            if (tensor._leaf is None) != is_plain or type(tensor._node) is not kind:
                return False
        for slot in self._written_arguments:  # a capture refuses to assign into a view
            if is_view(arguments[slot]) and slot not in self.views:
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
            x.slot for x in (*self.returned[0], *self.gradients.left.values()) if type(x) is Given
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
        if self.has_effects:
            replay = functools.partial(self._replay_effects, executable, arguments, numbers, sizes)
            return while_locked(self.devices, replay)
        with self.devices[0].lock:
            if (self._changes != Changes.count or self.packed) and not self._tensors_hold(
                arguments
            ):
                return STALE
            tensors = self.tensors_of(arguments)
            return self._returned(
                tensors, executable.run(self._buffers(tensors), numbers, sizes), sizes
            )

    def _replay_effects(
        self,
        executable: Executable,
        arguments: list[Handle],
        numbers: Sequence[Number],
        sizes: Mapping[Var, int],
    ) -> Any:
        """All that can fail comes before the first launch, and nothing interrupts what follows."""
        if not self._tensors_hold(arguments):
            return STALE
        tensors = self.tensors_of(arguments)
        self.refuse_aliases(tensors, arguments)
        buffers, last_check = self._buffers(tensors), None
        for device in self.devices:
            for slot in () if device.faults.is_clean else self._read_slots:
                buffers[slot].check()
        if self.index_test:  # its answer is awaited last, so that the device is not left idle
            verdicts = self.index_test.run(buffers, numbers, sizes)
            last_check = functools.partial(_refuse_bad_indices, verdicts, self.checks)

        def commit() -> Any:
            has_moved = sum([take_ownership(tensors[slot]) for slot in self.graph.state.values()])
            inputs = self._buffers(tensors) if has_moved else buffers
            outputs = executable.run(inputs, numbers, sizes, last_check)
            for output in self.graph.state:  # which may have replaced a spoiled value
                outputs[output].faults = ()
            return self._returned(tensors, outputs, sizes)

        return uninterrupted(commit)

    def _buffers(self, tensors: Sequence[Handle]) -> list[Any]:
        try:
            if self.packed or self.gradients.inputs or len(self.captured) < MANY_TENSORS:
                return _buffers_of(tensors)
            token, captured = self._captured_buffers.get(lambda: _buffers_of(self.captured))
            return Inputs(_buffers_of(tensors[: -len(captured)]), captured, token)
        except AttributeError:  # not all are computed yet
            pass
        for slot, tier in self.offloaded.items():  # one at a time, as they would not fit together
            if not (buffer := buffer_of(tensors[slot]._node)).is_fixed:
                move_out(buffer, tier, self.offload)
        realize([tensor._node for tensor in tensors])
        return [buffer_of(tensor._node) for tensor in tensors]

    @functools.cached_property
    def _captured_buffers(self) -> Memo[list[Buffer]]:
        return Memo()

    def _returned(
        self, tensors: list[Handle], buffers: list[Buffer], sizes: Mapping[Var, int]
    ) -> Any:
        """Hands the results of a run to the caller, and to the `.grad` of tensors."""
        if self.checks:
            for fault in (x for buffer in buffers for x in buffer.faults):
                fault.checks = fault.checks or self.checks
        if like := self._only_result:
            return wrap(Node(Data(buffers[0]), (), like.shape, like.dtype, like.device))
        return self._all_returned(tensors, buffers, sizes)

    @functools.cached_property
    def _only_result(self) -> Node | None:
        """The usual case, which is worth a short path: one new tensor of a fixed shape."""
        leaves, structure = self.returned
        is_one = structure is None and type(leaves[0]) is Computed and not leaves[0].is_tracked
        if not is_one or self.gradients.left or self.gradients.tracked:
            return None
        like = self.graph.outputs[0]
        return like if all(type(size) is int for size in like.shape) else None

    def _all_returned(
        self, tensors: list[Handle], buffers: list[Buffer], sizes: Mapping[Var, int]
    ) -> Any:
        results: dict[int, Handle] = {}

        def result(leaf: Any) -> Any:
            if isinstance(leaf, Computed):
                if leaf.output not in results:
                    like = self.graph.outputs[leaf.output]
                    shape = tuple([evaluate(size, sizes) for size in like.shape])
                    node = Node(Data(buffers[leaf.output]), (), shape, like.dtype, like.device)
                    results[leaf.output] = wrap(
                        Tracked(node, ACROSS_JIT) if leaf.is_tracked else node
                    )
                return results[leaf.output]
            if isinstance(leaf, Given):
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

    def refuse_aliases(self, tensors: list[Handle], arguments: list[Handle]) -> None:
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


def _buffers_of(tensors: Sequence[Handle]) -> list[Buffer]:
    try:
        return [tensor._node.op.buffer for tensor in tensors]  # type: ignore[union-attr]
    except AttributeError:  # a computed tensor may also be a reshape of its data
        return [unreshaped(tensor._node).op.buffer for tensor in tensors]  # type: ignore[union-attr]


def _refuse_bad_indices(verdicts: Sequence[Buffer], checks: str) -> None:
    if any(verdict.read()[0] for verdict in verdicts):
        raise IndexingError(f"{bad_index(checks)}\nThe call has changed nothing.")


def is_view(tensor: Handle) -> bool:
    return tensor._base is not None and tensor._base() is not None
