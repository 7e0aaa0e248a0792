"""The state of sampling that one sequence has on the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snuggrad.models.sampling.options import Sampling
from snuggrad.models.sampling.schema import Constraint


class Draws:
    """Its n-th token takes the n-th number of its own generator, whatever else is in the batch."""

    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], constraint: Constraint | None
    ) -> None:
        self.sampling, self.prompt, self.constraint = sampling, list(prompt), constraint
        self.reply: list[int] = []  # the tokens that have been read
        self.launched = 0  # the tokens that have been chosen, read or not
        self._random = np.random.default_rng(sampling.seed) if sampling.temperature else None
        self._uniforms = np.empty(0)

    @property
    def needs_host(self) -> bool:
        """Whether each token must be read before the next is chosen."""
        return self.constraint is not None

    def next_uniforms(self, count: int) -> NDArray[np.float64]:
        """The numbers for the next tokens. Only choosing those tokens uses them up."""
        if self._random is None:
            return np.zeros(count)
        if (end := self.launched + count) > len(self._uniforms):
            self._uniforms = np.append(self._uniforms, self._random.random(end))
        return self._uniforms[self.launched : end]
