"""The planner never reuses what is live: under any budget or cap, with dead memory poisoned."""

import dataclasses
import functools
import math

import numpy as np
import pytest
from helpers import assert_close, plan_of, sample
from programs import random_inputs, random_program

import snuggrad as sg
from snuggrad.core.errors import VerificationError
from snuggrad.engine.executable import make_executable
from snuggrad.engine.pipeline import plan_graph
from snuggrad.graph.node import Graph
from snuggrad.graph.walk import topological
from snuggrad.planning.check import check_plan
from snuggrad.planning.plan import Home
from snuggrad.planning.split import split
from snuggrad.runtime.registry import get_device


class Poisoning:
    """A replay that overwrites, before each kernel, every byte that the plan calls dead."""

    def __init__(self, plan, device, launches):
        self.plan, self.device = plan, device
        self.replays = [type(device).record(device, [launch]) for launch in launches]

    def run(self):
        arenas = self.device.arenas(self.plan.arenas)
        for step, replay in enumerate(self.replays):
            live = [x for x in self.plan.storages if x.lifetime.lower < step < x.lifetime.upper]
            for number, (arena, size) in enumerate(zip(arenas, self.plan.arenas, strict=True)):
                before, after = np.empty(size, np.uint8), np.full(size, 0xFF, np.uint8)
                self.device.copy_out(arena, before)
                for storage in (x for x in live if x.place.arena == number):
                    span = slice(storage.place.at, storage.place.at + storage.lifetime.size)
                    after[span] = before[span]
                self.device.copy_in(arena, after)
            replay.run()


def run_poisoned(function, arrays, room=math.inf, **limits):
    """The results and then the inputs after one call, and its plan."""
    device, tensors = get_device(), [sg.asarray(x) for x in arrays]
    trace, arguments = sg.jit(function)._trace(tuple(tensors), {})
    graph = trace.graph
    plan = plan_graph(graph, dataclasses.replace(device.target, **limits), room)
    trace.executable = make_executable(graph, device, 0, plan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(device), "record", functools.partial(Poisoning, plan, device))
        results = trace.replay(arguments.tensors, [], {})
    return [x.numpy() for x in (*results, *tensors)], plan


def expected_of(function, arrays):
    with sg.config(device="reference"):
        tensors = [sg.asarray(x) for x in arrays]
        return [x.numpy() for x in (*function(*tensors), *tensors)]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def program_of(seed):
    return functools.partial(random_program, seed, steps=24), random_inputs(seed)


def seeds_for(device, count):
    return range(1 if device == "opencl" else count)


def test_planning_on_and_off_give_the_same_bits(compiled):
    for seed in seeds_for(compiled, 25):
        planned, plan = run_poisoned(*program_of(seed))
        with sg.config(plan_memory=False):
            plain, unplanned = run_poisoned(*program_of(seed))
        assert_same(planned, plain)
        assert_same(planned, expected_of(*program_of(seed)))
        assert plan.lower_bound_bytes <= plan.arena_bytes <= plan.unshared_bytes
        assert unplanned.arena_bytes == unplanned.unshared_bytes


def test_the_least_budget_gives_the_same_values(fast_device):
    if fast_device == "reference":
        pytest.skip("it has no plans")
    plans = []
    for seed in range(100, 150):
        function, arrays = program_of(seed)
        graph = sg.jit(function)._trace(tuple(map(sg.asarray, arrays)), {})[0].graph
        target = get_device().target
        least = plan_graph(graph, target, 0).arena_bytes
        if least < plan_graph(graph, target).arena_bytes:
            results, plan = run_poisoned(function, arrays, least)
            assert plan.arena_bytes <= least
            assert_same(results, expected_of(function, arrays))
            plans.append(plan)
    assert any(plan.repeats for plan in plans) and any(plan.slices > 1 for plan in plans)


@pytest.mark.parametrize("large", [1, 20, 100])
def test_any_split_keeps_the_values(large):
    """On the reference device, so that many programs can be tried."""
    split_count = 0
    for seed in range(150):
        function, arrays = program_of(seed)
        with sg.config(device="reference"):
            tensors = [sg.asarray(x) for x in arrays]
            trace, _ = sg.jit(function)._trace(tuple(tensors), {})
            if parts := split(trace.graph.outputs, large, 4, is_deep=seed % 2):
                assert set(parts.stored) <= set(topological(parts.outputs))
                graph = Graph(tuple(parts.outputs), trace.graph.state)
                trace.executable = make_executable(graph, get_device(), 0)
                results = [x.numpy() for x in (*trace.replay(tensors, [], {}), *tensors)]
                assert_same(results, expected_of(function, arrays))
                split_count += 1
    assert split_count > 5


def there_and_back(x, w):
    """Like a training step, it needs each layer's value again on the way back."""
    saved = []
    for _ in range(12):
        saved.append(x := sg.tanh(x @ w))
    for value in reversed(saved):
        x = (x * value) @ w
    return [x]


def test_recomputing_gives_the_same_bits(compiled):
    arrays = sample(31, 32), sample(32, 32) / 4
    expected, whole = run_poisoned(there_and_back, arrays)
    results, plan = run_poisoned(there_and_back, arrays, whole.arena_bytes // 2)
    assert plan.arena_bytes <= whole.arena_bytes // 2
    assert plan.slices == 1 and 0 < plan.repeats <= 12
    assert_same(results, expected)


def test_a_cap_on_buffers_makes_several_arenas(compiled):
    arrays = sample(31, 32), sample(32, 32) / 4
    results, plan = run_poisoned(there_and_back, arrays, max_buffer_bytes=16_384)
    assert len(plan.arenas) >= 3 and max(plan.arenas) <= 16_384
    assert_same(results, run_poisoned(there_and_back, arrays)[0])


def test_a_temporary_over_the_cap_is_split(compiled):
    def function(x, w):
        return [sg.tanh(x @ w) @ w.T]

    arrays = sample(64, 8), sample(8, 256)
    results, plan = run_poisoned(function, arrays, max_buffer_bytes=20_000)
    assert plan.slices > 1 and max(plan.arenas) <= 20_000
    assert_close(results[0], expected_of(function, arrays)[0])


def test_branches_are_finished_one_at_a_time():
    def function(x, *weights):
        wide = [x @ w for w in weights]
        return [y.max(0) for y in wide], [y.T @ x for y in wide]

    weights = [sg.asarray(sample(8, 256, seed=n)) for n in range(6)]
    plan = plan_of(function, sg.asarray(sample(128, 8)), *weights)
    assert plan.arena_bytes < 2 * 128 * 256 * 4


def test_the_checker_catches_unsound_plans():
    plan = plan_of(there_and_back, sg.asarray(sample(31, 32)), sg.asarray(sample(32, 32)))
    check_plan(plan, [])
    piled = {
        node: place._replace(at=0) if place.home is Home.ARENA else place
        for node, place in plan.places.items()
    }
    first = plan.calls[0]
    for change, complaint in [
        ({"places": piled}, "overwrites its own operand"),
        ({"calls": plan.calls[1:]}, "not there"),
        ({"calls": plan.calls[:-1]}, "output is lost"),
        ({"arenas": (plan.arena_bytes - 64,)}, "too small"),
        ({"places": {**plan.places, first.writes[0]: plan.places[first.reads[0]]}}, "an input"),
    ]:
        with pytest.raises(VerificationError, match=complaint):
            check_plan(dataclasses.replace(plan, **change), [])
