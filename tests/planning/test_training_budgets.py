"""Budgets on the shapes of real training steps: dynamic and odd sizes, LoRA, clipping, bfloat16."""

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.core.index import evaluate, high, symbol
from snuggrad.nn import functional as F
from snuggrad.planning.slices import slices_of

LLAMA = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
LLAMA_8B = LLAMA | {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def training(parameters, loss_of, before_update=lambda parameters: None, kind=optim.SGD):
    optimizer = kind(parameters := list(parameters), lr=0.1)

    def step(x, y):
        loss = loss_of(x, y)
        loss.backward()
        before_update(parameters)
        optimizer.step()
        return loss

    return step


def with_share(step, share, *batch, target=None, **options):
    """The step with this share of the arena that it takes with no budget, and its plan."""
    free = sg.jit(step, **options).plan(*batch, target=target)
    budget = free.resident_bytes + int(share * free.arena_bytes)
    jitted = sg.jit(step, memory=budget, **options)
    return jitted, jitted.plan(*batch, target=target)


def along(axis, most):
    dim = sg.Dim("length", max=most)
    return {"x": {axis: dim}, "y": {axis: dim}}


@pytest.mark.parametrize("most", [2, 8, 16])
@pytest.mark.parametrize("bound", [2, 7, 33, 4099])
def test_slices_cover_their_axis_and_none_is_much_over_its_share(bound, most):
    size = symbol("size", 0, bound)
    for length in (bound, size, 3 * size):
        slices = slices_of(length, most)
        assert 2 <= len(slices.lengths) <= most
        lengths = [x for (x,) in slices.shapes((length,), 0)]
        assert max(map(high, lengths)) <= 1.34 * -(-high(length) // most)
        for value in {0, 1, bound // 2, bound - 1, bound}:
            actual = [evaluate(x, {size: value}) for x in lengths]
            assert min(actual) >= 0 and sum(actual) == evaluate(length, {size: value})


@pytest.mark.parametrize(
    ("shape", "dynamic", "lengths"),
    [
        ((1, 131), None, [131]),  # a prime
        ((3, 600), along(1, 600), [600, 203, 1]),  # which leaves slices empty
        ((9, 5), along(0, 9), [9, 2]),
    ],
)
def test_logits_are_split_whatever_their_rows(fast_device, shape, dynamic, lengths):
    if fast_device == "reference":
        pytest.skip("it has no plans")
    x, y = sample(*shape, 4), np.arange(np.prod(shape)).reshape(shape) % 512

    def trained(share):
        sg.random.seed(0)
        head = nn.Linear(4, 512)

        def loss_of(x, y):
            return F.cross_entropy(sg.tanh(head(x)).reshape(-1, 512), y.reshape(-1))

        step, plan = with_share(training(head.parameters(), loss_of), share, x, y, dynamic=dynamic)
        parts = [np.s_[:n] if len(x) == 9 else np.s_[:, :n] for n in lengths]
        losses = [step(sg.asarray(x[part]), sg.asarray(y[part])) for part in parts]
        return [x.numpy() for x in (*losses, *head.parameters())], plan

    (expected, _), (actual, plan) = trained(1), trained(0.4)
    assert plan.slices > 3
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.long
def test_qlora_with_a_dynamic_length_trains_the_same_under_a_budget():
    tokens = sg.arange(2 * 65).reshape(2, 65) * 7 % 1024
    x, y = tokens[:, :-1], tokens[:, 1:]

    def trained(share):
        sg.random.seed(0)
        model = sg.models.blank(LLAMA, quantize="int4")
        adapters = sg.models.add_lora(model, 2, targets="q_proj").values()
        step, plan = with_share(training(adapters, model.loss), share, x, y, dynamic=along(1, 64))
        losses = [step(x[:, :n], y[:, :n]) for n in (64, 37, 64)]
        return [x.numpy() for x in (*losses, *adapters)], plan

    (expected, _), (actual, plan) = trained(1), trained(0.4)
    assert plan.slices > 2 and expected[2] < expected[0]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


def test_a_budget_for_qlora_costs_less_than_one_more_forward_pass():
    """Each layer's gradient passes through updates of one zero tensor if it has a strided slice."""
    model = sg.models.blank(LLAMA_8B | {"num_hidden_layers": 3}, sg.bfloat16, "int4", device="meta")
    adapters = sg.models.add_lora(model, 16, targets="q_proj").values()
    ids = sg.Spec((2, 2048), sg.int64, "meta")
    step = training(adapters, model.loss)
    _, plan = with_share(step, 0.4, ids, ids, target="h100", dynamic=along(1, 2048))
    assert plan.arena_bytes < 2 * 2048 * 128256 * 2  # the logits
    assert 0 < plan.recomputed < len(plan.kernels) / 4


def test_an_adapter_is_updated_before_the_backward_pass_goes_on():
    """Its gradient is large beside the gradient that it waits for, but its input is far larger."""
    model = sg.models.blank(LLAMA_8B | {"num_hidden_layers": 3}, sg.bfloat16, device="meta")
    adapters = sg.models.add_lora(model, 16, targets="down_proj").values()
    ids = sg.Spec((2, 2048), sg.int64, "meta")
    step = training(adapters, model.loss, kind=optim.AdamW)
    kernels = sg.jit(step).plan(ids, ids, target="h100").kernels
    last_attention = max(n for n, name in enumerate(kernels) if name.startswith("attention"))
    gradients = [n for n, name in enumerate(kernels) if name == "contraction_14336x16x4096"]
    assert [n < last_attention for n in gradients] == [True, True, False]


def test_the_gradient_of_a_strided_slice_is_recomputed_through():
    """It is an update of zeros, which every layer would share if nothing told them apart."""
    x, w = sg.asarray(sample(64, 32)), sg.asarray(sample(16, 32) / 4)

    def loss_of(x):
        for _ in range(10):
            x = sg.tanh(x[:, ::2] @ w)
        return x.sum()

    step, plan = with_share(sg.grad(loss_of), 0.6, x)
    assert plan.recomputed
    np.testing.assert_array_equal(step(x).numpy(), sg.jit(sg.grad(loss_of))(x).numpy())


@pytest.mark.parametrize("share", [0.8, 0.45])
def test_clipping_does_not_hold_every_gradient(fast_device, share):
    if fast_device == "reference":
        pytest.skip("it has no plans")
    x, y = sg.asarray(sample(24, 64)), sg.asarray(sample(24, 64, seed=1))

    def trained(share):
        sg.random.seed(0)
        layers = [x for _ in range(12) for x in (nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.1))]
        model = nn.Sequential(*layers)
        step = training(
            model.parameters(),
            lambda x, y: F.mse_loss(model(x), y),
            lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.01),
        )
        step, plan = with_share(step, share, x, y)
        return [x.numpy() for x in (step(x, y), step(x, y), *model.parameters())], plan

    (expected, free), (actual, plan) = trained(1), trained(share)
    assert plan.slices == 1 and plan.arena_bytes < 12 * 64 * 64 * 4 <= free.arena_bytes
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_loss_scaler_does_not_hold_every_gradient():
    with sg.config(device="meta"):
        model = nn.Sequential(*(x for _ in range(12) for x in (nn.Linear(1024, 1024), nn.Tanh())))
        optimizer, scaler = optim.AdamW(model.parameters()), optim.GradScaler()

        def step(x):
            scaler.scale((model(x) ** 2).mean()).backward()
            scaler.step(optimizer)
            scaler.update()

        _, plan = with_share(step, 0.5, sg.Spec((128, 1024)), target="h100")
    assert plan.arena_bytes < 7 * 1024 * 1024 * 4
