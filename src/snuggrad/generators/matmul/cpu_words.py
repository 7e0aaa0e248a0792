"""Products of 8-bit integers, and of bfloat16, in the CPU's GEMM.

Four or two neighbours along K count as one element: a 32-bit word. So blocking and packing are
those of any product, with a shorter K, and a step is a dot product of two words.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from snuggrad.core.dtypes import bfloat16, int8, int32, uint8, uint16
from snuggrad.core.index import Size, ceil_divide, counter, is_nonnegative, recombined, substitute
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Convert, Kernel, Load, Ref
from snuggrad.fusion.weight_packing import WORD
from snuggrad.generators.config import is_contiguous, length_of
from snuggrad.generators.cpu.register_tile import Factors
from snuggrad.generators.cpu.strides import plain_load, runs_of
from snuggrad.generators.frame import Frame
from snuggrad.generators.matmul.cpu_packing import Reader
from snuggrad.generators.matmul.operands import Side, sides_of, sum_dtype
from snuggrad.loops.ir import Value, lane

_FEW_ROWS = 48


def byte_factors(kernel: Kernel, target: Target) -> tuple[Ref, Ref] | None:
    """The operands before they are widened, if the product is of uint8 by int8, summed in int32."""
    anchor = kernel.anchor_as(Contraction)
    match kernel.values[anchor.left], kernel.values[anchor.right]:
        case Convert(dtype, left), Convert(_, right) if target.capabilities.has_byte_dot:
            if (kernel.values[left].dtype, kernel.values[right].dtype, dtype) == (
                uint8,
                int8,
                int32,
            ):
                return left, right
    return None


def word_factors(kernel: Kernel, target: Target) -> tuple[Ref, Ref] | None:
    """Those, or bfloat16 operands. Few rows cannot repay making pairs of what lies apart."""
    anchor = kernel.anchor_as(Contraction)
    if not (target.has_bfloat16_dot and kernel.values[anchor.left].dtype is bfloat16):
        return byte_factors(kernel, target)
    is_paired = is_contiguous(kernel.loads(anchor.right), anchor.k)
    return (anchor.left, anchor.right) if is_paired or length_of(anchor.row) > _FEW_ROWS else None


def space_of(kernel: Kernel, target: Target) -> Contraction:
    """The anchor, with K counted in words if the factors are packed in them."""
    anchor = kernel.anchor_as(Contraction)
    if not (factors := word_factors(kernel, target)):
        return anchor
    word = WORD // kernel.values[factors[0]].dtype.itemsize
    return replace(anchor, k=counter("word", ceil_divide(anchor.k.extent, word)))


def sides_in_space(frame: Frame) -> tuple[Side, Side]:
    kernel, target = frame.kernel, frame.code.target
    if not (factors := word_factors(kernel, target)):
        return sides_of(frame)
    space, (left, right) = space_of(kernel, target), factors
    return WordSide(frame, space, left, space.row), WordSide(frame, space, right, space.column)


def is_prepacked(kernel: Kernel, target: Target, width: int) -> bool:
    """Whether the right operand is stored as whole words, in whole panels of `width` columns."""
    anchor, factors = kernel.anchor_as(Contraction), byte_factors(kernel, target)
    load = factors and kernel.values[factors[1]]
    if not isinstance(load, Load) or load.valid or kernel.lookups_in(load.offset):
        return False
    panel = counter("panel", ceil_divide(anchor.column.extent, width))
    word, byte = space_of(kernel, target).k, counter("byte", WORD * width)
    at = {anchor.column: panel * width + byte // WORD, anchor.k: word * WORD + byte % WORD}
    offset = recombined(substitute(load.offset, at))
    room = kernel.operands[load.operand].size - 1 - offset
    is_inside = is_nonnegative(offset) and is_nonnegative(room)
    is_in_order = offset - substitute(offset, {byte: 0}) == byte + 0
    return is_inside and is_in_order and load.operand not in kernel.displaced


class PrepackedWords(Reader):
    """Reads a right operand that `is_prepacked`.

    Its padding needs no mask: the left operand is zero past K, and no column past N is stored.
    """

    def factors(self, outer: Size, start: Size) -> Factors:
        frame, sizes = self.side.frame, self.sizes
        anchor, load = frame.kernel.anchor_as(Contraction), frame.kernel.values[self.side.ref]
        assert isinstance(load, Load)

        def factor(vector: int, k: Size) -> Value:
            at = {
                anchor.batch: self.k_tile.batch,
                anchor.column: self.first + outer * sizes.width,
                anchor.k: (self.k_tile.start + start + k) * WORD,
            }
            first = recombined(substitute(load.offset, at)) + vector * sizes.lanes * WORD
            values = self.code.load(frame.operands[load.operand], first + lane(sizes.lanes * WORD))
            return self.code.regroup(values, int32)

        return factor


@dataclass(frozen=True)
class WordSide(Side):
    """An operand of narrow elements, which `ref` names. Positions along K are those of words."""

    @property
    def word(self) -> int:
        return WORD // self.frame.kernel.values[self.ref].dtype.itemsize

    @property
    def _elements(self) -> Side:
        return Side(self.frame, self.frame.kernel.anchor_as(Contraction), self.ref, self.outer)

    @property
    def is_k_contiguous(self) -> bool:
        return self._elements.is_k_contiguous

    def prefetch(self, batch: Size, outer: Size, k: Size, lines: Size = 0) -> None:
        self._elements.prefetch(batch, outer, k * self.word, lines)

    def load(self, batch: Size, outer: Size, k: Size) -> Value:
        code, dtype = self.frame.code, sum_dtype(self.frame.kernel)
        if (lanes := code.lanes_of(k)) > 1:
            first = substitute(k, {lane(lanes): 0}) * self.word
            width = self._contiguous(lanes * self.word)
            parts = [
                self._load(batch, outer, first + at + lane(width))
                for at in range(0, lanes * self.word, width)
            ]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [code.shuffle(pair, range(2 * parts[0].lanes)) for pair in pairs]
            return code.regroup(parts[0], dtype)
        parts, bits = [], uint8 if self.word == WORD else uint16
        for n in range(self.word):
            part = code.reinterpret(self._load(batch, outer, k * self.word + n), bits)
            parts.append(code.apply(Op.SHIFT_LEFT, code.convert(part, int32), bits.bits * n))
        return code.reinterpret(
            functools.reduce(functools.partial(code.apply, Op.OR), parts), dtype
        )

    def _contiguous(self, most: int) -> int:
        """The elements to load at once: in a window, no more than lie in one pixel."""
        k, load = self._elements.anchor.k, plain_load(self.frame.kernel, self.ref)
        run = runs_of(load, k).length if load else k.extent
        width = math.gcd(run, most) if isinstance(run, int) and run != k.extent else most
        return width if width >= self.word else most

    def _load(self, batch: Size, outer: Size, k: Size) -> Value:
        """Elements. Past the end of K, they are zero."""
        code, anchor = self.frame.code, self._elements.anchor
        point = self.frame.at({anchor.batch: batch, self.outer: outer, anchor.k: k})
        value = code.select(point.is_inside(anchor.k), point.value(self.ref), 0)
        return code.splat(value, code.lanes_of(outer, k))
