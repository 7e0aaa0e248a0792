"""Every family, with configs other than its default, and for targets that are not here."""

import dataclasses
import random

import pytest
from helpers import CUDA_TARGET, plan_of, sample
from kernel_cases import CASES, scatter

import snuggrad as sg
from snuggrad.fusion.kernel import Draw, Map
from snuggrad.generators import attention
from snuggrad.generators.families import FAMILIES, build_function, default_configs, generate
from snuggrad.generators.matmul.tiled import TiledMatmul
from snuggrad.loops.inspect import format_function
from snuggrad.runtime.registry import get_device
from snuggrad.search.bench import Bench, arguments_of


def kernel_of(case, target=None, dtype=sg.float32):
    if case == "scatter":
        inputs = [sample(9, 21), abs(sample(30, dtype=sg.int64)) % 9, sample(30, 21)]
        return plan_of(scatter, *inputs, target=target).calls[-1].kernel
    function, shapes = CASES[case]
    dtype = sg.bfloat16 if case.startswith("half") and not dtype.is_half else dtype
    calls = plan_of(function, *(sample(*s, dtype=dtype) for s in shapes), target=target).calls
    ranks = {Map: 0, Draw: 2}  # a draw comes after the reduction that finds its peaks
    return max((call.kernel for call in calls), key=lambda x: ranks.get(type(x.anchor), 1))


def random_configs(kernel, target, count):
    rng, configs = random.Random(0), default_configs(kernel, target)
    for _ in range(count):
        config = rng.choice(default_configs(kernel, target))
        for _ in range(12):
            config = rng.choice(list(config.neighbours(kernel, target)))
        configs.append(config)
    return configs


@pytest.mark.parametrize("case", [*CASES, "scatter"])
@pytest.mark.long("opencl", "matmul")
@pytest.mark.long("opencl", "draw")
def test_legal_configs_agree_with_the_default(compiled, case):
    """The default itself is held to NumPy by the conformance tests."""
    if case.startswith("half") and compiled != "cuda":
        pytest.skip("only tensor cores treat 16-bit floats differently")
    device, kernel = get_device(), kernel_of(case)
    bench = Bench(device, arguments_of(kernel), is_cold=False)
    is_slow_to_compile = compiled == "opencl" or case == "draw"
    for config in random_configs(kernel, device.target, 2 if is_slow_to_compile else 12):
        assert config.is_legal(kernel, device.target)
        assert bench.measure(generate(kernel, config, device.target), cutoff=0) is not None, config


@pytest.mark.parametrize("case", [*CASES, "scatter"])
@pytest.mark.parametrize(
    ("architecture", "dtype"), [("sm_90", sg.bfloat16), ("sm_75", sg.float16)], ids=str
)
def test_cuda_kernels_compile_without_a_gpu(case, architecture, dtype):
    pytest.importorskip("cuda.bindings.nvrtc")
    from snuggrad.runtime.cuda.compiler import compile_cuda

    target = dataclasses.replace(
        CUDA_TARGET, architecture=architecture, has_bfloat16=dtype is sg.bfloat16
    )
    kernel = kernel_of(case, target, dtype)
    for config in default_configs(kernel, target):
        assert compile_cuda(generate(kernel, config, target).text, architecture).startswith(
            b"\x7fELF"
        )


@pytest.mark.parametrize("case", [*CASES, "scatter"])
def test_defaults_stay_within_small_limits(case):
    target = dataclasses.replace(
        CUDA_TARGET, language="opencl", subgroup=1, max_threads=32, local_bytes=4096
    )
    kernel = kernel_of(case, target)
    source = generate(kernel, default_configs(kernel, target)[0], target)
    assert source.threads <= 32
    assert source.local_bytes <= 4096
    assert "double" not in source.text


def test_every_family_is_covered():
    pairs = [
        (kernel_of(case, t), t)
        for case in [*CASES, "scatter"]
        for t in (get_device().target, dataclasses.replace(CUDA_TARGET, allows_tf32=True))
    ]
    covered = {type(config) for pair in pairs for config in default_configs(*pair)}
    assert covered | set(attention.FAMILIES) == set(FAMILIES)  # test_attention.py covers those


def test_float64_is_refused_by_name_where_a_device_lacks_it():
    target = dataclasses.replace(CUDA_TARGET, has_float64=False)
    kernel = kernel_of("map", target, sg.float64)
    with pytest.raises(TypeError, match="H100 has no float64"):
        generate(kernel, default_configs(kernel, target)[0], target)


def test_loop_code_prints():
    kernel = kernel_of("softmax", CUDA_TARGET)
    text = format_function(
        build_function(kernel, default_configs(kernel, CUDA_TARGET)[0], CUDA_TARGET)
    )
    assert text.startswith("rows_21x301(p0: float32, p1: float32")
    assert "= exp v" in text


@pytest.mark.parametrize("case", ["matmul", "matmul turned"])
@pytest.mark.long("opencl", "turned")
def test_tiles_that_are_not_powers_of_two(compiled, case):
    device, kernel, config = get_device(), kernel_of(case), TiledMatmul(96, 96, 6, 12, 16, 2, 16)
    if not config.is_legal(kernel, device.target):
        pytest.skip(f"the config is not for {compiled}")
    bench = Bench(device, arguments_of(kernel), is_cold=False)
    for each in default_configs(kernel, device.target)[0], config:
        assert bench.check(generate(kernel, each, device.target)), each
