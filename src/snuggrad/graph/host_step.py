"""What the host does between a program's kernels: a transfer or a collective."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self


class HostStep(abc.ABC):
    """Steps keep their order, and are never dropped, merged, repeated or split.

    One step at a time is in flight on a device. Steps that do the same must compare equal.
    """

    in_place: ClassVar[bool] = False  # whether the result may be given the first operand's memory
    is_blocking: ClassVar[bool] = False  # whether `start` does all the work, so nothing overlaps it
    # Whether it gives some rows of its first operand, for a lookup by its second to read instead.
    fetches_rows: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """What a plan lists among its kernels."""

    @abc.abstractmethod
    def start(self, operands: Sequence[Any], result: Any) -> Callable[[], object]:
        """Start filling the buffer `result`, and return a function that waits for completion.

        The kernels that write the operands, and those that last used the result's memory, may
        still be in the device's queue. Until the wait, other kernels run but leave these buffers
        alone. What is queued after it must see the result. Neither may allocate on the device.
        """


class PureStep(HostStep):
    """A step with one operand, whose result is a vector that depends on nothing else here.

    Until a capture ends, it may be dropped, repeated, moved and joined with others
    (`graph/buckets.py`). From then on it is a step like any other.
    """

    is_fetch: bool  # its result is larger than its operand, and is better made again than kept
    bucket_bytes: int  # the most that a joined step moves
    stream: Hashable  # only steps with the same are joined

    @abc.abstractmethod
    def joined(self, others: Sequence[Self]) -> Self:
        """One step with the operands of all, whose result is theirs one after another."""
