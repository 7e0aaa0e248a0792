"""What the Hopper families share: tiles that the copy engine fills, and the ring that paces it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping

from snuggrad.core.dtypes import uint64
from snuggrad.core.index import Size, Var, divide, substitute, within
from snuggrad.core.shapes import Shape, unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.im2col import RUN, Patches, patches_of
from snuggrad.fusion.kernel import Contraction, Kernel, Load, Ref
from snuggrad.generators.config import length_of
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu.mma_tiles import STAGING_BYTES, plain_layout
from snuggrad.loops import intrinsics
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Address, TensorMap

BOX = RUN  # halves in the 128 bytes that the copy engine swizzles

# By the number of consumers: work-groups on a core, and the registers of a consumer's thread.
RESIDENT = {1: 2, 2: 1, 3: 1}
REGISTERS = {1: 216, 2: 232, 3: 160}


def has_room(tile_bytes: int, consumers: int, target: Target, is_staged: bool = True) -> bool:
    """The driver keeps a kilobyte for each work-group, of which the target has counted one."""
    nbytes = tile_bytes + 4 * consumers * STAGING_BYTES * is_staged + 256 + 1024
    return RESIDENT[consumers] * nbytes <= target.local_bytes + 1024


class Tile(abc.ABC):
    """Lines along `inner`, `copies` times. Make tiles first: they must start on a kilobyte.

    If the work-groups of a cluster are its `sharers`, each fetches some of the lines for all.
    """

    def __init__(
        self,
        frame: Frame,
        ref: Ref,
        sizes: Mapping[Var, int],
        inner: Var,
        copies: int,
        sharers: int,
    ) -> None:
        load = frame.kernel.values[ref]
        assert isinstance(load, Load)
        self.code, self.source, self.inner = frame.code, frame.operands[load.operand], inner
        (self.outer,) = sizes.keys() - {inner}
        self.lines, self.width, self.sharers = sizes[self.outer], sizes[inner], sharers
        self.box = BOX, self.lines // sharers
        self.nbytes = self.lines * self.width * load.dtype.itemsize
        self.memory = self.code.local(load.dtype, copies * self.lines * self.width)

    @abc.abstractmethod
    def _locate(self, corner: Mapping[Var, Size]) -> tuple[TensorMap, Shape, Shape]:
        """For the box at `corner`: its array, where it lies there, and the taps of its windows."""

    def fetch(self, copy: Size, corner: Mapping[Var, Size], barrier: Address) -> None:
        line = self.code.group % self.sharers * self.box[1]
        for along in range(0, self.width, BOX):
            moved = {self.inner: corner[self.inner] + along, self.outer: corner[self.outer] + line}
            array, at, taps = self._locate({**corner, **moved})
            to = self._address(copy, line, along)
            intrinsics.tma_load(self.code, to, array, at, barrier, taps, self.sharers)

    def factor(
        self, copy: Size, summed: Var, term: int, other: Size = 0
    ) -> intrinsics.MatrixDescriptor:
        """Sixteen terms along the axis that is `summed`. `other` is a multiple of 64."""
        is_turned = summed is self.outer
        address = self._address(copy, *((term, other) if is_turned else (other, term)))
        return intrinsics.MatrixDescriptor(address, is_turned, 2 * self.lines * BOX)

    def _address(self, copy: Size, line: Size, along: Size) -> Address:
        box, rest = divide(along, BOX)
        return self.code.address(
            self.memory, ((copy * self.width // BOX + box) * self.lines + line) * BOX + rest
        )


class BoxTile(Tile):
    """A tile of a plain load."""

    def __init__(
        self, frame: Frame, ref: Ref, sizes: Mapping[Var, int], copies: int, sharers: int = 1
    ) -> None:
        layout = plain_layout(frame.kernel, ref, *sizes)
        assert layout
        super().__init__(frame, ref, sizes, layout.inner, copies, sharers)
        self.layout = layout
        self.array = self.code.tensor_map(
            self.source,
            layout.start,
            (
                length_of(self.inner),
                length_of(self.outer),
                *(x.high + 1 for x, _ in layout.batches),
            ),
            (layout.pitch, *(stride for _, stride in layout.batches)),
            (*self.box, *[1] * len(layout.batches)),
        )

    def _locate(self, corner: Mapping[Var, Size]) -> tuple[TensorMap, Shape, Shape]:
        batches = [substitute(part, corner) for part, _ in self.layout.batches]
        return self.array, (corner[self.inner], corner[self.outer], *batches), ()


class PatchTile(Tile):
    """A tile of an image's windows, which the copy engine gathers and pads."""

    def __init__(
        self, frame: Frame, ref: Ref, sizes: Mapping[Var, int], copies: int, sharers: int
    ) -> None:
        patches = patches_in(frame.kernel, ref, *sizes)
        assert patches
        super().__init__(frame, ref, sizes, patches.term, copies, sharers)
        self.patches, slides = patches, patches.slides[::-1]
        self.image = self.code.tensor_map(
            self.source,
            patches.start,
            (patches.channels, *(slide.size for slide in slides), patches.images),
            (*(slide.stride for slide in slides), patches.image_stride),
            self.box,
            *zip(*((slide.step, slide.first, slide.overhang) for slide in slides), strict=True),
        )

    def _locate(self, corner: Mapping[Var, Size]) -> tuple[TensorMap, Shape, Shape]:
        patches, slides = self.patches, self.patches.slides
        pixel = corner[patches.batch] * patches.pixel.extent + corner[patches.pixel]
        image, *windows = unflatten(pixel, (patches.images, *(slide.count for slide in slides)))
        starts = [s.first + window * s.step for s, window in zip(slides, windows, strict=True)]
        term = unflatten(corner[patches.term], tuple(digit.extent for digit in patches.digits))
        digits = dict(zip(patches.digits, term, strict=True))
        taps = tuple(digits[slide.tap] * slide.dilation if slide.tap else 0 for slide in slides)
        return self.image, (term[-1], *starts[::-1], image), taps[::-1]


def patches_in(kernel: Kernel, ref: Ref, first: Var, second: Var) -> Patches | None:
    return patches_of(kernel.values[ref], kernel.anchor_as(Contraction).batch, first, second)


class Ring:
    """One thread fills stages in turn. `consumers` groups of four warps read each, and release it.

    Steps are numbered from the start of the kernel, and step `n` uses stage `n % stages`. In a
    `cluster`, a stage is free once all its work-groups have released theirs.
    """

    def __init__(self, code: Builder, stages: int, consumers: int, cluster: int = 1) -> None:
        self.code, self.stages, self.cluster = code, stages, cluster
        self._barriers = code.local(uint64, 2 * stages)
        with code.when(-code.thread):
            for stage in range(stages):
                intrinsics.mbarrier_init(code, self._full(stage), 1)
                intrinsics.mbarrier_init(code, self._empty(stage), consumers * cluster)
            intrinsics.fence_async_proxy(code)
        if cluster == 1:
            code.barrier()
        else:
            intrinsics.cluster_sync(code)

    def fill(self, step: Size, nbytes: int) -> tuple[Size, Address]:
        """Wait for the step's stage to be free. Gives it, and the barrier for its copies."""
        stage = self._wait_until_free(step)
        intrinsics.mbarrier_expect(self.code, self._full(stage), nbytes)
        return stage, self._full(stage)

    def wait(self, step: Size) -> Size:
        lap, stage = divide(step, self.stages)
        intrinsics.mbarrier_wait(self.code, self._full(stage), lap % 2)
        return stage

    def release(self, step: Size) -> None:
        own, barrier = self.code.thread % intrinsics.WARPGROUP, self._empty(step % self.stages)
        with self.code.when(self.cluster - 1 - own):
            if self.cluster == 1:
                intrinsics.mbarrier_arrive(self.code, barrier)
            else:
                intrinsics.mbarrier_arrive_remote(self.code, barrier, own)

    def drain(self, steps: Size) -> None:
        """A work-group must not end while others have yet to arrive at its barriers."""
        with self.code.loop(self.stages * (self.cluster > 1)) as stage:
            self._wait_until_free(steps + stage)

    def _wait_until_free(self, step: Size) -> Size:
        lap, stage = divide(step, self.stages)
        intrinsics.mbarrier_wait(self.code, self._empty(stage), (lap + 1) % 2)
        return stage

    def _full(self, stage: Size) -> Address:
        return self.code.address(self._barriers, stage)

    def _empty(self, stage: Size) -> Address:
        return self.code.address(self._barriers, self.stages + stage)


def launch(code: Builder, groups: int, consumers: int, cluster: int = 1, helpers: int = 1) -> Size:
    """`helpers` counts the groups of four warps that are no consumers."""
    threads = (consumers + helpers) * intrinsics.WARPGROUP
    return code.launch(groups, threads, RESIDENT[consumers], cluster)[0]


def take_roles(
    code: Builder,
    consumers: int,
    produce: Callable[[], None],
    consume: Callable[[Size], None],
    finish: Callable[[Size], None] | None = None,
) -> None:
    """One thread produces. The other warps that are no consumers `finish`, or else give their
    registers to the consumers. Each consumer, and each finishing thread, is told its number."""
    helpers = (code.thread.high + 1) // intrinsics.WARPGROUP - consumers
    role, own = code.thread // intrinsics.WARPGROUP, code.thread - consumers * intrinsics.WARPGROUP
    least, most = (96, 160) if finish else (40 if consumers < 3 else 32, REGISTERS[consumers])
    moves_registers = not finish or helpers > 1  # three groups have enough as they are
    with code.when(role - consumers):
        if moves_registers:
            intrinsics.set_register_limit(code, least, is_raised=False)
        with code.when(-own):
            produce()
        if finish:
            with code.when(own - intrinsics.WARP):
                finish(
                    within(own - intrinsics.WARP, helpers * intrinsics.WARPGROUP - intrinsics.WARP)
                )
    with code.otherwise():
        if moves_registers:
            intrinsics.set_register_limit(code, most, is_raised=True)
        consume(within(role, consumers))
