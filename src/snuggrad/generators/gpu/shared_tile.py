"""A swizzled tile of 16-bit floats in shared memory, which `ldmatrix` reads for `mma.sync`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from snuggrad.core.index import Size, Var, ceil_divide, counter, divide, substitute, variables
from snuggrad.fusion.kernel import Kernel, Load, Ref
from snuggrad.fusion.layout import ALIGNED
from snuggrad.generators.config import is_contiguous
from snuggrad.generators.frame import Frame, Point
from snuggrad.loops import intrinsics
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Address, Value, lane

BANK_PIECES = 8  # pieces of 16 bytes that span all the banks
WHOLE = slice(None)


class Staged(NamedTuple):
    """A piece that has been loaded into registers, on its way to a tile."""

    place: Address
    value: Value
    room: Size  # negative in a thread that has no piece


def store_staged(code: Builder, pieces: Iterable[Staged]) -> None:
    for place, value, room in pieces:
        code.store(place.memory, place.offset + lane(ALIGNED), value, [room])


def _axes_of(kernel: Kernel, ref: Ref, other: Var, k_axis: Var) -> tuple[Var, Var]:
    """The axis that counts a tile's lines, and the one that runs along each."""
    loads = kernel.loads(ref)
    is_transposed = is_contiguous(loads, other) and not is_contiguous(loads, k_axis)
    return (k_axis, other) if is_transposed else (other, k_axis)


def _is_in_aligned_pieces(kernel: Kernel, ref: Ref, axis: Var) -> bool:
    """Whether a value is loaded in aligned pieces of 16 bytes, which only the axis's end cuts."""
    load = kernel.values[ref]
    is_looked_up = any(axis in kernel.varies_with[x] for x in kernel.sources[ref])
    if not isinstance(load, Load) or is_looked_up:
        return False
    step = counter("step", ALIGNED)
    place = {axis: counter("piece", ceil_divide(axis.extent, ALIGNED)) * ALIGNED + step}
    start, misaligned = divide(substitute(load.offset, place) - step, ALIGNED)
    conditions = [substitute(condition, place) // ALIGNED for condition in load.valid]
    return misaligned == 0 and not any(step in variables(x) for x in (start, *conditions))


def is_read_in_pieces(kernel: Kernel, ref: Ref, other: Var, k_axis: Var) -> bool:
    """Whether the tiles of an operand are plain copies, which cp.async can therefore make."""
    return _is_in_aligned_pieces(kernel, ref, _axes_of(kernel, ref, other, k_axis)[1])


class SharedTile:
    """A tile with `copies` stages, in the operand's own orientation.

    It lies in boxes of up to 64 elements along each line. Within a box, the pieces of a line are
    rotated, so that the same piece of eight consecutive lines covers all the banks.
    """

    def __init__(
        self, frame: Frame, ref: Ref, sizes: Mapping[Var, int], k_axis: Var, copies: int
    ) -> None:
        """Past the end of either axis, the tile is zero."""
        self.frame, self.code, self.ref, self.k_axis = frame, frame.code, ref, k_axis
        (other,) = sizes.keys() - {k_axis}
        self.outer, self.inner = _axes_of(frame.kernel, ref, other, k_axis)
        self.lines, width = sizes[self.outer], sizes[self.inner] // ALIGNED
        self.pieces, self.box_width = self.lines * width, math.gcd(width, BANK_PIECES)
        self.memory = self.code.local(
            frame.kernel.values[ref].dtype, copies * self.pieces * ALIGNED
        )

    @property
    def is_copied(self) -> bool:
        """Whether cp.async fills it, where nothing stands in for `Frame.at`."""
        is_plain = _is_in_aligned_pieces(self.frame.kernel, self.ref, self.inner)
        return is_plain and self.code.target.capabilities.has_async_copy

    def fetch(
        self,
        corner: Mapping[Var, Size],
        copy: Size,
        at: Callable[[Mapping[Var, Size]], Point] | None = None,
        is_cut_along: Var | None = None,
        share: slice = WHOLE,
    ) -> list[Staged]:
        """Start to fill a stage with the tile at `corner`, which has a position for every axis.

        The caller must commit and wait for what cp.async copies, and store the pieces that are
        returned. `at` stands in for `Frame.at`. It may look up pages, and mask any position on the
        axis that `is_cut_along`. `share` picks some of this thread's pieces.
        """
        code, kernel, staged = self.code, self.frame.kernel, []
        ref = kernel.unchecked(self.ref) if at else self.ref
        load = kernel.values[ref]
        is_plain = _is_in_aligned_pieces(kernel, ref, self.inner) and is_cut_along is not self.inner
        is_copied = is_plain and code.target.capabilities.has_async_copy
        for first in range(0, self.pieces, code.thread.high + 1)[share]:
            room = self.pieces - 1 - first - code.thread
            run, piece = divide((first + code.thread) % self.pieces, self.box_width)
            box, line = divide(run, self.lines)
            along = (box * self.box_width + piece) * ALIGNED
            to, start = self._address(copy, line, along), corner[self.inner] + along
            place = {**corner, self.outer: corner[self.outer] + line, self.inner: start}
            if isinstance(load, Load) and (is_copied or (is_plain and self._is_padded(load))):
                point = (at or self.frame.at)(place)
                valid = (*point.guards.values(), *map(point.index, load.valid))
                source = code.address(self.frame.operands[load.operand], point.index(load.offset))
                if is_copied:
                    with code.when(room):
                        self._copy(to, source, valid, start)
                else:
                    staged.append(Staged(to, self._load(source, valid, start), room))
            else:
                point = (at or self.frame.at)(place | {self.inner: start + lane(ALIGNED)})
                value = code.select(code.holds(point.guards.values()), point.value(self.ref), 0)
                staged.append(Staged(to, value, room))
        return staged

    def square(self, copy: Size, other: Size, k: Size, k_axis: Var | None = None) -> Value:
        """`ldmatrix` of 16 x 16 elements: the left operand of an `mma`, or two right ones."""
        matrix, line = divide(self.code.thread % intrinsics.WARP, 8)
        return self._ldmatrix(copy, other + matrix % 2 * 8, k + matrix // 2 * 8, line, k_axis)

    def right_square(self, copy: Size, other: Size, k: Size, k_axis: Var | None = None) -> Value:
        """Likewise two right operands, one after the other, since each needs adjacent registers."""
        matrix, line = divide(self.code.thread % intrinsics.WARP, 8)
        return self._ldmatrix(copy, other + matrix // 2 * 8, k + matrix % 2 * 8, line, k_axis)

    def _ldmatrix(self, copy: Size, other: Size, k: Size, line: Size, k_axis: Var | None) -> Value:
        is_transposed = self.outer is (k_axis or self.k_axis)
        row = self._address(copy, *((k + line, other) if is_transposed else (other + line, k)))
        return intrinsics.ldmatrix(self.code, row, is_transposed)

    def _address(self, copy: Size, line: Size, along: Size) -> Address:
        box, piece = divide(along // ALIGNED, self.box_width)
        rotated = (piece + line // (BANK_PIECES // self.box_width)) % self.box_width
        within_stage = (box * self.lines + line) * self.box_width + rotated
        return self.code.address(self.memory, (copy * self.pieces + within_stage) * ALIGNED)

    @property
    def _is_ragged(self) -> bool:
        return self.inner.extent % ALIGNED != 0

    def _is_padded(self, load: Load) -> bool:
        """Whether the operand has all 16 bytes of every piece that starts in it."""
        size = self.frame.size_of(load.operand)
        return not self._is_ragged or (size is not None and size % ALIGNED == 0)

    def _copy(self, to: Address, source: Address, valid: Iterable[Size], start: Size) -> None:
        count = self.inner.extent - start if self._is_ragged else ALIGNED
        intrinsics.copy_async(self.code, to, source, self.code.holds(valid), count)

    def _load(self, source: Address, valid: Iterable[Size], start: Size) -> Value:
        code = self.code
        value = code.load(source.memory, source.offset + lane(ALIGNED), valid, is_stable=True)
        exists = [self.inner.top - start - lane(ALIGNED)] if self._is_ragged else []
        return code.select(code.holds(exists), value, 0)
