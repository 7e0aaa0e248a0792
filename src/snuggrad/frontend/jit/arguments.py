"""Sorts the arguments under `jit` into tensors, dynamic sizes, and what must stay the same."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from snuggrad.core.dtypes import Number
from snuggrad.core.errors import CaptureError, InputError, ShapeError
from snuggrad.core.index import Size, Var
from snuggrad.core.shapes import Shape
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.handle import Handle, value_of, wrap
from snuggrad.frontend.base.sizes import Dim, as_axis, shown
from snuggrad.frontend.base.spec import Spec
from snuggrad.frontend.jit.dynamic import DynamicSpec, dims_in, for_leaves
from snuggrad.frontend.jit.foreign import copy_of, dtype_of, is_array
from snuggrad.frontend.jit.guards import Guards
from snuggrad.frontend.jit.snapshots import plain_key
from snuggrad.graph import build
from snuggrad.runtime.registry import get_device


class Arguments:
    """Calls whose `key` and `floats` are equal can share one capture."""

    def __init__(
        self, named: Sequence[tuple[str, Any]], dynamic: DynamicSpec, resized: Dim | None = None
    ) -> None:
        """`resized` takes the place of the `Dim` of its name, whatever the arguments' sizes."""
        self._resized = resized
        self.tensors: list[Handle] = []
        self._slots: dict[int, int] = {}  # by the tensor's id
        self._bound: dict[tuple[int, Shape], Shape] = {}  # a cache's tensors all have one shape
        self.shapes: list[Shape] = []
        self.sizes: dict[Var, int] = {}
        self.arrays: dict[int, str] = {}  # which of the tensors are copies of arrays
        self.objects: list[tuple[Any, str]] = []  # known by their identity
        self.floats: list[float] = []  # `key` leaves their values out
        self._trees: list[tuple[list[Any], pytree.Structure]] = []
        keys: list[tuple[Hashable, ...]] = []
        for name, value in named:
            leaves, structure = pytree.flatten(value)
            self._trees.append((leaves, structure))
            specs = enumerate(for_leaves(dynamic.get(name), structure, len(leaves)))
            keys.append((name, structure, *[self._key_of(leaves, n, name, x) for n, x in specs]))
        self.key = tuple(keys)
        self.numbers: Sequence[Number] = ()  # the parameters, once a capture has been found

    def by_name(self) -> list[tuple[Any, ...]]:
        """For each argument, its part of `key` and its floats."""
        pairs = zip(self.key, self._trees, strict=True)
        return [(*key, *[x for x in leaves if type(x) is float]) for key, (leaves, _) in pairs]

    def leaves(self) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """Each with its argument's name, and the keys that lead to it there."""
        for key, (leaves, structure) in zip(self.key, self._trees, strict=True):
            for path, leaf in zip(pytree.paths(structure), leaves, strict=True):
                yield (key[0], *path), leaf

    def rebuilt(self, stand_ins: Sequence[Handle], floats: Iterable[float]) -> list[Any]:
        """The arguments as the function sees them while it is captured."""
        swap = {
            id(tensor): stand_in for tensor, stand_in in zip(self.tensors, stand_ins, strict=True)
        }
        floats = iter(floats)
        return [
            pytree.unflatten(
                s, (next(floats) if type(x) is float else swap.get(id(x), x) for x in xs)
            )
            for xs, s in self._trees
        ]

    def watch(self, guards: Guards) -> None:
        """Objects, and what leads from other arguments to code: classes, and names in strings."""
        for value, name in self.objects:
            guards.watch(value, name)
        for key, (leaves, structure) in zip(self.key, self._trees, strict=True):
            plain = [x for x in leaves if isinstance(x, str | enum.Enum)]
            for value in (*plain, *_tuple_classes(structure)):
                guards.watch(value, str(key[0]))

    def refuse_writes_to_arrays(self, written: Iterable[int]) -> None:
        for slot in self.arrays.keys() & written:
            raise CaptureError(
                f"The function writes to {self.arrays[slot]} of which it has only a copy. "
                "Pass a tensor."
            )

    def _key_of(self, leaves: list[Any], n: int, name: str, spec: Any) -> Hashable:
        if isinstance(leaf := leaves[n], Handle):
            return self._tensor_key(leaf, name, spec)
        if is_array(leaf):
            leaves[n] = copy_of(leaf, name)
            kind = "a NumPy array" if isinstance(leaf, np.ndarray) else "another library's array"
            self.arrays[len(self.tensors)] = f"{name}, {kind}"
            return np.ndarray, self._tensor_key(leaves[n], name, spec)
        if isinstance(leaf, Spec):
            raise InputError(f"{name} is a Spec, which has no data. It is for `.plan(...)` only.")
        if isinstance(spec, Dim):
            if isinstance(leaf, bool) or not isinstance(leaf, int | np.integer):
                raise InputError(f"{name} is dynamic, so it must be an integer, not {leaf!r}.")
            leaves[n] = shown(self._bind(spec, operator.index(leaf), name))
            return None
        if type(leaf) is float:
            self.floats.append(leaf)
            return float
        if (key := plain_key(leaf)) is None:
            self.objects.append((leaf, name))
        return key or id(leaf)

    def _tensor_key(self, tensor: Handle, name: str, spec: Any) -> Hashable:
        node = value_of(tensor)
        shape = node.shape
        if isinstance(spec, Dim):
            raise InputError(f"{name} is a tensor, so name its dynamic axes: {{0: Dim(...)}}.")
        if spec:
            shape = self._bound.get((id(spec), shape)) or self._bind_axes(shape, name, spec)
        slot = self._slots.setdefault(id(tensor), len(self.tensors))
        if slot == len(self.tensors):
            self.tensors.append(tensor)
            self.shapes.append(shape)
        elif self.shapes[slot] != shape:  # the same tensor, but under other dynamic sizes
            raise InputError(
                f"{name} is the same tensor as another argument with other dynamic axes. "
                "Pass a `.copy()`."
            )
        return slot, shape, node.dtype, node.device

    def _bind_axes(self, shape: Shape, name: str, spec: Mapping[int, Dim]) -> Shape:
        sizes: list[Any] = list(shape)
        for axis, dim in spec.items():
            value = sizes[as_axis(axis, len(shape))]
            sizes[axis] = self._bind(dim, value, f"Axis {axis} of {name}")
        return self._bound.setdefault((id(spec), shape), tuple(sizes))

    def _bind(self, dim: Dim, value: int, what: str) -> Size:
        if self._resized and self._resized.name == dim.name:
            return self._resized.symbol + 0
        if not dim.min <= value <= dim.max:
            raise ShapeError(
                f"{what} is {value}, but {dim.name!r} goes from {dim.min} to {dim.max}."
            )
        if self.sizes.setdefault(symbol := dim.symbol, value) != value:
            raise ShapeError(
                f"{what} is {value}, but {dim.name!r} is {self.sizes[symbol]} elsewhere."
            )
        return symbol + 0


def _tuple_classes(structure: pytree.Structure) -> set[type]:
    """The classes of the named tuples in it, which may have methods."""
    if structure is None:
        return set()
    kind, _, parts = structure
    return ({kind} if hasattr(kind, "_make") else set()).union(*map(_tuple_classes, parts))


def quick_key(values: tuple[Any, ...]) -> list[Any] | None:
    """For a call with only distinct tensors and integers: what it takes, but for those numbers."""
    key: list[Any] = []
    tensors = set()
    for value in values:
        if type(value) is int:
            key.append(int)
        elif isinstance(value, Handle) and value._born is None and id(value) not in tensors:
            node = value._node
            key.append((node.shape, node.dtype, node.device))
            tensors.add(id(value))
        else:
            return None
    return key


class Repeat:
    """Sorts the arguments of a call that has the `quick_key` of the last one, in few steps."""

    def __init__(self, sizes: Mapping[Var, int], dims: Mapping[int, Dim]) -> None:
        """`dims` has the position of each integer."""
        self._sizes, self._dims = sizes, [(n, dim, dim.symbol) for n, dim in dims.items()]

    @classmethod
    def of(cls, values: Sequence[Any], specs: Sequence[Any], arguments: Arguments) -> Repeat | None:
        """None unless each integer is dynamic, and shares its `Dim` with no other argument."""
        dims = {n: specs[n] for n, x in enumerate(values) if type(x) is int}
        names = [dim.name for spec in specs if spec for dim in dims_in(spec)]
        is_free = all(isinstance(x, Dim) and names.count(x.name) == 1 for x in dims.values())
        return cls(arguments.sizes, dims) if is_free else None

    def sorted(self, values: Sequence[Any]) -> tuple[list[Handle], Mapping[Var, int]] | None:
        """The tensors and the dynamic sizes, or None if an integer is out of its range."""
        if not self._dims:
            return list(values), self._sizes
        sizes = dict(self._sizes)
        for n, dim, symbol in self._dims:
            if not dim.min <= values[n] <= dim.max:
                return None
            sizes[symbol] = values[n]
        return [x for x in values if type(x) is not int], sizes


def with_tensors(values: Any) -> Any:
    """`values` with a tensor for each array, as a function under `jit` gets them."""
    leaves, structure = pytree.flatten(values)
    if not any(map(is_array, leaves)):
        return values
    return pytree.unflatten(structure, (copy_of(x) if is_array(x) else x for x in leaves))


def without_repeats(values: Any) -> Any:
    """`values` with a copy of each tensor that comes again."""
    leaves, structure = pytree.flatten(values)
    firsts = {id(x): n for n, x in reversed(list(enumerate(leaves)))}
    own: list[Any] = [
        x.copy() if isinstance(x, Handle) and firsts[id(x)] != n else x  # type: ignore[attr-defined]
        for n, x in enumerate(leaves)
    ]
    return pytree.unflatten(structure, own)


def without_data(values: Any, function: Any) -> Any:
    """`values` with a lazy tensor for each `Spec` and array, so that nothing is allocated."""
    leaves, structure = pytree.flatten(values)
    if not any(isinstance(leaf, Spec) or is_array(leaf) for leaf in leaves):
        return values

    @functools.cache
    def usual() -> str | None:
        """It takes a walk through all that the function can reach."""
        guards = Guards()
        for value in (*leaves, function):
            guards.watch(value, "")
        return next((x.device for x in guards.tensors()), None)

    def stand_in(leaf: Any) -> Any:
        if not (isinstance(leaf, Spec) or is_array(leaf)):
            return leaf
        device = get_device((leaf.device or usual()) if isinstance(leaf, Spec) else None)
        return wrap(build.constant(0, tuple(leaf.shape), dtype_of(leaf), device.name))

    return pytree.unflatten(structure, map(stand_in, leaves))
