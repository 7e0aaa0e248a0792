"""Counting, limits and running out, on real devices."""

import dataclasses
import gc

import numpy as np
import pytest
from helpers import assert_close, run_python, sample

import snuggrad as sg
from snuggrad.core.garbage import without_collection
from snuggrad.runtime.registry import get_device

MB = 10**6


@pytest.fixture
def base(device, monkeypatch):
    """What the device holds besides this test. Its limits are put back afterwards."""
    gc.collect()
    sg.memory.release_cache()
    # On CUDA, the gaps that earlier tests left come and go. test_allocator.py is about those.
    stranded = get_device().stranded_bytes()
    monkeypatch.setitem(vars(get_device()), "stranded_bytes", lambda: stranded)
    sg.memory.reset_peak()
    yield held()
    sg.memory.set_limit(None)
    sg.memory.set_cache_limit(None)
    sg.memory.release_cache()


def held():
    stats = sg.memory.stats()
    return stats.used_bytes + stats.cached_bytes


def take(nbytes):
    return sg.Buffer(nbytes, sg.uint8)


def with_a_temporary(x):
    """A megabyte in, 2 kB out, and a megabyte between them."""
    return (x @ x) @ x[0]


def test_bytes_are_counted_exactly(base):
    before = sg.memory.stats()
    buffer = take(1 << 24)
    assert sg.memory.stats().used_bytes == before.used_bytes + (1 << 24)
    del buffer
    after = dataclasses.replace(
        before, cached_bytes=before.cached_bytes + (1 << 24), peak_bytes=base + (1 << 24)
    )
    assert sg.memory.stats() == after
    sg.memory.release_cache()
    sg.memory.reset_peak()
    assert sg.memory.stats() == before


def test_growing_sizes_never_hold_much(base):
    for size in range(1, 201):
        take(size * MB)
    assert sg.memory.stats().peak_bytes - base < 600 * MB


def test_small_tensors_do_not_pin_a_large_block(base):
    sg.memory.set_limit(base + 100 * MB)
    take(70 * MB)
    small = [sg.asarray(np.full(MB, n, np.uint8)) for n in range(10)]
    take(70 * MB)
    assert [x.numpy()[-1] for x in small] == list(range(10))
    assert sg.memory.stats().peak_bytes <= base + 100 * MB


def test_the_cache_can_be_switched_off(base):
    sg.memory.set_cache_limit(0)
    take(MB)
    assert held() == base


def test_running_out_names_the_numbers_and_harms_nothing(base, device):
    count, x = sg.asarray(np.zeros(4, np.float32)), sg.asarray(sample(512, 512))

    @sg.jit
    def step(count, x):
        count += 1
        return x + 1

    step(count, x)
    lazy = x * 2
    sg.memory.release_cache()
    sg.memory.set_limit(held() + MB // 2)
    with pytest.raises(sg.OutOfMemoryError, match=device):
        step(count, x)
    with pytest.raises(sg.OutOfMemoryError, match=device):
        lazy.numpy()
    message = rf"{device}.* 1\.05 MB: 500\.00 kB is available .*in use \d"
    with pytest.raises(sg.OutOfMemoryError, match=message):
        sg.asarray(sample(512, 512))
    sg.memory.set_limit(None)
    assert count.tolist() == [1] * 4
    assert_close(lazy, sample(512, 512) * 2)
    assert_close(step(count, x), sample(512, 512) + 1)


def test_an_idle_arena_gives_way_and_comes_back(base, device):
    if device == "reference":
        pytest.skip("it has no arena")
    a = sample(512, 512)
    function, x = sg.jit(with_a_temporary), sg.asarray(a)
    first = function(x).numpy()
    assert get_device().arena_bytes == function.plan(x).arena_bytes >= a.nbytes
    sg.memory.set_limit(held() + MB // 2)
    crowding = take(MB)
    assert get_device().arena_bytes == 0
    del crowding
    np.testing.assert_array_equal(function(x).numpy(), first)
    assert get_device().arena_bytes >= a.nbytes


def test_a_refusal_by_the_driver_empties_the_cache_and_is_retried(base, monkeypatch):
    device = get_device()
    allocate = device.allocate

    def crowded(nbytes):
        if device.allocator._held + nbytes > base + 50 * MB:
            raise MemoryError
        return allocate(nbytes)

    monkeypatch.setattr(device, "allocate", crowded)
    take(30 * MB)
    kept = take(40 * MB)
    assert held() == base + kept.nbytes
    with pytest.raises(sg.OutOfMemoryError, match="driver"):
        take(20 * MB)


def test_more_than_the_largest_buffer_is_refused_at_once(base):
    take(MB)
    with pytest.raises(sg.OutOfMemoryError, match="largest buffer"):
        take(get_device().target.max_buffer_bytes + 1)
    assert held() == base + MB


def test_a_real_refusal_by_the_driver(base, device):
    if not device.startswith("cuda"):
        pytest.skip("other drivers refuse only when filled, which would starve other processes")
    whole, x = get_device().target.memory_bytes, sg.asarray([1.0, 2.0])
    sg.memory.set_limit(2 * whole)
    with pytest.raises(sg.OutOfMemoryError, match="driver"):
        take(whole)
    assert (x + 1).tolist() == [2, 3]


def test_a_limit_below_what_is_live_is_refused(base):
    kept, limit = take(5 * MB), sg.memory.stats().limit_bytes
    with pytest.raises(sg.OutOfMemoryError, match="cannot be limited"):
        sg.memory.set_limit(kept.nbytes - 1)
    for nonsense in ("much", -1, "3 parsecs", "1e999"):
        with pytest.raises(ValueError, match="not an amount"):
            sg.memory.set_limit(nonsense)
    assert sg.memory.stats().limit_bytes == limit


def test_limits_come_from_the_environment(monkeypatch):
    code = """
        import snuggrad as sg
        sg.Buffer(100_000)
        print(sg.memory.stats().limit_bytes, sg.memory.stats().cached_bytes)
    """
    monkeypatch.setenv("SNUGGRAD_MEMORY_LIMIT", "3MB")
    monkeypatch.setenv("SNUGGRAD_MEMORY_CACHE_LIMIT", "0")
    assert run_python(code).stdout == "3000000 0\n"
    monkeypatch.setenv("SNUGGRAD_MEMORY_LIMIT", "lots")
    assert "SNUGGRAD_MEMORY_LIMIT: 'lots'" in run_python(code, check=False).stderr


def test_replays_leave_memory_flat(base):
    function, x = sg.jit(lambda x: x * 0.5 + 1), sg.asarray(sample(100))
    for turn in range(2000):
        x = function(x)
        if turn == 3:
            early = sg.memory.stats()
    assert sg.memory.stats() == early
    assert_close(x, np.full(100, 2, np.float32))


def test_a_trained_model_is_freed_without_the_cycle_collector(base):
    def train():
        model = sg.nn.Repeated([sg.nn.Linear(256, 256) for _ in range(2)])
        optimizer = sg.optim.AdamW(model.parameters())

        @sg.jit
        def step(x):
            model(x).sum().backward()
            optimizer.step()

        step(sg.ones((4, 256)))

    with without_collection():
        train()
        sg.memory.release_cache()
        assert held() - base < 256 * 256 * 4


def test_an_onnx_model_that_was_let_go_makes_room_for_the_next(base):
    onnx = pytest.importorskip("onnx")
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[1,1024] x) => (float[1,1024] y) '
    model = onnx.parser.parse_model(text + "{ y = MatMul(x, w) }")
    x, weights = sample(1, 1024), sample(1024, 1024)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    sg.memory.set_limit(base + 7 * MB)
    with without_collection():
        for _ in range(2):
            assert_close(sg.onnx.load(model)(x=x)["y"], x @ weights, 1e-4)


def test_many_shapes_through_one_function_leave_little_behind():
    with sg.config(device="reference"), pytest.warns(UserWarning, match="captured"):
        gc.collect()
        function, before = sg.jit(lambda x: x + 1), sg.memory.stats()
        for size in range(1, 2001):
            function(sg.asarray(np.zeros(100 * size, np.float32)))
        after = sg.memory.stats()
    assert after.used_bytes <= before.used_bytes
    assert after.cached_bytes < before.cached_bytes + 300 * MB


def test_a_block_is_not_reused_under_queued_work(base):
    function, results = sg.jit(lambda x: x + 1), []
    for cache_limit in (None, 0):
        sg.memory.set_cache_limit(cache_limit)
        results += [function(sg.asarray(np.full(1 << 18, n, np.int32))) for n in range(10)]
    assert [np.unique(x.numpy()).tolist() for x in results] == [[n + 1] for n in range(10)] * 2


def test_a_process_ends_quietly_with_work_in_flight(compiled, monkeypatch):
    monkeypatch.setenv("SNUGGRAD_MEMORY_CACHE_LIMIT", "0")
    code = """
        import sys, numpy as np, snuggrad as sg
        x = sg.asarray(np.ones(1 << 20, np.float32), device=sys.argv[1])
        cycle, function = [x, np.from_dlpack(x.to("cpu"))], sg.jit(lambda x: x + 1)
        cycle.append(cycle)
        for _ in range(20):
            x = function(x)
    """
    assert run_python(code, compiled).stderr == ""


def test_meta_holds_shapes_and_no_data():
    huge = sg.Buffer(10**15, sg.uint8, "meta")
    assert sg.memory.stats("meta").used_bytes >= huge.nbytes
    with pytest.raises(sg.SnuggradError, match="no data"):
        sg.asarray([1.0], device="meta").numpy()
