"""`sg.kernel`: runs OpenCL C or CUDA C that a user wrote, on tensors."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from snuggrad.core.dtypes import as_dtype
from snuggrad.core.errors import CaptureError, DeviceError, DTypeError, InputError, ShapeError
from snuggrad.engine import realize as engine
from snuggrad.engine.profile import Recording, recordings
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import Handle, node_of, wrap
from snuggrad.frontend.base.operands import filled
from snuggrad.frontend.base.spec import Spec
from snuggrad.generators.source import Source
from snuggrad.generators.user_kernel import alone, entry_name
from snuggrad.graph.custom import Custom, Role, UserKernel
from snuggrad.graph.node import Node
from snuggrad.graph.tape import Cut, Tracked, detached
from snuggrad.runtime.kernels import load_kernels
from snuggrad.runtime.registry import get_device

Sizes = int | Sequence[int]
NO_GRADIENT = Cut("A kernel from sg.kernel has no gradient. Pass it `x.detach()`.")


class Kernel:
    """A kernel from `sg.kernel`."""

    def __init__(self, source: str, name: str, device: str | None) -> None:
        self._source, self._name, self._device = source, name, get_device(device)
        if self._device.target.capabilities.user_kernel_language is None:
            raise DeviceError(f"sg.kernel needs an opencl or cuda device, not {self._device.name}.")
        if not isinstance(source, str) or not isinstance(name, str):
            raise DTypeError("sg.kernel takes the source and the kernel's name as strings.")
        if not re.fullmatch(r"[A-Za-z_]\w*", name) or not re.search(rf"\b{name}\b", source):
            raise InputError(f"The source has no kernel named {name!r}.")
        check = Source(entry_name(name), alone(name, source, self._device.target), 1, 1, 0)
        load_kernels(self._device, [check])

    def __call__(self, *arguments: Any, threads: Sizes, group: Sizes | None = None) -> Any:
        """Launch `threads` in all, along up to three axes, in work-groups of the shape `group`.

        Each argument is a tensor that the kernel reads, a NumPy scalar, or a `Spec` for a tensor
        that it writes. Gives that tensor, or a tuple if there are several.
        """
        user, inputs = self._describe(arguments, threads, group)
        values = tuple(map(detached, inputs))
        nodes = [
            Node(Custom(user, number), values, shape, dtype, self._device.name)
            for number, (shape, dtype) in enumerate(user.outputs)
        ]
        if not active.capture:
            # A lazy fill would reach the kernel as one number, and lazy outputs as a launch each.
            engine.realize([detached(node_of(x)) for x in arguments if isinstance(x, Handle)])
            engine.realize(nodes)
        is_tracked = values != inputs
        results = [
            wrap(Tracked(x, NO_GRADIENT) if is_tracked and x.dtype.is_float else x) for x in nodes
        ]
        return results[0] if len(results) == 1 else tuple(results)

    def time(self, *arguments: Any, threads: Sizes, group: Sizes | None = None) -> float:
        """Launch it as a call does, and give the seconds that the device took."""
        if active.capture:
            raise CaptureError(
                "A kernel cannot be timed inside jit. Use sg.profile around the call."
            )
        with self._device.lock:
            recordings.append(recording := Recording())
            try:
                self(*arguments, threads=threads, group=group)
            finally:
                recordings.remove(recording)
        ours = [event for event in recording.events if event["name"] == entry_name(self._name)]
        return 1e-6 * float(ours[-1]["dur"])

    def _describe(
        self, arguments: Sequence[Any], threads: Sizes, group: Sizes | None
    ) -> tuple[UserKernel, tuple[Node, ...]]:
        roles, inputs, outputs, samples, device = [], [], [], [], self._device.name
        for position, x in enumerate(arguments):
            what = f"Argument {position} of {self._name}"
            if isinstance(x, Spec | Handle):
                if get_device(x.device or device) is not self._device:
                    raise DeviceError(f"{what} is on {x.device}, but the kernel is on {device}.")
                if not all(type(size) is int and size for size in x.shape):
                    raise ShapeError(f"{what} must be neither empty nor dynamic, as {x.shape} is.")
            if isinstance(x, Spec):
                roles.append(Role.WRITE)
                outputs.append((tuple(x.shape), x.dtype))
            elif isinstance(x, Handle):
                roles.append(Role.READ)
                inputs.append(node_of(x))
            elif isinstance(x, np.integer | np.float32 | np.float64):
                roles.append(Role.NUMBER)
                inputs.append(filled(x.item(), (), dtype := as_dtype(x.dtype), device))
                samples.append(dtype.encode(x.item()))
            else:
                raise DTypeError(
                    f"{what} is a {type(x).__name__}. Pass a tensor, an sg.Spec for an output, or "
                    "a typed number: a NumPy integer, np.float32 or np.float64."
                )
        if not outputs:
            raise InputError(f"{self._name} has no output. Pass an sg.Spec in the place of each.")
        grid = self._grid(threads, group)
        user = UserKernel(self._name, self._source, (*roles,), (*outputs,), *grid, (*samples,))
        return user, tuple(inputs)

    def _grid(
        self, threads: Sizes, group: Sizes | None
    ) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        total = _sizes(threads, "threads")
        if group is None:
            return total, None
        each = _sizes(group, "group")
        if len(each) != len(total) or any(map(operator.mod, total, each)):
            raise InputError(f"group {each} must divide threads {total} along each axis.")
        if math.prod(each) > (most := self._device.max_group):
            raise InputError(
                f"group {each} is too large: {self._device.name} allows {most} threads."
            )
        if any(map(operator.gt, each, sizes := self._device.max_group_sizes)):
            raise InputError(
                f"group {each} is too large: along its axes, {self._device.name} allows {sizes}."
            )
        return total, each


def _sizes(value: Any, name: str) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(sizes) <= 3 or not all(
        isinstance(n, int | np.integer) and n > 0 for n in sizes
    ):
        raise InputError(f"{name} must be one to three fixed, positive integers, not {value!r}.")
    return tuple(map(int, sizes))


def kernel(source: str, name: str, device: str | None = None) -> Kernel:
    """Build the kernel `name` from OpenCL C or CUDA C, whichever `device` takes."""
    return Kernel(source, name, device)
