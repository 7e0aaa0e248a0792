"""Puts a graph's constants on the device, each pre-packed for the nodes that read it."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable

import snuggrad as sg
from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.target import Target
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.weight_layout import (
    WeightLayout,
    convolution_layout,
    product_layout,
    stacked_layout,
    uploaded,
)
from snuggrad.onnx.graph import OnnxGraph, OnnxNode
from snuggrad.onnx.interpreter import PRODUCTS
from snuggrad.onnx.quantized_graph import is_convolution, weight_of
from snuggrad.onnx.table import MICROSOFT
from snuggrad.onnx.values import MAX_ON_HOST
from snuggrad.runtime.offloaded import collect_if_crowded
from snuggrad.runtime.registry import get_device

# Their second input is the right operand of a product of floats.
_FUSED = ("Attention", "FusedConv", "FusedGemm", "FusedMatMul", "GemmFastGelu")
_RECURRENT = ("GRU", "LSTM", "RNN")
_READ_IN_PANELS = ("Conv", "Gemm", "MatMul", *(MICROSOFT + op for op in _FUSED))


def place(graph: OnnxGraph, half: DType | None, target: Target) -> OnnxGraph:
    """It takes over `graph.constants`. With `half`, what only products read is kept in that."""
    constants, views = graph.constants, dict[str, Callable[[sg.Tensor], sg.Tensor]]()
    readers: dict[str, list[OnnxNode | None]] = defaultdict(
        list, {x: [None] for x in graph.outputs}
    )
    for node in graph.nodes:
        for name in node.reads:
            readers[name].append(node)
    identities = {name: id(x) for name, x in constants.items()}  # one may have several names
    placed: dict[tuple[int, WeightLayout | None, DType], sg.Tensor] = {}
    nbytes = sum(x.size * as_dtype(x.dtype).itemsize for x in constants.values())
    collect_if_crowded(get_device(), nbytes)
    # The largest go first, so that their copies on the host do not add to the peak.
    for name in sorted(constants, key=lambda name: -constants[name].size):
        x = constants[name]
        dtype = as_dtype(x.dtype)
        if half and dtype is sg.float32 and all(n and n.op in PRODUCTS for n in readers[name]):
            dtype = half
        layouts = {_layout(n, name, x.shape, dtype, target) if n else None for n in readers[name]}
        layout = layouts.pop() if len(layouts) == 1 else None
        if x.size <= MAX_ON_HOST:
            constants[name] = x[...]
            continue
        if (key := (identities[name], layout, dtype)) not in placed:
            placed[key] = uploaded(x, layout, dtype)
        constants[name] = placed[key]
        if layout:
            views[name] = functools.partial(_restored, layout, x.shape)
    return dataclasses.replace(graph, views=views)


def _restored(layout: WeightLayout, shape: tuple[int, ...], stored: sg.Tensor) -> sg.Tensor:
    return wrap(layout.restored(shape, node_of(stored)))


def _layout(
    node: OnnxNode, name: str, shape: tuple[int, ...], dtype: DType, target: Target
) -> WeightLayout | None:
    if node.op in _RECURRENT and name in node.inputs[1:3] and node.inputs.count(name) == 1:
        return stacked_layout(shape, dtype, target) if 0 not in shape else None
    at = 1 if node.op in _READ_IN_PANELS else weight_of(node)
    if at is None or [n for n, x in enumerate(node.inputs) if x == name] != [at] or 0 in shape:
        return None
    if is_convolution(node):
        return convolution_layout(shape, node.attributes.get("group", 1), dtype, target)
    return product_layout(shape, bool(node.attributes.get("transB")), dtype, target)
