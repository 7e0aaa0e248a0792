"""The CPU's threads: how many there are, and how they behave when idle or crowded."""

import os
import threading

import numpy as np
import pytest
from helpers import assert_close, run_python, sample

import snuggrad as sg
from snuggrad.runtime.cpu import machine

needs_affinity = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="not Linux")


def system_with(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        (
            "4:memory:/a\n3:cpu,cpuacct:/docker/a",  # a container sees only its own group
            {"cpu,cpuacct/cpu.cfs_quota_us": 400000, "cpu,cpuacct/cpu.cfs_period_us": 100000},
            4,
        ),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    system_with(tmp_path / "sys/fs/cgroup", files)
    assert machine.usable_cores(system_with(tmp_path, {"proc/self/cgroup": groups})) == cores


def test_memory_limits_come_from_every_group_above(tmp_path):
    files = {"a/memory.max": 2000, "a/b/memory.max": "max", "memory/c/memory.limit_in_bytes": 3000}
    system_with(tmp_path / "sys/fs/cgroup", files)
    system_with(tmp_path, {"proc/self/cgroup": "4:memory:/c\n0::/a/b"})
    assert sorted(machine.memory_limits(tmp_path)) == [2000, 3000]


def test_threads_of_one_core_share_its_cache(tmp_path):
    files = {"index2/size": "2048K", "index2/level": 2, "index2/shared_cpu_map": "0001,00000001"}
    files |= {"index3/size": "32768K", "index3/level": 3}
    system_with(tmp_path / "sys/devices/system/cpu/cpu0/cache", files)
    assert machine.cache_bytes(tmp_path) == (1 << 20, 32 << 20)


def test_a_system_that_says_nothing_has_no_limits(tmp_path):
    assert machine.usable_cores(tmp_path) >= 1
    assert machine.memory_limits(tmp_path) == []
    assert min(machine.cache_bytes(tmp_path)) > 0


@needs_affinity
def test_one_allowed_core_means_no_workers():
    code = """
    import os, threading
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import snuggrad as sg
    x = sg.ones((256, 256), device="cpu").copy()
    print((x @ x).sum().item(), threading.active_count())
    """
    assert run_python(code).stdout.split() == [str(256.0**3), "1"]


def test_workers_start_for_large_kernels_only_and_then_sleep():
    code = """
    import threading, time, numpy as np, snuggrad as sg
    sg.set_defaults(device="cpu", threads=4)
    workers = lambda: [x for x in threading.enumerate() if x.name == "snuggrad"]
    square = sg.jit(lambda x: x @ x + 1)
    square(np.ones((16, 16), np.float32))
    assert not workers()
    square(np.ones((512, 512), np.float32))
    assert len(workers()) == 3
    spent = lambda: [time.clock_gettime(time.pthread_getcpuclockid(x.ident)) for x in workers()]
    for _ in range(300):
        before = spent()
        time.sleep(0.2)
        if spent() == before:
            break
    else:
        raise AssertionError("the workers never sleep")
    """
    run_python(code)


def test_far_more_threads_than_cores_give_the_same():
    a, b = sample(301, 200), sample(200, 333)
    with sg.config(device="cpu", threads=24):
        chain = sg.jit(lambda a, b: (a @ b).tanh() @ b.T)
        results = [chain(a, b).numpy() for _ in range(20)]
    assert_close(results[0], np.tanh(a @ b) @ b.T, 1e-4)
    assert all(np.array_equal(x, results[0]) for x in results)


@needs_affinity
def test_workers_keep_off_the_core_of_the_caller():
    allowed, square = os.sched_getaffinity(0), sample(256, 256)
    with sg.config(device="cpu", threads=2):
        sg.realize(sg.asarray(square) @ sg.asarray(square))
    masks = [
        os.sched_getaffinity(x.native_id) for x in threading.enumerate() if x.name == "snuggrad"
    ]
    assert masks
    assert all(mask <= allowed and len(mask) == max(len(allowed) - 1, 1) for mask in masks)
    assert os.sched_getaffinity(0) == allowed
