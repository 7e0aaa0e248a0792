"""The inputs on which the autotuner runs candidates, and the comparison of their results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType, int32, int64
from snuggrad.core.image import Image
from snuggrad.core.index import Var, evaluate, high
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attention, Contraction, Kernel, Merge, Scatter
from snuggrad.generators.matmul.grouped import length_of_rows
from snuggrad.search.workload import typical_sizes

GUARD = 256  # guard elements after each output, to catch out-of-bounds stores
POISON = -12288.0  # far from any result, and exact in every float
PERIOD = 500_009  # a prime, so that no stride sees the data repeat
CHUNK = 1 << 18  # elements that are compared at a time, which keeps them in the cache


@dataclass(frozen=True)
class Argument:
    dtype: DType
    size: int
    is_written: bool = False
    is_poisoned: bool = False  # if it is written and not read
    least: int = 0  # for integers, the range of values
    most: int = 0
    runs: tuple[int, int] | None = None  # rows of this length are sorted in runs of this width
    tolerance: float = 0.0
    cold_bytes: int = 0
    spread: float = 0.5  # for floats, the standard deviation
    image: Image | None = None
    symbol: Var | None = None  # whose value it is


def sizes_in(arguments: Sequence[Argument]) -> dict[Var, int]:
    return {x.symbol: x.least for x in arguments if x.symbol is not None}


def arguments_of(
    kernel: Kernel,
    cold_bytes: Sequence[int] = (),
    sizes: Mapping[Var, int] | None = None,
    target: Target | None = None,
) -> tuple[Argument, ...]:
    """Scratch data for a kernel's parameters. Integers are valid as indices."""
    most = min((var.high for var in kernel.lookups), default=7)
    sizes, shared, anchor = sizes or typical_sizes(kernel), dict(kernel.in_place), kernel.anchor
    stored = {store.operand for store in kernel.stores}
    written = {shared.get(operand, operand) for operand in stored}
    guarded = written.union(kernel.displaced)  # a skew may be larger here than in any real call
    runs = None
    if isinstance(anchor, Merge):
        runs = max(evaluate(anchor.column.extent, sizes), 1), anchor.width
    narrowest = min((x.dtype.itemsize for x in kernel.values if x.dtype.is_float), default=8)
    narrowest = min([narrowest, *(x.channel_bytes for x in kernel.images.values())])
    tolerance = {8: 1e-11, 4: 1e-4}.get(narrowest, 2e-2)
    if target and target.allows_tf32 and isinstance(anchor, Contraction) and narrowest == 4:
        tolerance = 4e-3
    # Scale factors so that sums are of a realistic size: epilogues may be slower on extremes.
    spreads = {}
    if isinstance(anchor, Contraction):
        factors = kernel.loads(anchor.left, anchor.right)
        spreads = {x.operand: max(evaluate(anchor.k.extent, sizes), 16) ** -0.25 for x in factors}
    arguments = [
        Argument(
            x.dtype,
            1 if n in shared else max(high(x.size), 1) + GUARD * (n in guarded),
            n in written,
            n in stored and not isinstance(anchor, Scatter),
            most=min(most, int(x.dtype.highest)) if x.dtype.is_integer else 1,
            runs=runs,
            tolerance=tolerance,
            cold_bytes=cold_bytes[n] if cold_bytes else 0,
            spread=spreads.get(n, Argument.spread),
        )
        for n, x in enumerate(kernel.operands)
    ]
    if isinstance(anchor, Attention):  # bounds that leave most keys to be seen
        keys = evaluate(anchor.key.extent, sizes)
        ranges = {"first": (0, keys // 16), "stop": (keys // 2, keys)}
        for name, ref in anchor.operands:
            for load in kernel.loads(ref) if name in ranges else ():
                least, most = ranges[name]
                arguments[load.operand] = replace(arguments[load.operand], least=least, most=most)
    for n, image in kernel.images.items():  # a store past an image's edge has no guard to hit
        arguments[n] = replace(arguments[n], size=image.size, image=image)
    if isinstance(anchor, Contraction) and (length := length_of_rows(kernel)) is not None:
        rows = evaluate(anchor.row.extent, sizes)  # a grouped matmul's tiles are mostly full
        for n in {x.operand for x in kernel.loads(length) if not kernel.lookups_in(x.offset)}:
            arguments[n] = replace(arguments[n], least=rows // 2, most=rows)
    arguments += [Argument(int64, 1, least=n, most=n, symbol=x) for x, n in sizes.items()]
    if kernel.lookups:  # the flag for an index out of range
        arguments.append(Argument(int32, 1, is_written=True))
    return tuple(arguments)


def scratch_data(argument: Argument, random: np.random.Generator) -> NDArray[Any]:
    """It is repeated to fill the argument, so that the host holds no copy of a large one."""
    dtype, size = argument.dtype, min(argument.size, PERIOD)
    if image := argument.image:  # which is written whole, and may round
        data = scratch_data(replace(argument, image=None), random)
        return np.resize(data, image.size).astype(image.dtype.numpy).astype(dtype.numpy)
    if argument.is_poisoned:
        return np.full(size, POISON if dtype.is_float else 85, dtype.numpy)
    if dtype.is_float:
        return (random.standard_normal(size, np.float32) * argument.spread).astype(dtype.numpy)
    size = argument.size if argument.runs else size
    data = random.integers(argument.least, argument.most + 1, size).astype(dtype.numpy)
    if argument.runs:
        length, width = argument.runs
        row, column = np.divmod(np.arange(size), length)
        return data[np.lexsort((data, column // width, row))]
    return data


def same_bits(one: NDArray[Any], other: NDArray[Any]) -> bool:
    words = f"u{one.itemsize}"
    return all(np.array_equal(a.view(words), b.view(words)) for a, b in _chunks(one, other))


def agree(result: NDArray[Any], expected: NDArray[Any], argument: Argument) -> bool:
    """Whether they are equal up to the rounding of a different summation order.

    The largest error catches a few wrong elements, and the mean error a term missing from every
    sum.
    """
    if same_bits(result, expected):
        return True
    if not argument.dtype.is_float:
        return False
    errors, sizes, computed = [], [], argument.dtype.computed_as.numpy
    for pair in _chunks(result, expected):
        ours, theirs = (x.astype(computed, copy=False) for x in pair)
        if not (is_number := np.isfinite(theirs) & (theirs != POISON)).all():
            if not np.array_equal(ours[~is_number], theirs[~is_number], equal_nan=True):
                return False
            ours, theirs = ours[is_number], theirs[is_number]
        with np.errstate(all="ignore"):
            errors.append(_largest_and_total(ours - theirs))
            sizes.append(_largest_and_total(theirs))
    error, size = np.array(errors), argument.tolerance * np.array(sizes)
    return bool(error[:, 0].max() <= size[:, 0].max() and error[:, 1].sum() <= size[:, 1].sum() / 2)


def _largest_and_total(values: NDArray[Any]) -> tuple[float, float]:
    sizes = np.abs(values)
    return float(sizes.max(initial=0)), float(sizes.sum())


def _chunks(one: NDArray[Any], other: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    return [(one[n : n + CHUNK], other[n : n + CHUNK]) for n in range(0, len(one), CHUNK)]
