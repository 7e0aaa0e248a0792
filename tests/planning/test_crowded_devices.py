"""With no limit set, plans keep to what the driver and other programs leave of a device."""

import contextlib
import gc

import numpy as np
import pytest
from helpers import assert_close

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.runtime import capacity
from snuggrad.runtime.device import Device
from snuggrad.runtime.registry import get_device

MB = 1_000_000


def held_bytes(device):
    return device.allocator._held  # `stats` would wait for the lock that `allocate` runs under


@contextlib.contextmanager
def leaving(nbytes, is_told=True, headroom=None):
    """The driver has this much more to give. Gives the sizes that it has refused."""
    gc.collect()
    sg.memory.release_cache()
    device, stats, refused = get_device(), sg.memory.stats(), []
    allocate, most = device.allocate, stats.used_bytes + stats.cached_bytes + nbytes

    def scarce(nbytes):
        if held_bytes(device) + nbytes > most:
            refused.append(nbytes)
            raise MemoryError
        return allocate(nbytes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capacity, "HEADROOM", headroom or nbytes // 16)
        patch.setattr(capacity, "GRAIN", 4096)
        patch.setattr(device, "allocate", scarce)
        told = (lambda: most - held_bytes(device)) if is_told else (lambda: None)
        patch.setattr(device, "available_bytes", told)
        yield refused
    device.allocator.refused_total = float("inf")


def trainer(width, depth, rows, **options):
    sg.random.seed(0)
    model = nn.Sequential(*(x for _ in range(depth) for x in (nn.Linear(width, width), nn.Tanh())))
    optimizer = optim.AdamW(model.parameters(), 1e-3)

    @sg.jit(**options)
    def step(x):
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    return step, sg.asarray(np.random.default_rng(0).normal(size=(rows, width)), dtype=sg.float32)


def losses(step, x):
    return np.array([step(x).item() for _ in range(3)])


@pytest.fixture
def offload(compiled, tmp_path):
    """Not `deterministic`, so that measuring the rates must keep to what is left too."""
    return tmp_path if compiled == "cpu" else True


@pytest.mark.long("opencl")
def test_a_step_shrinks_to_fit_what_the_driver_has_left(compiled):
    expected = losses(*trainer(32, 12, 4096))
    with leaving(6 * MB) as refused:
        step, x = trainer(32, 12, 4096)
        plan = step.plan(x)
        assert_close(losses(step, x), expected)
    assert plan.fits and (plan.recomputed or plan.slices > 1) and not refused
    assert plan.limit_bytes - plan.other_bytes <= 6 * MB
    assert "for the driver and other programs" in str(plan)


def test_a_model_is_made_and_offloaded_in_what_the_driver_has_left(offload):
    expected = losses(*trainer(256, 16, 8))
    with leaving(4 * MB) as refused, sg.config(offload=offload):
        assert_close(losses(*trainer(256, 16, 8)), expected)
    assert not refused


@pytest.mark.long("opencl")
def test_a_driver_that_does_not_tell_is_judged_by_its_refusals(compiled):
    expected = losses(*trainer(32, 12, 4096))
    with leaving(6 * MB, is_told=False) as refused:
        assert_close(losses(*trainer(32, 12, 4096)), expected)
    assert refused


def test_a_model_is_offloaded_once_such_a_driver_refuses(offload):
    expected = losses(*trainer(256, 16, 8))
    with leaving(4 * MB, is_told=False) as refused, sg.config(offload=offload):
        loaded = [sg.asarray(np.full(MB // 4, n, np.float32)) for n in range(8)]
        assert [x.numpy()[-1] for x in loaded] == [*range(8)]
        del loaded
        assert_close(losses(*trainer(256, 16, 8)), expected)
    assert refused


def test_the_refusal_names_the_other_programs(compiled):
    square = sg.jit(lambda x: x[:, None] * x)
    x = sg.asarray(np.ones(2000, np.float32))
    with leaving(4 * MB):
        assert not square.plan(x).fits
        with pytest.raises(sg.OutOfMemoryError, match="for the driver and other programs"):
            square(x)
    assert square(x).sum().item() == 2000**2


def test_a_call_that_needs_the_headroom_still_runs(compiled):
    square = sg.jit(lambda x: x[:, None] * x)
    x = sg.asarray(np.ones(2000, np.float32))
    with leaving(17 * MB, headroom=8 * MB):  # more than the holes in slabs, which count as free
        assert not square.plan(x).fits
        result = square(x)
    assert result.sum().item() == 2000**2


def test_lent_inputs_take_nothing_of_what_is_left():
    with sg.config(device="cpu"), leaving(MB):
        lent = sg.from_dlpack(np.ones(4 * MB, np.float32), copy=False)
        assert sg.jit(sg.sum).plan(lent).fits


def test_offloading_on_the_cpu_keeps_to_the_memory_that_is_available(monkeypatch, tmp_path):
    with sg.config(device="meta"):
        step, x = trainer(4096, 8, 8)  # 1.6 GB of state
        offloading, _ = trainer(4096, 8, 8, offload=tmp_path)
    monkeypatch.setattr(capacity, "available_bytes", lambda: 1000 * MB)
    with sg.config(device="cpu"):
        sg.memory.release_cache()
        assert step.plan(x).fits  # without `offload`, the system may swap
        plan = offloading.plan(x)
    assert plan.fits and plan.disk_bytes and plan.peak_bytes < 900 * MB


def test_a_plan_leaves_room_for_the_page_tables_of_what_it_pins():
    with sg.config(device="meta"):
        step, x = trainer(8192, 64, 8, offload=True)
        plan = step.plan(x, target="t4")
    assert plan.fits and plan.peak_bytes + plan.host_bytes / 512 <= plan.limit_bytes


def test_the_context_and_the_headroom_are_not_usable(compiled):
    device = get_device()
    if type(device).available_bytes is Device.available_bytes:
        pytest.skip("its driver does not say what it has left")
    assert 0 < capacity.usable_bytes(device) < device.target.memory_bytes - capacity.HEADROOM
