"""Describes a call of a module by all that its exported graph depends on."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from snuggrad.core.dtypes import DType, float32
from snuggrad.core.errors import InputError
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.sizes import Dim, Dynamic, as_axis
from snuggrad.frontend.jit.dynamic import DynamicSpec, for_leaves
from snuggrad.frontend.jit.foreign import dtype_of, is_array
from snuggrad.frontend.tensor import Tensor
from snuggrad.pytorch.program import by_name


@dataclass(frozen=True)
class TensorSpec:
    dtype: DType
    shape: tuple[int | Dim, ...]
    example: tuple[int, ...] = field(compare=False)  # the sizes to trace with


class Call:
    """Calls with the same `key` share a graph. `widens` is whether the weights are float32.

    A known size below `least` is fixed, whatever its `Dim`.
    """

    def __init__(
        self,
        positional: tuple[str, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        dynamic: DynamicSpec,
        widens: bool,
        least: int = 0,
    ) -> None:
        self._count, self._widens, self._least = len(args), widens, least
        self._sizes: dict[Dim, Any] = {}
        self._trees: dict[str, tuple[tuple[Any, ...], pytree.Structure]] = {}
        for name, value in by_name(positional, args, kwargs).items():
            leaves, structure = pytree.flatten(value)
            specs = for_leaves(dynamic.get(name), structure, len(leaves))
            pairs = zip(leaves, specs, strict=True)
            self._trees[name] = tuple(self._leaf(name, *pair) for pair in pairs), structure
        self.key: Hashable = frozenset(
            (name, structure, leaves, *map(type, leaves))
            for name, (leaves, structure) in self._trees.items()
        )

    def filled(self, make: Callable[[TensorSpec], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and keywords, with what `make` gives for each tensor."""
        named = [
            (
                name,
                pytree.unflatten(tree, (make(x) if type(x) is TensorSpec else x for x in leaves)),
            )
            for name, (leaves, tree) in self._trees.items()
        ]
        return tuple(value for _, value in named[: self._count]), dict(named[self._count :])

    def _leaf(self, name: str, x: Any, axes: Any) -> Any:
        if isinstance(x, Tensor) or is_array(x):
            return self._tensor(name, x, axes or {})
        if isinstance(x, Dynamic):
            raise InputError(f"{name} is a dynamic integer. Pass a tensor: sg.asarray({name}).")
        if not isinstance(x, int | float | str | None):
            hint = " Leave it out, or use `generate`." if "Cache" in type(x).__name__ else ""
            raise InputError(
                f"{name} holds a {type(x).__name__}. An imported model takes tensors, numbers and "
                f"strings, in tuples, lists and dicts.{hint}"
            )
        return float(x) if isinstance(x, float) else x  # not `jit`'s stand-in for it

    def _tensor(self, name: str, x: Any, axes: Any) -> TensorSpec:
        if isinstance(axes, Dim):
            raise InputError(f"`dynamic` must map axes of {name} to sg.Dim, not be {axes!r}.")
        named = {as_axis(axis, len(x.shape)): dim for axis, dim in axes.items()}
        shape = tuple(self._size(size, named.get(axis)) for axis, size in enumerate(x.shape))
        example = tuple(_example(*pair) for pair in zip(shape, x.shape, strict=True))
        dtype = dtype_of(x)
        is_narrowed = active.autocast and dtype.is_half and self._widens
        return TensorSpec(float32 if is_narrowed else dtype, shape, example)

    def _size(self, size: Any, dim: Dim | None) -> int | Dim:
        """A size that does not fit its `Dim` gets a graph of its own."""
        if isinstance(size, Dynamic):
            dim = dim or Dim(str(size), min=max(size.size.low, 0), max=size.size.high)
            fits, size = True, size.size
        else:
            fits = dim is not None and max(dim.min, self._least) <= size <= dim.max
        if dim and fits and self._sizes.setdefault(dim, size) == size:
            return dim if dim.min < dim.max else dim.max
        if isinstance(size, int):
            return size
        return Dim(str(size), min=max(size.low, 0), max=size.high)


def _example(size: int | Dim, given: Any) -> int:
    """PyTorch takes sizes of 0 and 1 to be fixed."""
    if not isinstance(size, Dim):
        return size
    return given if isinstance(given, int) and given > 1 else max(size.max, 2)
