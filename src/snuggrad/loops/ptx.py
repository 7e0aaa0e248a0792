"""The PTX text of each intrinsic, which the CUDA printer puts in inline assembly.

In the text of a statement, `{n}` is the nth of its registers and then its inputs, with all its
lanes. A lanewise intrinsic is an opcode, and has `{}` for its operands if more follows them. An
entry that is a function takes the attributes.
"""

from __future__ import annotations

from collections.abc import Callable

from snuggrad.core.dtypes import DType, bfloat16
from snuggrad.loops.ir import Attributes, Intrinsic

# For programmatic dependent launch
PREFETCH = "cp.async.bulk.prefetch.L2.global"
WAIT_FOR_PREVIOUS_KERNEL = "griddepcontrol.wait;"
START_NEXT_KERNEL = "griddepcontrol.launch_dependents;"

_Layout = tuple[bool, int]  # of a matrix descriptor: whether it is transposed, and a box's bytes
_MMA_OPERANDS = " {{{0}}}, {{{1}}}, {{{2}}}, {{{0}}};"
_MAP_TO_MEMBER = "{{.reg .b32 far; mapa.shared::cluster.u32 far, {0}, {1}; "


def ptx_of(intrinsic: Intrinsic, attributes: Attributes) -> str:
    text = _TEXTS[intrinsic]
    return text if isinstance(text, str) else text(**dict(attributes))


def _type(dtype: DType) -> str:
    return "bf16" if dtype is bfloat16 else "f16"


def _ldmatrix(is_transposed: bool) -> str:
    kind = "x4.trans" if is_transposed else "x4"
    return f"ldmatrix.sync.aligned.m8n8.{kind}.shared.b16 " + "{{{0}}}, [{1}];"


def _mma(element: DType, k: int) -> str:
    kind = _type(element)
    return f"mma.sync.aligned.m16n8k{k}.row.col.f32.{kind}.{kind}.f32" + _MMA_OPERANDS


def _setmaxnreg(count: int, is_raised: bool) -> str:
    return f"setmaxnreg.{'inc' if is_raised else 'dec'}.sync.aligned.u32 {count};"


def _tma_load(rank: int, taps: int, multicast: int) -> str:
    corner = ", ".join(f"{{{3 + n}}}" for n in range(rank))
    name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global"
    operands = ["[{0}]", "[{1}, {{" + corner + "}}]", "[{2}]"]
    if taps:
        name += ".im2col"
        operands.append("{{" + ", ".join(f"tap{n}" for n in range(taps)) + "}}")
    name += ".mbarrier::complete_tx::bytes"
    if multicast > 1:
        name += ".multicast::cluster"
        operands.append(str((1 << multicast) - 1))
    shorts = "".join(f"cvt.u16.u32 tap{n}, {{{3 + rank + n}}}; " for n in range(taps))
    return "{{.reg .b16 tap<3>; " + f"{shorts}{name} {', '.join(operands)};" + "}}"


def _descriptor(number: int, box_bytes: int) -> str:
    """Build the matrix descriptor of operand `number`.

    In units of 16 bytes, it has the address, and at bits 16 and 32 the strides between boxes and
    between groups of eight rows. Bit 62 selects the 128-byte swizzle.
    """
    low, high = (box_bytes >> 4) << 16, 1024 >> 4 | 1 << 30
    address = f"bfe.u32 at, {{{number}}}, 4, 14; or.b32 at, at, {low}; "
    return address + f"mov.b64 tile{number}, {{{{at, {high}}}}}; "


def _wgmma(element: DType, columns: int, right: _Layout, left: _Layout | None = None) -> str:
    """With no layout, the left operand is in registers."""
    kind = _type(element)
    text = "{{.reg .pred keep; .reg .b32 at; .reg .b64 tile1, tile2; setp.ne.b32 keep, {3}, 0; "
    text += _descriptor(2, right[1]) + (_descriptor(1, left[1]) if left else "")
    text += f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} " + "{{{0}}}, "
    text += f"tile1, tile2, keep, 1, 1, {left[0]:d}, " if left else "{{{1}}}, tile2, keep, 1, 1, "
    return text + f"{right[0]:d};" + "}}"


_TEXTS: dict[Intrinsic, str | Callable[..., str]] = {
    Intrinsic.EXP2: "ex2.approx.ftz.f32",
    Intrinsic.RECIPROCAL: "rcp.approx.ftz.f32",
    Intrinsic.FMAX: "max.f32",
    Intrinsic.MASKED_XOR: "lop3.b32 {}, 0x6a",
    Intrinsic.PACK_PAIR: lambda element: f"cvt.rn.{_type(element)}x2.f32",
    Intrinsic.FMA_PAIR: lambda element: f"fma.rn.{_type(element)}x2",
    Intrinsic.ROUND_TO_TF32: "cvt.rna.tf32.f32",
    Intrinsic.SYNC_WARP: "bar.warp.sync 0xffffffff;",
    Intrinsic.COPY_ASYNC: "cp.async.cg.shared.global [{0}], [{1}], 16, {2};",
    Intrinsic.COPY_ASYNC_IF: (
        "{{.reg .pred skip; setp.eq.u32 skip, {2}, 0;"
        " cp.async.cg.shared.global [{0}], [{1}], 16, skip;}}"
    ),
    Intrinsic.COMMIT_COPIES: "cp.async.commit_group;",
    Intrinsic.WAIT_FOR_COPIES: lambda pending: f"cp.async.wait_group {pending};",
    Intrinsic.LDMATRIX: _ldmatrix,
    Intrinsic.STMATRIX: "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{0}], {{{1}}};",
    Intrinsic.MMA: _mma,
    Intrinsic.MMA_TF32: "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32" + _MMA_OPERANDS,
    Intrinsic.SET_REGISTER_LIMIT: _setmaxnreg,
    Intrinsic.FENCE_ASYNC_PROXY: "fence.proxy.async.shared::cta;",
    Intrinsic.MBARRIER_INIT: "mbarrier.init.shared::cta.b64 [{0}], {1};",
    Intrinsic.MBARRIER_ARRIVE: "mbarrier.arrive.shared::cta.b64 _, [{0}];",
    Intrinsic.MBARRIER_ARRIVE_REMOTE: (
        _MAP_TO_MEMBER + "mbarrier.arrive.shared::cluster.b64 _, [far];}}"
    ),
    Intrinsic.MBARRIER_EXPECT: "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{0}], {1};",
    Intrinsic.MBARRIER_WAIT: (
        "{{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [{0}], {1};"
        " @!done bra again;}}"
    ),
    Intrinsic.CLUSTER_SYNC: "barrier.cluster.arrive; barrier.cluster.wait;",
    Intrinsic.CLUSTER_ARRIVE: "barrier.cluster.arrive;",
    Intrinsic.CLUSTER_WAIT: "barrier.cluster.wait;",
    Intrinsic.CLUSTER_STORE: _MAP_TO_MEMBER + "st.shared::cluster.f32 [far], {2};}}",
    Intrinsic.TMA_LOAD: _tma_load,
    Intrinsic.WGMMA_FENCE: "wgmma.fence.sync.aligned;",
    Intrinsic.WGMMA: _wgmma,
    Intrinsic.WGMMA_COMMIT: "wgmma.commit_group.sync.aligned;",
    Intrinsic.WGMMA_WAIT: lambda pending: f"wgmma.wait_group.sync.aligned {pending};",
}
