"""Convolutions and pooling, on (batch, channels, *space)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.index import low
from snuggrad.frontend.base.sizes import as_size
from snuggrad.nn import functional as F
from snuggrad.onnx.limits import check_unrolled
from snuggrad.onnx.rules.shapes import along
from snuggrad.onnx.symbolic import greatest, least
from snuggrad.onnx.table import require_among, rule

Ints = Sequence[int]
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
WINDOW = "auto_pad dilations kernel_shape pads strides"  # the attributes that `windows_of` takes


@dataclass(frozen=True)
class _Window:
    axis: int
    size: int
    step: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: int, ceil_mode: int) -> int:
        room = length + self.before + self.after - self.reach
        count = (room + (self.step - 1) * ceil_mode) // self.step + 1
        if ceil_mode:  # the last may not start in the padding
            count = greatest(count - 1, least(count, -(-(length + self.before) // self.step)))
        return count

    def taps(self, x: Tensor, ceil_mode: int, fill: Any, margin: Any = None) -> list[Tensor]:
        """For each place in the window, what every window sees there. Padding is `margin`."""
        check_unrolled(self.size, "places along a window")
        span = (self.count(x.shape[self.axis], ceil_mode) - 1) * self.step + 1
        x = _padded(x, self.axis, self.before, self.after, fill if margin is None else margin)
        x = _padded(x, self.axis, 0, (self.step - 1) * ceil_mode, fill)
        starts = range(0, self.reach, self.dilation)
        return [along(x, self.axis, slice(n, n + span, self.step)) for n in starts]


def _padded(x: Tensor, axis: int, before: int, after: int, fill: Any = 0) -> Tensor:
    widths = [(before, after) if n == axis else (0, 0) for n in range(x.ndim)]
    return sg.pad(x, widths, constant_values=fill)


def _split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def windows_of(
    x: Tensor,
    kernel_shape: Ints,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
) -> list[_Window]:
    require_among("auto_pad", auto_pad, _AUTO_PADS)
    rank, found = x.ndim - 2, []
    pads, ones = pads or [0] * 2 * rank, [1] * rank
    for axis, size, step, dilation, before, after in zip(
        range(2, x.ndim),
        kernel_shape,
        strides or ones,
        dilations or ones,
        pads[:rank],
        pads[rank:],
        strict=True,
    ):
        if auto_pad.startswith("SAME"):
            last = (x.shape[axis] - 1) % step + 1  # what is left for the last window to cover
            before, after = _split_padding(greatest((size - 1) * dilation + 1 - last, 0), auto_pad)
        found.append(_Window(axis, size, step, dilation, before, after))
    return found


@rule("Conv", attributes=WINDOW)
def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any
) -> Tensor:
    require_among("rank", x.ndim, (3, 4, 5))
    window["kernel_shape"] = weight.shape[2:]
    windows, margins = windows_of(x, **window), []
    for w in windows:
        margins.append(both := low(as_size(least(w.before, w.after))))
        x = _padded(x, w.axis, w.before - both, w.after - both)
    steps, dilations = [w.step for w in windows], [w.dilation for w in windows]
    function = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
    return function(x, weight, bias, steps, margins, dilations, group)


@rule("ConvTranspose", attributes=WINDOW)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **window: Any,
) -> Tensor:
    require_among("rank", x.ndim, (3, 4, 5))
    require_among("auto_pad", auto_pad, _AUTO_PADS)
    window["kernel_shape"] = weight.shape[2:]
    windows = windows_of(x, **window)
    steps, dilations = [w.step for w in windows], [w.dilation for w in windows]
    function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.ndim - 3]
    y = function(x, weight, None, steps, 0, output_padding or 0, group, dilations)
    for w in windows:
        before, after, length = w.before, w.after, y.shape[w.axis]
        if output_shape:
            extra = length - output_shape[w.axis - x.ndim]
            before, after = _split_padding(extra, auto_pad) if extra > 0 else (0, extra)
        elif auto_pad.startswith("SAME"):
            before, after = _split_padding(max(length - x.shape[w.axis] * w.step, 0), auto_pad)
        y = along(_padded(y, w.axis, 0, max(-after, 0)), w.axis, slice(before, length - after))
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


@rule("MaxPool", attributes=WINDOW)
def max_pool(x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **window: Any) -> Tensor:
    """`storage_order` is that of the second output, which is refused."""
    for w in windows_of(x, **window):
        x = functools.reduce(sg.maximum, w.taps(x, ceil_mode, x.dtype.lowest))
    return x


@rule("AveragePool", attributes=WINDOW)
def average_pool(
    x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    return averaged(x, ceil_mode, count_include_pad, 0, **window)


def averaged(x: Tensor, ceil_mode: int, padding: int, overhang: int, **window: Any) -> Tensor:
    """A place counts for `padding` in the padding, and for `overhang` beyond it."""
    y = x.astype(x.dtype.computed_as)
    for w in windows_of(x, **window):
        ones = sg.ones([n if a == w.axis else 1 for a, n in enumerate(y.shape)], dtype=y.dtype)
        count = functools.reduce(sg.add, w.taps(ones, ceil_mode, overhang, padding))
        y = functools.reduce(sg.add, w.taps(y, ceil_mode, 0)) / count
    return y.astype(x.dtype)


@rule("LpPool", attributes=WINDOW)
def lp_pool(x: Tensor, *, ceil_mode: int = 0, p: int = 2, **window: Any) -> Tensor:
    y = sg.abs(x.astype(x.dtype.computed_as)) ** p
    for w in windows_of(x, **window):
        y = functools.reduce(sg.add, w.taps(y, ceil_mode, 0))
    return (y ** (1 / p)).astype(x.dtype)


def _space(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


@rule("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return sg.mean(x, _space(x), keepdims=True)


rule("GlobalMaxPool")(lambda x: sg.max(x, _space(x), keepdims=True))


@rule("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    total = sg.sum(sg.abs(x.astype(x.dtype.computed_as)) ** p, _space(x), keepdims=True)
    return (total ** (1 / p)).astype(x.dtype)
