"""Exports a module once for each kind of call, over one set of weights."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import itertools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np
import torch
from torch._subclasses import FakeTensor

from snuggrad.core.dtypes import DType, float32
from snuggrad.core.errors import DTypeError, InputError
from snuggrad.core.lru import Lru
from snuggrad.core.settings import config, settings
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active, switched
from snuggrad.frontend.jit.dynamic import DynamicSpec, by_argument
from snuggrad.frontend.jit.foreign import is_array
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.module import Module
from snuggrad.pytorch import export
from snuggrad.pytorch.aliasing import refuse_shared_writes
from snuggrad.pytorch.calls import Call
from snuggrad.pytorch.decisions import Decisions
from snuggrad.pytorch.failures import SizesDiffer
from snuggrad.pytorch.forks import explored
from snuggrad.pytorch.hooks import histories, tensor_hooks
from snuggrad.pytorch.huggingface import exportable
from snuggrad.pytorch.masks import simplify_masks
from snuggrad.pytorch.module import WeightHolder, member
from snuggrad.pytorch.names import Missing
from snuggrad.pytorch.program import ExportedGraph, by_name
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
        self._tensors: set[str] = set()  # the arguments whose examples were tensors
        self._uneven: set[Hashable] = set()  # the keys for which `dynamic` cannot be kept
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

    def modes_after(self, model: WeightHolder, mode: bool) -> dict[str, bool]:
        """The modes by path after `train(mode)`, if the original has a `train` of its own."""
        if not self.source.has_own_train:
            return {}
        return self.source.modes_after(self._modes(model), mode)

    def _modes(self, root: Any) -> dict[str, bool]:
        return {path: member(root, path).training for path in self.source.paths}

    def export_example(self, module: Any, args: Any, kwargs: Any) -> None:
        named = by_name(self._positional, args, kwargs)
        self._tensors = {name for name, x in named.items() if isinstance(x, Tensor) or is_array(x)}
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
        modes = self._modes(root)
        dtypes = {x.path: dtype_of(member(root, x.path)) for x in self.source.weights.values()}
        widens = {x for x in dtypes.values() if x.is_float} <= {float32}
        named = by_name(self._positional, args, kwargs)
        named = {k: _as_tensor(x) if k in self._tensors else x for k, x in named.items()}
        args, kwargs = (*named.values(),)[: len(args)], {k: named[k] for k in kwargs}
        # Export takes a dynamic size to be at least 2, also where the model asks whether it is 1.
        call = Call(self._positional, args, kwargs, self._dynamic, widens, least=2)
        if call.key not in self._uneven:
            try:
                return self._exported(call, modes, dtypes, kwargs)
            except SizesDiffer as error:
                if active.capture:  # whose one program must serve all sizes
                    raise
                warnings.warn(f"Each shape is exported on its own. {error}", stacklevel=4)
                self._uneven.add(call.key)
        call = Call(self._positional, args, kwargs, {}, widens)
        return self._exported(call, modes, dtypes, kwargs)

    def _exported(
        self, call: Call, modes: dict[str, bool], dtypes: dict[str, DType], kwargs: Any
    ) -> ExportedGraph:
        key = call.key, *modes.values(), *dtypes.values()
        if graph := self._graphs.get(key):
            return graph
        with (
            # The graph outlives the blocks that this call happens to be in.
            torch.inference_mode(False),
            torch.autocast("cuda" if self.source.device.type == "cuda" else "cpu", enabled=False),
            self.source.module(modes, dtypes) as module,
            exportable(module, kwargs),
        ):
            graph, constants = exported_graph(module, call, self.source.device, self._positional)
            graph = self._with_own_paths(graph, constants, module)
        self._exports += 1
        if self._exports == MAX_GRAPHS:
            warnings.warn(
                f"from_torch has exported this {type(module).__name__} {MAX_GRAPHS} times. Pass "
                "changing numbers as tensors, and name changing sizes in `dynamic`.",
                stacklevel=6,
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


def _as_tensor(x: Any) -> Any:
    """A number, or lists of them, in the place of a tensor."""
    is_numbers = all(isinstance(y, int | float | np.generic) for y in pytree.leaves_of(x))
    return xp.asarray(x) if is_numbers and not isinstance(x, dict) else x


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

    try:
        return explored(one_way), constants
    except SizesDiffer as error:
        with contextlib.suppress(InputError), export.ignoring_strides():
            return explored(one_way), constants
        raise error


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
