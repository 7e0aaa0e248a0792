"""NVIDIA's instructions for matrices and for copies, by name.

A fragment of sums is 16 rows by 8 columns. Lane `i` of a warp holds four: columns `2 * (i % 4)`
and the next, of the row `i // 4` and then of the row eight below it.
"""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.dtypes import DType, bfloat16, int32, uint32
from snuggrad.core.index import Size
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Address, Register, TensorMap, Value

WARP = 32
WARPGROUP = 4 * WARP


def _type(dtype: DType) -> str:
    return "bf16" if dtype is bfloat16 else "f16"


def sync_warp(code: Builder) -> None:
    code.assembly("bar.warp.sync 0xffffffff;", [])


# sm_80 and later


def copy_async(code: Builder, to: Address, source: Address, is_valid: Value | None) -> None:
    """Start to copy 16 bytes into local memory, or zeros where the source is not valid."""
    nbytes = code.select(is_valid, code.literal(16, int32), 0)
    code.assembly("cp.async.cg.shared.global [{0}], [{1}], 16, {2};", [], to, source, nbytes)


def commit_copies(code: Builder) -> None:
    code.assembly("cp.async.commit_group;", [])


def wait_for_copies(code: Builder, pending: int) -> None:
    """Until no more than `pending` of this thread's committed batches are unfinished."""
    code.assembly(f"cp.async.wait_group {pending};", [])


def load_matrices(code: Builder, row: Address, is_transposed: bool) -> Value:
    """Four 8 x 8 matrices of halves. Lane `i` names row `i % 8` of matrix `i // 8`."""
    pairs = code.register(0, uint32, 4)
    kind = "x4.trans" if is_transposed else "x4"
    code.assembly(
        f"ldmatrix.sync.aligned.m8n8.{kind}.shared.b16 {{{{{{0}}}}}}, [{{1}}];", [pairs], row
    )
    return code.read(pairs)


def mma(code: Builder, sums: Register, left: Value, right: Value, dtype: DType) -> None:
    """Add a 16 x 16 matrix times a 16 x 8 one to a fragment. The factors are pairs of halves."""
    name = f"mma.sync.aligned.m16n8k16.row.col.f32.{_type(dtype)}.{_type(dtype)}.f32"
    code.assembly(name + " {{{0}}}, {{{1}}}, {{{2}}}, {{{0}}};", [sums], left, right)


# Hopper


def set_register_limit(code: Builder, count: int, is_raised: bool) -> None:
    code.assembly(f"setmaxnreg.{'inc' if is_raised else 'dec'}.sync.aligned.u32 {count};", [])


def init_barrier(code: Builder, barrier: Address, arrivals: int) -> None:
    code.assembly("mbarrier.init.shared::cta.b64 [{0}], {1};", [], barrier, arrivals)


def publish_to_copy_engine(code: Builder) -> None:
    code.assembly("fence.proxy.async.shared::cta;", [])


def arrive(code: Builder, barrier: Address) -> None:
    code.assembly("mbarrier.arrive.shared::cta.b64 _, [{0}];", [], barrier)


def arrive_expecting(code: Builder, barrier: Address, nbytes: int) -> None:
    code.assembly("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{0}], {1};", [], barrier, nbytes)


def wait_for_phase(code: Builder, barrier: Address, parity: Size) -> None:
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [{0}], {1};"
    code.assembly(
        "{{.reg .pred done; again: " + attempt + " @!done bra again;}}", [], barrier, parity
    )


def copy_box(
    code: Builder, to: Address, array: TensorMap, at: Sequence[Size], barrier: Address
) -> None:
    """Start to copy a box, with its rows swizzled in 128 bytes. Outside the array it has zeros."""
    name = f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    corner = ", ".join(f"{{{3 + n}}}" for n in range(len(at)))
    code.assembly(name + " [{0}], [{1}, {{" + corner + "}}], [{2}];", [], to, array, barrier, *at)


def begin_products(code: Builder) -> None:
    code.assembly("wgmma.fence.sync.aligned;", [])


def wgmma(
    code: Builder, sums: Register, tiles: Sequence[Address], is_turned: Sequence[bool], keeps: Size
) -> None:
    """Start a product of 64 rows by 16 terms, added to `sums` if `keeps` is not zero.

    The tiles are as `copy_box` leaves them, 64 halves wide. One that `is_turned` has its rows or
    columns side by side, rather than its terms, and is then in boxes of 64 x 64.
    """
    kind = _type(tiles[0].memory.dtype)
    # A descriptor, in units of 16 bytes: the address, at bit 16 the step between boxes, at bit 32
    # the step between groups of eight rows, and at bit 62 the kind of swizzle.
    low, high = (8192 >> 4) << 16, 1024 >> 4 | 1 << 30
    descriptors = " ".join(
        f"bfe.u32 at, {{{n}}}, 4, 14; or.b32 at, at, {low}; mov.b64 tile{n}, {{{{at, {high}}}}};"
        for n in (1, 2)
    )
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * sums.lanes}k16.f32.{kind}.{kind}"
    code.assembly(
        "{{.reg .pred keep; .reg .b32 at; .reg .b64 tile1, tile2; setp.ne.b32 keep, {3}, 0; "
        f"{descriptors} {name} {{{{{{0}}}}}}, tile1, tile2, keep, 1, 1, "
        f"{is_turned[0]:d}, {is_turned[1]:d};}}}}",
        [sums],
        *tiles,
        keeps,
    )


def commit_products(code: Builder) -> None:
    code.assembly("wgmma.commit_group.sync.aligned;", [])


def wait_for_products(code: Builder, pending: int, finished: Sequence[Register] = ()) -> None:
    """Until no more than `pending` batches are unfinished. Only then may `finished` be read."""
    code.assembly(f"wgmma.wait_group.sync.aligned {pending};", finished)
