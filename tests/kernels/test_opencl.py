"""OpenCL as its specification allows a driver to be, and not only as the one at hand is."""

import dataclasses
import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.engine.fallback import smaller_sources
from snuggrad.generators.families import default_configs, generate
from snuggrad.nn import functional as F
from snuggrad.runtime import kernels
from snuggrad.runtime.device import KernelRefused
from snuggrad.runtime.registry import get_device

cl = pytest.importorskip("pyopencl")

from snuggrad.runtime.opencl import discovery, native  # noqa: E402

GPU = dataclasses.replace(
    CUDA_TARGET, language="opencl", subgroup=16, max_threads=256, local_bytes=32 << 10
)
GPU = dataclasses.replace(GPU, has_bfloat16=False)
X = sample(3, 640)


@pytest.fixture
def driver(compiled, monkeypatch):
    """As a GPU, with no kernel of an earlier test at hand."""
    if not compiled.startswith("opencl"):
        pytest.skip("only OpenCL's kernels have limits of their own")
    device = get_device()
    gpu = dataclasses.replace(device.target, vector_bytes=16, vector_registers=0)
    monkeypatch.setattr(device, "_target", gpu)
    monkeypatch.setattr(kernels, "_loaded", type(kernels._loaded)(64))
    return device


def report(monkeypatch, driver, **limits):
    """Make the driver say this of every kernel. Gives the sources that are then recorded."""
    compile, record, recorded = driver.compile, driver.record, []

    def limited(source):
        loaded = compile(source)
        loaded.handle = dataclasses.replace(loaded.handle, **limits)
        return loaded

    def noted(launches):
        recorded.extend(x.source for x in launches)
        return record(launches)

    monkeypatch.setattr(driver, "compile", limited)
    monkeypatch.setattr(driver, "record", noted)
    return recorded


def test_a_kernel_that_is_allowed_few_threads_gets_a_smaller_config(driver, monkeypatch):
    recorded = report(monkeypatch, driver, max_threads=driver.target.max_threads // 4, subgroup=1)
    assert_close(sg.jit(lambda x: x.sum(1))(sg.asarray(X)), X.sum(1))
    assert [(x.threads, x.subgroup) for x in recorded] == [(driver.target.max_threads // 4, 1)]


def test_a_failed_build_falls_back_with_a_warning(driver, monkeypatch):
    compile, most = driver.compile, driver.target.max_threads // 2

    def choosy(source):
        return compile(dataclasses.replace(source, text="?") if source.threads > most else source)

    monkeypatch.setattr(driver, "compile", choosy)
    with pytest.warns(UserWarning, match="(?s)falls back to a smaller config.*error"):
        assert_close(sg.jit(lambda x: x.sum(1))(sg.asarray(X)), X.sum(1))


def test_if_nothing_builds_the_first_refusal_is_raised(driver, monkeypatch):
    def refuse(source):
        raise KernelRefused(f"not {source.threads} threads")

    monkeypatch.setattr(driver, "compile", refuse)
    with pytest.raises(sg.SnuggradError, match=f"not {driver.target.max_threads} threads"):
        sg.jit(lambda x: x.sum(1))(sg.asarray(X))


def test_a_refused_launch_is_replaced_in_mid_run_and_nothing_runs_twice(driver, monkeypatch):
    enqueue, refusals = native.calls().enqueue, []

    def choosy(queue, table, count, done, stop):
        """It asks the real driver for an impossible work-group, once, at the second launch."""
        if refusals or count < 2:
            return enqueue(queue, table, count, done, stop)
        word = native.c_int64.from_address(table + 8 * (native.ROW + 6))
        word.value += 1
        refusals.append(enqueue(queue, table, count, done, stop))
        word.value -= 1
        return refusals[0]

    x = sg.asarray(X)

    @sg.jit
    def step():
        x[...] = x + x.sum(1, keepdims=True) / 640
        return x.sum(0)

    monkeypatch.setattr(native.calls(), "enqueue", choosy)
    expected = X
    for _ in range(2):
        expected = expected + expected.mean(1, keepdims=True)
        assert_close(step(), expected.sum(0))
    assert refusals == [cl.status_code.INVALID_WORK_GROUP_SIZE]
    assert_close(x, expected)


def test_state_raises_after_a_driver_fails_in_mid_run(driver, monkeypatch):
    x = sg.asarray(X)
    step = sg.jit(lambda: x.__iadd__(1))
    step()
    with monkeypatch.context() as patch:
        patch.setattr(native.calls(), "enqueue", lambda *_: cl.status_code.OUT_OF_HOST_MEMORY)
        with pytest.raises(sg.SnuggradError, match="could not launch"):
            step()
    with pytest.raises(sg.SnuggradError, match="stopped halfway"):
        x.numpy()


def test_a_users_kernel_keeps_to_its_own_limits(driver, monkeypatch):
    text = "__kernel void size(__global float* y) { y[get_global_id(0)] = get_local_size(0); }"
    report(monkeypatch, driver, max_threads=8)
    kernel = sg.kernel(text, "size")
    with sg.config(deterministic=True):
        assert set(kernel(sg.Spec((256,)), threads=256).tolist()) == {8}
    with pytest.raises(sg.SnuggradError, match="16 threads in a work-group, but allows it 8"):
        kernel(sg.Spec((256,)), threads=256, group=16)
    monkeypatch.setattr(type(driver), "max_group_sizes", (64, 64, 4))
    with pytest.raises(sg.SnuggradError, match=r"along its axes.*\(64, 64, 4\)"):
        kernel(sg.Spec((256,)), threads=(1, 1, 8), group=(1, 1, 8))


def test_a_replay_queues_its_launches_in_one_call(driver, monkeypatch):
    function, x = sg.jit(lambda x: F.softmax(x.sum(0))), sg.asarray(X)
    expected, enqueue, counts = function(x).numpy(), native.calls().enqueue, []
    monkeypatch.setattr(native.calls(), "enqueue", lambda *x: counts.append(x[2]) or enqueue(*x))
    monkeypatch.delattr(cl, "enqueue_nd_range_kernel")
    assert_close(function(x), expected)
    assert counts == [2]


def test_float16_rounds_as_numpy_does_with_and_without_the_extension(driver, monkeypatch):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    with np.errstate(over="ignore"):
        expected = (halves * np.float16(-0.75) + halves[::-1]) * halves
    for is_native in {driver._compiler.has_exact_half, False}:
        monkeypatch.setitem(vars(driver._compiler), "has_exact_half", is_native)
        monkeypatch.setattr(kernels, "_loaded", type(kernels._loaded)(64))
        result = sg.jit(lambda x: (x * -0.75 + sg.flip(x)) * x)(sg.asarray(halves))
        np.testing.assert_array_equal(result.numpy().view("u2"), expected.view("u2"))


def test_an_extension_that_flushes_subnormals_is_not_used(driver, monkeypatch):
    compiler = driver._compiler
    if not discovery.has_extension(driver.device, "cl_khr_fp16") or not compiler.has_exact_half:
        pytest.skip("the driver has no cl_khr_fp16 that is exact")
    probe = compiler._probe_half
    monkeypatch.setattr(
        compiler, "_probe_half", lambda *a: [np.where(abs(x) < 2**-14, 0, x) for x in probe(*a)]
    )
    assert not type(compiler).has_exact_half.func(compiler)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.softmax, [(21, 3010)]),
        (sg.matmul, [(512, 512)] * 2),
        (F.scaled_dot_product_attention, [(1, 2, 1, 64), *[(1, 2, 300, 64)] * 2]),
        (F.scaled_dot_product_attention, [(1, 2, 200, 64)] * 3),
    ],
)
def test_smaller_configs_give_up_subgroups_and_then_threads(function, shapes):
    tensors = [sg.zeros(shape, device="meta") for shape in shapes]
    kernel = plan_of(function, *tensors, target=GPU).calls[0].kernel
    first = generate(kernel, default_configs(kernel, GPU)[0], GPU)
    assert ("sub_group_shuffle_xor" in first.text) == (first.subgroup == 16)
    assert (first.subgroup == 16) == (function is not sg.matmul)
    smaller = list(smaller_sources(kernel, first, GPU))
    assert all(x.subgroup == 1 and "sub_group" not in x.text for x in smaller)
    assert smaller[-1].threads <= 32


def test_no_local_array_is_empty():
    target = dataclasses.replace(GPU, vector_bytes=32, vector_registers=16, cores=2)
    tensors = [sg.zeros(shape, device="meta") for shape in ((16, 768), (768, 768))]
    kernel = plan_of(sg.matmul, *tensors, target=target).calls[0].kernel
    text = generate(kernel, default_configs(kernel, target)[0], target).text
    assert "__local" in text
    assert not re.search(r"__local \w+ \w+\[0\]", text)


POCL = {
    "platform": SimpleNamespace(name="Portable Computing Language"),
    "type": cl.device_type.CPU,
    "driver_version": "3.0-rc2",
}


@pytest.mark.parametrize(
    ("traits", "reason"),
    [
        ({}, None),
        ({"available": 0}, "unavailable"),
        ({"compiler_available": 0}, "no compiler"),
        ({"version": "OpenCL 1.1 Mesa 22.3"}, "OpenCL 1.1 Mesa"),
        ({"opencl_c_version": "OpenCL C 1.1"}, "OpenCL C 1.1"),
        ({"endian_little": 0}, "big-endian"),
        ({"profile": "EMBEDDED_PROFILE"}, "64-bit"),
        ({"profile": "EMBEDDED_PROFILE", "extensions": "cl_khr_icd cles_khr_int64"}, None),
        (POCL, "`ld`"),
        (POCL | {"version": "OpenCL 3.0 PoCL HSTR: pthread-x86_64-linux-gnu-generic"}, "older"),
    ],
)
def test_what_rules_a_device_out_is_named(traits, reason, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    sound = {"available": 1, "compiler_available": 1, "endian_little": 1, "extensions": ""}
    sound |= {"version": "OpenCL 3.0 ", "opencl_c_version": "OpenCL C 1.2 "}
    sound |= {"profile": "FULL_PROFILE", "platform": SimpleNamespace(name="ARM Platform")}
    found = discovery.obstacle(SimpleNamespace(**sound | traits))
    assert reason in found if reason else found is None
