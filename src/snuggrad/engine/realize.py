"""Computes lazy values outside `jit`. Programs are cached by the structure of the graph."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import CaptureError, OutOfMemoryError
from snuggrad.core.lru import Lru
from snuggrad.core.settings import settings
from snuggrad.engine.executable import Executable, make_executable, make_tighter
from snuggrad.engine.program import Graph
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.walk import topological, unreshaped
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device
from snuggrad.runtime.registry import get_device

_executables: Lru[Any, Executable] = Lru(256)


def realize(nodes: Sequence[Node]) -> None:
    """Afterwards, each node is `Data` or a reshape of it."""
    pending: dict[str, dict[Node, None]] = {}
    for node in map(unreshaped, nodes):
        if not isinstance(node.op, ops.Data):
            pending.setdefault(node.device, {})[node] = None
    for name, roots in pending.items():
        device = get_device(name)
        with device.lock:  # which also keeps other threads from settling nodes of this graph
            _compute([node for node in roots if not isinstance(node.op, ops.Data)], device)


def buffer_of(node: Node) -> Buffer:
    if not isinstance(node.op, ops.Data):
        realize([node])
        node = unreshaped(node)
    buffer: Buffer = node.op.buffer  # type: ignore[union-attr]
    return buffer


def _compute(wanted: list[Node], device: Device) -> None:
    order = topological(wanted)
    outputs = list(dict.fromkeys([*wanted, *_worth_keeping(order, wanted)]))
    numbers = {node: number for number, node in enumerate(order)}
    buffers, scalars, structure = [], [], []
    for node in order:
        op: Any = node.op
        if isinstance(op, ops.Data):
            buffers.append(op.buffer)
            op = ops.Data
        elif isinstance(op, ops.Scalar):
            scalars.append(op.value)
            op = ops.Scalar
        elif isinstance(op, ops.Input):
            raise CaptureError("This value depends on the arguments of a function under jit.")
        structure.append((op, node.shape, node.dtype, *[numbers[x] for x in node.inputs]))
    key = device, settings(), *structure, *[numbers[node] for node in outputs]
    executable = _executables.get(key)
    if executable is None:
        graph = _without_data(order, outputs)
        executable = _executables.put(key, make_executable(graph, device, settings().tune))
    try:
        results = executable.run(buffers, scalars, {})
    except OutOfMemoryError as error:  # nothing has run, and less is free than when it was planned
        traceback.clear_frames(error.__traceback__)  # which hold the outputs that it had taken
        if not (tighter := make_tighter(_without_data(order, outputs), device, settings().tune)):
            raise
        results = _executables.put(key, tighter).run(buffers, scalars, {})
    for node, buffer in zip(outputs, results, strict=True):
        node.settle(buffer)


def _worth_keeping(order: Sequence[Node], wanted: Sequence[Node]) -> list[Node]:
    """Values on the way that a tensor still names, which would otherwise be computed again.

    Left out are views, and anything larger than what the program has in memory anyway.
    """
    named = [
        unreshaped(x)
        for x in order
        if x.inputs and x.holder and x.holder() is not None and x not in wanted
    ]
    named = [x for x in named if x.inputs and not isinstance(x.op, ops.View)]
    if not named:
        return []
    stored = [x for x in order if isinstance(x.op, ops.Data | ops.Contract | ops.Reduce)]
    largest = max(x.nbytes for x in (*stored, *wanted))
    return [x for x in named if x.nbytes <= largest]


def _without_data(order: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    copies: dict[Node, Node] = {}
    inputs, parameters = 0, list[DType]()
    for node in order:
        op = node.op
        if isinstance(op, ops.Data):
            op, inputs = ops.Input(inputs), inputs + 1
        elif isinstance(op, ops.Scalar):
            op = ops.Parameter(len(parameters))
            parameters.append(node.dtype)
        copies[node] = Node(
            op, tuple(copies[x] for x in node.inputs), node.shape, node.dtype, node.device
        )
    return Graph(tuple(copies[node] for node in outputs), {}, tuple(parameters))
