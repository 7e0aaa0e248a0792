"""Programmatic dependent launch (PDL): which kernels use it, and what they prefetch.

Such a kernel starts while the previous one still runs, and waits for it before it reads anything.
"""

from __future__ import annotations

from dataclasses import replace

from snuggrad.core.index import high
from snuggrad.core.target import Target
from snuggrad.fusion.attention import has_few_queries
from snuggrad.fusion.kernel import Attention, Kernel, Rows
from snuggrad.generators.reduce.passes import is_gemv
from snuggrad.loops.ir import Function, Share

LINE = 128  # bytes
THREADS_ON_CORE = 2048


def with_dependent_launch(function: Function, kernel: Kernel, target: Target) -> Function:
    """Short kernels save about a microsecond each, and most long ones would get slower.

    Those of decoding gain too, since a GEMV fetches its matrix while the small ones run.
    """
    anchor = kernel.anchor
    touched = sum(min(high(x.size), kernel.points) * x.dtype.itemsize for x in kernel.operands)
    is_short = touched <= target.cache_bytes // 4 and kernel.points < 1 << 28
    is_decoding = isinstance(anchor, Attention) and has_few_queries(anchor.query.extent)
    if not (target.has_dependent_launch and (is_short or is_decoding or is_gemv(kernel))):
        return function
    groups, threads = function.group.high + 1, function.thread.high + 1
    # Told that few work-groups share a core, the compiler keeps more of their loads in flight.
    sharing = -(-groups // target.cores)
    most = max(512 // threads, 1) if isinstance(anchor, Rows) else int(is_decoding)
    if sharing <= most:
        function = replace(function, resident=function.resident or sharing)
    return replace(
        function,
        is_dependent_launch=True,
        prefetched=_shares(function, kernel, target),
        triggers_early=groups <= target.cores // 16 and touched < 1 << 18 and not is_decoding,
    )


def _shares(function: Function, kernel: Kernel, target: Target) -> dict[int, Share]:
    """Of each operand that is read whole, an eighth of the cache for the first wave of groups.

    More would delay the loads of the kernels that still run.
    """
    if not isinstance(kernel.anchor, Rows) or kernel.lookups or kernel.symbols:
        return {}
    read = {load.operand: kernel.operands[load.operand] for load in kernel.loads()}
    sizes = {
        number: nbytes
        for number, x in read.items()
        if number not in kernel.displaced and high(x.size) <= kernel.points
        if (nbytes := high(x.size) * x.dtype.itemsize) >= LINE
    }
    groups = function.group.high + 1
    running = min(groups, target.cores * THREADS_ON_CORE // (function.thread.high + 1))
    room, shares = target.cache_bytes // 8 // running, {}
    for done, number in enumerate(sorted(sizes, key=sizes.__getitem__)):
        stride = max(sizes[number] // groups // LINE, 1) * LINE
        nbytes = min(stride, max(room // (len(sizes) - done) // LINE, 1) * LINE)
        shares[number] = Share(stride, nbytes, min(sizes[number] // stride, running))
        room -= nbytes
    return shares
