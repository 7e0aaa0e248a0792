"""Where a program's host steps stand among its kernels, and how one is taken."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import DeviceError, OutOfMemoryError
from snuggrad.core.index import Size
from snuggrad.engine.profile import recordings
from snuggrad.fusion.kernel import OnHost
from snuggrad.graph.host_step import HostStep
from snuggrad.planning.plan import MemoryPlan, Place
from snuggrad.runtime.buffer import Buffer

# A run that pauses around each host step, so that the programs of several devices can take turns.
Stages = Generator[None, None, None]
PAUSES = 3  # for each step


@dataclass(frozen=True)
class PlacedStep:
    step: HostStep
    buffers: tuple[tuple[Place, Size, DType], ...]  # the operands, and then the result
    beside: range  # the kernels that run while it is in flight


def without_host_steps(plan: MemoryPlan) -> tuple[MemoryPlan, list[PlacedStep]]:
    """The plan of the kernels alone, and the steps that cut them into segments."""
    kernels, steps = [], list[PlacedStep]()
    for call in plan.calls:
        anchor = call.kernel.anchor
        if not isinstance(anchor, OnHost):
            kernels.append(call)
        elif anchor.is_wait:
            steps[-1] = replace(steps[-1], beside=range(steps[-1].beside.start, len(kernels)))
        else:
            nodes = [*(call.reads[n] for n in anchor.arguments), *call.writes]
            buffers = tuple((plan.places[x], x.size, x.dtype) for x in nodes)
            steps.append(PlacedStep(anchor.step, buffers, range(len(kernels), 0)))
    return replace(plan, calls=tuple(kernels)), steps


def finish(outputs: list[Buffer], stages: Stages) -> list[Buffer]:
    with contextlib.closing(stages):
        for _ in stages:
            pass
    return outputs


@contextlib.contextmanager
def under_way(name: str) -> Iterator[None]:
    """An OutOfMemoryError would tell the caller that nothing has run, so that it tries again."""
    try:
        yield
    except OutOfMemoryError as error:
        raise DeviceError(f"{name} failed in the middle of a program: {error}") from error


def take_step(step: HostStep, buffers: Sequence[Buffer], meanwhile: Callable[[], None]) -> Stages:
    """However the run ends, the step is waited for, since its memory is about to be reused."""
    yield
    began = time.perf_counter()
    with under_way(step.name):
        wait = step.start(buffers[:-1], buffers[-1])
        try:
            yield
            meanwhile()
            yield
        finally:
            wait()
    for recording in recordings[:]:
        recording.add_host_step(buffers[-1].device, step.name, time.perf_counter() - began)
