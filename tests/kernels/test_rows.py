"""Each knob of the rows family, on lengths that nothing divides, held to the plainest config."""

import dataclasses

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.fusion.kernel import Rows
from snuggrad.generators.families import build_function, generate
from snuggrad.generators.reduce.row_sweep import RowSweep
from snuggrad.loops.inspect import format_function
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device
from snuggrad.search.bench import Bench, arguments_of


def packed_product(x, codes, scales, leasts):
    weights = (codes.astype(sg.int32) & 15).astype(sg.float32) * scales + leasts
    return (weights.reshape(len(codes), -1)[:, : len(x)] * (x + 1)).sum(1)


def packed_inputs(rows, length):
    groups = rows, -(-length // 32)
    codes = np.random.default_rng(0).integers(0, 256, (*groups, 32), np.uint8)
    return [sample(length), codes, sample(*groups, 1, seed=1), sample(*groups, 1, seed=2)]


CASES = {
    "softmax": (F.softmax, [sample(13, 301)]),
    "product": (lambda w, x, y: (w @ x + y).tanh(), [sample(37, 301), sample(301), sample(37)]),
    "packed": (packed_product, packed_inputs(37, 301)),
    "columns": (lambda x: F.softmax(x, 0), [sample(75, 21)]),
}
ON_CPUS = [
    ("softmax", {"cache_in_local": True, "prefetch_bytes": 512, "height": 2, "unroll": 4}),
    ("columns", {"cache_in_local": True, "height": 3, "unroll": 2}),
    ("product", {"height": 4, "prefetch_bytes": 512, "unroll": 2}),
    ("product", {"height": 4, "strided_rows": True, "prefetch_bytes": 512, "tasks": 2}),
    ("product", {"height": 3, "strided_rows": True}),
    ("packed", {"height": 2, "strided_rows": True, "unroll": 12, "staged": True}),
]
ON_GPUS = [
    ("softmax", {"cache_in_local": True, "height": 2, "unroll": 2}),
    ("columns", {"cache_in_local": True, "blocked": True, "unroll": 2}),
    ("product", {"blocked": True, "unroll": 3, "height": 2, "strided_rows": True}),
    ("packed", {"run": 4, "unroll": 4, "height": 2}),
]


def rows_kernel(function, inputs, target=None):
    calls = plan_of(function, *inputs, target=target).calls
    return [call.kernel for call in calls if isinstance(call.kernel.anchor, Rows)][-1]


@pytest.mark.long("opencl")
def test_each_knob_agrees_with_the_plainest_config(compiled):
    device = get_device()
    target = device.target
    for case, knobs in ON_CPUS if target.is_cpu else ON_GPUS:
        kernel = rows_kernel(*CASES[case])
        plain = RowSweep(case == "columns", 1, 1, 1, 1, 1, 1)
        shared = {} if target.is_cpu else {"threads_per_row": 8, "threads": 32}
        bench = Bench(device, arguments_of(kernel), is_cold=False)
        for config in (plain, dataclasses.replace(plain, lanes=4, **shared, **knobs)):
            assert config.is_legal(kernel, target), (case, config)
            source = generate(kernel, config, target)
            assert bench.measure(source, cutoff=0) is not None, (case, config)


@pytest.mark.parametrize(("rows", "length"), [(37, 301), (4301, 96)])
def test_scales_that_are_taken_out_of_a_sum_give_the_same_sum(compiled, rows, length):
    inputs = packed_inputs(rows, length)
    with sg.config(device="reference"):
        expected = packed_product(*map(sg.asarray, inputs)).numpy()
    assert_close(packed_product(*map(sg.asarray, inputs)), expected, 1e-4)


def loop_code(function, inputs, target):
    kernel = rows_kernel(function, inputs, target)
    return format_function(build_function(kernel, RowSweep.default(kernel, target), target))


def test_softmax_on_a_cpu_takes_each_exponential_once():
    target, x = get_device("cpu").target, [sample(2, 1024)]
    total = loop_code(lambda x: (x - x.max(1, keepdims=True)).exp().sum(1), x, target)
    assert loop_code(F.softmax, x, target).count("= fma") == total.count("= fma") > 0


def test_long_rows_can_stay_in_local_memory_on_a_gpu():
    kernel = rows_kernel(F.softmax, [sample(2, 8192, dtype=sg.bfloat16)], CUDA_TARGET)
    config = RowSweep(False, 8, 1, 1, 256, 256, 1, cache_in_local=True)
    text = format_function(build_function(kernel, config, CUDA_TARGET))
    assert text.count("load p0") == 1


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_norm_and_two_products_of_its_vector_are_one_kernel_on_a_gpu(compiled, is_transposed):
    def gated(x, gain, gate, up):
        normed = F.layer_norm(x, (200,), gain)
        left, right = (normed @ (w.T if is_transposed else w) for w in (gate, up))
        return left * right + x[:, :72]

    shapes = (1, 200), (200,), *[(72, 200) if is_transposed else (200, 72)] * 2
    arrays = [np.random.default_rng(n).standard_normal(x, np.float32) for n, x in enumerate(shapes)]
    tensors = [*map(sg.asarray, arrays)]
    older = dataclasses.replace(CUDA_TARGET, architecture="sm_80")
    assert len(plan_of(gated, *tensors, target=older).calls) == 1
    expected = gated(*(sg.asarray(x, device="reference") for x in arrays)).numpy()
    np.testing.assert_allclose(sg.jit(gated)(*tensors).numpy(), expected, rtol=1e-4, atol=1e-3)
