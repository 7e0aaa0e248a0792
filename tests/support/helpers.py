"""What several test files share."""

import subprocess
import sys
import textwrap

import numpy as np

import snuggrad as sg
from snuggrad.core.named_targets import NAMED
from snuggrad.engine.pipeline import plan_graph
from snuggrad.runtime.registry import get_device

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}

CUDA_TARGET = NAMED["h100"]


def sample(*shape, dtype=sg.float32, seed=0):
    random = np.random.default_rng([seed, *shape])
    if dtype.is_float:
        return random.standard_normal(shape).astype(np.float32).astype(dtype.numpy)
    if dtype is sg.bool:
        return random.random(shape) < 0.5
    return random.integers(max(dtype.lowest, -9), 10, shape).astype(dtype.numpy)


def assert_close(actual, expected, tolerance=None):
    """Same shape and dtype. Floats may differ by their dtype's tolerance, of the largest value."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.name not in TOLERANCES:
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = tolerance or TOLERANCES[expected.dtype.name]
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def check(function, *arrays, oracle=None, tolerance=None):
    """`function(xp, *arrays)` gives the same with snuggrad for `xp` as with NumPy."""
    with np.errstate(all="ignore"):
        expected = oracle(*arrays) if oracle else function(np, *(a.copy() for a in arrays))
    actual = function(sg, *map(sg.asarray, arrays))
    if not isinstance(actual, tuple | list):
        actual, expected = [actual], [expected]
    sg.realize(actual)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, tolerance)


def plan_of(function, *arguments, target=None, dynamic=None):
    """The compiler's own plan for a call, for any target."""
    trace, _ = sg.jit(function, dynamic=dynamic)._trace(arguments, {})
    return plan_graph(trace.graph, target or get_device().target)


def run_python(code, *arguments, timeout=120, check=True):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert not (check and result.returncode), result.stderr
    return result
