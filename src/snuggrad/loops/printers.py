"""The registry of printers: for each back end, the function that turns loop code into source."""

from __future__ import annotations

from collections.abc import Callable

from snuggrad.core.errors import CompileError
from snuggrad.core.target import Target
from snuggrad.loops.cuda import print_cuda
from snuggrad.loops.ir import Function
from snuggrad.loops.llvm import print_llvm
from snuggrad.loops.opencl_images import print_opencl
from snuggrad.loops.opencl_vectors import print_opencl_vectors

Printer = Callable[[Function], str]

# By `Target.backend`, which is also the key of `core.capabilities.BACKENDS`.
PRINTERS: dict[str, Printer] = {
    "llvm": print_llvm,
    "cuda": print_cuda,
    "opencl": print_opencl,
    "opencl-cpu": print_opencl_vectors,
}


def print_function(function: Function, target: Target) -> str:
    if target.backend not in PRINTERS:
        raise CompileError(
            f"The {target.backend} back end has no printer. There are: {', '.join(PRINTERS)}."
        )
    return PRINTERS[target.backend](function)
