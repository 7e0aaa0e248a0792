"""Optimizers, schedules, clipping and loss scaling."""

import math

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.optim import lr_scheduler

both_ways = pytest.mark.parametrize("jit", [sg.jit, lambda f: f], ids=["jit", "plain"])


def parameter(*values, dtype=sg.float32):
    return nn.Parameter(sg.asarray(np.array(values), dtype=dtype))


@pytest.mark.peers
@both_ways
@pytest.mark.parametrize(
    "source",
    [
        "SGD(groups, 0.1, weight_decay=0.1, maximize=True)",
        "SGD(groups, 0.1, momentum=0.9, nesterov=True)",
        "SGD(groups, 0.1, momentum=0.9, dampening=0.5)",
        "Adam(groups, 0.1, (0.8, 0.9), weight_decay=0.1, amsgrad=True)",
        "AdamW(groups, 0.1, weight_decay=0.3)",
    ],
)
def test_optimizers_match_pytorch(source, jit, fast_device):
    torch = pytest.importorskip("torch")

    def run(library, tensor, jit):
        a, b = (library.nn.Parameter(tensor(sample(5, dtype=sg.float64, seed=n))) for n in (0, 1))
        groups = [{"params": [a]}, {"params": [b], "lr": 0.01}]
        optimizer = eval(source, {**vars(library.optim), "groups": groups})

        @jit
        def step(uses_b):
            optimizer.zero_grad()
            (a.sin() * (b if uses_b else 2)).sum().backward()
            norm = library.nn.utils.clip_grad_norm_([a, b], 2.0)
            optimizer.step()
            return norm

        norms = [step(n % 3 != 1).item() for n in range(7)]
        return np.array([*a.tolist(), *b.tolist(), *norms])

    assert_close(run(sg, sg.asarray, jit), run(torch, torch.tensor, lambda f: f), 1e-10)


@pytest.mark.peers
@both_ways
@pytest.mark.parametrize(
    "source",
    [
        "StepLR(o, 3, 0.5)",
        "MultiStepLR(o, [2, 5])",
        "ExponentialLR(o, 0.9)",
        "ConstantLR(o, 0.5, 4)",
        "LambdaLR(o, lambda step: 1 / (step + 2))",
        "SequentialLR(o, [LinearLR(o, 0.1, total_iters=3), CosineAnnealingLR(o, 6, 0.01)], [3])",
    ],
)
def test_schedules_match_pytorch(source, jit):
    torch = pytest.importorskip("torch")

    def rates(library, tensor, jit):
        o = library.optim.SGD([tensor([1.0]).requires_grad_()], 0.3)
        schedule = eval(source, {**vars(library.optim.lr_scheduler), "o": o})
        step = jit(lambda: (o.step(), schedule.step()))
        return np.array([(schedule.get_last_lr(), step())[0] for _ in range(9)])

    assert_close(rates(sg, sg.asarray, jit), rates(torch, torch.tensor, lambda f: f))


@both_ways
def test_changing_hyperparameters_compiles_and_captures_nothing(jit, device):
    w, captures = parameter(0.0), []
    optimizer = optim.SGD([w], 1.0)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)

    @jit
    def step():
        captures.append(None)
        w.sum().backward()
        optimizer.step()

    step()
    step()
    schedule.step()
    compiles, group = sg.counters().compiles, optimizer.param_groups[0]
    step()
    schedule.step()
    step()
    group["lr"] = 0
    step()
    group["lr"], group["weight_decay"] = 0.125, 8
    step()
    assert (w.item(), group["lr"], w.grad) == (-0.125, 0.125, None)
    assert sg.counters().compiles == compiles
    assert len(captures) == (1 if jit is sg.jit else 6)


def test_momentum_and_frozen_parameters_may_join_later():
    a, b = parameter(0.0), parameter(0.0).requires_grad_(False)
    optimizer = optim.SGD([a, b], 1.0)
    step = sg.jit(lambda: ((a + b).sum().backward(), optimizer.step()))
    step()
    assert optimizer.state_dict()["state"] == {}
    optimizer.param_groups[0]["momentum"] = 0.5
    step()
    b.requires_grad = True
    step()
    step()
    assert (a.item(), b.item()) == (-1 - 1 - 1.5 - 1.75, -1 - 1.5)


@pytest.mark.parametrize("dtype", [sg.float16, sg.bfloat16], ids=str)
def test_small_updates_to_halves_are_not_lost(dtype, fast_device):
    w = parameter(1.0, dtype=dtype)
    optimizer = optim.SGD([w], 2**-14)
    step = sg.jit(lambda: (w.sum().backward(), optimizer.step()))
    for _ in range(256):
        step()
    assert (w.dtype, w.item()) == (dtype, 1 - 2**-6)


@both_ways
def test_loss_scaling_keeps_small_gradients_and_skips_overflows(jit, fast_device):
    w = parameter(1.0, 1.0)
    optimizer, scaler = optim.Adam([w], 0.25, eps=0), optim.GradScaler(growth_interval=2)

    @jit
    def step(factor):
        with sg.autocast(sg.float16):
            loss = (w @ sg.ones(2)) * factor
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        gradient = w.grad[0].copy()
        scaler.step(optimizer)
        scaler.update()
        return gradient

    seen = [
        (step(sg.asarray([factor])).item(), w[0].item(), math.log2(scaler.get_scale()))
        for factor in (2.0**-30, 100.0, 2.0**-30, 2.0**-30)
    ]
    expected = [(2**-30, 0.75, 16), (math.inf, 0.75, 15), (2**-30, 0.5, 15), (2**-30, 0.25, 16)]
    np.testing.assert_allclose(seen, expected, rtol=1e-5)
    assert optimizer.state[w]["step"].item() == 3
    twin = optim.GradScaler()
    twin.load_state_dict(scaler.state_dict())
    assert twin.state_dict() == scaler.state_dict()


def test_clipping_by_value_and_by_the_largest():
    w = parameter(0.0, 0.0)
    w.grad = sg.asarray([3.0, -8.0])
    nn.utils.clip_grad_value_(w, 4)
    assert nn.utils.clip_grad_norm_([w], 2, math.inf).item() == 4
    assert_close(w.grad, np.float32([1.5, -2]))


def test_an_optimizer_follows_its_parameters_when_they_move():
    layer = nn.Linear(1, 1, bias=False)
    optimizer, before = optim.Adam(layer.parameters(), 0.5), layer.weight.item()
    step = sg.jit(lambda: (layer.weight.sum().backward(), optimizer.step()))
    step()
    layer.to("reference", sg.float64)
    step()
    assert layer.weight.item() == pytest.approx(before - 1, abs=1e-6)


def test_mistakes_are_named():
    w = parameter(1.0)
    load = optim.Adam([w]).load_state_dict
    for mistake, message in [
        (lambda: optim.SGD([]), "with some in it"),
        (lambda: optim.SGD([w, w]), "listed twice"),
        (lambda: optim.SGD([w * 2]), "a result of operations"),
        (lambda: optim.SGD([w], -1), "lr must be"),
        (lambda: optim.SGD([w], math.nan), "lr must be"),
        (lambda: optim.Adam([w], betas=(0.9, 1)), "betas must be"),
        (sg.jit(lambda: optim.SGD([w])), "cannot be made inside jit"),
        (lambda: load({}), "has the keys"),
        (lambda: load(optim.Adam([w, parameter(1.0)]).state_dict()), r"groups of \[2\]"),
        (lambda: load(optim.Adam([parameter(1.0, 2.0)]).state_dict()), "exp_avg of parameter 0"),
        (lambda: load(optim.SGD([w], momentum=0.9).state_dict()), "lacks step"),
    ]:
        with pytest.raises(sg.SnuggradError, match=message):
            mistake()


def test_a_step_that_was_left_out_does_not_leave_the_next_scaled():
    weight = nn.Parameter([1.0])
    optimizer, scaler = optim.SGD([weight], lr=1), optim.GradScaler()
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    optimizer.zero_grad()
    scaler.update()
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert weight.item() == 0


def test_a_replaced_half_weight_loses_its_residual():
    weight = nn.Parameter(sg.asarray([100.0], dtype=sg.bfloat16))
    optimizer = optim.SGD([weight], lr=0.2)
    weight.sum().backward()
    optimizer.step()
    with sg.no_grad():
        weight[...] = 0
    (weight * 0).sum().backward()
    optimizer.step()
    assert weight.item() == 0


def test_modules_in_nested_containers_are_trained():
    model = nn.Module()
    model.stages = {"a": [[nn.Linear(1, 1), nn.Dropout()]]}
    assert list(model.state_dict()) == ["stages.a.0.0.weight", "stages.a.0.0.bias"]
    assert not model.eval().stages["a"][0][1].training


@both_ways
def test_one_group_may_span_devices(jit):
    def weights_after_training(*devices):
        a, b = (sg.asarray([1.0, -2.0], device=x, requires_grad=True) for x in devices)
        optimizer, scaler = optim.Adam([a, b], lr=0.1), optim.GradScaler(init_scale=4.0)
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        @jit
        def step(x):
            scaler.scale(((a * x).to(b.device) * b * b).sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_([a, b], 1.0)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()

        for x in (1.0, np.inf, 3.0):
            step(sg.asarray(x, device=a.device))
        return np.array([a.numpy(), b.numpy()])

    expected = weights_after_training("reference", "reference")
    assert_close(weights_after_training("reference", "cpu"), expected)


@pytest.mark.parametrize("dtype", [sg.float32, sg.bfloat16])
@pytest.mark.parametrize("kind", [sg.optim.SGD, sg.optim.Adam, sg.optim.AdamW])
def test_an_infinite_weight_stays_so_without_decay(device, kind, dtype):
    weight = sg.asarray([-np.inf, np.inf, 1], dtype=dtype, requires_grad=True)
    optimizer = kind([weight], lr=0.25, weight_decay=0.1)
    optimizer.param_groups[0]["weight_decay"] = 0
    for step in (optimizer.step, sg.jit(optimizer.step)):
        weight.grad = sg.ones_like(weight)
        step()
    assert weight.tolist() == pytest.approx([-np.inf, np.inf, 0.5], abs=1e-5)
