"""Slices a kernel along a parallel axis, so that its offloaded operands stream through in parts.

The update of a large embedding needs the weight, its gradient and two moments at once. In slices it
needs a part of each. No sum is cut, so the values stay the same.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from snuggrad.core.index import Size, Var, counter, high, low, stride_along, substitute, variables
from snuggrad.fusion import kernel as ir
from snuggrad.fusion.kernel import Call, Kernel
from snuggrad.graph.node import Node

MAX_SLICES = 32
UNITS = (1024, 256, 128, 64, 16)  # a slice's length is a multiple of one, for tiles and alignment


class Step(NamedTuple):
    call: Call
    # For operands of which it touches only a part: the element at which that starts.
    windows: Mapping[int, int]


def sliced(call: Call, may_stream: Callable[[Node], bool], limit: float) -> list[Step]:
    """In slices if its operands that `may_stream` take more than `limit` bytes together."""
    nodes = (*call.reads, *call.writes)
    large = [n for n, x in enumerate(nodes) if may_stream(x) and x.nbytes * 8 > limit]
    if call.base or not (slices := large and _slices(call.kernel, tuple(large), limit)):
        return [Step(call, {})]
    # What is overwritten in place takes its new name only with the last slice.
    overwritten = dict(call.kernel.in_place)
    early = tuple(
        x if n in slices[0][1] else nodes[overwritten.get(n, n)]
        for n, x in enumerate(call.writes, len(call.reads))
    )
    writes = [early] * (len(slices) - 1) + [call.writes]
    return [
        Step(Call(kernel, call.reads, own, whole=call.kernel), windows)
        for (kernel, windows), own in zip(slices, writes, strict=True)
    ]


@functools.lru_cache(maxsize=256)
def _slices(
    kernel: Kernel, large: tuple[int, ...], limit: float
) -> list[tuple[Kernel, dict[int, int]]]:
    def streamed(strides: Mapping[int, int]) -> int:
        operands = (kernel.operands[n] for n in strides.keys() - dict(kernel.in_place).keys())
        return sum(high(x.size) * x.dtype.itemsize for x in operands)

    options = {
        axis: {n: stride for n in large if (stride := _stride(kernel, n, axis))}
        for axis in _parallel_axes(kernel)
    }
    axis = max(options, key=lambda axis: streamed(options[axis]), default=None)
    if axis is None or (nbytes := streamed(options[axis])) <= limit:
        return []
    strides, extent = options[axis], high(axis.extent)
    length = -(-extent // min(math.ceil(nbytes / max(limit, 1)), MAX_SLICES))
    unit = next((x for x in UNITS if 2 * x <= length), UNITS[-1])
    length += -length % unit
    starts = range(0, extent, length)
    if extent - starts[-1] < unit:  # a sliver joins the slice before it
        starts = starts[:-1]
    return [
        (
            _slice(kernel, axis, start, stop - start, strides),
            {n: start * stride for n, stride in strides.items()},
        )
        for start, stop in zip(starts, [*starts[1:], extent], strict=False)
        if len(starts) > 1
    ]


def _parallel_axes(kernel: Kernel) -> Iterator[Var]:
    match kernel.anchor:
        case ir.Map(row, column):
            axes = [row, column]
        case ir.Rows(outer, row, _):
            axes = [outer, row]
        case ir.Contraction(batch, row, column):
            axes = [batch, row, column]
        case _:
            return
    for axis in axes:  # a store that ignores the axis would be made once for each slice
        if type(axis.extent) is int and all(axis in variables(x.offset) for x in kernel.stores):
            yield axis


def _stride(kernel: Kernel, operand: int, axis: Var) -> int | None:
    """The length of the runs into which `axis` cuts the operand, if each point keeps to its own."""
    size, extent = kernel.operands[operand].size, high(axis.extent)
    if type(size) is not int or size % extent:
        return None
    stride = size // extent
    accesses: list[ir.Load | ir.Store] = [*kernel.loads(), *kernel.stores]
    for access in accesses:
        if access.operand == operand:
            rest = access.offset - axis * stride
            if stride_along(rest, axis) != 0 or low(rest) < 0 or high(rest) >= stride:
                return None
    return stride


def _slice(
    kernel: Kernel, axis: Var, start: int, length: int, strides: Mapping[int, int]
) -> Kernel:
    own = counter(axis.name, length)

    def moved(index: Size, operand: int = -1) -> Size:
        return substitute(index, {axis: own + start}) - start * strides.get(operand, 0)

    def value(x: ir.Value) -> ir.Value:
        match x:
            case ir.Position():
                return replace(x, index=moved(x.index))
            case ir.Holds():
                return replace(x, conditions=tuple(map(moved, x.conditions)))
            case ir.Load():
                offset = moved(x.offset, x.operand)
                return replace(x, offset=offset, valid=tuple(map(moved, x.valid)))
            case ir.Lookup():
                return replace(x, valid=tuple(map(moved, x.valid)))
        return x

    name = next(name for name, x in vars(kernel.anchor).items() if x is axis)
    return replace(
        kernel,
        anchor=replace(kernel.anchor, **{name: own}),  # type: ignore[arg-type]
        operands=tuple(
            replace(x, size=length * strides[n]) if n in strides else x
            for n, x in enumerate(kernel.operands)
        ),
        values=tuple(map(value, kernel.values)),
        stores=tuple(replace(x, offset=moved(x.offset, x.operand)) for x in kernel.stores),
    )
