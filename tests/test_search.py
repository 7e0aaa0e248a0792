"""The search, with real faults in its candidates."""

import contextlib
import dataclasses
import time

import pytest
from helpers import plan_of, run_python, sample

from snuggrad.generators.families import default_configs, generate
from snuggrad.runtime.registry import get_device
from snuggrad.search import beam, results
from snuggrad.search.worker import Worker

SCRIPT = """
    import sys, numpy as np, snuggrad as sg
    print("started")
    a = np.random.default_rng(0).standard_normal((96, 96), np.float32)
    x, w = (sg.asarray(data, device=sys.argv[1]) for data in (a, np.zeros_like(a)))

    @sg.jit(tune=20)
    def step(x, w):
        w += x @ x

    step(x, w)
    np.testing.assert_allclose(w.numpy(), a @ a, atol=1e-3)
    print(sg.counters().candidates_timed, sg.counters().compiles)
"""


def test_a_search_spares_state_and_the_next_process_reuses_it(compiled, disk_cache):
    first, second = (run_python(SCRIPT, compiled).stdout.split() for _ in range(2))
    assert first[0] == "started"
    assert len(first) == 3, "a script with no main guard must run once"
    assert int(first[1]) > 1
    assert second == ["started", "0", "0"]


@pytest.fixture
def kernel():
    return plan_of(lambda x: x.sin() * 2, sample(1 << 16)).calls[0].kernel


def search_with(kernel, monkeypatch, spoil, seconds=20):
    """Start from a slow config, and let `spoil` change the source of the first other candidate."""
    target = get_device().target
    slow = dataclasses.replace(default_configs(kernel, target)[0], lanes=1, tasks=2)
    victim = next(slow.neighbours(kernel, target))

    def generate_spoiled(kernel, config, target):
        source = generate(kernel, config, target)
        return spoil(source) if config == victim else source

    monkeypatch.setattr(beam, "generate", generate_spoiled)
    monkeypatch.setattr(beam, "PATIENCE", 1)
    with contextlib.closing(Worker(get_device())) as worker:
        search = beam.Search(kernel, [slow], worker, is_cold=False)
        winner = search.run(*[time.monotonic() + seconds] * 2)
    assert victim not in search.times
    assert winner in search.times
    return search


def with_body(body):
    def spoil(source):
        text = f"define void @{source.name}(ptr %buffers, i64 %group, ptr %scratch) {{\n{body}\n}}"
        return dataclasses.replace(source, text=text)

    return spoil


FAULTS = {
    "writes nothing": with_body("ret void"),
    "does not build": with_body("nonsense"),
    "crashes": with_body("store volatile i64 1, ptr inttoptr (i64 8 to ptr)\nret void"),
    "hangs": with_body("br label %again\nagain:\nbr label %again"),
    "writes half": lambda source: dataclasses.replace(source, groups=source.groups // 2),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_candidate_costs_only_itself(kernel, monkeypatch, fault):
    assert len(search_with(kernel, monkeypatch, FAULTS[fault]).times) > 2


def test_stored_configs_are_validated(kernel, disk_cache):
    target = get_device().target
    config = dataclasses.replace(default_configs(kernel, target)[0], lanes=2)
    results.store_config(kernel, target, config)
    assert results.stored_config(kernel, target) == config
    assert results.stored_config(kernel, dataclasses.replace(target, name="other")) is None
    results.store_config(kernel, target, dataclasses.replace(config, lanes=3))
    assert results.stored_config(kernel, target) is None
