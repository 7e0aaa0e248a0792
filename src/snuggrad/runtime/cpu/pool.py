"""The thread pool. A whole list of launches runs in one native call, without the GIL.

The caller publishes one launch at a time, and deals its tasks out in contiguous shares. So a thread
tends to read what it wrote in the launch before, from its own cache. When its share is done it
steals from the others, so no launch waits for a worker that is asleep, or that has lost its core.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import threading
from collections.abc import Callable

import numpy as np

from snuggrad.core.system import current_core
from snuggrad.runtime.cpu.compiler import Linked
from snuggrad.runtime.host import allocate_host

MAX_THREADS = 1024
SCRATCH_BYTES = 4 << 20  # for each thread; pages that no kernel touches cost nothing
# What a spinning thread does between two looks. Arm's own hint, `yield`, takes no time at all.
_PAUSES = {"x86_64": "llvm.x86.sse2.pause()", "aarch64": "llvm.aarch64.isb(i32 15)"}
_PAUSES["arm64"] = _PAUSES["aarch64"]

# The board has 128 bytes, Apple's cache line, for each of: the launch and the number of threads;
# tasks done; whether a call is running; and each thread's share. A launch is three words: its
# function, its buffers, and its number of tasks. A share is one word: the first of its unclaimed
# tasks in the low half, and their end in the high half.
#
# Arm reorders loads and stores, so two edges carry all data between threads. The caller releases
# each share, which a claim acquires; only then is the launch read. Each thread releases the count
# of tasks done, which the caller acquires before it publishes the next launch.
_SOURCE = """
declare i32 @sched_yield()

define internal void @wait(i64 %spins) {
  %low = and i64 %spins, 127
  %polite = icmp eq i64 %low, 127
  br i1 %polite, label %yield, label %pause
yield:
  call i32 @sched_yield()
  ret void
pause:
  call void @PAUSE
  ret void
}

define internal ptr @share(ptr %board, i64 %thread) {
  %at = getelementptr [16 x i64], ptr %board, i64 %thread, i64 48
  ret ptr %at
}

; Run a share's tasks until all are claimed, and count them. Its owner takes them from the front,
; and other threads from the back.
define internal i64 @drain(ptr %board, ptr %scratch, i64 %thread, i1 %is.own) {
entry:
  %share = call ptr @share(ptr %board, i64 %thread)
  br label %look
look:
  %count = phi i64 [0, %entry], [%count, %claim], [%count.next, %work]
  %range = load atomic i64, ptr %share monotonic, align 8
  %front = and i64 %range, 4294967295
  %stop = lshr i64 %range, 32
  %none = icmp eq i64 %front, %stop
  br i1 %none, label %end, label %claim
claim:
  %change = select i1 %is.own, i64 1, i64 -4294967296
  %rest = add i64 %range, %change
  %swap = cmpxchg ptr %share, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue {i64, i1} %swap, 1
  br i1 %won, label %work, label %look
work:
  %launch = load ptr, ptr %board
  %words = load {ptr, ptr, i64}, ptr %launch
  %function = extractvalue {ptr, ptr, i64} %words, 0
  %buffers = extractvalue {ptr, ptr, i64} %words, 1
  %back = sub i64 %stop, 1
  %task = select i1 %is.own, i64 %front, i64 %back
  call void %function(ptr %buffers, i64 %task, ptr %scratch)
  %count.next = add i64 %count, 1
  br label %look
end:
  ret i64 %count
}

; Drain this thread's share, and then the others. An idle thread leaves those alone unless it is
; eager, since its looks would slow their owners. A launch cannot end until its tasks are reported.
define internal i1 @help(ptr %board, ptr %scratch, i64 %thread, i1 %is.eager) {
entry:
  %own = call i64 @drain(ptr %board, ptr %scratch, i64 %thread, i1 true)
  %had.own = icmp ne i64 %own, 0
  %steals = or i1 %had.own, %is.eager
  br i1 %steals, label %begin, label %idle
begin:
  %threads.at = getelementptr i64, ptr %board, i64 1
  %threads = load atomic i64, ptr %threads.at monotonic, align 8
  br label %next
next:
  %step = phi i64 [1, %begin], [%step.next, %steal]
  %count = phi i64 [%own, %begin], [%count.next, %steal]
  %more = icmp ult i64 %step, %threads
  br i1 %more, label %steal, label %end
steal:
  %beyond = add i64 %thread, %step
  %victim = urem i64 %beyond, %threads
  %stolen = call i64 @drain(ptr %board, ptr %scratch, i64 %victim, i1 false)
  %count.next = add i64 %count, %stolen
  %step.next = add i64 %step, 1
  br label %next
end:
  %helped = icmp ne i64 %count, 0
  br i1 %helped, label %report, label %idle
report:
  %done.at = getelementptr i64, ptr %board, i64 16
  atomicrmw add ptr %done.at, i64 %count release
  ret i1 true
idle:
  ret i1 false
}

; Help until no call has been running for this many spins.
define void @work(ptr %board, ptr %scratch, i64 %thread, i64 %patience) {
entry:
  %running.at = getelementptr i64, ptr %board, i64 32
  br label %try
try:
  %spins = phi i64 [0, %entry], [0, %try], [%spins.next, %idle]
  %bored = phi i64 [0, %entry], [0, %try], [%bored.next, %idle]
  %low = and i64 %spins, 127
  %is.eager = icmp eq i64 %low, 127
  %helped = call i1 @help(ptr %board, ptr %scratch, i64 %thread, i1 %is.eager)
  br i1 %helped, label %try, label %idle
idle:
  call void @wait(i64 %spins)
  %spins.next = add i64 %spins, 1
  %running = load atomic i64, ptr %running.at monotonic, align 8
  %is.running = icmp ne i64 %running, 0
  %longer = add i64 %bored, 1
  %bored.next = select i1 %is.running, i64 0, i64 %longer
  %stay = icmp ult i64 %bored.next, %patience
  br i1 %stay, label %try, label %sleep
sleep:
  ret void
}

define void @run(ptr %board, ptr %scratch, ptr %launches, i64 %count, i64 %times, i64 %threads) {
entry:
  %threads.at = getelementptr i64, ptr %board, i64 1
  store atomic i64 %threads, ptr %threads.at monotonic, align 8
  %done.at = getelementptr i64, ptr %board, i64 16
  %running.at = getelementptr i64, ptr %board, i64 32
  store atomic i64 1, ptr %running.at monotonic, align 8
  br label %round
round:
  %rounds = phi i64 [0, %entry], [%rounds.next, %next]
  %rounds.next = add i64 %rounds, 1
  %again = icmp slt i64 %rounds, %times
  br i1 %again, label %next, label %end
next:
  %number = phi i64 [0, %round], [%following, %alone], [%following, %join]
  %following = add i64 %number, 1
  %more = icmp ult i64 %number, %count
  br i1 %more, label %fetch, label %round
fetch:
  %launch = getelementptr {ptr, ptr, i64}, ptr %launches, i64 %number
  %words = load {ptr, ptr, i64}, ptr %launch
  %tasks = extractvalue {ptr, ptr, i64} %words, 2
  %single = icmp eq i64 %tasks, 1
  br i1 %single, label %alone, label %publish
alone:
  %function = extractvalue {ptr, ptr, i64} %words, 0
  %buffers = extractvalue {ptr, ptr, i64} %words, 1
  call void %function(ptr %buffers, i64 0, ptr %scratch)
  br label %next
publish:
  store ptr %launch, ptr %board
  store atomic i64 0, ptr %done.at monotonic, align 8
  br label %deal
deal:
  %after = phi i64 [%threads, %publish], [%thread, %deal]
  %stop = phi i64 [%tasks, %publish], [%front, %deal]
  %thread = sub i64 %after, 1
  %scaled = mul i64 %thread, %tasks
  %padded = add i64 %scaled, %threads
  %ceiling = sub i64 %padded, 1
  %front = udiv i64 %ceiling, %threads
  %high = shl i64 %stop, 32
  %range = or i64 %high, %front
  %share = call ptr @share(ptr %board, i64 %thread)
  store atomic i64 %range, ptr %share release, align 8
  %dealt = icmp eq i64 %thread, 0
  br i1 %dealt, label %take, label %deal
take:
  call i1 @help(ptr %board, ptr %scratch, i64 0, i1 true)
  br label %join
join:
  %spins = phi i64 [0, %take], [%spins.next, %linger]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %finished = icmp eq i64 %done, %tasks
  br i1 %finished, label %next, label %linger
linger:
  call void @wait(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %join
end:
  store atomic i64 0, ptr %running.at monotonic, align 8
  ret void
}
"""
PATIENCE = 20_000  # spins, or roughly half a millisecond

_WORD = ctypes.c_int64


def board_bytes(threads: int) -> int:
    return (3 + threads) * 128


def source_for(triple: str) -> str:
    """The pool's LLVM IR. Its parser declares intrinsics by itself."""
    return _SOURCE.replace("PAUSE", _PAUSES.get(triple.partition("-")[0], "llvm.donothing()"))


class Pool:
    def __init__(self, linked: Linked) -> None:
        """Needs the code of `source_for`, linked for the names `run` and `work`."""
        self.linked = linked
        self._run: Callable[..., None] = ctypes.CFUNCTYPE(None, *[_WORD] * 6)(linked.addresses[0])
        self._work: Callable[..., None] = ctypes.CFUNCTYPE(None, *[_WORD] * 4)(linked.addresses[1])
        self._board = allocate_host(board_bytes(MAX_THREADS))
        self._scratch = allocate_host(SCRATCH_BYTES)
        self._board[:] = np.uint8(0)
        self._board_at, self._scratch_at = self._board.ctypes.data, self._scratch.ctypes.data
        self._workers: list[tuple[threading.Thread, threading.Lock]] = []
        self._is_closed = False
        self._core: int | None = None  # the caller's, when the workers were last moved
        atexit.register(self._close)

    def run(self, launches: int, count: int, threads: int, times: int = 1) -> None:
        """Run `count` launches of the table at `launches`, `times` over. One caller at a time."""
        while len(self._workers) < threads - 1 and not self._is_closed:
            bell = threading.Lock()
            own = bell, len(self._workers) + 1
            worker = threading.Thread(target=self._serve, args=own, name="snuggrad", daemon=True)
            worker.start()
            self._workers.append((worker, bell))
            self._core = None
        if threads > 1:
            self._keep_apart()
            self._wake(threads - 1)
        self._run(self._board_at, self._scratch_at, launches, count, times, threads)

    def _keep_apart(self) -> None:
        """Keep the workers off the caller's core. They may use any other that the caller may.

        When no core is idle, Linux wakes a thread on the core of its waker, and may never migrate
        it.
        """
        if current_core is None or (core := current_core()) == self._core:
            return
        self._core, allowed = core, os.sched_getaffinity(0)
        with contextlib.suppress(OSError):  # a sandbox may forbid it, which only costs time
            for worker, _ in self._workers:
                if worker.is_alive() and worker.native_id:  # a dead thread's id may be reused
                    os.sched_setaffinity(worker.native_id, allowed - {core} or allowed)

    def _wake(self, count: int) -> None:
        for _, bell in self._workers[:count]:
            if bell.locked():
                bell.release()

    def _serve(self, bell: threading.Lock, number: int) -> None:
        scratch = allocate_host(SCRATCH_BYTES)
        while bell.acquire() and not self._is_closed:
            self._work(self._board_at, scratch.ctypes.data, number, PATIENCE)

    def _close(self) -> None:
        """No worker may still be in the machine code when the interpreter unloads it."""
        self._is_closed = True
        self._wake(len(self._workers))
        for worker, _ in self._workers:
            worker.join(timeout=1)
