"""The `dynamic` of `jit`: which of a call's integers and axes each `Dim` stands for."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.sizes import Dim

# For each argument: a `Dim`, a dict from axes to them, or a dict of these by the argument's keys.
DynamicSpec = Mapping[str, Dim | Mapping[Any, Any]]


def by_argument(dynamic: DynamicSpec, signature: inspect.Signature) -> DynamicSpec:
    """`dynamic`, checked, and with what it says under `**kwargs` moved to the keywords' names."""
    parameters = signature.parameters
    rest = next((x.name for x in parameters.values() if x.kind is x.VAR_KEYWORD), None)
    found: dict[str, Any] = {}
    for name, spec in dynamic.items():
        if name not in parameters and rest is None:
            known = ", ".join(parameters)
            raise InputError(
                f"`dynamic` names {name!r}, but the function's arguments are: {known}."
            )
        if not all(isinstance(x, Dim) for x in dims_in(spec)):
            raise InputError(f"dynamic[{name!r}] must be a Dim, or a dict from axes to Dims.")
        if name != rest:
            found[name] = spec
        elif isinstance(spec, Mapping) and _is_by_key(spec):
            found |= spec
        else:
            raise InputError(f"dynamic[{name!r}] must name the keywords that it is for.")
    return found


def dims_in(spec: Any) -> Iterator[Dim]:
    if isinstance(spec, Mapping):
        for part in spec.values():
            yield from dims_in(part)
    else:
        yield spec


def for_leaves(spec: Any, structure: pytree.Structure, count: int) -> list[Any]:
    """For each leaf of an argument: a `Dim`, a dict from axes to them, or None."""
    if not _is_by_key(spec):
        return [spec] * count
    return [_at(spec, path) for path in pytree.paths(structure)]


def _at(spec: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        if _is_by_key(spec):
            spec = spec.get(key)
    if _is_by_key(spec):
        raise InputError(f"`dynamic` names the keys {list(spec)} of what is no dict.")
    return spec


def _is_by_key(spec: Any) -> bool:
    if spec is None or isinstance(spec, Dim):
        return False
    return any(isinstance(key, str) or not isinstance(x, Dim) for key, x in spec.items())
