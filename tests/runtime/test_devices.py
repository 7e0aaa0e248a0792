"""Finding devices, and staying within their limits."""

import dataclasses
import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.core.errors import CompileError
from snuggrad.core.named_targets import NAMED
from snuggrad.generators.families import default_configs, generate
from snuggrad.generators.source import Source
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
    from snuggrad.runtime.opencl.discovery import all_devices

    def platform(*devices):
        return SimpleNamespace(get_devices=lambda: devices or cl.Context([]))  # raises if empty

    cpu = SimpleNamespace(int_ptr=1, type=cl.device_type.CPU)
    gpus = [SimpleNamespace(int_ptr=n, type=cl.device_type.GPU) for n in (2, 3)]
    platforms = [platform(cpu), platform(), platform(*gpus), platform(*gpus)]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    assert all_devices.__wrapped__() == [*gpus, cpu]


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


def test_float32_code_for_a_device_without_float64_has_no_double():
    """A literal such as `0.5` is one too, and slows or fails the build."""

    def function(x):
        y = sg.exp(x) * 0.1 + sg.log(x) / 3 + sg.tanh(x) + sg.sin(x) + x**1.5 + sg.sqrt(x)
        return sg.nn.functional.gelu(y).mean(0), sg.random.normal((8,)), x @ y.T

    target = dataclasses.replace(NAMED["h100"], language="opencl", subgroup=1, has_float64=False)
    for call in plan_of(function, sg.ones((8, 8)), target=target).calls:
        text = generate(call.kernel, default_configs(call.kernel, target)[0], target).text
        assert "double" not in text
        assert not re.search(r"(?<![\w.])(\d+\.\d*(e[+-]?\d+)?|\d+e[+-]?\d+)(?![\w.])", text)


def test_float64_on_a_device_without_it(shrink):
    shrink(has_float64=False)
    with pytest.raises(TypeError, match="has no float64"):
        sg.jit(lambda x: x + 1)(sg.asarray(np.ones(3)))
