"""What a container allows, as Linux's files tell it."""

import os
import sys
import threading
import time
from unittest.mock import Mock

import pytest

from snuggrad.core import system
from snuggrad.core.named_targets import NAMED
from snuggrad.runtime import kernels
from snuggrad.runtime.device import Loaded
from snuggrad.search import builders

if sys.platform != "linux":
    pytest.skip("not Linux", allow_module_level=True)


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
    assert system.usable_cores(system_with(tmp_path, {"proc/self/cgroup": groups})) == cores


def test_memory_limits_come_from_every_group_above(tmp_path):
    files = {"a/memory.max": 2000, "a/b/memory.max": "max", "memory/c/memory.limit_in_bytes": 3000}
    system_with(tmp_path / "sys/fs/cgroup", files)
    system_with(tmp_path, {"proc/self/cgroup": "4:memory:/c\n0::/a/b"})
    assert system.usable_memory(tmp_path) == 2000
    (tmp_path / "sys/fs/cgroup/a/memory.max").unlink()
    assert system.usable_memory(tmp_path) == 3000


def test_threads_of_one_core_share_its_cache(tmp_path):
    files = {"index2/size": "2048K", "index2/level": 2, "index2/shared_cpu_map": "0001,00000001"}
    files |= {"index3/size": "32768K", "index3/level": 3}
    system_with(tmp_path / "sys/devices/system/cpu/cpu0/cache", files)
    assert system.cache_bytes(tmp_path) == (1 << 20, 32 << 20)


def test_a_system_that_says_nothing_has_no_limits(tmp_path):
    assert system.usable_cores(tmp_path) >= 1
    assert system.usable_memory(tmp_path) == system.physical_memory()
    assert min(system.cache_bytes(tmp_path)) > 0


def test_a_quota_limits_the_compile_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    system_with(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "300000 100000"})
    monkeypatch.setattr(system.usable_cores, "__defaults__", (tmp_path,))
    assert builders.Builders(NAMED["h100"], shares_cores=False).count == 2

    threads = set()

    def compile(source):
        threads.add(threading.get_ident())
        time.sleep(0.01)
        return Loaded(None, bytes)

    device = Mock(compiles_in_parallel=True, compile=compile, compiler="")
    kernels.load_kernels(device, [Mock(text="") for _ in range(12)])
    assert len(threads) <= 3
