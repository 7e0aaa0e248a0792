"""Moves base offsets out of kernels and into their launches.

Two calls that do the same work on different slices of a tensor, such as two layers on one KV cache,
then have one kernel, which is compiled and tuned once. The launch passes an address that is
displaced into the operand. Where generators rely on aligned operands, that address stays aligned,
and the few elements that remain are a run-time value, the skew.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from snuggrad.core.index import Size, Var, is_nonnegative, low, symbol, terms_of, variables
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Call, Conditions, Kernel, Load, Map, Rows

Access = tuple[Size, Conditions]


def with_displacements(calls: Sequence[Call], target: Target) -> tuple[Call, ...]:
    """Needs planned calls, since operands that share a buffer are displaced together."""
    moved = {kernel: _moved(kernel, target) for kernel in {call.kernel for call in calls}}
    displaced: defaultdict[Kernel, set[int]] = defaultdict(set)
    for kernel, starts, _ in moved.values():
        displaced[kernel].update(starts)
    shared = {k: replace(k, displaced=tuple(sorted(numbers))) for k, numbers in displaced.items()}
    return tuple(
        replace(call, kernel=shared[kernel], displacements=starts, skews=skews)
        for call in calls
        for kernel, starts, skews in [moved[call.kernel]]
    )


def without_displacements(call: Call, target: Target) -> Kernel:
    """The kernel of `call` as fusion made it, with the offsets in its code."""
    amounts = dict(call.displacements)
    for number in amounts:
        if (skew := _skew(call.kernel, number, target)) in call.skews:
            amounts[number] += call.skews[skew] - skew
    return replace(_shifted(call.kernel, amounts), displaced=())


def _moved(kernel: Kernel, target: Target) -> tuple[Kernel, dict[int, Size], dict[Var, int]]:
    """The kernel with no base offsets, the displacement of each operand, and the skews."""
    owners = dict(kernel.in_place)
    accesses: defaultdict[int, list[Access]] = defaultdict(list)
    for load in kernel.loads():
        accesses[load.operand].append((load.offset, load.valid))
    for store in kernel.stores:
        accesses[owners.get(store.operand, store.operand)].append((store.offset, ()))
    starts, amounts, skews = dict[int, Size](), dict[int, Size](), dict[Var, int]()
    for number, own in () if kernel.images else accesses.items():
        unit = _unit(kernel, number, target)
        base = _base_offset(own, variables(kernel.operands[number].size), unit)
        start = base - (rest := _constant(base) % unit)
        amount = -start
        # Tensor cores need constant offsets, and a mask hides how its load is really aligned.
        if rest and isinstance(kernel.anchor, Map | Rows) and not any(valid for _, valid in own):
            skews[skew := _skew(kernel, number, target)] = rest
            amount += skew - rest
        if amount != 0:
            sharing = [number, *(stored for stored in owners if owners[stored] == number)]
            starts |= dict.fromkeys(sharing, start)
            amounts |= dict.fromkeys(sharing, amount)
    return _shifted(kernel, amounts), starts, skews


def _unit(kernel: Kernel, operand: int, target: Target) -> int:
    return max(target.operand_alignment // kernel.operands[operand].dtype.itemsize, 1)


def _skew(kernel: Kernel, operand: int, target: Target) -> Var:
    owner = dict(kernel.in_place).get(operand, operand)
    return symbol(f"${owner}.skew", 0, _unit(kernel, owner, target) - 1)


def _base_offset(accesses: Sequence[Access], sizes: frozenset[Var], unit: int) -> Size:
    """An offset below which nothing is accessed.

    It may depend on the operand's own `sizes`, which change only when its buffer does. Other
    symbols, such as a position, change with every call, and each change would patch the launch.
    """
    floors = []
    for offset, valid in accesses:
        offset = _at_least(offset, valid)
        base = sum(
            math.prod(atoms, start=factor)
            for atoms, factor in terms_of(offset)
            if not atoms or (sizes.issuperset(atoms) and factor % unit == 0)
        )
        floors.append(base + min(low(offset - base), 0))
    least = (x for x in floors if all(is_nonnegative(other - x) for other in floors))
    return next(filter(is_nonnegative, least), 0)


def _at_least(offset: Size, valid: Conditions) -> Size:
    """No more than `offset` wherever `valid` holds. It leaves out what reaches into padding."""
    for condition in valid:
        atoms, factor = terms_of(condition)[0] if condition != 0 else ((), 1)
        times = dict(terms_of(offset)).get(atoms, 0) // factor
        if times > 0 and low(rest := offset - times * condition) > low(offset):
            offset = rest
    return offset


def _constant(size: Size) -> int:
    return dict(terms_of(size)).get((), 0)


def _shifted(kernel: Kernel, amounts: Mapping[int, Size]) -> Kernel:
    if not amounts:
        return kernel
    values = (
        replace(x, offset=x.offset + amounts.get(x.operand, 0)) if isinstance(x, Load) else x
        for x in kernel.values
    )
    stores = (replace(x, offset=x.offset + amounts.get(x.operand, 0)) for x in kernel.stores)
    return replace(kernel, values=tuple(values), stores=tuple(stores))
