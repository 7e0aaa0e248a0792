"""A generated kernel: its source text and its launch geometry."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from snuggrad.core.image import Image

if TYPE_CHECKING:
    from snuggrad.loops.ir import TensorMap


@dataclass(frozen=True)
class Source:
    """All that a device needs to compile and launch a kernel."""

    name: str
    text: str
    groups: int
    threads: int
    local_bytes: int
    tensor_maps: tuple[TensorMap, ...] = ()
    axes: tuple[tuple[int, int], ...] = ()  # groups and threads along each, for users' kernels
    images: tuple[tuple[int, Image], ...] = ()  # the arguments that are images, not buffers
    is_dependent_launch: bool = False  # programmatic dependent launch
    subgroup: int = 1  # if it shuffles, the driver's subgroups must be a multiple of this

    @property
    def grid(self) -> tuple[tuple[int, int], ...]:
        return self.axes or ((self.groups, self.threads),)

    @property
    def global_size(self) -> tuple[int, ...]:
        return tuple(groups * threads for groups, threads in self.grid)

    @property
    def local_size(self) -> tuple[int, ...] | None:
        """OpenCL's. None lets the driver choose, for one thread with no local memory."""
        if self.threads == 1 and not self.local_bytes and not self.axes:
            return None
        return tuple(threads for _, threads in self.grid)
