"""Identical layers as one `scan`, so that depth adds nothing to the time that compiling takes."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from snuggrad.core.dtypes import DType, float32
from snuggrad.core.errors import InputError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import initialise, node_of, value_of, write_later
from snuggrad.frontend.control_flow import scan
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.module import Module, Parameter, keeping_tensors


class Repeated(Module):
    """Like `Sequential`, for layers that differ only in their parameters and buffers.

    `layer` is a copy of the first, in which each of those has a leading axis for the layers. One
    that all layers share stays as it is. Further arguments of a call go to every layer.
    """

    def __init__(self, layers: Iterable[Module]) -> None:
        layers = list(layers)
        if not layers or not all(isinstance(x, Module) for x in layers):
            raise InputError("Repeated takes an iterable of modules, with at least one.")
        for number, layer in enumerate(layers):
            if _outline(layer) != _outline(layers[0]):
                raise InputError(
                    f"Layer {number} differs from layer 0 in more than the values of its "
                    "parameters and buffers. Use nn.Sequential for it."
                )
        states = [{**dict(x.named_parameters()), **dict(x.named_buffers())} for x in layers]
        columns = {name: [state[name] for state in states] for name in states[0]}
        self.count = len(layers)
        self._stacked = tuple(name for name, own in columns.items() if not _is_shared(name, own))
        stacks = [_stacked(columns[name]) for name in self._stacked]
        xp.realize([x for x in stacks if x.device != "meta"])
        self.layer = _with_tensors(layers[0], self._stacked, stacks)

    def __len__(self) -> int:
        return self.count

    def forward(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        own, dtypes = _tensors_of(self.layer), list[DType]()
        stacks = [own[name] for name in self._stacked]

        def step(x: Any, rows: list[Tensor]) -> tuple[Any, list[Tensor | None]]:
            before, rows = [*map(value_of, rows)], [*map(_of_kind, stacks, rows)]
            with keeping_tensors(layer := _with_tensors(self.layer, self._stacked, rows)):
                y = layer(x, *args, **kwargs)
            if _is_narrowed(y, x):
                raise _NarrowInput
            if _is_narrowed(x, y):
                dtypes.append(y.dtype)
                y = y.astype(x.dtype)
            return y, [None if value_of(a) is b else a for a, b in zip(rows, before, strict=True)]

        try:
            output, written = scan(step, input, stacks, self.count)
        except _NarrowInput:
            output, written = scan(step, input.astype(float32), stacks, self.count)
        for stack, new in zip(stacks, written, strict=True):  # such as running statistics
            if new is not None:
                write_later(stack, value_of(new))
        return output.astype(dtypes[0]) if dtypes else output


class _NarrowInput(Exception):
    """The layer gives float32 for an input in autocast's dtype, so the scan must start again."""


def _is_narrowed(x: Any, y: Any) -> bool:
    """Whether `y` has autocast's dtype where `x` has float32. The carry is then the wider one."""
    are_tensors = isinstance(x, Tensor) and isinstance(y, Tensor)
    return are_tensors and x.dtype is float32 and y.dtype is active.autocast


def _of_kind(like: Tensor, row: Tensor) -> Tensor:
    """A row of a parameter is a `Parameter` too, so that its layer lists it."""
    own: Tensor = initialise(object.__new__(type(like)), node_of(row))
    return own


def _tensors_of(layer: Module) -> dict[str, Tensor]:
    return dict(layer._named(lambda module: module._members(Tensor)))


def _with_tensors(layer: Module, names: Sequence[str], tensors: Sequence[Tensor]) -> Module:
    """A copy with other tensors under these names. It shares the rest."""
    own = _tensors_of(layer)
    known = {id(x): x for x in own.values()}
    known |= {id(own[name]): x for name, x in zip(names, tensors, strict=True)}
    return copy.deepcopy(layer, known)


def _outline(layer: Module) -> list[object]:
    """Its modules with their settings, and its tensors with their types and ties."""
    state, firsts = {*map(id, layer.parameters()), *map(id, layer.buffers())}, dict[int, str]()
    settings = [
        (name, type(module), key, _comparable(x))
        for name, module in layer.named_modules()
        for key, x in vars(module).items()
    ]
    tensors = [
        (name, firsts.setdefault(id(x), name), x.shape, x.dtype, x.device, x.requires_grad)
        if id(x) in state
        else (name, id(x))
        for name, x in _tensors_of(layer).items()
    ]
    return [*settings, *tensors]


def _comparable(value: Any) -> object:
    """An attribute without its tensors and modules. The rest must be equal in all layers."""
    if isinstance(value, list | tuple):
        return [*map(_comparable, value)]
    if isinstance(value, dict):
        return {key: _comparable(x) for key, x in value.items()}
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    return type(value) if isinstance(value, Tensor | Module) else value


def _is_shared(name: str, tensors: Sequence[Tensor]) -> bool:
    if 1 < (count := len(set(map(id, tensors)))) < len(tensors):
        raise InputError(f"Only some of the layers share {name}. All must, or none.")
    return count < len(tensors)


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    stack = xp.stack([x.detach() for x in tensors])
    is_parameter = isinstance(tensors[0], Parameter)
    return Parameter(stack, tensors[0].requires_grad) if is_parameter else stack
