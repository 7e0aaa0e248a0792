"""What an export holds, as plain data. The C text and the manifest are both printed from it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from snuggrad.core.dtypes import DType
from snuggrad.core.index import Size, Var
from snuggrad.core.shapes import Shape
from snuggrad.engine.program import Program
from snuggrad.generators.source import Source
from snuggrad.planning.plan import Place
from snuggrad.runtime.cpu.compiler import Processor

Route = tuple[str | int, ...]  # the name of an argument, and the keys that lead into it


def route_of(keys: Iterable[Any]) -> Route:
    return tuple(x if type(x) is int else str(x) for x in keys)


@dataclass(frozen=True)
class Port:
    """A tensor that a call takes or gives."""

    route: Route
    shape: Shape
    dtype: DType
    place: Place

    @property
    def nbytes(self) -> Size:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Result:
    """In what a function returns: the tensor that is this one of its results."""

    number: int


@dataclass(frozen=True)
class Stored:
    """A weight, or state. All functions of an export share these."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    is_state: bool
    offset: int  # in the weights file; 0 for state that starts as zeros

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Function:
    """Its program's inputs are `arguments`, and then `stored`."""

    name: str
    positional: tuple[str, ...]  # the names of those parameters in Python
    arguments: tuple[Port, ...]
    integers: tuple[tuple[Route, Size], ...]  # the dynamic ones
    constants: tuple[tuple[Route, str], ...]  # the repr of each that is compiled in, or of None
    stored: tuple[int | None, ...]  # None for an input that nothing reads
    results: tuple[Port, ...]
    returned: Any  # tuples, lists and dicts of `Result`, sizes and plain values
    sizes: tuple[tuple[Var, int], ...]  # each symbol, and its value in the example
    requirements: tuple[tuple[Size, str], ...]  # the message for each size that is negative
    numbers: tuple[int, ...]  # the bits of the program's parameters
    program: Program
    index_test: Program | None  # of a program that writes state; its output is 0 if all is well
    bad_index: str  # the message; empty if no index can be out of range

    @property
    def programs(self) -> list[Program]:
        return [self.index_test, self.program] if self.index_test else [self.program]

    @property
    def reports_faults(self) -> bool:
        return bool(self.bad_index) and not self.index_test

    def writes(self, argument: Port) -> bool:
        return argument.place.at in self.program.state.values()


@dataclass(frozen=True)
class Cpu:
    processor: Processor
    threads: int


@dataclass(frozen=True)
class OpenCl:
    device: str  # its name
    has_exact_half: bool = False


@dataclass(frozen=True)
class Generation:
    """The limits of a language model, whose functions are `prefill`, `decode` and `logits`."""

    vocabulary: int
    context: int
    chunk: int  # tokens of one call of `prefill`
    page: int
    stop_tokens: tuple[int, ...]
    longrope_switch: int  # a sequence that grows past it is read again; 0 for most models


@dataclass(frozen=True)
class Weights:
    nbytes: int
    checksum: int


@dataclass(frozen=True)
class Bundle:
    name: str  # a C identifier, which starts every name in the header
    platform: Cpu | OpenCl
    functions: tuple[Function, ...]
    stored: tuple[Stored, ...]
    weights: Weights
    generation: Generation | None

    @property
    def programs(self) -> Iterator[Program]:
        return (program for function in self.functions for program in function.programs)

    @functools.cached_property
    def kernels(self) -> dict[Source, int]:
        """The number of each."""
        sources = dict.fromkeys(step.source for x in self.programs for step in x.steps)
        return {source: number for number, source in enumerate(sources)}

    def symbol(self, kernel: Source) -> str:
        """Its name in the object file."""
        return f"{self.name}_kernel_{self.kernels[kernel]}"
