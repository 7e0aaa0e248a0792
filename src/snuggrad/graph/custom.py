"""The custom call: opaque work of which only the reads and writes are known."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from snuggrad.core.dtypes import DType
from snuggrad.graph.host_step import HostStep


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


@dataclass(frozen=True, slots=True)
class Custom:
    """One of the outputs of a launch. The others have the same kernel and inputs.

    A host step has one output. Its first input is the step that it follows, and is not read.
    """

    kernel: UserKernel | HostStep
    output: int
