"""Computes at load whatever depends on no input, and lets go of the weights that it replaces."""

from __future__ import annotations

import dataclasses
from collections import Counter

import snuggrad as sg
from snuggrad.core.dtypes import DType
from snuggrad.frontend.handle import flush
from snuggrad.onnx.graph import Graph, Node
from snuggrad.onnx.interpreter import PRODUCTS, run_node
from snuggrad.onnx.values import MOST_ON_HOST, Value, as_tensor


def fold(graph: Graph, half: DType | None) -> Graph:
    """It takes over `graph.constants`, so that old and new weights are not all live at once."""
    constants, nodes = graph.constants, list[Node]()
    needed = _needed(graph)
    uses = Counter([*graph.outputs, *(name for node in needed for name in node.reads)])
    makers: dict[str, int] = {}
    for node in needed:
        if (results := _constant_results(node, constants)) is not None:
            constants |= results
        elif (at := makers.get(node.inputs[0]) if node.inputs else None) is not None and (
            _can_merge(nodes[at], node, constants) and uses[node.inputs[0]] == 1
        ):
            before, nodes[at] = nodes[at], _merged(nodes[at], node, constants)
            uses.update(nodes[at].reads)
            uses.subtract(before.reads)
            _release(before, uses, constants)
        else:
            makers |= dict.fromkeys(node.outputs, len(nodes))
            nodes.append(node)
            continue
        uses.subtract(node.reads)
        _release(node, uses, constants)
    exact = {*graph.outputs, *(name for x in nodes if x.op not in PRODUCTS for name in x.reads)}
    for name in list(constants):
        if not uses[name]:
            del constants[name]
        elif isinstance(x := constants[name], sg.Tensor):
            if half and name not in exact and x.dtype is sg.float32:
                x = constants[name] = x.astype(half)
            flush([x])
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _needed(graph: Graph) -> list[Node]:
    wanted, found = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if wanted.intersection(node.outputs):
            wanted |= node.reads
            found.append(node)
    return found[::-1]


def _release(node: Node, uses: Counter[str], constants: dict[str, Value]) -> None:
    for name in node.reads:
        if not uses[name]:
            constants.pop(name, None)


def _constant_results(node: Node, constants: dict[str, Value]) -> dict[str, Value] | None:
    if not all(name in constants for name in node.reads):
        return None
    results = run_node(node, constants, None)
    # What grows, such as a broadcast, costs less as part of the kernel that uses it.
    room = max(MOST_ON_HOST, sum(constants[name].size for name in node.reads))
    fits = node.op == "Constant" or all(x.size <= room for x in results.values())
    return results if fits else None


def _can_merge(conv: Node, norm: Node, constants: dict[str, Value]) -> bool:
    return (
        (conv.op, norm.op) == ("Conv", "BatchNormalization")
        and len(norm.outputs) == 1
        and not norm.attributes.get("training_mode")
        and all(name in constants for name in (*conv.inputs[1:], *norm.inputs[1:]) if name)
    )


def _merged(conv: Node, norm: Node, constants: dict[str, Value]) -> Node:
    """A convolution whose weights and bias also do the batch norm after it."""
    weight, *bias = (as_tensor(constants[name]) for name in conv.inputs[1:] if name)
    scale, shift, mean, variance = (
        as_tensor(constants[name]).astype(weight.dtype.computed_as) for name in norm.inputs[1:]
    )
    factor = scale / sg.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
    merged = {
        f"{norm.outputs[0]}\0weight": weight * factor.reshape(-1, *[1] * (weight.ndim - 1)),
        f"{norm.outputs[0]}\0bias": ((bias[0] if bias else 0) - mean) * factor + shift,
    }
    constants |= {name: x.astype(weight.dtype) for name, x in merged.items()}
    return dataclasses.replace(conv, inputs=(conv.inputs[0], *merged), outputs=norm.outputs)
