"""OpenCL on a CPU, with the kernels that suit it. Other tests need --as-shipped for that."""

import dataclasses

import numpy as np
import pytest
from helpers import assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.generators.families import default_configs, generate
from snuggrad.generators.matmul.cpu import PackedMatmul
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device

pytestmark = pytest.mark.filterwarnings("error:(?s).*warning:UserWarning:pyopencl")

CASES = {
    "matmul": (lambda a, b, c: (a @ b + c).tanh(), [(2, 45, 300), (2, 300, 67), (67,)]),
    "matmul transposed": (lambda a, b: a.T @ b.T, [(130, 37), (48, 130)]),
    "one panel": (sg.matmul, [(16, 768), (768, 768)]),  # which keeps no sums in local memory
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), [(2, 16, 7, 5), (24, 16, 3, 3)]),
    "vector products": (lambda x, w: F.softmax(x @ w, -1) @ w.T, [(1, 70), (70, 96)]),
    "transpose": (lambda x, y: x.T + y, [(203, 72), (72, 203)]),
    "scan": (lambda x: sg.cumulative_sum(x, axis=0), [(9, 75)]),
    "functions": (lambda x: (40 * x).exp().log() + F.gelu(x), [(90, 104)]),
    "decoding": (F.scaled_dot_product_attention, [(1, 2, 1, 64), *[(1, 2, 300, 64)] * 2]),
    "long softmax": (lambda x: F.softmax(x, -1), [(5, 1003)]),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 40, 16)] * 3),
}


@pytest.fixture
def driver(request, monkeypatch):
    monkeypatch.setenv("PYOPENCL_COMPILER_OUTPUT", "1")  # so that a warning holds the build's log
    if "opencl" not in (request.config.getoption("--devices") or "opencl"):
        pytest.skip("not among --devices")
    try:
        device = get_device("opencl")
    except sg.SnuggradError as error:
        pytest.skip(str(error))
    if not device.target.is_cpu_driver:
        pytest.skip("OpenCL runs on a GPU")
    return device


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_the_reference(driver, case):
    function, shapes = CASES[case]
    arrays = [sample(*shape, seed=n) for n, shape in enumerate(shapes)]
    ours, expected = (
        function(*(sg.asarray(x, device=name) for x in arrays)) for name in ("opencl", "reference")
    )
    assert_close(ours, expected, 1e-4)


def test_products_are_written_with_whole_vectors(driver):
    matrix = np.ones((96, 96), np.float32)
    kernel = plan_of(lambda a, b: a @ b, matrix, matrix.copy()).calls[0].kernel
    config = default_configs(kernel, driver.target)[0]
    assert isinstance(config, PackedMatmul)
    assert generate(kernel, config, driver.target).text.count("= fused_float8(") == 12
    for size in (4 << 10, 32 << 10):
        small = dataclasses.replace(driver.target, local_bytes=size)
        assert generate(kernel, default_configs(kernel, small)[0], small).local_bytes <= size
