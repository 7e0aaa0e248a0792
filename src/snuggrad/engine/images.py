"""A program's OpenCL images, of which some hold copies of its inputs from call to call."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from snuggrad.engine.program import Program
from snuggrad.planning.plan import Home, Place
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device
from snuggrad.runtime.images import Original


class ProgramImages:
    """Each of a program's `copies` is skipped while its images hold what it would write."""

    def __init__(self, program: Program, device: Device) -> None:
        self._device, self._copies = device, program.steps[: program.copies]
        images = {x.arguments[n]: image for x in program.steps for n, image in x.source.images}
        self._images = dict(sorted(images.items(), key=lambda pair: pair[0].arena))
        self._buffers = program.arenas[: len(program.arenas) - len(images)]  # images come last
        self._originals: dict[Place, Original] = {}  # in this call
        copied = {x for step in self._copies for x in step.arguments}
        self.temporaries = [x for x in images if x not in copied]

    def __bool__(self) -> bool:
        return bool(self._images)

    def take(self, inputs: Sequence[Buffer]) -> list[Block]:
        """All the program's arenas."""
        repeats = Counter[Hashable]()  # two products may each have a copy of one input
        for step in self._copies:
            read = [inputs[x.at] for x in step.arguments if x.home is Home.INPUT]
            sources = tuple(map(weakref.ref, read)), tuple(x.block for x in read)
            for place in step.arguments[len(read) :]:
                repeats[key := (sources, step.source)] += 1
                self._originals[place] = Original(*sources, (step.source, repeats[key]))
        wanted = [(image, self._originals.get(place)) for place, image in self._images.items()]
        return self._device.arenas_and_images(self._buffers, wanted)

    def refresh(self, block_of: Callable[[Place], Block], launch: Callable[[range], None]) -> None:
        """Launch the copies that are out of date."""
        pool = self._device.images
        for number, step in enumerate(self._copies):
            made = {block_of(x): self._originals[x] for x in step.arguments if x in self._images}
            if not all(map(pool.holds, made, made.values())):
                for block in made:
                    pool.overwritten(block, block.nbytes)
                launch(range(number, number + 1))
                for block, original in made.items():
                    pool.filled(block, original)
