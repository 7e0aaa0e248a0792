"""Programmatic dependent launch (PDL): which kernels use it, and what they prefetch.

Such a kernel starts while the previous one still runs, and waits for it before it reads anything.
"""

from __future__ import annotations

from snuggrad.core.index import high
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel, Rows


def is_dependent_launch(kernel: Kernel, target: Target) -> bool:
    """Only short kernels use it. They save about a microsecond each, and long ones get slower."""
    touched = sum(min(high(x.size), kernel.points) * x.dtype.itemsize for x in kernel.operands)
    return (
        target.has_dependent_launch
        and touched <= target.cache_bytes // 4
        and kernel.points < 1 << 28
    )


def prefetched_operands(kernel: Kernel) -> dict[int, int]:
    """The bytes of each operand that is read whole, such as the matrix of a GEMV."""
    if not isinstance(kernel.anchor, Rows) or kernel.lookups or kernel.symbols:
        return {}
    read = {load.operand: kernel.operands[load.operand] for load in kernel.loads()}
    read = {number: x for number, x in read.items() if number not in kernel.displaced}
    return {
        number: nbytes
        for number, x in read.items()
        if high(x.size) <= kernel.points and (nbytes := high(x.size) * x.dtype.itemsize) >= 128
    }
