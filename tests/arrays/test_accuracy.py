"""Each transcendental function, held to the error that docs/arrays.md states for it."""

import math
import re
import sys
from pathlib import Path

import mpmath
import numpy as np
import pytest

import snuggrad as sg
from snuggrad.core.operators import C_FUNCTIONS

PAGE = (Path(__file__).parents[2] / "docs" / "arrays.md").read_text("utf-8")
BOUNDS = {
    name: [float(bound) for bound in bounds.split("|")]
    for names, bounds in re.findall(r"^\| (`.*`) \| ([0-9. |]+) \|$", PAGE.split("## Acc")[1], re.M)
    for name in re.findall(r"\w+", names)
}
if sys.platform == "win32":  # Microsoft's C runtime, as the page says below its table
    BOUNDS["expm1"][1] = 2
BINARY = {"pow", "atan2", "hypot"}
IN_MPMATH = {"pow": mpmath.power, "log2": lambda x: mpmath.log(x, 2)}


def arguments(name, dtype, count):
    """Every magnitude, the range where most values lie, and the neighbours of hard points."""
    random, info = np.random.default_rng(0), sg.finfo(dtype)
    reach = math.log2(info.max)
    hard = [np.ones(count), np.arange(count) * random.integers(1, 40, count) * math.pi / 2]
    x = np.concat(
        [
            2 ** random.uniform(-reach - dtype.digits, reach, count),
            2 ** random.uniform(-8, min(20, reach), count),
            random.uniform(0, 4, count),
            random.uniform(0, reach, count),
            *(points * (1 + random.integers(-3, 4, count) * info.eps) for points in hard),
        ]
    )
    x = (x * random.choice([-1, 1], len(x))).astype(dtype.numpy)
    if name not in BINARY:
        return [x]
    y = random.permutation(x)
    if name == "pow":  # results from underflow to overflow
        y = random.uniform(-reach - 30, reach + 2, len(x)) / np.log2(np.abs(x.astype(np.float64)))
        y[::2] = np.round(y[::2])
    return [x, y.astype(dtype.numpy)]


def errors(name, dtype, operands, actual):
    """In ulps. What is not finite must match, and is left out."""
    operands, actual = [x.astype(np.float64) for x in operands], actual.astype(np.float64)
    close = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(*operands)
    rounded = close.astype(dtype.numpy).astype(np.float64)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite], name)
    exponent = np.maximum(np.frexp(close)[1], 2 - dtype.max_exponent)
    ulp = np.ldexp(1.0, np.where(close == 0, 2 - dtype.max_exponent, exponent) - dtype.digits)
    found = np.where(is_finite, np.abs(actual - close) / ulp, 0)
    if dtype is sg.float64:  # NumPy is no better than what is tested
        exact = IN_MPMATH.get(name) or getattr(mpmath, name)
        is_plain = np.all(np.isfinite(operands) & np.not_equal(operands, 0), axis=0)
        with mpmath.workprec(100):
            for at in np.flatnonzero(is_finite & is_plain):
                found[at] = (
                    abs(exact(*(mpmath.mpf(x[at]) for x in operands)) - actual[at]) / ulp[at]
                )
    return found


def test_the_table_has_every_function():
    exact = {"floor", "ceil", "trunc", "rint", "copysign", "fmod"}
    assert set(BOUNDS) == {op.value for op in C_FUNCTIONS} - exact


@np.errstate(all="ignore")
def check_bounds(device, dtype):
    count = {2: 1000, 4: 30_000, 8: 200}[dtype.itemsize]
    given = {name: arguments(name, dtype, count) for name in BOUNDS}
    results = {name: getattr(sg, name)(*map(sg.asarray, given[name])) for name in BOUNDS}
    sg.realize(results)
    column = 2 if device != "cpu" else int(dtype is sg.float64)
    beyond = {}
    for name, result in results.items():
        found = errors(name, dtype, given[name], result.numpy())
        if not found.max() <= (1 if dtype.is_half else BOUNDS[name][column]):
            beyond[name] = found.max(), [x[found.argmax()] for x in given[name]]
    assert not beyond


def test_errors_in_float32(compiled):
    check_bounds(compiled, sg.float32)


@pytest.mark.parametrize("dtype", [sg.float16, sg.bfloat16, sg.float64], ids=str)
def test_errors_in_other_floats(fast_device, dtype):
    if fast_device == "reference":
        pytest.skip("the bounds are those of kernels")
    check_bounds(fast_device, dtype)


def test_an_angle_does_not_depend_on_its_neighbours(compiled):
    alone = np.random.default_rng(0).uniform(-99, 99, 4000).astype(np.float32)
    mixed = np.where(np.arange(4000) % 4, alone, np.float32(1e30))
    first, second = (sg.sin(sg.asarray(x)).numpy().reshape(-1, 4)[:, 1:] for x in (alone, mixed))
    np.testing.assert_array_equal(first, second)


def test_whole_powers_and_their_logarithms_are_exact_on_a_cpu():
    exponents = sg.arange(11.0, device="cpu")
    assert (10**exponents).tolist() == [10.0**n for n in range(11)]
    assert sg.log10(10**exponents).tolist() == sg.log2(2**exponents).tolist() == list(range(11))
