"""Gives each traced tensor a hash of how it was computed, so that two calls can be compared."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from snuggrad.pytorch.tensors import address_of

ONE_CALL = "<one call>"  # the source of what holds for one call only: arguments and random draws
_LIFTS = torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default
_CLONE = torch.ops.aten.clone.default


@dataclass(frozen=True)
class _Contents:
    tensor: Any  # keeps the storage alive, so that its address is not used again
    digest: int
    sources: frozenset[str] = frozenset()
    original: object = None  # for a clone, the fingerprint of what it equals


class Fingerprints(TorchDispatchMode):  # type: ignore[misc]
    """The hash belongs to the storage, so views and writes through them need no bookkeeping."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else Dynamo would give up on `torch.cond`, for the rest of the process."""
        return True

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, _Contents] = {}

    def name(self, x: Any, name: str, source: str) -> None:
        """Say that `x` is a leaf."""
        self._known[address_of(x)] = _Contents(x, hash(name), frozenset([source]))

    def expire(self, sources: set[str], kept: set[int]) -> None:
        """What was made from `sources` until now equals nothing that is made later."""
        for address, x in self._known.items():
            if x.sources & sources and address not in kept:
                self._known[address] = _Contents(x.tensor, hash((x.digest, "old")), x.sources)

    def addresses_with_history(self) -> set[int]:
        return {
            address
            for address, x in self._known.items()
            if x.tensor.requires_grad and ONE_CALL not in x.sources
        }

    def of(self, x: Any) -> object:
        if not isinstance(x, torch.Tensor):
            return _text(x)
        if x.layout != torch.strided:
            return x.layout
        layout = x.dtype, *x.shape, *x.stride(), x.storage_offset()
        return self._contents(x).digest, *map(_text, layout)

    def _contents(self, x: Any) -> _Contents:
        if (address := address_of(x)) not in self._known:
            digest = 0  # it has no values, as with torch.tensor(..., device="meta")
            if not (isinstance(x, FakeTensor) or x.is_meta):
                with _disable_current_modes(), torch._C.DisableTorchFunction():
                    flat = x.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
                    digest = hash(flat.numpy().tobytes())
            self._known[address] = _Contents(x, digest)
        return self._known[address]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (made := _tensors(result)) and not func.__name__.split(".")[0].endswith("_"):
            return result
        inputs = _tensors(given := pytree.tree_leaves((args, kwargs)))
        sources = frozenset().union(*(self._contents(x).sources for x in inputs))
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            sources |= {ONE_CALL}
        if isinstance(func, torch._ops.HigherOrderOperator):
            # Its bodies are traced anew in each call. Only a traced call clones the carries of a
            # loop, and makes symbols of its integers.
            digest = hash((func, *map(self._before_cloning, inputs)))
        else:
            digest = hash(("constant" if func in _LIFTS else func, *map(self.of, given)))
        original = self._before_cloning(args[0]) if func is _CLONE and inputs else None
        shared = {address_of(x) for x in inputs}
        made = [x for x in made if address_of(x) not in shared]
        if hasattr(func, "_schema") and torch.Tag.inplace_view not in func.tags:
            pairs = zip(func._schema.arguments, args, strict=False)
            made += _tensors([x for argument, x in pairs if argument.is_write])
            made += _tensors((kwargs or {}).get("out"))
        for n, x in enumerate(made):
            self._known[address_of(x)] = _Contents(x, hash((digest, n)), sources, original)
        return result

    def _before_cloning(self, x: Any) -> object:
        contents = self._contents(x)
        return (contents.tensor is x and contents.original) or self.of(x)


def _tensors(nest: Any) -> list[Any]:
    leaves = pytree.tree_leaves(nest)
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def _text(x: Any) -> str:
    """A dynamic size stands as in the example, since its symbol may be renamed on the way."""
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return repr(x.node.hint)
    return re.sub(r"0x[0-9a-f]+", "", repr(x))  # without addresses
