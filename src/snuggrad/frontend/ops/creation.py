"""Functions that make tensors, and that change their dtype or device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType, Number, as_dtype, float32, float64, int64
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.core.index import Size, ceil_divide, high, minimum
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape
from snuggrad.engine import realize as engine
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import Handle, node_of, shard_of, value_of, wrap
from snuggrad.frontend.base.host_steps import moved
from snuggrad.frontend.base.operands import (
    apply,
    as_number,
    filled,
    number_dtype,
    tensor_node,
    upload,
)
from snuggrad.frontend.base.sizes import Dynamic, ShapeLike, as_integer, as_shape, as_size, shown
from snuggrad.frontend.ops.manipulation import broadcast_arrays, reshape, stack
from snuggrad.graph import build
from snuggrad.graph.node import Node
from snuggrad.graph.tape import recorded
from snuggrad.runtime.registry import get_device, open_devices

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


def asarray(
    obj: Any,
    /,
    *,
    dtype: DType | None = None,
    device: str | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor from a tensor, an array, a number or nested lists.

    Arrays keep their dtype, and are copied at once. Python floats become float32. With
    `requires_grad` the result is a new tensor that collects its own gradient.
    """
    if requires_grad:
        return wrap(value_of(asarray(obj, dtype=dtype, device=device, copy=copy))).requires_grad_()
    if isinstance(obj, Handle):
        result = to(astype(obj, dtype or obj.dtype, copy=bool(copy)), device or obj.device)
        if copy is False and result is not obj:
            raise InputError("asarray must copy to change a dtype or a device, but copy is False.")
        return result
    if copy is False:
        raise InputError("asarray must copy this data to the device, but copy is False.")
    if isinstance(obj, Dynamic):
        return full((), obj, dtype=dtype, device=device)
    if (first := _first_listed(obj, Handle)) is not None:
        return _stacked(obj, dtype, device or first.device)
    return wrap(upload(*_on_host(obj, dtype and as_dtype(dtype)), device))


def _on_host(obj: Any, dtype: DType | None) -> tuple[NDArray[Any], DType]:
    try:
        array = np.asarray(obj)
    except ValueError as error:
        raise ShapeError(f"These lists do not form an array: {error}") from None
    if not isinstance(obj, list | tuple | range | int | float) or isinstance(obj, np.generic):
        found = as_dtype(array.dtype)
        return array, dtype or found
    if array.dtype.kind in "OUS" and not all(isinstance(x, int | float) for x in array.flat):
        raise DTypeError("A tensor can only be made of numbers, and this data holds other things.")
    if dtype is None:
        dtype = float64 if array.dtype == object else as_dtype(array.dtype)
        # NumPy turns to floats or objects for integers that are too large.
        is_huge = dtype is float64 and array.size and np.abs(array).max() >= 2**63
        if is_huge and all(isinstance(x, int) for x in np.asarray(obj, object).flat):
            dtype = int64
        if dtype is float64 and _first_listed(obj, np.ndarray | np.generic) is None:
            dtype = float32
    try:  # told the dtype, NumPy checks each Python integer, and none goes through a float
        return np.asarray(obj, dtype.numpy) if dtype.is_integer else array, dtype
    except (OverflowError, ValueError) as error:
        raise DTypeError(f"A value does not fit in {dtype}: {error}.") from None


def _first_listed(obj: Any, kind: Any) -> Any:
    """The first item of this kind in nested lists, or None."""
    if not isinstance(obj, list | tuple) or set(map(type, obj)) <= {bool, int, float}:
        return None
    found = (x if isinstance(x, kind) else _first_listed(x, kind) for x in obj)
    return next((x for x in found if x is not None), None)


def _stacked(items: Sequence[Any], dtype: DType | None, device: str) -> Tensor:
    """Tensors in lists stay on their device, and keep their gradients."""
    return stack([asarray(item, dtype=dtype, device=device) for item in items])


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


def empty(shape: ShapeLike, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Zeros, which take no memory until they are written or read."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: Handle, /, fill_value: Number, *, dtype: DType | None = None, device: str | None = None
) -> Tensor:
    node = tensor_node(x)
    return full(x.shape, fill_value, dtype=dtype or node.dtype, device=device or node.device)


def zeros_like(x: Handle, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Handle, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Handle, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device)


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
    start, stop, step = _bounds("arange", *((0, start) if stop is None else (start, stop)), step)
    if step == 0:
        raise InputError("The step of arange must not be zero.")
    name = get_device(device).name
    if any(isinstance(x, float) for x in (start, stop, step)):
        length: Any = math.ceil((stop - start) / step)
        dtype, exact = as_dtype(dtype or float32), _widest_float(name)
    else:
        length = ceil_divide(as_size(stop - start) * (1 if step > 0 else -1), abs(int(step)))
        dtype, exact = as_dtype(dtype or int64), int64
    if high(length) > 0:
        for end in (start, start + shown(length - 1) * step):
            filled(end, (), dtype, name)  # which checks that it fits
    return wrap(build.cast(_progression(start, step, -minimum(-length, 0), exact, name), dtype))


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced floats from `start` to `stop`."""
    (start, stop), name = _bounds("linspace", start, stop), get_device(device).name
    dtype, (count,) = as_dtype(dtype or float32), as_shape([as_integer(num, "num")])
    if not dtype.is_float:
        raise DTypeError(f"linspace makes floats, not {dtype}. Round them, then use astype.")
    gaps = max(high(count) - bool(endpoint), 1)
    result = _progression(start, stop / gaps - start / gaps, count, _widest_float(name), name)
    is_stop = apply(Op.EQUAL, build.arange(count, name), gaps)
    return wrap(apply(Op.WHERE, is_stop, filled(stop, (), dtype, name), build.cast(result, dtype)))


def _bounds(name: str, *values: Any) -> list[Any]:
    numbers = list(map(as_number, values))
    for value, number in zip(values, numbers, strict=True):
        if number is None:
            raise DTypeError(f"{name} takes numbers, not a {type(value).__name__}.")
        if isinstance(number, float) and not math.isfinite(number):
            raise InputError(f"{name} takes finite numbers, not {number}.")
    return numbers


def _widest_float(device: str) -> DType:
    return float64 if get_device(device).target.has_float64 else float32


def _progression(start: Any, step: Any, length: Size, dtype: DType, device: str) -> Node:
    result = build.cast(build.arange(length, device), dtype)
    for op, value, neutral in ((Op.MULTIPLY, step, 1), (Op.ADD, start, 0)):
        if isinstance(value, Dynamic) or value != neutral:
            result = build.elementwise(op, result, filled(value, result.shape, dtype, device))
    return result


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Ones on the diagonal that lies `k` to the right of the main one."""
    shape = as_shape([n_rows, n_rows if n_cols is None else n_cols])
    is_on = apply(Op.EQUAL, *_diagonal_and_columns(shape, k, get_device(device).name))
    return wrap(build.cast(is_on, as_dtype(dtype or float32)))


def tril(x: Handle, /, k: int = 0) -> Tensor:
    """The matrices in the last two axes, with zeros above diagonal `k`."""
    node = tensor_node(x)
    diagonal, columns = _diagonal_and_columns(node.shape, k, node.device)
    return wrap(apply(Op.WHERE, apply(Op.LESS_EQUAL, columns, diagonal), node, 0))


def triu(x: Handle, /, k: int = 0) -> Tensor:
    """The matrices in the last two axes, with zeros below diagonal `k`."""
    node = tensor_node(x)
    diagonal, columns = _diagonal_and_columns(node.shape, k, node.device)
    return wrap(apply(Op.WHERE, apply(Op.LESS_EQUAL, diagonal, columns), node, 0))


def _diagonal_and_columns(shape: Shape, k: int, device: str) -> tuple[Node, Node]:
    """For each element, the column where diagonal `k` crosses its row, and its own column."""
    if len(shape) < 2:
        raise ShapeError(f"Only matrices have triangles, and the shape is {shape}.")
    rows = len(shape) - 2
    return build.positions(shape, rows, device, as_size(k)), build.positions(
        shape, rows + 1, device
    )


def meshgrid(*arrays: Handle, indexing: str = "xy") -> list[Tensor]:
    """Each vector, repeated along an axis for every other. With "xy" the first two axes swap."""
    if indexing not in ("xy", "ij"):
        raise InputError(f"indexing must be 'xy' or 'ij', not {indexing!r}.")
    if any(len(tensor_node(x).shape) != 1 for x in arrays):
        raise ShapeError(f"meshgrid takes vectors, not the shapes {[x.shape for x in arrays]}.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    lines = [
        reshape(x, [x.shape[0] if axis == own else 1 for axis in range(len(arrays))])
        for x, own in zip(arrays, axes, strict=True)
    ]
    return broadcast_arrays(*lines)


def astype(x: Handle, dtype: DType, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """Floats are truncated to integers. What does not fit gives an unspecified value."""
    node, dtype = tensor_node(x), as_dtype(dtype)
    result = wrap(build.cast(node, dtype)) if copy or node.dtype is not dtype else x
    return to(result, device or node.device)


def to(x: Any, device: str) -> Tensor:
    """This tensor if it is on `device` already, and otherwise a copy there."""
    if get_device(device).name == x.device:
        return x  # type: ignore[no-any-return]
    there, origin = moved(value_of(x), get_device(device).name), x.device
    return wrap(recorded(there, lambda g, *_: [node_of(to(wrap(g), origin))], (node_of(x),)))


def realize(*tensors: Any) -> None:
    """Compute these tensors, or containers of them, in one program. Under `jit` it does nothing."""
    if not active.capture:
        leaves = pytree.leaves_of(*tensors)
        engine.realize([node_of(shard_of(x)) for x in leaves if isinstance(x, Handle)])


def synchronize(device: str | None = None) -> None:
    """Wait for the work that was started on `device`, or on all of them."""
    for waited in [get_device(device)] if device else open_devices():
        with waited.lock:
            waited.synchronize()
