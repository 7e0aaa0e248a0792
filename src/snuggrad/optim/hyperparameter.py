"""A number that programs read when they run, so that changing it compiles and captures nothing."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from snuggrad.core.dtypes import DType, float32, float64
from snuggrad.core.errors import CaptureError, InputError
from snuggrad.frontend.base.context import active, switched
from snuggrad.frontend.base.handle import device_outside_jit, point_at, value_of, write_later
from snuggrad.frontend.base.operands import as_number, filled
from snuggrad.frontend.ops.creation import asarray
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph.node import Node
from snuggrad.runtime.registry import get_device


class Hyperparameter:
    """It is a float64 where the device has one, since `1 - beta` loses digits in float32."""

    def __init__(self, value: float, device: str | None) -> None:
        if active.capture:
            raise CaptureError(
                "An optimizer, a schedule or a scaler cannot be made inside jit, since a replay "
                "would not start it afresh. Make it before the call."
            )
        self.tensor = _uploaded(0.0, device)
        self._was_nonzero = [False]
        self._copies: dict[str, tuple[Node, Tensor]] = {}  # each with the value that it is of
        self.set(value)

    def get(self) -> Any:
        """A Python number or, under `jit`, a tensor."""
        if active.capture:
            return self.tensor.copy()
        node, value = self._known
        return value if node() is value_of(self.tensor) else self.tensor.item()

    def set(self, value: float | Tensor) -> None:
        tensor = self.tensor
        if isinstance(value, Tensor) and value.size == 1:
            value = asarray(value.reshape(()), dtype=tensor.dtype, device=tensor.device)
            write_later(tensor, value_of(value))
        elif (number := as_number(value)) is None:
            raise InputError(f"A hyperparameter must be a single number, not {value!r}.")
        elif active.capture:
            point_at(tensor, filled(number, (), tensor.dtype, tensor.device))
        else:
            point_at(tensor, value_of(_uploaded(number, tensor.device)))
            self._known = weakref.ref(value_of(tensor)), number  # which spares reading it back
        self._was_nonzero[0] |= isinstance(value, Tensor) or bool(value)

    def follow(self, device: str) -> Tensor:
        """The tensor that holds the number, moved to `device` for good if it is elsewhere."""
        if device_outside_jit(self.tensor) != device:
            with switched(capture=None):
                value = self.get()
                point_at(self.tensor, value_of(_uploaded(0.0, device)))
                self.set(value)
        return self.tensor

    def on(self, device: str) -> Tensor:
        """The number, to be read on `device`. One copy serves all readers there."""
        source = value_of(self.tensor)
        if source.device == device:
            return self.tensor
        known, copy = self._copies.get(device, (None, self.tensor))
        if known is not source:
            copy = asarray(self.tensor, dtype=_precise(device), device=device)
            self._copies[device] = source, copy
        return copy

    def is_in_use(self) -> bool:
        """Whether it has ever been anything but zero. A capture that asks is made again if so."""
        if active.capture:
            active.capture.watch(self._was_nonzero, "a hyperparameter that was zero")
        return self._was_nonzero[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Hyperparameter, (self.get(), self.tensor.device)


def _precise(device: str | None) -> DType:
    return float64 if get_device(device).target.has_float64 else float32


def _uploaded(value: float, device: str | None) -> Tensor:
    return asarray(np.array(value, _precise(device).numpy), device=device)
