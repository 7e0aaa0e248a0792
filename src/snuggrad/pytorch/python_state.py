"""Snapshots of the Python values that a module can reach, to compare and to put back."""

from __future__ import annotations

import collections
import contextlib
import enum
import inspect
import itertools
import logging
import numbers
import operator
import pickle
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_PLAIN = type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device, np.generic
_TRACED = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_OPAQUE = type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger
# PyTorch's own tables. Those of submodules, parameters and buffers are walked as attributes.
_SKIPPED = {*vars(torch.nn.Module())} - {"training"}
HOOKS = {name for name in _SKIPPED if "hooks" in name}
_SKIPPED |= {"_flat_weights", "_flat_weight_refs"}  # a recurrent layer's cache of its parameters


class Snapshot:
    """Attributes at any depth, and the globals, closures and class attributes of each `forward`."""

    def __init__(self, module: Any, describe: Callable[[Any], object] = id) -> None:
        self.values: dict[str, object] = {}  # by path
        self._plain: set[str] = set()  # the paths of numbers, flags and strings
        self._describe = describe  # for tensors and dynamic sizes
        self._copies: list[tuple[Any, Any]] = []
        self._seen: dict[int, Any] = {}
        pending = collections.deque([("self", module)])
        while pending:
            path, x = pending.popleft()
            self.values[path] = self._summary(x)
            if isinstance(x, numbers.Number | str):
                self._plain.add(path)
            if not isinstance(x, (*_PLAIN, *_OPAQUE, *_TRACED)) and id(x) not in self._seen:
                self._seen[id(x)] = x
                pending += self._parts(path, x)

    def differences(self, other: Snapshot) -> list[str]:
        paths = dict.fromkeys([*self.values, *other.values])
        return [x for x in paths if self.values.get(x, ...) != other.values.get(x, ...)]

    def plain_changes(self, before: Snapshot) -> dict[str, object]:
        paths = self._plain & before._plain
        return {x: self.values[x] for x in paths if self.values[x] != before.values[x]}

    def restore(self) -> None:
        """Give each dict, list and set, and so each object, the members that it had."""
        for container, before in self._copies:
            now = _members(container)
            if len(now) != len(before) or any(map(operator.is_not, now, before)):
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(before[::2], before[1::2], strict=True))
                else:
                    (container.update if isinstance(container, set) else container.extend)(before)

    def _summary(self, x: Any) -> object:
        if isinstance(x, _TRACED):
            return self._describe(x)
        if isinstance(x, (*_PLAIN, itertools.count)):
            return repr(x)
        if isinstance(x, np.ndarray):
            return x.shape, hash(x.tobytes())
        if isinstance(x, set | frozenset):
            return len(x)
        if isinstance(x, _GENERATORS):
            with contextlib.suppress(NotImplementedError):  # SystemRandom has no state
                return pickle.dumps(x)
        # Where an iterator stands cannot be told in general.
        return operator.length_hint(x) if isinstance(x, Iterator) else type(x).__name__

    def _parts(self, path: str, x: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(x, dict | list | set | collections.deque):
            self._keep(x)
        if isinstance(x, dict):
            yield from ((f"{path}[{key!r}]", item) for key, item in x.items())
        elif isinstance(x, list | tuple | collections.deque):
            yield from ((f"{path}[{n}]", item) for n, item in enumerate(x))
        elif isinstance(x, types.GeneratorType):
            yield f"{path} (its variables)", dict(inspect.getgeneratorlocals(x))
        elif isinstance(x, torch.nn.Module):
            for members in (vars(x), x._modules, x._parameters, x._buffers):
                self._keep(members)
                yield from ((f"{path}.{k}", v) for k, v in members.items() if k not in _SKIPPED)
            for name in HOOKS:  # transformers installs some on a first call, and notes that it has
                self._keep(vars(x)[name])
            yield from _outer_values(type(x))
        elif not type(x).__module__.startswith(("torch.", "sympy.", "snuggrad.")):
            if isinstance(members := getattr(x, "__dict__", None), dict):
                self._keep(members)
                yield from ((f"{path}.{name}", item) for name, item in members.items())
            for name, slot in vars(type(x)).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(x, "__slots__"):
                    yield f"{path}.{name}", getattr(x, name, None)

    def _keep(self, container: Any) -> None:
        self._copies.append((container, _members(container)))


def _members(container: Any) -> list[Any]:
    return [*itertools.chain(*container.items())] if isinstance(container, dict) else [*container]


def _outer_values(kind: Any) -> Iterator[tuple[str, Any]]:
    for owner in kind.__mro__:
        if owner.__module__.startswith(("torch.", "builtins")):
            continue
        for name, member in vars(owner).items():
            if not name.startswith("__") and not hasattr(member, "__get__"):
                yield f"{owner.__name__}.{name}", member
    if isinstance(forward := inspect.unwrap(kind.forward), types.FunctionType):
        for name in _globals_of(forward):
            yield f"the global {name}", forward.__globals__.get(name)
        for name, cell in zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                yield f"the variable {name}", cell.cell_contents


def _globals_of(function: Any) -> list[str]:
    return [name for name in function.__code__.co_names if name in function.__globals__]
