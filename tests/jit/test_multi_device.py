"""Host steps inside programs, and programs that span devices."""

import dataclasses
import functools
import json
import threading

import numpy as np
import pytest
from helpers import assert_close, plan_of, sample
from programs import random_inputs, random_program

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.core.errors import VerificationError
from snuggrad.frontend.base.handle import value_of, wrap
from snuggrad.frontend.base.host_steps import on_host
from snuggrad.graph.host_step import HostStep
from snuggrad.planning.check import check_plan
from snuggrad.runtime.registry import get_device

log = []


@dataclasses.dataclass(frozen=True)
class AddOne(HostStep):
    """It spoils its result at the start and reads only at the wait, the worst that a step may."""

    label: object = None
    name = "add one"

    def start(self, operands, result):
        log.append((self.label, sg.counters().launches))
        if result.block.handle != operands[0].block.handle:
            result.write(np.full(result.size, 77))

        def wait():
            log.append(("wait", sg.counters().launches))
            result.write(operands[0].read() + 1)

        return wait


class AddOneInPlace(AddOne):
    in_place = True


def through(step, x):
    node = value_of(x)
    return wrap(on_host(step, [node], node.shape, node.dtype, node.device))


def partner_of(device):
    return "reference" if device == "cpu" else "cpu"


def least_budget(function, *arguments):
    with pytest.raises(sg.OutOfMemoryError) as refusal:
        sg.jit(function, memory=1).plan(*arguments)
    return refusal.value.required_bytes


def results_of(function, arrays):
    tensors = [sg.asarray(x) for x in arrays]
    return [x.numpy() for x in (*function(*tensors), *tensors)]


def test_random_programs_with_host_steps_and_transfers(device):
    other = partner_of(device)
    more = [
        lambda rng, x, values: through(AddOne(), x),
        lambda rng, x, values: through(AddOneInPlace(), x),
        lambda rng, x, values: (x.to(other) * 2).to(device),
    ]
    for seed in range(1 if device == "opencl" else 12):
        function = functools.partial(random_program, seed, steps=20, more=more * 2)
        arrays = random_inputs(seed)
        budget = None
        if seed % 2:
            with pytest.raises(sg.OutOfMemoryError) as refusal:
                sg.jit(function, memory={device: 1}).plan(*arrays)
            budget = {device: refusal.value.required_bytes}
        actual = results_of(sg.jit(function, memory=budget), arrays)
        plain = [lambda rng, x, values: x + 1] * 2 + [lambda rng, x, values: x * 2]
        with sg.config(device="reference"):
            same = functools.partial(random_program, seed, steps=20, more=plain * 2)
            for ours, theirs in zip(actual, results_of(same, arrays), strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)


def test_steps_run_once_each_and_in_order_even_if_unused(device, tmp_path):
    def function(x):
        first, _, third, twin = (through(AddOne(n), x) for n in (0, 1, 2, 2))
        through(AddOne(3), sg.ones(3))
        return twin + third, first

    jitted = sg.jit(function, check=True)
    with sg.profile(tmp_path / "trace.json"):
        for call in (function, jitted, jitted):
            log.clear()
            assert [x.tolist() for x in call(sg.arange(2))] == [[2, 4], [1, 2]]
            assert [label for label, _ in log][::2] == [0, 1, 2, 2, 3]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "add one" for event in events) == 10


def test_a_budget_repeats_kernels_and_no_step():
    def function(x, w):
        saved = []
        for n in range(12):
            saved.append(x := sg.tanh((through(AddOne(n), x) if n % 6 == 0 else x) @ w))
        for value in reversed(saved):
            x = (x * value) @ w
        return x

    arrays = sample(1, 256), sample(256, 256) / 12  # one row, which cannot be split
    tight = sg.jit(function, memory=least_budget(function, *arrays))
    plan = tight.plan(*arrays)
    assert plan.recomputed and plan.kernels.count("add one") == 2
    np.testing.assert_array_equal(tight(*arrays), sg.jit(function)(*arrays))


def buckets(x, w):
    """Like a backward pass, whose gradients are each exchanged and then applied."""
    updates = []
    for n in range(3):
        x = sg.tanh(x @ w)
        updates.append(through(AddOneInPlace(n), x.T @ x).sum(0))
    return updates


def test_kernels_run_while_a_step_is_in_flight():
    log.clear()
    sg.jit(buckets)(sample(8, 8), sample(8, 8))
    launches = [count for _, count in log]
    assert launches[1] - launches[0] == launches[3] - launches[2] == 2


def test_the_check_rejects_a_plan_that_waits_too_late():
    plan = plan_of(buckets, sg.zeros((8, 8)), sg.zeros((8, 8)))
    calls = list(plan.calls)
    at = next(n for n, call in enumerate(calls) if not call.writes)
    calls[at : at + 2] = calls[at + 1], calls[at]
    with pytest.raises(VerificationError, match="yet to come"):
        check_plan(dataclasses.replace(plan, calls=tuple(calls)), ())


def test_a_step_that_fails_leaves_the_function_usable():
    @dataclasses.dataclass(frozen=True)
    class Failing(AddOne):
        def start(self, operands, result):
            if not log:
                raise sg.OutOfMemoryError("no room")
            return super().start(operands, result)

    function = sg.jit(lambda x: through(Failing(), x * 2).to("reference") * 3)
    log.clear()
    with pytest.raises(sg.SnuggradError, match="add one failed in the middle"):
        function(sg.arange(3))
    log.append(None)
    assert function(sg.arange(3)).tolist() == [3, 9, 15]


def two_stage_step(first, second):
    sg.random.seed(0)
    with sg.config(device="cpu"):
        layers = [nn.Linear(8, 16), nn.Linear(16, 4)]
    layers = layers[0].to(first), layers[1].to(second)
    optimizer = optim.SGD([{"params": x.parameters()} for x in layers], lr=0.1)

    def step(x):
        loss = (layers[1](sg.tanh(layers[0](x)).to(second)) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def test_a_model_on_two_devices_trains_as_on_one(device):
    spanning = sg.jit(two_stage_step(partner_of(device), device))
    plain = two_stage_step("reference", "reference")
    x = sample(5, 8)
    for _ in range(3):
        loss = spanning(sg.asarray(x, device=partner_of(device)))
        assert loss.device == get_device(device).name
        assert_close(loss, plain(sg.asarray(x, device="reference")))


def across(x, there):
    y = sg.exp(x @ x.T).to(there)
    return (y @ y).sum(0), x + 1


@pytest.mark.long("opencl")
def test_each_device_has_its_own_plan_and_budget(compiled, tmp_path):
    here, there = partner_of(compiled), get_device(compiled).name
    x = sg.asarray(sample(300, 4) / 4, device=here)
    function = sg.jit(across)
    plan = function.plan(x, there)
    sender, receiver = plan.parts
    assert (sender.device, receiver.device) == (here, there)
    assert f"send to {there}" in sender.kernels and f"receive from {here}" in receiver.kernels
    assert (sender.input_bytes >= 4800, receiver.input_bytes) == (True, 0)
    assert plan.peak_bytes == sender.peak_bytes + receiver.peak_bytes and plan.fits
    assert str(plan) == f"{sender}\n\n{receiver}" and receiver.parts == (receiver,)
    plan.save(tmp_path / "plan.html")
    assert (tmp_path / "plan.html").read_text().count('"summary"') == 2
    sg.memory.release_cache(there)
    assert_close(function(x, there)[0], across(x, here)[0].numpy())
    assert get_device(there).arena_bytes == receiver.arena_bytes

    assert sg.jit(across, memory=max(sender.peak_bytes, receiver.peak_bytes)).plan(x, there).fits
    with pytest.raises(sg.OutOfMemoryError, match=f"budget of 1.00 kB on {there}"):
        sg.jit(across, memory={compiled: "1kB"})(x, there)
    with pytest.raises(sg.SnuggradError, match="names cuda:7, but the function runs on"):
        sg.jit(across, memory={"cuda:7": "1GB"})(x, there)


def test_a_target_stands_for_meta():
    function, x = sg.jit(across), sg.Spec((64, 4))
    plan = function.plan(x, "meta", target="h100")
    assert [part.device for part in plan.parts] == ["cpu", "NVIDIA H100"]
    with pytest.raises(sg.SnuggradError, match="can only be planned"):
        function(sg.zeros((64, 4)), "meta")


def test_dynamic_and_empty_tensors_cross(device):
    other = partner_of(device)
    function = sg.jit(
        lambda x: (x.to(other), x[:0].to(other)), dynamic={"x": {0: sg.Dim("n", min=0, max=9)}}
    )
    for length in (9, 0, 3):
        whole, empty = function(sg.arange(length))
        assert (whole.tolist(), whole.device, empty.shape) == ([*range(length)], other, (0,))


def test_a_tensor_filled_with_a_changing_number_crosses_whole(compiled):
    cross = sg.jit(lambda value: sg.full(64, value).to("reference"))
    for value in (1.0, 2.0, 3.0):
        assert cross(value).tolist() == [value] * 64


def test_a_bad_index_does_not_cross_unseen(compiled):
    function = sg.jit(lambda table, ids: table[ids].to(partner_of(compiled)))
    with pytest.raises(IndexError):
        function(sg.arange(3), sg.asarray([3])).numpy()
    assert function(sg.arange(3), sg.asarray([2])).tolist() == [2]


def test_a_function_cannot_move_a_model_for_good():
    layer = nn.Linear(2, 2)
    with pytest.raises(sg.SnuggradError):
        sg.jit(lambda: layer.to("reference").weight * 1)()
    assert layer.weight.device == "cpu"


def test_threads_cross_in_both_directions():
    sums = {}

    def work(start, end):
        function, x = sg.jit(lambda x: (x + 1).to(end)), sg.zeros(1000, device=start)
        sums[start] = sum(function(x).numpy().sum() for _ in range(50))

    pairs = [("cpu", "reference"), ("reference", "cpu")]
    threads = [threading.Thread(target=work, args=pair) for pair in pairs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert sums == {"cpu": 50_000, "reference": 50_000}
