"""Finds out which run of a program met an index that was out of range.

Each run that may meet one gets a word of the device's memory, which its kernels set. Nobody waits
for that word until a value that depends on the run is read.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from snuggrad.core.errors import DeviceError, IndexingError
from snuggrad.runtime.allocator import Block

if TYPE_CHECKING:
    from snuggrad.runtime.device import Device

FAULT_WORDS = 64  # when all are in use, the next run waits for the device
BAD_INDEX = "An index tensor held a value that is out of range for the axis that it indexed."


class Fault:
    """What one run may have met."""

    __slots__ = ("checks", "failure", "happened")

    def __init__(self, happened: bool | None = None, failure: str = "") -> None:
        self.happened = happened  # None until the run's word has been read
        self.failure = failure  # if it was not a bad index, what stopped the run halfway
        self.checks = ""  # those of its checks of values that fail as a bad index does


def bad_index(checks: str) -> str:
    if checks:
        return f"An index tensor was out of range, or one of these checks failed:{checks}"
    return BAD_INDEX


def error_of(faults: Collection[Fault]) -> Exception:
    failure = next((fault.failure for fault in faults if fault.failure), None)
    checks = next((fault.checks for fault in faults if fault.happened), "")
    return DeviceError(failure) if failure else IndexingError(bad_index(checks))


def merged(groups: Iterable[tuple[Fault, ...]]) -> tuple[Fault, ...]:
    """The faults of a value that is made from others, without those that did not happen."""
    faults = {fault for group in groups for fault in group if fault.happened is not False}
    return next(((fault,) for fault in faults if fault.happened), tuple(faults))


class FaultLog:
    """One for each device. Callers hold its lock."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._words: list[Block] = []
        self._pending: list[Fault] = []  # of the words from the second on
        self._has_failed = False
        self.is_clean = True  # then no buffer on the device can be faulty

    def spare_word(self) -> Block:
        """For kernels whose indices are known to be valid."""
        if not self._words:
            handle = self._device.fault_words.handle
            self._words = [Block(self._device.within(handle, 4 * n), 4) for n in range(FAULT_WORDS)]
        return self._words[0]

    def open(self) -> tuple[Fault, Block]:
        """The fault of a run that is about to start, and its word."""
        self.spare_word()
        if len(self._pending) == FAULT_WORDS - 1:
            self._collect()
        self.is_clean = False
        self._pending.append(fault := Fault())
        return fault, self._words[len(self._pending)]

    def certain(self, failure: str = "") -> tuple[Fault, ...]:
        """For a value that is known at once to be spoiled."""
        self._has_failed, self.is_clean = True, False
        return (Fault(True, failure),)

    def any_happened(self, faults: tuple[Fault, ...]) -> bool:
        if any(fault.happened is None for fault in faults):
            self._collect()
        return any(fault.happened for fault in faults)

    def has_happened_yet(self, fault: Fault) -> bool:
        """In the midst of its run, whose later kernels may still set the word."""
        if fault not in self._pending:
            return bool(fault.happened)
        return bool(self._device.read_fault_words()[1 + self._pending.index(fault)])

    def _collect(self) -> None:
        """An interrupt may stop it anywhere, and the next call then finishes the work."""
        words = self._device.read_fault_words()
        for fault, word in zip(self._pending, words[1:], strict=False):
            fault.happened = fault.happened or bool(word)
        if any(words):
            self._has_failed = True
            self._device.clear_fault_words()
        self._pending, self.is_clean = [], not self._has_failed
