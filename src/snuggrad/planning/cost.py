"""The planner's cost model: a call's work, and from a machine's rates the time that it takes."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping

from snuggrad.core.dtypes import float16, float64
from snuggrad.core.index import Size, Var, evaluate, high, variables
from snuggrad.core.operators import C_FUNCTIONS, Op
from snuggrad.core.rates import Rates
from snuggrad.core.target import Target
from snuggrad.fusion.attention import has_few_queries
from snuggrad.fusion.kernel import (
    Apply,
    Attention,
    Call,
    Contraction,
    Convert,
    Kernel,
    Load,
    OnHost,
    Product,
    Reduction,
    Ref,
    UserSource,
    Value,
)
from snuggrad.planning.routine import routine_of

Sizes = Mapping[Var, int]  # a value for each dynamic size

# What an operation costs, in simple instructions. Any other C function costs `_FUNCTION`.
_INSTRUCTIONS = {
    **dict.fromkeys((Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.COPYSIGN), 1),
    **dict.fromkeys((Op.DIVIDE, Op.SQRT), 10),
    **dict.fromkeys((Op.FLOOR_DIVIDE, Op.REMAINDER), 20),
    Op.COPY: 0,
    Op.EXP: 14,
    Op.THREEFRY: 80,
}
_FUNCTION = 25
_VECTOR_DIVISION = 28  # or a root, on a CPU, whose divider takes a few lanes at a time
_SOFTMAX, _SOFTMAX_GRADIENT = 8, 13  # for each score, on a GPU with its own instruction for exp2
_TILES = (128, 128), (64, 128), (64, 64), (32, 64), (16, 32)  # of a GPU's products
_INTEGER_GAIN = 3  # over float32: four products an instruction, less the scaling of each block
_STAGING = 28  # instructions that tensor cores wait for an element that is staged in registers
_REFERENCE = 4096  # the side of the product whose rate is a GPU's


def work_of(call: Call) -> tuple[int, int]:
    """The call's arithmetic operations, and the bytes of its operands."""
    if routine := routine_of(call):
        own = [(times, *work_of(x)) for part, times in routine.parts() for x in part.calls]
        return sum(n * operations for n, operations, _ in own), sum(n * x for n, _, x in own)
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
    """The call's predicted time, with its dynamic sizes at their bounds."""
    if isinstance(call.kernel.anchor, OnHost):  # the kernels after it do not wait for its work
        return rates.launch_seconds
    if routine := routine_of(call):
        return sum(n * seconds_of(x, rates) for part, n in routine.parts() for x in part.calls)
    return _seconds_at_bounds(call.kernel, rates)


@functools.lru_cache(maxsize=1024)
def _seconds_at_bounds(kernel: Kernel, rates: Rates) -> float:
    return kernel_seconds(kernel, rates, {x: x.high for x in kernel.symbols})


def kernel_seconds(kernel: Kernel, rates: Rates, sizes: Sizes) -> float:
    """A roofline for each kind of kernel. It takes every operand to come from memory."""
    moving = _moving_seconds(kernel, rates, sizes)
    match kernel.anchor:
        case Contraction():
            busy = _overlapped(_product_seconds(kernel, rates, sizes), moving, rates)
        case Attention(query=query) if has_few_queries(query.extent):
            busy = _overlapped(_attention_seconds(kernel, rates, sizes), moving, rates)
        case Attention():  # a tile's first loads and its stores have nothing to hide behind
            busy = _attention_seconds(kernel, rates, sizes) + moving
        case _:
            each_point = set(range(len(kernel.values))) - _factored_out(kernel)
            count = _instructions_in(kernel, each_point, rates, sizes)
            busy = _overlapped(count / _instruction_rate(rates), moving, rates)
    return rates.launch_seconds + busy


def points_of(axes: Iterable[Var], sizes: Sizes) -> int:
    return math.prod(_at(axis.extent, sizes) for axis in axes)


def bytes_moved(kernel: Kernel, sizes: Sizes) -> tuple[list[int], list[int]]:
    """The bytes read from each operand, and those written. A gather or an update touches a part."""
    if isinstance(kernel.anchor, UserSource):
        return [high(x.size) * x.dtype.itemsize for x in kernel.operands], [0] * len(
            kernel.operands
        )
    read, written, shared = Counter[int](), Counter[int](), dict(kernel.in_place)
    for value, axes in zip(kernel.values, kernel.varies_with, strict=True):
        if isinstance(value, Load):
            read[value.operand] += points_of(axes, sizes)
    for store in kernel.stores:
        looked_up = (kernel.varies_with[ref] for ref in kernel.lookups_in(store.offset))
        axes = variables(store.offset).union(*looked_up).intersection(kernel.axes)
        written[shared.get(store.operand, store.operand)] += points_of(axes, sizes)
    reads, writes = (
        [min(counts[n], high(x.size)) * x.dtype.itemsize for n, x in enumerate(kernel.operands)]
        for counts in (read, written)
    )
    return reads, writes


def _at(size: Size, sizes: Sizes) -> int:
    return max(evaluate(size, sizes), 0)


def _is_cpu(rates: Rates) -> bool:
    return rates.target is not None and rates.target.capabilities.has_simd_registers


def _overlapped(computing: float, moving: float, rates: Rates) -> float:
    """A GPU hides one behind the other with its many threads. A CPU's prefetcher does less well."""
    power = 1.5 if _is_cpu(rates) else 4
    return float((computing**power + moving**power) ** (1 / power))


def _moving_seconds(kernel: Kernel, rates: Rates, sizes: Sizes) -> float:
    """A CPU also reads each cache line that it writes."""
    reads, writes = bytes_moved(kernel, sizes)
    seconds = (sum(reads) + sum(writes)) / rates.memory
    touched = sum(map(max, reads, writes)) if _is_cpu(rates) else sum(reads)
    return max(seconds, touched / (rates.read or rates.memory))


def _instruction_rate(rates: Rates) -> float:
    """Simple instructions a second, over all lanes. A multiply-add is two of a product's."""
    return rates.float32 * (0.5 if _is_cpu(rates) else 0.7)


def _instructions(kernel: Kernel, value: Value, rates: Rates) -> int:
    match value:
        case Apply(op=Op.DIVIDE | Op.SQRT) if _is_cpu(rates):
            count = _VECTOR_DIVISION
        case Apply(op=op):
            count = _INSTRUCTIONS.get(op, _FUNCTION if op in C_FUNCTIONS else 1)
        case Reduction(op=Op.ADD) if getattr(kernel.values[value.argument], "op", 0) is Op.MULTIPLY:
            return 0  # it is part of a multiply-add
        case Convert() | Reduction():
            count = 1
        case _:
            return 0
    if value.dtype.is_half:  # it is rounded, and widened again
        count += 1 if rates.target is None or rates.target.has_bfloat16 else 6
    # A GPU has half as many lanes for integers and conversions as for float32.
    is_scarce = not _is_cpu(rates) and (isinstance(value, Convert) or not value.dtype.is_float)
    return count * (2 if value.dtype.itemsize == 8 or is_scarce else 1)


def _instructions_in(kernel: Kernel, refs: Iterable[Ref], rates: Rates, sizes: Sizes) -> int:
    """If each value is computed once for each point of the axes that it varies with.

    A loaded value that neighbours share, such as a scale, is converted once for them all.
    """
    total = 0
    for ref in refs:
        value = kernel.values[ref]
        axes = kernel.varies_with[value.argument if isinstance(value, Reduction) else ref]
        points = points_of(axes, sizes)
        if isinstance(value, Convert) and isinstance(load := kernel.values[value.argument], Load):
            points = min(points, high(kernel.operands[load.operand].size))
        total += _instructions(kernel, value, rates) * points
    return total


def _factored_out(kernel: Kernel) -> set[Ref]:
    """A dot product with quantised weights applies each scale and minimum once for its group."""
    found: set[Ref] = set()
    sums = [x for x in kernel.values if isinstance(x, Reduction)]
    if sums and any(x.dtype.itemsize == 1 for x in kernel.operands):
        from snuggrad.generators.reduce.dequantize import dequantization_of

        for parts in filter(None, (dequantization_of(kernel, x) for x in sums)):
            shared = {parts.scale, parts.minimum}
            found |= {ref for ref, sources in enumerate(kernel.sources) if shared & {*sources}}
    return found


def _product_rate(kernel: Kernel, factor: Ref, rates: Rates) -> float:
    dtype = kernel.values[factor].dtype
    if not dtype.is_half:
        return rates.float32 / (2 if dtype is float64 or not dtype.is_float else 1)
    if rates.target and rates.target.has_mma_for(float16) and not rates.target.has_mma_for(dtype):
        return rates.float32  # bfloat16 on sm_75
    if rates.mma is None or rates.target is None:
        return rates.half
    # A warm start does without the generators.
    from snuggrad.generators.attention.hopper import HopperAttention
    from snuggrad.generators.matmul.hopper import HopperMatmul

    family = HopperMatmul if isinstance(kernel.anchor, Contraction) else HopperAttention
    return rates.half if family.applies(kernel, rates.target) else rates.mma


def _has_integer_dots(kernel: Kernel, rates: Rates) -> bool:
    """Whether it is a block-scaled product with a dot product of four bytes in one instruction."""
    target = rates.target
    if not (target and (target.has_vnni or target.has_sdot)):
        return False
    if not any(x.dtype.itemsize == 1 for x in kernel.operands):
        return False
    from snuggrad.generators.matmul.block_operands import block_operands

    return block_operands(kernel) is not None


def _product_seconds(kernel: Kernel, rates: Rates, sizes: Sizes) -> float:
    anchor = kernel.anchor_as(Contraction)
    batch, rows, columns, depth = (_at(x.extent, sizes) for x in kernel.axes)
    rate = _product_rate(kernel, anchor.left, rates)
    left, right = (kernel.needed_by(x) for x in (anchor.left, anchor.right))
    epilogue = kernel.needed_by(*(store.value for store in kernel.stores))
    others = _instructions_in(kernel, epilogue, rates, sizes)
    if _has_integer_dots(kernel, rates):
        operations = 2 * batch * rows * columns * depth
        return operations / (_INTEGER_GAIN * rate) + others / _instruction_rate(rates)
    if _is_cpu(rates):  # each operand is computed and packed about once
        others += _instructions_in(kernel, {*left, *right}, rates, sizes)
        return 2 * batch * rows * columns * depth / rate + others / _instruction_rate(rates)
    cores, uses_mma = rates.target.cores if rates.target else 1, rate > rates.float32

    def tiled(batch: int, rows: int, columns: int, tile: tuple[int, int]) -> int:
        """The busiest core's work for each element along K: a tile's products and its loads."""
        waves = -(-batch * -(-rows // tile[0]) * -(-columns // tile[1]) // cores)
        return waves * (math.prod(tile) + 64 * sum(tile))

    work, tile = min((tiled(batch, rows, columns, tile), tile) for tile in _TILES)
    share = work / tiled(1, _REFERENCE, _REFERENCE, _TILES[0])
    # An operand that is not a plain load is computed again for each tile that takes it.
    for refs, tiles in ((left, -(-columns // tile[1])), (right, -(-rows // tile[0]))):
        if len(refs) > 1:
            staged = points_of(kernel.varies_with[refs[-1]], sizes) * _STAGING * uses_mma
            others += tiles * (_instructions_in(kernel, refs, rates, sizes) + staged)
    return 2 * _REFERENCE**2 * share * depth / rate + others / _instruction_rate(rates)


def _attention_seconds(kernel: Kernel, rates: Rates, sizes: Sizes) -> float:
    anchor = kernel.anchor_as(Attention)
    operands = dict(anchor.operands)
    scores: float = points_of((anchor.batch, anchor.query, anchor.key), sizes)
    queries, features = _at(anchor.query.extent, sizes), _at(anchor.feature.extent, sizes)
    if has_few_queries(anchor.query.extent):  # no tiles, and so no tensor cores
        return scores * (4 * features + _FUNCTION) / _instruction_rate(rates)
    if anchor.diagonal is not None:  # tiles that the diagonal crosses are computed whole
        scores *= min(0.5 + (32 if _is_cpu(rates) else 64) / max(queries, 1), 1)
    products, softmax = 2, _SOFTMAX
    if "gradient" in operands:  # the scores and their gradient, and then one for each result
        products = 2 + len({x.part for x in kernel.values if isinstance(x, Product)})
        softmax = _SOFTMAX_GRADIENT
    softmax += _INSTRUCTIONS[Op.EXP] if _is_cpu(rates) else 0
    rate = _product_rate(kernel, operands["query"], rates)
    return scores * (2 * products * features / rate + softmax / _instruction_rate(rates))
