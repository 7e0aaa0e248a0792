"""What the producer warpgroup of `HopperAttention` puts in local memory, besides plain tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import float32, int32
from snuggrad.core.index import Size, Var, counter, divide, high, minimum, substitute
from snuggrad.core.shapes import Shape
from snuggrad.fusion.attention import BOUNDS
from snuggrad.fusion.kernel import Attention, Kernel, Load, Lookup, Ref, indices_of
from snuggrad.fusion.layout import Layout, layout_of
from snuggrad.fusion.paging import page_size
from snuggrad.generators.attention.bounds import Range
from snuggrad.generators.attention.operands import SEEDS, Parts
from snuggrad.generators.frame import Frame, Point
from snuggrad.generators.gpu import tma_pipeline
from snuggrad.loops import intrinsics
from snuggrad.loops.builder import Builder
from snuggrad.loops.intrinsics import WARP, WARPGROUP
from snuggrad.loops.ir import Address, TensorMap, Value, lane

_WARPS = WARPGROUP // WARP
_LONGEST_RUN, _SHORTEST_RUN = 16, 8  # keys; the swizzle repeats after eight


class WarpRing(tma_pipeline.Ring):
    """A pipeline that a whole warpgroup fills, and at which each warp arrives for itself.

    With `has_stores`, stages hold ordinary stores too, and each thread arrives: racecheck does not
    see that one arrival also orders the accesses of the warp's other threads.

    Each thread counts its own steps, since a work-group may run several loops on one ring.
    """

    def __init__(self, code: Builder, stages: int, consumers: int, has_stores: bool) -> None:
        self._spacing = 1 if has_stores else WARP  # of the threads that arrive
        arrivals = WARPGROUP // self._spacing
        super().__init__(code, stages, consumers * arrivals, producers=arrivals)
        self._steps = code.register(0, int32)

    def acquire(self) -> tuple[Size, Address]:
        """Wait for the next stage to be free. Returns it, and the mbarrier for its copies."""
        stage = self._wait_until_free(self._next_step())
        return stage, self._full(stage)

    def commit(self, stage: Size, nbytes: int) -> None:
        """The stage is full once all producers are here, and `nbytes` of copies have landed."""
        intrinsics.sync_warp(self.code)
        with self.code.when(-(self.code.thread % self._spacing)):
            share = nbytes * self._spacing // WARPGROUP
            intrinsics.mbarrier_expect(self.code, self._full(stage), share)

    def take(self) -> Size:
        """Wait for the next stage to be full."""
        return self.wait(self._next_step())

    def release(self, step: Size) -> None:
        intrinsics.sync_warp(self.code)
        with self.code.when(-(self.code.thread % self._spacing)):
            intrinsics.mbarrier_arrive(self.code, self._empty(step % self.stages))

    def _next_step(self) -> Size:
        code, period = self.code, 2 * self.stages
        step = code.read(self._steps)
        code.assign(self._steps, code.select(code.equal(step, period - 1), 0, code.add(step, 1)))
        return code.bind(step, period) + 0


@dataclass(frozen=True)
class Runs:
    """Keys or values as short runs of rows, each of which lies within one page."""

    length: int
    number: Var  # of the run, in the layout's batches
    layout: Layout
    lookups: tuple[Ref, ...]


def runs_of(kernel: Kernel, ref: Ref) -> Runs | None:
    """None if TMA cannot fetch it so."""
    anchor, load = kernel.anchor_as(Attention), kernel.values[kernel.unchecked(ref)]
    lookups = tuple(x for x in kernel.needed_by(ref) if isinstance(kernel.values[x], Lookup))
    indices = (x for n in kernel.needed_by(*lookups) for x in indices_of(kernel.values[n]))
    length = math.gcd(page_size(indices, anchor.key) if lookups else 0, _LONGEST_RUN)
    has_rows = not any(anchor.feature in kernel.varies_with[x] for x in lookups)
    if not (isinstance(load, Load) and has_rows and length >= _SHORTEST_RUN) or load.valid:
        return None
    number, line = counter("run", anchor.key.high // length + 1), counter("line", length)
    offset = substitute(load.offset, {anchor.key: number * length + line})
    layout = layout_of(offset, line, anchor.feature)
    is_plain = layout and layout.inner is anchor.feature
    return Runs(length, number, layout, lookups) if layout and is_plain else None


class RunTile(tma_pipeline.Tile):
    """Keys or values that are paged, or of which some may be NaN and must arrive as zeros.

    A producer thread fetches each run. TMA gives zeros for rows that lie past the end of a run, so
    that is where hidden keys are fetched from. A run that is partly hidden goes row by row.
    """

    def __init__(self, frame: Frame, ref: Ref, sizes: Mapping[Var, int], copies: int) -> None:
        self.frame, self.anchor = frame, frame.kernel.anchor_as(Attention)
        super().__init__(frame, frame.kernel.unchecked(ref), sizes, self.anchor.feature, copies, 1)
        runs = runs_of(frame.kernel, ref)
        assert runs
        self.runs, self._map_of = runs, functools.cache(self._new_map)
        warp, own = divide(self.code.thread % WARPGROUP, WARP)
        self.own, self.count = own * _WARPS + warp, self.lines // runs.length

    def look_up(self, batch: Size, first: Size) -> Point:
        """The start of this thread's run, in the tile that starts at the key `first`."""
        key = first + self.own % self.count * self.runs.length
        point = self.frame.at({self.anchor.batch: batch, self.anchor.key: key})
        for ref in self.runs.lookups:
            point.value(ref)
        return point

    def fetch_run(self, copy: Size, start: Point, seen: Range, barrier: Address) -> None:
        code, length, key = self.code, self.runs.length, start.positions[self.anchor.key]
        parts = (
            substitute(x, {self.runs.number: key // length}) for x, _ in self.runs.layout.batches
        )
        batches = [start.index(part) for part in parts]

        def fetch(line: Size, lines: int) -> None:
            hidden = code.literal(length, int32)
            source = code.convert(code.position(line), int32)
            source = code.select(code.holds([seen.room(key + line)]), source, hidden)
            at = code.bind(source, length + 1), *batches
            for along in range(0, self.width, tma_pipeline.BOX):
                to = self._address(copy, self.own % self.count * length + line, along)
                intrinsics.tma_load(code, to, self._map_of(lines), (along, *at), barrier)

        edges = [x - key for x in (seen.first, seen.stop) if x % length != 0]
        cuts = [minimum(edge - 1, length - 1 - edge) for edge in edges]
        with code.when(self.count - 1 - self.own):
            if not cuts:
                fetch(0, length)
                return
            with code.when(*(-1 - cut for cut in cuts)):
                fetch(0, length)
            with code.otherwise(), code.loop(length) as line:
                fetch(line, 1)

    def _new_map(self, lines: int) -> TensorMap:
        layout = self.runs.layout
        return self.code.tensor_map(
            self.source,
            layout.start,
            (self.inner.extent, self.runs.length, *(high(x) + 1 for x, _ in layout.batches)),
            (layout.pitch, *(stride for _, stride in layout.batches)),
            (tma_pipeline.BOX, lines, *[1] * len(layout.batches)),
        )

    def _locate(self, corner: Mapping[Var, Size]) -> tuple[TensorMap, Shape, Shape]:
        raise AssertionError("It is fetched with `fetch_run`")


def vector_names(kernel: Kernel) -> dict[Var, list[str]]:
    """For each axis of the scores, the operands that do not vary along the other one."""
    anchor = kernel.anchor_as(Attention)
    found: dict[Var, list[str]] = {anchor.query: [], anchor.key: []}
    for name, ref in anchor.operands:
        axes = kernel.varies_with[ref]
        if name not in ("query", "key", "value", "gradient") and not axes.issuperset(found):
            found[anchor.key if anchor.key in axes else anchor.query].append(name)
    return found


class Vectors:
    """Statistics, seeds, bounds and masks with one number for each row of a block, or each column.

    The producers stage them beside the block's tiles, so that no consumer waits for global memory.
    """

    def __init__(self, parts: Parts, axis: Var, length: int, copies: int) -> None:
        self.parts, self.code, self.axis, self.length = parts, parts.code, axis, length
        self.memories = {}
        for name in vector_names(parts.kernel)[axis]:
            own = parts.kernel.values[parts.refs[name]].dtype
            dtype = own if name in (*SEEDS, *BOUNDS) else float32
            self.memories[name] = self.code.local(dtype, copies * length)

    def load(self, batch: Size, first: Size) -> Callable[[Size], None]:
        """Starts the loads. The result stores them in a stage."""
        places = [n + self.code.thread % WARPGROUP for n in range(0, self.length, WARPGROUP)]
        found = []
        for name, memory in self.memories.items():
            for place in places:
                is_query = self.axis is self.parts.anchor.query
                position = first + place % self.length
                at = (position, 0) if is_query else (0, position)
                found.append((memory, place, self.parts.at_scores(name, batch, *at)))

        def store(copy: Size) -> None:
            for memory, place, value in found:
                self.code.store(memory, self._offset(copy, place), value, [self.length - 1 - place])

        return store

    def at(self, name: str, copy: Size, places: Sequence[Size]) -> Value:
        loads = [self.code.load(self.memories[name], self._offset(copy, x)) for x in places]
        return self.code.shuffle(loads, range(len(loads)))

    def columns(self, name: str, copy: Size) -> Value:
        """Those of this thread's fragments, in order."""
        own = copy * self.length + self.code.thread % 4 * 4 + lane(4)
        starts = range(0, self.length, 16)
        loads = [self.code.load(self.memories[name], own + n, is_stable=True) for n in starts]
        return self.code.shuffle(loads, range(self.length // 4))

    def _offset(self, copy: Size, place: Size) -> Size:
        """Of each 16, the four columns that a thread has in two fragments lie side by side."""
        sixteens, rest = divide(place, 16)
        return copy * self.length + 16 * sixteens + rest % 8 // 2 * 4 + rest // 8 * 2 + rest % 2
