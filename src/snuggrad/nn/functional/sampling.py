"""Sampling images at the places that a grid holds, as in spatial transformers and optical flow."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.context import require
from snuggrad.frontend.base.sizes import as_size
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.functional.interpolation import cubic_weight
from snuggrad.nn.functional.precision import widened

_MODES = ("bilinear", "nearest", "bicubic")
_PADDING_MODES = ("zeros", "border", "reflection")
_FAR = 4  # this many elements outside the image, no tap reaches it

_Tap = tuple[Tensor, Tensor | None]  # a position along one axis as a whole float, and its weight


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """`input` of (batch, channels, *space), at the places in `grid` of (batch, *places, axes).

    A place names the last axis first, as in (x, y), and runs from -1 to 1 across the image. Those
    are its outer edges or, with `align_corners`, the centres of its outermost elements.
    """
    _check(input, grid, mode, padding_mode)
    image = xp.moveaxis(input if mode == "nearest" else widened(input), 1, -1)
    rank, aligns = input.ndim - 2, bool(align_corners)
    batch = xp.arange(input.shape[0], device=input.device).reshape(input.shape[0], *[1] * rank)

    def along(axis: int) -> list[_Tap]:
        size = xp.full((), image.shape[1 + axis], dtype=places.dtype, device=grid.device)
        return _taps(places[..., rank - 1 - axis] + 1, size, mode, padding_mode, aligns)

    def blended(chosen: tuple[Tensor, ...]) -> Tensor:
        """Along the axes for which no position has been chosen yet."""
        if len(chosen) == rank:
            return _looked_up(image, batch, chosen, padding_mode == "zeros")
        terms = [(blended((*chosen, at)), weight) for at, weight in taps[len(chosen)]]
        weighted = (x if weight is None else x * weight[..., None] for x, weight in terms)
        return functools.reduce(operator.add, weighted)

    places = widened(grid)
    taps = [along(axis) for axis in range(rank)]
    return xp.moveaxis(blended(()), -1, 1).astype(input.dtype)


def _check(input: Tensor, grid: Tensor, mode: str, padding_mode: str) -> None:
    for name, value, known in (
        ("mode", mode, _MODES),
        ("padding_mode", padding_mode, _PADDING_MODES),
    ):
        if value not in known:
            raise InputError(f"{name} must be one of {', '.join(known)}, not {value!r}.")
    rank = input.ndim - 2
    if rank not in (1, 2, 3):
        raise ShapeError(f"grid_sample takes 1 to 3 spatial axes, not the shape {input.shape}.")
    if grid.ndim != input.ndim or grid.shape[0] != input.shape[0] or grid.shape[-1] != rank:
        raise ShapeError(
            f"An input of shape {input.shape} needs a grid of {input.ndim} axes, the first of size "
            f"{input.shape[0]} and the last of size {rank}, not the shape {grid.shape}."
        )
    for size in input.shape[2:]:
        require(as_size(size) - 1, lambda: ShapeError(f"The image of {input.shape} is empty."))


def _taps(place: Tensor, size: Tensor, mode: str, padding_mode: str, aligns: bool) -> list[_Tap]:
    """`place` runs from 0 to 2 across an axis of this `size`."""
    at = place * (size - 1) / 2 if aligns else (place * size - 1) / 2
    if padding_mode != "reflection":
        at = at.clip(-_FAR, size + _FAR)  # so that an infinite place has finite weights
    if mode == "bicubic":  # each tap is padded, where the other modes pad the place
        first = at.detach().floor()
        return [
            (
                _padded(first + n, size, padding_mode, aligns),
                cubic_weight(at - first - n if n <= 0 else first + n - at, is_near=n in (0, 1)),
            )
            for n in (-1, 0, 1, 2)
        ]
    at = _padded(at, size, padding_mode, aligns)
    if mode == "nearest":
        return [(at.detach().round(), None)]
    first = at.detach().floor()
    return [(first, first + 1 - at), (first + 1, at - first)]


def _padded(at: Tensor, size: Tensor, padding_mode: str, aligns: bool) -> Tensor:
    """The position in the image that stands for `at`. On the border it has no gradient."""
    if padding_mode == "zeros":
        return at
    if padding_mode == "reflection":
        margin, span = (0, xp.maximum(size - 1, 1)) if aligns else (0.5, size)
        turned = (at + margin).abs() % (2 * span)
        at = xp.where(turned < span, turned, 2 * span - turned) - margin
    return xp.where(at <= 0, 0, xp.where(at >= size - 1, size - 1, at))


def _looked_up(image: Tensor, batch: Tensor, places: Sequence[Tensor], zeroes: bool) -> Tensor:
    """The channels at whole positions. The indices are clamped, so `jit` needs no check."""
    pairs = [(at, size - 1) for at, size in zip(places, image.shape[1:], strict=False)]
    indices = (xp.minimum(xp.maximum(at.astype(xp.int32), 0), last) for at, last in pairs)
    values = image[batch, *indices]
    if not zeroes:
        return values
    is_inside = functools.reduce(operator.and_, [(at >= 0) & (at <= last) for at, last in pairs])
    return xp.where(
        is_inside[..., None], values, xp.zeros((), dtype=image.dtype, device=image.device)
    )


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that maps a result of this `size` by the matrices `theta`.

    They are (batch, 2, 3) for a `size` of (batch, channels, height, width), or (batch, 3, 4).
    """
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise ShapeError(
            "affine_grid takes matrices of (batch, 2, 3) with 4 sizes, or of (batch, 3, 4) with 5, "
            f"not of {theta.shape} with {tuple(size)}."
        )
    columns = widened(theta).reshape(size[0], *[1] * rank, rank, rank + 1)
    grid = columns[..., rank]
    for axis, count in enumerate(reversed(size[2:])):
        line = 2 * xp.arange(count, device=theta.device).astype(grid.dtype) - (count - 1)
        gaps = xp.full((), count - bool(align_corners), dtype=grid.dtype, device=theta.device)
        line = (line / xp.maximum(gaps, 1)).reshape(count, *[1] * (axis + 1))
        grid = grid + line * columns[..., axis]
    return grid.astype(theta.dtype)
