"""Convolution, pooling and resampling."""

from __future__ import annotations

import functools
from typing import Any

from snuggrad.nn.functional.interpolation import resized
from snuggrad.nn.functional.pooling import largest_in
from snuggrad.pytorch.rules.common import F, Rule, binary, widely, xp

_RANKS = 1, 2, 3
_SMOOTH = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def _convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    extra: Any,
    groups: int,
) -> Any:
    rank = weight.ndim - 2
    stride, padding, dilation, extra = map(_sizes, (stride, padding, dilation, extra))
    if is_transposed:
        transposed = getattr(F, f"conv_transpose{rank}d")
        return transposed(x, weight, bias, stride, padding, extra, groups, dilation)
    return getattr(F, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


def _sizes(sizes: Any) -> Any:
    """One size stands for all axes, and none for the default."""
    return sizes[0] if len(sizes) == 1 else sizes or None


def _max_pool(rank: int, has_indices: bool) -> Rule:
    return lambda x, size, step, pad, dilation, ceil: getattr(F, f"max_pool{rank}d")(
        x, *map(_sizes, (size, step, pad, dilation)), ceil, has_indices
    )


def _avg_pool(pool: Rule) -> Rule:
    return lambda x, size, step, pad, ceil, counts_pad, divisor: pool(
        x, *map(_sizes, (size, step, pad)), ceil, counts_pad, divisor
    )


def _fractional_cells(axis: int, size: int, count: int, offsets: Any, x: Any, _fill: float) -> Any:
    """Windows at nearly even steps, which `offsets` shifts for each image and channel."""
    last, offsets = x.shape[axis] - size, offsets[..., None]
    step = xp.asarray(last, dtype=offsets.dtype) / max(count - 1, 1)
    places = xp.arange(count)
    starts = xp.trunc((places + offsets) * step) - xp.trunc(offsets * step)
    starts = xp.where(places == count - 1, last, starts.astype(xp.int64))
    places = (starts[..., None] + xp.arange(size)).reshape(*offsets.shape[:-1], count * size)
    before, after = [1] * (axis + 1 - places.ndim), [1] * (x.ndim - axis - 1)
    cells = xp.take_along_axis(
        x, places.reshape(*offsets.shape[:-1], *before, count * size, *after), axis
    )
    return cells.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])


def _fractional_max_pool(x: Any, sizes: Any, counts: Any, samples: Any) -> Any:
    rank = len(sizes)
    samples = widely(samples.detach())[: x.shape[0]] if x.ndim == rank + 2 else samples.detach()[0]
    samples = samples[..., ::-1] if rank == 2 else samples  # only 2-D names the last axis first
    steps = [
        (axis, functools.partial(_fractional_cells, axis, sizes[n], counts[n], samples[..., n]))
        for n, axis in enumerate(range(x.ndim - rank, x.ndim))
    ]
    return largest_in(x, steps[::-1], return_indices=True)


def _grid_sample(x: Any, grid: Any, mode: int, padding: int, aligns: bool) -> Any:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return F.grid_sample(x, grid, modes[mode], paddings[padding], aligns)


def _resizing(name: str, rank: int, mode: str, antialias: bool = False) -> dict[str, Rule]:
    """One overload takes a size or factors. The other takes a size, and may have factors too."""

    def either(x: Any, size: Any, aligns: Any, factors: Any) -> Any:
        return F.interpolate(x, size, factors, mode, aligns, antialias=antialias)

    def both(x: Any, size: Any, aligns: Any, *factors: Any) -> Any:
        steps = [1 / f if f and f > 0 else None for f in factors[:rank]]
        return resized(x, size, steps, mode, aligns, antialias)

    if mode in _SMOOTH:
        return {
            f"{name}.vec": either,
            name: lambda x, size, aligns, a, b=None, c=None: both(x, size, aligns, a, b, c),
        }
    return {
        f"{name}.vec": lambda x, size, factors: either(x, size, None, factors),
        name: lambda x, size, a, b=None, c=None: both(x, size, None, a, b, c),
    }


_RESIZINGS = [
    *((f"upsample_nearest{rank}d", rank, "nearest", False) for rank in _RANKS),
    *((f"_upsample_nearest_exact{rank}d", rank, "nearest-exact", False) for rank in _RANKS),
    *((f"upsample_{mode}{rank}d", rank, mode, False) for mode, rank in _SMOOTH.items()),
    *((f"_upsample_{mode}2d_aa", 2, mode, True) for mode in ("bilinear", "bicubic")),
]

RULES: dict[str, Rule] = {
    "convolution": _convolution,
    **{f"max_pool{rank}d": _max_pool(rank, False) for rank in _RANKS},
    **{f"max_pool{rank}d_with_indices": _max_pool(rank, True) for rank in _RANKS},
    "avg_pool2d": _avg_pool(F.avg_pool2d),
    "avg_pool3d": _avg_pool(F.avg_pool3d),
    "adaptive_avg_pool2d _adaptive_avg_pool2d": binary(F.adaptive_avg_pool2d),
    "adaptive_avg_pool3d _adaptive_avg_pool3d": binary(F.adaptive_avg_pool3d),
    "adaptive_max_pool2d": lambda x, size: F.adaptive_max_pool2d(x, size, True),
    "adaptive_max_pool3d": lambda x, size: F.adaptive_max_pool3d(x, size, True),
    "fractional_max_pool2d fractional_max_pool3d": _fractional_max_pool,
    **{name: rule for row in _RESIZINGS for name, rule in _resizing(*row).items()},
    "grid_sampler grid_sampler_2d grid_sampler_3d": _grid_sample,
    "affine_grid_generator": F.affine_grid,
}
