"""`pad`, with PyTorch's arguments."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.tensor import Tensor

_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    """`pad` is (before, after) for the last axis, then the one before it. A negative one crops."""
    if mode not in _PADDINGS:
        raise InputError(f"mode must be one of {', '.join(_PADDINGS)}, not {mode!r}.")
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ShapeError(f"{pad} is not two numbers for each of some axes of {input.shape}.")
    pairs = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * input.ndim][: input.ndim][::-1]
    widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
    padded = xp.pad(input, widths, _PADDINGS[mode], constant_values=value)
    return padded[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)]
