"""Remembers a PyTorch module so that it can be exported again, without keeping its weights."""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from snuggrad.core.dtypes import DType
from snuggrad.pytorch.python_state import HOOKS
from snuggrad.pytorch.tensors import TORCH_DTYPES, identity_of, without_memory

_TABLES = "_modules", "_parameters", "_buffers"
_exporting = threading.RLock()


@dataclass(frozen=True, eq=False)
class _Weight:
    path: str
    shape: tuple[int, ...]
    dtype: Any
    device: Any
    is_parameter: bool
    requires_grad: bool
    storage: StorageWeakRef  # keeps its address from being used again, and none of its memory

    def like(self, x: Any, dtype: Any) -> Any:
        """`x` if it is still fit to trace with, since other attributes may refer to it."""
        if (
            torch.is_tensor(x)
            and (x.shape, x.dtype, x.device) == (self.shape, dtype, self.device)
            and StorageWeakRef(x.untyped_storage()) == self.storage
            and x.untyped_storage().nbytes()
        ):
            return x
        x = without_memory(self.shape, dtype, self.device)
        return torch.nn.Parameter(x, self.requires_grad) if self.is_parameter else x


@dataclass(frozen=True, eq=False)
class _Part:
    """One module. If nobody else holds it, another is made from its class and attributes."""

    original: weakref.ref[Any]
    kind: Any
    attributes: dict[str, Any]
    tables: dict[str, dict[str, Any]]  # of parts and weights

    def rebuilt(self) -> Any:
        module: Any = object.__new__(self.kind)
        vars(module).update(_attributes(self.attributes), **{name: {} for name in _TABLES})
        return module


class Source:
    def __init__(self, module: Any) -> None:
        self.signature = inspect.signature(module.forward)
        self.weights: dict[Any, _Weight] = {}  # by `identity_of`
        self._parts: dict[str, _Part] = {}  # by their first path
        self._root = self._part(module, "", {})
        self.has_own_train = any(
            x.kind.train is not torch.nn.Module.train or "train" in x.attributes
            for x in self._parts.values()
        )
        self.device = next((x.device for x in self.weights.values()), torch.device("cpu"))

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @property
    def paths(self) -> list[str]:
        return list(self._parts)

    @contextlib.contextmanager
    def module(self, modes: Mapping[str, bool], dtypes: Mapping[str, DType]) -> Iterator[Any]:
        """The module as it was imported, in these modes and dtypes."""
        made: dict[Any, Any] = {None: None}
        for part in self._parts.values():
            made[part] = part.rebuilt() if (module := part.original()) is None else module
        with _exporting, contextlib.ExitStack() as stack:
            for path, part in self._parts.items():
                own = vars(made[part])
                for table, members in part.tables.items():
                    for name, x in members.items():
                        if x not in made:
                            made[x] = x.like(own[table].get(name), TORCH_DTYPES[dtypes[x.path]])
                tables = {k: {n: made[x] for n, x in v.items()} for k, v in part.tables.items()}
                members = _attributes(part.attributes) | tables | {"training": modes[path]}
                stack.enter_context(mock.patch.dict(own, members, clear=True))
            yield made[self._root]

    def modes_after(self, modes: Mapping[str, bool], mode: bool) -> dict[str, bool]:
        """What the module's own `train` makes of these, since it may keep some parts frozen."""
        root = self.without_weights()
        parts = {path: root.get_submodule(path) for path in self._parts}
        for path, part in parts.items():
            part.training = modes[path]
        root.train(mode)
        return {path: part.training for path, part in parts.items()}

    def without_weights(self) -> Any:
        """Another module like it, on the CPU, whose tensors have no values."""
        made: dict[Any, Any] = {x: x.rebuilt() for x in self._parts.values()}
        for x in self.weights.values():
            made[x] = without_memory(x.shape, x.dtype, torch.device("cpu"))
        for part in self._parts.values():
            if (original := part.original()) is not None:
                vars(made[part]).update(_attributes(vars(original)))
            for table, members in part.tables.items():
                vars(made[part])[table] = {name: made.get(x) for name, x in members.items()}
        return made[self._root]

    def _part(self, module: Any, path: str, seen: dict[int, _Part]) -> _Part:
        if id(module) not in seen:
            attributes = _attributes(vars(module))
            part = _Part(weakref.ref(module), type(module), attributes, {})
            seen[id(module)] = self._parts[path] = part
            prefix = f"{path}." if path else ""
            for table in ("_parameters", "_buffers"):
                part.tables[table] = {
                    name: x if x is None else self._weight(x, prefix + name, table != "_buffers")
                    for name, x in vars(module)[table].items()
                }
            part.tables["_modules"] = {
                name: x if x is None else self._part(x, prefix + name, seen)
                for name, x in module._modules.items()
            }
        return seen[id(module)]

    def _weight(self, x: Any, path: str, is_parameter: bool) -> _Weight:
        storage = StorageWeakRef(x.untyped_storage())
        weight = _Weight(
            path, tuple(x.shape), x.dtype, x.device, is_parameter, x.requires_grad, storage
        )
        return self.weights.setdefault((is_parameter, identity_of(x)), weight)


def _attributes(own: dict[str, Any]) -> dict[str, Any]:
    """With copies of the tables of hooks, since a model may install some on its first call."""
    return {k: copy.copy(x) if k in HOOKS else x for k, x in own.items() if k not in _TABLES}
