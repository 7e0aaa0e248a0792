"""Arguments that are arrays of NumPy, PyTorch or another library. A function gets copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import InputError
from snuggrad.frontend.base.context import switched
from snuggrad.frontend.base.handle import Handle
from snuggrad.frontend.dlpack import from_dlpack
from snuggrad.frontend.ops.creation import asarray
from snuggrad.runtime.registry import get_device


def is_array(x: Any) -> bool:
    return hasattr(x, "__dlpack__") and hasattr(x, "shape") and not isinstance(x, Handle)


def dtype_of(x: Any) -> DType:
    """PyTorch's dtypes have NumPy's names."""
    is_torch = type(x.dtype).__module__ == "torch"
    return as_dtype(str(x.dtype).removeprefix("torch.") if is_torch else x.dtype)


def copy_of(x: Any, name: str = "An argument", device: str | None = None) -> Handle:
    if isinstance(x, np.ndarray):
        return asarray(x, device=device)
    if getattr(x, "requires_grad", False):
        raise InputError(
            f"{name} requires a gradient in another library, which snuggrad cannot give it. "
            "Pass `.detach()` of it."
        )
    with switched(capture=None):
        whole = x.contiguous() if hasattr(x, "contiguous") else x
        return from_dlpack(whole, device=get_device(device).name, copy=True)
