"""Attention on a paged KV cache, and masks that are a range of keys for each query."""

import dataclasses
import itertools

import numpy as np
import pytest
from attention_cases import assert_each_close, attention_kernels, paged, paged_inputs
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.frontend.base.handle import node_of
from snuggrad.generators.families import default_configs, generate
from snuggrad.graph.patterns.key_ranges import as_masking
from snuggrad.nn import functional as F


def alone(query, pool, table, own, window):
    """Each query against its own keys, in NumPy."""
    result, page = np.zeros(query.shape), pool.shape[4]
    for row, head, n in np.ndindex(query.shape[:3]):
        places = np.arange(max(own[row, 0, n, 0] + 1 - window, 0), own[row, 0, n, 0] + 1)
        shared = head // (query.shape[1] // pool.shape[3])
        pairs = pool[table[row, places // page], 1, :, shared, places % page].astype(float)
        weights = np.exp(pairs[:, 0] @ query[row, head, n].astype(float) / query.shape[3] ** 0.5)
        result[row, head, n] = weights / (weights.sum() or 1) @ pairs[:, 1]
    return result.astype(query.dtype)


def tolerances_on(device):
    """Only on CUDA do 16-bit floats have kernels of their own."""
    return [(sg.float32, 1e-5), *[(sg.float16, 3e-3)] * (device == "cuda")]


def compiled_for(most_queries, most_pages=40):
    batch, count = sg.Dim("batch", max=4), sg.Dim("count", max=most_queries)
    rows = {0: batch, 2: count} if most_queries > 1 else {0: batch}
    table = {0: batch, 1: sg.Dim("width", max=most_pages)}
    dynamic = {"query": rows, "own": rows, "table": table, "pool": {0: sg.Dim("pages", max=999)}}
    return sg.jit(paged, dynamic=dynamic), dynamic


@pytest.mark.parametrize(("counts", "page"), [([1], 16), ([3, 1], 24), ([100, 2], 32)], ids=str)
def test_a_row_reads_only_its_own_keys(fast_device, counts, page):
    step, _ = compiled_for(counts[0])
    for dtype, tolerance in tolerances_on(fast_device):
        for count, window in itertools.product(counts, (1000, 45)):
            inputs = paged_inputs([400, count, 0, 131], count, page, window, dtype=dtype)
            assert_close(step(*inputs), alone(*inputs), tolerance)


@pytest.mark.parametrize(("count", "page"), [(1, 16), (100, 32)])
def test_on_a_cpu_a_row_gives_the_same_bits_in_any_batch(count, page):
    with sg.config(device="cpu"):
        step, _ = compiled_for(count)
        query, pool, table, own, window = paged_inputs([600, 333], count, page, 300)
        narrow = table[1:, : -(-333 // page)]
        np.testing.assert_array_equal(
            step(query, pool, table, own, window).numpy()[1:],
            step(query[1:], pool, narrow, own[1:], window).numpy(),
        )


def test_a_long_paged_cache_is_split(fast_device):
    inputs = paged_inputs([7000], 1, 64, 6500, heads=(1, 1), features=64)
    assert_close(sg.jit(paged)(*inputs), alone(*inputs), 1e-5)
    (kernel,) = attention_kernels(
        paged, *inputs, target=dataclasses.replace(CUDA_TARGET, architecture="sm_80")
    )
    assert kernel.anchor.split.extent > 1


@pytest.mark.parametrize("target", [None, CUDA_TARGET], ids=["cpu", "cuda"])
@pytest.mark.parametrize("heads", [(6, 2), (2, 1)], ids=str)
@pytest.mark.parametrize("count", [1, 64])
def test_pages_are_never_copied(target, heads, count):
    def layer(query, pool, table, own, window):
        return paged(query, pool, table, own, window).swapaxes(1, 2)

    inputs = paged_inputs([500, 70], count, 16, 99, heads, features=64, dtype=sg.bfloat16)
    for dynamic in None, compiled_for(count)[1]:
        plan = plan_of(layer, *inputs, target=target, dynamic=dynamic)
        assert len(plan.calls) == 2  # the bounds, and attention
        assert plan.arena_bytes < 4096
    if target and count > 1:
        hopper, warp = default_configs(kernel := plan.calls[1].kernel, target)
        assert "cp.async.bulk.tensor" in generate(kernel, hopper, target).text
        assert "cp.async.cg" in generate(kernel, warp, target).text


@pytest.mark.parametrize("count", [1, 64])
def test_paged_cuda_kernels_compile_without_a_gpu(count):
    pytest.importorskip("cuda.bindings.nvrtc")
    from snuggrad.runtime.cuda.compiler import compile_cuda

    inputs = paged_inputs([500, 70], count, 32, 99, features=64, dtype=sg.bfloat16)
    (kernel,) = attention_kernels(paged, *inputs, target=CUDA_TARGET)
    source = generate(kernel, default_configs(kernel, CUDA_TARGET)[0], CUDA_TARGET)
    assert compile_cuda(source.text, "sm_90").startswith(b"\x7fELF")


# For keys, queries as a column, and a column of data: the mask, and what attention gets for it.
MASKS = {
    "positions": (lambda k, q, x: k <= x, "bounds"),
    "lengths": (lambda k, q, x: x[:1] > k, "bounds"),
    "left padding": (lambda k, q, x: ~(k < x[:1]), "bounds"),
    "distance": (lambda k, q, x: (x - k < 3) & (x - k >= 0), "bounds"),
    "int32": (lambda k, q, x: sg.arange(9, dtype=sg.int32) < x.astype(sg.int32) - 1, "bounds"),
    "far limits": (lambda k, q, x: (k <= x * 0 + (2**63 - 1)) & (k > x * 0 + -(2**63)), "bounds"),
    "far offsets": (lambda k, q, x: (k + 2**62 <= x + 2**62) & (k - 2**62 > q - 2**62), "bounds"),
    "band": (lambda k, q, x: sg.triu(sg.tril(sg.ones((5, 9), dtype=sg.bool), 2), -1), "bounds"),
    "additive": (lambda k, q, x: sg.where(k > x, -np.inf, 0.0)[None, :, :9], "bounds"),
    "with holes": (lambda k, q, x: (k <= x) & (k % 3 != 1), "bounds and mask"),
    "causal": (lambda k, q, x: k <= k[4:, None], "diagonal"),
    "causal with unseen keys": (lambda k, q, x: k <= q, "bounds"),
    "reversed": (lambda k, q, x: (k <= x)[:, ::-1], "mask"),
    "strided": (lambda k, q, x: k + k <= x, "mask"),
    "either": (lambda k, q, x: (k <= x) | (k > 7), "mask"),
    "wrapping": (lambda k, q, x: (k + 124).astype(sg.int8) <= x, "mask"),
    "finite": (lambda k, q, x: sg.where(k <= x, 0.0, -1e9), "mask"),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_become_bounds_with_the_same_meaning(name):
    make, expected = MASKS[name]
    with sg.config(device="reference"):
        data = sg.asarray([[3], [-2], [8], [0], [50]])
        mask = make(sg.arange(9), sg.arange(5)[:, None], data)
        found = as_masking(node_of(mask), 5, 9)
        kinds = {"bounds": found.bounds, "diagonal": found.diagonal, "mask": found.mask}
        assert " and ".join(kind for kind, x in kinds.items() if x) == expected
        inputs = [sg.asarray(sample(2, n, 4, seed=n)) for n in (5, 9, 9)]
        actual = F.scaled_dot_product_attention(*inputs, mask)
        assert_close(
            actual, F.scaled_dot_product_attention(*inputs, sg.asarray(mask.numpy())), 1e-6
        )


def texts(positions, back=1):
    """As transformers numbers the texts that are packed into one row."""
    numbers = (sg.diff(positions, prepend=positions[:1] - back) != 1).cumsum(0)
    return numbers[:, None] == numbers


# For positions and a padding mask: the mask, and the axes of what is left of it.
KNOWN = {
    "gathered positions": (lambda k, x: k[None][k - k, k] <= k[k[:, None]], None),
    "gathered backwards": (lambda k, x: k[8 - k] <= k[:, None], {"query", "key"}),
    "always true": (lambda k, x: (k[:, None] >= 0) & x, {"key"}),
    "partly true": (lambda k, x: (k[:, None] >= 1) & x, {"query", "key"}),
    "one packed text": (lambda k, x: texts(k) & x, {"key"}),
    "two packed texts": (lambda k, x: texts(k % 6) & x, {"query", "key"}),
    "a late start": (lambda k, x: texts(k, 2) & x, {"query", "key"}),
}


@pytest.mark.parametrize("name", KNOWN)
def test_what_positions_alone_decide_is_left_out_of_a_mask(name):
    make, expected = KNOWN[name]

    def attend(x, is_token):
        return F.scaled_dot_product_attention(x, x, x, make(sg.arange(9), is_token))

    x, is_token = sample(2, 9, 4), np.arange(9) < 7
    (kernel,) = attention_kernels(attend, x, is_token, target=CUDA_TARGET)
    bias = dict(kernel.anchor.operands).get("bias")
    assert expected == (bias and {axis.name for axis in kernel.varies_with[bias]})
    with sg.config(device="reference"):
        mask = sg.asarray(make(sg.arange(9), sg.asarray(is_token)).numpy())
        plain = F.scaled_dot_product_attention(*[sg.asarray(x)] * 3, mask)
        assert_close(sg.jit(attend)(x, is_token), plain, 1e-6)


@pytest.mark.long("float64")
@pytest.mark.long("float16")
@pytest.mark.parametrize("dtype", [sg.float32, sg.float64, sg.float16], ids=str)
def test_gradients_ignore_what_lies_outside_the_bounds(fast_device, dtype):
    def gradients(g, q, k, v, own):
        def loss(*x):
            seen = (sg.arange(330) <= own) & (sg.arange(330) > own - 40)
            y = F.scaled_dot_product_attention(*x, seen, enable_gqa=True)
            return (y * g).sum(), y

        found, y = sg.grad(loss, (0, 1, 2), has_aux=True)(q, k, v)
        return y, *found

    shapes = [(2, 4, 90, 16)] * 2 + [(2, 2, 330, 16)] * 2
    arrays = [sample(*shape, seed=n, dtype=dtype) for n, shape in enumerate(shapes)]
    own = np.array([220, -5]).reshape(2, 1, 1, 1) + np.arange(90)[:, None]
    with sg.config(device="reference"):
        expected = gradients(*map(sg.asarray, (*arrays, own)))
    for x in arrays[2:]:
        x[0, :, :181], x[0, :, 310:], x[1, :, 85:] = np.nan, np.inf, np.nan
    tolerance = 3e-3 if dtype.is_half else 1e-5
    assert_each_close(sg.jit(gradients)(*arrays, own), expected, tolerance)
