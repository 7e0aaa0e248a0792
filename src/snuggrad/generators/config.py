"""The base of all families: a config of tunable knobs, with its neighbours in the search space."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

from snuggrad.core.errors import CompileError
from snuggrad.core.index import Size, Var, high, within
from snuggrad.core.target import Target
from snuggrad.fusion.inspect import kernel_name
from snuggrad.fusion.kernel import Kernel, Load
from snuggrad.fusion.layout import runs_along
from snuggrad.generators.frame import Frame
from snuggrad.loops.builder import Builder


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << n for n in range(least.bit_length() - 1, most.bit_length()))


C = TypeVar("C", bound="Config")
TASKS = powers_of_two(1, 1024)
CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Config(abc.ABC):
    """One way to build a kernel. A subclass is a family, and its fields are the family's knobs."""

    CHOICES: ClassVar[Mapping[str, Sequence[Any]]]  # for each knob, its values in order
    # Exports hold the names of families and knobs, so one that is renamed lists what it was called.
    FORMER_NAMES: ClassVar[tuple[str, ...]] = ()
    FORMER_KNOBS: ClassVar[Mapping[str, str]] = {}  # from each former name to the present one
    # Small work-groups that start early crowd onto the first cores to fall idle. That ruins the
    # families whose time is arithmetic.
    ALLOWS_DEPENDENT_LAUNCH: ClassVar[bool] = True

    @classmethod
    @abc.abstractmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool: ...

    @classmethod
    @abc.abstractmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        """A legal config that is good without any search."""

    @abc.abstractmethod
    def fits(self, kernel: Kernel, target: Target) -> bool:
        """Whether these knobs are compatible, and within the target's limits."""

    @abc.abstractmethod
    def build(self, frame: Frame) -> None: ...

    def is_legal(self, kernel: Kernel, target: Target) -> bool:
        is_offered = all(getattr(self, knob) in values for knob, values in self.CHOICES.items())
        return is_offered and self.applies(kernel, target) and self.fits(kernel, target)

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[Self]:
        """For each knob and direction, the nearest legal config."""
        for knob, values in self.CHOICES.items():
            at = values.index(getattr(self, knob))
            for further in (values[at + 1 :], values[:at][::-1]):
                moved = (dataclasses.replace(self, **{knob: value}) for value in further)
                if nearest := next((c for c in moved if c.fits(kernel, target)), None):
                    yield nearest

    def variants(self, kernel: Kernel, target: Target) -> Iterator[Self]:
        """Every legal config that differs in just one knob."""
        for knob, values in self.CHOICES.items():
            changed = (dataclasses.replace(self, **{knob: value}) for value in values)
            yield from (c for c in changed if c != self and c.fits(kernel, target))


def first_fitting(configs: Iterable[C], kernel: Kernel, target: Target) -> C:
    for config in configs:
        if config.fits(kernel, target):
            return config
    raise CompileError(
        f"{kernel_name(kernel)} has no config for work-groups of {target.max_threads} threads "
        f"with {target.local_bytes} bytes of local memory."
    )


def round_up_power(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def round_down_power(size: int) -> int:
    return 1 << max(size, 1).bit_length() - 1


def length_of(axis: Var) -> int:
    return max(axis.high + 1, 1)


def is_contiguous(loads: Sequence[Load], axis: Var) -> bool:
    return any(runs_along(load.offset, axis) for load in loads)


def natural_lanes(kernel: Kernel, target: Target, axis: Var) -> int:
    """The vector width to use along `axis`.

    A CPU fills a register with the widest value, and a GPU loads 16 bytes of the largest operand.
    """
    if target.capabilities.has_native_vectors:
        floats = [value.dtype.itemsize for value in kernel.values if value.dtype.is_float]
        itemsize = max([4, *(floats or [x.dtype.itemsize for x in kernel.operands])])
    else:
        largest = max(high(x.size) for x in kernel.operands)
        itemsize = max([2, *(x.dtype.itemsize for x in kernel.operands if high(x.size) == largest)])
    return min(target.vector_bytes // itemsize, round_up_power(length_of(axis)))


def natural_tasks(work: int, target: Target) -> int:
    """Several tasks for each core, to balance the load, unless the work is tiny."""
    if target.cores == 1 or not target.capabilities.uses_thread_pool:
        return 1
    return min(round_down_power(work // 16384), round_up_power(4 * target.cores), TASKS[-1])


@contextlib.contextmanager
def spread(code: Builder, items: Size, tasks: int) -> Iterator[Size]:
    """A parallel loop on a thread pool: the items are divided evenly among the tasks."""
    tasks = max(min(tasks, high(items)), 1)
    task, _ = code.launch(tasks)
    with code.loop(start=task * items // tasks, stop=(task + 1) * items // tasks) as item:
        yield within(item, items)


def unless_idle(code: Builder, room: Size) -> contextlib.AbstractContextManager[None]:
    """Skip a work-group that a dynamic size leaves without work: one whose `room` is negative.

    This only saves time, so a back end that does not allow conditional barriers does without.
    """
    return (
        code.when(room)
        if code.target.capabilities.allows_conditional_barriers
        else contextlib.nullcontext()
    )
