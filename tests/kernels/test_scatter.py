"""Scatters whose indices repeat, or share a stride."""

import dataclasses

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.core.errors import IndexingError
from snuggrad.fusion.kernel import Scatter
from snuggrad.generators import scatter
from snuggrad.generators.scatter import OwnedScatter
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device


def table_gradient(table, ids, rows):
    return sg.grad(lambda x: (x[ids] * rows).sum())(table)


def padded_ids(rows, steps):
    ids = np.random.default_rng(0).integers(0, rows, steps)
    return np.where(np.arange(steps) % 100 < 60, ids, 0)


def test_padding_is_skipped_but_other_ids_are_checked(compiled):
    @sg.jit
    def gradient(table, ids, rows):
        return sg.grad(lambda x: (F.embedding(ids, x, 0) * rows).sum())(table)

    table, ids, rows = sample(500, 21), padded_ids(500, 333), sample(333, 21)
    expected, rows[ids == 0] = np.zeros_like(table), np.nan
    np.add.at(expected, ids[ids > 0], rows[ids > 0])
    np.testing.assert_array_equal(gradient(table, ids, rows), expected)
    (call,) = plan_of(gradient.__wrapped__, table, ids, rows).calls[-1:]
    assert scatter._adds_zero(call.kernel) is not None
    with pytest.raises(IndexingError):
        gradient(table, np.where(ids == ids[3], 500, ids), rows).numpy()


@pytest.mark.parametrize(("ballot", "unroll"), [(False, 1), (False, 4), (True, 1), (True, 8)])
def test_a_row_is_summed_in_the_order_of_its_steps(compiled, ballot, unroll, monkeypatch):
    target, default = get_device().target, OwnedScatter.default
    if ballot and target.subgroup < unroll + 1:
        pytest.skip("needs subgroups")

    def chosen(kernel, target):
        return dataclasses.replace(default(kernel, target), ballot=ballot, unroll=unroll, owners=4)

    monkeypatch.setattr(OwnedScatter, "default", chosen)
    steps = 333 + unroll + ballot  # so that no case finds another's program
    ids, rows, expected = padded_ids(50, steps), sample(steps, 21), np.zeros((50, 21), np.float32)
    np.add.at(expected, ids, rows)
    np.testing.assert_array_equal(sg.jit(table_gradient)(sample(50, 21), ids, rows), expected)


def test_a_small_table_is_a_reduction_on_a_gpu(compiled):
    arrays = sample(7, 3), padded_ids(7, 1500), sample(1500, 3)
    calls = plan_of(table_gradient, *arrays, target=CUDA_TARGET).calls
    assert not any(isinstance(call.kernel.anchor, Scatter) for call in calls)
    arrays[2][arrays[1] == 5, 1] = np.inf  # which must not reach other rows
    expected = np.zeros((7, 3))
    np.add.at(expected, *arrays[1:])
    assert_close(sg.jit(table_gradient)(*arrays).numpy(), expected.astype(np.float32), 1e-4)


def test_a_small_table_still_tests_its_indices(compiled):
    ids = padded_ids(7, 1500)
    counts = sg.jit(lambda ids: sg.scatter_add(sg.zeros(7, dtype=sg.int32), 0, ids, 1))
    np.testing.assert_array_equal(counts(ids), np.bincount(ids))
    ids[777] = 7
    with pytest.raises(IndexingError):
        counts(ids).numpy()
