"""Bags of embeddings."""

import numpy as np
import pytest
from helpers import sample

import snuggrad as sg
from snuggrad.nn import functional as F


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_padding_does_not_count_and_an_empty_bag_is_zero(fast_device, mode):
    weight, reduce = sample(5, 3), getattr(np, mode)
    ids, offsets = sg.asarray([1, 4, 2, 0, 3, 3]), sg.asarray([0, 3, 3])
    result = F.embedding_bag(ids, sg.asarray(weight), offsets, mode=mode, padding_idx=-1)
    expected = [reduce(weight[[1, 2]], 0), np.zeros(3), reduce(weight[[0, 3, 3]], 0)]
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-6)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 2, 1], [0, 4], [1]])
def test_offsets_must_rise_from_zero_within_the_ids(offsets):
    with sg.config(device="reference"), pytest.raises(sg.SnuggradError, match="out of range"):
        F.embedding_bag(sg.arange(3), sg.ones((3, 2)), sg.asarray(offsets)).numpy()
