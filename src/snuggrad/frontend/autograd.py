"""Gradients as users ask for them: `backward`, `grad`, `value_and_grad` and `custom_gradient`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec

from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.core.operators import Op
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active, no_grad, switched
from snuggrad.frontend.base.handle import (
    MAX_PENDING,
    Handle,
    flush,
    gradient_of,
    node_of,
    point_at,
    set_gradient,
    shard_of,
    shard_of_gradient,
    sharded,
    value_of,
    wrap,
)
from snuggrad.frontend.base.mapping import innermost_vmap
from snuggrad.frontend.base.operands import as_node, tensor_node
from snuggrad.frontend.base.transaction import atomic, on_rollback
from snuggrad.graph import build
from snuggrad.graph.backward import Tape
from snuggrad.graph.node import Node, Reshape
from snuggrad.graph.tape import GradientError, TapeEntry, Tracked, detached, recorded

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor

P = ParamSpec("P")

# Each is called with the tensors that a `backward` gave gradients, in the order of their first use.
after_backward: list[Callable[[Sequence[Handle]], None]] = []


@atomic
def backward(
    x: Handle,
    gradient: Handle | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> None:
    """Add the gradient of `x` to the `.grad` of each tensor that requires one.

    Outside `jit`, `x` and the gradients are computed now, in one program.
    """
    if innermost_vmap():
        raise GradientError(
            "backward cannot run inside vmap, since all examples would share each `.grad`. Use "
            "sg.grad inside it, or call backward on its result."
        )
    with switched(is_recording=True, may_flush=False):
        result = node_of(x)
        if not isinstance(result, Tracked):
            raise GradientError(
                "This tensor does not depend on any that requires a gradient. Was it made under "
                "no_grad, or from detached tensors?"
            )
        tape = Tape(result)
        owners = {leaf: leaf.owner() for leaf in tape.leaves}
        wanted = {leaf: x for leaf, x in owners.items() if x is not None and x._leaf is not None}
        written: list[Handle] = []
        reached: list[Handle] = []
        found = tape.gradients(_seed(result, gradient), wanted, create_graph, _host_steps())
        for owner, node in _on_shards(x, {wanted[leaf]: node for leaf, node in found.items()}):
            if (total := gradient_of(owner)) is None:
                set_gradient(owner, total := wrap(node))
            else:
                before = node_of(total) if create_graph else value_of(total)
                point_at(total, build.elementwise(Op.ADD, before, node))
            written.append(total)
            reached.append(owner)
    if not (create_graph if retain_graph is None else retain_graph):
        on_rollback(tape.restorer())
        tape.release()
    flush([x, *written])
    if active.capture:
        active.capture.watch(after_backward, "what follows backward")
    for hook in after_backward:
        hook(reached)


def _host_steps() -> list[Node]:
    return active.capture.host_steps if active.capture else []


def _on_shards(result: Handle, gradients: dict[Handle, Node]) -> list[tuple[Handle, Node]]:
    """For a sharded tensor, its shard gets that part of the mean of the ranks' gradients."""
    if any(map(sharded, gradients)):  # in one program, since each exchange computes its operand
        flush([result, *map(wrap, gradients.values())])
    pairs = reversed(gradients.items())
    return [(shard_of(x), shard_of_gradient(x, node)) for x, node in pairs][::-1]


def _seed(result: Node, gradient: Handle | None) -> Node:
    if gradient is None:
        if result.size != 1:
            raise ShapeError(
                f"Only a single number has a gradient, not a tensor of shape {result.shape}. "
                "Take its sum or its mean."
            )
        return build.filled_like(result, 1)
    return _fitted(gradient, result, "The gradient")


def _fitted(gradient: Any, value: Node, what: str) -> Node:
    node = as_node(gradient, value.device)
    if node.shape != value.shape:
        raise ShapeError(f"{what} has the shape {node.shape}, but its tensor has {value.shape}.")
    return build.cast(node, value.dtype)


def value_and_grad(
    function: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[P, tuple[Any, Any]]:
    """A function that gives the single number that `function` gives, and its gradient.

    The gradient is with respect to the arguments at `argnums`, which are tensors or containers of
    them, and has their structure. With `has_aux`, `function` gives a pair, whose first is the
    number. No `.grad` changes.
    """
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function, updated=())
    def differentiated(*args: P.args, **kwargs: P.kwargs) -> tuple[Any, Any]:
        if not all(0 <= n < len(args) for n in numbers) or len(set(numbers)) < len(numbers):
            raise InputError(f"argnums is {argnums}, but there are {len(args)} arguments.")
        tensors, structure = pytree.flatten([args[n] for n in numbers], dataclass_too=True)
        marks = [_marked(x) for x in tensors]
        swapped = dict(zip(numbers, pytree.unflatten(structure, map(wrap, marks)), strict=True))
        records = *active.differentiated, *(mark.record for mark in marks)
        with switched(is_recording=True, differentiated=records):
            call: Callable[..., Any] = function
            returned = call(*[swapped.get(n, x) for n, x in enumerate(args)], **kwargs)
            if has_aux and not (isinstance(returned, tuple) and len(returned) == 2):
                raise InputError("With has_aux, the function must return a pair.")
            result = tensor_node(returned[0] if has_aux else returned)
        with switched(may_flush=False):
            nodes, is_recorded = _gradients_at(result, marks)
            found = list(map(wrap, nodes))
            if not is_recorded:
                leaves, form = pytree.flatten(returned, dataclass_too=True)
                returned = pytree.unflatten(form, map(_detached, leaves))
        if any(value_of(x).depth > MAX_PENDING for x in found):
            flush([wrap(result), *found])  # together, or each would repeat the others' work
        gradients = pytree.unflatten(structure, found)
        return returned, gradients[0] if isinstance(argnums, int) else tuple(gradients)

    return differentiated


def refuse_reading(x: Handle) -> None:
    if is_differentiated(x):
        raise GradientError(
            "This tensor is being differentiated, and no gradient passes through a Python "
            "number or a NumPy array. Use snuggrad's functions in place of math's and "
            "NumPy's, or read x.detach() if the value is meant as a constant."
        )


def is_differentiated(x: Handle) -> bool:
    """Whether `x` depends on an argument of a `grad` that is under way."""
    wanted, pending, seen = set(active.differentiated), [node_of(x)], set()
    for node in pending:
        if isinstance(node, Tracked) and node.record not in seen:
            if node.record in wanted:
                return True
            seen.add(node.record)
            pending += node.record.inputs if isinstance(node.record, TapeEntry) else ()
    return False


def _marked(x: Any) -> Tracked:
    """The value of `x` at a new place on the tape, which only this use of it leads to."""
    if not (node := tensor_node(x)).dtype.is_float:
        raise DTypeError(f"Only floats have gradients, not {node.dtype}. Check argnums.")
    return Tracked(detached(node), TapeEntry(Reshape(), (node,)))


def _detached(value: Any) -> Any:
    return wrap(value_of(value)) if isinstance(value, Handle) else value


def _gradients_at(result: Node, marks: list[Tracked]) -> tuple[list[Node], bool]:
    """Also says whether they are on the tape, as they are if anything further out may need it."""
    seed, ends = _seed(result, None), dict.fromkeys(mark.record for mark in marks)
    found, is_recorded = {}, active.is_recording
    if isinstance(result, Tracked):
        tape = Tape(result, ends)
        is_recorded &= tape.has_other_sources(ends)
        found = tape.gradients(seed, ends, is_recorded, _host_steps())
    return [found.get(x.record) or build.filled_like(x, 0) for x in marks], is_recorded


def grad(
    function: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[P, Any]:
    """Like `value_and_grad`, but gives only the gradient or, with `has_aux`, (gradient, aux)."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def differentiated(*args: P.args, **kwargs: P.kwargs) -> Any:
        returned, gradient = both(*args, **kwargs)
        return (gradient, returned[1]) if has_aux else gradient

    return differentiated


def custom_gradient(
    gradient: Callable[..., Any],
) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """A decorator that gives a function of tensors a gradient of its own.

    It is called as `gradient(g, result, *args, **kwargs)`, where `g` is the gradient of the result.
    It returns a tuple with a tensor or None for each tensor among `args`, or for one, just that.
    Tensors that the function reaches in other ways are constants.
    """

    def decorate(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
        name = getattr(function, "__name__", "a function")

        @functools.wraps(function, updated=())
        def with_gradient(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            if active.capture:
                active.capture.watch((function, gradient), name)
            places = [n for n, x in enumerate(args) if isinstance(x, Handle)]
            others = [None if isinstance(x, Handle) else x for x in args]
            inputs = tuple(tensor_node(args[n]) for n in places)
            context = {"autocast": active.autocast, "substitutes": active.substitutes}

            # Keyword tensors are on the tape too, so that `vmap` and loops see what the rule reads.
            named = {k: _keyword(x, k, name) for k, x in kwargs.items() if isinstance(x, Handle)}

            def rule(g: Node, result: Node, nodes: tuple[Node, ...]) -> list[Node | None]:
                inputs = nodes[: len(places)]
                given = dict(zip(places, map(wrap, inputs), strict=True))
                keywords = kwargs | dict(zip(named, map(wrap, nodes[len(places) :]), strict=True))
                values = [given.get(n, x) for n, x in enumerate(others)]
                with switched(is_recording=True, **context):
                    parts = gradient(wrap(g), wrap(result), *values, **keywords)
                    parts = parts if isinstance(parts, tuple | list) else [parts]
                    if len(parts) != len(inputs):
                        raise GradientError(
                            f"{name} needs {len(inputs)} gradients, but was given {len(parts)}."
                        )
                    return [
                        None if part is None else _fitted(part, x, f"A gradient of {name}")
                        for part, x in zip(parts, inputs, strict=True)
                    ] + [build.filled_like(x, 0) for x in nodes[len(places) :]]

            with no_grad():
                value = tensor_node(function(*args, **kwargs))
            return wrap(recorded(value, rule, (*inputs, *named.values())))

        return with_gradient

    return decorate


def _keyword(x: Handle, key: str, function: str) -> Node:
    """It gets no gradient. In a loop or a branch, only the backward pass knows if it needs one."""

    def refuse(*_: object) -> NoReturn:
        raise InputError(f"Pass {key} to {function} by position, to get its gradient.")

    if isinstance(node := node_of(x), Tracked) and not (
        active.capture and active.capture.is_region
    ):
        refuse()
    return recorded(detached(node), refuse, (node,)) if isinstance(node, Tracked) else node
