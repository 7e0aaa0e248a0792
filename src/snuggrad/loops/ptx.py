"""NVIDIA's instructions for matrices and for copies, by name.

A fragment of sums is 16 rows by 8 columns. Lane `i` of a warp holds four: columns `2 * (i % 4)`
and the next, of the row `i // 4` and then of the row eight below it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import DType, bfloat16, float32, int32, uint32
from snuggrad.core.index import Size
from snuggrad.core.operators import Op
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Address, Register, TensorMap, Value

WARP = 32
WARPGROUP = 4 * WARP


def _type(dtype: DType) -> str:
    return "bf16" if dtype is bfloat16 else "f16"


def sync_warp(code: Builder) -> None:
    code.assembly("bar.warp.sync 0xffffffff;", [])


def exp2(code: Builder, x: Value) -> Value:
    """Within 2 ulps. What would be subnormal is zero."""
    return code.instruction("ex2.approx.ftz.f32", float32, x)


def divide(code: Builder, a: Value, b: Value) -> Value:
    """float32 division, correctly rounded, with one branch for the whole vector.

    The compiler's own takes the same steps, but its branch for each lane keeps them apart.
    """

    def is_moderate(x: Value) -> Value:
        size = code.apply(Op.ABS, x)
        return code.apply(Op.AND, code.less(2.0**-60, size), code.less(size, 2.0**60))

    minus_b, rough = code.apply(Op.NEGATIVE, b), code.instruction("rcp.approx.ftz.f32", float32, b)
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


def larger(code: Builder, a: Value, b: Value) -> Value:
    """A NaN loses."""
    return code.instruction("max.f32", float32, a, b)


# sm_80 and later


def paired(code: Builder, x: Value, dtype: DType) -> Value:
    """Neighbouring lanes, rounded to halves and two to a word. Sums become factors this way."""
    even, odd = (code.shuffle([x], range(first, x.lanes, 2)) for first in (0, 1))
    return code.instruction(f"cvt.rn.{_type(dtype)}x2.f32", uint32, odd, even)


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


def rounded_to_tf32(code: Builder, x: Value) -> Value:
    return code.reinterpret(code.instruction("cvt.rna.tf32.f32", uint32, x), float32)


def mma_tf32(code: Builder, sums: Register, left: Value, right: Value) -> None:
    """Add a 16 x 8 matrix times an 8 x 8 one to a fragment.

    Lane `i` gives the terms `i % 4` and four further on: of the column `i // 4` on the right, and
    on the left, for each term, of that row and the one eight below it.
    """
    name = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
    factors = (code.reinterpret(x, uint32) for x in (left, right))
    code.assembly(name + " {{{0}}}, {{{1}}}, {{{2}}}, {{{0}}};", [sums], *factors)


# Hopper


def store_matrices(code: Builder, row: Address, pairs: Value) -> None:
    """The reverse of `load_matrices`, without its transposing."""
    code.assembly("stmatrix.sync.aligned.m8n8.x4.shared.b16 [{0}], {{{1}}};", [], row, pairs)


def set_register_limit(code: Builder, count: int, is_raised: bool) -> None:
    code.assembly(f"setmaxnreg.{'inc' if is_raised else 'dec'}.sync.aligned.u32 {count};", [])


def init_barrier(code: Builder, barrier: Address, arrivals: int) -> None:
    code.assembly("mbarrier.init.shared::cta.b64 [{0}], {1};", [], barrier, arrivals)


def publish_to_copy_engine(code: Builder) -> None:
    code.assembly("fence.proxy.async.shared::cta;", [])


def arrive(code: Builder, barrier: Address) -> None:
    code.assembly("mbarrier.arrive.shared::cta.b64 _, [{0}];", [], barrier)


def arrive_in(code: Builder, barrier: Address, member: Size) -> None:
    """At the same barrier in another work-group of the cluster, or in this one."""
    text = "{{.reg .b32 far; mapa.shared::cluster.u32 far, {0}, {1}; "
    code.assembly(text + "mbarrier.arrive.shared::cluster.b64 _, [far];}}", [], barrier, member)


def sync_cluster(code: Builder) -> None:
    code.assembly("barrier.cluster.arrive; barrier.cluster.wait;", [])


def arrive_in_cluster(code: Builder) -> None:
    code.assembly("barrier.cluster.arrive;", [])


def wait_for_cluster(code: Builder) -> None:
    """Until all its threads have arrived. What they stored before that can then be read."""
    code.assembly("barrier.cluster.wait;", [])


def store_in_cluster(code: Builder, place: Address, member: Size, value: Value) -> None:
    """A float32, to the same place in the local memory of that work-group."""
    text = "{{.reg .b32 far; mapa.shared::cluster.u32 far, {0}, {1}; "
    code.assembly(text + "st.shared::cluster.f32 [far], {2};}}", [], place, member, value)


def arrive_expecting(code: Builder, barrier: Address, nbytes: int) -> None:
    code.assembly("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{0}], {1};", [], barrier, nbytes)


def wait_for_phase(code: Builder, barrier: Address, parity: Size) -> None:
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [{0}], {1};"
    code.assembly(
        "{{.reg .pred done; again: " + attempt + " @!done bra again;}}", [], barrier, parity
    )


def copy_box(
    code: Builder,
    to: Address,
    array: TensorMap,
    at: Sequence[Size],
    barrier: Address,
    taps: Sequence[Size] = (),
    sharers: int = 1,
) -> None:
    """Start to copy a box, with its rows swizzled in 128 bytes. Outside the array it has zeros.

    With `taps`, it has a row for each window from the one `at` on, moved on by that much. It goes
    to the same place in each of the `sharers` in the cluster, and counts at each one's barrier.
    """
    corner = ", ".join(f"{{{3 + n}}}" for n in range(len(at)))
    name = f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global" + ".im2col" * bool(taps)
    name += ".mbarrier::complete_tx::bytes" + ".multicast::cluster" * (sharers > 1)
    shorts = "".join(f"cvt.u16.u32 tap{n}, {{{3 + len(at) + n}}}; " for n in range(len(taps)))
    operands = ["[{0}]", "[{1}, {{" + corner + "}}]", "[{2}]"]
    operands += ["{{" + ", ".join(f"tap{n}" for n in range(len(taps))) + "}}"] * bool(taps)
    operands += [str((1 << sharers) - 1)] * (sharers > 1)
    text = "{{.reg .b16 tap<3>; " + f"{shorts}{name} {', '.join(operands)};" + "}}"
    code.assembly(text, [], to, array, barrier, *at, *taps)


def begin_products(code: Builder, registers: Sequence[Register] = ()) -> None:
    """Needs those `registers` that the coming products use, and that other code has written."""
    code.assembly("wgmma.fence.sync.aligned;", registers)


@dataclass(frozen=True)
class Factor:
    """Part of a tile as `copy_box` leaves it: in boxes that are 64 halves wide."""

    address: Address
    is_turned: bool  # along a line lie rows or columns, rather than terms
    box_bytes: int


def wgmma(code: Builder, sums: Register, left: Factor | Value, right: Factor, keeps: Size) -> None:
    """Start a product of 64 rows by 16 terms, added to `sums` if `keeps` is not zero."""

    def described(factor: Factor, number: int) -> str:
        """In units of 16 bytes: the address, and at bits 16 and 32 the steps between boxes and
        between groups of eight lines. Bit 62 is the kind of swizzle."""
        low, high = (factor.box_bytes >> 4) << 16, 1024 >> 4 | 1 << 30
        address = f"bfe.u32 at, {{{number}}}, 4, 14; or.b32 at, at, {low}; "
        return address + f"mov.b64 tile{number}, {{{{at, {high}}}}}; "

    kind = _type(right.address.memory.dtype)
    text = "{{.reg .pred keep; .reg .b32 at; .reg .b64 tile1, tile2; setp.ne.b32 keep, {3}, 0; "
    text += described(right, 2) + (described(left, 1) if isinstance(left, Factor) else "")
    text += f"wgmma.mma_async.sync.aligned.m64n{2 * sums.lanes}k16.f32.{kind}.{kind} " + "{{{0}}}, "
    if isinstance(left, Factor):
        text += f"tile1, tile2, keep, 1, 1, {left.is_turned:d}, "
    else:
        text += "{{{1}}}, tile2, keep, 1, 1, "
    first = left.address if isinstance(left, Factor) else left
    code.assembly(text + f"{right.is_turned:d};" + "}}", [sums], first, right.address, keeps)


def commit_products(code: Builder) -> None:
    code.assembly("wgmma.commit_group.sync.aligned;", [])


def wait_for_products(code: Builder, pending: int, finished: Sequence[Register] = ()) -> None:
    """Until no more than `pending` batches are unfinished. Only then may `finished` be read."""
    code.assembly(f"wgmma.wait_group.sync.aligned {pending};", finished)
