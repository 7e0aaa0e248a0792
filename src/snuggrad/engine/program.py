"""A program: launches and the places of their arguments, as plain data with no addresses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from snuggrad.core.dtypes import DType
from snuggrad.core.index import Size, Var
from snuggrad.engine.control import Script
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.source import Source
from snuggrad.planning.plan import Place


@dataclass(frozen=True)
class LaunchStep:
    source: Source
    kernel: Kernel | None  # from which a smaller source is made, should the driver refuse this one
    arguments: tuple[Place, ...]
    displacements: Mapping[int, Size]  # the bytes by which some arguments lie past their place
    checks_indices: bool  # then the device's fault flag is one more argument
    flops: int = 0
    nbytes: int = 0  # read and written; like `flops`, with sizes at their bounds


@dataclass(frozen=True)
class Program:
    steps: tuple[LaunchStep, ...]
    script: Script  # which of the steps repeat, and which depend on a flag
    outputs: tuple[tuple[Size, DType], ...]
    state: Mapping[int, int]
    parameters: tuple[DType, ...]  # in the parameter block, the symbols follow them
    symbols: tuple[Var | int, ...]  # a skew is known already
    arenas: tuple[int, ...]  # the bytes of each; none if there are no temporaries
    copies: int = 0  # the first steps, which fill images from inputs and run only when due

    @property
    def arena_bytes(self) -> int:
        return sum(self.arenas)
