"""The interface that a back end implements, and the state that all back ends share."""

from __future__ import annotations

import abc
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.errors import CompileError, DeviceError, OutOfMemoryError
from snuggrad.core.image import Image
from snuggrad.core.index import Var
from snuggrad.core.settings import bytes_variable
from snuggrad.core.target import Target
from snuggrad.core.units import format_bytes
from snuggrad.generators.source import Source
from snuggrad.runtime.allocator import Allocator, Block
from snuggrad.runtime.faults import FAULT_WORDS, FaultLog
from snuggrad.runtime.images import ImagePool, Original

T = TypeVar("T")
Bytes = NDArray[np.uint8]
MIN_PARAMETER_BYTES = 4096


class NoDevice(DeviceError):
    """A back end is not installed, or this machine has no device of its kind."""


class KernelRefused(CompileError, DeviceError):
    """A driver would not build or launch a kernel. It may take a smaller one."""


class Region(NamedTuple):
    block: Block
    offset: int


@dataclass(eq=False)
class Loaded:
    """A kernel that can be launched for as long as this object lives."""

    handle: Any
    binary: Callable[[], bytes]  # some drivers take longer for this than to compile


@dataclass(frozen=True)
class Launch:
    source: Source
    loaded: Loaded
    arguments: Sequence[Region]
    # Given a source that the driver would not launch, it gives another, or raises the refusal.
    smaller: Callable[[Source, KernelRefused], tuple[Source, Loaded]] | None = None
    sizes: Mapping[Var, int] = field(default_factory=dict)  # of the symbols in its tensor maps


class Replay(abc.ABC):
    """Launches that are bound to their memory, ready to run any number of times."""

    @abc.abstractmethod
    def run(self) -> None:
        """Put them in the device's queue."""

    def repeat(self, times: int) -> None:
        """Put them in the queue this many times, as the steps of a loop."""
        for _ in range(times):
            self.run()

    @abc.abstractmethod
    def rebind(self, launch: int, argument: int, region: Region) -> None:
        """Move one argument. Runs that are already in the queue keep the old one."""

    def resize(self, sizes: Mapping[Var, int]) -> None:  # noqa: B027
        """Change the launches' `sizes`. Runs that are already in the queue keep the old ones."""

    @abc.abstractmethod
    def time(self) -> float:
        """Run, wait, and give the seconds that the device took."""


class Device(abc.ABC):
    """One queue, in which copies and launches happen in order. Callers hold `lock`."""

    compiles_in_parallel = True
    dlpack: tuple[int, int] | None = None  # DLPack's kind and number, where handles are addresses

    def __init__(self, name: str, target: Target, compiler: str) -> None:
        self.name, self._target = name, target
        self.compiler = compiler  # everything other than the source that affects a binary
        self.lock = threading.RLock()
        limit = bytes_variable("memory_limit")
        self.allocator = Allocator(
            name, self, target.memory_bytes if limit is None else limit, target.alignment
        )
        self.allocator.set_cache_limit(bytes_variable("memory_cache_limit"))
        self.faults = FaultLog(self)
        self._arenas: list[Block] = []
        self.images = ImagePool(self)
        self._parameters: Block | None = None

    @property
    def target(self) -> Target:
        return self._target

    @property
    def max_group(self) -> int:
        """The device's largest work-group. The target's limit is one that any kernel can use."""
        return self._target.max_threads

    @property
    def max_group_sizes(self) -> tuple[int, ...]:
        """The most threads of a work-group along each of three axes."""
        return (self.max_group,) * 3

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A handle to new memory. Raises MemoryError if the driver has none. Needs no lock."""

    @abc.abstractmethod
    def free(self, handle: Any) -> None:
        """Release memory, once the queue is done with it. Needs no lock."""

    def available_bytes(self) -> int | None:
        """What the driver has left for all programs together, if it says. Needs no lock."""
        return None

    def stranded_bytes(self) -> int:
        """Freed bytes on pages that the driver must keep for other allocations."""
        return 0

    def allocate_image(self, image: Image, nbytes: int) -> Any:
        """Like `allocate`. Only a device whose target has images is asked."""
        raise DeviceError(f"{self.name} has no images.")

    def copy_image(self, block: Block, data: NDArray[Any], is_upload: bool) -> None:
        """A blocking copy of a whole image, to or from elements in its own format."""
        raise DeviceError(f"{self.name} has no images.")

    def within(self, handle: Any, offset: int) -> Any:
        """A handle to the same memory from `offset` on. The default treats handles as addresses."""
        return handle + offset

    def locate(self, handle: Any) -> tuple[Any, int]:
        """The address space of a handle, and its offset in that space."""
        return None, handle

    @abc.abstractmethod
    def copy_in(self, block: Block, data: Bytes) -> None:
        """The caller may change `data` as soon as this returns."""

    @abc.abstractmethod
    def copy_out(self, block: Block, data: Bytes) -> None:
        """Wait for the queue, and fill `data`."""

    @abc.abstractmethod
    def copy(self, destination: Block, source: Block, nbytes: int) -> None: ...

    @abc.abstractmethod
    def compile(self, source: Source) -> Loaded:
        """Raises CompileError. Needs no lock."""

    @abc.abstractmethod
    def load(self, source: Source, binary: bytes) -> Loaded:
        """The kernel for a binary that an earlier `compile` gave. Raises CompileError."""

    @abc.abstractmethod
    def record(self, launches: Sequence[Launch]) -> Replay: ...

    @abc.abstractmethod
    def synchronize(self) -> None: ...

    def check_limits(self, source: Source, loaded: Loaded) -> None:  # noqa: B027
        """Raises KernelRefused if the driver allows this kernel less than its launch needs."""

    def assembly(self, source: Source) -> str:
        """The kernel's assembly, for debugging."""
        return f"The driver of {self.name} does not show its assembly."

    def copy_from_peer(self, destination: Block, peer: Device, source: Block, nbytes: int) -> bool:
        """Copy from another device, if the driver can do that without the host."""
        return False

    def mark(self) -> Callable[[], object]:
        """Record an event. Any thread may call the result to wait for the work queued so far."""
        return self.synchronize

    def copy_aside(self, block: Block, data: Bytes, is_upload: bool) -> None:
        """A blocking copy, on a separate stream if the driver has one.

        Several helper threads may call it at once.
        """
        (self.copy_in if is_upload else self.copy_out)(block, data)

    def allocate_pinned(self, nbytes: int) -> Bytes:
        """Host memory that this device copies at the bus's full rate. Raises MemoryError."""
        return np.empty(nbytes, np.uint8)

    def stream(self) -> int | None:
        """The queue's DLPack stream number, on devices where other libraries have streams too."""
        return None

    def hand_over(self, stream: int | None) -> None:
        """Make another library's queue wait for the work that is in this one."""
        self.synchronize()

    def wait_for_all(self) -> None:
        """Wait for the work of every library on this device. Needs no lock."""
        self.synchronize()

    def take(self, nbytes: int) -> Block:
        """Allocate a block, which `allocator.give_back` frees. Needs no lock."""
        if nbytes > self._target.max_buffer_bytes:
            raise self._too_large(nbytes)
        try:
            return self.allocator.take(nbytes)
        except OutOfMemoryError:
            if not self.arena_bytes:
                raise
        with self.lock:
            self.release_arenas()
            return self.allocator.take(nbytes)

    def arenas(self, sizes: Sequence[int]) -> list[Block]:
        """The memory for temporaries that all programs share. Any later `take` may release it."""
        held = self._arenas
        if len(held) >= len(sizes) and all(map(_holds, held, sizes)):
            return held[: len(sizes)]
        if max(sizes) > self._target.max_buffer_bytes:
            raise self._too_large(max(sizes))
        self._release_buffers()
        try:
            for nbytes in sizes:
                self._arenas.append(self.allocator.take_exact(nbytes))
        except OutOfMemoryError:
            had_images = bool(self.images.held)
            self.release_arenas()
            if not had_images:
                raise
            return self.arenas(sizes)
        return self._arenas[:]

    def arenas_and_images(
        self, sizes: Sequence[int], images: Sequence[tuple[Image, Original | None]]
    ) -> list[Block]:
        """Like `arenas`, followed by images."""
        try:
            return self.arenas(sizes) + self.images.take(images)
        except OutOfMemoryError:
            self.release_arenas()
        return self.arenas(sizes) + self.images.take(images)

    @property
    def arena_bytes(self) -> int:
        return sum(arena.nbytes for arena in self._arenas) + self.images.nbytes

    def release_arenas(self) -> None:
        with self.lock:
            self._release_buffers()
            self.images.release()

    def _release_buffers(self) -> None:
        while self._arenas:
            self.allocator.discard(self._arenas.pop())

    def _too_large(self, nbytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{self.name} cannot give {format_bytes(nbytes)} in one piece: its largest "
            f"buffer is {format_bytes(self._target.max_buffer_bytes)}."
        )

    def parameter_block(self, nbytes: int) -> Block:
        """The buffer for each call's scalar arguments, written in queue order.

        Its address is fixed, so no launch needs patching. Like the driver's own memory for kernel
        arguments, it is not counted.
        """
        if self._parameters is None or self._parameters.nbytes < nbytes:
            nbytes = max(1 << (nbytes - 1).bit_length(), MIN_PARAMETER_BYTES)
            with self.allocator.lock:
                try:
                    smaller, handle = self._parameters, self.allocate(nbytes)
                except MemoryError:
                    raise OutOfMemoryError(f"The driver of {self.name} has no memory.") from None
                self._parameters = Block(handle, nbytes)
                if smaller:
                    self.free(smaller.handle)
        return self._parameters

    @functools.cached_property
    def fault_words(self) -> Block:
        """Where kernels report an index that is out of range. See `runtime/faults.py`."""
        block = self.take(4 * FAULT_WORDS)
        self.copy_in(block, np.zeros(4 * FAULT_WORDS, np.uint8))
        return block

    def read_fault_words(self) -> list[int]:
        """Waits for the queue."""
        self.copy_out(self.fault_words, data := np.empty(4 * FAULT_WORDS, np.uint8))
        words: list[int] = data.view(np.int32).tolist()
        return words

    def clear_fault_words(self) -> None:
        self.copy_in(self.fault_words, np.zeros(4 * FAULT_WORDS, np.uint8))

    @property
    def is_usable(self) -> bool:
        return not isinstance(self.lock, _Refusal)

    def fork_locks(self) -> list[Any]:
        """What a fork must hold, so that the child finds this device between two pieces of work."""
        return [self.lock, self.allocator.lock]

    def after_fork(self) -> None:
        """Called in the child, where only the forking thread survives."""
        self.lock, self.allocator.lock = threading.RLock(), threading.Lock()

    def refuse(self, event: str) -> None:
        """Make every later use raise."""
        self.lock = self.allocator.lock = _Refusal(self.name, event)  # type: ignore[assignment]


def while_locked(devices: Sequence[Device], work: Callable[[], T]) -> T:
    """Run `work` with the lock of each device. All callers take them in one order."""
    if len(devices) == 1:
        with devices[0].lock:
            return work()
    if not devices:
        return work()
    first, *others = sorted(devices, key=id)
    with first.lock:
        return while_locked(others, work)


def _holds(block: Block, nbytes: int) -> bool:
    return block.nbytes >= nbytes


class DriverDevice(Device):
    """A device behind a driver, whose state does not survive a fork."""

    def fork_locks(self) -> list[Any]:
        return []

    def after_fork(self) -> None:
        self.refuse("a fork")


@dataclass(frozen=True)
class _Refusal:
    name: str
    event: str

    def __enter__(self) -> None:
        raise DeviceError(
            f"{self.name} cannot be used after {self.event}. Start processes with 'spawn'."
        )

    def __exit__(self, *error: object) -> None: ...

    def acquire(self, blocking: bool) -> bool:
        return False
