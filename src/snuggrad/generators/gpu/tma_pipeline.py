"""What the Hopper families share: TMA tiles, a multi-stage pipeline, and warp specialisation."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping

from snuggrad.core.dtypes import uint64
from snuggrad.core.index import Size, Var, divide, high, minimum, substitute, within
from snuggrad.core.shapes import Shape, unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.im2col import RUN, Patches, patches_of
from snuggrad.fusion.kernel import Contraction, Kernel, Load, Ref
from snuggrad.fusion.layout import Layout, Span
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu.mma_tiles import STAGING_BYTES, plain_layout
from snuggrad.loops import intrinsics
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Address, TensorMap

BOX = RUN  # 16-bit floats in the 128 bytes that TMA swizzles

# By the number of consumer warpgroups: the work-groups resident on an SM, and the registers of a
# consumer's thread.
RESIDENT = {1: 2, 2: 1, 3: 1}
REGISTERS = {1: 216, 2: 232, 3: 160}


def has_room(tile_bytes: int, consumers: int, target: Target, is_staged: bool = True) -> bool:
    """Whether local memory is enough. The driver reserves a kilobyte for each work-group.

    The target's limit already allows for one such kilobyte.
    """
    nbytes = tile_bytes + (4 * consumers * STAGING_BYTES if is_staged else 0) + 256 + 1024
    return RESIDENT[consumers] * nbytes <= target.local_bytes + 1024


class Tile(abc.ABC):
    """A tile that TMA fills, contiguous along `inner`, with `copies` stages.

    Allocate tiles before other local memory, since they must be aligned to a kilobyte. With
    `multicast`, each of that many work-groups in a cluster fetches some of the rows for all.
    """

    def __init__(
        self,
        frame: Frame,
        ref: Ref,
        sizes: Mapping[Var, int],
        inner: Var,
        copies: int,
        multicast: int,
    ) -> None:
        load = frame.kernel.values[ref]
        assert isinstance(load, Load)
        self.code, self.source, self.inner = frame.code, frame.operands[load.operand], inner
        (self.outer,) = sizes.keys() - {inner}
        self.lines, self.width, self.multicast = sizes[self.outer], sizes[inner], multicast
        self.box = BOX, self.lines // multicast
        self.nbytes = self.lines * self.width * load.dtype.itemsize
        self.fetched_bytes: Size = self.nbytes
        self.memory = self.code.local(load.dtype, copies * self.lines * self.width)

    @abc.abstractmethod
    def _locate(self, corner: Mapping[Var, Size]) -> tuple[TensorMap, Shape, Shape]:
        """For the box at `corner`: its tensor map, its coordinates, and its im2col offsets."""

    def fetch(self, copy: Size, corner: Mapping[Var, Size], barrier: Address) -> None:
        line = self.code.group % self.multicast * self.box[1]
        for along in range(0, self.width, BOX):
            moved = {self.inner: corner[self.inner] + along, self.outer: corner[self.outer] + line}
            array, at, taps = self._locate({**corner, **moved})
            to = self._address(copy, line, along)
            intrinsics.tma_load(self.code, to, array, at, barrier, taps, self.multicast)

    def descriptor(
        self, copy: Size, k_axis: Var, k: int, other: Size = 0
    ) -> intrinsics.MatrixDescriptor:
        """A `wgmma` operand of 16 elements along `k_axis`. `other` is a multiple of 64."""
        is_transposed = k_axis is self.outer
        address = self._address(copy, *((k, other) if is_transposed else (other, k)))
        return intrinsics.MatrixDescriptor(address, is_transposed, 2 * self.lines * BOX)

    def _address(self, copy: Size, line: Size, along: Size) -> Address:
        box, rest = divide(along, BOX)
        return self.code.address(
            self.memory, ((copy * self.width // BOX + box) * self.lines + line) * BOX + rest
        )


class BoxTile(Tile):
    """A tile of a plain load.

    TMA writes zeros for a line past the end, which takes four times as long as to copy one. So a
    short matrix gets a smaller box, if its lines lie along an axis whose results are `masked`.
    """

    def __init__(
        self,
        frame: Frame,
        ref: Ref,
        sizes: Mapping[Var, int],
        copies: int,
        multicast: int = 1,
        masked: Var | None = None,
    ) -> None:
        layout = box_layout(frame.kernel, ref, *sizes)
        assert layout
        super().__init__(frame, ref, sizes, layout.inner, copies, multicast)
        self.layout = layout
        box: Shape = self.box
        if masked is self.outer and layout.spans[masked] == Span(masked.extent) and multicast == 1:
            box = BOX, minimum(self.lines, masked.extent)
            self.fetched_bytes = self.nbytes // self.lines * box[1]
        self.array = self.code.tensor_map(
            self.source,
            layout.start,
            (
                layout.spans[self.inner].size,
                layout.spans[self.outer].size,
                *(high(x) + 1 for x, _ in layout.batches),
            ),
            (layout.pitch, *(stride for _, stride in layout.batches)),
            (*box, *[1] * len(layout.batches)),
        )

    def _locate(self, corner: Mapping[Var, Size]) -> tuple[TensorMap, Shape, Shape]:
        batches = [substitute(part, corner) for part, _ in self.layout.batches]
        axes, spans = (self.inner, self.outer), self.layout.spans
        at = [substitute(axis + spans[axis].shift, corner) for axis in axes]
        return self.array, (*at, *batches), ()


class PatchTile(Tile):
    """A tile of a convolution's windows, which TMA gathers and pads in im2col mode."""

    def __init__(
        self, frame: Frame, ref: Ref, sizes: Mapping[Var, int], copies: int, multicast: int
    ) -> None:
        patches = patches_in(frame.kernel, ref, *sizes)
        assert patches
        super().__init__(frame, ref, sizes, patches.k, copies, multicast)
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
        k = unflatten(corner[patches.k], tuple(digit.extent for digit in patches.digits))
        digits = dict(zip(patches.digits, k, strict=True))
        taps = tuple(digits[slide.tap] * slide.dilation if slide.tap else 0 for slide in slides)
        return self.image, (k[-1], *starts[::-1], image), taps[::-1]


def box_layout(kernel: Kernel, ref: Ref, first: Var, second: Var) -> Layout | None:
    return plain_layout(kernel, ref, first, second, may_mask=True)


def patches_in(kernel: Kernel, ref: Ref, first: Var, second: Var) -> Patches | None:
    return patches_of(kernel.values[ref], kernel.anchor_as(Contraction).batch, first, second)


class Ring:
    """A producer-consumer pipeline: a ring of stages, each with a full and an empty mbarrier.

    One thread fills the stages in order, and `consumers` warpgroups read and release each. Steps
    are numbered from the start of the kernel, and step `n` uses stage `n % stages`. In a `cluster`,
    a stage is free once all its work-groups have released it.
    """

    def __init__(
        self, code: Builder, stages: int, consumers: int, cluster: int = 1, producers: int = 1
    ) -> None:
        self.code, self.stages, self.cluster = code, stages, cluster
        self._barriers = code.local(uint64, 2 * stages)
        with code.when(-code.thread):
            for stage in range(stages):
                intrinsics.mbarrier_init(code, self._full(stage), producers)
                intrinsics.mbarrier_init(code, self._empty(stage), consumers * cluster)
            intrinsics.fence_async_proxy(code)
        if cluster == 1:
            code.barrier()
        else:
            intrinsics.cluster_sync(code)

    def fill(self, step: Size, nbytes: Size) -> tuple[Size, Address]:
        """Wait for the step's stage to be free. Returns it, and the mbarrier for its copies."""
        stage = self._wait_until_free(step)
        intrinsics.mbarrier_expect(self.code, self._full(stage), nbytes)
        return stage, self._full(stage)

    def wait(self, step: Size) -> Size:
        phase, stage = divide(step, self.stages)
        intrinsics.mbarrier_wait(self.code, self._full(stage), phase % 2)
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
        with self.code.loop(self.stages if self.cluster > 1 else 0) as stage:
            self._wait_until_free(steps + stage)

    def _wait_until_free(self, step: Size) -> Size:
        phase, stage = divide(step, self.stages)
        intrinsics.mbarrier_wait(self.code, self._empty(stage), (phase + 1) % 2)
        return stage

    def _full(self, stage: Size) -> Address:
        return self.code.address(self._barriers, stage)

    def _empty(self, stage: Size) -> Address:
        return self.code.address(self._barriers, self.stages + stage)


def launch(code: Builder, groups: int, consumers: int, cluster: int = 1, helpers: int = 1) -> Size:
    """`helpers` counts the warpgroups that are not consumers."""
    threads = (consumers + helpers) * intrinsics.WARPGROUP
    return code.launch(groups, threads, RESIDENT[consumers], cluster)[0]


def specialize_warps(
    code: Builder,
    consumers: int,
    produce: Callable[[], None],
    consume: Callable[[Size], None],
    finish: Callable[[Size], None] | None = None,
    producers: int = 1,
) -> None:
    """Warp specialisation: producer threads, consumer warpgroups, and perhaps epilogue warps.

    The other warps of the producer's warpgroups run `finish`, or else give their registers to the
    consumers. Each consumer, and each epilogue thread, is passed its number.
    """
    helpers = (code.thread.high + 1) // intrinsics.WARPGROUP - consumers
    role, own = code.thread // intrinsics.WARPGROUP, code.thread - consumers * intrinsics.WARPGROUP
    least, most = (96, 160) if finish else (40 if consumers < 3 else 32, REGISTERS[consumers])
    moves_registers = not finish or helpers == 2  # three or five warpgroups share them evenly
    with code.when(role - consumers):
        if moves_registers:
            intrinsics.set_register_limit(code, least, is_raised=False)
        with code.when(producers - 1 - own):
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
