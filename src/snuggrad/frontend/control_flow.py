"""Loops and branches that stay in the graph: `scan`, `while_loop` and `cond`, as in JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from snuggrad.core.dtypes import bool_, promote_with_number
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.core.index import Size
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.handle import Handle, wrap
from snuggrad.frontend.base.operands import as_node, as_number, filled, number_dtype
from snuggrad.frontend.base.scope import Scope
from snuggrad.frontend.base.sizes import Dynamic, SizeLike, as_shape
from snuggrad.graph import build, region_tape
from snuggrad.graph.node import Node
from snuggrad.graph.tape import detached
from snuggrad.runtime.registry import get_device


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: SizeLike | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`. Gives the last carry and each `y`.

    `f` is traced and compiled once, whatever the length. The carry, `xs` and `y` may be tensors, or
    tuples, lists, dicts and dataclasses of them. With `reverse`, the last row comes first.
    """
    starts, sequences = _Tree(init), _Tree(xs)
    device = _device_of(starts, sequences)
    first, rows = starts.nodes(device), sequences.nodes(device)
    count = _length_of(rows, length)
    scope = Scope("scan", device)
    carries, row = scope.parameters(first), scope.parameters(rows, skipped_axes=1)
    with scope.tracing():
        returned = f(starts.filled(carries), sequences.filled(row))
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise InputError("The function of a scan must return a pair: the carry and an output.")
        following, ys = starts.like(returned[0], first, "The carry of a scan"), _Tree(returned[1])
        own = ys.nodes(device)
    traced, operands = scope.closed([*carries, *row], [*first, *rows], [[*following, *own]])
    count_of_carries = len(first) + len(scope.state)
    values = region_tape.scan(traced, operands, count_of_carries, len(rows), count, bool(reverse))
    values = scope.without_state(values)
    return starts.filled(values[: len(first)]), ys.filled(values[len(first) :])


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Run `val = body_fun(val)` for as long as `cond_fun(val)` is true. It has no gradient."""
    starts = _Tree(init_val)
    first = starts.nodes(device := _device_of(starts))
    scope = Scope("while_loop", device)
    carries = scope.parameters(first)
    with scope.tracing(may_write=False):
        flag = _predicate(cond_fun(starts.filled(carries)), device, "The result of cond_fun")
    with scope.tracing():
        following = starts.like(
            body_fun(starts.filled(carries)), first, "The value of a while_loop"
        )
    traced, operands = scope.closed(carries, first, [[flag], following])
    return starts.filled(scope.without_state(region_tape.while_loop(traced, operands)))


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands)` if `pred` is true, or else `false_fun(*operands)`. Only that one runs.

    Both are traced, and must give the same structure, shapes and dtypes. If `pred` is a Python
    value, only the function that it chooses is called.
    """
    if not isinstance(pred, Handle | Dynamic | np.ndarray):
        if as_number(pred) is None:
            raise DTypeError(f"The predicate of cond must be a tensor, not {type(pred).__name__}.")
        return (true_fun if pred else false_fun)(*operands)
    given = _Tree(operands)
    device = _device_of(_Tree(pred), given)
    flag, nodes = _predicate(pred, device, "The predicate of cond"), given.nodes(device)
    scope = Scope("cond", device)
    parameters = scope.parameters(nodes)
    with scope.tracing():
        returned = _Tree(true_fun(*given.filled(parameters)))
        if_true = returned.nodes(device)
    with scope.tracing():
        other = false_fun(*given.filled(parameters))
        if_false = returned.like(other, if_true, "The result of a cond")
    traced, nodes = scope.closed(parameters, nodes, [if_true, if_false])
    traced = replace(traced, results=traced.results[::-1])
    return returned.filled(scope.without_state(region_tape.branch(traced, flag, nodes)))


class _Tree:
    """A nested container of tensors, arrays and numbers. None is an empty part of it."""

    def __init__(self, value: Any) -> None:
        self._all, self._structure = pytree.flatten(value, dataclass_too=True)
        self.leaves = [x for x in self._all if x is not None]

    def nodes(self, device: str) -> list[Node]:
        return [_node(x, device) for x in self.leaves]

    def filled(self, nodes: Sequence[Node]) -> Any:
        tensors = map(wrap, nodes)
        leaves = [None if x is None else next(tensors) for x in self._all]
        return pytree.unflatten(self._structure, leaves)

    def like(self, value: Any, own: Sequence[Node], what: str) -> list[Node]:
        """The nodes of `value`, which must have this structure and the types of `own`."""
        other = _Tree(value)
        places, found = self._by_path(), other._by_path()  # a dict may list its keys in any order
        if found.keys() != places.keys():
            raise InputError(
                f"{what} must keep its structure, but is {self._outline()} and then "
                f"{other._outline()}."
            )
        leaves = [found[path] for path in places]
        nodes = [_node(x, like.device, like) for x, like in zip(leaves, own, strict=True)]
        for number, (x, like) in enumerate(zip(nodes, own, strict=True)):
            if (x.shape, x.dtype) != (like.shape, like.dtype):
                raise (DTypeError if x.shape == like.shape else ShapeError)(
                    f"{what} must keep its shapes and dtypes, but its tensor {number} is "
                    f"{like.dtype}{list(like.shape)} and then {x.dtype}{list(x.shape)}."
                )
        return nodes

    def _by_path(self) -> dict[Any, Any]:
        pairs = zip(pytree.paths(self._structure), self._all, strict=True)
        return {path: x for path, x in pairs if x is not None}

    def _outline(self) -> Any:
        return pytree.unflatten(
            self._structure, (None if x is None else "tensor" for x in self._all)
        )


def _node(value: Any, device: str, like: Node | None = None) -> Node:
    """A number takes the dtype of `like`, if it would in arithmetic."""
    if (number := as_number(value)) is None:
        return as_node(value, device)
    kind = 0 if isinstance(number, Dynamic) else number
    dtype = promote_with_number(like.dtype, kind) if like else number_dtype(number)
    return filled(number, (), dtype, device)


def _device_of(*trees: _Tree) -> str:
    tensors = (x for tree in trees for x in tree.leaves if isinstance(x, Handle))
    return next((x.device for x in tensors), None) or get_device(None).name


def _predicate(value: Any, device: str, what: str) -> Node:
    node = detached(_node(value, device))
    if node.size != 1:
        raise ShapeError(f"{what} must be one value, not of shape {node.shape}. Use sg.where.")
    return build.cast(build.reshape(node, ()), bool_)


def _length_of(sequences: Sequence[Node], length: SizeLike | None) -> Size:
    if not all(x.shape for x in sequences):
        raise ShapeError("A scan runs along the first axis of xs, but one of them has no axes.")
    lengths = [*(x.shape[0] for x in sequences), *(() if length is None else as_shape([length]))]
    if not lengths:
        raise InputError("A scan needs xs or a length.")
    if len(set(lengths)) > 1:
        raise ShapeError(f"The xs and the length of a scan must agree, but are {lengths}.")
    return lengths[0]
