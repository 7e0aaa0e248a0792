"""The KV cache, as a model's layers see it."""

from __future__ import annotations

from dataclasses import dataclass

import snuggrad as sg


@dataclass(frozen=True)
class Cache:
    stored: sg.Tensor  # by layer: keys and values, by head, position and feature
    position: int  # how many tokens it holds

    def positions(self, count: int) -> sg.Tensor:
        return sg.arange(self.position, self.position + count, device=self.stored.device)

    def extended(self, layer: int, pairs: sg.Tensor) -> tuple[sg.Tensor, sg.Tensor]:
        """Appends keys and values, and returns all of them."""
        end = self.position + pairs.shape[-2]
        self.stored[layer, :, :, self.position : end] = pairs
        return self.stored[layer, 0, :, :end], self.stored[layer, 1, :, :end]
