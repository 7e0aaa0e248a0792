"""What several test files share."""

import contextlib
import gc
import os
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest

import snuggrad as sg
from snuggrad.core.named_targets import NAMED
from snuggrad.engine.pipeline import plan_graph
from snuggrad.runtime.registry import get_device

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}
SHORTEST_ROW = 8  # fewer elements may all be small by chance
OUTLIER = 16  # times the median of its row

CUDA_TARGET = NAMED["h100"]

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def sample(*shape, dtype=sg.float32, seed=0):
    random = np.random.default_rng([seed, *shape])
    if dtype.is_float:
        return random.standard_normal(shape).astype(np.float32).astype(dtype.numpy)
    if dtype is sg.bool:
        return random.random(shape) < 0.5
    return random.integers(max(dtype.lowest, -9), 10, shape).astype(dtype.numpy)


def row_scales(values):
    """The size of the terms that each element is likely a sum of, judged from its row.

    That is the row's largest value, unless it is an outlier. Short rows are taken together.
    """
    length = 1
    for size in reversed(values.shape):
        length *= size if length < SHORTEST_ROW else 1
    rows = np.where(np.isfinite(values), np.abs(values), 0).reshape(-1, length)
    ordered = np.sort(rows, axis=1)
    middle = length - 1 - np.count_nonzero(rows, axis=1, keepdims=True) // 2  # of those not zero
    usual = np.minimum(ordered[:, -1:], OUTLIER * np.take_along_axis(ordered, middle, axis=1))
    return np.maximum(rows, usual).reshape(values.shape)


def largest(values, axes):
    """The largest finite magnitude along these axes, as a `scale` for `assert_close`."""
    values = np.abs(np.asarray(values).astype(np.float64))
    return values.max(axes, keepdims=True, initial=0, where=np.isfinite(values))


def assert_close(actual, expected, tolerance=None, scale=0):
    """Same shape and dtype. Each float may differ by its dtype's tolerance, of its row's scale.

    Where a whole row comes of cancellation, `scale` gives the size of the terms that cancelled.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.name not in TOLERANCES or not expected.size:
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = tolerance or TOLERANCES[expected.dtype.name]
    smallest_normal = float(ml_dtypes.finfo(expected.dtype).tiny)  # precision ends there
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    allowed = tolerance * np.maximum(np.maximum(row_scales(expected), scale), smallest_normal)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    errors = np.abs(np.where(is_finite, actual, 0) - np.where(is_finite, expected, 0)) / allowed
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    assert errors[worst] <= 1, (
        f"{np.count_nonzero(~(errors <= 1))} of {errors.size} elements differ. At {worst} of "
        f"{errors.shape}, {actual[worst]:.9g} is not {expected[worst]:.9g} +- {allowed[worst]:.2g}."
    )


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


@contextlib.contextmanager
def only_free(nbytes, device=None):
    gc.collect()
    sg.memory.release_cache(device)
    before = sg.memory.stats(device)
    sg.memory.set_limit(before.used_bytes + before.cached_bytes + nbytes, device)
    try:
        yield
    finally:
        sg.memory.set_limit(before.limit_bytes, device)


def looped(function, in_axes, out_axis=0):
    """The meaning of `vmap`, for a function of tensors that gives a list of them."""

    def mapped(*arguments):
        pairs = list(zip(arguments, in_axes, strict=True))
        (size,) = {x.shape[axis] for x, axis in pairs if axis is not None}
        each = [
            function(*(x if axis is None else sg.moveaxis(x, axis, 0)[n] for x, axis in pairs))
            for n in range(size)
        ]
        return [sg.stack(same, axis=out_axis) for same in zip(*each, strict=True)]

    return mapped
