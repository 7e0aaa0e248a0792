"""`vmap`: turns a function of one example into a function of a batch, as in JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.core.index import Size
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import switched
from snuggrad.frontend.base.handle import MAX_PENDING, Handle, flush, node_of, value_of, wrap
from snuggrad.frontend.base.mapping import MappedScope
from snuggrad.frontend.base.operands import as_number
from snuggrad.frontend.base.sizes import SizeLike, as_axis, as_shape
from snuggrad.frontend.ops.creation import asarray
from snuggrad.graph.batching.rules import moved
from snuggrad.graph.batching.transform import is_batched
from snuggrad.graph.node import Node

Axis = int | None


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_size: SizeLike | None = None,
) -> Callable[..., Any]:
    """A function that gives what `fun` gives for each slice of its arguments, stacked.

    `in_axes` is the axis to slice along, or None for what all examples share. It may be a tuple
    with an entry for each positional argument, and an entry may be a container like its argument.
    Keyword arguments are sliced along axis 0. `out_axes` says in the same way where the results get
    their new axis. `axis_size` is the number of examples, which is needed if nothing is sliced.

    `fun` is called once. It cannot read values, or write to what is shared. Each example draws
    random numbers of its own.
    """
    if not callable(fun):
        raise DTypeError(f"vmap takes a function, not {type(fun).__name__}.")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.flatten((args, kwargs), dataclass_too=True)
        axes = _axes_of_leaves((in_axes, 0), structure, "in_axes", "the structure of the arguments")
        wholes = _sliced(leaves, axes)
        scope = MappedScope(_size_of(list(wholes.values()), axis_size))
        device = next((x.device for x in wholes.values()), None)
        with scope.tracing():
            for n, whole in wholes.items():
                leaves[n] = wrap(scope.example(whole))
            rows, named = pytree.unflatten(structure, leaves)
            each = in_axes if isinstance(in_axes, tuple) else [in_axes] * len(args)
            given = [
                x if axis is None else row for x, row, axis in zip(args, rows, each, strict=True)
            ]
            leaves, structure = pytree.flatten(fun(*given, **named), dataclass_too=True)
            axes = _axes_of_leaves(out_axes, structure, "out_axes", "the structure of the result")
            results = _results(leaves, axes, device)
        nodes = scope.rewritten(list(results.values()))
        with switched(may_flush=False):
            for (n, old), new in zip(results.items(), nodes, strict=True):
                leaves[n] = wrap(_placed(scope, new, old, axes[n]))
        if any(value_of(leaves[n]).depth > MAX_PENDING for n in results):
            flush(leaves[n] for n in results)  # together, or each would repeat the others' work
        return pytree.unflatten(structure, leaves)

    return mapped


def _axes_of_leaves(axes: Any, structure: pytree.Structure, name: str, what: str) -> list[Axis]:
    """`axes` has the top of this structure. An axis stands for all the leaves below its place."""
    given, _ = pytree.flatten(axes, dataclass_too=True)
    if not all(axis is None or type(axis) is int for axis in given):
        raise DTypeError(f"{name} must hold integers and None, not {given}.")

    def spread(own: Any, structure: pytree.Structure) -> list[Axis]:
        if structure is None and (own is None or type(own) is int):
            return [own]
        outline: Any = structure or (None, (), ())
        kind, keys, parts = outline
        if own is None or type(own) is int:
            entries = [own] * len(parts)
        elif isinstance(own, dict) and kind and issubclass(kind, dict) and {*own} == {*keys}:
            entries = [own[key] for key in keys]
        elif isinstance(own, tuple | list) and kind and keys is None and len(own) == len(parts):
            entries = list(own)
        elif type(own) is kind and keys is not None and not isinstance(own, dict):
            entries = [getattr(own, key) for key in keys]
        else:
            shown = pytree.unflatten(structure, iter(lambda: "x", None))
            raise InputError(f"{name} has {own!r} where {what} is {shown!r}.")
        return [axis for pair in zip(entries, parts, strict=True) for axis in spread(*pair)]

    return spread(axes, structure)


def _sliced(leaves: Sequence[Any], axes: Sequence[Axis]) -> dict[int, Node]:
    """By their places, the leaves that are mapped, with that axis first."""
    device, found = next((x.device for x in leaves if isinstance(x, Handle)), None), {}
    for n, (x, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis is None or x is None:
            continue
        if not isinstance(x, Handle | np.ndarray):
            raise DTypeError(
                f"vmap cannot slice a {type(x).__name__}. Give it None in in_axes, to share it."
            )
        if not -x.ndim <= axis < x.ndim:
            raise ShapeError(
                f"vmap cannot slice axis {axis} of an argument of shape {x.shape}. To share it "
                "among the examples, give it None in in_axes."
            )
        node = node_of(x if isinstance(x, Handle) else asarray(x, device=device))
        found[n] = moved(node, axis % x.ndim, 0)
    return found


def _size_of(wholes: Sequence[Node], axis_size: SizeLike | None) -> Size:
    sizes = [*(x.shape[0] for x in wholes), *(() if axis_size is None else as_shape([axis_size]))]
    if not sizes:
        raise InputError("vmap needs an argument to slice, or an axis_size.")
    if len(set(sizes)) > 1:
        raise ShapeError(f"The axes that vmap slices must have one size, but have {sizes}.")
    return sizes[0]


def _results(leaves: Sequence[Any], axes: Sequence[Axis], device: str | None) -> dict[int, Node]:
    """By their places, the leaves that become tensors. Any other stays as it is."""
    found = {}
    for n, (x, axis) in enumerate(zip(leaves, axes, strict=True)):
        if isinstance(x, Handle):
            found[n] = node_of(x)
        elif x is not None and axis is not None:
            if not isinstance(x, np.ndarray) and as_number(x) is None:
                raise DTypeError(
                    f"vmap cannot stack a {type(x).__name__}. Give it None in out_axes, to keep it."
                )
            found[n] = node_of(asarray(x, device=device))
    return found


def _placed(scope: MappedScope, new: Node, old: Node, axis: Axis) -> Node:
    if axis is not None:
        return moved(scope.for_each(new, old), 0, as_axis(axis, len(old.shape) + 1))
    if is_batched(new, old):
        raise InputError(
            f"out_axes is None for a result of shape {old.shape}, which differs between examples."
        )
    return new
