"""The custom call: opaque work of which only the reads and writes are known."""

from __future__ import annotations

import abc
import enum
from dataclasses import dataclass, field

from snuggrad.core.dtypes import DType
from snuggrad.core.shapes import Shape
from snuggrad.graph.host_step import HostStep

Type = tuple[Shape, DType]


class Role(enum.Enum):
    READ = enum.auto()  # a pointer to the next input
    NUMBER = enum.auto()  # the one element of the next input
    WRITE = enum.auto()  # a pointer to the next output


@dataclass(frozen=True)
class UserKernel:
    """One launch of the function `name` in `text`."""

    name: str
    text: str = field(repr=False)
    roles: tuple[Role, ...]  # of its parameters
    outputs: tuple[tuple[tuple[int, ...], DType], ...]
    threads: tuple[int, ...]  # in all, along each of up to three axes
    group: tuple[int, ...] | None  # None leaves it to a search
    # The bits of the numbers in one call. Only that search uses them, so other values reuse it.
    samples: tuple[int, ...] = field(compare=False, repr=False)


class Region(abc.ABC):
    """A loop or a branch. `graph/regions.py` has the kinds."""

    @property
    @abc.abstractmethod
    def outputs(self) -> tuple[Type, ...]: ...

    @property
    @abc.abstractmethod
    def needs(self) -> tuple[int, ...]:
        """For each output, a bit for each operand that it depends on."""

    @property
    def is_deterministic(self) -> bool:
        """Whether it is known to give the same again, so that it may be recomputed."""
        return False

    def can_donate(self, operand: int, output: int) -> bool:
        """Whether the output may be given the memory of that operand."""
        return False


@dataclass(frozen=True, slots=True)
class Custom:
    """One of the outputs of a launch or a region. The others have the same kernel and inputs.

    A host step has one output. Its first input is the step that it follows, and is not read.
    """

    kernel: UserKernel | HostStep | Region
    output: int
