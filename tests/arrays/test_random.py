"""Random numbers: their bits, their distributions and their state."""

import math

import numpy as np
import pytest
from helpers import assert_close

import snuggrad as sg
from snuggrad import random
from snuggrad.core.threefry import threefry

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def bits(shape):
    return random.randint(0, 2**64, shape, dtype=sg.uint64)


def distance(samples, cdf):
    """Kolmogorov's statistic, scaled so that chance takes it past 2 once in 1,500 times."""
    ordered = np.sort(np.asarray(samples, np.float64))
    return np.abs(cdf(ordered) - np.linspace(0, 1, len(ordered))).max() * math.sqrt(len(ordered))


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, 0x99BA4EFE_6B200159),
        (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
    ],
)
def test_known_answers_of_threefry(key, counter, expected):
    random.set_state({"seed": key, "counters": {sg.zeros(()).device: counter}})
    assert bits(()).item() == expected


def test_every_device_gives_the_same_numbers():
    first, second, fractions = bits((3, 7)), bits(45), random.uniform(33)
    expected = threefry(np.uint64(0), np.arange(99, dtype=np.uint64))
    assert_close(second, expected[21:66])  # read out of order
    assert_close(first, expected[:21].reshape(3, 7))
    assert fractions.tolist() == ((expected[66:] >> 40) / 2**24).tolist()


@pytest.mark.parametrize("dtype", [sg.float32, sg.float64], ids=str)
def test_distributions(dtype):
    flat, bell = (
        random.uniform(50_000, -2, 6, dtype=dtype),
        random.normal(50_000, 3, 2, dtype=dtype),
    )
    sg.realize(flat, bell)
    assert flat.dtype is bell.dtype is dtype
    assert distance(flat, lambda x: (x + 2) / 8) < 2
    assert distance(bell, np.vectorize(lambda x: (1 + math.erf((x - 3) / 8**0.5)) / 2)) < 2
    assert abs(np.corrcoef(bell.numpy()[1:], bell.numpy()[:-1])[0, 1]) < 0.02


def test_uniform_never_rounds_up_to_its_bound():
    values = random.uniform(20_000, dtype=sg.bfloat16).numpy().astype(np.float32)
    assert 0 <= values.min() < 0.01 and 0.99 < values.max() < 1


def test_randint():
    values, counts = np.unique(random.randint(-3, 4, 70_000, dtype=sg.int8), return_counts=True)
    assert values.tolist() == list(range(-3, 4))
    assert np.abs(counts - 10_000).max() < 400


def test_categorical():
    logits = sg.asarray([math.log(0.2), -math.inf, math.log(0.7), math.log(0.1)]) + 50
    counts = np.bincount(random.categorical(sg.broadcast_to(logits, (40_000, 4))))
    assert counts[1] == 0
    np.testing.assert_allclose(counts / 40_000, [0.2, 0, 0.7, 0.1], atol=0.01)


def test_permutation():
    order = random.permutation(100).tolist()
    assert order != sorted(order) == list(range(100))
    random.seed(0)
    x = np.arange(200).reshape(2, 100)
    assert_close(random.permutation(sg.asarray(x), axis=1), x[:, order])


def test_jit_draws_what_plain_calls_do_and_follows_the_state():
    def draw(x):
        random.uniform(5)  # counts, though nothing reads it
        return x + random.uniform(x.shape)

    x = sg.asarray(np.zeros(6, np.float32))
    expected = [draw(x).tolist() for _ in range(5)]
    assert expected[0] != expected[1]
    jitted = sg.jit(draw, dynamic={"x": {0: sg.Dim("n", max=9)}})
    for _ in range(2):
        random.seed(0)
        results = [jitted(x), draw(x), jitted(x)]
        state = random.get_state()
        results += [jitted(x), draw(x)]
        assert [y.tolist() for y in results] == expected
        random.set_state(state)
        assert jitted(x).tolist() == expected[3]


def test_draws_in_a_loop_compile_once():
    sg.jit(lambda: random.uniform(3))()  # the counter is now on the device
    for turn in range(12):
        if turn == 2:
            compiles = sg.counters().compiles
        random.uniform(4, turn + 1, 100).numpy()
    assert sg.counters().compiles == compiles


def test_draws_fuse_with_their_use(device):
    def noisy(x):
        return sg.where(random.uniform(x.shape) < 0.1, 0, x + random.normal(x.shape))

    if device != "reference":
        assert sg.jit(noisy).plan(sg.zeros(1 << 16)).arena_bytes < 1024


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.seed(-1), "seed must be an integer"),
        (lambda: random.seed(1.5), "seed must be an integer"),
        (lambda: random.set_state({}), "get_state"),
        (lambda: random.uniform(3, 2, 1), "low <= high"),
        (lambda: random.normal(3, std=-1), "std >= 0"),
        (lambda: random.normal(3, dtype=sg.int32), "makes floats"),
        (lambda: random.randint(3, 3), "low < high"),
        (lambda: random.randint(0, 300, dtype=sg.uint8), "within uint8"),
        (sg.jit(lambda: random.seed(1)), "inside jit"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(sg.SnuggradError, match=message):
        call()
