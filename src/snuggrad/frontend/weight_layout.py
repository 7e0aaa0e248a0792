"""Pre-packs constant weights: uploads each in the layout that the target's kernels read.

A weight is stored once, and goes through the host one piece at a time. The graph sees a view of it
that has the original shape and order.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType, int8
from snuggrad.core.settings import config
from snuggrad.core.target import Target
from snuggrad.frontend.base.handle import Handle, point_at, value_of, wrap
from snuggrad.frontend.base.transaction import atomic
from snuggrad.fusion.weight_packing import WORD, panel_width
from snuggrad.graph import build
from snuggrad.graph.node import Data, Node
from snuggrad.runtime.offloaded import new_buffer
from snuggrad.runtime.registry import get_device

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor

_PIECE = 1 << 18  # elements that are on the host at a time, where the layout allows


@dataclass(frozen=True)
class WeightLayout:
    """A weight as the right operands of products: one (K, columns) matrix for each group."""

    shape: tuple[int, ...]  # the weight's, with any groups as an axis of their own
    order: tuple[int, ...]  # of those axes: the groups, those of K, the columns
    width: int  # of the panels that the columns are cut into
    word: int = 1  # neighbours along K that stay side by side

    @property
    def permuted(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def stored(self) -> tuple[int, ...]:
        groups, *depth, columns = self.permuted
        words = -(-math.prod(depth) // self.word)
        return groups, -(-columns // self.width), words, self.width * self.word

    def panels(self, weight: NDArray[Any]) -> Iterable[NDArray[Any]]:
        (_, count, words, _), width = self.stored, self.width
        matrices = weight.reshape(self.shape).transpose(self.order)
        if count == 1 and (self.word, width) == (1, matrices.shape[-1]):
            yield matrices
            return
        for matrix, start in itertools.product(matrices, range(0, count * width, width)):
            panel = matrix[..., start : start + width]
            panel = panel.reshape(-1, panel.shape[-1])
            panel = np.pad(panel, [(0, -len(panel) % self.word), (0, width - panel.shape[1])])
            yield panel.reshape(words, self.word, width).mT

    def restored(self, shape: tuple[int, ...], stored: Node) -> Node:
        """The view of the `stored` panels that is the original weight."""
        groups, count, words, _ = self.stored
        if self.word == 1:
            matrices = build.permute(stored, (0, 2, 1, 3))
        else:
            matrices = build.reshape(stored, (groups, count, words, self.width, self.word))
            matrices = build.permute(matrices, (0, 2, 4, 1, 3))
        matrices = build.reshape(matrices, (groups, words * self.word, count * self.width))
        matrices = build.narrow(matrices, 1, 0, math.prod(self.permuted[1:-1]))
        matrices = build.reshape(build.narrow(matrices, 2, 0, self.permuted[-1]), self.permuted)
        return build.reshape(build.permute(matrices, np.argsort(self.order).tolist()), shape)


def product_layout(
    shape: tuple[int, ...], is_transposed: bool, dtype: DType, target: Target
) -> WeightLayout | None:
    """For the right operand of a matrix product. None if the plain layout is as good."""
    if len(shape) != 2:
        return None
    return _in_panels((1, *shape), (0, 2, 1) if is_transposed else (0, 1, 2), dtype, target)


def stacked_layout(shape: tuple[int, ...], dtype: DType, target: Target) -> WeightLayout | None:
    """For the matrices of several linear layers, as (layers, outputs, inputs)."""
    return _in_panels(shape, (0, 2, 1), dtype, target) if len(shape) == 3 else None


def convolution_layout(
    shape: tuple[int, ...], groups: int, dtype: DType, target: Target
) -> WeightLayout | None:
    """For filters of (outputs, channels // groups, *taps)."""
    if len(shape) < 3 or groups < 1 or shape[0] % groups:
        return None
    outputs, channels, taps = shape[0], shape[1], math.prod(shape[2:])
    if channels == 1:  # depthwise, so that neighbouring outputs read neighbouring weights
        return WeightLayout((1, outputs, taps), (0, 2, 1), outputs)
    if not panel_width(outputs, dtype, target):  # a GPU takes (outputs, *taps, channels)
        return WeightLayout((outputs, channels, taps), (0, 2, 1), channels)
    return _in_panels((groups, outputs // groups, channels, taps), (0, 3, 2, 1), dtype, target)


def _in_panels(
    shape: tuple[int, ...], order: tuple[int, ...], dtype: DType, target: Target
) -> WeightLayout | None:
    width = panel_width(columns := shape[order[-1]], dtype, target)
    if width and dtype is int8 and target.capabilities.has_byte_dot:
        return WeightLayout(shape, order, width, WORD)
    # Padding a few columns to a whole panel would cost more memory than it saves time.
    return WeightLayout(shape, order, min(width, columns)) if width else None


def uploaded(weight: Any, layout: WeightLayout | None, dtype: DType) -> Tensor:
    """`weight` on the default device. It is an array, or reads its rows when it is sliced.

    On `meta`, nothing is read.
    """
    device, start, shape = get_device(None), 0, layout.stored if layout else weight.shape
    buffer = new_buffer(device, math.prod(shape), dtype)
    for piece in _pieces(weight, layout) if device.name != "meta" else ():
        buffer.view(start, piece.size, dtype).write(piece)
        start += piece.size * dtype.itemsize
    return wrap(Node(Data(buffer), (), shape, dtype, device.name))


@dataclass(frozen=True)
class Packing:
    """A tensor's value as a view of its packed data. It keeps neither of them alive."""

    layout: WeightLayout
    view: weakref.ref[Node]
    stored: weakref.ref[Node]

    def stored_for(self, tensor: Handle) -> Node | None:
        """Nodes never change, so this is the tensor's data for as long as it names the view."""
        return self.stored() if tensor._node is self.view() else None


_packings: weakref.WeakKeyDictionary[Node, Packing] = weakref.WeakKeyDictionary()


def packing_of(tensor: Handle) -> Packing | None:
    packing = _packings.get(tensor._node)
    return packing if packing and packing.stored_for(tensor) else None


@atomic
def prepack(tensor: Handle, layout: WeightLayout) -> None:
    """Its value stays the same. It goes back to the plain layout when it is read or written."""
    if value_of(tensor).reads_shared or type(tensor._node) is not Node:
        return
    with config(device=tensor.device):
        stored = value_of(uploaded(tensor.numpy(), layout, tensor.dtype))
    point_at(tensor, view := layout.restored(tensor.shape, stored))
    _packings[view] = Packing(layout, weakref.ref(view), weakref.ref(stored))


def _pieces(x: Any, layout: WeightLayout | None) -> Iterable[NDArray[Any]]:
    if layout:
        yield from layout.panels(x[...])
    else:
        rows = max(_PIECE * x.shape[0] // x.size, 1)
        yield from (x[start : start + rows] for start in range(0, x.shape[0], rows))
