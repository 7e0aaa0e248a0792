"""Rough measures of a call's work, good enough to choose what to compute twice."""

from __future__ import annotations

from snuggrad.core.index import high
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Apply, Call, Contraction, Reduction


def work_of(call: Call) -> tuple[int, int]:
    """Its arithmetic operations, and the bytes that it reads and writes."""
    kernel = call.kernel
    each = sum(isinstance(value, Apply | Reduction) for value in kernel.values)
    operations = kernel.points * (2 if isinstance(kernel.anchor, Contraction) else each)
    return operations, sum(high(x.size) * x.dtype.itemsize for x in kernel.operands)


def time_of(call: Call, target: Target) -> float:
    """As the bytes that memory could move in that time."""
    operations, moved = work_of(call)
    operations_per_byte, launch = (4, 40e3) if target.is_cpu else (100, 3e6)
    return launch + moved + operations / operations_per_byte
