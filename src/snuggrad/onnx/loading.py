"""`load`: reads a file's graph, prepares it for a device, and runs it in stages."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
import onnx.inliner

import snuggrad as sg
from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import DTypeError, InputError
from snuggrad.core.lru import Lru
from snuggrad.core.settings import offload_or_setting
from snuggrad.core.target import Target
from snuggrad.core.tiers import OffloadArgument
from snuggrad.frontend.base.context import active
from snuggrad.onnx.containers import Lengths, flattened
from snuggrad.onnx.file import read_model
from snuggrad.onnx.folding import fold, pruned
from snuggrad.onnx.graph import OLDEST_OPSET, OnnxGraph, Reader, opset_of
from snuggrad.onnx.interpreter import run_graph
from snuggrad.onnx.limits import check_inlining
from snuggrad.onnx.model import Data, Form, Model
from snuggrad.onnx.quantized_graph import with_integer_products
from snuggrad.onnx.rules.control import keeping_sizes
from snuggrad.onnx.stages import MAX_VARIANTS, Source, Stages
from snuggrad.onnx.upgrade import upgraded
from snuggrad.onnx.values import Port, ValuesNeeded, as_tensor
from snuggrad.onnx.weights import place
from snuggrad.runtime.registry import get_device

if TYPE_CHECKING:
    from snuggrad.frontend.jit.export import Entry


class StagedModel(Model):
    def __init__(
        self,
        source: Source,
        inputs: dict[str, Port],
        outputs: dict[str, Port],
        device: str,
        dims: Mapping[str, int],
    ) -> None:
        memory, tune = source.options["memory"], source.options["tune"]
        super().__init__(
            functools.partial(_whole, source), inputs, outputs, device, dims, memory, tune
        )
        self._source = source
        self._stages: Lru[Lengths, Stages] = Lru(MAX_VARIANTS)

    def _run(self, tensors: list[sg.Tensor], form: Form) -> list[Any]:
        if active.capture:
            return self._function(*tensors, lengths=form.lengths)
        return self._stages_for(form.lengths).run(tensors, form.shapes, form.sizes)

    def _plan(self, specs: list[sg.Spec], form: Form, target: Any, data: Data | None) -> sg.Plan:
        return self._stages_for(form.lengths).plan(specs, form.shapes, form.sizes, target, data)

    def _entry(self, specs: list[sg.Spec], form: Form) -> Entry:
        return self._stages_for(form.lengths).entry(specs, form.shapes, form.sizes)

    def _stages_for(self, lengths: Lengths) -> Stages:
        if stages := self._stages.get(lengths):
            return stages
        source = dataclasses.replace(self._source, graph=flattened(self._source.graph, lengths))
        return self._stages.put(lengths, Stages(source, self._bounds))


def _whole(source: Source, *inputs: sg.Tensor, lengths: Lengths) -> list[Any]:
    """The whole graph at once, as a part of another function."""
    with sg.autocast(enabled=False):  # the file says each value's dtype
        graph = flattened(source.graph, lengths)
        with contextlib.suppress(ValuesNeeded):
            return source.finished(run_graph(graph, {}, source.half, *inputs))
        with keeping_sizes():  # there are no stages here, to read a size that a loop computes
            return source.finished(run_graph(graph, {}, source.half, *inputs))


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
    return StagedModel(source, inputs, outputs, device, dims)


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
