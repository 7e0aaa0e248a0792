"""Sums, means and maxima of bags of embeddings."""

from __future__ import annotations

from snuggrad.core.errors import InputError, ShapeError
from snuggrad.core.operators import Op
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.ops.gather_scatter import combined
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.functional.dense import check_ids, checked_ids, embedding
from snuggrad.nn.functional.precision import widened


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the rows of `weight` that each bag of ids names.

    A bag is a row of `input` or, of a vector, the part from one of `offsets` to the next. The id
    `padding_idx` does not count, and an empty bag gives zeros.
    """
    if mode not in ("sum", "mean", "max"):
        raise InputError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}.")
    ids = input.reshape(-1)
    bags, count = bags_of(input, offsets, include_last_offset)
    rows = widened(embedding(ids, weight, padding_idx))
    if padding_idx is not None:
        bags = xp.where(ids == padding_idx % len(weight), count, bags)
    if per_sample_weights is not None:
        if mode != "sum" or per_sample_weights.shape != input.shape:
            raise InputError(f"per_sample_weights needs mode='sum' and the shape {input.shape}.")
        rows = rows * per_sample_weights.reshape(-1)[:, None]
    zeros = xp.zeros((count + 1, rows.shape[1]), dtype=rows.dtype, device=rows.device)
    if mode == "max":
        rows = xp.where(_is_first_largest(rows.detach(), bags, zeros), rows, 0)
    result = xp.index_add(zeros, 0, bags, rows)
    if mode == "mean":
        result = result / xp.maximum(xp.index_add(zeros[:, :1], 0, bags, 1), 1)
    return result[:count].astype(weight.dtype)


def bags_of(input: Tensor, offsets: Tensor | None, has_end: bool) -> tuple[Tensor, int]:
    """The bag of each id, and the number of bags. That number is also the bag of ids in none."""
    if input.ndim == 2 and offsets is None:
        return xp.repeat(
            xp.arange(input.shape[0], device=input.device), input.shape[1]
        ), input.shape[0]
    if input.ndim != 1 or offsets is None or offsets.ndim != 1:
        raise ShapeError("embedding_bag takes a matrix of ids, or vectors of ids and of offsets.")
    check_ids(offsets, "embedding_bag")
    is_wrong = xp.any(offsets[:1] != 0) | xp.any(xp.diff(offsets) < 0)
    starts = checked_ids(xp.where(is_wrong, -1, offsets), input.size + 1)
    bags = xp.searchsorted(starts, xp.arange(input.size, device=input.device), side="right") - 1
    return bags, offsets.size - has_end


def _is_first_largest(rows: Tensor, bags: Tensor, like: Tensor) -> Tensor:
    best = combined(Op.MAXIMUM, xp.full_like(like, rows.dtype.lowest), [bags], rows)
    order = xp.arange(rows.shape[0], device=rows.device)[:, None]
    places = xp.where((rows == best[bags]) | xp.isnan(rows), order, rows.shape[0])
    first = combined(Op.MINIMUM, xp.full_like(like, rows.shape[0], dtype=xp.int64), [bags], places)
    return first[bags] == order
