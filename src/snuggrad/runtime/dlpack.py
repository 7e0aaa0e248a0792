"""Exports and imports DLPack capsules.

NumPy does the part that must be C: capsules, deleters and their lifetimes. Each capsule is
presented to NumPy as plain host memory, which it never reads, and its device and dtype fields are
then overwritten with the true ones.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from snuggrad.core.dtypes import DType, as_dtype, bfloat16, uint16
from snuggrad.core.errors import DTypeError, SnuggradError
from snuggrad.runtime.buffer import Borrowed, Buffer, Loan
from snuggrad.runtime.device import Device
from snuggrad.runtime.host import host_bytes

HOST, CUDA, PINNED, OPENCL, MANAGED = 1, 2, 3, 4, 13  # kinds of device
_UNSIGNED, _BRAIN_FLOAT = 1, 4  # kinds of dtype
_READ_ONLY, _COPIED = 1, 2  # flags

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class SharingError(SnuggradError, BufferError):
    """Memory cannot be shared with another library in the way that was asked."""


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("kind", ctypes.c_int32),
        ("number", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _contents(capsule: Any) -> Any:
    """A capsule's `tensor` and `flags`. Unversioned capsules have no flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        return _Versioned.from_address(_capsule_pointer(capsule, name))
    return SimpleNamespace(
        tensor=_Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), flags=0
    )


def lend(loan: Loan, shape: tuple[int, ...], max_version: Any, is_copy: bool) -> Any:
    """A capsule of the buffer in `loan`, which it keeps alive."""
    buffer, device = loan.memory, loan.device
    assert isinstance(buffer, Buffer) and device.dlpack
    stored = uint16 if buffer.dtype is bfloat16 else buffer.dtype
    array = host_bytes(buffer.block.handle, buffer.nbytes, loan).view(stored.numpy).reshape(shape)
    capsule = array.__dlpack__(max_version=max_version)
    contents = _contents(capsule)
    contents.tensor.kind, contents.tensor.number = device.dlpack
    contents.flags |= _COPIED * is_copy
    if buffer.dtype is bfloat16:
        contents.tensor.code = _BRAIN_FLOAT
    return capsule


@dataclass(frozen=True)
class Foreign:
    """Another library's array. Element `i` is `span[first + sum(i * strides)]`."""

    span: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()  # none, if it fills the span in row-major order
    first: int = 0
    is_writable: bool = True


def borrow(producer: Any, device: Device) -> Foreign:
    """The memory of `producer`, ready for work in the queue of `device`, on which it lies."""
    try:
        capsule = producer.__dlpack__(stream=device.stream(), max_version=(1, 0))
    except TypeError:  # the producer predates versioned DLPack
        capsule = producer.__dlpack__(stream=device.stream())
    contents = _contents(capsule)
    tensor = contents.tensor
    truth = tensor.kind, tensor.number, tensor.code
    is_brain_float = tensor.code == _BRAIN_FLOAT
    tensor.kind, tensor.number, tensor.code = HOST, 0, _UNSIGNED if is_brain_float else tensor.code
    try:
        array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    except (BufferError, RuntimeError) as error:
        raise DTypeError(f"This array cannot become a tensor: {error}") from None
    tensor.kind, tensor.number, tensor.code = truth
    dtype: DType = bfloat16 if is_brain_float else as_dtype(array.dtype)
    if not array.size:
        return Foreign(Buffer(device, 0, dtype), array.shape)
    low, high = np.lib.array_utils.byte_bounds(array)
    span = Borrowed(device, low, (high - low) // dtype.itemsize, dtype, Loan(device, array))
    strides = () if array.flags.c_contiguous else tuple(s // dtype.itemsize for s in array.strides)
    first = (array.ctypes.data - low) // dtype.itemsize
    return Foreign(span, array.shape, strides, first, not contents.flags & _READ_ONLY)
