"""The search, with real faults in its candidates."""

import contextlib
import dataclasses
import functools
import math
import random
import time

import numpy as np
import pytest
import search_faults
from helpers import CUDA_TARGET, plan_of, run_python, sample

import snuggrad as sg
from snuggrad.core.activity import listening
from snuggrad.generators.elementwise.map import CpuMap
from snuggrad.generators.families import default_configs, generate
from snuggrad.runtime.registry import get_device
from snuggrad.search import beam, builders, results, trials, tune
from snuggrad.search.bench import Bench, reduced_grid
from snuggrad.search.cost_model import most_promising
from snuggrad.search.inputs import POISON, agree, arguments_of, scratch_data
from snuggrad.search.roofline import Probe, Roofline
from snuggrad.search.testbed import Testbed
from snuggrad.search.workload import Workload, workloads_of

SCRIPT = """
    import sys, numpy as np, snuggrad as sg
    from snuggrad.search import beam, tune
    print("started")
    beam.ROUND, beam.MIN_GAIN, tune.is_at_roofline = 1, 0.9, lambda trail: False
    w = sg.asarray(np.zeros((96, 3), np.float32), device=sys.argv[1])

    @sg.jit(tune=60)
    def step(w):
        w += 1

    with sg.config(tune_width=1):
        step(w)
    assert (w.numpy() == 1).all()
    print(sg.counters().candidates_timed, sg.counters().compiles)
"""


@pytest.mark.long("opencl")
def test_a_search_spares_state_and_the_next_process_reuses_it(compiled, disk_cache):
    first, second = (run_python(SCRIPT, compiled).stdout.split() for _ in range(2))
    assert first[0] == "started"
    assert len(first) == 3, "a script with no main guard must run once"
    assert int(first[1]) > 1
    assert second == ["started", "0", "0"]


def sine_plan(size=search_faults.SIZE):
    return plan_of(lambda x: x.sin() * 2, sample(size))


@pytest.fixture
def kernel():
    return sine_plan().calls[0].kernel


@pytest.fixture
def short(monkeypatch):
    """Searches end soon, and start from a default that is easy to beat."""

    def slow(kernel, target):
        default = default_configs(kernel, target)[0]
        return [dataclasses.replace(default, lanes=1)]

    monkeypatch.setattr(trials, "usable_defaults", slow)
    monkeypatch.setattr(beam, "ROUND", 1)
    monkeypatch.setattr(tune, "is_at_roofline", lambda history: False)
    with sg.config(tune_width=1):
        yield


@pytest.fixture(scope="module")
def testbeds():
    opened = functools.cache(
        lambda device: stack.enter_context(contextlib.closing(Testbed(device)))
    )
    with contextlib.ExitStack() as stack:
        yield opened


def search_with(fault, testbed, monkeypatch):
    """The victim is tried first, and but for its fault would beat the default."""
    plan = sine_plan()
    ((kernel, workload),) = workloads_of([plan], testbed.target).items()
    victim = default_configs(kernel, testbed.target)[0]
    victim = dataclasses.replace(victim, tasks=2) if testbed.target.is_cpu else victim
    spoiled = functools.partial(search_faults.build_spoiled, fault, victim)
    monkeypatch.setattr(builders, "build", spoiled)
    monkeypatch.setattr(beam, "MIN_GAIN", 0.3)
    search = beam.Search(
        trials.Trials(kernel, workload, testbed), beam.History(), lambda search: None
    )
    search.time_baseline(deadline := time.monotonic() + 100)
    winner = search.run(victim, [], 1, deadline, deadline)
    ratios = search.history.ratios
    assert winner != victim
    assert ratios[victim] == math.inf or not search.trials.is_right(victim, deadline)
    assert sum(x < math.inf for x in ratios.values()) > 2
    assert not testbed.target.is_cpu or any(x.lanes > 1 and ratios[x] < math.inf for x in ratios)
    assert search.trials.is_right(winner, deadline)


@pytest.mark.parametrize("fault", search_faults.FAULTS)
def test_a_bad_candidate_costs_only_itself(testbeds, short, monkeypatch, fault):
    search_with(fault, testbeds(get_device("cpu")), monkeypatch)


def test_a_coarse_clock_does_not_end_a_search(testbeds, monkeypatch):
    testbed, now = testbeds(get_device("cpu")), time.monotonic()
    ((kernel, workload),) = workloads_of([sine_plan()], testbed.target).items()
    monkeypatch.setattr(time, "monotonic", lambda: now)
    search = beam.Search(trials.Trials(kernel, workload, testbed), beam.History(), lambda _: None)
    search.time_baseline(now + 100)
    assert search.trials.sample_cost > 0


def test_an_illegal_access_on_a_gpu_costs_only_itself(compiled, short, monkeypatch):
    with contextlib.closing(Testbed(get_device())) as testbed:
        if testbed.builders.shares_cores:
            pytest.skip("needs a GPU")
        search_with("crashes", testbed, monkeypatch)


def test_workers_end_with_a_parent_that_is_killed():
    """The worker is left with the parent's output, which ends when both have gone."""
    code = """
        import os, subprocess, time
        from snuggrad.core.system import KILL_SIGNAL
        from snuggrad.search.worker import Worker
        start = subprocess.Popen
        subprocess.Popen = lambda *x, **options: start(*x, **options | {"stdout": 1})
        worker = Worker()
        worker.send(100, os.write, 1, b"running")
        worker.receive()
        worker.send(200, time.sleep, 200)
        os.kill(os.getpid(), KILL_SIGNAL)
    """
    assert run_python(code, check=False).stdout == "running"


def test_an_interrupted_search_resumes(testbeds, disk_cache, short, monkeypatch):
    plan, device, timed = sine_plan(), get_device(), []
    time_roughly = trials.Trials.time_roughly
    monkeypatch.setattr(
        trials.Trials, "time_roughly", lambda *x: timed.append(x[1]) or time_roughly(*x)
    )

    def interrupt(task, done, total):
        if timed and done < total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), listening(interrupt):
        tune.tune([plan], testbeds(device), 100)
    before = list(timed)
    (outcome,) = tune.tune([plan], testbeds(device), 100)
    assert before and set(before) <= outcome.history.ratios.keys()
    assert len(timed) == len(set(timed)) > len(before)
    assert results.stored_config(outcome.kernel, device.target) == outcome.config
    assert outcome.history.best_seconds < outcome.history.default_seconds
    count = sg.counters().candidates_timed
    assert tune.tune([plan], testbeds(device), 200) == [outcome], "it had run out of gains"
    assert sg.counters().candidates_timed == count


def test_a_kernel_at_the_roofline_is_not_searched(testbeds, monkeypatch):
    monkeypatch.setattr(trials.Trials, "time_default", lambda *_: [1e-3])
    monkeypatch.setattr(Testbed, "roofline", lambda *_: Roofline(0.97e-3, 1e15, 1e15))
    (outcome,) = tune.tune([sine_plan()], testbeds(get_device()), 100)
    assert (outcome.config, len(outcome.history.ratios)) == (None, 1)


def test_a_search_keeps_to_the_memory_limit_and_says_so():
    code = """
        import numpy as np, snuggrad as sg
        sg.memory.set_limit("30MB")
        x = sg.asarray(np.ones(3_000_000, np.float32))
        print(sg.jit(lambda x: x * 2, tune=60)(x).numpy()[0])
    """
    result = run_python(code)
    assert result.stdout == "2.0\n"
    assert "1 of 1 kernels could not be tuned on cpu: OutOfMemoryError" in result.stderr


def test_only_a_clear_lead_counts():
    noise = np.random.default_rng(0).uniform(1, 1.3, (400, 2, 21))
    assert sum(beam.clearly_beats(a, b) for a, b in noise) < 20
    assert all(beam.clearly_beats(0.7 * a, b) for a, b in noise)
    assert not beam.clearly_beats([0.99] * 21, [1] * 21)


def test_the_cost_model_ranks_better_than_chance(kernel):
    target, best = get_device().target, CpuMap(8, 16, 16, 32)

    def seconds(config):
        pairs = zip(dataclasses.astuple(config), dataclasses.astuple(best), strict=True)
        return 1 + 0.1 * sum(abs(math.log2(a / b)) for a, b in pairs)

    def reached(choose):
        times = {(start := CpuMap(1, 1, 256, 1)): seconds(start)}
        for _ in range(5):
            moves = dict.fromkeys(y for x in times for y in x.variants(kernel, target))
            times |= {x: seconds(x) for x in choose([y for y in moves if y not in times], times)}
        return min(times.values())

    by_chance = [reached(lambda moves, _, n=n: random.Random(n).sample(moves, 4)) for n in range(9)]
    assert reached(lambda moves, times: most_promising(moves, times, 4)) < sorted(by_chance)[1]


def test_the_nearest_shapes_give_the_seeds(kernel):
    target = get_device().target
    winners = [
        results.winner_of(sine_plan(1 << n).calls[0].kernel, target, CpuMap(lanes, 1, 1, 1))
        for n, lanes in ((4, 1), (15, 2), (18, 4), (11, 8))
    ]
    winners.append(dataclasses.replace(winners[1], device="another", knobs=winners[0].knobs))
    assert [x.lanes for x in results.seeds_for(kernel, target, winners)] == [2, 4, 8]


def test_stored_configs_are_validated_and_can_be_ignored(kernel, disk_cache):
    target = get_device().target
    config = dataclasses.replace(default_configs(kernel, target)[0], lanes=2)
    results.store_winner(results.winner_of(kernel, target, config))
    assert results.stored_config(kernel, target) == config
    assert results.stored_config(kernel, dataclasses.replace(target, name="other")) is None
    for setting in ({"use_tuned": False}, {"deterministic": True}, {"cache": False}):
        with sg.config(**setting):
            assert results.stored_config(kernel, target) is None
    results.store_winner(results.winner_of(kernel, target, dataclasses.replace(config, lanes=3)))
    assert results.stored_config(kernel, target) is None


def test_weights_are_cold_and_fresh_activations_warm():
    def layers(x, *weights):
        for w in weights:
            x = (x @ w).tanh()
        return x

    plan = plan_of(layers, sample(8, 256), *[sample(256, 256, seed=n) for n in range(8)])
    target, call = get_device().target, plan.calls[4]
    cold = {
        size: workloads_of([plan], dataclasses.replace(target, cache_bytes=size))[call.kernel]
        for size in (1 << 20, 4 << 20)
    }
    assert sorted(cold[1 << 20].cold_bytes) == [0, 0, 4 * 256 * 256]
    assert cold[4 << 20] == Workload(8, 2 * 8 * 256 * 256, (0, 0, 0))


def test_a_gather_is_charged_for_the_rows_that_it_reads():
    plan = plan_of(lambda table, ids: table[ids], sample(9000, 64), np.arange(10))
    (workload,) = workloads_of([plan], dataclasses.replace(CUDA_TARGET, cache_bytes=1)).values()
    assert sorted(workload.cold_bytes) == [80, 2560, 2560]


@pytest.mark.parametrize("size", [1 << 10, 1 << 19])
def test_cold_data_is_out_of_the_cache_before_each_launch(size, monkeypatch):
    device, kernel = get_device(), sine_plan(size).calls[0].kernel
    monkeypatch.setattr(device, "_target", dataclasses.replace(device.target, cache_bytes=1 << 20))
    bench = Bench(device, arguments_of(kernel, (4 * size, 0)), True, probe := Probe(device))
    source = generate(kernel, default_configs(kernel, device.target)[0], device.target)
    assert bench.measure(source, math.inf) > 0
    before, timed, _ = bench._samples[source, bench._share]
    inputs, outputs = timed.buffers.reshape(-1, 2).T
    assert len(set(outputs)) == 1
    if probe.flush in before:
        assert len(set(inputs)) == len(inputs)
    else:
        assert 4 * size * len(set(inputs)) >= probe.data.nbytes >= 2 << 20


def test_a_reduced_grid_is_whole_waves():
    with sg.config(threads=4):
        assert reduced_grid(1000, 0.01, get_device()) == (12, 1000 / 12)
        assert reduced_grid(9, 0.01, get_device()) == (4, 3)
        assert reduced_grid(3, 0.01, get_device()) == reduced_grid(3, 1, get_device()) == (3, 1)


def test_agreement_allows_rounding_and_nothing_more():
    a, b = sample(64, 512), sample(512, 64)
    *_, out = arguments_of(plan_of(sg.matmul, a, b).calls[0].kernel)
    right = (a @ b).ravel()
    assert agree((a[:, ::-1].copy() @ b[::-1].copy()).ravel(), right, out)
    for wrong in (np.nan, np.inf, POISON, right[5] + 0.1):
        assert not agree(np.where(np.arange(right.size) == 5, wrong, right).astype("f"), right, out)
    rounded = dataclasses.replace(out, tolerance=2e-2)
    assert not agree((a[:, 1:] @ b[1:]).ravel(), right, rounded), "one term is missing"


def test_scratch_indices_are_valid_and_sorted_runs_are_sorted():
    gather = plan_of(lambda table, ids: table[ids], sample(300, 4), np.zeros(5000, np.int64))
    ids = next(x for x in arguments_of(gather.calls[0].kernel) if x.dtype is sg.int64)
    assert np.unique(scratch_data(ids, np.random.default_rng(0))).tolist() == [*range(300)]
    device = get_device()
    for call in plan_of(sg.argsort, sample(3, 700)).calls:
        bench = Bench(device, arguments_of(call.kernel), False)
        default = default_configs(call.kernel, device.target)[0]
        for config in (default, dataclasses.replace(default, lanes=2, tasks=16)):
            assert bench.check(generate(call.kernel, config, device.target))


def test_a_winner_must_be_right_at_small_dynamic_sizes_too(testbeds, short, monkeypatch):
    testbed, dynamic = testbeds(get_device()), {"x": {0: sg.Dim("n", max=search_faults.SIZE)}}
    plan = plan_of(lambda x: x.sin() * 2, sample(64), dynamic=dynamic)
    ((kernel, workload),) = workloads_of([plan], testbed.target).items()
    victim = default_configs(kernel, testbed.target)[0]
    spoiled = functools.partial(search_faults.build_spoiled, "skips odd sizes", victim)
    monkeypatch.setattr(builders, "build", spoiled)
    search = beam.Search(
        trials.Trials(kernel, workload, testbed), beam.History(), lambda search: None
    )
    search.time_baseline(deadline := time.monotonic() + 100)
    assert search.run(victim, [], 1, time.monotonic(), deadline) == search.default
    assert search.history.ratios[victim] == math.inf
    assert search.trials.is_right(victim, deadline), "its fault does not show at the usual size"
