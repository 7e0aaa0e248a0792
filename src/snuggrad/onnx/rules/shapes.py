"""Operators that make tensors, or move their elements about."""

from __future__ import annotations

import itertools
import math
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import InputError, ShapeError
from snuggrad.core.index import (
    Size,
    ceil_divide,
    exact_quotient,
    high,
    is_nonnegative,
    low,
    minimum,
)
from snuggrad.core.shapes import product, with_size
from snuggrad.frontend.base.context import require
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.base.sizes import as_axes, as_axis, as_size, as_sizes, shown
from snuggrad.graph import build
from snuggrad.onnx.limits import check_unrolled
from snuggrad.onnx.symbolic import Ratio, of_sizes
from snuggrad.onnx.table import dtype_of, require_among, rule
from snuggrad.onnx.values import as_tensor

# The interpreter answers these itself, since it need not look at a tensor to do so.
rule("Identity", "Size")(lambda x: x)
rule("Shape")(lambda x, start=0, end=None: x)

rule("Concat")(lambda *xs, axis: sg.concat(xs, axis=axis))
rule("Transpose")(lambda x, perm=None: sg.permute_dims(x, perm or range(x.ndim)[::-1]))
rule("Squeeze", host="axes")(lambda x, axes=None: sg.squeeze(x, None if axes == [] else axes))
rule("Tile", host="repeats")(lambda x, repeats: sg.tile(x, repeats))
rule("Expand", host="shape")(lambda x, shape: sg.broadcast_arrays(x, sg.empty(shape))[0])


@rule("Reshape", host="shape")
def reshape(x: Tensor, shape: list[Any], *, allowzero: int = 0) -> Tensor:
    def refusal() -> ShapeError:
        return ShapeError(f"A tensor of shape {x.shape} cannot be reshaped to {tuple(shape)}.")

    sizes, own = list(as_sizes(shape)), as_sizes(x.shape)
    for n, size in enumerate(sizes):
        if size == 0 and not allowzero:
            sizes[n] = own[n]
        elif not isinstance(size, int) and n < x.ndim and size != own[n] and not allowzero:
            require(size - 1, refusal)  # a zero would copy the other size
    if all(isinstance(size, int) for size in (*sizes, *own)):
        return sg.reshape(x, map(shown, sizes))
    if sizes.count(-1) == 1:
        rest = -product(sizes)
        quotient = exact_quotient(product(own), rest)
        sizes[sizes.index(-1)] = product(own) // rest if quotient is None else quotient
    if (total := product(sizes)) != product(own):  # they may still be equal in every call
        require(total - product(own), refusal)
        require(product(own) - total, refusal)
        x = _window(x.reshape(-1), 0, 0, total)
    return sg.reshape(x, map(shown, sizes))


@rule("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@rule("Unsqueeze", host="axes")
def unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted(as_axes(axes, x.ndim + len(axes))):
        x = sg.expand_dims(x, axis)
    return x


def along(x: Tensor, axis: int, part: slice) -> Tensor:
    return x[(*[slice(None)] * as_axis(axis, x.ndim), part)]


def _window(x: Tensor, axis: int, start: Size, length: Size, step: int = 1) -> Tensor:
    """A slice that the caller knows to be in range."""
    node, axis = node_of(x), as_axis(axis, x.ndim)
    starts, shape = with_size((0,) * x.ndim, axis, start), with_size(node.shape, axis, length)
    steps = tuple(step if n == axis else 1 for n in range(x.ndim))
    return wrap(build.strided_slice(node, starts, steps, shape))


def _clamped(at: Size, size: Size, least: Size, most: Size) -> Size:
    if high(at) < 0:
        return -minimum(-at - size, -least)
    require(at, lambda: ShapeError(f"The sign of {at} is not known."))
    return most if low(at) >= high(most) else minimum(at, most)


@rule("Slice", host="starts ends axes steps")
def sliced(
    x: Tensor, starts: list[int], ends: list[int], axes: Any = None, steps: Any = None
) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = as_size(x.shape[as_axis(axis, x.ndim)])
        is_open = isinstance(end, int) and end * step > 0 and abs(end) >= 2**62
        if step > 0 and isinstance(start, int) and isinstance(end, int):
            x = along(x, axis, slice(start, None if is_open else end, step))
            continue
        if step == 0:
            raise InputError("A step must not be zero.")
        last = size - (step < 0)
        first = _clamped(as_size(start), size, minimum(0, last), last)
        stop = _clamped(as_size(end), size, -(step < 0), last)
        length = ceil_divide(stop - first if step > 0 else first - stop, abs(step))
        x = _window(x, axis, first, -minimum(-length, 0), step)
    return x


@rule("Split", host="split")
def split(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Tensor]:
    length = x.shape[as_axis(axis, x.ndim)]
    if split is None:
        count = num_outputs or outputs
        check_unrolled(count, "parts")
        split = [(length + count - 1) // count] * count
    else:
        for room in (sum(split) - length, length - sum(split)):
            require(
                as_size(room), lambda: ShapeError(f"The parts {split} do not add up to {length}.")
            )
    edges = itertools.pairwise([0, *itertools.accumulate(split)])
    return [along(x, axis, slice(*pair)) for pair in edges]


@rule("Pad", host="pads axes")
def pad(
    x: Tensor, pads: list[int], value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Tensor:
    require_among("mode", mode, ("constant", "edge", "reflect", "wrap"))
    widths, half = [(0, 0)] * x.ndim, len(pads) // 2
    kept = []  # a negative pad is a slice
    for axis, before, after in zip(as_axes(axes, x.ndim), pads[:half], pads[half:], strict=True):
        if mode != "constant":
            x = along(x, axis, slice(max(-before, 0), min(after, 0) or None))
            widths[axis] = max(before, 0), max(after, 0)
            continue
        # A width that may have either sign is padded to its bound, and then cut.
        widths[axis] = tuple(  # type: ignore[assignment]
            n if is_nonnegative(as_size(n)) else max(high(as_size(n)), 0) for n in (before, after)
        )
        length = as_size(x.shape[axis] + before + after)
        require(length, lambda: ShapeError(f"The pads {pads} take more than the shape {x.shape}."))  # noqa: B023
        kept.append((axis, as_size(widths[axis][0] - before), length))
    padded: Tensor = sg.pad(x, widths, mode)
    if value is not None and mode == "constant":
        is_inside = sg.pad(sg.ones(x.shape, dtype=sg.bool), widths)
        padded = sg.where(is_inside, padded, value.reshape(()))
    for window in kept:  # last, since a negative pad may take more than `x` has
        padded = _window(padded, *window)
    return padded


@rule("ConstantOfShape", host="shape")
def filled(shape: list[int], *, value: Any = None) -> Tensor:
    return (
        sg.zeros(shape) if value is None else sg.broadcast_to(as_tensor(value.reshape(())), shape)
    )


@rule("Range", host="start limit delta")
def arange(start: Any, limit: Any, delta: Any, *, stash_type: int = 1, like: Any) -> Tensor:
    start, limit, delta = (x[0] if isinstance(x, list) else x for x in (start, limit, delta))
    if not like.is_float:
        return sg.arange(start, limit, delta, dtype=like)
    count = math.ceil((limit - start) / delta)
    places = sg.arange(shown(count.numerator) if isinstance(count, Ratio) else count)
    first = as_tensor(of_sizes(start, like.computed_as.numpy))
    return sg.astype(places.astype(like.computed_as) * delta + first, like)


@rule("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    return sg.eye(x.shape[0], x.shape[1], k=k, dtype=dtype_of(dtype) if dtype else x.dtype)


@rule("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    above = sg.arange(x.shape[-1]) - sg.arange(x.shape[-2])[:, None] - (0 if k is None else k)
    return sg.where(above >= 0 if upper else above <= 0, x, sg.zeros_like(x))


@rule("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_among("mode", mode, ("DCR", "CRD"))
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(n, b, b, c // b**2, h, w).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(n, c // b**2, b, b, h, w).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(n, c // b**2, h * b, w * b)


@rule("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_among("mode", mode, ("DCR", "CRD"))
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return (
        x.reshape(n, c, h // b, b, w // b, b).permute(order).reshape(n, c * b * b, h // b, w // b)
    )
