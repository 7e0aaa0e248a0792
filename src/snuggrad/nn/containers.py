"""Modules that hold other modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from snuggrad.core.errors import InputError
from snuggrad.nn.module import Module


class _Holder(Module):
    def _held(self) -> dict[str, Module]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Module)}

    def __len__(self) -> int:
        return len(self._held())


class ModuleList(_Holder):
    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def append(self, module: Module) -> Self:
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._held().values())

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList([*self][index]) if isinstance(index, slice) else [*self][index]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module([*self._held()][index], module)


class Sequential(ModuleList):
    """Calls its modules in turn. They may come as one dict, which names them."""

    def __init__(self, *modules: Any) -> None:
        is_named = len(modules) == 1 and isinstance(modules[0], dict)
        for name, module in modules[0].items() if is_named else enumerate(modules):
            self.add_module(str(name), module)

    def __getitem__(self, index: int | slice) -> Any:
        items = [*self._held().items()]
        return Sequential(dict(items[index])) if isinstance(index, slice) else items[index][1]

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(_Holder, MutableMapping[str, Any]):
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] = ()) -> None:
        self.update(modules)

    def __iter__(self) -> Iterator[str]:
        return iter(self._held())

    def __getitem__(self, name: str) -> Any:
        return self._held()[name]

    def __setitem__(self, name: str, module: Module) -> None:
        if hasattr(self, name) and name not in self:
            raise InputError(f"{name!r} cannot name a module: a ModuleDict has such an attribute.")
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        del vars(self)[name]
