"""An index that is out of range spoils what is made from it, and changes no state."""

import threading

import numpy as np
import pytest
from helpers import sample

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.graph.index_checks import fallible_lookups
from snuggrad.graph.walk import topological
from snuggrad.nn import functional as F
from snuggrad.runtime.faults import FAULT_WORDS


def test_only_the_result_and_what_is_made_from_it_raise(device):
    table, healthy = sg.asarray([1.0, 2.0, 3.0]), sg.asarray([5.0])
    look_up = sg.jit(lambda ids: (table[ids], table * 2))
    bad, doubled = look_up(sg.asarray([7]))
    good, _ = look_up(sg.asarray([1]))
    derived, beside = sg.jit(lambda x, y: (x + 1, y + 1))(bad, healthy)
    assert [x.tolist() for x in (healthy, good, doubled, beside)] == [[5], [2], [2, 4, 6], [6]]
    for spoiled in (bad, derived, bad * 0, bad[:1], bad.copy(), bad):
        with pytest.raises(IndexError):
            spoiled.numpy()
    with pytest.raises(IndexError):
        derived.to("cpu" if device == "reference" else "reference")
    assert (healthy + good).tolist() == [7]


def test_lazy_values_that_are_computed_on_the_way_stay_sound(device):
    weight = sg.arange(6.0) * 2
    with pytest.raises(IndexError):
        (weight + 1)[sg.asarray([9])].numpy()
    assert weight.sum().item() == 30


def test_each_of_many_runs_keeps_its_own_fault(device):
    look_up = sg.jit(lambda ids, table: table[ids])
    table, ids = sg.asarray([1.0, 2.0]), [9 if n % 7 == 3 else 1 for n in range(3 * FAULT_WORDS)]
    for index, result in [(n, look_up(sg.asarray([n]), table)) for n in ids]:
        if index == 1:
            assert result.tolist() == [2]
        else:
            with pytest.raises(IndexError):
                result.numpy()


def test_another_thread_is_not_blamed(device):
    table, seen = sg.asarray([1.0, 2.0]), []
    bad = sg.jit(lambda ids: table[ids])(sg.asarray([2]))
    thread = threading.Thread(target=lambda: seen.append((table + 1).tolist()))
    thread.start()
    thread.join()
    assert seen == [[2, 3]]
    with pytest.raises(IndexError):
        bad.numpy()


@pytest.mark.parametrize("wrapper", [sg.jit, lambda step: step], ids=["jitted", "eager"])
@pytest.mark.parametrize(
    ("ids", "labels"), [([0, 1], [99, 0]), ([5, 1], [1, 0]), ([0, 1], [-1, 0])]
)
@pytest.mark.long("opencl")
def test_a_refused_step_trains_nothing(device, tmp_path, wrapper, ids, labels):
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    optimizer = optim.AdamW(model.parameters(), lr=0.1)

    @wrapper
    def step(ids, labels):
        F.cross_entropy(model(ids), labels).backward()
        optimizer.step()

    def state():
        moments = [x for own in optimizer.state.values() for x in own.values()]
        return [x.tolist() for x in (*model.parameters(), *moments)]

    step(*(good := [sg.asarray([0, 1]), sg.asarray([2, 0])]))
    before = state()
    with pytest.raises(IndexError):
        step(sg.asarray(ids), sg.asarray(labels))
    assert state() == before and all(x.grad is None for x in model.parameters())
    sg.save([model.state_dict(), optimizer.state_dict()], tmp_path / "run.safetensors")
    step(*good)
    assert state() != before


def test_a_spoiled_argument_is_not_written_into_state(device):
    total = sg.zeros(1)
    add = sg.jit(lambda x: total.__iadd__(x))
    bad = sg.jit(lambda ids: sg.arange(3.0)[ids])(sg.asarray([3]))
    with pytest.raises(IndexError):
        add(bad)
    assert total.tolist() == [0]


@pytest.mark.parametrize("threshold", [0.5, 100.0])
def test_indices_that_the_step_computes_are_tested_too(device, threshold):
    counts, x = sg.zeros(4), sg.asarray(abs(sample(3, 3)))

    @sg.jit(dynamic={"x": {0: sg.Dim("rows", max=8)}})
    def count(x):
        counts[((x @ x.T).sum(1) > threshold).astype(sg.int64) * 4] += 1

    with pytest.raises(IndexError) if threshold < 1 else np.errstate():
        count(x)
    assert counts.tolist() == [threshold > 1, 0, 0, 0]


PROVEN = {
    "arange": lambda x, ids: x[sg.arange(3) * 2],
    "argsort": lambda x, ids: x[sg.argsort(x)],
    "argmax": lambda x, ids: x[x.argmax()],
    "clip": lambda x, ids: x[sg.clip(ids, 0, 5)],
    "remainder": lambda x, ids: x[ids % 6],
}
UNPROVEN = {
    "given": lambda x, ids: x[ids],
    "arange": lambda x, ids: x[sg.arange(4) * 2],
    "argmax": lambda x, ids: x[:5][x.argmax()],
    "clip": lambda x, ids: x[sg.clip(ids, 0, 6)],
    "wrapped": lambda x, ids: x[((sg.arange(3) + 127).astype(sg.int8) // 32).astype(sg.uint8)],
}


@pytest.mark.parametrize(
    ("function", "is_proven"),
    [*((x, True) for x in PROVEN.values()), *((x, False) for x in UNPROVEN.values())],
)
def test_indices_that_cannot_be_bad_need_no_test(function, is_proven):
    trace, _ = sg.jit(function)._trace((sg.zeros(6), sg.asarray([1, 2])), {})
    assert bool(fallible_lookups(topological(trace.roots))) != is_proven


def test_running_statistics_recover_from_a_bad_batch_that_had_no_backward(device):
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4))
    with pytest.raises(IndexError):
        model(sg.asarray([0, 9])).sum().item()
    for _ in range(2):
        model(sg.asarray([0, 1])).square().sum().backward()
    assert model[1].running_mean.numpy().any()


def test_overwriting_a_spoiled_tensor_mends_it(device):
    spoiled = sg.jit(lambda ids: sg.arange(3.0)[ids])(sg.asarray([3]))
    sg.jit(lambda x: x.__setitem__(..., 1.0))(spoiled)
    assert spoiled.tolist() == [1]
