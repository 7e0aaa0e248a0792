"""Functions that make tensors, and that change their dtype or device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from snuggrad.core.dtypes import DType, Number, as_dtype, float32, float64, int64
from snuggrad.core.errors import CaptureError, DTypeError, InputError, ShapeError
from snuggrad.core.index import ceil_divide, minimum
from snuggrad.core.operators import Op
from snuggrad.engine import realize as engine
from snuggrad.frontend import tree
from snuggrad.frontend.capture import active
from snuggrad.frontend.handle import Handle, node_of, wrap
from snuggrad.frontend.operands import as_number, filled, number_dtype, tensor_node, upload
from snuggrad.frontend.sizes import Dynamic, ShapeLike, as_shape, as_size
from snuggrad.graph import build
from snuggrad.runtime.registry import get_device, open_devices

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


def asarray(
    obj: Any, /, *, dtype: DType | None = None, device: str | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor from a tensor, an array, a number or nested lists.

    Arrays keep their dtype, and are copied at once. Python floats become float32.
    """
    if isinstance(obj, Handle):
        result = to(astype(obj, dtype or obj.dtype, copy=bool(copy)), device or obj.device)
        if copy is False and result is not obj:
            raise InputError("asarray must copy to change a dtype or a device, but copy is False.")
        return result
    if copy is False:
        raise InputError("asarray must copy this data to the device, but copy is False.")
    if isinstance(obj, Dynamic):
        return full((), obj, dtype=dtype, device=device)
    try:
        array = np.asarray(obj)
    except ValueError as error:
        raise ShapeError(f"These lists do not form an array: {error}") from None
    is_python = isinstance(obj, list | tuple) or type(obj) is float
    found = as_dtype(array.dtype)
    chosen = as_dtype(dtype) if dtype else float32 if is_python and found is float64 else found
    if chosen.is_integer and found.is_integer and not hasattr(obj, "dtype") and array.size:
        for extreme in (int(array.min()), int(array.max())):
            if not chosen.lowest <= extreme <= chosen.highest:
                raise DTypeError(f"{extreme} does not fit in {chosen}.")
    return wrap(upload(array, chosen, device))


def full(
    shape: ShapeLike,
    fill_value: Number | Dynamic,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    if (value := as_number(fill_value)) is None:
        raise DTypeError(f"The fill value must be a number, not {type(fill_value).__name__}.")
    chosen = as_dtype(dtype or number_dtype(value))
    return wrap(filled(value, as_shape(shape), chosen, get_device(device).name))


def zeros(shape: ShapeLike, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    return full(shape, 0, dtype=dtype or float32, device=device)


def ones(shape: ShapeLike, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    return full(shape, 1, dtype=dtype or float32, device=device)


def full_like(
    x: Handle, /, fill_value: Number, *, dtype: DType | None = None, device: str | None = None
) -> Tensor:
    return full(x.shape, fill_value, dtype=dtype or x.dtype, device=device or x.device)


def zeros_like(x: Handle, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Handle, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    return full_like(x, 1, dtype=dtype, device=device)


def arange(
    start: Any,
    /,
    stop: Any = None,
    step: Any = 1,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Evenly spaced values from `start` up to but without `stop`. Integer bounds may be dynamic."""
    start, stop, step = map(as_number, (0, start, step) if stop is None else (start, stop, step))
    if step == 0:
        raise InputError("The step of arange must not be zero.")
    name = get_device(device).name
    if any(isinstance(x, float) for x in (start, stop, step)):
        length: Any = math.ceil((stop - start) / step)
        dtype, exact = (
            as_dtype(dtype or float32),
            float64 if get_device(name).target.has_float64 else float32,
        )
    else:
        length = ceil_divide(as_size(stop - start) * (1 if step > 0 else -1), abs(step))
        dtype, exact = as_dtype(dtype or int64), int64
    result = build.cast(build.arange(-minimum(-length, 0), name), exact)
    for op, value, neutral in ((Op.MULTIPLY, step, 1), (Op.ADD, start, 0)):
        if isinstance(value, Dynamic) or value != neutral:
            result = build.elementwise(op, result, filled(value, result.shape, exact, name))
    return wrap(build.cast(result, dtype))


def astype(x: Handle, dtype: DType, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """Floats are truncated to integers. What does not fit gives an unspecified value."""
    node, dtype = tensor_node(x), as_dtype(dtype)
    result = wrap(build.cast(node, dtype)) if copy or node.dtype is not dtype else x
    return to(result, device or node.device)


def to(x: Any, device: str) -> Tensor:
    """This tensor if it is on `device` already, and otherwise a copy there."""
    if get_device(device).name == x.device:
        return x  # type: ignore[no-any-return]
    if active.capture:
        raise CaptureError("A function under jit runs on one device. Move tensors before the call.")
    return wrap(upload(x.numpy(), x.dtype, device))


def realize(*tensors: Any) -> None:
    """Compute these tensors, or containers of them, in one program. Under `jit` it does nothing."""
    if not active.capture:
        engine.realize([node_of(x) for x in _tensors_in(tensors)])


def _tensors_in(values: Any) -> Iterator[Handle]:
    return (leaf for leaf in tree.flatten(values)[0] if isinstance(leaf, Handle))


def synchronize(device: str | None = None) -> None:
    """Wait for the work that was started on `device`, or on all of them."""
    for waited in [get_device(device)] if device else open_devices():
        with waited.lock:
            waited.synchronize()
