"""Exports a module once for each kind of call, over one set of weights."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import itertools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Self

import torch
from torch._subclasses import FakeTensor

from snuggrad.core.dtypes import DType, float32
from snuggrad.core.errors import DTypeError, InputError
from snuggrad.core.lru import Lru
from snuggrad.core.settings import config, settings
from snuggrad.frontend.base.context import switched
from snuggrad.frontend.jit.dynamic import DynamicSpec, by_argument
from snuggrad.nn.module import Module
from snuggrad.pytorch import export
from snuggrad.pytorch.aliasing import refuse_shared_writes
from snuggrad.pytorch.calls import Call
from snuggrad.pytorch.decisions import Decisions
from snuggrad.pytorch.forks import explored
from snuggrad.pytorch.hooks import histories, tensor_hooks
from snuggrad.pytorch.huggingface import exportable
from snuggrad.pytorch.masks import simplify_masks
from snuggrad.pytorch.module import WeightHolder, member
from snuggrad.pytorch.names import Missing
from snuggrad.pytorch.program import ExportedGraph
from snuggrad.pytorch.rewrites import rewrite_operators
from snuggrad.pytorch.source import Source
from snuggrad.pytorch.tensors import DTYPES, identity_of
from snuggrad.pytorch.translate import Translation
from snuggrad.pytorch.weights import copy_tensors

MAX_GRAPHS = 32


class Exporter:
    def __init__(self, module: Any, dynamic: DynamicSpec, device: str | None) -> None:
        for path, x in (*module.named_parameters(), *module.named_buffers()):
            if x.dtype not in DTYPES or x.layout != torch.strided:
                raise DTypeError(
                    f"{path} is a tensor of {x.dtype} and {x.layout}, which is not supported."
                )
        self.source = Source(module)
        self._dynamic = by_argument(dynamic, self.source.signature)
        parameters = self.source.signature.parameters.values()
        self._positional = tuple(x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD)
        self._device, self._offload = device, settings().offload
        self._graphs: Lru[Hashable, ExportedGraph] = Lru(MAX_GRAPHS)
        self._exports = 0
        self._constants: dict[str, Any] = {}  # of new graphs, until the model has copies
        self._steps: dict[Any, Any] = {}  # the programs of `generate`

    def __deepcopy__(self, memo: Any) -> Self:
        """A graph names constants that only its own model is sure to hold."""
        other = copy.copy(self)
        other._graphs, other._constants, other._steps = self._graphs.copy(), {}, {}
        return other

    def __call__(self, model: WeightHolder, args: Any, kwargs: Any) -> ExportedGraph:
        graph = self._graph(model, lambda x: x.dtype, args, kwargs)
        self.adopt_constants(model)
        return graph

    def generate(self, model: WeightHolder, args: Any, kwargs: Any) -> Any:
        from snuggrad.pytorch.generation import generate

        return generate(model, self.source.without_weights(), self._steps, args, kwargs)

    def export_example(self, module: Any, args: Any, kwargs: Any) -> None:
        self._graph(module, lambda x: DTYPES[x.dtype], args, kwargs)

    def adopt_constants(self, model: WeightHolder) -> None:
        if constants := self._constants:
            tensors = itertools.chain(model.parameters(), model.buffers())
            device = next((x.device for x in tensors), self._device)
            with switched(capture=None), config(offload=self._offload):
                held = {path for path, _ in model._named(Module._own_buffers)}
                new = {path: x for path, x in constants.items() if path not in held}
                copy_tensors(new, model, device)
            self._constants = {}

    def _graph(
        self, root: Any, dtype_of: Callable[[Any], DType], args: Any, kwargs: Any
    ) -> ExportedGraph:
        modes = {path: member(root, path).training for path in self.source.paths}
        dtypes = {x.path: dtype_of(member(root, x.path)) for x in self.source.weights.values()}
        widens = {x for x in dtypes.values() if x.is_float} <= {float32}
        call = Call(self._positional, args, kwargs, self._dynamic, widens)
        key = call.key, *modes.values(), *dtypes.values()
        if graph := self._graphs.get(key):
            return graph
        with self.source.module(modes, dtypes) as module, exportable(module, kwargs):
            graph, constants = exported_graph(module, call, self.source.device, self._positional)
            graph = self._with_own_paths(graph, constants, module)
        self._exports += 1
        if self._exports == MAX_GRAPHS:
            warnings.warn(
                f"from_torch has exported this {type(module).__name__} {MAX_GRAPHS} times. Pass "
                "changing numbers as tensors, and name changing sizes in `dynamic`.",
                stacklevel=5,
            )
        return self._graphs.put(key, graph)

    def _with_own_paths(
        self, graph: ExportedGraph, constants: dict[str, Any], module: Any
    ) -> ExportedGraph:
        """An attribute may be a weight under another name."""
        buffers = dict(module.named_buffers(remove_duplicate=False))
        paths = {}
        for path in sorted(constants.keys() & set(graph.state.values()) - buffers.keys()):
            if weight := self.source.weights.get((True, identity_of(constants[path]))):
                paths[path] = weight.path
            else:
                self._constants[path] = constants[path]
        return _with_paths(graph, paths)


def exported_graph(
    module: Any, call: Call, device: Any, positional: tuple[str, ...] = ()
) -> tuple[ExportedGraph, dict[str, Any]]:
    """The graph of all ways through `module`, and its tensors that are not in the state dict."""
    constants: dict[str, Any] = {}
    parts = dict(module.named_modules(remove_duplicate=False))

    def is_member(path: str) -> bool:
        owner, _, name = path.rpartition(".")
        return isinstance(getattr(parts.get(owner), name, None), torch.Tensor)

    def one_way(decisions: Decisions) -> ExportedGraph:
        graph, own = translated(*export.export(module, call, device, decisions), positional)
        paths = {path: _name_for(x) for path, x in own.items() if not is_member(path)}
        constants.update({paths.get(path, path): x for path, x in own.items()})
        return _with_paths(graph, paths)

    return explored(one_way), constants


def _name_for(constant: Any) -> str:
    """Export's own names mean other constants in each graph. Only equal ones share this name."""
    digest = hashlib.sha256(repr((constant.shape, constant.dtype)).encode())
    if constant.requires_grad:
        digest.update(repr(identity_of(constant)).encode())
    elif not (constant.is_meta or isinstance(constant, FakeTensor)):
        digest.update(constant.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return f"_constant_{digest.hexdigest()[:16]}"


def _with_paths(graph: ExportedGraph, paths: dict[str, str]) -> ExportedGraph:
    return dataclasses.replace(
        graph,
        state={value: paths.get(path, path) for value, path in graph.state.items()},
        updates={paths.get(path, path): value for path, value in graph.updates.items()},
    )


def translated(
    exported: Any, missing: Missing, positional: tuple[str, ...]
) -> tuple[ExportedGraph, dict[str, Any]]:
    """The graph of an `ExportedProgram`, and its tensors that are not in the state dict."""
    members = {**exported.state_dict, **exported.constants}
    state = {path: x for path, x in members.items() if torch.is_tensor(x)}
    missing = missing + tensor_hooks(state) + histories(exported.constants)
    refuse_shared_writes(exported, state)
    try:
        core, lost = export.decomposed(exported)
    except InputError:
        refuse_shared_writes(exported, state, ties_too=True)
        raise
    simplify_masks(core.graph)
    rewrite_operators(core.graph_module)
    graph = Translation(missing + lost, core.range_constraints).program(core, positional)
    return graph, {path: x for path, x in core.constants.items() if torch.is_tensor(x)}
