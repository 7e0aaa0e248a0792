"""Whole training steps: under `jit` and not, beside PyTorch, resumed, and in flat memory."""

import copy
import gc
import queue
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.models import GPT2, GPT2Config, ResNet
from snuggrad.nn import functional as F

both_ways = pytest.mark.parametrize("jit", [sg.jit, lambda f: f], ids=["jit", "plain"])
ROOT = Path(__file__).parents[2]
X, Y = sample(32, 6), np.arange(32) % 3


@pytest.fixture(autouse=True)
def seeded():
    sg.random.seed(0)


def network():
    return nn.Sequential(
        nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 3)
    )


def stepper(model, optimizer, loss_of=None, after=lambda: None):
    def step(x, y):
        loss = loss_of(x, y) if loss_of else F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        after()
        return loss

    return step


def batch(*arrays):
    return [sg.asarray(x) for x in arrays or (X, Y)]


def assert_same_state(a, b, tolerance=None):
    for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True):
        assert_close(x, y.numpy(), tolerance)


@pytest.mark.long("opencl")
def test_a_jitted_step_equals_the_plain_one(device):
    models = [model := network(), copy.deepcopy(model)]
    losses = []
    for model, jit in zip(models, (sg.jit, lambda f: f), strict=True):
        sg.random.seed(1)
        step = jit(stepper(model, optim.AdamW(model.parameters(), 0.01)))
        losses.append(np.float32([step(*batch()).item() for _ in range(3)]))
    assert_close(*losses)
    assert_same_state(*models)
    assert models[0][1].num_batches_tracked.item() == 3


def test_a_tiny_gpt_learns_under_autocast(fast_device):
    model = GPT2(GPT2Config(vocab_size=19, n_positions=12, n_embd=32, n_layer=1, n_head=2))
    loss_of = sg.autocast(sg.bfloat16)(model.loss)
    step = sg.jit(stepper(model, optim.AdamW(model.parameters(), 0.01), loss_of))
    tokens = np.arange(4 * 13).reshape(4, 13) * 7 % 19
    losses = [step(*batch(tokens[:, :-1], tokens[:, 1:])).item() for _ in range(30)]
    assert losses[0] > 2.8 and losses[-1] < 0.2


def test_micro_batches_and_a_clipped_update_equal_one_large_batch(fast_device):
    large = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    small, captures = copy.deepcopy(large), queue.SimpleQueue()  # which jit does not watch
    optimizers = {x: optim.SGD(x.parameters(), 0.5, momentum=0.9) for x in (large, small)}

    def update(model):
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.05).shape == ()
        optimizers[model].step()

    @sg.jit
    def accumulate(x, y):
        captures.put(None)
        (F.cross_entropy(small(x), y) / 8).backward()

    jitted_update = sg.jit(update)
    for _ in range(3):
        for start in range(0, 32, 4):
            accumulate(*batch(X[start : start + 4], Y[start : start + 4]))
        jitted_update(small)
        F.cross_entropy(large(sg.asarray(X)), sg.asarray(Y)).backward()
        update(large)
    assert_same_state(small, large)
    assert captures.qsize() == 2  # with gradients there already, and without


def test_one_capture_trains_on_every_batch_size(fast_device):
    def build():
        layers = nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.MaxPool1d(2), nn.Flatten()
        return nn.Sequential(*layers, nn.LayerNorm(4), nn.Linear(4, 3))

    models = [model := build(), copy.deepcopy(model)]
    rows = {0: sg.Dim("rows", min=2, max=32)}
    plain, jitted = (stepper(x, optim.SGD(x.parameters(), 0.1)) for x in models)
    jitted = sg.jit(jitted, dynamic={"x": rows, "y": rows})
    for size in (32, 5):
        arrays = X[:size, None], Y[:size]
        assert_close(jitted(*batch(*arrays)), plain(*batch(*arrays)).numpy())
    assert_same_state(*models, 1e-4)


def test_gradients_pass_between_jit_and_plain_code():
    w = nn.Parameter(sg.ones(2))
    add = sg.jit(lambda x: (w * x).sum().backward())
    add(sg.asarray([1.0, 2.0]))
    first, kept = w.grad, w.grad.copy()
    (w * 10).sum().backward()
    add(sg.asarray([1.0, 2.0]))
    assert (w.grad is first, first.tolist(), kept.tolist()) == (True, [12, 14], [1, 2])
    w.grad = sg.zeros(2)
    add(sg.ones(2))
    assert (w.grad.tolist(), first.tolist()) == ([1, 1], [12, 14])
    square = sg.jit(lambda x: (x * x).sum().backward())
    for x in (nn.Parameter(sg.full(1, float(n))) for n in (1, 2)):
        square(x)
        square(x)
        assert x.grad.item() == 4 * x.item()
    assert sg.jit(sg.grad(lambda x: (x * w).sum()))(sg.ones(2)).tolist() == [1, 1]


def test_a_gradient_never_ends_silently_at_jit():
    w, state = nn.Parameter(sg.ones(1)), sg.zeros(1)
    double, inner = sg.jit(lambda x: x * 2), sg.jit(lambda x: (x * w).sum().backward())
    double(sg.ones(1))
    inner(sg.ones(1))
    sg.jit(lambda: state.__iadd__(w))()
    curved = nn.Parameter(sg.ones(1))
    (curved**3).sum().backward(create_graph=True)
    for mistake in (
        sg.jit(lambda: (curved.grad * curved).sum().backward()),
        lambda: (double(w) + w).sum().backward(),
        lambda: inner(w * 3),
        lambda: (state * w).sum().backward(),
    ):
        with pytest.raises(sg.SnuggradError, match="cannot pass into or out of"):
            mistake()
    with pytest.raises(sg.SnuggradError, match="requires_grad"):
        sg.jit(lambda x: x.requires_grad_())(sg.ones(1))


def test_a_capture_follows_modes_and_modules():
    model, x, captures = network(), sg.asarray(X), queue.SimpleQueue()
    run = sg.jit(lambda: (captures.put(None), model(x))[1])
    for _ in range(2):
        model.train()
        assert run().tolist() != run().tolist()
        model.eval()
        assert_close(run(), model(x).numpy())
    assert captures.qsize() == 2
    with sg.no_grad():
        assert not run().requires_grad
    with sg.autocast(sg.float16):
        assert run().dtype is sg.float16
    model[2] = nn.ReLU()
    assert_close(run(), model(x).numpy())
    model.to(sg.float64)
    assert_close(run(), model(x).numpy())


@both_ways
def test_a_resumed_run_continues_bit_for_bit(jit, tmp_path):
    def start():
        model = network()
        optimizer = optim.AdamW(model.parameters(), 0.01)
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        return [model, optimizer, schedule], jit(stepper(model, optimizer, after=schedule.step))

    def go_on(parts, step):
        losses = [step(*batch()).item() for _ in range(4)]
        return losses, [x.tolist() for x in parts[0].state_dict().values()]

    first, path = start(), tmp_path / "checkpoint"
    go_on(*first)
    sg.save([sg.random.get_state(), [x.state_dict() for x in first[0]]], path)
    expected = go_on(*first)
    for parts, step in (start(), first):  # from nothing, and into a step that has been captured
        random, states = sg.load(path)
        sg.random.set_state(random)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        assert go_on(parts, step) == expected


@pytest.mark.long
def test_a_plain_loop_keeps_memory_flat():
    model, total, used, objects = network(), sg.asarray(0.0), [], []
    step = stepper(model, optim.SGD(model.parameters(), 0.01, momentum=0.9))
    for n in range(1050):
        total += step(*batch())
        used.append(sg.memory.stats().used_bytes)
        # At the same point after `total` has been computed, and its program has been cached.
        if n in (10 + 513, 10 + 2 * 513):
            gc.collect()
            objects.append(len(gc.get_objects()))
    assert max(used[520:1000]) <= max(used[:520])
    assert max(used) < used[2] + 520 * 256  # a loss each, and no batch
    assert objects[1] < objects[0] + 2000
    assert total.item() / 1050 < 1


def losses_of(model, optimizer, loss_of, batches, jit):
    step = jit(stepper(model, optimizer, loss_of))
    return np.array([step(x, y).item() for x, y in batches])


def peer_losses(model, optimizer, loss_of, batches):
    import torch

    tensors = [[torch.tensor(x) for x in arrays] for arrays in batches]
    step = stepper(model, optimizer, loss_of, after=optimizer.zero_grad)
    return np.array([step(x, y).item() for x, y in tensors])


@pytest.mark.peers
def test_the_small_gpt_follows_pytorch(fast_device):
    if fast_device == "reference":
        pytest.skip("too slow in NumPy")
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    sizes = {"vocab_size": 256, "n_positions": 256, "n_embd": 256, "n_layer": 4, "n_head": 4}
    rates = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    torch.manual_seed(0)
    peer = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates))
    state = {name: x.numpy().copy() for name, x in peer.transformer.state_dict().items()}
    text = np.frombuffer(Path(np.lib.npyio.__file__).with_name("_npyio_impl.py").read_bytes(), "u1")
    rows = text[: 20 * 2 * 257].astype(np.int64).reshape(20, 2, 257)
    batches = [(x[:, :-1].copy(), x[:, 1:].copy()) for x in rows]

    def peer_loss(x, y):
        return torch.nn.functional.cross_entropy(peer(x).logits.flatten(0, 1), y.flatten())

    expected = peer_losses(peer, torch.optim.AdamW(peer.parameters(), 3e-4), peer_loss, batches)
    for jit in (sg.jit, lambda f: f):
        model = GPT2(GPT2Config(**sizes))
        model.load_state_dict(state)
        optimizer = optim.AdamW(model.parameters(), 3e-4)
        losses = losses_of(model, optimizer, model.loss, (batch(*x) for x in batches), jit)
        np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-3)


def peer_resnet(model, dtype):
    """Hugging Face's ResNet-18, whose tensors come in the same order, and ours with its weights."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=10
    )
    peer = transformers.ResNetForImageClassification(config).to(getattr(torch, dtype.name))
    pairs = [
        zip(
            [x for x in model.state_dict() if ("downsample" in x) == is_shortcut],
            [
                x.numpy().copy()
                for name, x in peer.state_dict().items()
                if ("shortcut" in name) == is_shortcut
            ],
            strict=True,
        )
        for is_shortcut in (False, True)
    ]
    model.to(dtype).load_state_dict(dict([*pairs[0], *pairs[1]]))
    return peer


@pytest.mark.peers
@pytest.mark.parametrize("dtype, steps", [(sg.float64, 20), (sg.float32, 1)], ids=str)
def test_resnet_follows_pytorch(dtype, steps, fast_device):
    if fast_device == "reference":
        pytest.skip("too slow in NumPy")
    torch, _ = map(pytest.importorskip, ("torch", "transformers"))
    model = ResNet(18, 10)
    peer = peer_resnet(model, dtype)
    batches = [
        (sample(4, 3, 40, 40, dtype=dtype, seed=n), (np.arange(4) + n) % 10)
        for n in range(steps + 1)
    ]

    def peer_loss(x, y):
        return torch.nn.functional.cross_entropy(peer(x).logits, y)

    expected = peer_losses(peer, torch.optim.AdamW(peer.parameters(), 1e-4), peer_loss, batches)
    for twin, jit in ((copy.deepcopy(model), sg.jit), (model, lambda f: f)):
        optimizer = optim.AdamW(twin.parameters(), 1e-4)
        losses = losses_of(twin, optimizer, None, (batch(*x) for x in batches), jit)
        np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-3)


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_gpt_example_resumes(example, tmp_path):
    sizes = "--layers", 1, "--width", 32, "--context", 16, "--steps", 8, "--save-every", 4
    example("train_gpt.py", *sizes, "--checkpoint", tmp_path / "whole")
    example("train_gpt.py", *sizes, "--checkpoint", tmp_path / "parts", "--stop-at", 4)
    assert "step 4" in example("train_gpt.py", *sizes, "--checkpoint", tmp_path / "parts")
    whole, parts = (sg.load(tmp_path / name)["model"] for name in ("whole", "parts"))
    assert all(whole[name].tolist() == parts[name].tolist() for name in whole)


def test_the_classifier_example_reaches_97_percent(example):
    pytest.importorskip("sklearn")
    assert float(example("digits.py").split()[-1].removesuffix("%")) >= 97
