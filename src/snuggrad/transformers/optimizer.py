"""Runs PyTorch's optimizer as one of ours. PyTorch's keeps the groups, so its schedules work."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import IO, Any
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode

from snuggrad import optim
from snuggrad.core.errors import InputError
from snuggrad.engine.realize import with_buffer
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.handle import value_of
from snuggrad.frontend.tensor import Tensor
from snuggrad.pytorch.tensors import TORCH_DTYPES
from snuggrad.runtime.buffer import Buffer, relayed
from snuggrad.transformers.weights import Weights, empty, moved_in, moved_out

_ADAM = "lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"
_SGD = "lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"
_KINDS: dict[type, tuple[Callable[..., optim.Optimizer], tuple[str, ...]]] = {
    torch.optim.AdamW: (optim.AdamW, _ADAM),
    torch.optim.Adam: (optim.Adam, _ADAM),
    torch.optim.SGD: (optim.SGD, _SGD),
}


def unwrapped(optimizer: Any) -> Any:
    """PyTorch's optimizer inside accelerate's, which must be one that snuggrad has."""
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    require_kind(type(optimizer))
    return optimizer


def require_kind(kind: Any) -> None:
    if kind not in _KINDS:
        known = ", ".join(x.__name__ for x in _KINDS)
        name = getattr(kind, "__name__", kind)
        raise InputError(f"The optimizer is {name}. The Trainer runs only torch.optim's {known}.")


def require_parameters_of(model: Any, optimizer: Any) -> None:
    """transformers clips and clears only the model's gradients."""
    own = {*map(id, model.parameters())}
    if any(id(x) not in own for group in optimizer.param_groups for x in group["params"]):
        raise InputError(
            "The optimizer has a parameter that is not the model's. Make it an attribute of the "
            "model, or after replacing a layer, set trainer.optimizer to None."
        )


class Mirror(MutableMapping[Any, dict[str, Any]]):
    """It is also the `state` of PyTorch's optimizer, and fetches each entry that is asked for."""

    def __init__(self, theirs: Any, weights: Weights, state_dtype: str | None) -> None:
        self.theirs, self._layout = theirs, _layout(theirs, weights)
        kind, self._names = _KINDS[type(theirs)]
        if decoupled := {x.get("decoupled_weight_decay") for x in theirs.param_groups} - {None}:
            if len(decoupled) > 1:
                raise InputError("The groups must agree on decoupled_weight_decay.")
            kind = optim.AdamW if decoupled.pop() else optim.Adam
        options = {"state_dtype": state_dtype} if self._names is _ADAM else {}
        groups = [
            {"params": [x.ours for x in links], **self._options(group), **options}
            for group, links in zip(theirs.param_groups, self._layout, strict=True)
        ]
        self.ours = kind(groups)
        self._tensors = {x.theirs: x.ours for links in self._layout for x in links}
        self._groups = {x: group for group in self.ours.param_groups for x in group["params"]}
        self.stepped: set[Tensor] = set()  # the parameters that have state on our side
        self._fetched: dict[Any, dict[str, Any]] = {}

    def mirrors(self, theirs: Any, weights: Weights) -> bool:
        return theirs is self.theirs and _layout(theirs, weights) == self._layout

    def follow(self) -> None:
        """Copy the options that have changed, such as the learning rate."""
        for theirs, ours in zip(self.theirs.param_groups, self.ours.param_groups, strict=True):
            ours.update({k: x for k, x in self._options(theirs).items() if ours[k] != x})

    def take(self) -> None:
        """Move in what PyTorch's side holds, as after its `load_state_dict`."""
        if (state := self.theirs.state) is not self:
            for x in self._tensors:
                self._put(x, state.pop(x, {}))
            self._fetched, self.theirs.state = {}, self
        for x in list(self._fetched):
            self._put(x, self._fetched[x])
            del self._fetched[x]

    def save(self, path: Path) -> None:
        """Write PyTorch's `state_dict()` as `torch.save` does, but a piece at a time."""
        self.take()
        with FakeTensorMode():
            blank = {x: {k: _blank(v) for k, v in self._state_of(x).items()} for x in self}
        with mock.patch.object(self.theirs, "state", blank):
            state_dict = self.theirs.state_dict()
        draft = path.with_suffix(".partial")
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            torch.save(state_dict, draft)
        with FakeTensorMode():
            places = torch.load(draft, weights_only=True)["state"]
        parameters = list(self._tensors)
        with draft.open("r+b") as file:
            for number, state in places.items():
                for name, x in self._state_of(parameters[number]).items():
                    file.seek(state[name].untyped_storage()._checkpoint_offset)
                    with_buffer(value_of(x), functools.partial(_write, file))
        os.replace(draft, path)

    def load(self, path: Path) -> None:
        """PyTorch's `load_state_dict` would hold all of it, and round it to the weights' dtype."""
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        self.theirs.load_state_dict(saved | {"state": {}})
        self.follow()
        self.take()
        numbers = [n for group in saved["param_groups"] for n in group["params"]]
        for x, number in zip(self._tensors, numbers, strict=True):
            self._put(x, saved["state"].pop(number, {}))

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        options = {k: float(x) if torch.is_tensor(x := group[k]) else x for k in self._names}
        return options | (
            {"betas": tuple(map(float, group["betas"]))} if "betas" in options else {}
        )

    def _state_of(self, theirs: Any) -> dict[str, Tensor]:
        """In PyTorch's formats."""
        state = self.ours._decoded(x := self._tensors[theirs], self._groups[x])
        return {k: v.astype(xp.float32) if k == "step" else v for k, v in state.items()}

    def _put(self, theirs: Any, state: Mapping[str, Any]) -> None:
        x = self._tensors[theirs]
        self.stepped.discard(x)
        for own in self.ours.state[x].values():
            empty(own)
        given = {k: torch.as_tensor(v) for k, v in state.items() if v is not None}
        if given:
            given.setdefault("step", torch.tensor(1))  # which PyTorch's SGD does not count
            wide = TORCH_DTYPES[x.dtype.computed_as]
            values = {
                k: moved_in(v.long() if k == "step" else v.to(wide), k, x.device)
                for k, v in given.items()
            }
            self.ours._load(x, self._groups[x], values)
            xp.realize([self.ours.state[x][k] for k in values.keys() & self.ours.state[x].keys()])
            self.stepped.add(x)

    def __getitem__(self, theirs: Any) -> dict[str, Any]:
        if theirs not in self._fetched:
            state = self._state_of(theirs) if theirs in self else {}
            self[theirs] = {k: moved_out(v) for k, v in state.items()}
        return self._fetched[theirs]

    def __setitem__(self, theirs: Any, state: dict[str, Any]) -> None:
        self._put(theirs, {})
        self._fetched[theirs] = state

    def __delitem__(self, theirs: Any) -> None:
        self._put(theirs, {})
        self._fetched.pop(theirs, None)

    def __contains__(self, theirs: Any) -> bool:
        return theirs in self._fetched or self._tensors.get(theirs) in self.stepped

    def __iter__(self) -> Iterator[Any]:
        return iter([x for x in self._tensors if x in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.defaultdict, (dict, dict(self))

    def pop(self, theirs: Any, default: Any = None) -> Any:
        return super().pop(theirs) if theirs in self else default


def _write(file: IO[bytes], buffer: Buffer) -> None:
    buffer.check()
    for start, piece in relayed(buffer.nbytes) if buffer.size else ():
        buffer.read_bytes(start, piece)
        file.write(piece.data)


def _blank(x: Tensor) -> Any:
    return torch.empty(x.shape, dtype=TORCH_DTYPES[x.dtype], device="cpu")


def _layout(optimizer: Any, weights: Weights) -> list[list[Any]]:
    return [[weights.links[id(x)] for x in group["params"]] for group in optimizer.param_groups]
