"""Runs a program on a device: commits its memory, patches what has moved, and replays."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from snuggrad.core.activity import totals
from snuggrad.core.dtypes import DType, Number, int64
from snuggrad.core.errors import CaptureError, DeviceError
from snuggrad.core.index import Size, Var, evaluate, variables
from snuggrad.core.settings import settings
from snuggrad.engine.control import clipped, follow, has_while, runs_of
from snuggrad.engine.debug import TIMES, show_launch
from snuggrad.engine.fallback import LoadedKernels
from snuggrad.engine.faults import Marker
from snuggrad.engine.host_steps import PlacedStep, Stages, finish, take_step
from snuggrad.engine.images import ProgramImages
from snuggrad.engine.profile import recordings
from snuggrad.engine.program import Program
from snuggrad.generators.source import Source
from snuggrad.planning.plan import Home, Place
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.buffer import Borrowed, Buffer, Inputs
from snuggrad.runtime.device import Device, Launch, Loaded, Region, Replay
from snuggrad.runtime.faults import Fault, error_of

FLAGS_PER_CHECK = 1024  # after so many, a run that a bad index may have made endless is given up


def _one_to_a_word(dtypes: Sequence[DType]) -> np.dtype[Any]:
    """The layout of the parameter block: each number at the start of its own eight bytes."""
    offsets = [*range(0, 8 * len(dtypes), 8)]
    fields = {"names": [*map(str, offsets)], "formats": [dtype.numpy for dtype in dtypes]}
    return np.dtype({**fields, "offsets": offsets, "itemsize": 8 * len(dtypes)})  # type: ignore[call-overload, no-any-return]


class Binding:
    """A call's blocks are one list: inputs and outputs in use, parameters, a fault word, arenas.

    Each host step has one span of launches before it and one beside it.
    """

    def __init__(
        self,
        program: Program,
        device: Device,
        host_steps: Sequence[PlacedStep],
        marker: Marker | None,
        segments: Sequence[range] | None = None,
        offloaded: Collection[Place] = (),
        linked: Mapping[Source, Loaded] | None = None,
    ) -> None:
        """With no `marker`, the caller answers for the indices and the inputs.

        A segment of launches is replayed at once. By default, each span is one. The program's
        `copies` are in none. `linked` has the kernels, if they were compiled ahead of time.
        """
        self._marker = marker
        self.program, self.device, self._host_steps = program, device, host_steps
        cuts = (at for step in host_steps for at in (step.beside.start, step.beside.stop))
        spans = [range(*x) for x in itertools.pairwise([program.copies, *cuts, len(program.steps)])]
        self._segments = spans if segments is None else segments
        self._segment_scripts = [clipped(program.script, x) for x in self._segments]
        self._call_sizes: Mapping[Var, int] = {}
        places = {x for step in program.steps for x in step.arguments}
        places |= {x for step in host_steps for x, _, _ in step.buffers}
        self._input_slots, self._output_slots = (
            sorted(x.at for x in places if x.home is home and x not in offloaded)
            for home in (Home.INPUT, Home.OUTPUT)
        )
        in_use = [Place(Home.INPUT, x) for x in self._input_slots]
        in_use += [Place(Home.OUTPUT, x) for x in self._output_slots]
        self._numbers = {place: number for number, place in enumerate(in_use)}
        self._kernels = LoadedKernels(program.steps, device, linked)
        self._checks_indices = any(step.checks_indices for step in program.steps)
        # A program that writes state has had its indices tested before it runs.
        self._may_spin = has_while(program.script) and not program.state
        self._suspects: list[Fault] = []  # of such a run and of its inputs
        self._flags_read = 0
        self._replays: dict[range, Replay] = {}  # of each run of launches
        self._blocks: list[Block | None] = []
        self._token: object = None  # of the `Inputs` that those were taken from
        self._may_overlap = True  # whether one of those inputs was another library's
        # For each block, the run, launch, argument and offset of each use.
        self._users: dict[int, list[tuple[range, int, int, Size]]] = {}
        self._displaced: set[int] = set()  # the blocks with an offset that depends on sizes
        offsets = (x for step in program.steps for x in step.displacements.values())
        self._sizes = {symbol: -1 for x in offsets for symbol in variables(x)}  # as last bound
        arrays = (x for step in program.steps for x in step.source.tensor_maps)
        self._sizes |= {symbol: -1 for x in arrays for symbol in x.symbols}
        self._outputs = [
            (n, program.state.get(n), *output) for n, output in enumerate(program.outputs)
        ]
        self._images = ProgramImages(program, device)
        written = [Place(Home.INPUT, slot) for slot in program.state.values()]
        written += [Place(Home.OUTPUT, slot) for slot in self._output_slots]
        self._written = [*(x for x in written if x in self._numbers), *self._images.temporaries]
        dtypes = [*program.parameters, *[int64] * len(program.symbols)]
        self._has_parameters, self._words = bool(dtypes), _one_to_a_word(dtypes)

    def run(
        self,
        inputs: Sequence[Buffer],
        numbers: Sequence[Number],
        sizes: Mapping[Var, int],
        last_check: Callable[[], None] | None = None,
    ) -> list[Buffer]:
        """Needs the device's lock. Gives a buffer for each output; for state, that of its input."""
        outputs = self._commit(inputs, numbers, sizes)
        if last_check:
            last_check()
        if self._host_steps:
            return finish(outputs, self._stages(sizes))
        try:
            self._run_segment(0)
        except DeviceError as error:  # the launches before it may have written
            self._spoil([inputs[slot] for slot in self.program.state.values()], str(error))
            raise
        return outputs

    def _spoil(self, state: Sequence[Buffer], cause: str) -> None:
        """The state raises from now on."""
        if state:
            faults = self.device.faults.certain(
                f"This value was lost when a step stopped halfway ({cause}). Load a "
                "checkpoint, and set the random state if the step draws numbers."
            )
            for buffer in state:
                buffer.faults = faults

    def commit(
        self, inputs: Sequence[Buffer], numbers: Sequence[Number], sizes: Mapping[Var, int]
    ) -> tuple[list[Buffer], Stages]:
        return self._commit(inputs, numbers, sizes), self._stages(sizes)

    def _commit(
        self, inputs: Sequence[Buffer], numbers: Sequence[Number], sizes: Mapping[Var, int]
    ) -> list[Buffer]:
        program, device, self._call_sizes = self.program, self.device, sizes
        outputs: list[Buffer] = []
        token, self._token = self._token, None
        if type(inputs) is Inputs and inputs.token is token:
            changed = inputs[: inputs.arguments]
            slots = self._input_slots[: bisect.bisect_left(self._input_slots, len(changed))]
            blocks = self._blocks[: len(self._input_slots)]
            blocks[: len(slots)] = [inputs[slot].block for slot in slots]
            may_overlap = self._may_overlap or Borrowed in map(type, changed)
        else:
            blocks, may_overlap = [inputs[slot].block for slot in self._input_slots], True
        for slot, overwritten, size, dtype in self._outputs:
            if overwritten is None:
                size = size if type(size) is int else evaluate(size, sizes)
                outputs.append(self._new_output(slot, size, dtype))
            else:
                outputs.append(inputs[overwritten])
        for slot in self._output_slots:
            blocks.append(outputs[slot].block)
        if not (program.steps or self._host_steps):
            return outputs
        if self._may_spin:
            self._suspects = [fault for x in inputs if x.is_faulty() for fault in x.faults]
            self._flags_read = 0
        is_plain = device.faults.is_clean and not self._checks_indices
        word = None if is_plain else self._mark_faults(inputs, outputs)
        blocks.append(self._parameter_block(numbers, sizes) if self._has_parameters else None)
        blocks.append(word)
        if self._images:
            blocks += self._images.take(inputs)
        elif program.arenas:  # last, since taking any other memory may release them
            blocks += device.arenas(program.arenas)
        if blocks != self._blocks or (self._sizes and not self._sizes.items() <= sizes.items()):
            if may_overlap:
                self._refuse_overlaps(inputs)
            self._move_to(blocks, {symbol: sizes[symbol] for symbol in self._sizes})
        self._token = inputs.token if type(inputs) is Inputs else None
        return outputs

    def _new_output(self, slot: int, size: int, dtype: DType) -> Buffer:
        return Buffer(self.device, size, dtype)

    def _mark_faults(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Block | None:
        """Gives the word in which this run's kernels report a bad index, if they look any up."""
        marker, faults = self._marker, self.device.faults
        fault, word = None, faults.spare_word() if self._checks_indices else None
        if word and (self._may_spin or (marker and marker.is_fallible)):
            fault, word = faults.open()
            if self._may_spin:
                self._suspects.append(fault)
        if marker and not faults.is_clean:
            marker.mark(inputs, outputs, fault)
        return word

    def _stages(self, sizes: Mapping[Var, int]) -> Stages:
        self._run_span(0)
        for number, placed in enumerate(self._host_steps):
            buffers = [
                self._view(place, evaluate(size, sizes), dtype)
                for place, size, dtype in placed.buffers
            ]
            beside = functools.partial(self._run_span, 2 * number + 1)
            yield from take_step(placed.step, buffers, beside)
            self._run_span(2 * number + 2)

    def _run_span(self, number: int) -> None:
        self._run_segment(number)

    def _view(self, place: Place, size: int, dtype: DType) -> Buffer:
        return Borrowed(self.device, self._handle(place), size, dtype, None)

    def _handle(self, place: Place) -> Any:
        return self.device.within(self._block(place).handle, self._locate(place)[1])

    def _block(self, place: Place) -> Block:
        block = self._blocks[self._locate(place)[0]]
        assert block is not None
        return block

    def _run_segment(self, number: int) -> None:
        if self.device.images.held and self._blocks:
            self._images.refresh(self._block, functools.partial(self._launch, times=1))
            for block in map(self._block, self._written):
                self.device.images.overwritten(block, block.nbytes)
        follow(self._segment_scripts[number], self._call_sizes, self._launch, self._is_set)

    def _launch(self, launches: range, times: int) -> None:
        if recordings or settings().debug >= TIMES:
            for _ in range(times):
                self._run_timed(launches)
        elif times == 1:
            self._replays[launches].run()
        else:
            self._replays[launches].repeat(times)
        totals.launches += len(launches) * times

    def _is_set(self, flag: Place) -> bool:
        self._flags_read += 1
        due = () if self._flags_read % FLAGS_PER_CHECK else self._suspects
        if happened := [*filter(self.device.faults.has_happened_yet, due)]:
            raise error_of(happened)
        self.device.copy_out(Block(self._handle(flag), 1), value := np.empty(1, np.uint8))
        return bool(value[0])

    def _run_timed(self, segment: range) -> None:
        """Run each launch once, by itself, and tell those who are watching."""
        device, watching = self.device, recordings[:]
        launches = self._launches(segment, self._blocks)
        replays = [device.record([launch]) for launch in launches]
        for recording in watching:
            recording.add_memory(device)
        for step, replay in zip(self.program.steps[segment.start :], replays, strict=False):
            name, seconds = step.source.name, replay.time()
            for recording in watching:
                recording.add_kernel(device, name, seconds, bytes=step.nbytes, flops=step.flops)
            if settings().debug >= TIMES:
                show_launch(device, name, seconds, step.nbytes, step.flops)

    def _parameter_block(self, numbers: Sequence[Number], sizes: Mapping[Var, int]) -> Block:
        symbols = [x if isinstance(x, int) else sizes[x] for x in self.program.symbols]
        with np.errstate(over="ignore"):  # a float that is too large becomes infinite
            words = np.array([(*numbers, *symbols)], self._words)
        block = self.device.parameter_block(words.nbytes)
        self.device.copy_in(block, words.view(np.uint8))
        return block

    def _refuse_overlaps(self, inputs: Sequence[Buffer]) -> None:
        """Kernels write state in place, on the promise that no other input lies in its memory."""
        if written := self.program.state.values():
            borrowed = [n for n, buffer in enumerate(inputs) if type(buffer) is Borrowed]
            self._may_overlap = bool(borrowed)
            for slot in borrowed:
                others = range(len(inputs)) if slot in written else written
                if any(inputs[slot].overlaps(inputs[other]) for other in others if other != slot):
                    raise CaptureError(
                        "The function writes to a tensor whose memory another of its tensors "
                        "shares through DLPack. Pass a `.copy()` of one of them."
                    )

    def _move_to(self, blocks: list[Block | None], sizes: dict[Var, int]) -> None:
        before, self._blocks = self._blocks, []  # if this is interrupted, the next call starts over
        is_resized, self._sizes = sizes != self._sizes, sizes
        if before:
            for replay in self._replays.values() if is_resized else ():
                replay.resize(sizes)
            moved = itertools.compress(itertools.count(), map(operator.is_not, blocks, before))
            for number in {*moved, *(self._displaced if is_resized else ())}:
                if block := blocks[number]:
                    has_moved = block is not before[number]
                    for steps, launch, argument, offset in self._users.get(number, ()):
                        if has_moved or type(offset) is not int:
                            region = Region(block, evaluate(offset, sizes))
                            self._replays[steps].rebind(launch, argument, region)
        else:
            self._replays, self._users = {}, {}
            runs = [range(n, n + 1) for n in range(self.program.copies)]
            for steps in runs + [x for script in self._segment_scripts for x in runs_of(script)]:
                for launch, step in enumerate(steps):
                    for argument, (number, offset) in enumerate(self._arguments(step)):
                        user = steps, launch, argument, offset
                        self._users.setdefault(number, []).append(user)
                        if type(offset) is not int:
                            self._displaced.add(number)
                self._replays[steps] = self.device.record(self._launches(steps, blocks))
        self._blocks = blocks

    def _locate(self, place: Place) -> tuple[int, int]:
        """The number of its block, and its offset there."""
        parameters = len(self._numbers)
        match place.home:
            case Home.ARENA:
                return parameters + 2 + place.arena, place.at
            case Home.PARAMETER:
                return parameters, 8 * place.at
        return self._numbers[place], 0

    def _arguments(self, number: int) -> list[tuple[int, Size]]:
        step, fault_flag = self.program.steps[number], len(self._numbers) + 1
        places = enumerate(map(self._locate, step.arguments))
        found = [(block, at + step.displacements.get(n, 0)) for n, (block, at) in places]
        return [*found, (fault_flag, 0)] if step.checks_indices else found

    def _launches(self, segment: range, blocks: Sequence[Any]) -> list[Launch]:
        return [
            self._kernels.launch(
                self.program.steps[step].source,
                [Region(blocks[n], evaluate(at, self._sizes)) for n, at in self._arguments(step)],
                self._sizes,
            )
            for step in segment
        ]
