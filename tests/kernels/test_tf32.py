"""TF32 is used only when it is asked for, and then rounds the factors and nothing else."""

import dataclasses

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.generators.families import default_configs, generate
from snuggrad.generators.matmul.tf32 import Tf32Matmul
from snuggrad.generators.matmul.tiled import TiledMatmul


def rounded(x):
    """To 11 bits, with ties away from zero."""
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


@pytest.mark.parametrize(("allowed", "family"), [(False, TiledMatmul), (True, Tf32Matmul)])
def test_tf32_is_opt_in(allowed, family):
    target = dataclasses.replace(CUDA_TARGET, allows_tf32=allowed)
    (call,) = plan_of(sg.matmul, sample(70, 50), sample(50, 90), target=target).calls
    config = default_configs(call.kernel, target)[0]
    assert isinstance(config, family)
    assert ("tf32" in generate(call.kernel, config, target).text) == allowed


@pytest.mark.parametrize(("m", "k", "n"), [(45, 150, 67), (1100, 77, 2050)])
def test_tf32_rounds_the_factors_on_cuda_alone(compiled, m, k, n):
    a, b = sample(m, k), sample(k, n)
    product = sg.jit(lambda a, b: a @ b + 1)
    assert_close(product(sg.asarray(a), sg.asarray(b)), a @ b + 1)
    with sg.config(tf32=True):
        expected = rounded(a) @ rounded(b) if compiled == "cuda" else a @ b
        assert_close(product(sg.asarray(a), sg.asarray(b)), expected + 1)
