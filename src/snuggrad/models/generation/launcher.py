"""Launches decoding steps, each of which takes its tokens from the last without the host."""

from __future__ import annotations

import numpy as np

import snuggrad as sg
from snuggrad.models.generation.programs import Programs
from snuggrad.models.generation.request import Request
from snuggrad.models.kv_cache import PAGE
from snuggrad.models.sampling import Choice, Sampler


class Launcher:
    """While the batch stays the same, it uploads only a block table that has grown."""

    def __init__(self, programs: Programs, sampler: Sampler) -> None:
        self._programs, self._sampler = programs, sampler
        self.forget()

    def forget(self) -> None:
        """For when a request leaves, since its last tokens may not have been taken."""
        self._batch: list[Request] = []
        self._widths: list[int] = []
        self._inputs: dict[str, sg.Tensor] = {}
        self._steps = 0  # since `starts` was uploaded

    def launch(self, batch: list[Request], steps: int, pool: sg.Tensor) -> list[Choice]:
        self._upload(batch)
        draws, choices = [request.draws for request in batch], []
        for step in range(steps):
            # The logits go at once, so the next step gets the same memory and patches no launch.
            choices.append(self._sampler.choose(self._logits(step, pool), draws))
            self._inputs["tokens"] = choices[-1].tokens
        self._steps += steps
        return choices

    def _upload(self, batch: list[Request]) -> None:
        upload, rows = self._programs.upload, [request.table.pages for request in batch]
        if batch != self._batch:
            self.forget()
            self._batch, self._inputs["tokens"] = batch, upload([x.ids[-1] for x in batch])
            if len(batch) > 1:
                self._inputs["starts"] = upload([x.table.length for x in batch])
        if (widths := list(map(len, rows))) != self._widths:
            padded = [row + row[-1:] * (max(widths) - len(row)) for row in rows]
            self._widths, self._inputs["table"] = widths, upload(padded, np.int32)

    def _logits(self, step: int, pool: sg.Tensor) -> sg.Tensor:
        programs, tokens, table = self._programs, self._inputs["tokens"], self._inputs["table"]
        if len(self._batch) > 1:
            starts = self._inputs["starts"]
            return programs.decode_batch(tokens, starts, self._steps + step, table, pool)
        own = self._batch[0].table
        position = own.length + step
        return programs.decode(tokens, position, own.pages[position // PAGE], table, pool)
