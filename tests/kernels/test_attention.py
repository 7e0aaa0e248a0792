"""Fused attention and its gradients: every family is held to the reference device."""

import dataclasses
import random

import numpy as np
import pytest
from attention_cases import (
    CASES,
    Case,
    assert_each_close,
    attention_kernels,
    inputs_of,
    padded,
    padded_dims,
    padded_inputs,
    with_gradients,
)
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.base.sizes import as_size
from snuggrad.generators import attention
from snuggrad.generators.families import default_configs, generate
from snuggrad.graph import build
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device
from snuggrad.search.bench import Bench, arguments_of

TOLERANCES = {sg.float32: 1e-5, sg.float16: 3e-3, sg.bfloat16: 2e-2}


def assert_like_reference(function, arrays, dtype, jitted=None, **options):
    given = (sg.asarray(x, device="reference") if isinstance(x, np.ndarray) else x for x in arrays)
    actual = (jitted or sg.jit(function))(*arrays)
    assert_each_close(actual, function(*given), TOLERANCES[dtype], **options)


@pytest.mark.parametrize("name", CASES)
def test_against_reference(fast_device, name):
    case = CASES[name]
    for dtype in TOLERANCES if fast_device == "cuda" else [case.dtype]:
        assert_like_reference(with_gradients(case), inputs_of(case, dtype), dtype)


def test_stored_scores_do_not_overflow_float16(fast_device):
    query, value = np.full((1, 1, 9, 260), 20, np.float16), sample(1, 1, 9, 260, dtype=sg.float16)
    result = F.scaled_dot_product_attention(*map(sg.asarray, (query, query, value)))
    mean = value.astype(np.float32).mean(2, keepdims=True).astype(np.float16)
    assert_close(result, np.broadcast_to(mean, value.shape), TOLERANCES[sg.float16])


def test_the_portable_families_on_any_driver(compiled):
    case = Case(2, 2, 3, 21, 6, diagonal=-1, batch=1)
    assert_like_reference(with_gradients(case), inputs_of(case, sg.float32), sg.float32)


@pytest.mark.parametrize("dtype", [sg.float32, sg.bfloat16], ids=str)
def test_dynamic_sizes(fast_device, dtype):
    def function(g, *inputs):
        def attend(*x):
            return F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True)

        return attend(*inputs), *sg.grad(lambda *x: (attend(*x) * g).sum(), (0, 1, 2))(*inputs)

    batch, queries, keys = sg.Dim("batch", max=3), sg.Dim("n", max=300), sg.Dim("m", max=300)
    dynamic = {x: {0: batch, 2: queries if x in "gq" else keys} for x in "gqkv"}
    jitted = sg.jit(lambda g, q, k, v: function(g, q, k, v), dynamic=dynamic)
    for size, n, m in [(2, 300, 211), (1, 2, 3), (2, 11, 90), (3, 65, 300)]:
        arrays = inputs_of(Case(4, 2, n, m, 32, batch=size), dtype)
        # With two queries a head has one row that is not zero, so the heads are taken together.
        assert_like_reference(function, arrays, dtype, jitted, head_axes=(1, 2, 3))


def test_padding_with_dynamic_sizes(fast_device):
    jitted, dtype = sg.jit(padded, dynamic=padded_dims()), sg.bfloat16
    for sizes in (3, 70, 300), (2, 130, 211), (1, 5, 9):
        arrays = padded_inputs(*sizes, dtype)
        assert_like_reference(padded, arrays, dtype, jitted, head_axes=(1, 2, 3))


def test_padding_and_dynamic_sizes_keep_the_fastest_kernels():
    arrays = padded_inputs(2, 70, 90, sg.bfloat16)
    for kernel in attention_kernels(padded, *arrays, target=CUDA_TARGET, dynamic=padded_dims()):
        assert isinstance(default_configs(kernel, CUDA_TARGET)[0], attention.HopperAttention)
        operands = dict(kernel.anchor.operands)
        assert "row_max" not in operands
        assert kernel.anchor.query not in kernel.varies_with[operands["bias"]]


def test_few_heads_in_float32_take_wide_blocks_of_keys(fast_device):
    arrays = [sample(1, 1, 16, 64), sample(1, 1, 128, 64), sample(1, 1, 128, 64)]
    (kernel,) = attention_kernels(F.scaled_dot_product_attention, *arrays, target=CUDA_TARGET)
    config = default_configs(kernel, CUDA_TARGET)[0]
    assert config.across * config.thread_columns == 128
    assert_like_reference(lambda *x: [F.scaled_dot_product_attention(*x)], arrays, sg.float32)


@pytest.mark.parametrize("name", ["dropout", "padded with the lowest float"])
def test_more_blocks_than_a_gpu_runs_at_once(fast_device, name):
    if fast_device != "cuda":
        pytest.skip("only its work-groups are persistent")
    case = dataclasses.replace(CASES[name], heads=150, key_heads=75)
    assert_like_reference(with_gradients(case), inputs_of(case, sg.bfloat16), sg.bfloat16)


def with_dropout(attend):
    def function(g, q, k, v, bias):
        def loss(*inputs):
            return ((y := attend(*inputs)) * g).sum(), y

        gradients, y = sg.grad(loss, (0, 1, 2, 3), has_aux=True)(q, k, v, bias)
        return y, *gradients

    return function


DROPPING = {
    "fused": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias, 0.25),
    "spelled out": lambda q, k, v, bias: F.dropout(F.softmax(q @ k.mT / 4 + bias), 0.25) @ v,
}


@pytest.mark.parametrize("dynamic", [None, {x: {0: sg.Dim("batch", max=3)} for x in "gqkv"}])
@pytest.mark.parametrize("name", DROPPING)
def test_dropout_equals_the_formula_under_the_same_mask(fast_device, name, dynamic):
    arrays = [*inputs_of(Case(2, 2, 40, 70, 16), sg.float32), sample(2, 40, 70)]
    sg.random.seed(1)
    factors = F.dropout(sg.ones((2, 2, 40, 70)), 0.25).numpy()
    sg.random.seed(1)
    actual = sg.jit(with_dropout(DROPPING[name]), dynamic=dynamic)(*arrays)
    with sg.config(device="reference"):
        mask = sg.asarray(factors)
        plain = with_dropout(lambda q, k, v, bias: (F.softmax(q @ k.mT / 4 + bias) * mask) @ v)
        assert_each_close(actual, plain(*map(sg.asarray, arrays)), 1e-5)


@pytest.mark.parametrize("name", DROPPING)
def test_dropout_stores_neither_weights_nor_mask(name):
    def gradients(x):
        return sg.grad(lambda x: (DROPPING[name](x, x, x, sg.zeros(())) ** 2).sum())(x)

    for target in None, CUDA_TARGET:
        plan = plan_of(gradients, sample(1, 4, 512, 16), target=target)
        assert max(x.size for call in plan.calls for x in call.kernel.operands) < 512 * 512


def learned_bias(x, table, padding):
    """As in T5: two layers share a bias, and each example's padding is added or replaces it."""

    def loss(table):
        y, shared = x, table + padding
        for bias in shared, sg.where(padding < 0, 0.5, shared):
            y = F.scaled_dot_product_attention(y, x, x, bias.astype(x.dtype))
        return (y * x).sum()

    return [sg.grad(loss)(table)]


@pytest.mark.long("20")
@pytest.mark.parametrize("table", [(2, 70, 70), (1, 20, 20)], ids=str)
def test_the_gradient_of_a_shared_bias(fast_device, table):
    rows = {0: sg.Dim("batch", min=0, max=7)}
    jitted = sg.jit(learned_bias, dynamic={"x": rows, "padding": rows})
    for batch in (7, 2, 0):
        padding = np.where(sample(batch, 1, 1, table[2]) > 1, -np.inf, 0).astype(np.float32)
        arrays = [sample(batch, 2, table[1], 8), sample(*table), padding]
        assert_like_reference(learned_bias, arrays, sg.float32, jitted)


@pytest.mark.parametrize("target", [None, CUDA_TARGET], ids=["cpu", "cuda"])
def test_the_gradient_of_a_shared_bias_is_not_stored_for_each_example(target):
    x = sg.zeros((32, 8, 512, 16), dtype=sg.bfloat16)
    arrays = x, sg.zeros((8, 512, 512)), sg.zeros((32, 1, 1, 512))
    kernels = attention_kernels(learned_bias, *arrays, target=target)
    sizes = [k.operands[store.operand].size for k in kernels for store in k.stores]
    assert 8 * 512 * 512 <= max(sizes) < 4 * 8 * 512 * 512


def test_a_budget_slices_the_gradient_of_a_bias_that_heads_share():
    def step(x, bias):
        return sg.grad(lambda bias: F.scaled_dot_product_attention(x, x, x, bias).sum())(bias)

    x, bias = sg.asarray(sample(4, 2, 96, 4)), sg.asarray(sample(4, 1, 1, 96))
    tight = sg.jit(step, memory=8 * 96 * 96 * 4 // 2)  # half of the scores
    assert tight.plan(x, bias).slices > 1
    assert_close(tight(x, bias), step(x, bias), 1e-5, scale=1)


def test_neither_a_budget_nor_vmap_parts_dropout_from_its_gradient():
    def step(x):
        def total(weights):
            wide = x @ (sg.arange(4 * 32).reshape(4, 32) % 5 / 8)
            return F.scaled_dot_product_attention(wide, wide, x @ weights, dropout_p=0.5).sum()

        value, gradient = sg.value_and_grad(total)(sg.ones((4, 32)))
        return gradient.sum(), value  # equal, since the result is linear in the weights

    x, results = sg.asarray(abs(sample(16, 2, 64, 4))), []
    plan = sg.jit(step).plan(x)
    tight = sg.jit(step, memory=plan.peak_bytes - plan.arena_bytes // 3)
    assert tight.plan(x).slices > 1
    for function in sg.jit(step), tight:
        sg.random.seed(0)
        results.append([y.item() for y in function(x)])
    assert [*results[0], *results[1]] == pytest.approx([results[0][0]] * 4, rel=1e-5)
    assert_close(*sg.vmap(step)(x[:3]), 1e-5)


def test_dynamic_lengths_may_be_zero(compiled):
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k)

    dynamic = {x: {1: sg.Dim(x, min=0, max=16)} for x in "qk"}
    jitted, full, empty = sg.jit(attend, dynamic=dynamic), sample(2, 16, 8), sample(2, 0, 8)
    jitted(full, full)
    assert jitted(empty, full).numpy().shape == (2, 0, 8)
    np.testing.assert_array_equal(jitted(full, empty).numpy(), np.zeros_like(full))


def projected(x, weight):
    """As in a transformer's layer, where the heads lie side by side before and after."""

    def layer(x):
        q, k, v = (x[:, :, n].swapaxes(1, 2) for n in range(3))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).swapaxes(1, 2)
        return mixed.reshape(*x.shape[:2], -1) @ weight

    return layer(x), sg.grad(lambda x: (layer(x) ** 2).sum())(x)


def test_heads_that_lie_side_by_side(fast_device):
    dtype = sg.float16
    arrays = [sample(2, 75, 3, 3, 32, dtype=dtype), sample(96, 40, dtype=dtype) / 8]
    assert_like_reference(projected, arrays, dtype, head_axes=(1, 4))
    forward = plan_of(lambda *x: projected(*x)[0], *arrays, target=CUDA_TARGET)
    assert len(forward.calls) == 2  # no copy stands between attention and the product


@pytest.mark.parametrize(("queries", "context"), [(1, 512), (1, 8192), (3, 16384), (40, 512)])
def test_a_cache_is_read_only_up_to_the_position(fast_device, queries, context):
    def function(q, cache, position):
        keys, values = (node_of(cache[n, :, :, : position + queries]) for n in range(2))
        return [wrap(build.attention([node_of(q), keys, values], 0.2, as_size(position)))]

    dynamic = {"position": sg.Dim("position", max=context - queries)}
    jitted, dtype = sg.jit(function, dynamic=dynamic), sg.bfloat16
    for position in (0, 130, context - queries):
        q, cache = sample(1, 3, queries, 64, dtype=dtype), sample(2, 1, 1, context, 64, dtype=dtype)
        cache[..., position + queries :, :] = np.nan
        assert_like_reference(function, [q, cache, position], dtype, jitted)


@pytest.mark.parametrize("queries", [2, 40])
def test_extreme_scores(fast_device, queries):
    q, k, v = (sample(2, n, 8, seed=seed) for seed, n in enumerate([queries, 50, 50]))
    q[0, 0], q[0, 1, 3] = q[0, 0] * 1e12, np.nan
    result = F.scaled_dot_product_attention(*map(sg.asarray, (q, k, v))).numpy()
    np.testing.assert_array_equal(result[0, 0], v[0, (k[0] @ q[0, 0]).argmax()])
    assert np.isnan(result[0, 1]).all()
    assert np.isnan(result).sum() == 8


@pytest.mark.parametrize("name", ["ragged and grouped", "blind rows", "few queries"])
def test_other_configs_agree_with_the_default(fast_device, name):
    if fast_device == "reference":
        pytest.skip("it has no configs")
    device, case, rng = get_device(), CASES[name], random.Random(0)
    dtype = sg.bfloat16 if fast_device == "cuda" and name != "blind rows" else sg.float32
    for kernel in attention_kernels(with_gradients(case), *inputs_of(case, dtype)):
        bench = Bench(device, arguments_of(kernel), is_cold=False)
        for config in default_configs(kernel, device.target):
            for _ in range(2):
                source = generate(kernel, config, device.target)
                assert bench.measure(source, cutoff=0) is not None, config
                for _ in range(12):
                    config = rng.choice(list(config.neighbours(kernel, device.target)))


@pytest.mark.parametrize(("vector_bytes", "registers"), [(32, 16), (16, 32)], ids=["AVX2", "NEON"])
def test_other_processors_get_tiles_of_their_own(vector_bytes, registers):
    device = get_device("cpu")
    other = dataclasses.replace(
        device.target, vector_bytes=vector_bytes, vector_registers=registers
    )
    for case in (CASES["masked"], CASES["few queries"]):
        for kernel in attention_kernels(with_gradients(case), *inputs_of(case, sg.float32)):
            bench = Bench(device, arguments_of(kernel), is_cold=False)
            for target in (device.target, other):
                source = generate(kernel, default_configs(kernel, target)[0], target)
                assert bench.measure(source, cutoff=0) is not None


@pytest.mark.parametrize("features", [1, 64, 256])
def test_a_cpu_has_room_for_any_length(features):
    target = get_device("cpu").target
    for keys in (1300, 1350, 4600, 22900, 1 << 20):  # around the most that one task may sum
        inputs = [sg.zeros((1, 4 * target.cores, keys, features)) for _ in range(4)]
        for kernel in attention_kernels(with_gradients(CASES["causal"]), *inputs):
            assert default_configs(kernel, target)[0].is_legal(kernel, target)


@pytest.mark.parametrize("target", [None, CUDA_TARGET], ids=["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [sg.float32, sg.bfloat16], ids=str)
def test_no_scores_are_stored(target, dtype):
    inputs = [sg.zeros((1, 4, 8192, 64), dtype=dtype) for _ in range(4)]
    plan = plan_of(with_gradients(CASES["causal"]), *inputs, target=target)
    assert len(plan.calls) <= 4
    assert plan.arena_bytes <= 3 * 4 * 8192 * 4  # up to three numbers for each query


@pytest.mark.parametrize(("context", "kernels"), [(8192, 1), (32768, 2)])
def test_decoding_takes_a_second_kernel_only_for_long_contexts(context, kernels):
    q, cache = (sg.zeros(x, dtype=sg.bfloat16) for x in [(9, 1, 64), (2, 3, context, 64)])

    def step(q, cache, end):
        keys, values = cache[0, :, :end], cache[1, :, :end]
        return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)

    dynamic = {"end": sg.Dim("end", min=1, max=context)}
    assert len(plan_of(step, q, cache, 5, target=CUDA_TARGET, dynamic=dynamic).calls) == kernels


def test_every_family_is_covered():
    found = set()
    for target in (get_device().target, CUDA_TARGET):
        for case in (CASES["causal"], CASES["masked"], CASES["one query"]):
            arrays = inputs_of(case, case.dtype)
            for kernel in attention_kernels(with_gradients(case), *arrays, target=target):
                found |= set(map(type, default_configs(kernel, target)))
    assert found == set(attention.FAMILIES)


@pytest.mark.parametrize("local_bytes", [16 << 10, 32 << 10, 48 << 10])
@pytest.mark.parametrize("features", [8, 64, 192, 256])
def test_defaults_stay_within_small_limits(local_bytes, features):
    limits = {"subgroup": 1, "max_threads": 64, "local_bytes": local_bytes}
    target, case = (
        dataclasses.replace(CUDA_TARGET, language="opencl", **limits),
        Case(1, 1, 2, 99, features),
    )
    for kernel in attention_kernels(
        with_gradients(case), *inputs_of(case, sg.float32), target=target
    ):
        source = generate(kernel, default_configs(kernel, target)[0], target)
        assert source.threads <= 64
        assert source.local_bytes <= local_bytes


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("masked", "sm_90"),
        ("ragged and grouped", "sm_80"),
        ("few queries", "sm_75"),
        ("dropout", "sm_90"),
        pytest.param("everything", "sm_90", marks=pytest.mark.long),
    ],
)
def test_cuda_kernels_compile_without_a_gpu(name, architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    from snuggrad.runtime.cuda.compiler import compile_cuda

    case = CASES[name]
    target = dataclasses.replace(CUDA_TARGET, architecture=architecture)
    for kernel in attention_kernels(
        with_gradients(case), *inputs_of(case, sg.float16), target=target
    ):
        source = generate(kernel, default_configs(kernel, target)[0], target)
        assert compile_cuda(source.text, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("queries", [1, 70])
def test_a_float32_mask_beside_16_bit_floats_keeps_its_digits(fast_device, queries):
    """In float16, these biases would round to fours, and the last to infinity."""
    arrays = [sample(1, 2, n, 64, dtype=sg.float16, seed=n) for n in (queries, 72, 72)]
    mask = sample(1, 2, queries, 72) + 5000
    mask[0, 1] -= 75000

    def f(*inputs):
        def total(*inputs):
            return F.scaled_dot_product_attention(*inputs).sum(dtype=sg.float32)

        return F.scaled_dot_product_attention(*inputs), *sg.grad(total, (0, 1, 2))(*inputs)

    actual = sg.jit(f)(*map(sg.asarray, (*arrays, mask)))
    with sg.config(device="reference"):
        expected = f(*(sg.asarray(x, dtype=sg.float32) for x in (*arrays, mask)))
    assert_each_close([x.astype(sg.float32) for x in actual], expected, 1e-2)
