"""Emits intrinsics by name: tensor cores (mma, wgmma), cp.async, TMA, mbarriers and clusters.

`Target.capabilities` says which a device has, and `loops/ptx.py` has their text for CUDA.

An accumulator fragment is 16 rows by 8 columns. Lane `i` of a warp holds four elements: columns
`2 * (i % 4)` and the next, of the row `i // 4` and then of the row eight below it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import DType, float32, int32, uint16, uint32
from snuggrad.core.index import Size, minimum
from snuggrad.core.operators import Op
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Address, Intrinsic, Register, TensorMap, Value

WARP = 32
WARPGROUP = 4 * WARP


def sync_warp(code: Builder) -> None:
    code.intrinsic(Intrinsic.SYNC_WARP)


# With `has_math_intrinsics`


def exp2(code: Builder, x: Value) -> Value:
    """Accurate to 2 ulps. Subnormal results are flushed to zero."""
    return code.lanewise(Intrinsic.EXP2, float32, x)


def divide(code: Builder, a: Value, b: Value) -> Value:
    """float32 division, correctly rounded, with one branch for the whole vector.

    The built-in division takes the same steps, but branches for each lane and so runs serially.
    """

    def is_moderate(x: Value) -> Value:
        size = code.apply(Op.ABS, x)
        return code.apply(Op.AND, code.less(2.0**-60, size), code.less(size, 2.0**60))

    minus_b, rough = code.apply(Op.NEGATIVE, b), code.lanewise(Intrinsic.RECIPROCAL, float32, b)
    inverse = code.multiply_add(rough, code.multiply_add(minus_b, rough, 1), rough)
    guess, is_zero = code.multiply(a, inverse), code.equal(a, 0)
    better = code.multiply_add(inverse, code.multiply_add(minus_b, guess, a), guess)
    quotient = code.register(code.select(is_zero, guess, better), float32, guess.lanes)
    is_safe = code.apply(Op.AND, is_moderate(b), code.apply(Op.OR, is_zero, is_moderate(a)))
    lanes = (code.shuffle([is_safe], [n]) for n in range(guess.lanes))
    with code.when_true(
        code.apply(Op.NOT, functools.reduce(lambda x, y: code.apply(Op.AND, x, y), lanes))
    ):
        code.assign(quotient, code.apply(Op.DIVIDE, a, b))
    return code.read(quotient)


def fmax(code: Builder, a: Value, b: Value) -> Value:
    """If one argument is NaN, the result is the other."""
    return code.lanewise(Intrinsic.FMAX, float32, a, b)


def masked_xor(code: Builder, word: Value, mask: int, bits: int) -> Value:
    """`word & mask ^ bits` in one instruction. With two constants, the compiler would use two."""
    constants = (code.literal(x, uint32, word.lanes) for x in (mask, bits))
    return code.lanewise(Intrinsic.MASKED_XOR, uint32, word, *constants)


# With `has_float16_mma`


def pack_pairs(code: Builder, x: Value, dtype: DType) -> Value:
    """Round to 16-bit floats, two lanes to a word. This turns accumulators into MMA operands."""
    even, odd = (code.shuffle([x], range(first, x.lanes, 2)) for first in (0, 1))
    if code.target.has_mma:
        return code.lanewise(Intrinsic.PACK_PAIR, uint32, odd, even, element=dtype)
    low, high = (
        code.convert(code.reinterpret(code.convert(half, dtype), uint16), uint32)
        for half in (even, odd)
    )
    return code.apply(Op.OR, low, code.apply(Op.SHIFT_LEFT, high, 16))


def ldmatrix(code: Builder, row: Address, is_transposed: bool) -> Value:
    """Load four 8 x 8 matrices of 16-bit floats. Lane `i` gives row `i % 8` of matrix `i // 8`."""
    pairs = code.register(0, uint32, 4)
    code.intrinsic(Intrinsic.LDMATRIX, row, registers=[pairs], is_transposed=is_transposed)
    return code.read(pairs)


def mma(
    code: Builder,
    sums: Sequence[Sequence[Register]],
    lefts: Sequence[Value],
    rights: Sequence[Value],
    dtype: DType,
) -> None:
    """Add the product of each left square and each right one to rows of fragments.

    A square is 16 x 16 elements from `ldmatrix`, so a right one is for two fragments. A product is
    one m16n8k16 instruction, or without `has_mma` two of m16n8k8.
    """
    words = 2 if code.target.has_mma else 1  # of a right operand
    for first, column in itertools.product(range(0, 2, words), range(2 * len(rights))):
        start = column % 2 * 2 + first
        right = code.shuffle([rights[column // 2]], range(start, start + words))
        # Back and forth, so that each instruction reuses an operand of the one before it.
        for row in range(len(lefts))[:: -1 if column % 2 else 1]:
            left = code.shuffle([lefts[row]], range(2 * first, 2 * (first + words)))
            total = [sums[row][column]]
            code.intrinsic(Intrinsic.MMA, left, right, registers=total, element=dtype, k=8 * words)


# With `has_async_copy`


def copy_async(
    code: Builder, to: Address, source: Address, is_valid: Value | None, count: Size
) -> None:
    """Start to copy 16 bytes into local memory: at most `count` valid elements, and then zeros."""
    nbytes = minimum(count * source.memory.dtype.itemsize, 16)
    if nbytes == 16 and is_valid:  # a size in a register would cost several instructions
        code.intrinsic(Intrinsic.COPY_ASYNC_IF, to, source, code.convert(is_valid, int32))
    else:
        size = code.select(is_valid, code.convert(code.position(nbytes), int32), 0)
        code.intrinsic(Intrinsic.COPY_ASYNC, to, source, size)


def commit_copies(code: Builder) -> None:
    """Without `has_async_copy` there are no copies, so this and the wait do nothing."""
    if code.target.capabilities.has_async_copy:
        code.intrinsic(Intrinsic.COMMIT_COPIES)


def wait_for_copies(code: Builder, pending: int) -> None:
    """Wait until at most `pending` of this thread's committed groups of copies are in flight."""
    if code.target.capabilities.has_async_copy:
        code.intrinsic(Intrinsic.WAIT_FOR_COPIES, pending=pending)


# With `has_mma`


def mma_fragment(code: Builder, sums: Register, left: Value, right: Value, dtype: DType) -> None:
    """One m16n8k16 product, added to a fragment. The operands are packed pairs."""
    code.intrinsic(Intrinsic.MMA, left, right, registers=[sums], element=dtype, k=16)


def add_pairs(code: Builder, a: Value, b: Value, dtype: DType) -> Value:
    """The sums of 16-bit floats that lie two to a word. Before sm_90, bfloat16 only has an FMA."""
    ones = code.literal(dtype.encode(1) * 0x10001, uint32, a.lanes)
    return code.lanewise(Intrinsic.FMA_PAIR, uint32, a, ones, b, element=dtype)


def rounded_to_tf32(code: Builder, x: Value) -> Value:
    return code.reinterpret(code.lanewise(Intrinsic.ROUND_TO_TF32, uint32, x), float32)


def mma_tf32(code: Builder, sums: Register, left: Value, right: Value) -> None:
    """An m16n8k8 product, added to a fragment.

    Lane `i` holds the positions `i % 4` and `i % 4 + 4` along K: of the column `i // 4` on the
    right, and on the left, for each position, of the row `i // 4` and the one eight below it.
    """
    factors = (code.reinterpret(x, uint32) for x in (left, right))
    code.intrinsic(Intrinsic.MMA_TF32, *factors, registers=[sums])


# With `has_wgmma`


def stmatrix(code: Builder, row: Address, pairs: Value) -> None:
    """The reverse of an `ldmatrix` that does not transpose."""
    code.intrinsic(Intrinsic.STMATRIX, row, pairs)


def set_register_limit(code: Builder, count: int, is_raised: bool) -> None:
    code.intrinsic(Intrinsic.SET_REGISTER_LIMIT, count=count, is_raised=is_raised)


def fence_async_proxy(code: Builder) -> None:
    """Make this thread's writes to local memory visible to TMA."""
    code.intrinsic(Intrinsic.FENCE_ASYNC_PROXY)


def mbarrier_init(code: Builder, barrier: Address, arrivals: int) -> None:
    code.intrinsic(Intrinsic.MBARRIER_INIT, barrier, arrivals)


def mbarrier_arrive(code: Builder, barrier: Address) -> None:
    code.intrinsic(Intrinsic.MBARRIER_ARRIVE, barrier)


def mbarrier_arrive_remote(code: Builder, barrier: Address, member: Size) -> None:
    """Arrive at the same barrier in any work-group of the cluster, this one included."""
    code.intrinsic(Intrinsic.MBARRIER_ARRIVE_REMOTE, barrier, member)


def mbarrier_expect(code: Builder, barrier: Address, nbytes: Size) -> None:
    """Arrive, and make the phase also wait for TMA copies of `nbytes` in all."""
    code.intrinsic(Intrinsic.MBARRIER_EXPECT, barrier, nbytes)


def mbarrier_wait(code: Builder, barrier: Address, parity: Size) -> None:
    code.intrinsic(Intrinsic.MBARRIER_WAIT, barrier, parity)


def cluster_sync(code: Builder) -> None:
    code.intrinsic(Intrinsic.CLUSTER_SYNC)


def cluster_arrive(code: Builder) -> None:
    code.intrinsic(Intrinsic.CLUSTER_ARRIVE)


def cluster_wait(code: Builder) -> None:
    """Wait until all the cluster's threads have arrived. Their earlier stores are then visible."""
    code.intrinsic(Intrinsic.CLUSTER_WAIT)


def cluster_store(code: Builder, place: Address, member: Size, value: Value) -> None:
    """Store a float32 in that work-group's local memory (distributed shared memory)."""
    code.intrinsic(Intrinsic.CLUSTER_STORE, place, member, value)


def tma_load(
    code: Builder,
    to: Address,
    array: TensorMap,
    at: Sequence[Size],
    barrier: Address,
    taps: Sequence[Size] = (),
    multicast: int = 1,
) -> None:
    """Start a TMA copy of a box, with the 128-byte swizzle. Elements out of bounds are zero.

    With `taps`, the copy is in im2col mode: it has a row for each window from `at` on, and `taps`
    are the offsets within the windows. It goes to the same place in `multicast` work-groups of the
    cluster, and signals the barrier of each.
    """
    shape = {"rank": len(at), "taps": len(taps), "multicast": multicast}
    code.intrinsic(Intrinsic.TMA_LOAD, to, array, barrier, *at, *taps, registers=(), **shape)


@dataclass(frozen=True)
class MatrixDescriptor:
    """A `wgmma` operand in local memory, as `tma_load` leaves it: in boxes 64 elements wide."""

    address: Address
    is_transposed: bool  # M or N is the contiguous axis, rather than K
    box_bytes: int


def wgmma_fence(code: Builder, registers: Sequence[Register] = ()) -> None:
    """`registers` are those that the coming products use, and that other code has written."""
    code.intrinsic(Intrinsic.WGMMA_FENCE, registers=registers)


def wgmma(
    code: Builder,
    sums: Register,
    left: MatrixDescriptor | Value,
    right: MatrixDescriptor,
    accumulates: Size,
) -> None:
    """Start an m64nNk16 product. It is added to `sums`, or replaces them if `accumulates` is 0."""
    layouts = {"right": (right.is_transposed, right.box_bytes)}
    if isinstance(left, MatrixDescriptor):
        layouts["left"] = left.is_transposed, left.box_bytes
    code.intrinsic(
        Intrinsic.WGMMA,
        left.address if isinstance(left, MatrixDescriptor) else left,
        right.address,
        accumulates,
        registers=[sums],
        element=right.address.memory.dtype,
        columns=2 * sums.lanes,
        **layouts,
    )


def wgmma_commit(code: Builder) -> None:
    code.intrinsic(Intrinsic.WGMMA_COMMIT)


def wgmma_wait(code: Builder, pending: int, finished: Sequence[Register] = ()) -> None:
    """Wait until at most `pending` groups are in flight. Only then may `finished` be read."""
    code.intrinsic(Intrinsic.WGMMA_WAIT, registers=finished, pending=pending)
