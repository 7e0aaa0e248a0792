"""Imported PyTorch models give PyTorch's outputs, gradients and buffers."""

import copy
import functools

import numpy as np
import pytest
from helpers import assert_close

import snuggrad as sg

pytestmark = pytest.mark.peers
ARCHITECTURES = ["gpt2", "bert", "llama", "vit", "resnet", "t5", "encoder"]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def models(torch):
    pytest.importorskip("transformers")
    import torch_models

    return torch_models


def arrays(inputs):
    return {name: x.numpy() for name, x in inputs.items()}


def loss_and_output(result):
    if hasattr(result, "logits"):
        return result.loss, result.logits
    return (result[..., ::2] * result[..., 1::2]).mean(), result


def assert_same_step(model, peer, inputs):
    """The output, every gradient and every buffer after one backward pass."""

    @sg.jit
    def step(inputs):
        loss, output = loss_and_output(model(**inputs))
        loss.backward()
        return loss, output

    peer.zero_grad()
    ours, theirs = step(arrays(inputs)), loss_and_output(peer(**inputs))
    theirs[0].backward()
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b.detach(), 1e-4)
    parameters = dict(model.named_parameters())
    assert parameters.keys() == dict(peer.named_parameters()).keys()
    largest = max(x.grad.abs().max().item() for x in peer.parameters() if x.grad is not None)
    for name, x in peer.named_parameters():
        if x.grad is None:
            assert parameters[name].grad is None, name
        elif x.grad.abs().max() < 1e-6 * largest:  # zero but for rounding, as for a key's bias
            assert np.abs(parameters[name].grad.numpy()).max() < 1e-5 * largest, name
        else:
            assert_close(parameters[name].grad, x.grad, 1e-4)
    state = model.state_dict()
    assert state.keys() == peer.state_dict().keys()
    for name, x in peer.state_dict().items():
        assert_close(state[name], x, 1e-4)


@functools.cache
def imported(make):
    peer, inputs = make()
    return sg.from_torch(peer, (), inputs, device="reference"), peer, inputs


def check_architecture(make, device):
    model, peer, inputs = imported(make)
    assert_same_step(copy.deepcopy(model).to(device), copy.deepcopy(peer), inputs)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(models, name, fast_device):
    check_architecture(getattr(models, name), fast_device)


def test_one_architecture_on_every_device(models, device):
    check_architecture(models.gpt2, device)
