"""Rewrites a quantised graph at load, so that its products are of integers and read weights once.

A product between two `DequantizeLinear` nodes (a QDQ group) becomes an integer one. A constant
weight of an integer product becomes int8, and the sums of its columns become a constant.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import snuggrad as sg
from snuggrad.onnx.graph import OnnxGraph, OnnxNode
from snuggrad.onnx.narrow import NARROW
from snuggrad.onnx.rules.integer_products import DEEPEST
from snuggrad.onnx.rules.quantization import unpack
from snuggrad.onnx.table import DEQUANTIZERS, MICROSOFT, OWN, find_rule
from snuggrad.onnx.values import Constant, Unread

_BYTES = np.dtype(np.int8), np.dtype(np.uint8)
_BLOCK = 1 << 20  # elements that are read at a time


def with_integer_products(graph: OnnxGraph) -> OnnxGraph:
    """It adds to `graph.constants`, and leaves nodes and constants that nothing needs."""
    makers = {name: node for node in graph.nodes for name in node.outputs}
    zeros = {name for x in graph.nodes if x.op in DEQUANTIZERS for name in x.inputs[2:]}
    nodes = []
    for node in graph.nodes:
        if node.op == OWN + "Unpack" and node.outputs[0] in zeros and node.attributes["shape"]:
            graph.constants[node.outputs[0]] = _unpacked(node, graph.constants[node.inputs[0]])
        else:
            nodes.append(_from_qdq(node, makers, graph.constants) or node)
    return dataclasses.replace(graph, nodes=tuple(_prepared(x, graph.constants) for x in nodes))


def _unpacked(node: OnnxNode, packed: Constant) -> Unread:
    """Zero points are few, and a product that also had to unpack them would store its weights."""

    def read(rows: slice) -> Any:
        with sg.config(device="reference"):
            return unpack(sg.asarray(packed[...]), **node.attributes).numpy()[rows]

    return Unread(node.attributes["shape"], NARROW[node.attributes["code"]].holder.numpy, read)


def _from_qdq(
    node: OnnxNode, makers: Mapping[str, OnnxNode], constants: Mapping[str, Constant]
) -> OnnxNode | None:
    if node.op not in ("MatMul", "Gemm", "Conv"):
        return None
    attributes = dict(node.attributes)
    columns = 0 if node.op == "Conv" or attributes.get("transB") else -1
    left = _quantized(node.inputs[0], None, makers, constants)
    right = _quantized(node.inputs[1], columns, makers, constants)
    if not (left and right) or attributes.pop("beta", 1) != 1:
        return None
    if (weight := constants.get(right[0])) is not None and len(weight.shape) > 1:
        depth = math.prod(weight.shape[1:]) if columns == 0 else weight.shape[-2]
        if depth > DEEPEST:
            return None
    elif node.op != "MatMul":  # whose rule looks at the depth itself
        return None
    bias = node.inputs[2:]
    match node.op:
        case "MatMul":
            op = MICROSOFT + "MatMulIntegerToFloat"
            inputs = tuple(name for pair in zip(left, right, strict=True) for name in pair)
        case "Gemm":
            op, inputs = MICROSOFT + "QGemm", (*left, *right, *bias)
        case _:
            op, inputs = OWN + "QDQConv", (*left, *right, "", "", *bias)
    return dataclasses.replace(node, op=op, inputs=inputs, attributes=attributes)


def _quantized(
    name: str, axis: int | None, makers: Mapping[str, OnnxNode], constants: Mapping[str, Constant]
) -> tuple[str, str, str] | None:
    """The bytes, scale and zero point behind `name`, if only a weight's `axis` has many scales."""
    node = makers.get(name)
    if not node or node.op not in DEQUANTIZERS or node.attributes.keys() - {"axis"}:
        return None
    x, scale, zero = (*node.inputs, "")[:3]
    typed = constants.get(x, constants.get(zero))
    is_narrow = x in makers and makers[x].op == OWN + "Unpack"
    if typed is None or typed.dtype not in _BYTES or scale not in constants or is_narrow:
        return None
    if constants[scale].size == 1:
        return x, scale, zero
    if axis is None or x not in constants or (rank := len(constants[x].shape)) < 2:
        return None
    fits = constants[scale].shape == (constants[x].shape[axis],)
    return (
        (x, scale, zero)
        if fits and node.attributes.get("axis", 1) in (axis % rank, axis % rank - rank)
        else None
    )


def weight_of(node: OnnxNode) -> int | None:
    """Which input is the weight, if this is an integer product."""
    rule = find_rule(node.op, node.opset)
    return rule.parameters.index("weight") if rule and "sums" in rule.parameters else None


def is_convolution(node: OnnxNode) -> bool:
    return node.op.endswith(("Conv", "ConvInteger"))


def _prepared(node: OnnxNode, constants: dict[str, Constant]) -> OnnxNode:
    rule = find_rule(node.op, node.opset)
    if not rule or "sums" not in rule.parameters:
        return node
    given = dict.fromkeys(rule.parameters[: rule.parameters.index("sums") + 1], "")
    given |= zip(given, node.inputs, strict=False)
    name, zero_name = given["weight"], given["weight_zero"]
    weight = constants.get(name)
    zero = constants.get(zero_name) if zero_name else np.zeros((), np.int32)
    if weight is None or zero is None or weight.dtype not in _BYTES:
        return node
    is_by_row = is_convolution(node) or bool(node.attributes.get("transB"))
    if not weight.size or len(weight.shape) < 2 or (len(weight.shape) > 2 and not is_by_row):
        return node
    shifted = zero[...].astype(np.int32) - 128 * (weight.dtype == np.uint8)
    if weight.dtype == np.uint8:
        given["weight"], weight = f"{name}\0signed", _signed(weight)
    given["sums"] = f"{name}\0sums of {'rows' if is_by_row else 'columns'}"
    given["weight_zero"] = f"{node.outputs[0]}\0zero" if shifted.any() else ""
    constants.setdefault(given["weight"], weight)
    constants.setdefault(given["sums"], _sums(weight, is_by_row))
    constants |= {given["weight_zero"]: np.asarray(shifted)} if shifted.any() else {}
    return dataclasses.replace(node, inputs=tuple(given.values()))


def _signed(weight: Constant) -> Unread:
    return Unread(weight.shape, np.dtype(np.int8), lambda rows: (weight[rows] ^ 128).view(np.int8))


def _sums(weight: Constant, is_by_row: bool) -> Unread:
    """They are not computed until they are placed, and so never for a model on `meta`."""
    step = max(_BLOCK * weight.shape[0] // weight.size, 1)

    def read(rows: slice) -> Any:
        blocks = (weight[start : start + step] for start in range(0, weight.shape[0], step))
        if is_by_row:
            return np.concatenate([x.reshape(len(x), -1).sum(1, np.int32) for x in blocks])[rows]
        return np.stack([x.sum(0, np.int32)[rows] for x in blocks]).sum(0, np.int32)

    return Unread((weight.shape[0 if is_by_row else 1],), np.dtype(np.int32), read)
