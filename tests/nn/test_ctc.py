"""CTC against the sum over all alignments."""

import itertools

import numpy as np
import pytest
from helpers import sample

import snuggrad as sg
from snuggrad.nn import functional as F

TARGETS, FRAMES = [[1, 1], [2, 1, 2], [], [2, 2]], [4, 3, 2, 2]  # the last does not fit
LENGTHS = list(map(len, TARGETS))
PADDED = np.array([[*x, -100, -100, -100][:3] for x in TARGETS])


def by_enumeration(x, target):
    """The loss and its gradient, for one example."""
    total, gradient = 0.0, np.zeros(x.shape)
    for path in itertools.product(range(x.shape[1]), repeat=len(x)):
        if [label for label, _ in itertools.groupby(path) if label] == target:
            total += (chance := np.exp(x[range(len(x)), path].sum()))
            gradient[range(len(x)), path] -= chance
    return (-np.log(total), gradient / total) if total else (np.inf, gradient)


def test_losses_and_gradients(fast_device):
    x = sample(4, 4, 3)
    logs = sg.asarray(x, requires_grad=True)

    @sg.jit
    def step(targets, frames, lengths):
        losses = F.ctc_loss(logs, targets, frames, lengths, reduction="none")
        losses.sum().backward()
        return losses

    losses = step(*map(sg.asarray, (PADDED, FRAMES, LENGTHS))).numpy()
    for n, (target, frames) in enumerate(zip(TARGETS, FRAMES, strict=True)):
        loss, gradient = by_enumeration(x[:frames, n], target)
        np.testing.assert_allclose(losses[n], loss, atol=1e-5)
        gradient = np.pad(gradient, [(0, 4 - frames), (0, 0)])
        np.testing.assert_allclose(logs.grad.numpy()[:, n], gradient, atol=1e-5)


def test_joined_targets_and_the_mean():
    x = sample(4, 4, 3)
    with sg.config(device="reference"):
        joined = sg.asarray(PADDED[PADDED >= 0])
        loss = F.ctc_loss(sg.asarray(x), joined, FRAMES, LENGTHS, zero_infinity=True)
    each = [by_enumeration(x[: FRAMES[n], n], TARGETS[n])[0] / max(LENGTHS[n], 1) for n in range(3)]
    assert loss.item() == pytest.approx(sum(each) / 4, abs=1e-5)


@pytest.mark.parametrize(
    ("targets", "frames", "lengths"),
    [([[3]], [4], [1]), ([[1]], [5], [1]), ([[1]], [4], [2]), ([[1]], [-1], [1]), ([1], [4], [2])],
)
def test_a_label_or_a_length_out_of_range_raises(targets, frames, lengths):
    with sg.config(device="reference"), pytest.raises(sg.SnuggradError, match="out of range"):
        F.ctc_loss(sg.zeros((4, 1, 3)), sg.asarray(targets), frames, lengths).item()
