"""The order in which a part of a packed matrix lies on its device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import snuggrad as sg


@dataclass(frozen=True)
class Panels:
    """Interleaves `width` rows, a `word` of each at a time, so that each lane gets one row.

    A `width` of 1 is the plain order. Padding rows are zeros.
    """

    shape: tuple[int, ...]  # plain: (..., rows, spans, length)
    width: int
    word: int

    @property
    def stored_shape(self) -> tuple[int, ...]:
        *stack, rows, spans, length = self.shape
        panels = (-(-rows // self.width), spans * length // self.word, self.width, self.word)
        return self.shape if self.width == 1 else (*stack, *panels)

    def stored(self, plain: Any) -> Any:
        """Of a tensor or an array, which may have fewer rows."""
        if self.width == 1:
            return plain
        xp: Any = sg if isinstance(plain, sg.Tensor) else np
        *stack, rows, _, _ = np.shape(plain)
        if missing := -rows % self.width:
            plain = xp.pad(plain, [*[(0, 0)] * len(stack), (0, missing), (0, 0), (0, 0)])
        shape = (*stack, (rows + missing) // self.width, self.width, -1, self.word)
        panels = xp.reshape(plain, shape).swapaxes(-3, -2)
        if xp is sg or self.word == 1 or panels.strides[-1] != panels.itemsize:
            return panels
        words = panels.view(f"u{self.word * panels.itemsize}")  # which are copied whole, so faster
        return np.ascontiguousarray(words).view(panels.dtype)

    def plain(self, stored: sg.Tensor) -> sg.Tensor:
        """A view. The axes before the matrix may be any."""
        if self.width == 1:
            return stored
        (*stack, panels, _, _, _), (rows, *row) = stored.shape, self.shape[-3:]
        padded = stored.swapaxes(-3, -2).reshape(*stack, panels * self.width, *row)
        return padded[..., :rows, :, :]
