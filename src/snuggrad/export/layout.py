"""Gives every place of a bundle's programs a block of an instance, and every launch a number."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from snuggrad.core.image import Image
from snuggrad.core.index import Size, high
from snuggrad.engine.program import Program
from snuggrad.export.bundle import Bundle, Cpu, Function
from snuggrad.export.weights import ALIGNMENT, aligned
from snuggrad.planning.plan import Home, Place
from snuggrad.runtime.cpu.pool import board_bytes

PARAMETERS, FAULT = 0, 1  # the first blocks


class Kind(enum.Enum):
    WEIGHT = enum.auto()
    STATE = enum.auto()
    TEMPORARY = enum.auto()
    IMAGE = enum.auto()
    ARGUMENT = enum.auto()  # on a CPU the caller's own memory, and otherwise a copy of it


@dataclass
class Block:
    kind: Kind
    nbytes: int
    stored_at: int = 0  # in the weights file
    image: Image | None = None
    at: int = 0  # in the arena. The state comes first, in the layout that callers read and write.


@dataclass
class Placed:
    """One program."""

    first_step: int
    blocks: dict[Place, int] = field(default_factory=dict)  # an arena's is that of its start
    shifts: dict[Size, int] = field(default_factory=lambda: {0: 0})  # offsets that vary, numbered
    constant_copies: set[int] = field(default_factory=set)  # of weights, which run once

    def locate(self, place: Place) -> tuple[int, int]:
        """The block, and the offset there."""
        match place.home:
            case Home.PARAMETER:
                return PARAMETERS, 8 * place.at
            case Home.ARENA:
                return self.blocks[place._replace(at=0)], place.at
        return self.blocks[place], 0


class Layout:
    """Calls never overlap, so all programs share their arenas."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.blocks = [Block(Kind.TEMPORARY, 8), Block(Kind.TEMPORARY, 4)]
        self.steps: list[tuple[int, int]] = []  # the kernel, and the first of its arguments
        self.arguments: list[tuple[int, int, int]] = []  # the block, the shift and the offset
        self._numbers: dict[Hashable, int] = {}
        for number, x in enumerate(bundle.stored):
            self._block(
                number, Block(Kind.STATE if x.is_state else Kind.WEIGHT, x.nbytes, x.offset)
            )
        self.placed = {id(x): self._place(f, x) for f in bundle.functions for x in f.programs}
        self.state_bytes = self._pack(Kind.STATE, 0)
        self.block_bytes = self._pack(Kind.TEMPORARY, self.state_bytes)
        self.threads = self.scratch_bytes = 0
        if isinstance(bundle.platform, Cpu):
            self.threads = bundle.platform.threads
            self.scratch_bytes = aligned(max((x.local_bytes for x in bundle.kernels), default=0))
        # A bound on the C struct and its tables, which a static assertion there checks.
        tables = 8 * len(self.blocks) + 16 * len(self.arguments) + 32 * len(self.steps)
        tables += 4 * bundle.generation.context if bundle.generation else 0
        tables += 8 * len(bundle.kernels) + 64 * self.threads + board_bytes(self.threads)
        self.instance_bytes = aligned(2048 + tables)

    @property
    def arena_bytes(self) -> int:
        """Of the host, with room to align its start."""
        own = self.block_bytes + self.threads * self.scratch_bytes if self.threads else 0
        return ALIGNMENT + self.instance_bytes + own

    @property
    def device_bytes(self) -> int:
        return sum(x.nbytes for x in self.blocks)

    @property
    def read_in_place_bytes(self) -> int:
        """The start of the weights file that a CPU's kernels read. The rest is copied."""
        ends = (x.stored_at + x.nbytes for x in self.blocks if x.kind is Kind.WEIGHT)
        return max(ends, default=0) if self.threads else 0

    def state_offset(self, stored: int) -> int:
        return self.blocks[self._numbers[stored]].at

    def _pack(self, kind: Kind, end: int) -> int:
        for block in self.blocks:
            if block.kind is kind:
                block.at, end = end, end + aligned(block.nbytes)
        return end

    def _block(self, key: Hashable, block: Block) -> int:
        if (number := self._numbers.setdefault(key, len(self.blocks))) == len(self.blocks):
            self.blocks.append(block)
        self.blocks[number].nbytes = max(self.blocks[number].nbytes, block.nbytes)
        return number

    def _place(self, function: Function, program: Program) -> Placed:
        placed = Placed(len(self.steps))
        for x in function.arguments:
            block = Block(Kind.ARGUMENT, high(x.nbytes))
            placed.blocks[x.place] = self._block((function.name, x.place), block)
        for slot, stored in enumerate(function.stored, len(function.arguments)):
            if stored is not None:
                placed.blocks[Place(Home.INPUT, slot)] = self._numbers[stored]
        given = {x.place for x in function.results} if program is function.program else set()
        for slot, (size, dtype) in enumerate(program.outputs):
            place = Place(Home.OUTPUT, slot)
            if slot in program.state:
                placed.blocks[place] = placed.blocks[Place(Home.INPUT, program.state[slot])]
            else:
                kind = Kind.ARGUMENT if place in given else Kind.TEMPORARY
                block = Block(kind, high(size) * dtype.itemsize)
                placed.blocks[place] = self._block((id(program), place), block)
        self._place_arenas(program, placed)
        words = len(program.parameters) + len(program.symbols)
        self.blocks[PARAMETERS].nbytes = max(self.blocks[PARAMETERS].nbytes, 8 * words)
        for step in program.steps:
            self.steps.append((self.bundle.kernels[step.source], len(self.arguments)))
            for number, (block_number, at) in enumerate(map(placed.locate, step.arguments)):
                shift = step.displacements.get(number, 0)
                if isinstance(shift, int):
                    at, shift = at + shift, 0
                own = placed.shifts.setdefault(shift, len(placed.shifts))
                self.arguments.append((block_number, own, at))
            if step.checks_indices:
                self.arguments.append((FAULT, 0, 0))
        return placed

    def _place_arenas(self, program: Program, placed: Placed) -> None:
        """Images are arenas too. Programs share a copy of weights that one kernel makes for all."""
        images = {
            x.arguments[n].arena: image for x in program.steps for n, image in x.source.images
        }
        contents: dict[int, Hashable] = {}
        for number, step in enumerate(program.steps[: program.copies]):
            read = tuple(placed.blocks[x] for x in step.arguments if x.home is Home.INPUT)
            if all(self.blocks[x].kind is Kind.WEIGHT for x in read):
                placed.constant_copies.add(number)
                for at, place in enumerate(step.arguments[len(read) :]):
                    contents[place.arena] = step.source, read, tuple(step.displacements.items()), at
        repeats = Counter[Hashable]()
        for arena, nbytes in enumerate(program.arenas):
            repeats[key := (image := images.get(arena), contents.get(arena))] += 1
            block = Block(Kind.IMAGE if image else Kind.TEMPORARY, nbytes, image=image)
            placed.blocks[Place(Home.ARENA, 0, arena)] = self._block((key, repeats[key]), block)
