"""What all optimizers share: groups of parameters, their state, and the step."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, ClassVar

import numpy as np

from snuggrad.core.dtypes import DType, int64
from snuggrad.core.errors import InputError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.context import active, no_grad, switched
from snuggrad.frontend.base.handle import (
    device_outside_jit,
    flush,
    is_leaf,
    point_at,
    shard_of,
    value_of,
)
from snuggrad.frontend.base.transaction import atomic, on_rollback
from snuggrad.frontend.base.versions import Stateful
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.functional.precision import widened
from snuggrad.nn.module import overwrite
from snuggrad.optim.formats import Format, State, checked_state_dtype, saved_format, stored_shape
from snuggrad.optim.hyperparameter import Hyperparameter

# The hyperparameters that programs read at run time, with the bound that each must stay below.
_BOUNDS = {
    "lr": math.inf,
    "weight_decay": math.inf,
    "eps": math.inf,
    "momentum": math.inf,
    "betas": 1,
}


class Group(Stateful, MutableMapping[str, Any]):
    """A dict of parameters and their options. Under `jit`, its hyperparameters read as tensors."""

    def __init__(self, options: Mapping[str, Any], device: str | None) -> None:
        self._options: dict[str, Any] = {}
        self._device = device
        self.update(options)

    def knob(self, name: str) -> Any:
        return self._options[name]

    @property
    def state_dtype(self) -> str:
        name: str = self._options.get("state_dtype", "float32")
        return name

    def saved(self) -> dict[str, Any]:
        """Its entries in a state dict. How the state is stored is up to whoever loads it."""
        return {name: value for name, value in self.items() if name != "state_dtype"}

    def follow(self) -> None:
        """The hyperparameters live with the first parameter, also once that has moved."""
        for name in _BOUNDS.keys() & self._options.keys():
            for knob in self._numbers(name) if self["params"] else ():
                knob.follow(device_outside_jit(self["params"][0]))

    def _numbers(self, name: str) -> tuple[Hyperparameter, ...]:
        return self._options[name] if name == "betas" else (self._options[name],)

    def __getitem__(self, name: str) -> Any:
        value = self._options[name]
        if name not in _BOUNDS:
            return value
        return tuple(knob.get() for knob in value) if name == "betas" else value.get()

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "state_dtype":
            value = checked_state_dtype(value)
            if self._options.get(name, value) != value:
                raise InputError(
                    "A group's state_dtype cannot change. Make a new optimizer with the other one, "
                    "and load this one's state dict into it."
                )
        if name not in self._options:
            on_rollback(functools.partial(self._options.pop, name, None))
        else:
            on_rollback(functools.partial(self._options.__setitem__, name, self._options[name]))
        if name not in _BOUNDS:
            self._options[name] = value
            return
        numbers = list(value) if name == "betas" else [value]
        if len(numbers) != 1 + (name == "betas") or not all(
            isinstance(x, Tensor) or 0 <= x < _BOUNDS[name] for x in numbers
        ):
            raise InputError(f"{name} must be at least 0 and below {_BOUNDS[name]}, not {value}.")
        if name not in self._options:
            knobs = tuple(Hyperparameter(0, self._device) for _ in numbers)
            self._options[name] = knobs if name == "betas" else knobs[0]
        for knob, number in zip(self._numbers(name), numbers, strict=True):
            knob.set(number)

    def __delitem__(self, name: str) -> None:
        del self._options[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __repr__(self) -> str:
        return repr({**self, "params": f"{len(self['params'])} tensors"})


class Optimizer(Stateful):
    """A subclass names its state in `state_names`, and computes new values in `update`."""

    is_elementwise: ClassVar[bool] = False  # whether `update` would do for any part of a parameter

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor) or not (params := list(params)):
            raise InputError(
                "An optimizer needs a list of parameters or of groups, with some in it."
            )
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, State] = {}
        for group in params if isinstance(params[0], Mapping) else [{"params": params}]:
            self.add_param_group(group)

    def state_names(self, group: Group) -> list[str]:
        """Each starts at zero and has its parameter's shape, but "step", which is one integer."""
        raise NotImplementedError

    def update(self, value: Tensor, gradient: Tensor, state: State, group: Group) -> Tensor:
        """The new value of a parameter. It replaces the entries of `state` with new ones."""
        raise NotImplementedError

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else list(given)
        for x in params:
            if not isinstance(x, Tensor) or (x.requires_grad and not is_leaf(x)):
                raise InputError(
                    "An optimizer takes parameters and other tensors that collect a gradient, not "
                    f"{'a result of operations' if isinstance(x, Tensor) else type(x).__name__}."
                )
        if len({*self.state, *params}) < len(self.state) + len(params):
            raise InputError("A parameter is listed twice, so it would be updated twice.")
        device = params[0].device if params else None
        group = Group({**self.defaults, **param_group, "params": params}, device)
        self.param_groups.append(group)
        for x in params:
            self.state[x] = {}
            if x.requires_grad:
                self._state_of(x, group)

    @atomic
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Seldom needed, since `step` consumes the gradients."""
        for x in map(shard_of, self.state):
            x.grad = None if set_to_none or x.grad is None else xp.zeros_like(x)

    def step(self) -> None:
        """Update each parameter that has a gradient, and set its `.grad` to None."""
        self._step(None)

    @atomic
    def _step(self, is_skipped: Tensor | None) -> None:
        if active.capture:
            active.capture.watch(self, "the optimizer")
        written = []
        skips_on = functools.cache(lambda device: xp.asarray(is_skipped, device=device))
        with no_grad(), switched(may_flush=False):
            for group in self.param_groups:
                group.follow()
            group_of = {x: group for group in self.param_groups for x in group["params"]}
            groups = {x: group_of[x] for x in self._with_gradients()}
            for x in map(shard_of, groups) if is_skipped is not None else ():
                if x.grad is not None:  # or all new state would be computed, and wait for the flag
                    x.grad = xp.where(skips_on(x.device), 0, x.grad)
            for old, new in self._writes(groups):
                if is_skipped is not None:
                    new = xp.where(skips_on(old.device), old, new)
                point_at(old, value_of(new.astype(old.dtype)))
                written.append(old)
            for x in groups:
                x.grad = None
        flush(written)

    def _with_gradients(self) -> list[Tensor]:
        """The parameters that a step would update, with their gradients ready for it."""
        return [x for group in self.param_groups for x in group["params"] if x.grad is not None]

    def _writes(self, groups: Mapping[Tensor, Group]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor that a step of these parameters changes, with its new value."""
        for x, group in groups.items():
            assert x.grad is not None
            value, writes = self._updated(x, x, x.grad, group)
            yield from [(x, value), *writes]

    def _updated(
        self, x: Tensor, part: Tensor, gradient: Tensor, group: Group
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The new value of the `part` of `x` whose state is kept here, and the writes to that."""
        state, new = self._state_of(x, group), self._decoded(x, group)
        formats = self._formats(x, group)
        # 16 bits are too coarse for small updates, so the rounding error is kept as a residual.
        value = widened(part)
        if x.dtype.is_half:  # one that no longer rounds away belongs to a weight that was replaced
            tested = whole = value + new["residual"]
            if state["residual"].dtype.is_half:  # it may have been rounded up to a tie
                tested = value + new["residual"] * (1 - 2**-8)
            value = xp.where(tested.astype(x.dtype) == part, whole, value)
        value = self.update(value, widened(gradient), new, group)
        rounded = value.astype(x.dtype)
        if x.dtype.is_half:
            new["residual"] = value - rounded
        return rounded, [(state[k], v) for own in formats for k, v in own.encoded(new).items()]

    def _format(self, name: str, group: Group) -> Format:
        return Format(name)

    def _formats(self, x: Tensor, group: Group) -> list[Format]:
        names = self.state_names(group) + (["residual"] if x.dtype.is_half else [])
        return [self._format(name, group) for name in names]

    def _state_shape(self, x: Tensor, group: Group) -> tuple[int, ...]:
        return x.shape

    def _own_state(self, state: Mapping[str, Any], x: Tensor, group: Group) -> dict[str, Any]:
        """What is kept here of a parameter's whole state."""
        return dict(state)

    def _state_of(self, x: Tensor, group: Group) -> State:
        """Made as lazy zeros if it is missing, and moved if the parameter has moved."""
        state = self.state.setdefault(x, {})
        dtypes = _dtypes(self._formats(x, group), x)
        with switched(capture=None):  # it outlives a capture that first needs it
            for name, dtype in dtypes.items():
                shape = stored_shape(name, self._state_shape(x, group))
                if name not in state or state[name].device == "meta" != x.device:
                    state[name] = xp.zeros(shape, dtype=dtype, device=x.device)
                elif (state[name].dtype, state[name].device) != (dtype, x.device):
                    moved = xp.asarray(state[name], dtype=dtype, device=x.device)
                    point_at(state[name], value_of(moved))
        return {name: state[name] for name in dtypes}

    @atomic
    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's layout, with parameters known by their number."""
        numbers = {x: n for n, x in enumerate(self.state)}
        return {
            "state": {
                numbers[x]: {name: tensor.copy() for name, tensor in state.items()}
                for x, state in self.state.items()
                if state
            },
            "param_groups": [
                {**group.saved(), "params": [numbers[x] for x in group["params"]]}
                for group in self.param_groups
            ],
        }

    @atomic
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Functions under `jit` go on from the loaded state. If it is wrong, nothing changes."""
        if not {"state", "param_groups"} <= set(state_dict):
            raise InputError("An optimizer's state dict has the keys 'state' and 'param_groups'.")
        saved = state_dict["param_groups"]
        sizes, own = ([len(group["params"]) for group in x] for x in (saved, self.param_groups))
        if sizes != own:
            raise InputError(f"The state dict has groups of {sizes} parameters, not of {own}.")
        options = [{k: x[k] for k in x if k not in ("params", "state_dtype")} for x in saved]
        found: list[tuple[Tensor, Group, Mapping[str, Any]]] = []
        for group, given, values in zip(self.param_groups, saved, options, strict=True):
            trial = Group({**group, **values}, "reference")
            for x, number in zip(group["params"], given["params"], strict=True):
                found.append((x, group, state_dict["state"].get(number, {})))
                _check_state(found[-1][2], x, number, self.state_names(trial))
        for group, values in zip(self.param_groups, options, strict=True):
            group.update(values)
        for x, group, state in found:
            if state or self.state[x]:
                self._load(x, group, state)

    def _load(self, x: Tensor, group: Group, saved: Mapping[str, Any]) -> None:
        tensors = self._state_of(x, group).items()
        kept = self._own_state(self._converted(saved, x, group), x, group)
        overwrite((own, kept.get(name, xp.zeros_like(own))) for name, own in tensors)

    def _decoded(self, x: Tensor, group: Group) -> State:
        """A parameter's state in full precision."""
        state = self._state_of(x, group)
        new = {own.name: own.decoded(state) for own in self._formats(x, group)}
        return {k: v if k == "step" else v.astype(x.dtype.computed_as) for k, v in new.items()}

    def _converted(self, saved: Mapping[str, Any], x: Tensor, group: Group) -> dict[str, Any]:
        """A parameter's whole state in this optimizer's formats, computed where it was loaded."""
        state = dict(saved)
        for name in self.state_names(group) if saved else ():
            given, own = saved_format(name, saved), self._format(name, group)
            if given != own:
                dtypes = _dtypes([given], x)
                stored = {k: as_tensor(state.pop(k)).astype(kind) for k, kind in dtypes.items()}
                value = given.decoded(stored)
                step = as_tensor(saved.get("step", 0)).astype(int64).to(value.device)
                state |= (encoded := own.encoded({name: value, "step": step}))
                flush(encoded.values())
        return state


def _dtypes(formats: Iterable[Format], x: Tensor) -> dict[str, DType]:
    return {k: v for own in formats for k, v in own.dtypes(x.dtype.computed_as).items()}


def as_tensor(saved: Any) -> Tensor:
    return saved if isinstance(saved, Tensor) else xp.asarray(saved, device="cpu")


def _check_state(state: Mapping[str, Any], x: Tensor, number: int, names: list[str]) -> None:
    stored = _dtypes([saved_format(name, state) for name in names], x)
    if state and (missing := [name for name in stored if name not in state]):
        raise InputError(f"The state of parameter {number} lacks {', '.join(missing)}.")
    for name, value in state.items():
        shape = tuple(np.shape(value))
        if shape != (wanted := stored_shape(name, x.shape)):
            raise InputError(f"{name} of parameter {number} is of shape {shape}, not {wanted}.")
