"""Interpolation where the factor and the ratio of the lengths differ."""

import numpy as np
import pytest
from helpers import sample

import snuggrad as sg
from snuggrad.nn import functional as F


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_axis_that_keeps_its_length_is_kept(device, mode):
    rows = sg.asarray([[[[0.0, 0], [1, 1], [2, 2]]]])
    result = F.interpolate(rows, scale_factor=(1.3, 1.5), mode=mode)
    np.testing.assert_allclose(result.numpy()[0, 0], [[0] * 3, [1] * 3, [2] * 3], atol=1e-6)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("mode", "rank", "aligns"),
    [(mode, rank, None) for mode in ("nearest", "nearest-exact", "area") for rank in (1, 2, 3)]
    + [
        (mode, rank, aligns)
        for mode, rank in [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
        for aligns in (False, True)
    ],
)
def test_every_mode_matches_pytorch(mode, rank, aligns):
    torch = pytest.importorskip("torch")
    x = sample(1, 2, *(3, 20, 2)[:rank])
    for factors in [(1.3, 1.5), (1.3, 1.02), (2.3, 2.02), (1.3, 6.25), (2.3, 6.3), (0.7, 0.2)]:
        factors = (*factors, 1.4)[:rank]
        wanted = torch.nn.functional.interpolate(torch.tensor(x), None, factors, mode, aligns)
        got = F.interpolate(sg.asarray(x, device="reference"), None, factors, mode, aligns)
        np.testing.assert_allclose(got.numpy(), wanted, atol=2e-5, err_msg=str(factors))
