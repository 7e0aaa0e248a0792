"""Finding devices, staying within their limits, and the cache of their binaries."""

import dataclasses
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_close, run_python, sample

import snuggrad as sg
from snuggrad.core.errors import CompileError
from snuggrad.generators.families import Source
from snuggrad.runtime.disk_cache import DiskCache
from snuggrad.runtime.registry import get_device

MB = 10**6


@pytest.fixture
def shrink(compiled, monkeypatch):
    """Give the device smaller limits than it has."""
    device = get_device()
    sg.memory.release_cache()
    yield lambda **to: monkeypatch.setattr(
        device, "_target", dataclasses.replace(device._target, **to)
    )
    sg.memory.release_cache()


def test_names_that_are_not_devices(compiled):
    for name in ("gpu", "cpu:1", "opencl:x", ""):
        with pytest.raises(sg.SnuggradError, match="Unknown device"):
            sg.memory.stats(name)
    if compiled != "cpu":
        with pytest.raises(sg.SnuggradError, match=r"There is no .*:99\. This machine has"):
            sg.memory.stats(compiled.split(":")[0] + ":99")


def test_opencl_lists_each_device_once_with_gpus_first(monkeypatch):
    cl = pytest.importorskip("pyopencl")
    from snuggrad.runtime.opencl.device import _all_devices

    def platform(*devices):
        return SimpleNamespace(get_devices=lambda: devices or cl.Context([]))  # raises if empty

    cpu = SimpleNamespace(int_ptr=1, type=cl.device_type.CPU)
    gpus = [SimpleNamespace(int_ptr=n, type=cl.device_type.GPU) for n in (2, 3)]
    platforms = [platform(cpu), platform(), platform(*gpus), platform(*gpus)]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    assert _all_devices.__wrapped__() == [*gpus, cpu]


def test_a_failed_build_shows_the_log_and_the_source(compiled):
    with pytest.raises(CompileError, match=r"(?s)error.*this is not a kernel"):
        get_device().compile(Source("broken", "this is not a kernel", 1, 1, 0))


def test_small_work_groups(shrink, compiled):
    shrink(max_threads=min(32, get_device().target.max_threads))
    a = sample(70, 300)
    sums, product = sg.jit(lambda x: (x.sum(1), x @ x.T))(sg.asarray(a))
    assert_close(sums, a.sum(1))
    assert_close(product, a @ a.T)


def test_more_is_live_than_the_largest_buffer_holds(shrink):
    def chain(x):
        stages = [x]
        for _ in range(6):
            stages.append(sg.tanh(stages[-1] @ x))
        for stage in stages[-2::-1]:
            stages.append(sg.tanh(stages[-1] @ stage))
        return stages[-1]

    x = sg.asarray(sample(64, 64) / 4)
    expected = sg.jit(chain)(x).numpy()
    sg.memory.release_cache()
    shrink(max_buffer_bytes=40_000)
    np.testing.assert_array_equal(sg.jit(chain)(x).numpy(), expected)
    assert get_device().arena_bytes > 2 * 40_000
    with pytest.raises(sg.OutOfMemoryError, match=r"largest buffer.* 40\.00 kB"):
        sg.jit(lambda x: sg.concat([x, x, x]))(x)


def test_more_work_groups_than_a_second_grid_axis_allows(compiled):
    a = sample(70_000, 130, dtype=sg.int8)
    assert_close(sg.asarray(a).max(axis=1), a.max(axis=1))


def test_float64_on_a_device_without_it(shrink):
    shrink(has_float64=False)
    with pytest.raises(TypeError, match="has no float64"):
        sg.jit(lambda x: x + 1)(sg.asarray(np.ones(3)))


PROGRAM = """
    import sys, snuggrad as sg
    x = sg.asarray([1.0, 2.0], device=sys.argv[1])
    print((x * x).tolist(), sg.counters().compiles)
"""
COMPILED, LOADED = "[1.0, 4.0] 1\n", "[1.0, 4.0] 0\n"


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
    cache = DiskCache("test", MB)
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
    cache = DiskCache("test", most_bytes=3500)
    for age, key in enumerate("abcd"):
        cache.put(key, bytes(1000))
        os.utime(cache._path(key), (age, age))
    cache.get("a")
    cache.evict()
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


def test_eight_processes_share_a_cache_and_one_is_killed_as_it_writes(disk_cache):
    code = """
        import os, sys
        from snuggrad.runtime.disk_cache import DiskCache
        if sys.argv[1] == "0":
            os.replace = lambda *paths: os.kill(os.getpid(), 9)
        cache = DiskCache("test", 10**7)
        for turn in range(50):
            cache.put(str(turn % 5), bytes([turn % 5]) * 50_000)
            assert cache.get(str(turn % 5)) == bytes([turn % 5]) * 50_000
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    processes = [subprocess.Popen([*command, str(number)]) for number in range(8)]
    assert [process.wait(100) for process in processes] == [-9] + [0] * 7
