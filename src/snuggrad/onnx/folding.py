"""Folds constants, batch norms after convolutions, and a spelled-out log-softmax, at load."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Any

import numpy as np

import snuggrad as sg
from snuggrad.onnx.graph import OnnxGraph, OnnxNode
from snuggrad.onnx.interpreter import run_node
from snuggrad.onnx.table import DEQUANTIZERS, OWN, find_rule
from snuggrad.onnx.values import MAX_ON_HOST, Constant, Unread, stored

_VIEWS = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_UNPACKING = (*DEQUANTIZERS, OWN + "Unpack")


def fold(graph: OnnxGraph) -> OnnxGraph:
    """It takes over `graph.constants`, so that old and new weights are not all live at once."""
    graph = pruned(graph)
    constants, nodes = graph.constants, list[OnnxNode]()
    uses = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.reads)])
    makers: dict[str, int] = {}
    total = sum(x.size for x in constants.values())
    for node in graph.nodes:
        if (results := _constant_results(node, constants, uses, total)) is not None:
            constants |= results
        elif (at := makers.get(node.inputs[0]) if node.inputs else None) is not None and (
            _can_merge(nodes[at], node, constants) and uses[node.inputs[0]] == 1
        ):
            nodes[at] = _merged(nodes[at], node, constants)
        else:
            makers |= dict.fromkeys(node.outputs, len(nodes))
            nodes.append(node)
            continue
        uses.subtract(node.reads)
        for name in node.reads:
            if not uses[name]:
                constants.pop(name, None)
    sg.memory.release_cache("reference")
    by_name = {name: node for node in nodes for name in node.outputs}
    nodes = [_as_log_softmax(node, by_name, constants) or node for node in nodes]
    return dataclasses.replace(graph, nodes=tuple(nodes))


def pruned(graph: OnnxGraph) -> OnnxGraph:
    """Without the nodes and the constants that no output needs."""
    wanted, found = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if wanted.intersection(node.outputs):
            wanted |= node.reads
            found.append(node)
    for name in graph.constants.keys() - wanted:
        del graph.constants[name]
    return dataclasses.replace(graph, nodes=tuple(reversed(found)))


def _constant_results(
    node: OnnxNode, constants: dict[str, Any], uses: Counter[str], total: int
) -> dict[str, Constant] | None:
    """`total` is the size of all the file's constants, which no chain of results may outgrow."""
    has_body = any(isinstance(x, OnnxGraph) for x in node.attributes.values())
    rule = find_rule(node.op, node.opset)
    stays = rule and (rule.draws or (rule.is_raw and node.op != "Constant"))
    if has_body or stays or not all(name in constants for name in node.reads):
        return None
    if node.op == "Identity":  # exporters name one weight twice where two are equal
        return {node.outputs[0]: constants[node.inputs[0]]}
    if node.op in _UNPACKING and _is_quantized_weight(constants[node.inputs[0]]):
        return None
    # A view of a weight that stays, as of tied embeddings, must not become a second copy.
    is_shared = any(uses[x] > 1 and constants[x].size > MAX_ON_HOST for x in node.reads)
    if is_shared and node.op in _VIEWS:
        return None
    with sg.config(device="reference"):
        results = run_node(node, {name: stored(constants[name][...]) for name in node.reads}, None)
    # What grows, such as a broadcast, costs less as part of the kernel that uses it.
    room = max(MAX_ON_HOST, min(total, sum(constants[name].size for name in node.reads)))
    if node.op != "Constant" and any(x.size > room for x in results.values()):
        return None
    return {name: x.numpy() if isinstance(x, sg.Tensor) else x for name, x in results.items()}


def _is_quantized_weight(x: Constant) -> bool:
    return x.size > MAX_ON_HOST and x.dtype.itemsize < 4


def _as_log_softmax(
    node: OnnxNode, makers: dict[str, OnnxNode], constants: dict[str, Any]
) -> OnnxNode | None:
    """`s - log(sum(exp(s)))` for `s = x - max(x)`, whose sum would lose a small probability."""

    def source(user: OnnxNode | None, n: int, op: str) -> OnnxNode | None:
        maker = makers.get(user.inputs[n]) if user else None
        return maker if maker and maker.op == op else None

    def axes(reduction: OnnxNode) -> list[int]:
        given = constants.get((*reduction.inputs, "")[1])
        found = reduction.attributes.get("axes", []) if given is None else given[...].flat
        return [*map(int, found)] if reduction.attributes.get("keepdims", 1) else []

    shifted = source(node, 0, "Sub") if node.op == "Sub" else None
    total = shifted and source(source(node, 1, "Log"), 0, "ReduceSum")
    powers, top = source(total, 0, "Exp"), source(shifted, 1, "ReduceMax")
    if not (shifted and total and powers and top) or powers.inputs != shifted.outputs:
        return None
    if top.inputs[0] != shifted.inputs[0] or len(axes(top)) != 1 or axes(top) != axes(total):
        return None
    attributes, opset = {"axis": axes(top)[0]}, max(node.opset, 13)
    return OnnxNode("LogSoftmax", opset, top.inputs[:1], node.outputs, attributes, node.label)


def _can_merge(conv: OnnxNode, norm: OnnxNode, constants: dict[str, Any]) -> bool:
    if (conv.op, norm.op) != ("Conv", "BatchNormalization"):
        return False
    weight, *vectors = (constants.get(x) for x in (*conv.inputs[1:], *norm.inputs[1:]) if x)
    return (
        len(norm.outputs) == 1
        and not norm.attributes.get("training_mode")
        and weight is not None
        and all(x is not None and x.shape == weight.shape[:1] for x in vectors)
    )


def _merged(conv: OnnxNode, norm: OnnxNode, constants: dict[str, Any]) -> OnnxNode:
    """A convolution whose weights and bias also do the batch norm after it."""
    weight, *bias = (constants[name] for name in conv.inputs[1:] if name)
    scale, shift, mean, variance = (constants[x][...].astype(np.float64) for x in norm.inputs[1:])
    factor = scale / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
    factors = factor.reshape(-1, *[1] * (len(weight.shape) - 1))
    shift += ((bias[0][...].astype(np.float64) if bias else 0) - mean) * factor
    merged = {
        f"{norm.outputs[0]}\0weight": Unread(
            weight.shape,
            weight.dtype,
            lambda rows: (weight[rows] * factors[rows]).astype(weight.dtype),
        ),
        f"{norm.outputs[0]}\0bias": shift.astype(weight.dtype),
    }
    constants |= merged
    return dataclasses.replace(conv, inputs=(conv.inputs[0], *merged), outputs=norm.outputs)
