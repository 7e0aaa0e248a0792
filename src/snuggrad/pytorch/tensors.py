"""Copies tensors between PyTorch and snuggrad."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor, FakeTensorMode

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import DTypeError, InputError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.tensor import Tensor

_FAKE_MODE = FakeTensorMode(allow_non_fake_inputs=True)
DTYPES: dict[Any, DType] = {
    getattr(torch, name): x
    for name, x in vars(xp).items()
    if isinstance(x, DType) and hasattr(torch, name)
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}


def without_memory(shape: Sequence[int], dtype: Any, device: Any) -> Any:
    """A tensor to trace with, which claims to be on `device`."""
    x = torch.empty(tuple(shape), dtype=dtype, device="meta")
    return x if device.type == "meta" else FakeTensor(_FAKE_MODE, x, device)


def from_tensor(x: Any, name: str, device: str | None) -> Tensor:
    if x.dtype not in DTYPES or x.layout != torch.strided:
        raise DTypeError(f"{name} is a tensor of {x.dtype} and {x.layout}, which is not supported.")
    if device == "meta":
        return xp.empty(tuple(x.shape), dtype=DTYPES[x.dtype], device=device)
    if x.is_meta:
        raise InputError(f"{name} is on PyTorch's meta device, so it has no values for {device}.")
    x = x.detach().cpu()
    if x.dtype is torch.bfloat16:  # which torch does not hand to NumPy
        return xp.asarray(x.view(torch.int16).numpy().view(xp.bfloat16.numpy), device=device)
    return xp.asarray(x.numpy(), device=device)


def address_of(x: Any) -> int:
    """The same for all views of one tensor, also while it is traced."""
    return int(x.untyped_storage()._cdata) if x.layout == torch.strided else id(x)


def to_torch(x: Tensor) -> Any:
    if x.dtype is xp.bfloat16:
        return torch.from_numpy(x.numpy().view("int16")).view(torch.bfloat16)
    return torch.from_numpy(x.numpy())


def identity_of(x: Any) -> tuple[Any, ...]:
    """The same for tensors that are tied."""
    return address_of(x), x.storage_offset(), x.shape, x.stride()
