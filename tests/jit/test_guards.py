"""Python state that changes between calls: a jitted call gives what the plain call would."""

import array
import collections
import dataclasses
import enum
import functools
import io
import itertools
import random
import threading
import types
import typing
import warnings

import numpy as np
import pytest

import snuggrad as sg
from snuggrad.frontend.jit import guards, reach

FACTOR = 1
COUNT = 0
TABLE = np.zeros(100_000, np.float32)


@pytest.fixture(autouse=True)
def on_reference():
    """Guards never see a device, and this one compiles nothing."""
    with sg.config(device="reference"):
        yield


def results(function, change, *arguments):
    """Of three calls, each repeated, with `change(n)` before the nth."""
    jitted, found = sg.jit(function), []
    for n in (1, 2, 3):
        change(n)
        found += {jitted(sg.ones(()), *arguments).item() for _ in range(2)}
    return found


def buried(value, depth=12):
    for _ in range(depth):
        value = types.SimpleNamespace(inner=value)
    return value


def dug(value):
    while hasattr(value, "inner"):
        value = value.inner
    return value


class Descriptor:
    def __get__(self, instance, owner):
        return FACTOR


class Base:
    def inherited(self):
        return FACTOR


class Reader(Base):
    described = Descriptor()
    choice = "by_name"

    @property
    def factor(self):
        return self._helper()

    def _helper(self):
        return FACTOR

    def by_name(self):
        return FACTOR

    def numbered_1(self):
        return FACTOR

    @staticmethod
    def static():
        return FACTOR

    @classmethod
    def of_class(cls):
        return FACTOR

    @functools.cached_property
    def cached(self):
        return FACTOR


class Fallback:
    def __getattr__(self, name):
        if name != "anything":
            raise AttributeError(name)
        return FACTOR


class Indexed(dict):
    def __getitem__(self, key):
        return FACTOR


class Built:
    def __init__(self):
        self.value = FACTOR


class Pair(typing.NamedTuple):
    first: int

    @property
    def factor(self):
        return FACTOR


class Mode(enum.Enum):
    ONE = 1

    def factor(self):
        return FACTOR


@pytest.mark.parametrize("depth", [0, 12])
@pytest.mark.parametrize(
    "make, read",
    [
        (Reader, lambda x: x.factor),
        (Reader, lambda x: x.static()),
        (Reader, lambda x: x.of_class()),
        (Reader, lambda x: x.inherited()),
        (Reader, lambda x: x.described),
        (Reader, lambda x: x.cached),
        (Reader, lambda x: getattr(x, x.choice)()),
        (Reader, lambda x: getattr(x, f"numbered_{len('a')}")()),
        (Fallback, lambda x: x.anything),
        (Indexed, lambda x: x[0]),
        (lambda: Built, lambda x: x().value),
        (lambda: Pair(0), lambda x: x.factor),
        (lambda: Mode.ONE, lambda x: x.factor()),
    ],
)
def test_globals_that_methods_read(monkeypatch, make, read, depth):
    def change(n):
        monkeypatch.setitem(globals(), "FACTOR", n)
        if isinstance(value, Reader):
            vars(value).pop("cached", None)

    value = make()
    assert results(lambda x, y: x * read(dug(y)), change, buried(value, depth)) == [1, 2, 3]


def test_a_closure_that_a_property_of_a_module_reads():
    class Scaled(sg.nn.Module):
        @property
        def factor(self):
            return factor

        def forward(self, x):
            return x * self.factor

    def change(n):
        nonlocal factor
        factor = n

    factor = 0
    assert results(sg.nn.Sequential(Scaled()), change) == [1, 2, 3]


def test_a_python_module_in_an_attribute():
    settings = types.ModuleType("settings")
    holder = buried(settings)
    change = functools.partial(setattr, settings, "scale")
    assert results(lambda x: x * dug(holder).scale, change) == [1, 2, 3]


def test_deep_containers():
    nest = innermost = [0]
    for _ in range(20):
        nest = {"next": [nest]}

    def function(x):
        value = nest
        while isinstance(value, dict):
            value = value["next"][0]
        return x * value[0]

    assert results(function, functools.partial(innermost.__setitem__, 0)) == [1, 2, 3]


def counting():
    yield from range(1, 100)


def relay(source):
    while True:
        yield next(source)


def cycled():
    values = itertools.cycle([1, 2, 3, 4, 5])
    collections.deque(itertools.islice(values, 10), 0)
    return values


STREAMS = {
    "list": (lambda: iter([1, 2, 3, 4]), next),
    "range": (lambda: iter(range(9)), next),
    "dict": (lambda: iter(dict.fromkeys(range(9))), next),
    "count": (itertools.count, next),
    "cycle": (cycled, next),
    "product": (lambda: itertools.product(range(3), range(3)), lambda x: sum(next(x))),
    "map": (lambda: map(abs, itertools.count()), next),
    "zip": (lambda: zip(range(9), range(9), strict=True), lambda x: next(x)[0]),
    "generator": (counting, next),
    "relay": (lambda: relay(counting()), next),
    "all at once": (counting, sum),
    "bound": (lambda: counting().__next__, lambda x: x()),
    "flat": (lambda: np.arange(9).flat, lambda x: int(next(x))),
    "file": (lambda: io.StringIO("1\n2\n3\n4\n"), lambda x: int(x.readline())),
    "Random": (lambda: random.Random(0), lambda x: x.randrange(999)),
    "Generator": (lambda: np.random.default_rng(0), lambda x: int(x.integers(999))),
    "RandomState": (lambda: np.random.RandomState(0), lambda x: int(x.randint(999))),
    "random": (lambda: random.seed(0), lambda _: random.randrange(999)),
    "np.random": (lambda: np.random.seed(0), lambda _: int(np.random.randint(999))),
}


@pytest.mark.parametrize("depth", [0, 12])
@pytest.mark.parametrize("name", STREAMS)
def test_what_the_function_advances(name, depth):
    make, draw = STREAMS[name]

    def function(x, stream, scale):
        return x * draw(dug(stream)) * scale

    def calls(function):
        stream = buried(make(), depth)
        return [function(sg.ones(()), stream, x).item() for x in (1.0, 1.0, 2.0, 3.0)]

    assert calls(sg.jit(function)) == calls(function)


def test_a_new_draw_compiles_nothing_and_the_warning_names_it(device):
    function = sg.jit(lambda x: x + np.random.rand(2).astype(np.float32))
    x, compiles = sg.asarray([0.0, 0.0]), set()
    with pytest.warns(UserWarning, match="the global generator of numpy.random keeps changing"):
        for seed in range(32):
            np.random.seed(seed)
            assert function(x).tolist() == np.random.RandomState(seed).rand(2).astype("f").tolist()
            compiles.add(sg.counters().compiles)
    assert len(compiles) == 1


def test_a_global_that_a_property_changes(monkeypatch):
    class Ticker:
        @property
        def tick(self):
            global COUNT
            COUNT += 1
            return COUNT

    monkeypatch.setitem(globals(), "COUNT", 0)
    ticker = Ticker()
    function = sg.jit(lambda x: x * ticker.tick)
    assert [function(sg.ones(())).item() for _ in range(3)] == [1, 2, 3]


def test_a_tensor_that_is_kept_far_away_raises():
    holder = buried(types.SimpleNamespace(kept=1))
    with pytest.raises(sg.SnuggradError, match="changed an attribute"):
        sg.jit(lambda x: setattr(dug(holder), "kept", x + 1))(sg.ones(()))
    assert dug(holder).kept == 1


@dataclasses.dataclass
class Batch:
    data: typing.Any


@pytest.mark.parametrize("size", [1, 20_000, 300_000])
def test_a_refilled_array_in_a_dataclass(device, size):
    batch = Batch(np.zeros(size, np.float32))
    for read in (lambda b: b.data, lambda b: dataclasses.astuple(b)[0]):
        function = lambda x, b, read=read: (x * read(b)).max()  # noqa: E731
        assert results(function, batch.data.fill, batch) == [1, 2, 3]


def test_one_element_of_a_large_global_array():
    change = functools.partial(TABLE.__setitem__, 54_321)
    assert results(lambda x: x * float(TABLE.sum()), change) == [1, 2, 3]


LARGE = {
    "array": lambda: np.zeros(100_000),
    "strided": lambda: np.zeros(200_000)[::2],
    "list": lambda: [0] * 10_000,
    "dict": lambda: dict.fromkeys(range(10_000), 0),
    "deque": lambda: collections.deque([0] * 10_000),
    "bytearray": lambda: bytearray(10_000),
    "array.array": lambda: array.array("d", [0] * 100_000),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_data_is_watched(name, monkeypatch):
    data = LARGE[name]()
    function = lambda x: x * int(data[4321])  # noqa: E731
    assert results(function, functools.partial(data.__setitem__, 4321)) == [1, 2, 3]

    monkeypatch.setattr(guards, "BULK_SHARE", 1e-9)
    jitted = sg.jit(function)
    assert {jitted(sg.ones(())).item() for _ in range(12)} == {3}
    for n in range(len(data)):  # a refill is seen though the data has proved constant
        data[n] = 7
    assert jitted(sg.ones(())).item() == 7


def test_objects_in_a_large_list():
    rows = [{"value": 0} for _ in range(5000)]
    change = functools.partial(rows[4321].__setitem__, "value")
    assert results(lambda x: x * rows[4321]["value"], change) == [1, 2, 3]


def test_constant_data_is_seldom_compared_and_a_late_change_is_reported(monkeypatch):
    now, data, checksums = [0], np.zeros(100_000), []
    clock = types.SimpleNamespace(perf_counter=lambda: now[0] + len(checksums))
    checksum = reach.snapshots.array_checksum
    monkeypatch.setattr(guards, "time", clock)
    monkeypatch.setattr(
        reach.snapshots, "array_checksum", lambda x: checksums.append(1) or checksum(x)
    )
    function = sg.jit(lambda x: x * float(data[4321]))
    assert {function(sg.ones(())).item() for _ in range(50)} == {0}
    assert len(checksums) == 2 + guards.CALLS_UNTIL_CONSTANT
    data[4321], now[0] = 1, 100
    with pytest.warns(UserWarning, match=r"took for constant \(data\)"):
        assert function(sg.ones(())).item() == 1


def test_more_objects_than_are_watched_are_reported(monkeypatch):
    monkeypatch.setattr(reach, "MAX_OBJECTS", 100)
    rows = [[n] for n in range(5000)]
    with pytest.warns(UserWarning, match=r"will not see changes in rows\[...\]"):
        assert sg.jit(lambda x: x * rows[2][0])(sg.ones(())).item() == 2


@pytest.mark.peers
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [1, 100_000])
def test_arrays_and_generators_of_pytorch(size, dtype):
    import torch

    batch = Batch(torch.zeros(size, dtype=getattr(torch, dtype)))
    assert results(lambda x, b: x * b.data[0].item(), batch.data.fill_, batch) == [1, 2, 3]
    function = sg.jit(lambda x: x * torch.rand(()).item())
    assert len({function(sg.ones(())).item() for _ in range(3)}) == 3


def test_what_is_only_reachable_causes_no_capture():
    class Trainer:
        def __init__(self):
            self.data, self.history = np.zeros(100_000), [0] * 10_000
            self.random, self.batches = np.random.default_rng(0), counting()
            self.far, self.log = buried(types.SimpleNamespace(steps=0)), io.StringIO()

        def load(self):
            self.data += self.random.random() + next(self.batches)
            self.history.append(0)
            dug(self.far).steps += 1

        def step(self, x=None):
            print("captured", file=self.log)
            return (next(self.batches) if x is None else x) + sg.random.uniform()

    def draw():
        while not done.wait(0.0001):
            np.random.rand(), random.random()

    trainer, done = Trainer(), threading.Event()
    step, thread = sg.jit(trainer.step), threading.Thread(target=draw)
    thread.start()
    try:
        with warnings.catch_warnings(action="error"):
            for _ in range(5):
                trainer.load()
                step(sg.ones(()))
    finally:
        done.set()
        thread.join()
    assert trainer.log.getvalue() == "captured\n"


def test_a_random_initialisation_settles():
    weights, calls = {}, []

    @sg.jit
    def function(x):
        calls.append(None)
        if not weights:
            weights["w"] = np.random.rand()
        return x * weights["w"]

    assert len({function(sg.ones(())).item() for _ in range(5)}) == 1
    assert len(calls) == 2
