"""Products of uint8 by int8 on the CPU: exact in every layout and config, with VNNI and without."""

import dataclasses
import random

import numpy as np
import pytest
from helpers import plan_of
from onnx_texts import integers

import snuggrad as sg
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.weight_layout import product_layout, uploaded
from snuggrad.generators.families import default_configs, generate
from snuggrad.generators.matmul.cpu_words import byte_factors
from snuggrad.runtime.registry import get_device
from snuggrad.search.bench import Bench, arguments_of


@pytest.fixture(autouse=True)
def on_cpu():
    with sg.config(device="cpu"):
        yield


def product(a, b):
    return a.astype(sg.int32) @ b.astype(sg.int32)


def prepacked(m, k, n):
    layout = product_layout((k, n), False, sg.int8, get_device().target)
    stored = uploaded(integers(np.int8, k, n), layout, sg.int8).numpy()
    return (
        lambda a, b: product(a, wrap(layout.restored((k, n), node_of(b)))),
        integers(np.uint8, m, k),
        stored,
    )


CASES = {
    "plain": lambda: (product, integers(np.uint8, 2, 13, 70), integers(np.int8, 2, 70, 37)),
    "turned": lambda: (
        lambda a, b: product(a.T, b.T),
        integers(np.uint8, 131, 36),
        integers(np.int8, 21, 131),
    ),
    "extremes": lambda: (product, np.full((3, 64), 255, "u1"), np.full((64, 8), -128, "i1")),
    "prepacked": lambda: prepacked(19, 2101, 70),
    "one row": lambda: prepacked(1, 30, 5),
}


@pytest.mark.parametrize("case", CASES)
def test_every_config_is_exact(case):
    function, *arrays = CASES[case]()
    with sg.config(device="reference"):
        wanted = function(*map(sg.asarray, arrays)).numpy()
    np.testing.assert_array_equal(function(*map(sg.asarray, arrays)).numpy(), wanted)
    device, rng = get_device(), random.Random(0)
    (call,) = plan_of(function, *arrays).calls
    kernel, (config,) = call.kernel, default_configs(call.kernel, device.target)
    assert byte_factors(kernel, device.target)
    assert config.packs_right == (case not in ("prepacked", "one row"))
    bench = Bench(device, arguments_of(kernel), is_cold=False)
    for has_vnni in (device.target.has_vnni, False, device.target.has_vnni):
        target = dataclasses.replace(device.target, has_vnni=has_vnni)
        source = generate(kernel, config, target)
        assert ("vpdpbusd" in source.text) == has_vnni
        assert bench.measure(source, cutoff=0) is not None, config
        for _ in range(12):
            config = rng.choice(list(config.neighbours(kernel, target)))


def test_every_size_may_be_dynamic():
    m, k, n = (sg.Dim(name, max=80, min=1) for name in "mkn")
    jitted = sg.jit(product, dynamic={"a": {0: m, 1: k}, "b": {0: k, 1: n}})
    for m, k, n in (1, 1, 1), (7, 66, 17), (80, 79, 80):
        a, b = integers(np.uint8, m, k), integers(np.int8, k, n)
        got = jitted(sg.asarray(a), sg.asarray(b)).numpy()
        np.testing.assert_array_equal(got, a.astype("i") @ b.astype("i"))
