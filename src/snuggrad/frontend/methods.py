"""The array functions that are methods of `Tensor` under NumPy's or PyTorch's name."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from snuggrad.core.errors import InputError
from snuggrad.frontend import (
    creation,
    cumulative,
    data_dependent,
    elementwise,
    gathering,
    manipulation,
    sorting,
)
from snuggrad.frontend.handle import Handle
from snuggrad.frontend.inspection import API_VERSIONS

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


class ArrayMethods(Handle):
    __slots__ = ()

    square, sign, round = elementwise.square, elementwise.sign, elementwise.round
    floor, ceil, pow = elementwise.floor, elementwise.ceil, elementwise.pow
    isnan, isinf, isfinite = elementwise.isnan, elementwise.isinf, elementwise.isfinite
    cumsum, cumprod = cumulative.cumulative_sum, cumulative.cumulative_prod
    argsort, topk, nonzero = sorting.argsort, sorting.topk, data_dependent.nonzero
    flatten, unsqueeze, flip = manipulation.flatten, manipulation.expand_dims, manipulation.flip
    chunk, split, broadcast_to = manipulation.chunk, manipulation.split, manipulation.broadcast_to
    take, scatter_add, index_add = gathering.take, gathering.scatter_add, gathering.index_add
    tril, triu = creation.tril, creation.triu

    def sort(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "x.sort() works in place in NumPy, and gives values and positions in PyTorch. Use "
            "sg.sort(x) for the values, and sg.argsort(x) for the positions."
        )

    def repeat(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "x.repeat() repeats each element in NumPy, and the whole tensor in PyTorch. Use "
            "sg.repeat(x, n, axis) for the first, and sg.tile(x, counts) for the second."
        )

    def to_device(self: Any, device: str, /, *, stream: Any = None) -> Tensor:
        if stream is not None:
            raise InputError("Each device has one queue, so to_device takes no stream.")
        moved: Tensor = self.to(device)
        return moved

    def __complex__(self: Any) -> complex:
        return complex(self.item())

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise InputError(
                f"The array API version {api_version!r} is not among {', '.join(API_VERSIONS)}."
            )
        return importlib.import_module("snuggrad")
