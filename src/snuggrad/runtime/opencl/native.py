"""The driver calls that each replay repeats, made without pyopencl.

A step of decoding is a hundred launches of a few microseconds each. pyopencl takes a Python call
for each, and has the driver make an event for it, so the GPU would wait for the host.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from ctypes import POINTER, c_int, c_int64, c_size_t, c_uint, c_void_p
from typing import Any

import pyopencl as cl

from snuggrad.core.errors import CompileError
from snuggrad.core.system import opencl_function
from snuggrad.runtime.cpu.compiler import Compiler
from snuggrad.runtime.disk_cache import BINARIES

ROW = 9  # words: the kernel, its axes, whether it has a group, three sizes of grid and of group

# Queues launches `%done` to `%stop`, going round the table's `%count` rows. Stops at a refusal.
_LOOP = f"""
define i32 @enqueue(ptr %function, ptr %queue, ptr %table, i64 %count, ptr %done, i64 %stop) {{
start:
  br label %test
test:
  %number = load i64, ptr %done
  %is_left = icmp slt i64 %number, %stop
  br i1 %is_left, label %launch, label %end
launch:
  %at = urem i64 %number, %count
  %row = getelementptr [{ROW} x i64], ptr %table, i64 %at
  %axes_at = getelementptr i64, ptr %row, i64 1
  %flag_at = getelementptr i64, ptr %row, i64 2
  %grid = getelementptr i64, ptr %row, i64 3
  %sizes = getelementptr i64, ptr %row, i64 6
  %kernel = load ptr, ptr %row
  %axes = load i32, ptr %axes_at
  %has_group = load i1, ptr %flag_at
  %group = select i1 %has_group, ptr %sizes, ptr null
  %status = call i32 %function(ptr %queue, ptr %kernel, i32 %axes, ptr null, ptr %grid, ptr %group,
                               i32 0, ptr null, ptr null)
  %is_queued = icmp eq i32 %status, 0
  br i1 %is_queued, label %next, label %end
next:
  %after = add i64 %number, 1
  store i64 %after, ptr %done
  br label %test
end:
  %result = phi i32 [0, %test], [%status, %launch]
  ret i32 %result
}}
"""
_Loop = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_int64, POINTER(c_int64), c_int64)


def _linked_loop(compiler: Compiler) -> Any:
    if binary := BINARIES.get(key := compiler.identity + _LOOP):
        with contextlib.suppress(CompileError):  # a binary that cannot be linked is a miss
            return compiler.link(binary, "enqueue")
    BINARIES.put(key, binary := compiler.compile(_LOOP))
    return compiler.link(binary, "enqueue")


class Calls:
    """Each gives the driver's status, which is 0 on success."""

    def __init__(self) -> None:
        self._linked = _linked_loop(compiler := Compiler())  # the code lives as long as this does
        compiler.release_pages()
        launch = ctypes.cast(opencl_function("clEnqueueNDRangeKernel", cl._cl.__file__), c_void_p)
        self.enqueue = functools.partial(_Loop(self._linked.addresses[0]), launch)
        self.set_argument = opencl_function("clSetKernelArg", cl._cl.__file__)
        self.set_argument.argtypes = c_void_p, c_uint, c_size_t, c_void_p


calls = functools.cache(Calls)
