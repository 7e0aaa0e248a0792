"""The planner's cost model: rough estimates of a call's work, to choose what to recompute."""

from __future__ import annotations

from snuggrad.core.index import high
from snuggrad.core.rates import Rates
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Apply, Attention, Call, Contraction, Reduction


def work_of(call: Call) -> tuple[int, int]:
    """The call's arithmetic operations, and the bytes that it reads and writes."""
    kernel = call.kernel
    match kernel.anchor:
        case Contraction():
            each = 2
        case Attention(diagonal=diagonal, operands=operands):
            products = 4 if "gradient" in dict(operands) else 2
            each = products * (2 if diagonal is None else 1)  # a causal mask skips half
        case _:
            each = sum(isinstance(value, Apply | Reduction) for value in kernel.values)
    return kernel.points * each, sum(high(x.size) * x.dtype.itemsize for x in kernel.operands)


def time_of(call: Call, target: Target) -> float:
    """The call's estimated time, in units of the time that memory takes to move one byte."""
    operations, moved = work_of(call)
    model = target.capabilities
    return model.launch_cost + moved + operations / model.operations_per_byte


def seconds_of(call: Call, rates: Rates) -> float:
    """The call's predicted time."""
    operations, moved = work_of(call)
    is_half = any(x.dtype.is_half for x in call.kernel.values)
    computing = operations / (rates.half if is_half else rates.float32)
    return rates.launch_seconds + max(moved / rates.memory, computing)
