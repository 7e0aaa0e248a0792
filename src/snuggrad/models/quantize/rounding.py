"""Quantises float weights to our own kinds, int8 and int4, with no calibration data."""

from __future__ import annotations

import snuggrad as sg
from snuggrad.models.quantize.kinds import KINDS

REFITS = 3  # rounds that fit an int4 group's scale and minimum to its codes


def quantized_parts(weight: sg.Tensor, kind: str) -> dict[str, sg.Tensor]:
    """`weight` is (..., outputs, inputs). Its rows are padded to whole groups."""
    size = KINDS[kind].group
    padding = [*[(0, 0)] * (weight.ndim - 1), (0, -weight.shape[-1] % size)]
    groups = sg.pad(weight.astype(sg.float32), padding).reshape(*weight.shape[:-1], -1, size)
    if kind == "int8":
        scales = abs(groups).max(-1, keepdims=True) / 127
        return {"codes": _codes(groups, scales, -127, 127).astype(sg.int8), "scales": scales}
    minimum = groups.min(-1, keepdims=True)
    scale = (groups.max(-1, keepdims=True) - minimum) / 15
    for _ in range(REFITS):
        scale, minimum = _fitted(_codes(groups - minimum, scale, 0, 15), groups)
    scales, minimums = scale.astype(sg.bfloat16), minimum.astype(sg.bfloat16)
    codes = _codes(groups - minimums, scales, 0, 15).astype(sg.uint8)
    codes = codes[..., : size // 2] | codes[..., size // 2 :] << 4
    return {"codes": codes, "scales": scales, "leasts": minimums}


def _fitted(codes: sg.Tensor, groups: sg.Tensor) -> tuple[sg.Tensor, sg.Tensor]:
    """The scale and the minimum that fit these codes best, by least squares."""
    middle = codes.mean(-1, keepdims=True)
    spread = ((codes - middle) ** 2).sum(-1, keepdims=True)
    scale = ((codes - middle) * groups).sum(-1, keepdims=True) / sg.maximum(spread, 0.5)
    return scale, groups.mean(-1, keepdims=True) - scale * middle


def _codes(values: sg.Tensor, scales: sg.Tensor, lowest: int, highest: int) -> sg.Tensor:
    """The nearest codes. A scale that is NaN still gives NaN when they are dequantised."""
    return sg.clip(sg.round(sg.where(scales > 0, values / scales, 0)), lowest, highest)
