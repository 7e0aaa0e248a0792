"""The graph's primitives that become several kernels or a product, against `reference`."""

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad.core.operators import Op
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.graph import build
from snuggrad.graph.node import Geometry


def run(function, *arrays, dynamic=None):
    def on_tensors(x, *others):
        return [wrap(node) for node in function(*map(node_of, (x, *others)))]

    return [x.numpy() for x in sg.jit(on_tensors, dynamic=dynamic)(*arrays)]


def check_against_reference(function, *arrays, dynamic=None):
    with sg.config(device="reference"):
        expected = run(function, *arrays)
    for ours, theirs in zip(run(function, *arrays, dynamic=dynamic), expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(("shape", "axis"), [((5, 19), 1), ((3, 7, 11), 1), ((2, 3001), 1)])
def test_scan(compiled, shape, axis):
    check_against_reference(
        lambda x: [build.scan(op, x, axis) for op in (Op.ADD, Op.MAXIMUM)], sample(*shape)
    )


@pytest.mark.parametrize(("shape", "axis"), [((3, 19), 1), ((300, 2), 0)])
def test_sort_is_stable_with_nan_last(compiled, shape, axis):
    x = sample(*shape, dtype=sg.int8).astype(np.float32)
    x[x == 3], x[x == 4], x[x == 5] = np.nan, -0.0, np.inf
    (order,) = run(lambda x: [build.argsort(x, axis)], x)
    np.testing.assert_array_equal(order, np.argsort(x, axis, kind="stable"))


@pytest.mark.parametrize("length", [0, 1, 50, 1100])
def test_dynamic_scan_and_sort(fast_device, length):
    dynamic = {"x": {1: sg.Dim("length", max=1100)}}
    x = sample(2, length, dtype=sg.int32)
    check_against_reference(
        lambda x: [build.scan(Op.ADD, x, 1), build.argsort(x, 1)], x, dynamic=dynamic
    )


@pytest.mark.parametrize(("size", "step", "dilation"), [(3, 2, 1), (2, 2, 1), (3, 1, 2), (1, 3, 1)])
def test_windows_and_fold(fast_device, size, step, dilation):
    def function(x):
        windows = build.windows(x, 1, size, step, dilation)
        return windows, build.fold(build.elementwise(Op.ABS, windows), 1, 11, step, dilation)

    check_against_reference(function, sample(2, 11, 5))


GEOMETRIES = {
    "same": (Geometry((1, 1), ((1, 1), (1, 1)), (1, 1), 1), (2, 3, 9, 10), (5, 3, 3, 3)),
    "strided": (Geometry((2, 3), ((3, 0), (1, 2)), (1, 2), 2), (2, 4, 10, 11), (6, 2, 2, 3)),
    "depthwise": (Geometry((2,), ((1, 1),), (1,), 4), (3, 4, 21), (4, 1, 3)),
    "pointwise": (Geometry((2, 2), ((0, 0), (0, 0)), (1, 1), 1), (1, 5, 6, 6), (3, 5, 1, 1)),
}


def convolutions(geometry):
    def function(image, weights):
        result = build.conv(image, weights, geometry)
        back = build.conv_image(result, weights, geometry, image.shape)
        return result, back, build.conv_weights(image, result, geometry, weights.shape)

    return function


@pytest.mark.parametrize("name", GEOMETRIES)
def test_convolutions(fast_device, name):
    geometry, image, weights = GEOMETRIES[name]
    check_against_reference(convolutions(geometry), sample(*image), sample(*weights))


@pytest.mark.parametrize("name", GEOMETRIES)
def test_the_gradients_of_a_convolution_are_its_transposes(name):
    geometry, *shapes = GEOMETRIES[name]
    image, weights = (sample(*shape, dtype=sg.float64) for shape in shapes)
    with sg.config(device="reference"):
        result, back, by_weights = run(convolutions(geometry), image, weights)
    assert_close([(back * image).sum(), (by_weights * weights).sum()], [(result**2).sum()] * 2)


PRODUCTS = {
    "plain": (lambda a, b: a @ b, (300, 200), (200, 520)),
    "transposed": (lambda a, b: a.T @ b.T, (200, 136), (72, 200)),
    "ragged": (lambda a, b: (a @ b).abs() + b[:, :1], (3, 101, 77), (3, 77, 35)),
    "long sums": (lambda a, b: a.T @ b + 1, (4096, 64), (4096, 40)),
    "heads": (
        lambda a, b: a.permute(0, 2, 1, 3)[:, :, 8:] @ b.permute(0, 2, 3, 1),
        (2, 72, 3, 64),
        (2, 48, 3, 64),
    ),
    "shared left": (lambda a, b: (a * 2) @ b, (40, 64), (3, 64, 56)),
    "many tiles": (lambda a, b: a @ b.T, (4200, 72), (2100, 72)),
}


@pytest.mark.parametrize("dtype", [sg.bfloat16, sg.float16], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_half_precision_products(fast_device, name, dtype):
    function, *shapes = PRODUCTS[name]
    jitted = sg.jit(function)
    for seed in range(3):  # each call has its inputs at other addresses
        arrays = [sample(*shape, dtype=dtype, seed=seed) for shape in shapes]
        expected = function(*(sg.asarray(x, device="reference") for x in arrays))
        assert_close(jitted(*arrays), expected)


def test_half_precision_convolutions_and_dynamic_products(fast_device):
    geometry, image, weights = (
        Geometry((1, 1), ((1, 1), (1, 1)), (1, 1), 1),
        (2, 40, 12, 12),
        (48, 40, 3, 3),
    )
    check_against_reference(
        convolutions(geometry), *(sample(*s, dtype=sg.bfloat16) for s in (image, weights))
    )

    def products(x, w):
        return build.matmul(x, w), build.matmul(build.permute(x, (1, 0)), x)

    arrays = sample(45, 64, dtype=sg.bfloat16), sample(64, 72, dtype=sg.bfloat16)
    check_against_reference(products, *arrays, dynamic={"x": {0: sg.Dim("rows", max=200)}})
