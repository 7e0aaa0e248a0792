"""Being lazy never changes a value, and neither does the size of a graph."""

import _thread
import signal
import sys
import threading
import time

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad.nn import functional as F


def test_a_write_leaves_earlier_values_whole(device):
    x = sg.asarray([1.0, 2.0])
    doubled, view = x * 2, x[:1]
    x[0] = 0
    x += 1
    assert [y.tolist() for y in (x, doubled, view)] == [[1, 3], [2, 4], [1]]


def test_a_write_that_would_be_lost_raises():
    x = sg.zeros((2, 2))
    for view in (x[0], x.T, x.detach()):
        with pytest.raises(sg.SnuggradError, match="is a view"):
            view[0] = 1


def test_draws_are_the_same_in_either_reading_order():
    def draws(step):
        sg.random.seed(3)
        pair = [sg.random.uniform(4), sg.random.uniform(4)]
        return [x.tolist() for x in pair[::step]][::step]

    assert draws(1) == draws(-1)


def test_an_upload_does_not_see_later_writes_to_its_source(device):
    source = np.ones(1 << 20, np.float32)
    x = sg.asarray(source)
    source[:] = 2
    assert (x.numpy() == 1).all()


def test_a_value_that_is_computed_twice_is_the_same(device):
    assert F.softmax(sg.asarray([0.1, 0.7, 0.3]) * 1e12).tolist() == [0, 1, 0]


def test_a_hundred_thousand_additions():
    x = sg.zeros(2)
    for _ in range(100_000):
        x = x + 1
    assert x.tolist() == [100_000] * 2


def test_a_long_chain_under_jit():
    def chain(x):
        for _ in range(3000):
            x = x + 1
        return x

    assert sg.jit(chain)(sg.zeros(1)).item() == 3000


def test_capture_and_modes_belong_to_one_thread():
    x, seen = sg.asarray([1.0]), []

    def other():
        seen.append(((x @ x).dtype, (x + 1).item(), sg.zeros(1).device))

    @sg.jit
    def function(y):
        with sg.autocast(), sg.config(device="reference"):
            thread = threading.Thread(target=other)
            thread.start()
            thread.join()
        return y + x

    assert function(sg.ones(1)).item() == 2
    assert seen == [(sg.float32, 2, "cpu")]


def test_letting_go_of_a_tensor_runs_no_code_that_would_swallow_an_interrupt(compiled):
    x, called = sg.asarray(sample(64, 64)), []
    used = sg.memory.stats().used_bytes
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    del x
    sys.setprofile(None)
    assert not called
    assert sg.memory.stats().used_bytes < used


@pytest.fixture
def interruptible():
    """A job in a shell's background starts with interrupts ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_an_interrupt_leaves_whole_steps_and_a_usable_library(compiled, interruptible):
    counts, matrix = [sg.zeros(1), sg.zeros(1)], sg.asarray(sample(64, 64))

    @sg.jit
    def step():
        for count in counts:
            count += 1
        return matrix @ matrix

    step()
    for delay in (0.003, 0.007, 0.011, 0.02):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, _thread.interrupt_main).start()
            deadline = time.monotonic() + 20
            while time.monotonic() < deadline:
                step()
        assert counts[0].item() == counts[1].item()
        assert_close(step(), matrix.numpy() @ matrix.numpy())
