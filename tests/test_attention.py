"""Attention and its gradients in half precision, which Hopper runs as fused kernels."""

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.frontend.handle import node_of, wrap
from snuggrad.generators.families import default_configs, generate
from snuggrad.graph import build
from snuggrad.graph.node import AttentionGradient

# heads, key heads, queries, keys, features, diagonal, whether there is a bias
CASES = {
    "causal": (2, 2, 384, 384, 64, 0, False),
    "wide": (2, 2, 256, 320, 128, None, False),
    "ragged and grouped": (4, 2, 77, 201, 40, 124, False),
    "blind rows": (1, 1, 300, 100, 96, -170, False),
    "masked": (3, 1, 130, 75, 32, None, True),
}


def with_gradients(diagonal):
    def function(gradient, *inputs):
        nodes = [node_of(x) for x in inputs]
        result = build.attention(nodes, 0.2, diagonal)
        sources = (result, node_of(gradient), *nodes)
        gradients = (
            build.derive(AttentionGradient(result.op, n), sources, x.shape, x.dtype)
            for n, x in enumerate(nodes[:3])
        )
        return [wrap(node) for node in (result, *gradients)]

    return function


def inputs_of(case, dtype):
    heads, key_heads, queries, keys, features, _, has_bias = CASES[case]
    shapes = [(2, heads, queries, features)] * 2 + [(2, key_heads, keys, features)] * 2
    arrays = [sample(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]
    if has_bias:
        bias = sample(2, heads, queries, keys, dtype=dtype)
        bias[bias.astype(np.float32) > 0.5] = bias[:, :, 3] = -np.inf
        arrays.append(bias)
    return arrays


@pytest.mark.parametrize("dtype", [sg.bfloat16, sg.float16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_against_reference(fast_device, case, dtype):
    function, arrays = with_gradients(CASES[case][5]), inputs_of(case, dtype)
    expected = function(*(sg.asarray(x, device="reference") for x in arrays))
    for ours, theirs in zip(sg.jit(function)(*arrays), expected, strict=True):
        assert_close(ours, theirs, 2e-2 if dtype is sg.bfloat16 else 3e-3)


def test_hopper_stores_no_scores():
    inputs = [sg.zeros((1, 4, 8192, 64), dtype=sg.bfloat16) for _ in range(4)]
    plan = plan_of(with_gradients(0), *inputs, target=CUDA_TARGET)
    assert len(plan.calls) == 4
    assert plan.arena_bytes == 2 * 4 * 8192 * 4  # the softmax's denominators, and one dot a row


@pytest.mark.parametrize("case", ["wide", "masked"])
def test_hopper_kernels_compile_without_a_gpu(case):
    pytest.importorskip("cuda.bindings.nvrtc")
    from snuggrad.runtime.cuda.compiler import compile_cuda

    arrays = inputs_of(case, sg.bfloat16)
    for call in plan_of(with_gradients(CASES[case][5]), *arrays, target=CUDA_TARGET).calls:
        source = generate(call.kernel, default_configs(call.kernel, CUDA_TARGET)[0], CUDA_TARGET)
        assert compile_cuda(source.text, "sm_90").startswith(b"\x7fELF")
