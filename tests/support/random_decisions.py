"""Takes autotuning's decisions at random, and for far smaller tensors than a search would."""

import contextlib
import random
from unittest import mock

from snuggrad.core.decisions import Decisions
from snuggrad.core.target import TunedTarget
from snuggrad.engine import pipeline
from snuggrad.fusion import fuse, layout, splits


class _Coin:
    def __init__(self, seed):
        self.seed = seed

    def get(self, key, default):
        rng = random.Random(f"{self.seed} {key}")
        return rng.random() < 0.5 if type(default) is bool else rng.choice([1, 2, 3, 4])


@contextlib.contextmanager
def random_decisions(seed):
    def plan(graph, target, room):
        return pipeline._plan(graph, TunedTarget.of(target, Decisions(_Coin(seed))), room)

    with (
        mock.patch.object(pipeline, "_default_plan", plan),
        mock.patch.object(fuse, "SMALL", 4),
        mock.patch.object(layout, "MIN_TRANSPOSED", 2),
        mock.patch.multiple(splits, SHORTEST_PART=2, ALIGNED=1),
    ):
        yield
