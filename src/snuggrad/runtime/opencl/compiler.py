"""Builds kernels with an OpenCL driver, and asks each one for its own limits."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from snuggrad.core.errors import CompileError
from snuggrad.generators.source import Source
from snuggrad.loops.opencl import FLOAT16_HELPERS, NATIVE_HALF
from snuggrad.runtime.device import KernelRefused, Loaded
from snuggrad.runtime.opencl.discovery import has_extension, version_of

# Drivers write build logs even on success, and pyopencl turns each into a warning.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)

# A compiler turns the sum and the product into arithmetic in half precision, as in any kernel.
_HALF_PROBE = f"""\
typedef unsigned short u16;
{FLOAT16_HELPERS}
__kernel void probe(__global const u16* bits, __global float* wide, __global u16* rounded) {{
  int n = get_global_id(0), count = get_global_size(0);
  float x = wide[n] = from_half(bits[n]), next = from_half(bits[(n + 1) % count]);
  rounded[4 * n] = to_half(x + next);
  rounded[4 * n + 1] = to_half(x * 0.75f);
  rounded[4 * n + 2] = to_half((x + next) * 0.5f);
  rounded[4 * n + 3] = to_half(x * 1.0007f);
}}"""


@dataclass(frozen=True)
class Built:
    """A program, with what the driver says of its kernel. Registers lower a kernel's limit."""

    program: Any
    max_threads: int
    local_bytes: int
    subgroup: int  # for the work-group that it was built for; 1 if it does not use subgroups


class Compiler:
    def __init__(self, name: str, context: Any, device: Any) -> None:
        self.name, self.context, self.device = name, context, device
        is_exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if is_exact else []

    def compile(self, source: Source) -> Loaded:
        options = [*self.options]
        if source.subgroup > 1:  # the default language is OpenCL C 1.2, which has none
            major = min(version_of(self.device.version)[0], 3)
            options += [f"-cl-std=CL{major}.0", "-cl-uniform-work-group-size"]
        if NATIVE_HALF in source.text and self.has_exact_half:
            options.append(f"-D{NATIVE_HALF}")
        try:
            program = cl.Program(self.context, source.text).build(options, cache_dir=False)
            return Loaded(self._asked(program, source), lambda: bytes(program.binaries[0]))
        except cl.Error as error:
            raise KernelRefused(f"{self.name} refused a kernel: {error}\n{source.text}") from None

    def load(self, source: Source, binary: bytes) -> Loaded:
        try:
            program = cl.Program(self.context, [self.device], [binary]).build(self.options)
            return Loaded(self._asked(program, source), lambda: binary)
        except cl.Error as error:
            raise CompileError(f"{self.name} refused a binary of {source.name}: {error}") from None

    def _asked(self, program: Any, source: Source) -> Built:
        kernel, asks = cl.Kernel(program, source.name), cl.kernel_work_group_info
        threads, local_bytes = (
            kernel.get_work_group_info(x, self.device)
            for x in (asks.WORK_GROUP_SIZE, asks.LOCAL_MEM_SIZE)
        )
        subgroup = 1
        if source.subgroup > 1:
            size = cl.kernel_sub_group_info.MAX_SUB_GROUP_SIZE_FOR_NDRANGE
            subgroup = kernel.get_sub_group_info(self.device, size, (source.threads,))
        return Built(program, threads, local_bytes, subgroup)

    def check_limits(self, source: Source, built: Built) -> None:
        if (threads := math.prod(each for _, each in source.grid)) > built.max_threads:
            excess = f"{threads} threads in a work-group, but allows it {built.max_threads}"
        elif built.local_bytes > (most := self.device.local_mem_size):
            excess = f"{built.local_bytes} bytes of local memory, but has {most}"
        elif built.subgroup % source.subgroup:
            excess = f"subgroups of {source.subgroup} threads, but gives it {built.subgroup}"
        else:
            return
        raise KernelRefused(f"{self.name} is asked to launch {source.name} with {excess}.")

    @functools.cached_property
    def has_exact_half(self) -> bool:
        """Whether `cl_khr_fp16` gives IEEE's bits for every float16, and for the ties between them.

        The extension may flush subnormals or round towards zero, and drivers misreport both.
        """
        if not has_extension(self.device, "cl_khr_fp16"):
            return False
        x = (halves := np.arange(1 << 16, dtype=np.uint16).view(np.float16)).astype(np.float32)
        with np.errstate(all="ignore"):
            sums = x + np.roll(x, -1)
            rounded = np.stack([sums, x * 0.75, sums * 0.5, x * 1.0007], 1).astype(np.float16)
        with contextlib.suppress(cl.Error):
            return all(map(_same, self._probe_half(halves, x, rounded), (x, rounded)))
        return False

    def _probe_half(self, halves: Any, *like: Any) -> list[Any]:
        program = cl.Program(self.context, _HALF_PROBE)
        kernel = cl.Kernel(program.build([f"-D{NATIVE_HALF}"], cache_dir=False), "probe")
        queue, results = cl.CommandQueue(self.context), [*map(np.zeros_like, like)]
        flags = cl.mem_flags.COPY_HOST_PTR
        buffers = [cl.Buffer(self.context, flags, hostbuf=x) for x in (halves, *results)]
        for number, buffer in enumerate(buffers):
            kernel.set_arg(number, buffer)
        cl.enqueue_nd_range_kernel(queue, kernel, halves.shape, None)
        for result, buffer in zip(results, buffers[1:], strict=True):
            cl.enqueue_copy(queue, result, buffer)
        return results


def _same(ours: Any, expected: Any) -> bool:
    """Bit for bit, except that any NaN is as good as another."""
    words = f"u{ours.itemsize}"
    is_equal = ours.view(words) == expected.view(words)
    return bool(np.where(np.isnan(expected), np.isnan(ours), is_equal).all())
