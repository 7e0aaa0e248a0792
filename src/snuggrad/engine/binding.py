"""Runs a program on a device: commits its memory, patches what has moved, and replays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from snuggrad.core.activity import totals
from snuggrad.core.dtypes import DType, Number, int64, uint8
from snuggrad.core.errors import CaptureError
from snuggrad.core.index import Var, evaluate
from snuggrad.core.settings import settings
from snuggrad.engine.debug import TIMES, show_launch
from snuggrad.engine.profile import recordings
from snuggrad.engine.program import Program
from snuggrad.planning.plan import Home, Place
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.buffer import Borrowed, Buffer
from snuggrad.runtime.device import Device, Launch, Region, Replay
from snuggrad.runtime.kernels import load_kernels


def _one_to_a_word(dtypes: Sequence[DType]) -> np.dtype[Any]:
    """The layout of the parameter block: each number at the start of its own eight bytes."""
    offsets = [*range(0, 8 * len(dtypes), 8)]
    fields = {"names": [*map(str, offsets)], "formats": [dtype.numpy for dtype in dtypes]}
    return np.dtype({**fields, "offsets": offsets, "itemsize": 8 * len(dtypes)})  # type: ignore[call-overload, no-any-return]


class Binding:
    """A call's blocks are one list: inputs, outputs, the parameters, the fault flag, arenas."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, self.device = program, device
        self._kernels = load_kernels(device, [step.source for step in program.steps])
        self._checks_indices = any(step.checks_indices for step in program.steps)
        self._replay: Replay | None = None
        self._blocks: list[Block | None] = []
        self._users: dict[int, list[tuple[int, int, int]]] = {}  # launch, argument, offset
        self._outputs = [
            (program.state.get(n), *output) for n, output in enumerate(program.outputs)
        ]
        images = {
            step.arguments[argument].arena: image
            for step in program.steps
            for argument, image in step.source.images
        }
        self._images = [images[arena] for arena in sorted(images)]  # they are the last arenas
        dtypes = [*program.parameters, *[int64] * len(program.symbols)]
        self._has_parameters, self._words = bool(dtypes), _one_to_a_word(dtypes)

    def run(
        self, inputs: Sequence[Buffer], numbers: Sequence[Number], sizes: Mapping[Var, int]
    ) -> list[Buffer]:
        """Needs the device's lock. Gives a buffer for each output; for state, that of its input."""
        program, device = self.program, self.device
        outputs: list[Buffer] = []
        blocks: list[Block | None] = [buffer.block for buffer in inputs]
        for overwritten, size, dtype in self._outputs:
            if overwritten is None:
                buffer = Buffer(device, size if type(size) is int else evaluate(size, sizes), dtype)
            else:
                buffer = inputs[overwritten]
            outputs.append(buffer)
            blocks.append(buffer.block)
        if not program.steps:
            return outputs
        parameters = self._parameter_block(numbers, sizes) if self._has_parameters else None
        blocks.append(parameters.block if parameters else None)
        blocks.append(device.fault_flag() if self._checks_indices else None)
        if self._images:
            sizes_of_buffers = program.arenas[: -len(self._images)]
            blocks += device.arenas_and_images(sizes_of_buffers, self._images)
        elif program.arenas:  # last, since taking any other memory may release them
            blocks += device.arenas(program.arenas)
        if blocks != self._blocks:
            self._refuse_overlaps(inputs)
            self._move_to(blocks, len(inputs))
        assert self._replay is not None
        if self._checks_indices:
            device.may_have_faulted = True
        if recordings or settings().debug >= TIMES:
            self._run_timed(self._launches(blocks, len(inputs)))
        else:
            self._replay.run()
        totals.launches += len(program.steps)
        return outputs

    def _run_timed(self, launches: Sequence[Launch]) -> None:
        """Run each launch once, by itself, and tell those who are watching."""
        device, watching = self.device, recordings[:]
        replays = [device.record([launch]) for launch in launches]
        for recording in watching:
            recording.add_memory(device)
        for step, replay in zip(self.program.steps, replays, strict=True):
            name, seconds = step.source.name, replay.time()
            for recording in watching:
                recording.add_kernel(device, name, seconds, bytes=step.nbytes, flops=step.flops)
            if settings().debug >= TIMES:
                show_launch(device, name, seconds, step.nbytes, step.flops)

    def _parameter_block(self, numbers: Sequence[Number], sizes: Mapping[Var, int]) -> Buffer:
        with np.errstate(over="ignore"):  # a float that is too large becomes infinite
            words = np.array([(*numbers, *[sizes[x] for x in self.program.symbols])], self._words)
        buffer = Buffer(self.device, words.nbytes, uint8)
        self.device.copy_in(buffer.block, words.view(np.uint8))
        return buffer

    def _refuse_overlaps(self, inputs: Sequence[Buffer]) -> None:
        """Kernels write state in place, on the promise that no other input lies in its memory."""
        if written := self.program.state.values():
            for slot in [n for n, buffer in enumerate(inputs) if type(buffer) is Borrowed]:
                others = range(len(inputs)) if slot in written else written
                if any(inputs[slot].overlaps(inputs[other]) for other in others if other != slot):
                    raise CaptureError(
                        "The function writes to a tensor whose memory another of its tensors "
                        "shares through DLPack. Pass a `.copy()` of one of them."
                    )

    def _move_to(self, blocks: list[Block | None], inputs: int) -> None:
        before, self._blocks = self._blocks, []  # if this is interrupted, the next call starts over
        if self._replay and before:
            for number, block in enumerate(blocks):
                if block and block is not before[number]:
                    for launch, argument, offset in self._users.get(number, ()):
                        self._replay.rebind(launch, argument, Region(block, offset))
        else:
            self._replay = self.device.record(self._launches(blocks, inputs))
        self._blocks = blocks

    def _launches(self, blocks: Sequence[Block | None], inputs: int) -> list[Launch]:
        parameters = inputs + len(self._outputs)

        def locate(place: Place) -> tuple[int, int]:
            match place.home:
                case Home.INPUT:
                    return place.at, 0
                case Home.OUTPUT:
                    return inputs + place.at, 0
                case Home.ARENA:
                    return parameters + 2 + place.arena, place.at
                case Home.PARAMETER:
                    return parameters, 8 * place.at

        launches: list[Launch] = []
        self._users = {}
        for step, kernel in zip(self.program.steps, self._kernels, strict=True):
            regions: list[Region] = []
            for number, offset in [
                *map(locate, step.arguments),
                *[(parameters + 1, 0)] * step.checks_indices,
            ]:
                self._users.setdefault(number, []).append((len(launches), len(regions), offset))
                block = blocks[number]
                assert block is not None
                regions.append(Region(block, offset))
            launches.append(Launch(step.source, kernel, regions))
        return launches
