"""Operators that make tensors, or move their elements about."""

from __future__ import annotations

import itertools
import math
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import ShapeError
from snuggrad.frontend.base.sizes import as_axes, as_axis
from snuggrad.onnx.limits import check_unrolled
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
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    copies = [not allowzero and isinstance(size, int) and size == 0 for size in shape]
    return sg.reshape(x, [x.shape[n] if copies[n] else size for n, size in enumerate(shape)])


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


@rule("Slice", host="starts ends axes steps")
def sliced(
    x: Tensor, starts: list[int], ends: list[int], axes: Any = None, steps: Any = None
) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0 and start < -x.shape[axis]:  # ONNX starts at the first, where Python is empty
            start = 0
        is_open = isinstance(end, int) and end * step > 0 and abs(end) >= 2**62
        x = along(x, axis, slice(start, None if is_open else end, step))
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
    elif sum(split) != length:
        raise ShapeError(f"The parts {split} do not add up to {length}.")
    edges = itertools.pairwise([0, *itertools.accumulate(split)])
    return [along(x, axis, slice(*pair)) for pair in edges]


@rule("Pad", host="pads axes")
def pad(
    x: Tensor, pads: list[int], value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Tensor:
    require_among("mode", mode, ("constant", "edge", "reflect", "wrap"))
    widths, kept, half = [(0, 0)] * x.ndim, [slice(None)] * x.ndim, len(pads) // 2
    for axis, before, after in zip(as_axes(axes, x.ndim), pads[:half], pads[half:], strict=True):
        widths[axis] = max(before, 0), max(after, 0)
        kept[axis] = slice(max(-before, 0), min(after, 0) or None)
    if mode != "constant":
        return sg.pad(x[tuple(kept)], widths, mode)
    padded: Tensor = sg.pad(x, widths)
    if value is not None:
        is_inside = sg.pad(sg.ones(x.shape, dtype=sg.bool), widths)
        padded = sg.where(is_inside, padded, value.reshape(()))
    return padded[tuple(kept)]  # last, since a negative pad may take more than `x` has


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
    count = max(math.ceil((limit - start) / delta), 0)
    return sg.astype(sg.arange(count).astype(like.computed_as) * delta + start, like)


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
