"""Unpacks quantised codes to pairs of 16-bit floats, from words and with no conversion instruction.

A GPU converts integers at an eighth of the rate at which it multiplies. But a bit field that is put
under the right exponent is already a float: a magic number plus the field. One subtraction then
gives the code exactly.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from snuggrad.core.dtypes import DType, bfloat16, float16, int8, int32, uint8, uint32
from snuggrad.core.index import Size, counter, substitute
from snuggrad.core.operators import Op
from snuggrad.fusion.kernel import Apply, Convert, Kernel, Literal, Load, Position, Ref, Rows
from snuggrad.generators.frame import Point
from snuggrad.loops import intrinsics
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value, lane

WORD = 4  # bytes
_MAGIC = {bfloat16: 128, float16: 1024}  # from which on the last bit is worth 1


@dataclass(frozen=True)
class Field:
    """The same bits in each byte of a word, which belong to four neighbouring codes."""

    load: Ref
    start: int  # of the word, in words after the first that the run of codes reads
    shift: int = 0
    bits: int = 8
    place: int = 0  # of its lowest bit in a code


@dataclass(frozen=True)
class Codes:
    """A run of codes along a row. Each is the union of its fields, minus `zero`."""

    quads: tuple[tuple[Field, ...], ...]  # the fields of each four
    zero: int
    is_signed: bool


class _NotPacked(Exception):
    pass


@functools.lru_cache(maxsize=256)
def codes_of(kernel: Kernel, ref: Ref, length: int) -> Codes | None:
    """How the integer `ref` is stored, if that is the same for every aligned run of `length`."""
    zero = 0
    match kernel.values[ref]:
        case Apply(dtype, Op.SUBTRACT, (first, second)) if dtype is int32:
            if isinstance(literal := kernel.values[second], Literal) and literal.bits < 256:
                ref, zero = first, literal.bits
    column = kernel.anchor_as(Rows).column
    run = counter("run", column.extent // length) * length
    try:
        quads = [_Quad(kernel, run, n).fields(ref) for n in range(0, length, WORD)]
    except _NotPacked:
        return None
    is_signed = any(kernel.values[x.load].dtype is int8 for quad in quads for x in quad)
    if is_signed and kernel.values[ref].dtype is not int8:
        return None
    if not is_signed and (zero > 127 or any(x.place + x.bits > 7 for y in quads for x in y)):
        return None
    return Codes(tuple(quads), zero, is_signed)


class _Quad:
    """The four columns from `first` on, in the run that starts at `run`."""

    def __init__(self, kernel: Kernel, run: Size, first: int) -> None:
        self.kernel, self.byte, column = (
            kernel,
            counter("byte", WORD),
            kernel.anchor_as(Rows).column,
        )
        self.run, self.own = {column: run}, {column: run + first + self.byte}

    def fields(self, ref: Ref) -> tuple[Field, ...]:
        match self.kernel.values[ref]:
            case Load(dtype, operand, offset, ()) if dtype in (int8, uint8):
                own, first = substitute(offset, self.own), substitute(offset, self.run)
                start = (own - first) // WORD
                is_word = own % WORD == self.byte + 0 and first % WORD == 0
                is_alone = sum(x.operand == operand for x in self.kernel.loads()) == 1
                if isinstance(start, int) and start >= 0 and is_word and is_alone:
                    return (Field(ref, start),)
            case Convert(dtype, argument) if dtype is int32:
                return self.fields(argument)
            case Apply(_, Op.COPY, (*_, argument)):  # after the checks of a gather
                return self.fields(argument)
            case Apply(dtype, Op.OR, (first, second)) if dtype is int32:
                return self.fields(first) + self.fields(second)
            case Apply(dtype, op, (first, second)) if dtype is int32:
                (field, *others), n = self.fields(first), self.constant(second)
                if not (others or field.place):
                    if op is Op.SHIFT_RIGHT and 0 <= n < field.bits:
                        return (replace(field, shift=field.shift + n, bits=field.bits - n),)
                    if op is Op.SHIFT_LEFT and 0 <= n <= 8 - field.bits:
                        return (replace(field, place=n),)
                    if op is Op.AND and 0 < n < 256 and not n & n + 1:
                        return (replace(field, bits=min(field.bits, n.bit_length())),)
        raise _NotPacked

    def constant(self, ref: Ref) -> int:
        match self.kernel.values[ref]:
            case Literal(dtype, bits) if dtype.is_integer and bits < 256:
                return bits
            case Position(_, index) if isinstance(place := substitute(index, self.own), int):
                return place
            case Convert(dtype, argument) if dtype is int32:
                return self.constant(argument)
            case Apply(dtype, Op.MULTIPLY, (first, second)) if dtype.itemsize >= 4:
                return self.constant(first) * self.constant(second)
        raise _NotPacked


def load_words(codes: Codes, point: Point) -> dict[Ref, Value]:
    """For each load, the words that the run of codes from `point` on lies in."""
    code, fields, words = point.code, [x for quad in codes.quads for x in quad], {}
    for ref in dict.fromkeys(x.load for x in fields):
        load = point.kernel.values[ref]
        assert isinstance(load, Load)
        count = max(x.start for x in fields if x.load == ref) + 1
        memory = code.retyped(point.frame.operands[load.operand], uint32)
        words[ref] = code.load(memory, point.index(load.offset) // WORD + lane(count))
    return words


def as_pairs(code: Builder, codes: Codes, words: dict[Ref, Value], n: int, dtype: DType) -> Value:
    """Two words of 16-bit floats: the codes 0 and 2 of the `n`th four, and the codes 1 and 3."""

    def word_of(field: Field) -> Value:
        return code.shuffle([words[field.load]], [field.start])

    def placed(field: Field) -> Value:
        op = Op.SHIFT_RIGHT if field.shift > field.place else Op.SHIFT_LEFT
        moved = code.apply(op, word_of(field), abs(field.shift - field.place))
        return code.apply(Op.AND, moved, ((1 << field.bits) - 1 << field.place) * 0x01010101)

    def twice(number: float) -> int:
        return dtype.encode(number) * 0x10001

    fields = first, *others = codes.quads[n]
    word, shift = word_of(first), first.shift
    if others or first.place:
        word, shift = functools.reduce(functools.partial(code.apply, Op.OR), map(placed, fields)), 0
    pairs = code.shuffle([code.apply(Op.SHIFT_RIGHT, word, shift + x) for x in (0, 8)], (0, 1))
    mask, magic = (1 << min(max(x.place + x.bits for x in fields), 7)) - 1, _MAGIC[dtype]
    raised = intrinsics.masked_xor(code, pairs, mask * 0x10001, twice(magic))
    if codes.is_signed:  # bfloat16 has room for seven bits, and the eighth is worth -128
        offset = intrinsics.masked_xor(code, pairs, 0x800080, twice(-magic))
    else:
        offset = code.literal(twice(-magic - codes.zero), uint32, 2)
    return intrinsics.add_pairs(code, raised, offset, dtype)
