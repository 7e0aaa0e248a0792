"""Captures a function as a graph, and replays that on the tensors of later calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from snuggrad.core.errors import CaptureError, DeviceError
from snuggrad.core.index import Var, evaluate
from snuggrad.core.shapes import Shape
from snuggrad.engine.executable import Executable
from snuggrad.engine.program import Graph
from snuggrad.engine.realize import buffer_of, realize
from snuggrad.frontend import tree
from snuggrad.frontend.capture import Capture, Requirements, active
from snuggrad.frontend.guards import Guards, plain_key
from snuggrad.frontend.handle import Handle, node_of, point_at, wrap
from snuggrad.frontend.sizes import Dynamic
from snuggrad.graph import build
from snuggrad.graph.node import Data, Input, Node
from snuggrad.graph.walk import rewrite, unreshaped
from snuggrad.runtime.device import Device
from snuggrad.runtime.registry import get_device


@dataclass(frozen=True)
class _Computed:
    """In what a function returned: the tensor that is this output of the program."""

    output: int


@dataclass(frozen=True)
class _Given:
    """In what a function returned: the very tensor that is this input."""

    slot: int


@dataclass(eq=False)
class Trace:
    """The program's inputs are the distinct tensors among the arguments, and then `captured`."""

    graph: Graph
    device: Device
    inputs: list[Node]
    captured: list[Handle]
    returned: tuple[list[Any], tree.Structure]
    requirements: Requirements
    guards: Guards
    executable: Executable | None = None

    def replay(self, arguments: list[Handle], sizes: Mapping[Var, int]) -> Any:
        assert self.executable is not None
        for condition, error in self.requirements.items():
            if evaluate(condition, sizes) < 0:
                values = ", ".join(f"{symbol} = {value}" for symbol, value in sizes.items())
                raise type(error)(f"{error} Here {values}.")
        tensors, written = arguments + self.captured, self.graph.state.values()
        if written:
            self._refuse_aliases(arguments)
        with self.device.lock:
            if written:
                realize([tensor._node for tensor in tensors])
                for slot in written:
                    _take_ownership(tensors[slot])
            buffers = self.executable.run(_buffers(tensors), (), sizes)
        results: dict[int, Handle] = {}

        def result(leaf: Any) -> Any:
            if isinstance(leaf, _Computed):
                if leaf.output not in results:
                    like = self.graph.outputs[leaf.output]
                    shape = tuple([evaluate(size, sizes) for size in like.shape])
                    results[leaf.output] = wrap(
                        Node(Data(buffers[leaf.output]), (), shape, like.dtype, like.device)
                    )
                return results[leaf.output]
            if isinstance(leaf, _Given):
                return tensors[leaf.slot]
            return evaluate(leaf.size, sizes) if isinstance(leaf, Dynamic) else leaf

        return tree.unflatten(self.returned[1], map(result, self.returned[0]))

    def _refuse_aliases(self, arguments: list[Handle]) -> None:
        captured = list(map(id, self.captured))
        for slot, tensor in enumerate(arguments):
            if id(tensor) in captured:
                twins = {slot, len(arguments) + captured.index(id(tensor))}
                if not twins.isdisjoint(self.graph.state.values()):
                    raise CaptureError(
                        "The function writes to a tensor that it reaches both as an argument and "
                        "from outside. Pass it one way only, or pass a `.copy()`."
                    )


def _buffers(tensors: Sequence[Handle]) -> list[Any]:
    try:
        return [tensor._node.op.buffer for tensor in tensors]  # type: ignore[union-attr]
    except AttributeError:  # not all are computed yet
        realize([tensor._node for tensor in tensors])
        return [buffer_of(tensor._node) for tensor in tensors]


def _take_ownership(tensor: Handle) -> None:
    """Make sure that no other value lives in the buffer of `tensor`, which keeps its address."""
    node, buffer = tensor._node, buffer_of(tensor._node)
    shape, previous = node.shape, weakref.ref(unreshaped(node))
    point_at(tensor, Node(Data(buffer), (), shape, node.dtype, node.device))
    del node
    if (survivor := previous()) is not None:  # some other tensor or pending operation needs it
        try:
            survivor.settle(buffer.copy())
        except BaseException:
            point_at(tensor, build.reshape(survivor, shape))
            raise


def capture(
    run: Callable[[list[Handle]], Any], arguments: Sequence[tuple[Handle, Shape]], guards: Guards
) -> Trace:
    """Call `run` with a stand-in of the given shape for each argument, and note what it does."""
    recording = Capture(guards.watch)
    active.capture = recording
    try:
        stand_ins: list[Handle] = []
        for tensor, shape in arguments:
            stand_in: Handle = wrap(
                Node(Input(len(stand_ins)), (), shape, tensor._node.dtype, tensor._node.device)
            )
            stand_in._base = tensor._base
            slot = recording.slot_of(stand_in, stand_in._node)
            slot.initial = stand_in._node
            stand_ins.append(stand_in)
        leaves, structure = tree.flatten(run(stand_ins), dataclass_too=True)
        guards.settle()
        for stand_in in stand_ins:
            recording.slots[id(stand_in)].current = stand_in._node
        outputs: list[Node] = []
        returned = _describe_returned(leaves, recording, outputs)
    finally:
        active.capture = None
    slots, state = list(recording.slots.values()), {}
    for number, slot in enumerate(slots):
        if slot.current is not slot.initial:
            state[len(outputs)] = number
            outputs.append(slot.current)
    inputs, captured = [slot.initial for slot in slots], [s.tensor for s in slots[len(arguments) :]]

    def as_input(node: Node) -> Node:
        """Data that the function made for itself is one more input, the same for every call."""
        if not isinstance(node.op, Data):
            return node
        captured.append(wrap(node))
        inputs.append(Node(Input(len(inputs)), (), node.shape, node.dtype, node.device))
        return inputs[-1]

    graph = Graph(tuple(rewrite(outputs, as_input)), state)
    if len(names := {node.device for node in outputs}) > 1:
        raise DeviceError(
            f"A function under jit runs on one device, not on {' and '.join(sorted(names))}."
        )
    device = get_device(next((node.device for node in (*outputs, *inputs)), None))
    return Trace(
        graph, device, inputs, captured, (returned, structure), recording.requirements, guards
    )


def _describe_returned(leaves: list[Any], recording: Capture, outputs: list[Node]) -> list[Any]:
    described: dict[int, Any] = {}
    for leaf in leaves:
        if isinstance(leaf, Handle):
            node = node_of(leaf)
            if id(leaf) in recording.slots:
                described[id(leaf)] = _Given(list(recording.slots).index(id(leaf)))
            elif id(leaf) not in described:
                described[id(leaf)] = _Computed(len(outputs))
                outputs.append(node)
        elif not isinstance(leaf, Dynamic) and plain_key(leaf) is None:
            raise CaptureError(
                f"A function under jit cannot return a {type(leaf).__name__}. It may return "
                "tensors, numbers and strings, in tuples, lists, dicts and dataclasses."
            )
    return [described.get(id(leaf), leaf) for leaf in leaves]
