"""What each back end can do. Fusion, generators and planning ask this, and never for a language."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from snuggrad.core.operators import Op


@dataclass(frozen=True)
class Capabilities:
    """The traits of a back end. The defaults describe a GPU about which nothing more is known."""

    # Execution model
    # A work-group is a single-threaded task of a thread pool, and loops over its share of the work.
    uses_thread_pool: bool = False
    # A work-group has several threads, but they run one after another, as a loop on one core.
    serializes_threads: bool = False
    allows_conditional_barriers: bool = False  # a barrier may stand in a branch or an empty loop
    allows_idle_reads: bool = False  # a thread may read what another writes, if it drops the value

    # Registers and memory
    has_simd_registers: bool = False  # one thread computes on `Target.vector_bytes` at a time
    # The printer keeps a vector of any width and dtype as one value. So shuffles are cheap, and
    # the size of the code does not grow with the lanes.
    has_native_vectors: bool = False
    has_large_register_file: bool = False  # a thread may use over 200 scalar registers
    # Each thread has a large cache and a prefetcher to itself, which favour long sequential reads.
    has_private_cache: bool = False
    # One pointer can address either an operand or local zeros, so that a GEMM reads the padded
    # windows of a convolution in place (indirect convolution).
    has_indirect_gemm: bool = False
    operand_alignment: int = 16  # bytes

    # Arithmetic. For these float32 functions, `loops/vector_math.py` replaces the library's.
    inlined_math: frozenset[Op] = frozenset()

    # A product of uint8 by int8 takes four neighbours along K at once, with `ByteDot`.
    has_byte_dot: bool = False

    # Groups of the intrinsics in `loops/intrinsics.py`
    has_math_intrinsics: bool = False  # approximate exp2 and reciprocal, and fmax
    has_float16_mma: bool = False  # ldmatrix, and mma.sync of float16 with 8 elements along K
    has_mma: bool = False  # also of bfloat16 and TF32, and with 16 elements
    has_async_copy: bool = False  # cp.async
    has_wgmma: bool = False  # wgmma, TMA, mbarriers and thread block clusters
    has_dependent_launch: bool = False  # programmatic dependent launch

    overlaps_transfers: bool = False  # copies to and from the host run beside the kernels

    user_kernel_language: str | None = None  # what `sg.kernel` takes

    # The planner's rough model of time, whose unit is the time to move one byte
    operations_per_byte: int = 100
    launch_cost: float = 3e6


def _llvm(architecture: str) -> Capabilities:
    return Capabilities(
        uses_thread_pool=True,
        allows_idle_reads=True,
        has_simd_registers=True,
        has_native_vectors=True,
        has_private_cache=True,
        has_indirect_gemm=True,
        operand_alignment=1,
        has_byte_dot=True,
        inlined_math=frozenset(Op),  # the C library works on one lane at a time
        operations_per_byte=4,
        launch_cost=40e3,
    )


def _cuda(architecture: str) -> Capabilities:
    version = int(architecture.removeprefix("sm_"))
    return Capabilities(
        allows_conditional_barriers=True,
        allows_idle_reads=True,
        has_large_register_file=True,
        has_math_intrinsics=True,
        has_float16_mma=version >= 75,
        has_mma=version >= 80,
        has_async_copy=version >= 80,
        has_wgmma=version == 90,
        has_dependent_launch=version >= 90,
        overlaps_transfers=True,
        user_kernel_language="cuda",
    )


def _opencl(architecture: str) -> Capabilities:
    """PoCL miscompiles conditional barriers, and some drivers' tanh never reaches 1."""
    return Capabilities(inlined_math=frozenset({Op.TANH}), user_kernel_language="opencl")


def _opencl_cpu(architecture: str) -> Capabilities:
    return Capabilities(
        serializes_threads=True,
        has_simd_registers=True,
        inlined_math=frozenset({Op.TANH, Op.EXP, Op.LOG, Op.ERF}),
        user_kernel_language="opencl",
    )


# By `Target.backend`, which is also the key of `loops.printers.PRINTERS`.
BACKENDS: dict[str, Callable[[str], Capabilities]] = {
    "llvm": _llvm,
    "cuda": _cuda,
    "opencl": _opencl,
    "opencl-cpu": _opencl_cpu,
}


@functools.cache
def capabilities_of(backend: str, architecture: str) -> Capabilities:
    return BACKENDS[backend](architecture)
