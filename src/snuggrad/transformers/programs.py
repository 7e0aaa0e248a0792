"""Keeps a trainer's compiled functions, and finds the one for a batch or makes it."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.frontend.jit.function import Jitted
from snuggrad.transformers.guards import of_module
from snuggrad.transformers.shapes import History, accepts, survey
from snuggrad.transformers.tracing import Batch, Step, Traced
from snuggrad.transformers.weights import Weights

MAX_PROGRAMS = 32
QUIET_TRACES = 8  # of one function, after which it warns


@dataclass(frozen=True)
class Data:
    """Where batches come from."""

    dataset: Any
    rows: int


@dataclass
class Program:
    kind: Hashable
    traced: Traced
    function: Jitted[..., Any]
    is_compiled: bool = False


class Programs:
    """Those for `function(model, *arguments)` of PyTorch. `wrap` makes a program of its trace."""

    def __init__(
        self,
        trainer: Any,
        weights: Weights,
        function: Callable[..., Any],
        wrap: Callable[[Traced], Jitted[..., Any]],
    ) -> None:
        self._trainer, self._weights, self._function, self._wrap = trainer, weights, function, wrap
        self._programs: collections.deque[Program] = collections.deque(maxlen=MAX_PROGRAMS)
        self._histories: dict[Hashable, History] = collections.defaultdict(History)
        self._traces = 0

    def find(self, batch: Batch, data: Data) -> Program:
        modules, cause = of_module(Step(self._trainer)), "the batch's sizes, keys or numbers"
        for program in self._programs:
            if program.kind == batch.kind and accepts(program.traced.spec, batch.shapes):
                if not (changes := program.traced.changes(modules, self._weights)):
                    return program
                cause = f"the Trainer's {', '.join(changes)}"
        traced = self._traced(batch, data)
        self._programs.appendleft(Program(batch.kind, traced, self._wrap(traced)))
        self._traces += 1
        if self._traces == QUIET_TRACES:
            warnings.warn(
                f"The Trainer has traced the model {QUIET_TRACES} times, for changes in {cause}. "
                "That is slow. Keep a number that changes in a buffer of the model.",
                stacklevel=2,
            )
        return self._programs[0]

    def _traced(self, batch: Batch, data: Data) -> Traced:
        sizes = survey(data.dataset)
        surveyed = {
            (n, axis): sizes.get((key, axis), set())
            for n, key in enumerate(batch.keys)
            for axis in range(len(batch.shapes[n]))
        }
        refusal = None
        for spec in self._histories[batch.kind].candidates(batch.shapes, surveyed, data.rows):
            try:
                traced = Traced(self._trainer, self._function, batch, spec, self._weights)
            except InputError as error:
                if spec == tuple(batch.shapes):
                    raise
                refusal = str(error)
                continue
            if refusal and spec == tuple(batch.shapes):
                warnings.warn(
                    "This model cannot be traced for all lengths at once, so each shape of a batch "
                    f"is compiled. Pad to a few lengths, with pad_to_multiple_of.\n{refusal}",
                    stacklevel=2,
                )
            return traced
        raise AssertionError("the last candidate has fixed sizes")
