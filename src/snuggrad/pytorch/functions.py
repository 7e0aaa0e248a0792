"""Traces a `torch.autograd.Function` with its own backward.

Both passes are traced in line. The backward starts from `cotangent` nodes, which stand for the
gradients of the results, and ends in a `with_gradient` node, which gives the results.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import _is_setup_context_defined, _SingleLevelFunction
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from snuggrad.pytorch.names import Missing
from snuggrad.pytorch.tensors import address_of

_library = torch.library.Library("snuggrad", "FRAGMENT")
_library.define("cotangent(Tensor result) -> Tensor")
_library.impl("cotangent", torch.zeros_like, "CompositeExplicitAutograd")
_library.define(
    "with_gradient(Tensor[] results, Tensor[] inputs, Tensor[] cotangents, Tensor[] gradients) "
    "-> Tensor[]"
)
_library.impl(
    "with_gradient", lambda results, *_: [x.clone() for x in results], "CompositeExplicitAutograd"
)
WITH_GRADIENT = torch.ops.snuggrad.with_gradient.default
# Their functions belong to operators that have rules, or to hooks, which are refused.
_PYTORCHS = "torch._higher_order_ops", "torch._library", "torch.nn.modules._functions"


@contextlib.contextmanager
def tracing_functions(module: Any) -> Iterator[Missing]:
    """Lists the functions that cannot be kept."""
    lost: Missing = []
    tracer = threading.get_ident()

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != tracer or function.__module__.startswith(_PYTORCHS):
            return super(_SingleLevelFunction, function).apply(*args, **kwargs)
        if function is CheckpointFunction:  # the planner chooses what to compute again
            return args[0](*args[2:])
        return _traced(function, args, kwargs, [*module.parameters(), *module.buffers()], lost)

    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True):
        yield lost


class _Context:
    def __init__(self, args: tuple[Any, ...]) -> None:
        # A weight that is frozen now may be trained later.
        self.needs_input_grad = tuple(torch.is_grad_enabled() and _is_float(x) for x in args)
        self.saved_tensors = self.dirty_tensors = self.non_differentiable = tuple[Any, ...]()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """There is no forward mode."""

    def set_materialize_grads(self, value: bool) -> None:
        """A result without a gradient always gets zeros."""


def _traced(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], state: list[Any], lost: Missing
) -> Any:
    context = _Context(args)
    with torch.no_grad():
        if _is_setup_context_defined(function.setup_context):
            returned = function.forward(*args, **kwargs)
            function.setup_context(context, args, returned)
        else:
            returned = function.forward(context, *args, **kwargs)
    results = list(returned) if isinstance(returned, tuple) else [returned]
    tracked = [
        n
        for n, x in enumerate(results)
        if _is_float(x) and not _among(x, context.non_differentiable)
    ]
    if not (tracked and any(context.needs_input_grad)):
        return returned
    cotangents = [torch.ops.snuggrad.cotangent(x) if torch.is_tensor(x) else None for x in results]
    given = [
        torch.zeros_like(x) if torch.is_tensor(x) and n not in tracked else cotangents[n]
        for n, x in enumerate(results)
    ]
    versions = [x._version for x in state]
    gradients = _backward(function, context, given, {address_of(x) for x in state})
    if versions != [x._version for x in state]:
        lost.append(("a backward that writes to a buffer or a weight", function.__name__))
    gradients = gradients if isinstance(gradients, tuple | list) else [gradients]
    if len(gradients) < len(args):
        raise TypeError(f"{function.__name__} gives {len(gradients)} gradients, not {len(args)}.")
    pairs = [
        (x, g) for x, g in zip(args, gradients, strict=False) if _is_float(x) and g is not None
    ]
    marked = torch.ops.snuggrad.with_gradient(
        [results[n] for n in tracked],
        [x for x, _ in pairs],
        [cotangents[n] for n in tracked],
        [g.sum_to_size(x.shape).to(x.dtype) for x, g in pairs],
    )
    for n, x in zip(tracked, marked, strict=True):
        results[n] = results[n].copy_(x) if _among(results[n], context.dirty_tensors) else x
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _backward(function: Any, context: _Context, given: list[Any], state: set[int]) -> Any:
    """It runs ahead of the rest of the model, so it gets copies of what it might write to."""
    copies: dict[int, Any] = {}

    def own(x: Any) -> Any:
        return x if address_of(x) in state else copies.setdefault(id(x), x.clone())

    context = copy.copy(context)
    vars(context).update(tree_map_only(torch.Tensor, own, vars(context)))
    is_vjp = function.vjp is not torch.autograd.Function.vjp
    with torch.no_grad():
        return (function.vjp if is_vjp else function.backward)(context, *given)


def _is_float(x: Any) -> bool:
    return torch.is_tensor(x) and bool(x.is_floating_point())


def _among(x: Any, tensors: tuple[Any, ...]) -> bool:
    return any(x is y for y in tensors)


def backward_nodes(graph: Any) -> set[Any]:
    """Those that depend on a cotangent."""
    found: set[Any] = set()
    for node in graph.nodes:
        if node.target is torch.ops.snuggrad.cotangent.default or (
            node.target is not WITH_GRADIENT and not found.isdisjoint(node.all_input_nodes)
        ):
            found.add(node)
    return found
