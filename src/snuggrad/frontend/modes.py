"""`no_grad` and `autocast`: they hold for one thread, and bind when an operation is created."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from snuggrad.core.dtypes import DType, as_dtype, bfloat16, float64
from snuggrad.core.errors import DTypeError
from snuggrad.frontend.capture import active


@contextlib.contextmanager
def switched(**values: Any) -> Iterator[None]:
    """Set some attributes of `active` for a block."""
    before = {name: getattr(active, name) for name in values}
    vars(active).update(values)
    try:
        yield
    finally:
        vars(active).update(before)


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """A block, or a decorator, in which results carry no gradient."""
    return switched(is_recording=False)


def enable_grad() -> contextlib._GeneratorContextManager[None]:
    """A block, or a decorator, that undoes `no_grad`."""
    return switched(is_recording=True)


def autocast(
    dtype: DType = bfloat16, enabled: bool = True
) -> contextlib._GeneratorContextManager[None]:
    """A block, or a decorator, in which matrix products, convolutions and attention use `dtype`.

    Softmax, the losses, and layer, group and RMS norm give float32. Float64 is left as it is.
    """
    if not as_dtype(dtype).is_half:
        raise DTypeError(f"autocast takes float16 or bfloat16, not {dtype}.")
    return switched(autocast=as_dtype(dtype) if enabled else None)


def product_dtype(dtype: DType) -> DType:
    """The dtype in which a product of operands of this `dtype` is made."""
    return (active.autocast or dtype) if dtype.is_float and dtype is not float64 else dtype
