"""RoiAlign: each bin of each region is pooled from a grid of bilinear samples."""

from __future__ import annotations

from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import InputError
from snuggrad.onnx.table import require_among, rule
from snuggrad.onnx.values import Counted

_USUAL_SAMPLES = 64  # along a bin. More take another program.


def _taps(
    start: Tensor, step: Tensor, counts: Tensor, bins: int, most: Any, length: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis: the two pixels of each sample, their weights, and whether it is used.

    Each has the axes (region, bin, sample and pixel).
    """
    start, step, counts = (x[:, None, None, None] for x in (start, step, counts))
    sample, side = sg.arange(most)[:, None].astype(step.dtype), sg.arange(2)
    last = sg.full((), length - 1, dtype=sg.int64)
    at = start + sg.arange(bins)[:, None, None].astype(step.dtype) * step
    at = at + (sample + 0.5) * step / sg.maximum(counts, 1)
    is_used, end = sample < counts, last.astype(at.dtype)
    is_inside = is_used & (at >= -1) & (at <= end + 1)
    at = sg.where(is_inside, sg.minimum(sg.maximum(at, 0), end), 0)
    fraction = at - sg.floor(at)
    pixels = sg.minimum(at.astype(sg.int64) + side, last)
    weights = sg.where(is_inside, sg.where(side == 1, fraction, 1 - fraction), 0)
    shape = (at.shape[0], bins, 2 * most)
    is_used = sg.broadcast_to(is_used, pixels.shape)
    return pixels.reshape(shape), weights.reshape(shape), is_used.reshape(shape)


@rule("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Any:
    """Without a `sampling_ratio`, the largest region decides how many samples the kernel takes."""
    kinds = "half_pixel", "output_half_pixel"
    require_among("coordinate_transformation_mode", coordinate_transformation_mode, kinds)
    require_among("mode", mode, ("avg", "max"))
    bins, is_centred = (output_width, output_height), coordinate_transformation_mode == kinds[0]
    if min(bins) < 1 or sampling_ratio < 0:
        raise InputError(f"It cannot pool to {bins[::-1]} with {sampling_ratio} samples.")
    corners = regions.astype(regions.dtype.computed_as) * spatial_scale - 0.5 * is_centred
    starts, sizes = corners[:, :2], corners[:, 2:] - corners[:, :2]
    steps = (sizes if is_centred else sg.maximum(sizes, 1)) / sg.asarray(bins, dtype=sizes.dtype)
    counts = sg.full_like(steps, sampling_ratio) if sampling_ratio else sg.ceil(steps)

    def pooled(
        most: Any, x: Tensor, images: Tensor, starts: Tensor, steps: Tensor, counts: Tensor
    ) -> Tensor:
        across, down = (
            _taps(starts[:, n], steps[:, n], counts[:, n], bins[n], most, x.shape[3 - n])
            for n in (0, 1)
        )
        columns, across_weights, is_across = (a[:, None, :, None, :] for a in across)
        rows, down_weights, is_down = (a[:, :, None, :, None] for a in down)
        pixels = sg.moveaxis(x, 1, -1)[images.reshape(-1, 1, 1, 1, 1), rows, columns]
        terms = pixels.astype(steps.dtype) * (down_weights * across_weights)[..., None]
        samples = sg.prod(sg.maximum(counts, 0), axis=1).reshape(-1, 1, 1, 1)
        if mode == "avg":
            y = terms.sum((3, 4)) / sg.maximum(samples, 1)
        else:  # as ONNX defines it: the largest weighted pixel, and not the largest sample
            y = sg.where((is_down & is_across)[..., None], terms, -sg.inf).max((3, 4))
        return sg.moveaxis(sg.where(samples > 0, y, 0), -1, 1).astype(x.dtype)

    saved = x, images, starts, steps, counts
    if sampling_ratio:
        return pooled(sampling_ratio, *saved)
    finite = sg.where(counts < 2**31, counts, 0).reshape(-1)
    most = sg.pad(finite, [(0, 1)], constant_values=1).max().astype(sg.int64)
    return Counted(most, _USUAL_SAMPLES, saved, pooled, " samples")


@rule("RoiAlign", attributes="mode output_height output_width sampling_ratio spatial_scale")
def roi_align_from_corners(x: Tensor, regions: Tensor, images: Tensor, **attributes: Any) -> Any:
    attributes["coordinate_transformation_mode"] = "output_half_pixel"
    return roi_align(x, regions, images, **attributes)
