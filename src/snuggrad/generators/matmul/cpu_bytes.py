"""Products of 8-bit integers in the CPU's GEMM.

Four neighbours along K count as one element: an int32 word. So blocking and packing are those of
any product, with a K that is a quarter as long, and a step is a dot product of two words (VNNI).
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from snuggrad.core.dtypes import int8, int32, uint8
from snuggrad.core.index import Size, ceil_divide, counter, is_nonnegative, recombined, substitute
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Convert, Kernel, Load, Ref
from snuggrad.fusion.weight_packing import WORD
from snuggrad.generators.cpu.register_tile import Factors
from snuggrad.generators.cpu.strides import plain_load, runs_of
from snuggrad.generators.frame import Frame
from snuggrad.generators.matmul.cpu_packing import Reader
from snuggrad.generators.matmul.operands import Side, sides_of
from snuggrad.loops.ir import Value, lane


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


def space_of(kernel: Kernel, target: Target) -> Contraction:
    """The anchor, with K counted in words if the factors are bytes."""
    anchor = kernel.anchor_as(Contraction)
    if not byte_factors(kernel, target):
        return anchor
    return replace(anchor, k=counter("word", ceil_divide(anchor.k.extent, WORD)))


def sides_in_space(frame: Frame) -> tuple[Side, Side]:
    kernel, target = frame.kernel, frame.code.target
    if not (factors := byte_factors(kernel, target)):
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
    is_contiguous = offset - substitute(offset, {byte: 0}) == byte + 0
    return is_inside and is_contiguous and load.operand not in kernel.displaced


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
    """An operand of bytes, which `ref` names. Positions along K are those of words."""

    @property
    def _bytes(self) -> Side:
        return Side(self.frame, self.frame.kernel.anchor_as(Contraction), self.ref, self.outer)

    @property
    def is_k_contiguous(self) -> bool:
        return self._bytes.is_k_contiguous

    def prefetch(self, batch: Size, outer: Size, k: Size) -> None:
        self._bytes.prefetch(batch, outer, k * WORD)

    def load(self, batch: Size, outer: Size, k: Size) -> Value:
        code = self.frame.code
        if (lanes := code.lanes_of(k)) > 1:
            first = substitute(k, {lane(lanes): 0}) * WORD
            width = self._contiguous(lanes * WORD)
            parts = [
                self._load(batch, outer, first + at + lane(width))
                for at in range(0, lanes * WORD, width)
            ]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [code.shuffle(pair, range(2 * parts[0].lanes)) for pair in pairs]
            return code.regroup(parts[0], int32)
        parts = []
        for byte in range(WORD):
            part = code.reinterpret(self._load(batch, outer, k * WORD + byte), uint8)
            parts.append(code.apply(Op.SHIFT_LEFT, code.convert(part, int32), 8 * byte))
        return functools.reduce(functools.partial(code.apply, Op.OR), parts)

    def _contiguous(self, most: int) -> int:
        """The bytes to load at once: in a window, no more than lie in one pixel."""
        k, load = self._bytes.anchor.k, plain_load(self.frame.kernel, self.ref)
        run = runs_of(load, k).length if load else k.extent
        width = math.gcd(run, most) if isinstance(run, int) and run != k.extent else most
        return width if width >= WORD else most

    def _load(self, batch: Size, outer: Size, k: Size) -> Value:
        """Bytes. Past the end of K, they are zero."""
        code, anchor = self.frame.code, self._bytes.anchor
        point = self.frame.at({anchor.batch: batch, self.outer: outer, anchor.k: k})
        value = code.select(point.is_inside(anchor.k), point.value(self.ref), 0)
        return code.splat(value, code.lanes_of(outer, k))
