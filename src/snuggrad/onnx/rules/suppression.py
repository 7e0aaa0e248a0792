"""Non-maximum suppression, for all images and classes at once.

The boxes above the score threshold are gathered first, since they are usually few. Then each step
of a loop picks the best box that is left in every class, and drops those that overlap it.
"""

from __future__ import annotations

from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import ShapeError
from snuggrad.core.index import high
from snuggrad.frontend.base.sizes import as_size, as_sizes
from snuggrad.onnx.rules.counted import where_true
from snuggrad.onnx.symbolic import greatest, least
from snuggrad.onnx.table import require_among, rule
from snuggrad.onnx.values import Counted


@rule("NonMaxSuppression", host="limit")
def suppress(
    boxes: Tensor,
    scores: Tensor,
    limit: Any = None,  # of boxes for each class
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Counted | Tensor:
    require_among("center_point_box", center_point_box, (0, 1))
    if scores.ndim != 3 or as_sizes(boxes.shape) != (*as_sizes(scores.shape[::2]), 4):
        raise ShapeError(f"Boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}.")
    limit = greatest((limit[0] if isinstance(limit, list) else limit or 0), 0)
    if not high(as_size(limit * scores.size)):
        return sg.zeros((0, 3), dtype=sg.int64)
    passes = scores == scores if score_threshold is None else scores > score_threshold.reshape(())
    overlap = sg.zeros(()) if iou_threshold is None else iou_threshold.reshape(())
    ends = sg.cumulative_sum(passes, axis=2, dtype=sg.int32)

    def select(count: Any, boxes: Tensor, scores: Tensor, overlap: Tensor, ends: Tensor) -> Counted:
        places, is_left = _candidates(ends, count)
        images = sg.arange(scores.shape[0])[:, None, None]
        corners = _corners(boxes, center_point_box)[:, images, places]
        scores = sg.take_along_axis(scores, places, axis=2)
        picks = _greedy(corners, scores, is_left, overlap, places, least(limit, count))
        return where_true(picks >= 0, _selected, picks)

    # At least one, so that no axis is empty.
    count = sg.maximum(sg.max(ends[..., -1]), 1).astype(sg.int64)
    saved = boxes, scores, overlap, ends
    return Counted(count, high(as_size(scores.shape[2])), saved, select, " candidates", least=1)


def _candidates(ends: Tensor, count: Any) -> tuple[Tensor, Tensor]:
    """For each class, the positions of its first `count` candidates, and which of them exist."""
    ranks, length = sg.arange(count), ends.shape[2]
    # With a step between the classes, one search serves them all.
    rows = sg.arange(ends.shape[0] * ends.shape[1]).reshape(*ends.shape[:2], 1)
    steps = rows * (length + 1)
    found = sg.searchsorted((ends + steps).reshape(-1), ranks + steps, side="right")
    return sg.minimum(found - rows * length, length - 1), ranks < ends[..., -1:]


def _corners(boxes: Tensor, is_centred: int) -> Tensor:
    """The two lower coordinates and the two upper ones, along the first axis."""
    boxes = sg.moveaxis(boxes, 2, 0)
    a, b = boxes[:2], boxes[2:]
    return sg.concat([a - b / 2, a + b / 2] if is_centred else [sg.minimum(a, b), sg.maximum(a, b)])


def _greedy(
    corners: Tensor, scores: Tensor, is_left: Tensor, overlap: Tensor, places: Tensor, most: Any
) -> Tensor:
    """The `places` that are picked in each class, best first, and then -1."""
    ranks, turns = sg.arange(scores.shape[2]), sg.arange(most)

    def step(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        turn, is_left, picks = state
        top = sg.max(sg.where(is_left, scores, -float("inf")), axis=2, keepdims=True)
        last = scores.shape[2] - 1
        best = sg.min(sg.where(is_left & (scores == top), ranks, last), axis=2, keepdims=True)
        box = sg.take_along_axis(corners, best[None], axis=3)
        is_picked = (turns == turn) & sg.any(is_left, axis=2, keepdims=True)
        picks = sg.where(is_picked, sg.take_along_axis(places, best, axis=2), picks)
        return turn + 1, is_left & (ranks != best) & ~_overlaps(corners, box, overlap), picks

    none = sg.full((*scores.shape[:2], most), -1, dtype=sg.int64)
    start = sg.zeros((), dtype=sg.int64), is_left, none
    picks: Tensor = sg.while_loop(lambda x: (x[0] < most) & sg.any(x[1]), step, start)[2]
    return picks


def _overlaps(a: Tensor, b: Tensor, threshold: Tensor) -> Tensor:
    """Whether the intersection over the union is above `threshold`."""
    height, width = (sg.minimum(a[n + 2], b[n + 2]) - sg.maximum(a[n], b[n]) for n in (0, 1))
    own, other = ((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b))
    common = height * width
    return (height > 0) & (width > 0) & (common / (own + other - common) > threshold)


def _selected(flat: Tensor, picks: Tensor) -> Tensor:
    _, classes, most = picks.shape
    row = flat // most
    return sg.stack([row // classes, row % classes, picks.reshape(-1)[flat]], axis=1)
