"""The CPU's threads: how many there are, and how they behave when idle or crowded."""

import os
import threading

import numpy as np
import pytest
from helpers import assert_close, run_python, sample

import snuggrad as sg
from snuggrad.runtime.cpu.compiler import Compiler
from snuggrad.runtime.registry import get_device

needs_affinity = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="not Linux")


@needs_affinity
def test_one_allowed_core_means_no_workers():
    code = """
    import os, threading
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import snuggrad as sg
    x = sg.ones((256, 256), device="cpu").copy()
    print((x @ x).sum().item(), threading.active_count())
    """
    assert run_python(code).stdout.split() == [str(256.0**3), "1"]


def test_workers_start_for_large_kernels_only_and_then_sleep():
    code = """
    import threading, time, numpy as np, snuggrad as sg
    sg.set_defaults(device="cpu", threads=4)
    workers = lambda: [x for x in threading.enumerate() if x.name == "snuggrad"]
    square = sg.jit(lambda x: x @ x + 1)
    square(np.ones((16, 16), np.float32))
    assert not workers()
    square(np.ones((512, 512), np.float32))
    assert len(workers()) == 3
    for _ in range(300):
        before = time.process_time() - time.thread_time()  # of the other threads
        time.sleep(0.5)
        if time.process_time() - time.thread_time() - before < 0.005:
            break
    else:
        raise AssertionError("the workers never sleep")
    """
    run_python(code)


def test_far_more_threads_than_cores_give_the_same():
    a, b = sample(301, 200), sample(200, 333)
    with sg.config(device="cpu", threads=24):
        chain = sg.jit(lambda a, b: (a @ b).tanh() @ b.T)
        results = [chain(a, b).numpy() for _ in range(20)]
    assert_close(results[0], np.tanh(a @ b) @ b.T, 1e-4)
    assert all(np.array_equal(x, results[0]) for x in results)


COUNTING = """
define void @count(ptr %counts, i64 %task, ptr %scratch) {
  %at = getelementptr i64, ptr %counts, i64 %task
  atomicrmw add ptr %at, i64 1 monotonic
  ret void
}
"""


def test_each_task_runs_once_however_it_is_shared():
    device, compiler = get_device("cpu"), Compiler()
    linked, sizes = compiler.link(compiler.compile(COUNTING), "count"), [1, 2, 3, 7, 64, 1001]
    counts = np.zeros((len(sizes), 1024), np.int64)
    rows = zip(counts, sizes, strict=True)
    table = np.array([(linked.addresses[0], x.ctypes.data, n) for x, n in rows], np.int64)
    with device.lock:
        for threads in (9, 1, 2, 5):  # from many to few, so that idle workers are still awake
            device.pool.run(table.ctypes.data, len(sizes), threads, times=500)
    np.testing.assert_array_equal(counts, 2000 * (np.arange(1024) < np.c_[sizes]))


@needs_affinity
def test_workers_keep_off_the_core_of_the_caller():
    allowed, square = os.sched_getaffinity(0), sample(256, 256)
    with sg.config(device="cpu", threads=2):
        sg.realize(sg.asarray(square) @ sg.asarray(square))
    masks = [
        os.sched_getaffinity(x.native_id) for x in threading.enumerate() if x.name == "snuggrad"
    ]
    assert masks
    assert all(mask <= allowed and len(mask) == max(len(allowed) - 1, 1) for mask in masks)
    assert os.sched_getaffinity(0) == allowed
