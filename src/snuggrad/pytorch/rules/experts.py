"""The grouped matrix product of a mixture of experts, as one batched product of fixed shape."""

from __future__ import annotations

from typing import Any

from snuggrad.core.errors import ShapeError
from snuggrad.core.index import high
from snuggrad.frontend.base.sizes import as_size
from snuggrad.pytorch.rules.common import Rule, xp


def _grouped_mm(x: Any, weights: Any, ends: Any) -> Any:
    """The rows of `x` up to `ends[0]` times `weights[0]`, the next times `weights[1]`, and so on.

    Each group is padded to whole tiles of the mean group's size. However the rows are routed, that
    makes at most two tiles for each expert, so it is at most twice the work of the exact product.
    """
    if (x.ndim, weights.ndim) != (2, 3):
        raise ShapeError("A grouped product is supported only of a matrix by a stack of them.")
    rows, experts = x.shape[0], weights.shape[0]
    tile, tiles = (rows - 1) // experts + 1, min(high(as_size(rows)), 2 * experts)
    ends = ends.astype(xp.int64)
    starts = xp.pad(ends[:-1], (1, 0))
    counts = (ends - starts + (tile - 1)) // tile
    first_tiles = (last_tiles := xp.cumulative_sum(counts)) - counts
    shifts = first_tiles * tile - starts  # from a row's place to its place among the tiles

    owners = xp.minimum(xp.searchsorted(last_tiles, xp.arange(tiles), side="right"), experts - 1)
    sources = (xp.arange(tiles) * tile - shifts[owners])[:, None] + xp.arange(tile)
    is_real = sources < ends[owners][:, None]
    padded = xp.where(is_real[..., None], x[xp.where(is_real, sources, 0)], 0)
    products = padded @ weights[owners]

    groups = xp.searchsorted(ends, places := xp.arange(rows), side="right")
    is_routed = groups < experts
    places = xp.where(is_routed, places + shifts[xp.minimum(groups, experts - 1)], 0)
    return xp.where(is_routed[:, None], products[places // tile, places % tile], 0)


RULES: dict[str, Rule] = {"_grouped_mm transformers.grouped_mm_fallback": _grouped_mm}
