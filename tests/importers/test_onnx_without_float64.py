"""Operators that are real functions of integers, on a device that has no float64."""

import dataclasses
import math

import numpy as np
import pytest
from onnx_texts import parsed

from snuggrad.onnx import load
from snuggrad.runtime.registry import get_device

ROWS = [
    [3, 4, 0],
    [-7, 0, 0],
    [-5, -5, -6],
    [2**24 + 1, 0, 0],
    [2**30 + 1, 2**30 + 1, 2**30 - 1],
    [0, 0, 0],
]


@pytest.fixture(autouse=True)
def without_float64(monkeypatch):
    device = get_device()
    monkeypatch.setattr(device, "_target", dataclasses.replace(device._target, has_float64=False))


def mean(row):
    return abs(sum(row)) // len(row) * (1 if sum(row) > 0 else -1)


def reduced(name, rows):
    text = f"(int64[{len(rows)}, 3] x) => (int64[{len(rows)}] y)"
    model = parsed(f"{text} {{ y = {name}<axes=[1], keepdims=0>(x) }}")
    return load(model)(np.array(rows))["y"].tolist()


@pytest.mark.parametrize(
    ("name", "exact", "rows"),
    [
        ("ReduceMean", mean, [*ROWS, [2**63 - 1, 2**63 - 2, 2**63 - 3], [-(2**63)] * 3]),
        ("ReduceL2", lambda row: math.isqrt(sum(x * x for x in row)), ROWS),
        ("ReduceLogSumExp", lambda row: int(np.logaddexp.reduce(np.float64(row))), ROWS),
        ("ReduceLogSum", lambda row: int(math.log(sum(row))), [ROWS[0], [1, 0, 0], ROWS[4]]),
    ],
)
def test_reductions_of_integers(name, exact, rows):
    assert reduced(name, rows) == [exact(row) for row in rows]


def test_an_integer_to_a_real_power():
    pairs = [(3, 39), (-3, 3), (0, 0), (999_999, 0.5), ((2**27 + 1) ** 2, 0.5), (4, 1.5), (2, -1)]
    pairs += [(1, -2), (10, 2.5), (0, 0.5)]
    n, (bases, exponents) = len(pairs), zip(*pairs, strict=True)
    model = parsed(f"(int64[{n}] x, float[{n}] e) => (int64[{n}] y) {{ y = Pow(x, e) }}")
    result = load(model)(np.array(bases), np.float32(exponents))["y"].tolist()
    assert result == [3**39, -27, 1, 999, 2**27 + 1, 8, 0, 1, 316, 0]
