"""Turns what users pass to an operation into nodes of one dtype on one device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import (
    DType,
    Number,
    as_dtype,
    bool_,
    float16,
    float32,
    int64,
    promote,
    promote_with_number,
)
from snuggrad.core.errors import DeviceError, DTypeError
from snuggrad.core.index import Size
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape
from snuggrad.frontend.base.context import active, require
from snuggrad.frontend.base.floats import RunTimeFloat
from snuggrad.frontend.base.handle import Handle, node_of
from snuggrad.frontend.base.sizes import Dynamic
from snuggrad.graph import build
from snuggrad.graph.node import Data, Node, Scalar
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.offloaded import new_buffer
from snuggrad.runtime.registry import get_device

Operand = Handle | Number | Dynamic | NDArray[Any] | np.generic
_NUMBERS = (float, int, Dynamic)


def ready_for(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """What NumPy must convert to `dtype`, to round as a device does: to 16 bits through float32."""
    return array.astype(np.float32) if dtype.is_half and array.dtype == np.float64 else array


def upload(array: NDArray[Any], dtype: DType, device: str | None) -> Node:
    buffer = new_buffer(get_device(device), array.size, dtype)
    buffer.write(ready_for(array, dtype))
    return Node(Data(buffer), (), array.shape, dtype, buffer.device.name)


def allocated(shape: tuple[int, ...], dtype: DType, device: str) -> tuple[Node, Buffer]:
    """A value whose buffer the caller fills with `receive`, before anything reads it."""
    buffer = new_buffer(get_device(device), math.prod(shape), dtype)
    with buffer.device.lock:
        buffer.device.synchronize()  # the queue may have work left on this memory
    return Node(Data(buffer), (), shape, dtype, buffer.device.name), buffer


def filled(value: Number | Dynamic, shape: Shape, dtype: DType, device: str) -> Node:
    """Outside `jit` a number is a run-time value, so that another number compiles nothing."""
    if isinstance(value, Dynamic):
        if dtype.is_integer or dtype is float16:
            least, most = (-65504, 65504) if dtype is float16 else (dtype.lowest, dtype.highest)
            for room in (value.size - int(least), int(most) - value.size):
                require(room, lambda: DTypeError(f"{value} does not fit in {dtype}."))
        return build.broadcast(build.cast(size_node(value.size, device), dtype), shape)
    if isinstance(value, RunTimeFloat) and dtype.is_float and value.tape.record(dtype.holds, value):
        return Node(Scalar(value), (), shape, dtype, device)
    if not dtype.holds(value):
        raise DTypeError(f"{value} does not fit in {dtype}.")
    value = float(value) if dtype.is_float else int(value) if dtype.is_integer else bool(value)
    if active.capture and not active.capture.is_eager:
        return build.constant(value, shape, dtype, device)
    return Node(Scalar(value), (), shape, dtype, device)


def size_node(size: Size, device: str) -> Node:
    """A size, dynamic or not, as one int64."""
    return build.reshape(build.arange(1, device, start=size), ())


def apply(op: Op, *operands: Node | Number) -> Node:
    """For formulas: a number becomes a constant, in the dtype of the last node."""
    like = [x for x in operands if isinstance(x, Node)][-1]
    nodes = (x if isinstance(x, Node) else build.filled_like(like, x) for x in operands)
    return build.elementwise(op, *nodes)


def number_dtype(value: Number | Dynamic) -> DType:
    return bool_ if isinstance(value, bool) else float32 if isinstance(value, float) else int64


def as_number(value: Any) -> Any:
    """A Python number for a scalar of any kind, and None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, _NUMBERS) else None


def as_node(value: Any, device: str) -> Node:
    """A tensor, which must be on `device`, or an array, which is put there."""
    if isinstance(value, np.ndarray):
        return upload(value, as_dtype(value.dtype), device)
    node = tensor_node(value)
    if node.device != device:
        raise DeviceError(
            f"Tensors on {device} and {node.device} cannot be mixed. Move one with .to()."
        )
    return node


def integer_node(value: Any, device: str, what: str) -> Node:
    """A tensor, an array or a list, which must hold integers."""
    if isinstance(value, list | tuple | range):
        value = np.asarray(value, None if len(value) else np.int64)
    node = as_node(value, device)
    if not node.dtype.is_integer:
        raise DTypeError(f"{what} must be integers, not {node.dtype}.")
    return node


def tensor_node(value: Any) -> Node:
    if not isinstance(value, Handle):
        raise DTypeError(
            f"Expected a tensor, not {type(value).__name__}. Convert it with sg.asarray."
        )
    return node_of(value)


def promoted(
    values: Sequence[Any], to_float: bool = False, device: str | None = None
) -> list[Node]:
    """One of `values` must be a tensor, unless `device` is given."""
    operands, dtype = unconverted(values, to_float, device)
    return converted(operands, dtype, device)


def unconverted(
    values: Sequence[Any], to_float: bool = False, device: str | None = None
) -> tuple[list[Any], DType]:
    """Each value as a node or a number, and the dtype that they promote to."""
    device = (
        device or tensor_node(next((x for x in values if isinstance(x, Handle)), values[0])).device
    )
    operands = [as_node(x, device) if (n := as_number(x)) is None else n for x in values]
    dtype: DType = bool_
    for operand in operands:
        if isinstance(operand, Node):
            dtype = promote(dtype, operand.dtype)
    for operand in operands:
        if not isinstance(operand, Node):
            dtype = promote_with_number(dtype, 0 if isinstance(operand, Dynamic) else operand)
    return operands, float32 if to_float and not dtype.is_float else dtype


def converted(operands: Sequence[Any], dtype: DType, device: str | None = None) -> list[Node]:
    shape: Shape = ()
    for operand in operands:
        if isinstance(operand, Node):
            shape, device = operand.shape, operand.device
    assert device is not None
    return [
        build.cast(x, dtype) if isinstance(x, Node) else filled(x, shape, dtype, device)
        for x in operands
    ]
