"""Puts constants on the device, one piece at a time, each laid out for the kernels that read it.

A weight is stored once. The graph sees a view of it that has the file's shape and order.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.target import Target
from snuggrad.frontend.base.handle import wrap
from snuggrad.fusion.weight_packing import panel_width
from snuggrad.graph import node as ops
from snuggrad.onnx.graph import OnnxGraph, OnnxNode
from snuggrad.onnx.interpreter import PRODUCTS
from snuggrad.onnx.values import MAX_ON_HOST, Constant
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.registry import get_device

_PIECE = 1 << 18  # elements that are on the host at a time, where the layout allows


@dataclass(frozen=True)
class _Layout:
    """A weight as right operands of products: one (depth, columns) matrix for each group."""

    shape: tuple[int, ...]  # the weight's, with any groups as an axis of their own
    order: tuple[int, ...]  # of those axes: the groups, those of the depth, the columns
    width: int  # of the panels that the columns are cut into

    @property
    def permuted(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def stored(self) -> tuple[int, ...]:
        groups, *depth, columns = self.permuted
        return groups, -(-columns // self.width), math.prod(depth), self.width

    def panels(self, weight: NDArray[Any]) -> Iterable[NDArray[Any]]:
        _, count, _, width = self.stored
        matrices = weight.reshape(self.shape).transpose(self.order)
        if count == 1:
            yield matrices
            return
        for matrix, start in itertools.product(matrices, range(0, count * width, width)):
            panel = matrix[..., start : start + width]
            yield np.pad(panel, [(0, 0)] * (panel.ndim - 1) + [(0, width - panel.shape[-1])])

    def restored(self, shape: tuple[int, ...], stored: sg.Tensor) -> sg.Tensor:
        groups, _, depth, _ = self.stored
        matrices = stored.permute(0, 2, 1, 3).reshape(groups, depth, -1)[..., : self.permuted[-1]]
        back = np.argsort(self.order).tolist()
        return matrices.reshape(self.permuted).permute(back).reshape(shape)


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
    placed: dict[tuple[int, _Layout | None, DType], sg.Tensor] = {}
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
            placed[key] = _uploaded(_pieces(x, layout), layout.stored if layout else x.shape, dtype)
        constants[name] = placed[key]
        if layout:
            views[name] = functools.partial(layout.restored, x.shape)
    return dataclasses.replace(graph, views=views)


def _layout(
    node: OnnxNode, name: str, shape: tuple[int, ...], dtype: DType, target: Target
) -> _Layout | None:
    if node.inputs[1:2] != (name,) or node.inputs.count(name) > 1 or not math.prod(shape):
        return None
    groups = node.attributes.get("group", 1)
    match node.op, shape:
        case "MatMul" | "Gemm", (rows, columns):
            split, order = [1, rows, columns], [0, 1, 2]
            order = [0, 2, 1] if node.attributes.get("transB") else order
        case "Conv", (outputs, channels, *taps) if taps and groups > 0 and not outputs % groups:
            if channels == 1:  # depthwise, so that neighbouring outputs read neighbouring weights
                return _Layout((1, outputs, math.prod(taps)), (0, 2, 1), outputs)
            if not panel_width(outputs, dtype, target):  # a GPU takes (outputs, *taps, channels)
                return _Layout((outputs, channels, math.prod(taps)), (0, 2, 1), channels)
            split, order = [groups, outputs // groups, channels, math.prod(taps)], [0, 3, 2, 1]
        case _:
            return None
    width = panel_width(split[order[-1]], dtype, target)
    # Padding a few columns to a whole panel would cost more memory than it saves time.
    return _Layout(tuple(split), tuple(order), min(width, split[order[-1]])) if width else None


def _pieces(x: Constant, layout: _Layout | None) -> Iterable[NDArray[Any]]:
    if layout:
        yield from layout.panels(x[...])
    else:
        rows = max(_PIECE * x.shape[0] // x.size, 1)
        yield from (x[start : start + rows] for start in range(0, x.shape[0], rows))


def _uploaded(pieces: Iterable[NDArray[Any]], shape: tuple[int, ...], dtype: DType) -> sg.Tensor:
    """On `meta`, no piece is read."""
    device, start = get_device(None), 0
    buffer = Buffer(device, math.prod(shape), dtype)
    for piece in pieces if device.name != "meta" else ():
        buffer.view(start, piece.size, dtype).write(piece)
        start += piece.size * dtype.itemsize
    return wrap(ops.Node(ops.Data(buffer), (), shape, dtype, device.name))
