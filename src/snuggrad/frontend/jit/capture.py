"""Runs a function once on stand-ins, and records what it does as a `Trace`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from snuggrad.core.errors import CaptureError
from snuggrad.core.garbage import without_collection
from snuggrad.core.shapes import Shape
from snuggrad.engine.partition import parts_of
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import (
    ACROSS_JIT,
    Capture,
    Slot,
    active,
    enable_grad,
)
from snuggrad.frontend.base.handle import (
    Handle,
    node_of,
    sharded,
    traits,
    wrap,
)
from snuggrad.frontend.base.sizes import Dynamic
from snuggrad.frontend.jit.guards import Guards
from snuggrad.frontend.jit.snapshots import plain_key
from snuggrad.frontend.jit.trace import Computed, Given, Gradients, Trace, is_view
from snuggrad.frontend.weight_layout import packing_of
from snuggrad.graph.backward import USED
from snuggrad.graph.buckets import bucketed
from snuggrad.graph.node import Data, Graph, Input, Node
from snuggrad.graph.tape import Leaf, Tracked, detached
from snuggrad.graph.walk import rewrite
from snuggrad.runtime.registry import get_device


@without_collection()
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
        slots, gradients = [*recording.slots.values()], _describe_gradients(recording, left)
    finally:
        active.capture = None
        recording.close()
    state = {}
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
    for number in gradients.inputs:  # a replay looks them up, so they need not be kept alive
        captured[number - len(arguments)] = wrap(inputs[number])

    def as_input(node: Node) -> Node:
        """Data that the function made for itself is one more input, the same for every call."""
        if not isinstance(node.op, Data):
            return node
        captured.append(wrap(node))
        inputs.append(Node(Input(len(inputs)), (), node.shape, node.dtype, node.device))
        return inputs[-1]

    outputs, steps = bucketed(outputs, recording.host_steps)
    roots = rewrite([*outputs, *steps], as_input)
    graph = Graph(tuple(roots[: len(outputs)]), state)
    usual = get_device(next((node.device for node in (*roots, *inputs)), None)).name
    parts = parts_of(graph, steps := roots[len(outputs) :], usual)
    seen = list(map(traits, [*(tensor for tensor, _ in arguments), *captured]))
    described = returned[: len(leaves)], structure
    views = {slot for slot, (tensor, _) in enumerate(arguments) if is_view(tensor)}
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
        checks="".join(f"\n  {x}" for x in recording.checks),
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
    if sharded(tensor):
        raise CaptureError(
            "A sharded parameter cannot be an argument of a function under jit. Let the function "
            "reach it through its module, or pass its whole value: `x.detach()`."
        )
    node = Node(Input(slot), (), shape, tensor._node.dtype, tensor._node.device)
    stand_in: Handle = wrap(Tracked(node, ACROSS_JIT) if type(tensor._node) is Tracked else node)
    stand_in._base, stand_in._grad = tensor._base, tensor._grad
    stand_in._leaf = tensor._leaf and Leaf(weakref.ref(stand_in))
    return stand_in


def _describe_gradients(recording: Capture, left: dict[int, Any]) -> Gradients:
    slots = {key: number for number, key in enumerate(recording.slots)}
    seen = {slots[key]: x for key, x in recording.gradients.items() if x.kind}
    return Gradients(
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
                described[id(leaf)] = Given(list(recording.slots).index(id(leaf)))
            elif id(leaf) not in described:
                described[id(leaf)] = Computed(
                    len(outputs), isinstance(node, Tracked) and node.record is not USED
                )
                outputs.append(detached(node))
        elif not isinstance(leaf, Dynamic) and plain_key(leaf) is None:
            raise CaptureError(
                f"A function under jit cannot return a {type(leaf).__name__}. It may return "
                "tensors, numbers and strings, in tuples, lists, dicts and dataclasses."
            )
    return [described.get(id(leaf), leaf) for leaf in leaves]
