"""The autotuner's cost model, which decides which candidates are worth compiling.

This is Bayesian optimisation: a Gaussian process over the positions of a family's knobs, fitted to
the times so far. It needs no formula for any family or device, and it estimates its own uncertainty
about each config.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from snuggrad.generators.config import Config

LENGTH_SCALE = 3.0  # in steps of one knob
NOISE = 0.02  # the share of the variance that no knob explains
MAX_LOG_RATIO = 1.0  # log(time / best time) is clipped to this
STEP_COST = 0.02  # penalty for each step from the best config, since most steps are slower
Floats = NDArray[np.float64]


def most_promising(
    candidates: Sequence[Config],
    times: Mapping[Config, float],
    count: int,
    pending: Sequence[Config] = (),
) -> list[Config]:
    """The `count` candidates with the lowest lower confidence bound on their time.

    Each choice, like each `pending` config, lowers the variance near it, which keeps a batch
    diverse.
    """
    configs, known = [*times, *pending, *candidates], len(times)
    least = min(times.values())
    costs = np.array([min(math.log(x / least), MAX_LOG_RATIO) for x in times.values()])
    points, families = _coordinates(configs), np.array([hash(type(x)) for x in configs])
    spread, best = max(float(costs.std()), 0.15), int(costs.argmin())
    mean = np.full(len(configs), costs.mean())
    variance = np.ones(len(configs))
    distance = np.abs(points - points[best]).sum(1) * (families == families[best])
    is_open = np.arange(len(configs)) >= known + len(pending)
    total = known + len(pending) + min(count, len(candidates))
    factors, chosen = np.zeros((total, len(configs))), []
    for step in range(total):
        if (at := step) >= known + len(pending):
            bound = mean - spread * np.sqrt(np.maximum(variance, 0)) + STEP_COST * distance
            at = int(np.where(is_open, bound, np.inf).argmin())
            is_open[at] = False
            chosen.append(configs[at])
        # One row of a Cholesky factor. `einsum` wakes no BLAS threads, which would spoil timing.
        prior = _covariance(points, at, len(configs[at].CHOICES)) * (families == families[at])
        scale = math.sqrt(max(variance[at], 0) + NOISE)
        row = (prior - np.einsum("s,sc->c", factors[:step, at], factors[:step])) / scale
        if step < known:
            mean += row * (costs[at] - mean[at]) / scale
        variance -= row * row
        factors[step] = row
    return chosen


def _coordinates(configs: Sequence[Config]) -> Floats:
    """Each knob's position among its values. A knob with two values counts as two steps."""
    points = np.zeros((len(configs), max(len(x.CHOICES) for x in configs)))
    for point, config in zip(points, configs, strict=True):
        for n, (knob, values) in enumerate(config.CHOICES.items()):
            point[n] = values.index(getattr(config, knob)) * (2 if len(values) == 2 else 1)
    return points


def _covariance(points: Floats, at: int, knobs: int) -> Floats:
    """The covariance function: half additive over the knobs, and half their interaction."""
    steps = np.abs(points[:, :knobs] - points[at, :knobs]) / LENGTH_SCALE
    covariance: Floats = np.exp(-steps).mean(1) / 2 + np.exp(-steps.sum(1) / 2) / 2
    return covariance
