"""The cost model that decides which candidates are worth compiling.

It is a Gaussian process over the positions of a family's knobs, fitted to the times so far. So it
needs no formula for any family or device, and it knows how little it knows of a config.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from snuggrad.generators.config import Config

REACH = 3.0  # the steps of one knob over which times stop being alike
NOISE = 0.02  # the share of the variance that no knob explains
WORST = 1.0  # in the logarithm of time over the best; how much worse still says little
STEP_COST = 0.02  # for each step from the best config, since most steps lead downhill
Floats = NDArray[np.float64]


def most_promising(
    candidates: Sequence[Config],
    times: Mapping[Config, float],
    count: int,
    pending: Sequence[Config] = (),
) -> list[Config]:
    """Those that may well be fastest, and that are unlike each other and the `pending` ones."""
    configs, known = [*times, *pending, *candidates], len(times)
    least = min(times.values())
    costs = np.array([min(math.log(x / least), WORST) for x in times.values()])
    places, families = _places(configs), np.array([hash(type(x)) for x in configs])
    spread, best = max(float(costs.std()), 0.15), int(costs.argmin())
    mean = np.full(len(configs), costs.mean())
    variance = np.ones(len(configs))
    distance = np.abs(places - places[best]).sum(1) * (families == families[best])
    is_open = np.arange(len(configs)) >= known + len(pending)
    total = known + len(pending) + min(count, len(candidates))
    factors, chosen = np.zeros((total, len(configs))), []
    for step in range(total):
        if (at := step) >= known + len(pending):
            hope = mean - spread * np.sqrt(np.maximum(variance, 0)) + STEP_COST * distance
            at = int(np.where(is_open, hope, np.inf).argmin())
            is_open[at] = False
            chosen.append(configs[at])
        # One row of a Cholesky factor. `einsum` wakes no BLAS threads, which would spoil timing.
        prior = _likeness(places, at, len(configs[at].CHOICES)) * (families == families[at])
        scale = math.sqrt(max(variance[at], 0) + NOISE)
        row = (prior - np.einsum("s,sc->c", factors[:step, at], factors[:step])) / scale
        if step < known:
            mean += row * (costs[at] - mean[at]) / scale
        variance -= row * row
        factors[step] = row
    return chosen


def _places(configs: Sequence[Config]) -> Floats:
    """Each knob's position among its values. A switch counts as a long step."""
    places = np.zeros((len(configs), max(len(x.CHOICES) for x in configs)))
    for place, config in zip(places, configs, strict=True):
        for n, (knob, values) in enumerate(config.CHOICES.items()):
            place[n] = values.index(getattr(config, knob)) * (2 if len(values) == 2 else 1)
    return places


def _likeness(places: Floats, at: int, knobs: int) -> Floats:
    """Half of a knob's effect is taken to be its own, and half to depend on all the others."""
    steps = np.abs(places[:, :knobs] - places[at, :knobs]) / REACH
    likeness: Floats = np.exp(-steps).mean(1) / 2 + np.exp(-steps.sum(1) / 2) / 2
    return likeness
