"""Traces `x.data = y` as a copy into `x`, and finds the cases in which the two would differ."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree as pytree

from snuggrad.pytorch.tensors import address_of

_OPERATORS = "add sub mul truediv floordiv mod pow and or xor"
_WRITES = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}


class DataAssignments:
    """An assignment leaves the old memory to its other views, and shares that of `y`."""

    def __init__(self) -> None:
        self._views: dict[int, Any] = {}  # by id, as are the next two
        self._differentiated: dict[int, Any] = {}
        self._stale: dict[int, Any] = {}
        self._shared: set[int] = set()  # addresses

    def seen(self, operands: Any, result: Any) -> Any:
        """Notes a call, and gives its result."""
        if results := _tensors(result):
            inputs = _tensors(operands)
            addresses = {address_of(x) for x in inputs}
            for x in results:
                if address_of(x) not in addresses:
                    self._differentiated |= {id(y): y for y in inputs if x.requires_grad}
                elif not any(x is y for y in inputs):
                    self._views[id(x)] = x
        return result

    def assign(self, x: Any, y: Any) -> str:
        """Gives what stands in the way, if anything."""
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return "of another shape or dtype"
        if address_of(x) == address_of(y) and x.stride() == y.stride() and id(y) not in self._stale:
            return ""  # as in `x.data *= 2`
        if id(x) in self._differentiated or id(y) in self._stale:
            return "after the tensor was used (use copy_ under no_grad)"
        if id(x) in self._views:
            return "of a view"
        self._stale |= {k: v for k, v in self._views.items() if address_of(v) == address_of(x)}
        self._shared |= {address_of(x), address_of(y)}
        x.detach().copy_(y.detach())
        return ""

    def is_misused(self, func: Any, args: Any, kwargs: Any) -> bool:
        if not self._shared:
            return False
        name, inputs = getattr(func, "__name__", ""), _tensors((args, kwargs))
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        return any(id(x) in self._stale for x in inputs) or (
            writes and any(address_of(x) in self._shared for x in inputs[:1])
        )


def _tensors(nest: Any) -> list[Any]:
    leaves = pytree.tree_leaves(nest)
    return [x for x in leaves if isinstance(x, torch.Tensor) and torch._C._has_storage(x)]
