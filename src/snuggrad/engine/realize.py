"""Computes lazy values outside `jit`. Programs are cached by the structure of the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import CaptureError, OutOfMemoryError
from snuggrad.core.index import evaluate
from snuggrad.core.lru import Lru
from snuggrad.core.settings import settings
from snuggrad.core.shapes import flatten, strides_of
from snuggrad.core.tiers import Offload
from snuggrad.engine.executable import Executable, make_executable, make_offloading, make_tighter
from snuggrad.engine.offloading import off_device
from snuggrad.engine.room import with_retries
from snuggrad.graph import node as ops
from snuggrad.graph.node import Graph, Node
from snuggrad.graph.structure import structure_of
from snuggrad.graph.walk import topological, unreshaped
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device
from snuggrad.runtime.idle import allow_offloading, evict_idle
from snuggrad.runtime.offloaded import offload_of, tiers_of
from snuggrad.runtime.registry import get_device

T = TypeVar("T")
_executables: Lru[Any, Executable] = Lru(256)


def realize(nodes: Sequence[Node]) -> None:
    """Afterwards, each node is `Data` or a reshape of it."""
    pending: dict[str, dict[Node, None]] = {}
    for node in map(unreshaped, nodes):
        if not isinstance(node.op, ops.Data):
            pending.setdefault(node.device, {})[node] = None
    for name, roots in pending.items():
        device = get_device(name)
        with device.lock:  # which also keeps other threads from computing nodes of this graph
            _compute([node for node in roots if not isinstance(node.op, ops.Data)], device)


def buffer_of(node: Node) -> Buffer:
    if not isinstance(node.op, ops.Data):
        realize([node])
        node = unreshaped(node)
    buffer: Buffer = node.op.buffer  # type: ignore[union-attr]
    return buffer


def with_buffer(node: Node, use: Callable[[Buffer], T]) -> T:
    """Use the buffer of `node` while it is that. A replay on another thread may take it over."""
    with get_device(node.device).lock:
        return use(buffer_of(node))


def offload_behind(nodes: Sequence[Node], allowed: Offload = False) -> Offload:
    """What `allowed` and the data that these come from permit, without computing them."""
    data = (x.op.buffer for x in topological(nodes) if isinstance(x.op, ops.Data))
    return offload_of(data, allowed)


def _compute(wanted: list[Node], device: Device) -> None:
    order = topological(wanted)
    kept = _worth_keeping(order, wanted)
    outputs = list(dict.fromkeys([*wanted, *kept])) if kept else wanted
    masks: dict[Node, type] = {}
    buffers, scalars = [], []
    for node in order:
        op = node.op
        if isinstance(op, ops.Data):
            buffers.append(op.buffer)
            masks[node] = ops.Input
        elif isinstance(op, ops.Scalar):
            scalars.append(op.value)
            masks[node] = ops.Parameter
        elif isinstance(op, ops.Slice) and (view := _view_of_data(node, op, device)):
            buffers.append(view)
            masks[node] = ops.Input
        elif isinstance(op, ops.Input):
            raise CaptureError("This value depends on the arguments of a function under jit.")
    options = settings()
    offload = offload_of(buffers, options.offload)
    structure = structure_of(order, outputs, masks)

    def key_now() -> tuple[Any, ...]:
        away = off_device(buffers, outputs, device, offload) if offload else ()
        return device, options, structure, offload, away

    if (executable := _executables.get(key := key_now())) is None:
        graph, away = _without_data(order, outputs, masks), key[-1]
        executable = _executables.put(
            key,
            make_offloading(graph, device, options.tune, offload, away)
            if away
            else make_executable(graph, device, options.tune),
        )

    def plan_again() -> bool:
        """Idle tensors leave first. If there are none, its own inputs do."""
        nonlocal executable
        has_room = evict_idle(device, buffers)
        graph = _without_data(order, outputs, masks)
        if tiers_of(device, offload):
            if not has_room:
                allow_offloading(buffers, offload)
                evict_idle(device, [x for x in buffers if x.is_fixed])
            key = key_now()
            tighter = make_offloading(graph, device, options.tune, offload, key[-1])
            executable = _executables.put(key, tighter)
            return True
        if not has_room and (smaller := make_tighter(graph, device, options.tune)):
            executable = _executables.put(key_now(), smaller)
            return True
        return has_room

    try:
        results = with_retries(lambda: executable.run(buffers, scalars, {}), plan_again)
    except OutOfMemoryError as error:
        if tiers_of(device, offload):
            error.args = (f"{error} Offloading is on, and no plan of this work needs less.",)
        raise
    if offload:
        allow_offloading([*(x for x in buffers if x.offload), *results], offload)
    for node, buffer in zip(outputs, results, strict=True):
        node.replace_with_data(buffer)


def _worth_keeping(order: Sequence[Node], wanted: Sequence[Node]) -> list[Node]:
    """Values on the way that a tensor still names, which would otherwise be computed again.

    Left out are views, and anything larger than what the program has in memory anyway.
    """
    named = [
        value
        for x in order
        if x.inputs and x.holder and x.holder() is not None and x not in wanted
        if (value := unreshaped(x)).inputs and not isinstance(value.op, ops.View)
    ]
    if not named:
        return []
    stored = [x for x in order if isinstance(x.op, ops.Data | ops.Contract | ops.Reduce)]
    largest = max(x.nbytes for x in (*stored, *wanted))
    return [x for x in named if x.nbytes <= largest]


def _view_of_data(node: Node, op: ops.Slice, device: Device) -> Buffer | None:
    """A contiguous slice of data is an input of its own, so that one program serves them all."""
    source = node.inputs[0]
    data = unreshaped(source).op
    if not isinstance(data, ops.Data) or not node.nbytes:
        return None
    strides = zip(
        node.shape, strides_of(node.shape), strides_of(source.shape), op.steps, strict=True
    )
    if any(size != 1 and own != stride * step for size, own, stride, step in strides):
        return None
    start = evaluate(flatten(op.starts, source.shape), {}) * node.dtype.itemsize
    if start % device.target.operand_alignment:
        return None
    view: Buffer = data.buffer.view(start, evaluate(node.size, {}), node.dtype)
    return view


def _without_data(
    order: Sequence[Node], outputs: Sequence[Node], masks: Mapping[Node, type]
) -> Graph:
    copies: dict[Node, Node] = {}
    inputs, parameters = 0, list[DType]()
    for node in order:
        op, sources = node.op, node.inputs
        if masks.get(node) is ops.Input:
            op, sources, inputs = ops.Input(inputs), (), inputs + 1
        elif isinstance(op, ops.Scalar):
            op = ops.Parameter(len(parameters))
            parameters.append(node.dtype)
        copies[node] = Node(
            op, tuple(copies[x] for x in sources), node.shape, node.dtype, node.device
        )
    return Graph(tuple(copies[node] for node in outputs), {}, tuple(parameters))
