"""Stride analysis of a GEMM's operands, which shows whether they can be read without packing."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from snuggrad.core.index import (
    Division,
    Size,
    Var,
    ceil_divide,
    counter,
    recombined,
    stride_along,
    substitute,
    terms_of,
    variables,
)
from snuggrad.core.operators import Op
from snuggrad.fusion.kernel import Apply, Holds, Kernel, Literal, Load, Ref


@dataclass(frozen=True)
class Runs:
    """An axis cut into equal runs. In each, a load has the stride `step` and a constant mask."""

    length: Size
    step: Size


def plain_load(kernel: Kernel, ref: Ref) -> Load | None:
    """The one load that gives the value `ref`, if that is a zero-padded view of an operand."""

    def is_zero(other: Ref) -> bool:
        return kernel.values[other] == Literal(kernel.values[ref].dtype, 0)

    match kernel.values[ref]:
        case Load(_, _, offset, valid) as load if not kernel.lookups_in(offset, *valid):
            return load
        case Apply(_, Op.WHERE, (test, chosen, otherwise)):
            match kernel.values[test]:
                case Holds(_, (condition,)) if not kernel.lookups_in(condition):
                    if is_zero(chosen):
                        chosen, otherwise, condition = otherwise, chosen, -1 - condition
                    if is_zero(otherwise) and (inner := plain_load(kernel, chosen)):
                        return replace(inner, valid=tuple(dict.fromkeys((*inner.valid, condition))))
    return None


@functools.lru_cache(maxsize=256)
def runs_of(load: Load, axis: Var) -> Runs:
    """The longest runs. Those of a window over a channels-last image are its pixels."""
    divisors = {d for index in (load.offset, *load.valid) for d in _divisors(index, axis)}
    for length in (axis.extent, *sorted(divisors, reverse=True)):
        step = step_within(load.offset, axis, length)
        tests = (step_within(condition, axis, length) for condition in load.valid)
        if step is None or axis.extent % length != 0 or any(test != 0 for test in tests):
            continue
        if step == 1 or not load.valid:  # the zeros that replace padding are contiguous
            return Runs(length, step)
    return Runs(1, 1)


@functools.lru_cache(maxsize=1024)
def step_within(index: Size, axis: Var, length: Size) -> Size | None:
    """The stride of `index` within each aligned run of `length` along `axis`, if it is constant."""
    if length == axis.extent:
        found = stride_along(index, axis)
    else:
        run, step = counter("run", ceil_divide(axis.extent, length)), counter("step", length)
        found = stride_along(recombined(substitute(index, {axis: run * length + step})), step)
    return found if found is not None and all(v.is_symbol for v in variables(found)) else None


def _divisors(index: Size, axis: Var) -> Iterator[int]:
    for atoms, _ in terms_of(index):
        for atom in atoms:
            if isinstance(atom, Division) and axis in atom.variables:
                yield from [atom.divisor] if isinstance(atom.divisor, int) else []
                yield from _divisors(atom.numerator, axis)
