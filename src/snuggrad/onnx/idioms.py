"""Restores the layer norms and GELUs that exporters spell out for older opsets.

A formula's last node is replaced. The others are dropped later, unless something else reads them.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import ml_dtypes
import numpy as np

from snuggrad.graph.patterns.gelu import Recipe, find_gelu
from snuggrad.onnx.graph import OnnxGraph, OnnxNode

_ARITHMETIC = ("Add", "Mul", "Div", "Pow", "Erf", "Tanh")


def restore(graph: OnnxGraph) -> OnnxGraph:
    """Needs a graph whose constants are folded."""
    formulas = _Formulas(graph)
    nodes = (formulas.layer_norm(x) or formulas.gelu(x) or x for x in graph.nodes)
    return dataclasses.replace(graph, nodes=tuple(nodes))


class _Formulas:
    def __init__(self, graph: OnnxGraph) -> None:
        self.constants = graph.constants
        self.makers = {node.outputs[0]: node for node in graph.nodes if node.outputs}

    def gelu(self, node: OnnxNode) -> OnnxNode | None:
        if node.op not in ("Mul", "Div"):
            return None
        # Each coefficient is made of up to three numbers, which the file has rounded.
        found = find_gelu(node.outputs[0], self.recipe, 2 * self.precision(node.outputs[0], 4))
        return found and _replaced(node, "Gelu", found[0], approximate=found[1])

    def precision(self, name: str, depth: int) -> float:
        """That of the coarsest number within `depth` steps."""
        match self.recipe(name):
            case float() if (dtype := self.constants[name].dtype).kind not in "iub":
                return max(float(ml_dtypes.finfo(dtype).eps), 5e-7)
            case (_, operands) if depth:
                return max(self.precision(x, depth - 1) for x in operands)
        return 0

    def recipe(self, name: str) -> Recipe:
        if isinstance(x := self.constants.get(name), np.ndarray) and not x.ndim:
            return float(x)
        node = self.makers.get(name)
        return (node.op.lower(), node.inputs) if node and node.op in _ARITHMETIC else None

    def layer_norm(self, node: OnnxNode) -> OnnxNode | None:
        """`centred / sqrt(mean(centred ** 2) + epsilon)`. Fusion adds the scale and the bias."""
        if node.op != "Div" or not (root := self.inputs(node.inputs[1], "Sqrt")):
            return None
        centred, terms = node.inputs[0], self.inputs(root[0], "Add")
        if not terms or not (difference := self.inputs(centred, "Sub")):
            return None
        variance, epsilon = sorted(terms, key=self.constants.__contains__)
        (squares, axis), (x, mean) = self.mean(variance), difference
        is_norm = axis and self.mean(mean) == (x, axis) and self.is_square(squares, centred)
        if not is_norm or not isinstance(number := self.recipe(epsilon), float):
            return None
        return _replaced(node, "LayerNormalization", x, axis=axis, epsilon=number)

    def inputs(self, name: str, op: str) -> tuple[str, ...]:
        node = self.makers.get(name)
        return node.inputs if node and node.op == op else ()

    def is_square(self, name: str, of: str) -> bool:
        match self.recipe(name):
            case ("pow", (base, exponent)):
                return bool(base == of and self.recipe(exponent) == 2)
        return self.inputs(name, "Mul") == (of, of)

    def mean(self, name: str) -> tuple[str, int]:
        """What `name` is the mean of, and the first of the last axes that it is over, or else 0."""
        if not (inputs := self.inputs(name, "ReduceMean")):
            return "", 0
        attributes = self.makers[name].attributes
        given = self.constants.get(inputs[1]) if len(inputs) > 1 else attributes.get("axes")
        axes = sorted(np.ravel(given)) if isinstance(given, list | np.ndarray) else []
        is_trailing = attributes.get("keepdims", 1) and axes == list(range(-len(axes), 0))
        return inputs[0], -len(axes) if is_trailing else 0


def _replaced(node: OnnxNode, op: str, x: str, **attributes: Any) -> OnnxNode:
    return dataclasses.replace(node, op=op, inputs=(x,), attributes=attributes)
