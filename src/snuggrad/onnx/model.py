"""A model as a function from named tensors to named tensors, which checks what it is given."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import snuggrad as sg
from snuggrad.core.dtypes import as_dtype
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.core.index import Var
from snuggrad.core.shapes import Shape
from snuggrad.frontend.autograd import is_differentiated
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active
from snuggrad.frontend.jit.function import Jitted
from snuggrad.graph.tape import GradientError
from snuggrad.onnx.bounds import Bounds
from snuggrad.onnx.containers import Lengths, lengths_of, tensors_in
from snuggrad.onnx.limits import check_size
from snuggrad.onnx.stages import jit_by_position
from snuggrad.onnx.values import Port

if TYPE_CHECKING:
    from snuggrad.export.layout import Layout
    from snuggrad.frontend.jit.export import Entry

Data = Callable[[], list[sg.Tensor]]  # gives the inputs of a plan, if it needs their values


class Form(NamedTuple):
    """What chooses the program for a call's inputs."""

    lengths: Lengths  # of the sequences among them
    shapes: list[Shape]  # in terms of symbols
    sizes: dict[Var, int]  # the value of each symbol


class Model:
    """An ONNX model, from `load`. `inputs` and `outputs` give each one's `shape` and `dtype`."""

    def __init__(
        self,
        function: Callable[..., list[sg.Tensor]],
        inputs: dict[str, Port],
        outputs: dict[str, Port],
        device: str,
        dims: Mapping[str, int],
        memory: int | float | str | None,
        tune: float | None,
    ) -> None:
        self.inputs, self.outputs, self.device = inputs, outputs, device
        self._function, self._options = function, {"memory": memory, "tune": tune}
        self._dims: dict[Any, sg.Dim] = {x: sg.Dim(x, min=1, max=most) for x, most in dims.items()}
        self._bounds = Bounds(dict(dims))

    @property
    def dims(self) -> dict[str, int]:
        """The bound of each dynamic size, with those that calls and plans have come across."""
        return dict(self._bounds.in_use)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Inputs are tensors or NumPy arrays, in the order of `inputs` or by name.

        A sequence is a list of those, and an empty optional is None.
        """
        given, form = self._checked(args, kwargs)
        if active.differentiated and active.is_recording:
            _refuse_gradients(given)
        with sg.config(device=self.device), sg.no_grad():
            results = self._run(self._tensors(given), form)
        return dict(zip(self.outputs, results, strict=True))

    def plan(self, /, *args: Any, **kwargs: Any) -> sg.Plan:
        """The kernels and memory of a call, as under `jit`. A `Spec` may stand for an input."""
        target = None if "target" in self.inputs else kwargs.pop("target", None)
        given, form = self._checked(args, kwargs)
        specs = [sg.Spec(x.shape, as_dtype(x.dtype), self.device) for x in given]
        has_data = self.device != "meta" and not any(isinstance(x, sg.Spec) for x in given)
        with sg.config(device=self.device), sg.no_grad():
            data = functools.partial(self._tensors, given) if has_data else None
            return self._plan(specs, form, target, data)

    def export(self, folder: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Write the model as a C library, as under `jit`. The sizes in `dims` stay dynamic."""
        target = None if "target" in self.inputs else kwargs.pop("target", None)
        self._export(folder, args, kwargs, target)

    def _export(
        self, folder: str | os.PathLike[str], args: Any, kwargs: dict[str, Any], target: Any
    ) -> Layout:
        from snuggrad.frontend.jit.export import export

        if any(x.is_sequence or x.is_optional for x in (self.inputs | self.outputs).values()):
            raise InputError("An export takes and gives tensors, not sequences or optionals.")
        given, form = self._checked(args, kwargs)
        specs = [sg.Spec(x.shape, as_dtype(x.dtype), self.device) for x in given]
        with sg.config(device=self.device), sg.no_grad():
            entry = self._entry(specs, form)
        leaves = [((name,), x) for name, (_, x) in zip(self.inputs, entry.leaves, strict=False)]
        returned = pytree.flatten(dict(zip(self.outputs, entry.returned[0], strict=True)))
        named = dataclasses.replace(
            entry, positional=(*self.inputs,), leaves=leaves, returned=returned
        )
        return export(folder, [named], target)

    def _entry(self, specs: list[sg.Spec], form: Form) -> Entry:
        return self._jitted._entry("run", specs, {})

    def _run(self, tensors: list[sg.Tensor], form: Form) -> list[Any]:
        return self._jitted(*tensors)

    def _plan(self, specs: list[sg.Spec], form: Form, target: Any, data: Data | None) -> sg.Plan:
        return self._jitted.plan(*specs, target=target)

    @functools.cached_property
    def _jitted(self) -> Jitted[..., list[sg.Tensor]]:
        axes = [
            {axis: self._dims[n] for axis, n in enumerate(port.shape or ()) if n in self._dims}
            for port in self.inputs.values()
        ]
        return jit_by_position(self._function, axes, self._options)

    def _tensors(self, given: list[Any]) -> list[sg.Tensor]:
        """One tensor may be given for two inputs, whose axes have different names."""
        tensors = [sg.asarray(x) for x in given]
        is_distinct = len(set(map(id, tensors))) == len(tensors)
        return tensors if is_distinct else [x.copy() for x in tensors]

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Form]:
        """The input tensors in order, and their form."""
        known = f"The model's inputs are: {', '.join(self.inputs) or 'none'}."
        given = dict(zip(self.inputs, args, strict=False))
        if len(args) > len(self.inputs):
            raise InputError(f"{len(args)} inputs are too many. {known}")
        for name in kwargs:
            if name in given or name not in self.inputs:
                fault = "is given twice" if name in given else "is not an input"
                raise InputError(f"{name!r} {fault}. {known}")
        given |= kwargs
        if absent := [
            name for name, x in self.inputs.items() if not (name in given or x.is_optional)
        ]:
            raise InputError(f"No value is given for {', '.join(absent)}. {known}")
        sizes: dict[str, int] = {}
        lengths, tensors = lengths_of(self.inputs, given), list(tensors_in(self.inputs, given))
        for name, port, x in tensors:
            self._check(name, port, x, sizes)
        # A size of 0, as of a KV cache at the first step, is fixed in a program of its own.
        symbols = {name: self._dims[name].symbol for name, size in sizes.items() if size}
        shapes = [
            tuple(
                symbols[label] + 0 if label in symbols else size
                for label, size in zip(port.shape or x.shape, x.shape, strict=True)
            )
            if symbols and not active.capture
            else x.shape
            for _, port, x in tensors
        ]
        values = {symbol: sizes[name] for name, symbol in symbols.items()}
        return [x for *_, x in tensors], Form(lengths, shapes, values)

    def _check(self, name: str, port: Port, x: Any, sizes: dict[str, int]) -> None:
        if not isinstance(x, sg.Tensor | sg.Spec | np.ndarray | np.generic):
            raise DTypeError(f"{name} must be a tensor or an array, not {type(x).__name__}.")
        is_right = x.dtype is port.dtype or x.dtype is port.dtype.numpy  # str is slow
        if not is_right and str(x.dtype) != port.dtype.name:
            raise DTypeError(f"{name} must be {port.dtype}, not {x.dtype}.")
        if isinstance(x, sg.Tensor) and x.device != self.device:
            raise InputError(f"{name} is on {x.device}, but the model is on {self.device}.")
        check_size(name, x.shape)
        if port.shape is None:
            return
        pairs = list(zip(port.shape, x.shape, strict=False))
        if len(x.shape) != len(port.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
            raise ShapeError(f"{name} must have the shape {port.shape}, not {tuple(x.shape)}.")
        # Exporters reuse a name for sizes that differ, so only a bound makes it one size.
        for label, size in pairs:
            if isinstance(label, str) and label in self._dims and isinstance(size, int):
                if size > (most := self._dims[label].max):
                    raise ShapeError(f"{label} is {size} in {name}, but goes from 0 to {most}.")
                if sizes.setdefault(label, size) != size:
                    raise ShapeError(f"{label} is {size} in {name}, but {sizes[label]} elsewhere.")


def _refuse_gradients(inputs: list[Any]) -> None:
    if any(isinstance(x, sg.Tensor) and is_differentiated(x) for x in inputs):
        raise GradientError(
            "An ONNX model has no gradient, but `sg.grad` is differentiating one of its inputs. "
            "Pass x.detach() if the model's result is meant as a constant."
        )
