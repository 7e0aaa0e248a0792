"""Channels-last (NHWC) convolutions: values, gradients, and what TMA can fetch."""

import numpy as np
import pytest
from convolution_cases import CONVOLUTIONS, FETCHED, convolution, with_gradients
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.fusion.kernel import Contraction
from snuggrad.generators.families import default_configs
from snuggrad.generators.matmul.hopper import HopperMatmul
from snuggrad.nn import functional as F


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


def test_images_become_channels_last_once_for_a_whole_network():
    def network(x, first, second):
        y = F.relu(F.conv2d(x, first.permute(0, 3, 1, 2), padding=1))
        return (F.conv2d(y, second.permute(0, 3, 1, 2), padding=1) + y).mean((2, 3))

    shapes = (2, 16, 8, 8), (32, 3, 3, 16), (32, 3, 3, 32)
    plan = plan_of(network, *map(sg.ones, shapes))
    kinds = [type(call.kernel.anchor).__name__ for call in plan.calls]
    assert kinds == ["Map", "Contraction", "Contraction", "Rows"]


@pytest.mark.parametrize("name", FETCHED)
def test_tma_fetches_the_windows(name):
    *shapes, options = FETCHED[name]
    inputs = (sg.ones(shape, dtype=sg.bfloat16) for shape in shapes)
    plan = plan_of(with_gradients(convolution(options)), *inputs, target=CUDA_TARGET)
    products = [call.kernel for call in plan.calls if isinstance(call.kernel.anchor, Contraction)]
    wide = [kernel for kernel in products if min(axis.extent for axis in kernel.axes[1:]) >= 32]
    assert len(wide) >= 2
    largest = max(operand.size for call in plan.calls for operand in call.kernel.operands)
    assert largest < 6 * max(map(np.prod, shapes))  # so no im2col matrix is materialised
    assert all(isinstance(default_configs(x, CUDA_TARGET)[0], HopperMatmul) for x in wide)


@pytest.mark.parametrize("name", FETCHED)
def test_half_precision_convolutions(name, fast_device):
    *shapes, options = FETCHED[name]
    f = with_gradients(convolution(options))
    check_against_reference(f, shapes, fast_device, sg.bfloat16, tolerance=2**-7)
