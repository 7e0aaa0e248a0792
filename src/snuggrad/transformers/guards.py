"""Notices when Python state has changed that a traced step has read."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import itertools
import numbers
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from transformers import PreTrainedConfig, Trainer

from snuggrad.core.errors import InputError

DEPTH = 3
MAX_ITEMS = 256  # of a container that are compared
MAX_ELEMENTS = 1 << 18  # of an array, enough for a weight for each token of a vocabulary

_PLAIN = type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device
_OPAQUE = torch.Tensor, torch.nn.Module, type, types.ModuleType
_LIBRARIES = "transformers", "accelerate", "peft", "torch", "numpy", "snuggrad", "unittest"
# Attributes that change without changing what transformers computes.
_OF_THE_LOOP = {"state", "optimizer", "accelerator", "current_gradient_accumulation_steps"}
_SET_BY_SAVING = {"architectures", "dtype", "transformers_version"}
_TABLES = {*vars(torch.nn.Module()), "generation_config"} - {"training"}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def of_module(root: Any) -> list[Any]:
    """Its modes, attributes, hooks and configs, and which of its weights are frozen."""
    found: list[Any] = [of_hooks(root)]
    configs = {}
    for forward in dict.fromkeys(type(x).forward for x in root.modules()):
        found.append(described(inspect.unwrap(forward)))
    for module in root.modules():
        for x in (x for name, x in vars(module).items() if name not in _TABLES):
            if isinstance(x, PreTrainedConfig):
                configs[id(x)] = vars(x)
            else:
                found.append(described(x))
    for members in configs.values():
        found += [described(x) for name, x in members.items() if name not in _SET_BY_SAVING]
    with torch._C.DisableTorchFunctionSubclass():
        return found + [
            (x.requires_grad, bool(x._backward_hooks or x._post_accumulate_grad_hooks))
            for x in root.parameters()
        ]


def of_hooks(root: Any) -> list[tuple[str, Any]]:
    """Each hook's module, and what the hook can reach."""
    return [
        (path, described(hook))
        for path, module in root.named_modules()
        for name in _HOOKS
        for hook in vars(module)[name].values()
    ]


def described(x: Any, depth: int = DEPTH) -> Any:
    """A value that differs once `x` has changed."""
    if isinstance(x, _PLAIN):
        return x
    if isinstance(x, types.MethodType):
        is_noted = isinstance(x.__self__, Trainer)  # `Reads` sees what is read of it
        return described(x.__func__, depth), is_noted or described(x.__self__, depth)
    if isinstance(x, np.ndarray):
        return x.shape, zlib.crc32(x.flat[:MAX_ELEMENTS].tobytes())
    if type(x) is torch.Tensor and not x.is_inference():
        return id(x), x._version, x
    if not depth or isinstance(x, _OPAQUE):
        return id(x), x  # holding it keeps its id from being used again
    parts = itertools.islice(_parts(x), MAX_ITEMS)
    size = len(x) if isinstance(x, list | tuple | set | dict) else id(x)
    kind = x.__code__ if isinstance(x, types.FunctionType) else type(x)  # an id may be used again
    return size, kind, *(described(part, depth - 1) for part in parts)


def _parts(x: Any) -> Iterator[Any]:
    if isinstance(x, dict):
        yield from itertools.chain.from_iterable(x.items())
    elif isinstance(x, list | tuple | set):
        yield from x
    elif isinstance(x, torch.optim.Optimizer):
        yield from x.param_groups
    elif isinstance(x, functools.partial):
        yield from (x.func, *x.args, *x.keywords.values())
    elif isinstance(x, types.FunctionType):
        if not _is_library(x.__globals__):
            yield from (
                x.__globals__[name] for name in x.__code__.co_names if name in x.__globals__
            )
            yield from x.__defaults__ or ()
            for cell in x.__closure__ or ():
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    yield cell.cell_contents
    elif type(x).__module__ != "logging":
        yield from getattr(x, "__dict__", {}).values()


def _is_library(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__", "").partition(".")[0] in _LIBRARIES


class Reads:
    """The attributes of a trainer and of its `state` that were read, each with its value."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._values: dict[tuple[str, ...], Any] = {}

    def changed(self) -> list[str]:
        return [".".join(path) for path, x in self._values.items() if self._now(path) != x]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Raises if the code in the block changes any of them, or sets an attribute."""
        trainer, before = self._trainer, dict(vars(self._trainer))
        try:
            with self._noting(trainer), self._noting(trainer.state, "state"):
                yield
            written = [name for name, x in vars(trainer).items() if x is not before.get(name)]
            if names := dict.fromkeys(written + self.changed()):
                raise InputError(
                    f"Computing the loss changes the Trainer's {', '.join(names)}. That Python "
                    "runs only when the step is traced. Keep such state in a buffer of the model."
                )
        finally:
            vars(trainer).clear()
            vars(trainer).update(before)

    @contextlib.contextmanager
    def _noting(self, owner: Any, *path: str) -> Iterator[None]:
        kind: Any = type(owner)

        def read(_: Any, name: str) -> Any:
            value = kind.__getattribute__(owner, name)
            caller = sys._getframe(1).f_globals
            is_loop = name == "state" or (name in _OF_THE_LOOP and _is_library(caller))
            if not (name.startswith("__") or caller is globals() or is_loop):
                self._values.setdefault((*path, name), described(value))
            return value

        owner.__class__ = type(kind.__name__, (kind,), {"__getattribute__": read})
        try:
            yield
        finally:
            owner.__class__ = kind

    def _now(self, path: tuple[str, ...]) -> Any:
        value = self._trainer
        for name in path:
            value = getattr(value, name, None)
        return described(value)


class Constants(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """The real tensors that traced code uses. Export keeps only aliases, and one of equal ones."""

    def __init__(self) -> None:
        super().__init__()
        self.used: dict[int, Any] = {}
        self._checksums: list[tuple[Any, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # the body of a `torch.cond`
            for x in pytree.tree_leaves((args, kwargs)):
                if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided:
                    self.used[id(x)] = x
        return func(*args, **(kwargs or {}))

    def watch(self, tensors: Iterable[Any]) -> None:
        self._checksums, self.used = [(x, _checksum(x)) for x in tensors if not x.is_meta], {}

    def have_changed(self) -> bool:
        return any(_checksum(x) != before for x, before in self._checksums)


def _checksum(x: Any) -> Any:
    """A write through `.data` or NumPy leaves a tensor's version as it was."""
    return x.shape, zlib.crc32(x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
