"""Convolutions with their channels last: values, gradients, and what reaches the copy engine."""

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.fusion.kernel import Contraction
from snuggrad.generators.families import default_configs
from snuggrad.generators.matmul.hopper import HopperMatmul
from snuggrad.nn import functional as F

CONVOLUTIONS = {
    "same": ((2, 16, 7, 6), (5, 16, 3, 3), {"padding": 1}),
    "few channels": ((2, 3, 11, 9), (4, 3, 7, 7), {"padding": 3, "stride": 2}),
    "strided": ((2, 17, 8, 7), (6, 17, 3, 3), {"padding": 1, "stride": 2}),
    "unequal steps": ((1, 2, 13, 9), (3, 2, 4, 5), {"padding": (3, 0), "stride": (3, 2)}),
    "steps past the filter": ((2, 4, 9, 10), (3, 4, 1, 2), {"stride": (2, 3)}),
    "patches": ((2, 3, 9, 8), (5, 3, 4, 4), {"stride": 4}),
    "dilated": ((1, 4, 12, 11), (2, 4, 3, 2), {"dilation": 2, "stride": (1, 2), "padding": 1}),
    "grouped": ((2, 6, 7, 7), (9, 2, 3, 3), {"groups": 3, "stride": 2, "padding": 1}),
    "depthwise": ((2, 6, 7, 7), (6, 1, 3, 3), {"groups": 6, "padding": 1}),
    "strided depthwise": ((2, 4, 7, 8), (8, 1, 3, 3), {"groups": 4, "stride": 2}),
    "many pixels": ((2, 16, 46, 45), (3, 16, 3, 3), {"padding": 1}),
    "line": ((2, 5, 14), (3, 5, 3), {"stride": 2, "padding": 4}),
    "volume": ((1, 2, 5, 6, 4), (3, 2, 3, 2, 3), {"stride": 2, "padding": 1}),
}
FETCHED = {
    "same": ((4, 64, 14, 12), (96, 64, 3, 3), {"padding": 1}),
    "valid": ((3, 128, 9, 11), (64, 128, 3, 3), {}),
    "strided": ((5, 64, 14, 13), (128, 64, 3, 3), {"padding": 1, "stride": 2}),
    "pointwise strided": ((4, 128, 14, 14), (64, 128, 1, 1), {"stride": 2}),
    "ragged channels": ((3, 40, 9, 10), (72, 40, 3, 3), {"padding": 1}),
    "dilated": ((2, 64, 15, 15), (64, 64, 3, 3), {"padding": 2, "dilation": 2}),
    "few channels": ((3, 3, 32, 30), (64, 3, 7, 7), {"padding": 3, "stride": 2}),
    "long sums": ((64, 64, 14, 14), (64, 64, 3, 3), {"padding": 1}),
    "line": ((3, 80, 50), (64, 80, 3), {"padding": 1}),
    "volume": ((2, 64, 5, 6, 7), (64, 64, 3, 3, 3), {"padding": 1}),
}


def with_gradients(f):
    def run(x, weights):
        def loss(x, weights):
            result = f(x, weights)
            mix = sg.arange(result.size, device=x.device).reshape(result.shape) % 7 - 3
            return (result * mix.astype(x.dtype)).sum()

        return f(x, weights), *sg.grad(loss, argnums=(0, 1))(x, weights)

    return run


def convolution(options):
    return lambda x, weights: getattr(F, f"conv{x.ndim - 2}d")(x, weights, **options)


def check_against_reference(f, shapes, device, dtype=sg.float32, tolerance=1e-5):
    arrays = [sample(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    actual, expected = (
        sg.jit(f)(*(sg.asarray(x, dtype=dtype, device=where) for x in arrays))
        for where in (device, "reference")
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_its_gradients(name, fast_device):
    *shapes, options = CONVOLUTIONS[name]
    check_against_reference(with_gradients(convolution(options)), shapes, fast_device)


AFTERWARDS = {
    "batch norm": lambda y: F.batch_norm(y, None, None, training=True),
    "group norm": lambda y: F.group_norm(y, 2),
    "pooling": lambda y: F.avg_pool2d(F.max_pool2d(y, 3, 2, 1), 2, 1),
    "slices": lambda y: sg.concat([y[:, 1:3, ::2], y[:, ::-1, 1::2] * 2], axis=1),
    "across channels": lambda y: F.softmax(y, axis=1) + y.mean(2, keepdims=True),
    "split channels": lambda y: y.reshape(2, 2, 3, 6, 8).max(2) * y[:, :2],
    "flattened": lambda y: y.reshape(2, -1).tanh().sum(0),
    "upsampling": lambda y: F.interpolate(y, scale_factor=2) + 1,
}


@pytest.mark.parametrize("name", AFTERWARDS)
def test_what_follows_a_convolution(name, fast_device):
    f = with_gradients(lambda x, weights: AFTERWARDS[name](F.conv2d(x, weights, padding=1)))
    check_against_reference(f, [(2, 4, 6, 8), (6, 4, 3, 3)], fast_device, tolerance=1e-4)


def test_an_infinity_reaches_only_its_own_windows(compiled):
    x = np.zeros((1, 1, 3, 3), np.float32)
    x[0, 0, 1, 1] = np.inf
    weights = sg.ones((1, 1, 3, 3), device=compiled)
    spread = F.conv_transpose2d(sg.asarray(x, device=compiled), weights, stride=2).numpy()
    np.testing.assert_array_equal(spread[0, 0], np.pad(np.full((3, 3), np.inf), 2))


def test_images_are_turned_once_for_a_whole_network():
    def network(x, first, second):
        y = F.relu(F.conv2d(x, first.permute(0, 3, 1, 2), padding=1))
        return (F.conv2d(y, second.permute(0, 3, 1, 2), padding=1) + y).mean((2, 3))

    shapes = (2, 16, 8, 8), (32, 3, 3, 16), (32, 3, 3, 32)
    plan = plan_of(network, *map(sg.ones, shapes))
    kinds = [type(call.kernel.anchor).__name__ for call in plan.calls]
    assert kinds == ["Map", "Contraction", "Contraction", "Rows"]


@pytest.mark.parametrize("name", FETCHED)
def test_the_copy_engine_fetches_the_windows(name):
    *shapes, options = FETCHED[name]
    inputs = (sg.ones(shape, dtype=sg.bfloat16) for shape in shapes)
    plan = plan_of(with_gradients(convolution(options)), *inputs, target=CUDA_TARGET)
    products = [call.kernel for call in plan.calls if isinstance(call.kernel.anchor, Contraction)]
    wide = [kernel for kernel in products if min(axis.extent for axis in kernel.axes[1:]) >= 32]
    assert len(wide) >= 2
    largest = max(operand.size for call in plan.calls for operand in call.kernel.operands)
    assert largest < 6 * max(map(np.prod, shapes))  # so no windows are stored
    assert all(isinstance(default_configs(x, CUDA_TARGET)[0], HopperMatmul) for x in wide)


@pytest.mark.parametrize("name", FETCHED)
def test_half_precision_convolutions(name, fast_device):
    *shapes, options = FETCHED[name]
    f = with_gradients(convolution(options))
    check_against_reference(f, shapes, fast_device, sg.bfloat16, tolerance=2**-7)
