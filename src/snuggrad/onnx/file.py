"""Reads a model's file, and leaves its large tensors in it until they are wanted.

Parsing a whole file takes three times its size. So each large `raw_data` is cut out of the bytes
that `onnx` parses, and its tensor is marked as external data that lies in the model's own file.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableSequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from numpy.typing import NDArray

from snuggrad.core.errors import InputError
from snuggrad.onnx.narrow import NARROW
from snuggrad.onnx.table import dtype_of
from snuggrad.onnx.values import Unread

_OWN_FILE = "\0"  # a location that no other file can have
_SMALL = 4096  # bytes of a field that is not worth looking into
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # the wire types of protocol buffers
_LEADS_TO_TENSORS = ("graph", "initializer", "node", "attribute", "t", "g")
_REMARKS = ("doc_string", "metadata_props", "producer_name", "producer_version")


def read_model(path: Path) -> Any:
    try:
        with path.open("rb") as stream:
            if stream.seekable():
                data = _without_data(stream, path.stat().st_size, onnx.ModelProto.DESCRIPTOR)
            else:
                data = stream.read()
        model = onnx.ModelProto.FromString(data)
        _check_names(model)
        return model
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (DecodeError, RecursionError):
        raise InputError(f"{path} is damaged, or is not an ONNX file.") from None


def _check_names(message: Any) -> None:
    """A string that is not UTF-8 is parsed as bytes."""
    for field, value in message.ListFields():
        is_text = field.type == field.TYPE_STRING
        if field.name in _REMARKS or not (is_text or field.message_type):
            continue
        for x in value if isinstance(value, MutableSequence) else [value]:
            if not is_text:
                _check_names(x)
            elif isinstance(x, bytes):
                raise DecodeError


def _without_data(stream: BinaryIO, end: int, message: Any) -> bytes:
    """The fields of a `message` that lies from here to `end`."""
    kept, reference = bytearray(), b""
    while stream.tell() < end:
        number, wire = divmod(key := _read_varint(stream), 8)
        if not number or wire not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise DecodeError
        if wire == _VARINT:
            kept += _varint(key) + _varint(_read_varint(stream))
            continue
        length = _FIXED_BYTES.get(wire) or _read_varint(stream)
        if (stop := stream.tell() + length) > end:
            raise DecodeError
        field = message.fields_by_number.get(number) if length > _SMALL else None
        if field and field.name == "raw_data":
            reference = _reference(stream.tell(), length)
            stream.seek(stop)
            continue
        if field and field.name in _LEADS_TO_TENSORS:
            data = _without_data(stream, stop, field.message_type)
        else:
            data = stream.read(length)
        kept += _varint(key) + (_varint(len(data)) if wire == _SIZED else b"") + data
    return bytes(kept + reference)  # last, so that it overrides the tensor's own location


def _reference(offset: int, length: int) -> bytes:
    entries = {"location": _OWN_FILE, "offset": offset, "length": length}
    tensor = onnx.TensorProto(
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[{"key": key, "value": str(x)} for key, x in entries.items()],
    )
    return bytes(tensor.SerializeToString())


def _read_varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError


def _varint(number: int) -> bytes:
    shifts = range(0, number.bit_length() or 1, 7)
    return bytes((number >> n & 127) | 128 * (number >> n > 127) for n in shifts)


def read_tensor(tensor: Any, path: Path | None) -> Unread | NDArray[Any]:
    """`path` is that of the model, if it came from a file."""
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)

    def unreadable(error: Exception) -> InputError:
        return InputError(f"The tensor {tensor.name!r} cannot be read: {error}")

    def read(rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(shape[0] if shape else 1)
        row = math.prod(shape[1:])
        try:
            flat = np.fromfile(
                file, dtype.numpy, (stop - start) * row, "", offset + start * row * dtype.itemsize
            )
            return flat.reshape(shape and (stop - start, *shape[1:]))
        except (ValueError, OSError) as error:
            raise unreadable(error) from None

    try:
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}.")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return np.asarray(onnx.numpy_helper.to_array(tensor))
        entries = {x.key: x.value for x in tensor.external_data}
        file, offset = _located(entries, math.prod(shape) * dtype.itemsize, path)
    except (ValueError, OSError) as error:
        raise unreadable(error) from None
    return Unread(shape, dtype.numpy, read)


def read_packed(tensor: Any, path: Path | None) -> Unread | NDArray[Any]:
    """The bytes of a tensor of a narrow type."""
    size = -(-math.prod(tensor.dims) * NARROW[tensor.data_type].bits // 8)
    if min(tensor.dims, default=0) < 0:
        raise InputError(f"The tensor {tensor.name!r} has the shape {tuple(tensor.dims)}.")
    packed = onnx.TensorProto()
    packed.CopyFrom(tensor)
    packed.data_type, packed.dims[:] = onnx.TensorProto.UINT8, [size]
    return read_tensor(packed, path)


def _located(entries: Mapping[str, str], nbytes: int, path: Path | None) -> tuple[Path, int]:
    if path is None:
        raise ValueError("its data is in another file, so load the model by its path.")
    location = entries.get("location", "")
    location = path.name if location == _OWN_FILE else location
    file = (path.parent / location).resolve()
    # In the Hugging Face cache, the model and its data are both links into one other folder.
    if not any(map(file.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
        raise ValueError(f"its data, {location!r}, is outside the model's folder.")
    size, offset = file.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", nbytes))
    if not file.is_file() or not 0 <= offset <= offset + length <= size:
        raise ValueError(f"{location!r} does not hold {length} bytes at offset {offset}.")
    if length != nbytes:
        raise ValueError(f"it has {length} bytes, but its shape takes {nbytes}.")
    return file, offset
