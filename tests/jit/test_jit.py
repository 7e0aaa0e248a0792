"""A jitted call equals the plain call, or raises."""

import collections
import copy
import dataclasses
import threading
import types

import numpy as np
import pytest
from helpers import assert_close, needs_fork, run_python, sample

import snuggrad as sg
from snuggrad.nn import functional as F

SCALE = 2


def tensor(*values):
    return sg.asarray(np.array(values, np.float32))


def test_the_caller_owns_what_is_returned(device):
    triple = sg.jit(lambda x: x * 3)
    results = [triple(tensor(n)) for n in (1, 2, 3, 4)]
    assert [x.item() for x in results] == [3, 6, 9, 12]
    assert triple(triple(triple(results[0]))).item() == 81


def test_long_programs_follow_their_inputs_and_outputs_as_they_move(device):
    def function(x):
        for _ in range(3):
            x = x @ x / 4
        return x

    jitted, arrays = sg.jit(function), [sample(8, 8, seed=n) for n in range(5)]
    results = [jitted(sg.asarray(x)) for x in arrays]
    sg.memory.release_cache()
    results.append(jitted(sg.asarray(arrays[0])))
    for result, x in zip(results, [*arrays, arrays[0]], strict=True):
        assert_close(result, function(x))


def test_one_tensor_as_two_arguments():
    @sg.jit
    def bump(a, b):
        a += 1
        return b * 2

    x, y = tensor(1), tensor(10)
    assert [bump(x, y).item(), bump(x, x).item(), bump(x, y).item(), x.item()] == [20, 6, 20, 4]


def test_writing_to_a_tensor_that_arrives_two_ways_raises():
    state = tensor(1)

    @sg.jit
    def bump(x):
        x += 1
        return state * 2

    assert bump(tensor(5)).item() == 2
    with pytest.raises(sg.SnuggradError, match="both as an argument and from outside"):
        bump(state)


def test_python_arguments_are_not_frozen():
    scale = sg.jit(lambda x, k: x * k)
    assert [scale(tensor(2), k).item() for k in range(1, 6)] == [2, 4, 6, 8, 10]
    assert [str(scale(tensor(1), k).item()) for k in (0.0, -0.0)] == ["0.0", "-0.0"]
    assert [scale(sg.asarray([1]), k).dtype for k in (1, 1.0)] == [sg.int64, sg.float32]


def test_closures_globals_attributes_and_arrays_are_watched(monkeypatch):
    offset, options, weights, array = (
        1,
        types.SimpleNamespace(sign=1),
        {"w": tensor(1)},
        np.ones(1, np.float32),
    )
    function = sg.jit(lambda x: (x * SCALE + offset) * options.sign * weights["w"] * array)
    assert function(tensor(1)).item() == 3
    offset = 2
    assert function(tensor(1)).item() == 4
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert function(tensor(1)).item() == 5
    options.sign = -1
    assert function(tensor(1)).item() == -5
    weights["w"] = tensor(2)
    assert function(tensor(1)).item() == -10
    array[0] = 2
    assert function(tensor(1)).item() == -20


def test_a_replay_runs_no_python_and_sees_new_values():
    weight, calls = tensor(1), []

    @sg.jit
    def function(x):
        calls.append(None)
        return x * weight

    assert function(tensor(3)).item() == 3
    weight += 1
    assert function(tensor(4)).item() == 8
    assert len(calls) == 1


class Scaler:
    def __init__(self, factor):
        self.factor = tensor(factor)

    @sg.jit
    def apply(self, x):
        return x * self.factor


def test_one_method_on_several_objects():
    two, three = Scaler(2), Scaler(3)
    assert [s.apply(tensor(1)).item() for s in (two, three, two)] == [2, 3, 2]
    for twin in (copy.copy(two), copy.deepcopy(two)):
        twin.factor = tensor(7)
        assert (twin.apply(tensor(1)).item(), two.apply(tensor(1)).item()) == (7, 2)


def test_what_a_replay_could_not_repeat_raises():
    count, log, state = 0, [], {"x": tensor(1)}

    def counts(x):
        nonlocal count
        count += 1

    def rebinds(x):
        state["x"] = x + 1

    for function, message in [
        (lambda x: x.item(), "cannot be read inside jit"),
        (lambda x: x if x > 0 else -x, "cannot be read inside jit"),
        (counts, "changed count"),
        (rebinds, "changed state"),
        (lambda x: log.append(x * 2), "changed log"),
        (lambda x: object(), "cannot return"),
    ]:
        with pytest.raises(sg.SnuggradError, match=message):
            sg.jit(function)(tensor(1))
    with pytest.raises(sg.SnuggradError, match="made inside a function under jit"):
        log[0] + 1
    with pytest.raises(sg.SnuggradError, match="changed a list or dict"):
        sg.jit(lambda items: items.append(1))([tensor(1)])


def test_a_failed_capture_changes_nothing():
    state = tensor(1)

    def fails(x):
        state[0] = 5
        raise KeyError

    with pytest.raises(KeyError):
        sg.jit(fails)(tensor(1))
    assert state.item() == 1


def test_state_counts_though_nothing_reads_it_and_old_values_stay(device):
    count = tensor(0, 0)

    @sg.jit
    def tick():
        count[0] += 1

    tick()
    kept, pending, view = count.copy(), count * 10, count.reshape(2, 1)
    tick()
    tick()
    assert [x.tolist() for x in (count, kept, pending, view)] == [
        [3, 0],
        [1, 0],
        [10, 0],
        [[1], [0]],
    ]


def test_state_that_must_be_read_before_it_is_written(device):
    def step(a, b):
        old = a.copy()
        a[...] = b.T
        b @= old
        return old + a

    arrays = [sample(6, 6, seed=n) for n in range(2)]
    tensors, jitted = [sg.asarray(x) for x in arrays], sg.jit(step)
    for _ in range(3):
        assert_close(jitted(*tensors), step(*arrays))
    for ours, theirs in zip(tensors, arrays, strict=True):
        assert_close(ours, theirs)


def test_state_is_written_in_place():
    state = sg.asarray(np.zeros(1 << 20, np.float32))
    tick = sg.jit(lambda x: x.__iadd__(1))
    sg.memory.release_cache()
    sg.memory.reset_peak()
    before = sg.memory.stats().peak_bytes
    assert tick(tick(state)) is state
    assert sg.memory.stats().peak_bytes == before
    assert state.min().item() == 2


@dataclasses.dataclass(frozen=True)
class Result:
    total: sg.Tensor
    label: str


def test_containers_keywords_and_nesting():
    inner = sg.jit(lambda x: x + 1)
    outer = sg.jit(
        lambda pair, *, extra: {"r": Result(inner(pair[0]) + pair[1] + extra["x"], "sum")}
    )
    for n in (1, 2):
        result = outer([tensor(n), np.ones(1, np.float32)], extra={"x": tensor(10)})["r"]
        assert (result.total.item(), result.label) == (n + 12, "sum")


def test_dynamic_reaches_into_dicts_and_keywords():
    n, m = sg.Dim("n", max=9), sg.Dim("m", max=9)

    @sg.jit(dynamic={"batch": {"x": {0: n, 1: m}, "y": {0: n}}, "z": {0: m}, "more": {"k": n}})
    def step(batch, **more):
        return batch["x"].sum() + batch["y"].sum() + more["z"].sum() + more["k"]

    for a, b in (2, 3), (5, 4):
        assert (
            step({"x": sg.ones((a, b)), "y": sg.ones(a)}, z=sg.ones(b), k=a).item()
            == a * b + 2 * a + b
        )
    assert step._captures == 1


def test_one_program_serves_every_dynamic_size(device):
    def function(xp, x, table, count):
        scores = x @ table[:count].T
        joined = xp.concat([scores, x], axis=1)
        return (
            joined.reshape(-1) * count,
            (scores @ table[:count]).sum(axis=0),
            x.T @ x / (x.shape[0] + 1),
        )

    dynamic = {"x": {0: sg.Dim("rows", max=70)}, "count": sg.Dim("count", max=40)}
    jitted, table = (
        sg.jit(lambda x, count: function(sg, x, weights, count), dynamic=dynamic),
        sample(40, 9),
    )
    weights, compiles = sg.asarray(table), set()
    for rows, count in [(1, 1), (70, 40), (33, 7), (0, 5), (5, 0)]:
        x = sample(rows, 9)
        for ours, theirs in zip(
            jitted(sg.asarray(x), count), function(np, x, table, count), strict=True
        ):
            assert_close(ours, theirs)
        compiles.add(sg.counters().compiles)
    assert len(compiles) == 1


def test_dynamic_sizes_are_checked_before_anything_runs():
    cache = sg.asarray(np.zeros(8, np.float32))

    @sg.jit(dynamic={"x": {0: sg.Dim("n", max=4)}, "at": sg.Dim("at", max=7)})
    def write(x, at):
        cache[at : at + x.shape[0]] = F.relu(x)

    write(tensor(1, 2), 6)
    with pytest.raises(IndexError, match="n = 3, at = 6"):
        write(tensor(3, 4, 5), 6)
    with pytest.raises(ValueError, match="is 5, but 'n' goes from 0 to 4"):
        write(tensor(1, 2, 3, 4, 5), 0)
    assert cache.tolist() == [0, 0, 0, 0, 0, 0, 1, 2]


@pytest.mark.parametrize(
    "branch", [lambda n: n == 1, lambda n: n != 1, lambda n: n > 2, bool, range, float]
)
def test_python_cannot_branch_on_a_dynamic_size(branch):
    function = sg.jit(
        lambda x: x if branch(x.shape[0]) else -x, dynamic={"x": {0: sg.Dim("n", max=4)}}
    )
    with pytest.raises(sg.SnuggradError, match="is dynamic"):
        function(tensor(1))


def test_a_name_never_reaches_a_kernel(compiled):
    function = sg.jit(lambda x: x.sum(), dynamic={"x": {0: sg.Dim('lane"; } %x', max=9)}})
    other = sg.jit(lambda x: x.sum(), dynamic={"x": {0: sg.Dim("lane", max=15)}})
    assert (function(tensor(1, 2)).item(), other(tensor(1, 2, 3)).item()) == (3, 6)


def test_churn_is_bounded_and_named():
    function = sg.jit(lambda x, step: x + step)
    with sg.config(device="reference"), pytest.warns(UserWarning, match="as step keeps changing"):
        assert [function(tensor(0), n).item() for n in range(100)] == list(range(100))
    assert len(function._traces) == 32


def test_a_plan_compiles_and_runs_nothing():
    x, before = sg.zeros((64, 64)), sg.counters()
    plan = sg.jit(lambda x: ((x @ x).tanh() @ x).tanh() @ x @ x).plan(x)
    assert sg.counters() == before
    assert len(plan.kernels) == 4
    size = 64 * 64 * 4
    assert (plan.resident_bytes, plan.arena_bytes, plan.unshared_bytes) == (
        2 * size,
        2 * size,
        3 * size,
    )


def test_threads_share_a_function(device):
    function, results = sg.jit(lambda x: (x @ x).sum(0)), {}
    function(sg.asarray(sample(64, 64)))

    def work(seed):
        x = sg.asarray(sample(64, 64, seed=seed), device=device)
        results[seed] = [function(x).numpy() for _ in range(20)]

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(3):
        x = sample(64, 64, seed=seed)
        assert_close(results[seed], [(x @ x).sum(0)] * 20)


@needs_fork
def test_a_forked_child_works_or_raises_at_once(compiled):
    code = """
        import os, sys, numpy as np, snuggrad as sg
        x = sg.asarray(np.ones(1 << 20, np.float32), device=sys.argv[1])
        (x + 1).numpy()
        if os.fork() == 0:
            try:
                print(float((x + 1).numpy().sum()), flush=True)
            except sg.SnuggradError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(float((x + 2).numpy().sum()))
    """
    child, parent = run_python(code, compiled).stdout.splitlines()
    assert child == "2097152.0" if compiled == "cpu" else "after a fork" in child
    assert parent == "3145728.0"


@dataclasses.dataclass(slots=True)
class Batch:
    x: sg.Tensor


class Options:
    scale = 2

    def helper(self):
        return SCALE


def test_slots_classes_defaults_and_helpers_are_watched(monkeypatch):
    batch, queue, options = Batch(tensor(1)), collections.deque([1]), Options()
    table = {"sign": 1}

    @sg.jit
    def function(batch, queue, table=table):
        return batch.x * queue[0] * options.scale * options.helper() * table["sign"]

    results = [function(batch, queue).item()]
    for change in (
        lambda: setattr(batch, "x", tensor(2)),
        lambda: queue.appendleft(2),
        lambda: monkeypatch.setattr(Options, "scale", 4),
        lambda: monkeypatch.setitem(globals(), "SCALE", 4),
        lambda: table.update(sign=-1),
    ):
        change()
        results.append(function(batch, queue).item())
    assert results == [4, 8, 16, 32, 64, -64]


def test_a_module_behind_a_decorator_is_watched():
    model = sg.nn.Sequential(sg.nn.ReLU())
    function = sg.jit(sg.no_grad()(model.forward))
    assert function(tensor(-1)).item() == 0
    model[0] = sg.nn.Identity()
    assert function(tensor(-1)).item() == -1


def test_a_write_that_would_be_lost_raises():
    @sg.jit
    def write(x):
        x[0] = 5

    write(tensor(0, 0))
    base = sg.zeros((2, 2))
    with pytest.raises(sg.SnuggradError, match="view of another"):
        write(base[0])
    with pytest.raises(sg.SnuggradError, match="a NumPy array"):
        write(np.zeros(2, np.float32))


def test_a_refused_capture_puts_attributes_back():
    holder = Scaler(2)
    with pytest.raises(sg.SnuggradError, match="changed an attribute"):
        sg.jit(lambda: setattr(holder, "factor", holder.factor + 1))()
    assert holder.factor.item() == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "factor", 3),
        lambda module: vars(module).update(factor=3),
        lambda module: module.__dict__.__setitem__("factor", 3),
        lambda module: delattr(module, "factor"),
        lambda module: module.extra.append(1),
    ],
)
def test_a_module_is_compared_again_after_any_write(change):
    class Scaled(sg.nn.Module):
        factor = 3

        def forward(self, x):
            return x * (self.factor + len(self.extra))

    inner = Scaled()
    inner.factor, inner.extra = 2, []
    function, x = sg.jit(sg.nn.Sequential(sg.nn.Sequential(inner))), sg.ones(1)
    assert [function(x).item() for _ in range(3)] == [2] * 3
    change(inner)
    assert function(x).item() == 3
