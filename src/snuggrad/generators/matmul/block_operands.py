"""A product's block-scaled operands, as a kernel has them, and loads of their integers as bytes."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

from snuggrad.core.dtypes import float32, int8, int32, uint8
from snuggrad.core.index import (
    Size,
    ceil_divide,
    counter,
    is_nonnegative,
    stride_along,
    substitute,
    variables,
)
from snuggrad.core.operators import Op
from snuggrad.fusion.kernel import (
    Apply,
    Contraction,
    Convert,
    Kernel,
    Literal,
    Load,
    Ref,
    indices_of,
)
from snuggrad.fusion.weight_packing import BLOCK_PANEL, WORD
from snuggrad.generators.frame import Point
from snuggrad.graph.block_scaled import BLOCK
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.ir import Value, lane

_GROUPS = (BLOCK, BLOCK // 2)


@dataclass(frozen=True)
class BlockScaled:
    """`integer * scale + minimum`, where `group` neighbours along K share the last two."""

    integer: Ref
    lowest: int
    highest: int
    scale: Ref
    minimum: Ref | None
    group: int


@functools.lru_cache(maxsize=256)
def block_operands(kernel: Kernel) -> tuple[BlockScaled, BlockScaled] | None:
    """If the left integers are int8, and the right ones lie in panels."""
    anchor = kernel.anchor
    if not isinstance(anchor, Contraction) or anchor.k.extent % BLOCK != 0:
        return None
    left, right = _block_scaled(kernel, anchor.left), _block_scaled(kernel, anchor.right)
    if not (left and right) or left.minimum is not None:
        return None
    is_signed = kernel.values[left.integer].dtype is int8
    return (left, right) if is_signed and _is_in_panels(kernel, right) else None


def _block_scaled(kernel: Kernel, ref: Ref) -> BlockScaled | None:
    def sides(ref: Ref, op: Op) -> list[tuple[Ref, ...]]:
        value = kernel.values[ref]
        if isinstance(value, Apply) and value.op is op and value.dtype is float32:
            return list(itertools.permutations(value.arguments))
        return []

    for scaled, *minimum in [(ref,), *sides(ref, Op.ADD)]:
        for widened, scale in sides(scaled, Op.MULTIPLY):
            value = kernel.values[widened]
            if isinstance(value, Convert) and (bounds := _bounds(kernel, value.argument)):
                group = next((n for n in _GROUPS if _is_shared(kernel, n, scale, *minimum)), None)
                if group and bounds[1] - bounds[0] < 256:
                    return BlockScaled(value.argument, *bounds, scale, [*minimum, None][0], group)
    return None


def _indices(kernel: Kernel, *refs: Ref) -> list[Size]:
    return [x for ref in kernel.needed_by(*refs) for x in indices_of(kernel.values[ref])]


def _is_shared(kernel: Kernel, group: int, *refs: Ref) -> bool:
    k, step = kernel.anchor_as(Contraction).k, counter("step", group)
    at = {k: counter("block", k.extent // group) * group + step}
    return not any(step in variables(substitute(x, at)) for x in _indices(kernel, *refs))


def _bounds(kernel: Kernel, ref: Ref) -> tuple[int, int] | None:
    """Of an integer that is unpacked from bytes, by operations that `word_vector` does in bytes."""
    match kernel.values[ref]:
        case Load(dtype) if dtype in (int8, uint8):
            return (-128, 127) if dtype is int8 else (0, 255)
        case Convert(dtype, argument) if dtype is int32:
            return _bounds(kernel, argument)
        case Apply(dtype, Op.COPY, (*_, argument)):  # after the checks of a gather
            return _bounds(kernel, argument)
        case Apply(dtype, op, (first, second)) if dtype is int32:
            if not (own := _bounds(kernel, first)) or own[0] < 0 or own[1] > 255:
                return None
            match op, kernel.values[second]:
                case Op.AND, Literal(_, mask) if mask < 256:
                    return 0, mask
                case Op.SHIFT_LEFT, Literal(_, count) if count < 8:
                    return 0, own[1] << count
                case Op.SUBTRACT, Literal(_, zero) if zero < 256:
                    return own[0] - zero, own[1] - zero
                case Op.SHIFT_RIGHT, _ if not kernel.loads(second):
                    return 0, own[1]
                case Op.OR, _ if (other := _bounds(kernel, second)) and other[0] >= 0:
                    return 0, (1 << max(own[1], other[1]).bit_length()) - 1
    return None


def _is_in_panels(kernel: Kernel, weights: BlockScaled) -> bool:
    """Whether a vector of bytes holds a word for each column, and whole panels can be read."""
    anchor = kernel.anchor_as(Contraction)
    column, byte = counter("across", BLOCK_PANEL), counter("byte", WORD)
    panel = counter("panel", ceil_divide(anchor.column.extent, BLOCK_PANEL))
    at = {
        anchor.column: panel * BLOCK_PANEL + column,
        anchor.k: counter("word", anchor.k.extent // WORD) * WORD + byte,
    }
    refs = [x for x in (weights.integer, weights.scale, weights.minimum) if x is not None]
    codes = kernel.needed_by(weights.integer)
    for ref in kernel.needed_by(*refs):
        value = kernel.values[ref]
        if ref in kernel.lookups.values() and kernel.varies_with[ref] - {anchor.batch}:
            return False
        if not isinstance(value, Load) or not kernel.varies_with[ref] - {anchor.batch}:
            moved = (substitute(x, at) for x in indices_of(value))
            if ref in codes and any({column, byte} & variables(x) for x in moved):
                return False
            continue
        offset = substitute(value.offset, at)
        steps = stride_along(offset, column), stride_along(offset, byte)
        if value.valid or (ref in codes and steps != (WORD, 1)):
            return False
        room = kernel.operands[value.operand].size - 1 - offset
        has_room = is_nonnegative(room) and value.operand not in kernel.displaced
        if anchor.column.extent % BLOCK_PANEL != 0 and not has_room:
            return False
    return True


def word_vector(point: Point, ref: Ref, lanes: int) -> Value:
    """The low bytes of the integers of so many columns, and a word along K, from `point` on."""
    code = point.code
    match point.kernel.values[ref]:
        case Load(_, operand, offset):
            place = point.index(offset) + lane(lanes * WORD)
            return code.reinterpret(code.load(point.frame.operands[operand], place), uint8)
        case Convert(_, argument) | Apply(_, Op.COPY, (*_, argument)):
            return word_vector(point, argument, lanes)
        case Apply(_, Op.SHIFT_RIGHT, (first, second)):
            count = code.convert(point.value(second), uint8)  # a constant, once LLVM has folded it
            return compute(code, Op.SHIFT_RIGHT, word_vector(point, first, lanes), count)
        case Apply(_, op, arguments):
            return code.apply(op, *(word_vector(point, x, lanes) for x in arguments))
        case Literal(_, bits):
            return code.literal(bits, uint8)
    raise AssertionError("`_bounds` admits nothing else")
