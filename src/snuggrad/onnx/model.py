"""`load`, and the model that it gives: a function from named tensors to named tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

import snuggrad as sg
from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.core.index import Var
from snuggrad.core.lru import Lru
from snuggrad.core.settings import offload_or_setting
from snuggrad.core.shapes import Shape
from snuggrad.core.target import Target
from snuggrad.core.tiers import OffloadArgument
from snuggrad.frontend.autograd import is_differentiated
from snuggrad.frontend.base.context import active
from snuggrad.graph.tape import GradientError
from snuggrad.onnx.bounds import Bounds
from snuggrad.onnx.containers import Lengths, flattened, lengths_of, tensors_in
from snuggrad.onnx.file import read_model
from snuggrad.onnx.folding import fold, pruned
from snuggrad.onnx.graph import OLDEST_OPSET, OnnxGraph, Reader, opset_of
from snuggrad.onnx.interpreter import run_graph
from snuggrad.onnx.limits import check_inlining, check_size
from snuggrad.onnx.quantized_graph import with_integer_products
from snuggrad.onnx.rules.control import keeping_sizes
from snuggrad.onnx.stages import MAX_VARIANTS, Source, Stages
from snuggrad.onnx.upgrade import upgraded
from snuggrad.onnx.values import Port, ValuesNeeded, as_tensor
from snuggrad.onnx.weights import place
from snuggrad.runtime.registry import get_device


class Model:
    """An ONNX model, from `load`. `inputs` and `outputs` give each one's `shape` and `dtype`."""

    def __init__(
        self,
        source: Source,
        inputs: dict[str, Port],
        outputs: dict[str, Port],
        device: str,
        dims: Mapping[str, int],
    ) -> None:
        self.inputs, self.outputs, self.device = inputs, outputs, device
        self._dims = {name: sg.Dim(name, min=1, max=most) for name, most in dims.items()}
        self._source, self._bounds = source, Bounds(dict(dims))
        self._stages: Lru[Lengths, Stages] = Lru(MAX_VARIANTS)

    @property
    def dims(self) -> dict[str, int]:
        """The bound of each dynamic size, with those that calls and plans have come across."""
        return dict(self._bounds.in_use)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Inputs are tensors or NumPy arrays, in the order of `inputs` or by name.

        A sequence is a list of those, and an empty optional is None.
        """
        given, lengths, shapes, sizes = self._checked(args, kwargs)
        if active.differentiated and active.is_recording:
            _refuse_gradients(given)
        with sg.config(device=self.device), sg.no_grad():
            tensors = self._tensors(given)
            if active.capture:
                results = self._function(lengths, tensors)
            else:
                results = self._stages_for(lengths).run(tensors, shapes, sizes)
        return dict(zip(self.outputs, results, strict=True))

    def plan(self, /, *args: Any, **kwargs: Any) -> sg.Plan:
        """The kernels and memory of a call, as under `jit`. A `Spec` may stand for an input."""
        target = None if "target" in self.inputs else kwargs.pop("target", None)
        given, lengths, shapes, sizes = self._checked(args, kwargs)
        specs = [sg.Spec(x.shape, as_dtype(x.dtype), self.device) for x in given]
        has_data = self.device != "meta" and not any(isinstance(x, sg.Spec) for x in given)
        with sg.config(device=self.device), sg.no_grad():
            data = functools.partial(self._tensors, given) if has_data else None
            return self._stages_for(lengths).plan(specs, shapes, sizes, target, data)

    def _stages_for(self, lengths: Lengths) -> Stages:
        if stages := self._stages.get(lengths):
            return stages
        source = dataclasses.replace(self._source, graph=flattened(self._source.graph, lengths))
        return self._stages.put(lengths, Stages(source, self._bounds))

    def _tensors(self, given: list[Any]) -> list[sg.Tensor]:
        """One tensor may be given for two inputs, whose axes have different names."""
        tensors = [sg.asarray(x) for x in given]
        is_distinct = len(set(map(id, tensors))) == len(tensors)
        return tensors if is_distinct else [x.copy() for x in tensors]

    def _function(self, lengths: Lengths, inputs: list[sg.Tensor]) -> list[Any]:
        """The whole graph at once, as a part of another function."""
        with sg.autocast(enabled=False):  # the file says each value's dtype
            source, graph = self._source, flattened(self._source.graph, lengths)
            with contextlib.suppress(ValuesNeeded):
                return source.finished(run_graph(graph, {}, source.half, *inputs))
            with keeping_sizes():  # there are no stages here, to read a size that a loop computes
                return source.finished(run_graph(graph, {}, source.half, *inputs))

    def _checked(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], Lengths, list[Shape], dict[Var, int]]:
        """The input tensors in order, their shapes in terms of symbols, and the values of those."""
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
        return [x for *_, x in tensors], lengths, shapes, values

    def _check(self, name: str, port: Port, x: Any, sizes: dict[str, int]) -> None:
        if not isinstance(x, sg.Tensor | sg.Spec | np.ndarray | np.generic):
            raise DTypeError(f"{name} must be a tensor or an array, not {type(x).__name__}.")
        if x.dtype is not port.dtype and str(x.dtype) != port.dtype.name:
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


def load(
    model: str | os.PathLike[str] | onnx.ModelProto,
    *,
    device: str | None = None,
    dims: Mapping[str, int] | None = None,
    dtype: DType | None = None,
    memory: int | float | str | None = None,
    tune: float | None = None,
    offload: OffloadArgument = None,
) -> Model:
    """Read a model from a file, or from an `onnx.ModelProto`.

    One program serves all sizes up to the bounds in `dims`, such as `{"batch": 8}`; any other named
    size takes a program for each value. `dims` may also bound a size that the model computes, by
    the name of its value. With a 16-bit `dtype`, matrix products and convolutions use it, and their
    weights are kept in it. `memory`, `tune` and `offload` are those of `jit`.
    """
    return load_for(None, model, device, dims or {}, dtype, memory, tune, offload)


def load_for(
    target: Target | None,
    model: str | os.PathLike[str] | onnx.ModelProto,
    device: str | None,
    dims: Mapping[str, int],
    dtype: DType | None,
    memory: int | float | str | None = None,
    tune: float | None = None,
    offload: OffloadArgument = None,
) -> Model:
    """`load`, with the weights laid out for `target`, so that a model on `meta` can plan for it."""
    half = None if dtype is None or as_dtype(dtype) is sg.float32 else as_dtype(dtype)
    if half and not half.is_half:
        raise DTypeError(f"dtype may be float32, float16 or bfloat16, not {dtype}.")
    device = get_device(device).name
    # Like any function on `meta`, the model is otherwise planned for the default device.
    target = target or next(
        x.target for x in map(get_device, (device, None, "cpu")) if x.name != "meta"
    )
    with sg.config(device=device, offload=offload_or_setting(offload)), sg.no_grad():
        graph, inputs, outputs = _read(model)
        names = {n for x in inputs.values() for n in x.shape or () if isinstance(n, str)}
        if unknown := set(dims) - names - set(_values(graph)):
            raise InputError(
                f"dims names {', '.join(sorted(unknown))}, but the model has no such value, "
                "and the inputs' named sizes are: "
                f"{', '.join(sorted(names)) or 'none'}."
            )
        graph = place(pruned(with_integer_products(fold(graph))), half, target)
    options: dict[str, Any] = {"memory": memory, "tune": tune, "offload": offload}
    sg.jit(**options)  # which checks them
    source = Source(graph, half, functools.partial(_results, outputs), options)
    return Model(source, inputs, outputs, device, dims)


def _read(model: Any) -> tuple[OnnxGraph, dict[str, Port], dict[str, Port]]:
    path = None if isinstance(model, onnx.ModelProto) else Path(model)
    model = read_model(path) if path else model
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path or 'The model'} is damaged: it has no outputs or no opset.")
    if model.functions:
        model = _inlined(model)
    model = upgraded(model)
    reader = Reader(opset_of(model.opset_import, OLDEST_OPSET), path)
    graph = reader.graph(model.graph)
    inputs = reader.ports([x for x in model.graph.input if x.name in graph.inputs])
    outputs = reader.ports(model.graph.output)
    reader.require_supported()
    if undefined := graph.free:
        raise InputError(f"The model uses {', '.join(sorted(undefined))} before any node makes it.")
    return OnnxGraph(graph.inputs, tuple(outputs), graph.nodes, graph.constants), inputs, outputs


def _inlined(model: Any) -> Any:
    try:
        check_inlining(model)
        return onnx.inliner.inline_local_functions(model)
    except (onnx.checker.ValidationError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"The model's functions cannot be inlined: {cause}") from None


def _values(graph: OnnxGraph) -> Iterator[str]:
    yield from graph.inputs
    for node in graph.nodes:
        yield from node.outputs
        for body in node.attributes.values():
            yield from _values(body) if isinstance(body, OnnxGraph) else ()


def _results(outputs: Mapping[str, Port], values: list[Any]) -> list[Any]:
    def checked(name: str, value: Any) -> sg.Tensor:
        if (x := as_tensor(value)).dtype is not (declared := outputs[name].dtype):
            raise DTypeError(f"The output {name} is declared {declared}, but is {x.dtype}.")
        return x.copy()  # a write to one must not reach an input or a weight

    def result(name: str, value: Any) -> Any:
        if value is None and outputs[name].is_optional:
            return None
        if outputs[name].is_sequence and isinstance(value, list):
            return [checked(name, x) for x in value]
        return checked(name, value)

    return [result(name, value) for name, value in zip(outputs, values, strict=True)]
