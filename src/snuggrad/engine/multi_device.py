"""Runs the parts of a program that spans devices, in turns that their host steps set."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from snuggrad.core.dtypes import Number
from snuggrad.core.errors import DeviceError
from snuggrad.core.index import Var
from snuggrad.engine.executable import Staged
from snuggrad.engine.host_steps import PAUSES, Stages, finish, under_way
from snuggrad.engine.partition import Part
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.host import HostDevice, MetaDevice
from snuggrad.runtime.registry import get_device


class MultiDevice:
    def __init__(self, parts: Sequence[Part], executables: Sequence[Staged]) -> None:
        self._parts, self._executables = parts, executables
        self._devices = [get_device(part.device) for part in parts]
        if any(part.turns for part in parts) and MetaDevice in map(type, self._devices):
            raise DeviceError("A function that moves tensors to or from meta can only be planned.")
        # The CPU computes on this thread, so every other device is given its work first.
        self._order = sorted(
            range(len(parts)), key=lambda n: isinstance(self._devices[n], HostDevice)
        )
        turns: defaultdict[int, list[int]] = defaultdict(list)
        for number in self._order:
            for turn in parts[number].turns:
                turns[turn].append(number)
        self._order += [n for turn in sorted(turns) for n in turns[turn] * PAUSES]

    def run(
        self,
        inputs: Sequence[Buffer],
        numbers: Sequence[Number],
        sizes: Mapping[Var, int],
        last_check: Callable[[], None] | None = None,
    ) -> list[Buffer]:
        """Needs the lock of every device. All of them commit their memory before any starts."""
        outputs: dict[int, Buffer] = {}
        runs, held = list[Stages](), []
        with contextlib.ExitStack() as stack:
            for part, executable in zip(self._parts, self._executables, strict=True):
                buffers, stages = executable.commit(inputs, numbers, sizes)
                held.append(buffers)  # one of which is only for the order of host steps
                outputs.update(zip(part.outputs, buffers, strict=False))
                runs.append(stack.enter_context(contextlib.closing(stages)))
            if last_check:
                last_check()
            with under_way("A device"):
                for number in self._order:
                    next(runs[number], None)
                for stages in runs:  # with the host steps that concern one device alone
                    finish([], stages)
        return [outputs[slot] for slot in range(len(outputs))]
