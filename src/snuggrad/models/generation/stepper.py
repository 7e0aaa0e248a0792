"""Calls the programs on one sequence directly, with no scheduler, for tuning and for checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import snuggrad as sg
from snuggrad.models.generation.programs import Programs
from snuggrad.models.generation.sizing import Run, bounds_for
from snuggrad.models.kv_cache import PAGE, pages_for

if TYPE_CHECKING:
    from snuggrad.models.decoder import Decoder


class Stepper:
    def __init__(self, model: Decoder, length: int, tune: float = 0) -> None:
        """Its programs are those that `generate` builds for so many tokens, where memory allows."""
        self.programs = Programs(model, bounds_for(model, [Run(length, 0)], 1), tune)
        self._pages = range(pages_for(length))
        shape = model.pool_shape(len(self._pages))
        self._pool = sg.zeros(shape, dtype=model.dtype, device=model.device)
        self._table = self.programs.upload([self._pages], np.int32)

    def prefill(self, ids: Sequence[int]) -> None:
        """From the first position on."""
        start = 0
        while start < len(ids):
            end = min(start + self.programs.chunk_for(len(ids) - start), len(ids))
            self.programs.prefill(
                ids[start:end], self._pages[: pages_for(end)], self._pool, len(ids) - 1
            )
            start = end

    def arguments(self, token: int, position: int) -> tuple[Any, ...]:
        """For `programs.decode`."""
        return self.programs.upload([token]), position, position // PAGE, self._table, self._pool

    def logits(self, token: int, position: int) -> sg.Tensor:
        """Of (1, vocabulary), for the token that follows this one."""
        return self.programs.decode(*self.arguments(token, position))
