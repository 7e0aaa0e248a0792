"""The disk cache, with real damage, and the warm start that it gives."""

import dataclasses
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, plan_of, run_python, sample

import snuggrad as sg
from snuggrad.core.fingerprint import fingerprint
from snuggrad.engine import pipeline
from snuggrad.runtime.disk_cache import DiskCache
from snuggrad.runtime.registry import get_device

PROGRAM = """
    import sys, snuggrad as sg
    x = sg.asarray([1.0, 2.0], device=sys.argv[1])
    print((x * x).tolist(), sg.counters().compiles)
"""
COMPILED, LOADED = "[1.0, 4.0] 1\n", "[1.0, 4.0] 0\n"


@pytest.mark.long("opencl")
def test_binaries_are_reloaded_and_rebuilt_if_the_driver_rejects_them(compiled, disk_cache):
    assert run_python(PROGRAM, compiled).stdout == COMPILED
    assert run_python(PROGRAM, compiled).stdout == LOADED
    nonsense = """
    from snuggrad.runtime.disk_cache import DiskCache
    DiskCache.get = lambda self, key: b"a whole entry, but not a binary" * 9
    """
    assert run_python(nonsense + PROGRAM, compiled).stdout == COMPILED


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[::-1]])
def test_a_damaged_entry_is_a_miss(disk_cache, damage):
    cache = DiskCache("test", 1)
    cache.put("key", b"data")
    (path,) = (disk_cache / "test").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"data")
    assert (cache.get("key"), cache.get("other")) == (b"data", None)


def test_a_cache_that_cannot_be_written_is_only_slower(disk_cache):
    disk_cache.write_text("a file where the folder should be, which stops even root")
    assert run_python(PROGRAM, "cpu").stdout == COMPILED


def test_the_longest_unused_entries_go_first(disk_cache):
    cache = DiskCache("test", 1)
    with sg.config(cache_limit="3.5kB"):
        for age, key in enumerate("abc"):
            cache.put(key, bytes(1000))
            os.utime(cache._path(key), (age, age))
        cache.get("a")
        cache.put("d", bytes(1000))
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


def test_the_cache_keeps_to_its_limit(disk_cache):
    with sg.config(cache_limit="40kB"):
        for size in range(1, 16):
            (sg.asarray(sample(size)).sin() * 3).numpy()
            assert 0 < sum(x.stat().st_size for x in disk_cache.glob("*/*")) <= 40_000


def test_a_cache_that_is_off_is_neither_read_nor_written(disk_cache, monkeypatch):
    run_python(PROGRAM, "cpu")
    before = {x: x.stat().st_mtime_ns for x in disk_cache.glob("*/*")}
    monkeypatch.setenv("SNUGGRAD_CACHE", "0")
    assert run_python(PROGRAM, "cpu").stdout == COMPILED
    assert {x: x.stat().st_mtime_ns for x in disk_cache.glob("*/*")} == before


@pytest.mark.long
def test_eight_processes_share_a_cache_and_one_is_killed_as_it_writes(disk_cache):
    code = """
        import os, sys
        from snuggrad.runtime.disk_cache import DiskCache
        if sys.argv[1] == "0":
            os.replace = lambda *paths: os.kill(os.getpid(), 9)
        cache = DiskCache("test", 1)
        for turn in range(50):
            cache.put(str(turn % 5), bytes([turn % 5]) * 50_000)
            assert cache.get(str(turn % 5)) == bytes([turn % 5]) * 50_000
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    processes = [subprocess.Popen([*command, str(number)]) for number in range(8)]
    assert [process.wait(100) for process in processes] == [-9] + [0] * 7


TRAINING = """
    import sys, numpy as np, snuggrad as sg
    from snuggrad.engine import pipeline
    if sys.argv[1] == "warm":
        pipeline.fit_to_budget = sys.modules["snuggrad.generators.families"] = None
        unrelated = sg.asarray(np.ones(1000))
    w = sg.asarray(np.random.default_rng(0).standard_normal((9, 9), np.float32), requires_grad=True)

    @sg.jit(dynamic={"ids": {0: sg.Dim("batch", max=8)}})
    def step(ids):
        (sg.nn.functional.softmax(w[ids] @ w) ** 2).sum().backward()
        return w.grad * 2

    ids = sg.asarray([3, 1, 3])
    print(step.plan(ids).peak_bytes, (step(ids) + 1).tolist())
    print(sg.counters().compiles)
"""


def test_a_warm_start_neither_plans_nor_generates_nor_compiles(disk_cache):
    cold, warm = (run_python(TRAINING, how).stdout.splitlines() for how in ("cold", "warm"))
    assert warm == [cold[0], "0"]
    for path in disk_cache.glob("*/*"):
        path.write_bytes(path.read_bytes()[:-5])
    assert run_python(TRAINING, "cold").stdout.splitlines() == cold


def test_an_edit_to_the_library_is_never_answered_from_the_cache(disk_cache, tmp_path, monkeypatch):
    copy = shutil.copytree(Path(sg.__file__).parent, tmp_path / "library" / "snuggrad")
    monkeypatch.setenv("PYTHONPATH", str(copy.parent), prepend=os.pathsep)
    edit = f"""
    import snuggrad.engine.pipeline
    with open({str(copy / "engine" / "pipeline.py")!r}, "a") as file:
        file.write("\\nfit_to_budget = lambda *_: exit('planned by the new code')")
    """
    assert run_python(PROGRAM, "cpu").stdout == COMPILED
    run_python(edit + PROGRAM, "cpu")  # the old code runs, and must store nothing as the new
    assert "planned by the new code" in run_python(PROGRAM, "cpu", check=False).stderr


def test_programs_that_differ_slightly_share_no_entry(disk_cache):
    data = sample(6, 6)
    functions = [
        lambda x: x * 0.0,
        lambda x: x * -0.0,
        lambda x: x - x.T,
        lambda x: x.T - x,
        *(lambda x, axis=axis: x.sum(axis) for axis in (0, 1)),
        *(lambda x, start=start: x[start : start + 2] * 2 for start in (0, 1)),
    ]
    for function in functions * 2:
        result = sg.jit(function)(sg.asarray(data)).numpy()
        assert_close(result, function(data))
        assert (np.signbit(result) == np.signbit(function(data))).all()


def test_a_plan_is_kept_apart_by_bounds_target_room_and_settings(disk_cache, monkeypatch):
    made, plan = [], pipeline._plan
    monkeypatch.setattr(pipeline, "_plan", lambda *x: made.append(x) or plan(*x))

    def function(x):
        return ((x @ x.T).tanh() @ x).tanh() @ x.T

    def plans():
        x, target = sample(64, 64), get_device().target
        for most in (64, 128):
            yield plan_of(function, x, dynamic={"x": {0: sg.Dim("n", max=most)}})
        yield plan_of(function, x, target=dataclasses.replace(target, alignment=1 << 16))
        with sg.config(plan_memory=False):
            yield plan_of(function, x)
        graph = sg.jit(function)._trace((x,), {})[0].graph
        for room in (1e9, 2e9, 1):
            yield pipeline.plan_graph(graph, target, room)

    def outline(plan):
        return plan.arenas, [(x.kernel, *map(plan.places.get, x.writes)) for x in plan.calls]

    cold = [*map(outline, plans())]
    assert len(made) == len(cold) - 1, "only two rooms that are both ample give the same plan"
    assert [*map(outline, plans())] == cold
    assert len(made) == len(cold) - 1


def test_only_plain_data_has_a_fingerprint():
    assert fingerprint(1) not in (None, fingerprint(1.0), fingerprint(True))
    assert fingerprint(print) is fingerprint(object()) is fingerprint(np.ones(2)) is None
