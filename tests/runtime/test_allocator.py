"""The allocator, on devices whose driver is a ledger that can be made to refuse."""

import contextlib
import gc
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import snuggrad as sg
from snuggrad.core.dtypes import uint8
from snuggrad.runtime.allocator import SLACK, block_bytes
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device
from snuggrad.runtime.pages import PagedHeap
from snuggrad.runtime.slabs import LARGEST_CARVED, LARGEST_SLAB

MB = 10**6
ALIGNMENT = 256


class Fake(Device):
    """A handle is the number of an allocation and an offset in it."""

    copy_in = copy_out = copy = compile = load = record = synchronize = None

    def __init__(self, name="fake", memory=10**10, largest=None, free=None):
        self.live, self.freed, self.numbers = {}, [], itertools.count()
        self.capacity, self.refusals = free or memory, 0
        target = sg.Target("opencl", name, "", 1, memory, largest or memory, 0, 0, alignment=256)
        super().__init__(name, target, "")

    @property
    def held(self):
        return sum(self.live.values())

    def allocate(self, nbytes):
        if self.refusals or self.held + nbytes > self.capacity:
            self.refusals = max(self.refusals - 1, 0)
            raise MemoryError
        self.live[number := next(self.numbers)] = nbytes
        return number, 0

    def free(self, handle):
        assert handle[1] == 0
        self.freed.append(self.live.pop(handle[0]))  # a second free is a KeyError

    def within(self, handle, offset):
        return handle[0], handle[1] + offset

    def buffer(self, nbytes):
        return Buffer(self, nbytes, uint8)


SIZES = st.one_of(
    st.integers(0, 2 * LARGEST_CARVED),
    st.integers(0, 30).map(lambda n: n * MB + n),
    st.integers(0, 26).map(lambda power: 1 << power),
)
DEVICES = st.integers(0, 1)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        # Another process has taken some of the second device, which only its driver knows.
        self.devices = [Fake("a", 100 * MB, 50 * MB), Fake("b", 100 * MB, free=60 * MB)]
        self.buffers = []

    def pinned(self, device):
        numbers = {x.block.handle[0] for x in self.buffers if x.device is device}
        return sum(device.live[number] for number in numbers)

    def attempt(self, device, nbytes, largest, refusals, action):
        device.refusals = refusals
        try:
            action()
        except sg.OutOfMemoryError as error:
            assert str(error).startswith(f"{device.name} cannot give")
            if largest > device.target.max_buffer_bytes:
                assert "largest buffer" in str(error)
            else:
                room = min(device.allocator.limit, device.capacity) - self.pinned(device)
                assert refusals > 1 or nbytes > room
                assert device.held == self.pinned(device) or nbytes > largest
        device.refusals = 0

    @rule(which=DEVICES, nbytes=SIZES, refusals=st.sampled_from([0, 0, 0, 1, 9]))
    def allocate(self, which, nbytes, refusals):
        device, needed = self.devices[which], block_bytes(nbytes, ALIGNMENT)
        action = lambda: self.buffers.append(device.buffer(nbytes))  # noqa: E731
        self.attempt(device, needed, needed, refusals, action)

    @rule(which=DEVICES, nbytes=st.integers(1, LARGEST_CARVED))
    def allocate_many(self, which, nbytes):
        for _ in range(12):
            self.allocate(which, nbytes, 0)

    @rule(which=DEVICES, sizes=st.lists(SIZES.filter(bool), min_size=1, max_size=2))
    def run_a_program(self, which, sizes):
        device = self.devices[which]

        def action():
            before, arenas = device._arenas[:], device.arenas(sizes)
            for arena, nbytes in zip(arenas, sizes, strict=True):
                assert arena.nbytes >= nbytes if arena in before else arena.nbytes == nbytes

        self.attempt(device, sum(sizes), max(sizes), 0, action)

    @precondition(lambda self: self.buffers)
    @rule(start=st.integers(0, 999), step=st.sampled_from([1, 2, 999, 999]))
    def release(self, start, step):
        del self.buffers[start % len(self.buffers) :: step]

    @rule(which=DEVICES, limit=st.integers(0, 100 * MB))
    def set_limit(self, which, limit):
        device = self.devices[which]
        try:
            device.allocator.set_limit(limit)
        except sg.OutOfMemoryError:
            assert self.pinned(device) + device.arena_bytes > limit

    @rule(which=DEVICES, limit=st.sampled_from([None, 0, 5 * MB]))
    def set_cache_limit(self, which, limit):
        self.devices[which].allocator.set_cache_limit(limit)

    @invariant()
    def the_books_agree_with_the_driver(self):
        for device in self.devices:
            stats, cap = device.allocator.stats(), device.allocator.cache_limit
            blocks = [x.block for x in self.buffers if x.device is device] + device._arenas
            assert stats.used_bytes == sum(block.nbytes for block in blocks)
            assert stats.used_bytes + stats.cached_bytes == device.held <= stats.limit_bytes
            assert device.held <= stats.peak_bytes
            if cap is not None:
                assert device.held <= max(
                    stats.used_bytes + cap, self.pinned(device) + device.arena_bytes
                )

    @invariant()
    def live_blocks_are_whole_aligned_and_apart(self):
        for device in self.devices:
            ends = {}
            mine = (x for x in self.buffers if x.device is device)
            for buffer in sorted(mine, key=lambda x: x.block.handle):
                (number, offset), size = buffer.block.handle, buffer.block.nbytes
                assert offset % ALIGNMENT == 0 and offset >= ends.get(number, 0)
                ends[number] = offset + size
                assert ends[number] <= device.live[number] <= max(size, 1.125 * LARGEST_SLAB)
                assert buffer.nbytes <= size <= 1.125 * (buffer.nbytes + ALIGNMENT)
                assert size == buffer.nbytes or size <= 288 or buffer.nbytes.bit_count() > 1

    def teardown(self):
        self.buffers.clear()
        gc.collect(0)
        for device in self.devices:
            device.release_arenas()
            device.allocator.trim()
            assert not device.live


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=120, stateful_step_count=40)


def test_the_newest_fitting_block_is_reused():
    device = Fake()
    buffers = [device.buffer(nbytes) for nbytes in (MB + 30, MB + 20, MB + 10, 2 * MB)]
    handles = [buffer.block.handle for buffer in buffers]
    while buffers:
        del buffers[0]
    again = [device.buffer(MB + 15), device.buffer(MB), device.buffer(MB)]
    assert [buffer.block.handle for buffer in again] == [handles[1], handles[2], handles[0]]


def test_the_oldest_block_is_evicted_and_no_more_than_needed():
    device = Fake(memory=100 * MB)
    for size in (30, 10, 40, 45):
        device.buffer(size * MB)
    assert device.freed == [30 * MB]


def test_growing_sizes_do_not_pile_up():
    device = Fake(memory=10**12)
    for size in range(1, 201):
        device.buffer(size * MB)
    assert device.allocator.stats().peak_bytes <= 200 * MB + SLACK


def test_the_cache_can_be_switched_off_or_left_uncapped():
    device = Fake()
    device.allocator.set_cache_limit(0)
    device.buffer(MB), device.buffer(10)
    assert not device.live
    device.allocator.set_cache_limit(10**10)
    for size in (200, 300, 400):
        device.buffer(size * MB)
    assert device.held == 900 * MB


def test_small_blocks_share_slabs_that_waste_little():
    device, sizes = Fake(), random.Random(0).choices(range(256, LARGEST_CARVED, 256), k=3000)
    buffers = [device.buffer(size) for size in sizes]
    assert len(device.live) < len(buffers) / 5
    assert device.held < 1.03 * sum(sizes)


def test_a_program_that_repeats_stops_calling_the_driver():
    device = Fake()
    for turn in range(4):
        if turn == 2:
            device.refusals = 1
        [device.buffer(size) for size in (4, 4, 3000, 20_000, MB, 300 * MB, 500 * MB)]
    assert device.refusals == 1 and not device.freed


@pytest.mark.parametrize("cache_limit", [None, 0])
def test_threads_and_the_collector_free_each_block_once(cache_limit):
    device = Fake()
    device.allocator.set_cache_limit(cache_limit)

    def churn(seed):
        for size in random.Random(seed).choices([1, 700, 30_000, 50_000, MB], k=2000):
            cycle = [device.buffer(size)]
            cycle.append(cycle)  # only the collector frees it, wherever that interrupts

    interval, threshold = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(1e-5), gc.set_threshold(3, 1000, 1000)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(churn, range(4)))
    finally:
        sys.setswitchinterval(interval), gc.set_threshold(*threshold)
    gc.collect()
    device.allocator.trim()
    assert not device.live and device.allocator.stats().used_bytes == 0


def test_an_interrupt_at_any_call_leaves_the_allocator_sound():
    """Python raises KeyboardInterrupt as a function starts, or as a built-in one returns."""
    chance = random.Random(0)

    def interrupt(frame, event, _):
        is_ours = frame.f_globals["__name__"].endswith((".allocator", ".slabs", ".tlsf"))
        if event in ("call", "c_return") and is_ours and chance.random() < 0.02:
            raise KeyboardInterrupt

    device, live, interrupts = Fake(), [], 0
    for _ in range(5000):
        del live[: chance.choice([0, 0, 0, 4])]
        size = chance.choice([chance.randrange(1, 40_000), 5000, MB])
        try:
            sys.setprofile(interrupt)
            live.append(device.buffer(size)) if chance.random() < 0.97 else device.allocator.trim()
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.setprofile(None)
        spans = sorted((*x.block.handle, x.nbytes) for x in live)
        assert all(number in device.live for number, _, _ in spans)
        assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in itertools.pairwise(spans))
    assert interrupts > 500


class Paged(Fake):
    """Like CUDA, it can give up only whole pages."""

    PAGE = 2 << 20

    def __init__(self, memory):
        self.runs = set()
        heap = PagedHeap(range(1 << 40), self.PAGE, self.runs.add, self.runs.remove)
        self.allocate, self.free, self.within = heap.allocate, heap.free, int.__add__
        self.stranded_bytes = lambda: heap.stranded_bytes
        super().__init__(memory=memory)


def test_pages_that_frees_leave_partly_used_count_as_cached():
    device, draw, buffers = Paged(1000 * MB), random.Random(0), []
    for _ in range(6):
        with contextlib.suppress(sg.OutOfMemoryError):
            while True:
                buffers.append(device.buffer(int(10 ** draw.uniform(2, 7.3))))
        del buffers[::3]
        device.allocator.trim()
        stats, backed = device.allocator.stats(), sum(map(len, device.runs))
        assert stats.used_bytes + stats.cached_bytes == pytest.approx(backed, rel=0.005)
        assert stats.used_bytes < 0.95 * backed and stats.peak_bytes <= stats.limit_bytes
    buffers.clear()
    device.allocator.trim()
    assert device.allocator.stats().cached_bytes == len(device.runs) == 0
