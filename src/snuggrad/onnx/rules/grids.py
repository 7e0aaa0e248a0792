"""Sampling at the places that a grid holds."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad import Tensor
from snuggrad.nn import functional as F
from snuggrad.onnx.table import require_among, rule

_MODES = {"linear": "bilinear", "cubic": "bicubic"}  # opset 20 renamed them


@rule("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    require_among("rank", x.ndim, (3, 4, 5))
    if mode != "nearest":
        require_among("a float input", x.dtype.is_float, [True])
    return F.grid_sample(x, grid, _MODES.get(mode, mode), padding_mode, bool(align_corners))


@rule("AffineGrid", host="size")
def affine_grid(theta: Tensor, size: Sequence[int], *, align_corners: int = 0) -> Tensor:
    return F.affine_grid(theta, size, bool(align_corners))
