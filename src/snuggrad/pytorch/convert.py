"""Makes a module of ours from one of PyTorch's, or from an `ExportedProgram`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snuggrad.core.errors import DTypeError, InputError
from snuggrad.frontend.jit.dynamic import DynamicSpec
from snuggrad.pytorch.exporter import Exporter, translated
from snuggrad.pytorch.module import Frozen, Imported
from snuggrad.pytorch.weights import copy_module, copy_tensors


def convert(
    source: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic: DynamicSpec,
    device: str | None,
    release: bool,
) -> Imported:
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping):
        raise DTypeError("example_args must be a tuple, as in (x,), and example_kwargs a dict.")
    if isinstance(source, torch.export.ExportedProgram):
        if dynamic or release:
            raise InputError("`dynamic` and `release` are for a Module, not an ExportedProgram.")
        return _from_program(source, device)
    if not isinstance(source, torch.nn.Module):
        raise DTypeError(
            f"from_torch takes a torch Module or an ExportedProgram, not {type(source).__name__}."
        )
    device = device or _meta_or_none([*source.parameters(), *source.buffers()])
    model = Imported(exporter := Exporter(source, dynamic, device), source.training)
    if args or kwargs:  # first, so that a model that is refused keeps its weights
        exporter.export_example(source, tuple(args), dict(kwargs))
    copy_module(source, model, device, release)
    exporter.adopt_constants(model)
    return model


def _from_program(exported: Any, device: str | None) -> Imported:
    positional = tuple(exported.module_call_graph[0].signature.forward_arg_names or ())
    graph, constants = translated(exported, [], positional)
    saved = {path: x for path, x in exported.state_dict.items() if torch.is_tensor(x)}
    parameters = {path for path, x in saved.items() if isinstance(x, torch.nn.Parameter)}
    model, state = Frozen(graph, _was_training(exported)), saved | constants
    device = device or _meta_or_none(list(state.values()))
    copy_tensors(state, model, device, parameters | {*exported.graph_signature.parameters}, saved)
    return model


def _meta_or_none(tensors: list[Any]) -> str | None:
    return "meta" if any(x.is_meta for x in tensors) else None


def _was_training(exported: Any) -> bool:
    """A program does not record its mode, but its dropouts and batch norms show it."""
    return any(
        value
        for node in exported.graph.nodes
        if hasattr(node.target, "_schema")
        for argument, value in zip(node.target._schema.arguments, node.args, strict=False)
        if argument.name in ("train", "training", "dropout_p")
    )
