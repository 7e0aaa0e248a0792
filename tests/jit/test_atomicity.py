"""Every call is all or nothing: under interrupts, refused memory, and other threads.

ATOMICITY_TRIALS sets how many failures are injected into each kind of step.
"""

import contextlib
import itertools
import os
import random
import signal
import sys
import threading

import numpy as np
import pytest
from helpers import sample

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.core.errors import OutOfMemoryError
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device

TRIALS = int(os.environ.get("ATOMICITY_TRIALS", 20))


class Run:
    """A small training run, as a list of calls of which each must be all or nothing."""

    def __init__(self, kind):
        sg.random.seed(0)
        layers = nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3)
        self.model = model = nn.Sequential(*layers)
        self.optimizer = optimizer = optim.AdamW(model.parameters(), lr=0.1)
        self.schedule = schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
        self.scaler = scaler = optim.GradScaler(init_scale=4.0, growth_interval=2)
        self.ids, self.labels = sg.asarray([0, 1, 4, 2]), sg.asarray([2, 0, 1, 1])

        def loss():
            return F.cross_entropy(model(self.ids), self.labels)

        def whole():
            scaler.scale(loss()).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()

        def fixed(call):
            return lambda: call

        def clip():
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        def backward():  # the forward pass is made of calls of its own, so it comes beforehand
            return loss().backward

        accumulate = fixed(sg.jit(lambda: loss().backward()))
        self.calls = {
            "eager": [backward, fixed(clip), fixed(optimizer.step), fixed(schedule.step)],
            "jitted": [fixed(sg.jit(whole))],
            "accumulating": [backward, backward, accumulate, fixed(sg.jit(optimizer.step))],
            "loss-scaled": [
                lambda: scaler.scale(loss()).backward,
                fixed(lambda: scaler.step(optimizer)),
                fixed(scaler.update),
            ],
        }[kind]

    def state(self):
        parts = self.model, self.optimizer, self.schedule, self.scaler
        gradients = [x.grad for x in self.model.parameters()]
        return frozen([[x.state_dict() for x in parts], gradients, sg.random.get_state()])


def frozen(value):
    if isinstance(value, dict):
        return {key: frozen(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(frozen, value))
    return value.numpy().tobytes() if isinstance(value, sg.Tensor) else value


@contextlib.contextmanager
def interrupt_at(point):
    """Counts the calls, at which Python looks for signals, and sends a Ctrl-C at one of them."""
    counter = itertools.count()

    def trace(frame, event, argument):
        if event in ("call", "c_return") and next(counter) == point:
            signal.raise_signal(signal.SIGINT)

    before, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.getprofile()
    sys.setprofile(trace)
    try:
        yield counter
    finally:
        sys.setprofile(tracer)
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def refusal_at(point):
    """Counts allocations, and refuses all of them from one on."""
    counter, allocator = itertools.count(), get_device().allocator

    def refusing(take):
        def attempt(*arguments):
            if next(counter) >= point >= 0:
                raise OutOfMemoryError("Refused by the test.")
            return take(*arguments)

        return attempt

    get_device().release_arenas()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("take", "take_exact"):
            patch.setattr(allocator, name, refusing(getattr(allocator, name)))
        yield counter


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in finalisers
@pytest.mark.parametrize("failure", [interrupt_at, refusal_at])
@pytest.mark.parametrize("kind", ["eager", "jitted", "accumulating", "loss-scaled"])
@pytest.mark.long("opencl")
def test_a_failed_call_leaves_all_old_or_all_new_and_can_be_repeated(compiled, kind, failure):
    run, expected, points = Run(kind), [], []
    for prepare in run.calls * 8:
        call = prepare()
        snapshot = run.model.state_dict()  # so that a replay must copy, and that can fail too
        run.state()
        with failure(-1) as counter:
            call()
        expected.append(run.state())
        points.append(next(counter))
    rng, failures = random.Random(kind), 0
    while failures < TRIALS:
        run = Run(kind)
        for number, prepare in enumerate(run.calls * 8):
            call, snapshot = prepare(), run.model.state_dict()
            old, weights, is_done = run.state(), frozen(snapshot), False
            for _ in range(4 if points[number] else 0):
                with contextlib.suppress(KeyboardInterrupt, OutOfMemoryError):
                    # The commit comes last, so the end of a call gets half of the trials.
                    first = rng.choice([0, max(points[number] - 500, 0)])
                    with failure(rng.randrange(first, points[number])):
                        call()
                    failures, is_done = failures - 1, True
                failures, now = failures + 1, run.state()
                assert now == expected[number] or (now == old and not is_done)
                assert failure is interrupt_at or is_done or now == old
                assert frozen(snapshot) == weights
                if is_done := is_done or now != old:
                    break
            if not is_done:
                call()
            assert run.state() == expected[number]
            if failures >= TRIALS:
                break


def test_out_of_memory_does_not_add_the_failed_batch_in_later(compiled):
    weight = sg.asarray(sample(64, 64), requires_grad=True)
    small, large = sg.asarray(sample(4, 64)), sg.asarray(sample(40_000, 64))

    def loss(x):
        return ((x @ weight).tanh() @ weight).sum()

    loss(small).backward()
    once = weight.grad.numpy()
    with refusal_at(0), pytest.raises(sg.OutOfMemoryError):
        loss(large).backward()
    loss(small).backward()
    np.testing.assert_allclose(weight.grad, 2 * once, rtol=1e-5)


def test_a_signal_handler_sees_whole_steps(compiled):
    weights = [sg.zeros(3).requires_grad_() for _ in range(4)]
    optimizer, seen = optim.SGD(weights, lr=1), []
    before = signal.signal(
        signal.SIGTERM, lambda *_: seen.append({x.sum().item() for x in weights})
    )
    update = optimizer.update
    optimizer.update = lambda *x: signal.raise_signal(signal.SIGTERM) or update(*x)
    try:
        sum(x.sum() for x in weights).backward()
        optimizer.step()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [{-3}]


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def in_threads(device, *works):
    errors = []

    def run(work):
        try:
            with sg.config(device=device):
                work()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=[work]) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


@pytest.mark.parametrize("how", ["eager", "jitted", "mixed", "in place"])
def test_threads_lose_no_update(device, restless_threads, how):
    x, total = sg.ones(3).requires_grad_(), sg.zeros(3)

    def backward():
        x.sum().backward()

    def add():
        nonlocal total
        total += 1

    jitted = sg.jit(backward)
    each = {"eager": [backward], "jitted": [jitted], "mixed": [backward, jitted], "in place": [add]}
    works = (each[how] * 4)[:4]
    in_threads(device, *[lambda work=work: [work() for _ in range(200)] for work in works])
    assert (total if how == "in place" else x.grad).tolist() == [800] * 3


@pytest.mark.parametrize("wrapper", [sg.jit, lambda step: step], ids=["jitted", "eager"])
def test_a_background_save_holds_one_step(compiled, restless_threads, tmp_path, wrapper):
    model = nn.Sequential(*[nn.Linear(32, 32) for _ in range(3)])
    model.load_state_dict({name: sg.zeros_like(x) for name, x in model.state_dict().items()})
    optimizer, is_done = optim.SGD(model.parameters(), lr=1), threading.Event()

    @wrapper
    def step():
        sum(x.sum() for x in model.parameters()).backward()
        optimizer.step()

    def train():
        while not is_done.wait(1e-4):
            step()

    def values(state):
        return {value for x in state.values() for value in np.unique(x.numpy())}

    def save():
        try:
            for _ in range(max(TRIALS // 2, 10)):
                snapshot = model.state_dict()
                sg.save(snapshot, tmp_path / "snapshot")
                assert len(saved := values(sg.load(tmp_path / "snapshot"))) == 1
                assert saved == values(snapshot)
                sg.save(dict(model.named_parameters()), tmp_path / "live")
                assert len(values(sg.load(tmp_path / "live"))) == 1
        finally:
            is_done.set()

    step()
    in_threads(compiled, train, save)
    assert values(model.state_dict()) < set(range(-100_000, -1))


def test_another_thread_never_sees_a_write_that_is_rolled_back():
    weights, seen = [sg.ones(2).requires_grad_() for _ in range(2)], []

    class Failing(optim.SGD):
        def update(self, value, gradient, state, group):
            if seen:  # the first weight has been written by now
                in_threads("cpu", lambda: seen.append((weights[0] * 1, weights[0].grad)))
                raise ValueError
            seen.append(None)
            return value - gradient

    sum(x.sum() for x in weights).backward()
    with pytest.raises(ValueError):
        Failing(weights).step()
    assert [x.tolist() for x in (*seen[1], *weights)] == [[1, 1]] * 4


@pytest.mark.parametrize("wrapper", [sg.jit, lambda f: f], ids=["jitted", "eager"])
def test_a_handler_that_computes_disturbs_no_call(compiled, wrapper):
    x, scaled, seen = sg.asarray(np.ones(4, np.float32)), wrapper(lambda x, p: x * p), []
    for p in (1.0, 2.0, 3.0):
        scaled(x, p).numpy()
    before = signal.signal(signal.SIGINT, lambda *_: seen.append((x * 777.0).tolist()))
    try:
        for point in range(0, 200, 3):
            counter = itertools.count()
            sys.setprofile(
                lambda _, event, __, point=point, counter=counter: (
                    event == "call"
                    and next(counter) == point
                    and signal.raise_signal(signal.SIGINT)
                )
            )
            result = scaled(x, 5.0).tolist()
            sys.setprofile(None)
            assert result == [5] * 4
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, before)
    assert seen and all(values == [777] * 4 for values in seen)


def test_a_state_dict_that_fails_to_load_changes_no_option():
    optimizer = optim.Adam([sg.ones(2).requires_grad_()], lr=1.0)
    saved = optimizer.state_dict()
    saved["param_groups"][0] |= {"lr": 2.0, "maximize": True}
    saved["state"][0]["exp_avg"] = np.array(["a", "b"])
    with pytest.raises(sg.SnuggradError):
        optimizer.load_state_dict(saved)
    assert [optimizer.param_groups[0][name] for name in ("lr", "maximize")] == [1, False]
