"""An exported graph as plain data, and how it is run on tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import (
    CaptureError,
    DTypeError,
    InputError,
    ShapeError,
    SnuggradError,
    VerificationError,
)
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active, require
from snuggrad.frontend.base.sizes import Dim, as_size
from snuggrad.frontend.jit.foreign import copy_of, is_array
from snuggrad.frontend.tensor import Tensor
from snuggrad.pytorch.rules.common import checked
from snuggrad.pytorch.rules.values import Assertion

ARGUMENT = "argument "  # before its name, among the updates


class Unfinished:
    """What a rule gives in place of a tensor or a number, and only other rules can take."""

    def map(self, function: Callable[[Any], Any]) -> Self:
        """With `function` applied to the tensor that it stands for."""
        return self


@dataclass(frozen=True, slots=True)
class Value:
    """A value in the graph. If it is a tensor, it has the dtype and shape that PyTorch found."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | Dim | None, ...] = ()  # None for a size that follows from dynamic ones


@dataclass(frozen=True, slots=True)
class OperatorCall:
    result: Value
    rule: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    origin: str  # the operator, and the module that uses it

    @property
    def is_assertion(self) -> bool:
        return self.origin.startswith(("aten._assert", "_assert"))


@dataclass(frozen=True, slots=True)
class ExportedGraph:
    positional: tuple[str, ...]  # the names of the arguments that may come by position
    arguments: dict[str, Any]  # each a nest of values and of the constants that export fixed
    state: dict[Value, str]  # the path of each weight, buffer and constant
    steps: tuple[OperatorCall, ...]
    updates: dict[str, Value]  # by path, or by `ARGUMENT` and name
    result: Any

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The values of the arguments, which must be like those that the graph was traced with."""
        given = by_name(self.positional, args, kwargs)
        if given.keys() != self.arguments.keys():
            raise InputError(
                f"The model was exported with the arguments ({', '.join(self.arguments)}), so it "
                f"cannot take ({', '.join(given)})."
            )
        values: dict[str, Any] = {}
        sizes: dict[Dim, Any] = {}
        for name, nest in self.arguments.items():
            for value, x in _paired(name, nest, given[name]):
                values[value.name] = tensor = xp.asarray(copy_of(x, name) if is_array(x) else x)
                _check_argument(name, value, tensor, sizes)
        return values

    def run(self, values: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
        """The result, and the new value of each buffer that changes."""
        result, updates = _checked(*_run(self.steps, (self.result, self.updates), values))
        return result, updates

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that the graph writes to, by their keys among the updates."""
        given = by_name(self.positional, args, kwargs)
        pairs = [
            x for name, nest in self.arguments.items() for x in _paired(name, nest, given[name])
        ]
        return {
            ARGUMENT + value.name: x for value, x in pairs if ARGUMENT + value.name in self.updates
        }


class Subgraph:
    """A branch or the body of a loop, as a function."""

    def __init__(self, names: Sequence[str], steps: Sequence[OperatorCall], result: Any) -> None:
        self._names, self._steps, self._result = names, steps, result
        self.asserts = any(x.is_assertion for x in steps)

    def __call__(self, *operands: Any) -> Any:
        return _checked(*self.unchecked(*operands))

    def unchecked(self, *operands: Any) -> tuple[Any, Tensor | None]:
        """The result, and whether all assertions hold, if there are any."""
        return _run(self._steps, self._result, dict(zip(self._names, operands, strict=True)))


def _run(steps: Sequence[OperatorCall], result: Any, values: dict[str, Any]) -> tuple[Any, Any]:
    is_valid = None
    for step in steps:
        args, kwargs = _filled((step.args, step.kwargs), values)
        try:
            x = values[step.result.name] = _conformed(step.rule(*args, **kwargs), step.result)
        except SnuggradError as error:
            error.add_note(f"In {step.origin}.")
            raise
        if type(x) is Assertion:
            is_valid = x.is_valid if is_valid is None else is_valid & x.is_valid
    if any(isinstance(values[x.name], Unfinished) for x in values_in(result)):
        raise CaptureError(
            "The model returns a tensor whose length depends on values, which jit cannot plan. "
            "Keep the shape with torch.where, or run without jit."
        )
    return _filled(result, values), is_valid


def _checked(result: Any, is_valid: Tensor | None) -> Any:
    if is_valid is None:
        return result
    leaves, structure = pytree.flatten(result)
    tensors = {id(x): x for x in leaves if isinstance(x, Tensor)}
    guarded = {key: checked(x, is_valid) for key, x in tensors.items()}
    return pytree.unflatten(structure, (guarded.get(id(x), x) for x in leaves))


def values_in(nest: Any) -> list[Value]:
    return [x for x in pytree.leaves_of(nest) if type(x) is Value]


def by_name(
    positional: tuple[str, ...], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names = [*positional, *(f"argument {n}" for n in range(len(positional), len(args)))]
    given = dict(zip(names, args, strict=False))
    if twice := given.keys() & kwargs.keys():
        raise InputError(f"{', '.join(sorted(twice))} is given both by position and by name.")
    return given | dict(kwargs)


def _paired(name: str, nest: Any, given: Any) -> list[tuple[Value, Any]]:
    match nest:
        case Value() if given is not None:
            return [(nest, given)]
        case dict() if isinstance(given, Mapping) and given.keys() == nest.keys():
            return [pair for key in nest for pair in _paired(name, nest[key], given[key])]
        case tuple() | list() if isinstance(given, tuple | list) and len(given) == len(nest):
            return [pair for x, y in zip(nest, given, strict=True) for pair in _paired(name, x, y)]
        case None | int() | float() | str() if given.__class__ is type(nest) and given == nest:
            return []
    wanted = "a tensor" if isinstance(nest, Value) else repr(nest)
    raise InputError(f"The model was exported with {wanted} in {name}, which cannot change.")


def _check_argument(name: str, value: Value, x: Tensor, sizes: dict[Dim, Any]) -> None:
    if x.dtype is not value.dtype and not (active.autocast and _are_floats(x, value)):
        raise DTypeError(f"The model was exported with {value.dtype} for {name}, not {x.dtype}.")
    shape = x.shape

    def error() -> ShapeError:
        return ShapeError(
            f"The model was exported with the shape {value.shape} for {name}, so it cannot take "
            f"{shape}. The `dynamic` of from_torch says which sizes may change, and together."
        )

    if len(shape) != len(value.shape):
        raise error()
    for size, wanted in zip(shape, value.shape, strict=True):
        if isinstance(wanted, Dim):
            require(as_size(size) - wanted.min, error)
            require(wanted.max - as_size(size), error)
            wanted = sizes.setdefault(wanted, size)
        if wanted is None or as_size(size) != as_size(wanted):
            raise error()


def _are_floats(x: Tensor, value: Value) -> bool:
    return x.dtype.is_float and value.dtype is not None and value.dtype.is_float


def _filled(nest: Any, values: dict[str, Any]) -> Any:
    leaves, structure = pytree.flatten(nest)
    return pytree.unflatten(structure, (values[x.name] if type(x) is Value else x for x in leaves))


def _conformed(x: Any, value: Value) -> Any:
    """`x` in PyTorch's dtype, since its rules of promotion differ. Autocast chooses its own."""
    if value.dtype is None:
        return x
    if isinstance(x, Unfinished):
        return x.map(lambda data: _conformed(data, value))
    if x.ndim != len(value.shape) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(x.shape, value.shape, strict=True)
    ):
        raise VerificationError(f"A result has the shape {x.shape}, and {value.shape} in PyTorch.")
    is_settled = x.dtype is value.dtype or (active.autocast and _are_floats(x, value))
    return x if is_settled else x.astype(value.dtype)
