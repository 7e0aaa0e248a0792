"""Measuring a machine's rates. No test here depends on how fast it is."""

import dataclasses
import os

import pytest

import snuggrad as sg
from snuggrad.core.rates import nominal_rates
from snuggrad.runtime.registry import get_device
from snuggrad.search import rates
from snuggrad.search.rates import rates_of

DISK = {"disk_read", "disk_write", "cached_read", "cached_write"}
BUS = {"upload", "download", "duplex"}
KERNELS = {"launch_seconds", "memory", "read", "float32", "half", "host"}


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(rates, "_known", {})
    monkeypatch.setattr(rates, "_is_busy", lambda: True)
    with sg.config(cache=False):
        yield


@pytest.fixture
def taken(monkeypatch):
    """The sizes that the cpu device is asked for."""
    sizes, device = [], get_device("cpu")
    allocate = device.allocate
    monkeypatch.setattr(device, "allocate", lambda n: sizes.append(n) or allocate(n))
    return sizes


def measured(found, device="cpu"):
    nominal = nominal_rates(get_device(device).target)
    return {name for name, x in vars(found).items() if x != getattr(nominal, name)}


def test_a_device_is_measured_once_within_its_limit(disk_cache, tmp_path, taken, monkeypatch):
    device, before = get_device("cpu"), sg.memory.stats("cpu")
    monkeypatch.setattr(device.allocator, "limit", before.used_bytes + before.cached_bytes + 20e6)
    # Rates that no machine has, so that none is measured to be nominal by chance.
    odd = dataclasses.replace(nominal_rates(device.target), **dict.fromkeys(BUS | DISK, 1.0))
    monkeypatch.setattr(rates, "nominal_rates", lambda target: odd)
    (folder := tmp_path / "scratch").mkdir()
    found = rates_of(device, folder / "not yet made")
    unmeasured = {"launch_seconds"} | (set() if hasattr(os, "posix_fadvise") else {"disk_read"})
    assert all(getattr(found, name) > 1e6 for name in (KERNELS | BUS | DISK) - unmeasured)
    assert 0 < found.launch_seconds < 1
    assert found.target == device.target
    assert 0 < max(taken) <= 10e6
    assert sg.memory.stats("cpu").peak_bytes == before.peak_bytes
    assert not list(folder.iterdir())
    taken.clear()
    rates._known.clear()
    assert rates_of(device, folder) == found, "the next process reads the disk cache"
    assert not taken
    assert rates_of(device).disk_write == 1


def test_a_new_process_measures_again_if_it_can_do_better(disk_cache, monkeypatch):
    def measure(nbytes):
        return {"memory": nbytes}

    def given(megabytes):
        return rates._remembered("key", measure, megabytes * 10**6)["memory"] / 1e6

    assert (given(8), given(100)) == (8, 8)
    for megabytes, expected in [(12, 8), (16, 16), (0, 16)]:
        rates._known.clear()
        assert given(megabytes) == expected
    monkeypatch.setattr(rates, "_is_busy", lambda: False)
    for megabytes, expected in [(15, 16), (17, 17), (18, 17)]:
        rates._known.clear()
        assert given(megabytes) == expected


def test_what_cannot_be_measured_is_nominal(taken, tmp_path):
    with sg.config(deterministic=True):
        assert not measured(rates_of(get_device("cpu"), tmp_path))
    for name in ("meta", "reference"):
        assert not measured(rates_of(get_device(name), tmp_path), name)
    (tmp_path / "file").touch()
    assert not measured(rates_of(get_device("cpu"), tmp_path / "file" / "inside", room=1e6))
    assert not taken


def test_a_driver_that_has_no_memory_gives_nominal_rates(monkeypatch):
    def refuse(nbytes):
        raise MemoryError

    monkeypatch.setattr(get_device("cpu"), "allocate", refuse)
    assert not measured(rates_of(get_device("cpu")))


def test_the_probes_run_on_every_device(fast_device):
    found = measured(rates_of(get_device(), room=32e6), fast_device)
    assert not found if fast_device == "reference" else found >= {"float32", "duplex"}
