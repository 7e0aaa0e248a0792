"""Walks a graph and applies each node's rule, which builds lazy tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import snuggrad as sg
from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError, OutOfMemoryError, SnuggradError
from snuggrad.frontend.base.context import switched
from snuggrad.onnx.graph import OnnxGraph, OnnxNode, expanded
from snuggrad.onnx.limits import check_size
from snuggrad.onnx.symbolic import computed, of_sizes
from snuggrad.onnx.table import Rule, UnsupportedError, find_rule
from snuggrad.onnx.values import (
    MAX_ON_HOST,
    Counted,
    Value,
    as_python,
    as_tensor,
    require_values,
)

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def run_graph(
    graph: OnnxGraph, around: Mapping[str, Any], half: DType | None, *inputs: Value | None
) -> list[Any]:
    """`half` is the dtype in which products of float32 are made, if it is not their own."""
    given = dict(itertools.zip_longest(graph.inputs, inputs))
    scope: dict[str, Any] = {**around, **graph.constants, **given, "": None}
    scope |= {name: view(scope[name]) for name, view in graph.views.items()}
    # A tensor that still has a name would be kept when a value is read midway.
    last_use = {name: node for node in graph.nodes for name in node.reads}
    for node in graph.nodes:
        scope |= run_node(node, scope, half)
        for name in node.reads:
            if last_use[name] is node and name not in graph.outputs:
                del scope[name]
    return [scope[name] for name in graph.outputs]


def run_node(node: OnnxNode, scope: Mapping[str, Any], half: DType | None) -> dict[str, Value]:
    try:
        results = _results(
            node, [scope[name] if name else None for name in node.inputs], scope, half
        )
        if len(results) < len(node.outputs):
            raise UnsupportedError(f"Output {len(results) + 1} is not supported.")
        for x in results:
            check_size("Its result", getattr(x, "shape", ()))
    except SnuggradError as error:
        error.args = (f"{node.label}: {error}",)
        raise
    except MemoryError:
        raise OutOfMemoryError(f"{node.label}: The host has too little memory for it.") from None
    except (ValueError, IndexError, ArithmeticError) as error:  # such as too few pads or axes
        raise InputError(f"{node.label}: its inputs and attributes do not fit: {error}") from error
    return {name: x for name, x in zip(node.outputs, results, strict=False) if name}


def _results(
    node: OnnxNode, values: list[Any], scope: Mapping[str, Any], half: DType | None
) -> Sequence[Any]:
    rule = find_rule(node.op, node.opset)
    bodies = {
        name: functools.partial(run_graph, x, scope, half)
        for name, x in node.attributes.items()
        if isinstance(x, OnnxGraph)
    }
    if rule and (bodies or rule.is_raw):
        return rule.function(*values, **_keywords(node, rule) | bodies)  # type: ignore[no-any-return]
    if node.op != "Identity" and any(isinstance(x, list) for x in values):
        raise InputError("It takes tensors, not sequences.")
    match node.op:  # these need no values, or keep them where they are
        case "Identity":
            return values
        case "Shape":
            part = slice(node.attributes.get("start"), node.attributes.get("end"))
            return [of_sizes(values[0].shape[part])]
        case "Size":
            return [of_sizes(math.prod(values[0].shape))]
        case "CastLike" if values[1].dtype != object:
            values = [values[0], np.zeros((), getattr(values[1].dtype, "numpy", values[1].dtype))]
    if rule is None:
        body = expanded(node, [None if x is None else as_tensor(x) for x in values])
        return run_graph(body, {}, half, *values)
    is_known = not any(isinstance(x, sg.Tensor) for x in (*values, *node.attributes.values()))
    if is_known and not rule.draws and (folded := _on_host(node, rule, values)) is not None:
        return folded
    if half and node.op in PRODUCTS:
        tensors = [None if x is None else as_tensor(x) for x in values]
        if any(x is not None and x.dtype is sg.float32 for x in tensors):
            narrow = [None if x is None else x.astype(half) for x in tensors]
            return [x.astype(sg.float32) for x in _apply(node, rule, narrow)]
    return _apply(node, rule, values)


def _on_host(node: OnnxNode, rule: Rule, values: list[Any]) -> list[Any] | None:
    """The results, if they are small. The reference device follows the same rule as the others."""
    if any(x is not None and x.dtype == object for x in values):
        result = computed(node.op, values, node.attributes)
        return None if result is None else [result]
    with switched(capture=None), sg.config(device="reference"):
        results = _apply(node, rule, values)
        if all(x.size <= MAX_ON_HOST for x in results):
            return [x.numpy() for x in results]
    return None


def _keywords(node: OnnxNode, rule: Rule) -> dict[str, Any]:
    return {**node.attributes} | (
        {"outputs": len(node.outputs)} if "outputs" in rule.parameters else {}
    )


def _apply(node: OnnxNode, rule: Rule, values: list[Any]) -> Sequence[sg.Tensor]:
    arguments = [
        None if x is None else as_python(x) if n in rule.on_host else as_tensor(x)
        for n, x in enumerate(values)
    ]
    keywords = _keywords(node, rule)
    if "like" in rule.parameters:
        keywords["like"] = as_tensor(values[0]).dtype
    results = rule.function(*arguments, **keywords)
    while isinstance(results, Counted):
        require_values(results, node)
        results = results.finish(results.count.item(), *results.saved)
    return [results] if isinstance(results, sg.Tensor) else results
