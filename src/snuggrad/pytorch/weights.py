"""Copies PyTorch's weights and buffers into a tree of our modules, under the same paths."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from snuggrad.frontend import array_api as xp
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.module import Parameter
from snuggrad.pytorch.module import WeightHolder
from snuggrad.pytorch.tensors import from_tensor, identity_of


def copy_module(module: Any, root: WeightHolder, device: str | None, release: bool) -> None:
    """With `release`, only one tensor at a time is in memory twice."""
    holders: dict[int, WeightHolder] = {id(module): root}
    places: dict[Any, list[tuple[Any, str, str]]] = {}  # of each tensor, which may be tied
    for path, part in module.named_modules():
        holder = holders[id(part)]
        for name, child in part._modules.items():
            if child is not None:
                setattr(holder, name, holders.setdefault(id(child), WeightHolder(child.training)))
        for name in [k for k, x in (part._parameters | part._buffers).items() if x is not None]:
            vars(holder)[name] = None  # so that the order is PyTorch's
            key = name in part._parameters, identity_of(_member(part, name))
            places.setdefault(key, []).append((part, name, f"{path}.{name}".lstrip(".")))
    for (is_parameter, _), tied in places.items():
        x = _member(*tied[0][:2])
        copy = _copy(x, tied[0][2], is_parameter, device)
        empty = torch.empty_like(x, device="meta")
        empty = torch.nn.Parameter(empty, x.requires_grad) if is_parameter else empty
        for part, name, _ in tied:
            is_saved = name not in part._non_persistent_buffers_set
            _put(holders[id(part)], name, copy, is_saved)
            if release and is_saved:
                setattr(part, name, empty)


def copy_tensors(
    tensors: dict[str, Any],
    root: WeightHolder,
    device: str | None,
    parameters: Collection[str] = (),
    saved: Collection[str] = (),
) -> None:
    """Each goes to its path. Those in `saved` are part of the state dict."""
    copies: dict[Any, Tensor] = {}
    for path, x in tensors.items():
        *parents, name = path.split(".")
        owner = root
        for parent in parents:
            if parent not in vars(owner):
                setattr(owner, parent, WeightHolder(owner.training))
            owner = vars(owner)[parent]
        if (key := (path in parameters, identity_of(x))) not in copies:
            copies[key] = _copy(x, path, path in parameters, device)
        _put(owner, name, copies[key], path in saved)


def _member(module: Any, name: str) -> Any:
    return module._parameters[name] if name in module._parameters else module._buffers[name]


def _copy(x: Any, path: str, is_parameter: bool, device: str | None) -> Tensor:
    copy = from_tensor(x, path, device)
    if is_parameter:
        copy = Parameter(copy, x.requires_grad)
    elif x.requires_grad and x.is_leaf:
        copy.requires_grad_()
    if copy.device != "meta":
        xp.realize(copy)
    return copy


def _put(owner: WeightHolder, name: str, x: Tensor, is_saved: bool) -> None:
    if isinstance(x, Parameter):
        setattr(owner, name, x)
    else:
        owner.register_buffer(name, x, persistent=is_saved)
