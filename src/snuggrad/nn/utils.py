"""Gradient clipping, and calling a module on other weights than its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterable, Mapping
from typing import Any

from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active, enable_grad, no_grad, switched
from snuggrad.frontend.base.handle import (
    node_of,
    of_each_shard,
    point_at,
    shard_of,
    sharded,
    value_of,
    wrap,
)
from snuggrad.frontend.base.operands import tensor_node
from snuggrad.frontend.base.transaction import atomic
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.functional.precision import widened
from snuggrad.nn.module import Module, keeping_tensors

__all__ = ["clip_grad_norm_", "clip_grad_value_", "functional_call"]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else dict.fromkeys(parameters)
    return [x.grad for x in tensors if x.grad is not None]


def _powers(gradients: list[Tensor], power: float) -> Tensor:
    """The sum of the magnitudes to that power or, for an infinite one, the largest."""
    if cut := [g for g in gradients if sharded(g)]:
        joint = of_each_shard(cut[0], _powers([*map(shard_of, cut)], power))
        if whole := [g for g in gradients if not sharded(g)]:
            joint = xp.concat([joint, _powers(whole, power)[None]])
        return joint.max() if power == math.inf else joint.sum()
    if power == math.inf:
        return functools.reduce(xp.maximum, [widened(g).abs().max() for g in gradients])
    return xp.stack([(widened(g).abs() ** power).sum() for g in gradients]).sum()


@atomic
@no_grad()
@switched(may_flush=False)
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float | Tensor, norm_type: float = 2.0
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Gives the norm before."""
    if not norm_type > 0:
        raise InputError(f"norm_type must be positive, not {norm_type}.")
    gradients = [g for g in _gradients(parameters) if g.size]
    if not gradients:
        return xp.zeros(())
    devices = list(dict.fromkeys(g.device for g in gradients))
    parts = [
        _powers([g for g in gradients if g.device == device], norm_type).to(devices[0])
        for device in devices
    ]
    if norm_type == math.inf:
        norm = functools.reduce(xp.maximum, parts)
    else:
        norm = functools.reduce(xp.add, parts) ** (1 / norm_type)
    factor = xp.minimum(max_norm / (norm + 1e-6), 1)
    factors = {device: factor.to(device) for device in devices}
    for g in map(shard_of, gradients):
        g *= factors[g.device]
    return norm


@atomic
@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    for g in map(shard_of, _gradients(parameters)):
        g[...] = g.clip(-clip_value, clip_value)


def functional_call(
    module: Module,
    tensors: Mapping[str, Tensor],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Call `module` with these `tensors` in place of the parameters and buffers of their names.

    So `sg.grad` and `sg.vmap` can take weights as arguments. The module's own do not change, for
    other threads either, and a tied weight is replaced under all its names. `args` is a tuple, or
    the one argument. A write to a buffer goes to the tensor that replaces it.
    """
    own = dict(module.named_buffers()) | module._state()
    if unknown := [name for name in tensors if name not in own]:
        raise InputError(f"This {type(module).__name__} has no {', '.join(map(str, unknown))}.")
    chosen: dict[int, Tensor] = {}
    for name, x in tensors.items():
        if sharded(own[name]):
            raise InputError(f"{name} is sharded, so it cannot be replaced.")
        if tensor_node(x).shape != own[name].shape:
            raise ShapeError(f"{name} has the shape {own[name].shape}, not {x.shape}.")
        if chosen.setdefault(id(own[name]), x) is not x:
            raise InputError(f"{name} is tied to another of the tensors. Give only one of them.")
    with enable_grad():
        copies = {key: wrap(node_of(x)) for key, x in chosen.items()}
        args, kwargs = _pinned((args if isinstance(args, tuple) else (args,), kwargs), chosen)
    before = {key: value_of(x) for key, x in copies.items()}
    with switched(substitutes={**(active.substitutes or {}), **copies}), keeping_tensors(module):
        result = _pinned(module(*args, **(kwargs or {})), chosen)
    for key, x in copies.items():
        if value_of(x) is not before[key]:
            point_at(chosen[key], node_of(x))
    return result


def _pinned(value: Any, replaced: Container[int]) -> Any:
    """Arguments or results, in which the module's own tensors keep their present meaning."""
    leaves, structure = pytree.flatten(value, dataclass_too=True)
    if not any(id(x) in replaced for x in leaves):
        return value
    with enable_grad():
        leaves = [wrap(node_of(x)) if id(x) in replaced else x for x in leaves]
    return pytree.unflatten(structure, leaves)
