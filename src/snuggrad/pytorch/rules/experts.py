"""The grouped matrix product of a mixture of experts."""

from __future__ import annotations

from typing import Any

from snuggrad.core.errors import ShapeError
from snuggrad.nn.functional.grouped import Tiles
from snuggrad.pytorch.rules.common import Rule, xp


def _grouped_mm(x: Any, weights: Any, ends: Any) -> Any:
    """The rows of `x` up to `ends[0]` times `weights[0]`, the next times `weights[1]`, and so on.

    Rows past the last end give zeros.
    """
    if (x.ndim, weights.ndim) != (2, 3):
        raise ShapeError("A grouped product is supported only of a matrix by a stack of them.")
    experts = weights.shape[0]
    groups = (ends.astype(xp.int64) <= xp.arange(x.shape[0])[:, None]).sum(-1, keepdims=True)
    is_routed, tiles = groups < experts, Tiles(xp.minimum(groups, experts - 1), experts)
    rows = tiles.dispatch(xp.where(is_routed, x, 0))
    products = tiles.multiply(rows, lambda own: own @ weights[tiles.owners])
    return xp.where(is_routed, tiles.collect(products)[:, 0], 0)


RULES: dict[str, Rule] = {"_grouped_mm transformers.grouped_mm_fallback": _grouped_mm}
