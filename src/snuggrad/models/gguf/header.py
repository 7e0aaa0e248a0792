"""Reads a GGUF file's metadata and its list of tensors, and checks them against its size.

`gguf.GGUFReader` makes NumPy arrays for each string, which for a large vocabulary takes many
seconds and most of a gigabyte, and it trusts every count. So only the package's tables are used.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from gguf.constants import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
)
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS, GGUFReader
from numpy.typing import NDArray

from snuggrad.core.errors import InputError
from snuggrad.models.gguf.names import MAGIC
from snuggrad.models.ranges import File

# Several times what the largest vocabularies and models need.
MAX_HEADER = 64 << 20  # bytes
MAX_STRINGS = 1 << 22  # in all arrays together
MAX_ENTRIES = 1 << 16  # keys, and tensors
MAX_AXES = 4

T = TypeVar("T")
_LENGTH = struct.Struct("<Q")
_WORDS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


@dataclass(frozen=True)
class TensorInfo:
    file: File
    name: str
    shape: tuple[int, ...]  # the last axis is contiguous, so it is the reverse of the file's
    type: GGMLQuantizationType
    start: int  # in the file

    @property
    def row_bytes(self) -> int:
        weights, nbytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class Metadata:
    """Gives values of the type that is asked for, and notes which keys were."""

    def __init__(self, file: File, values: dict[str, Any], prefix: str = "") -> None:
        self.file, self._values, self._prefix, self._asked = file, values, prefix, set[str]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def under(self, prefix: str) -> Metadata:
        """The keys that start with `prefix`, without it."""
        own = {k.removeprefix(prefix): x for k, x in self._values.items() if k.startswith(prefix)}
        return Metadata(self.file, own, self._prefix + prefix)

    def optional(self, key: str, kind: type[T]) -> T | None:
        self._asked.add(key)
        value = self._values.get(key)
        if value is not None and type(value) is not kind and (type(value), kind) != (int, float):
            wanted = _WORDS.get(kind) or f"an array of {'strings' if kind is list else 'numbers'}"
            raise self.unfit(key, f"must be {wanted}")
        return value

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.optional(key, kind)
        if (value := default if value is None else value) is None:
            raise InputError(f"{self.file} has no {self._prefix}{key} in its metadata.")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        if (size := self.get(key, int, default)) < 1:
            raise self.unfit(key, "must be positive")
        return size

    def require(self, key: str, harmless: Any) -> None:
        """For a setting that is supported only at one value."""
        if self.get(key, type(harmless), harmless) != harmless:
            raise self.unfit(key, "is not supported")

    def refuse_unread(self, harmless: Mapping[str, Any]) -> None:
        """All keys that nobody asked for, unless they have their `harmless` value."""
        for key in sorted(self._values.keys() - self._asked):
            if key not in harmless:
                raise self.unfit(key, "is not supported")
            self.require(key, harmless[key])

    def unfit(self, key: str, reason: str) -> InputError:
        value, key = self._values[key], printable(self._prefix + key)
        shown = f"{len(value)} values" if isinstance(value, list | np.ndarray) else repr(value)
        return InputError(f"{self.file} has {shown:.80} for {key}, which {reason}.")


def printable(name: str) -> str:
    """A name from a file, for a message of one line."""
    return repr(name[:100])[1:-1]


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: list[TensorInfo]
    raw: bytearray


def read_header(file: File) -> Header:
    reader = _Reader(file)
    _check_start(reader)
    tensors, keys = reader.count("tensors", MAX_ENTRIES), reader.count("keys", MAX_ENTRIES)
    values: dict[str, Any] = {}
    for _ in range(keys):
        if (key := reader.name()) in values:
            raise reader.damaged("it is there twice")
        values[key] = reader.value(reader.type(GGUFValueType))
    metadata = Metadata(file, values)
    alignment = metadata.get("general.alignment", int, GGUF_DEFAULT_ALIGNMENT)
    if alignment < 1 or alignment & (alignment - 1):
        raise metadata.unfit("general.alignment", "is not a power of two")
    listed = [_tensor(reader) for _ in range(tensors)]
    return Header(metadata, _placed(listed, reader, alignment), reader.data[: reader.place])


def _check_start(reader: _Reader) -> None:
    file = reader.file
    if (start := file.read(0, min(file.size, 8)))[:4] != MAGIC[: len(start)]:
        cause = "a Git LFS pointer" if start == b"version " else f"it starts with {start!r}"
        raise InputError(f"{file} is not a GGUF file ({cause}). Download it again.")
    reader.take(len(MAGIC))
    if (version := reader.integer(4)) not in READER_SUPPORTED_VERSIONS:
        cause = "is big-endian" if version and not version & 0xFFFF else f"has version {version}"
        raise InputError(f"{file} {cause}. Supported are little-endian GGUF versions 2 and 3.")


def _tensor(reader: _Reader) -> TensorInfo:
    """Its `start` still counts from the end of the header."""
    name = reader.name()
    if not 1 <= (axes := reader.integer(4)) <= MAX_AXES:
        raise reader.damaged(f"it has {axes:,} axes")
    shape = tuple(reversed([reader.integer(8) for _ in range(axes)]))
    kind = reader.type(GGMLQuantizationType)
    if not all(shape) or shape[-1] % GGML_QUANT_SIZES[kind][0]:
        raise reader.damaged(f"{kind.name} cannot have the shape {shape}")
    return TensorInfo(reader.file, name, shape, kind, reader.integer(8))


def _placed(listed: list[TensorInfo], reader: _Reader, alignment: int) -> list[TensorInfo]:
    """The tensors must fill the file. With no checksum, nothing else shows a wrong size or type."""
    file, placed = reader.file, []
    base = following = reader.place + -reader.place % alignment
    end = reader.place
    for x in sorted(listed, key=lambda x: x.start):
        if base + x.start != following:
            reader.within = x.name
            raise reader.damaged(f"it starts at byte {base + x.start:,}, not at {following:,}")
        placed.append(TensorInfo(file, x.name, x.shape, x.type, following))
        end = following + x.nbytes
        following = end + -end % alignment
    if not end <= file.size <= following:
        raise InputError(
            f"{file} is truncated or damaged: it has {file.size:,} bytes, but its tensors end at "
            f"{end:,}. Download it again."
        )
    return placed


class _Reader:
    def __init__(self, file: File) -> None:
        self.file, self.data, self.place = file, bytearray(), 0
        self.within = "its header"  # the key or the tensor that is being read
        self._strings = 0

    def damaged(self, cause: str) -> InputError:
        within = printable(self.within)
        return InputError(
            f"{self.file} is truncated or damaged, in {within}: {cause}. Download it again."
        )

    def take(self, count: int) -> bytearray:
        self._reach(end := self.place + count)
        start, self.place = self.place, end
        return self.data[start:end]

    def integer(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def count(self, what: str, most: int) -> int:
        if (count := self.integer(8)) > most:
            raise self.damaged(f"it counts {count:,} {what}, past the limit of {most:,}")
        return count

    def name(self) -> str:
        self.within = self.strings(1)[0]
        return self.within

    def type(self, types: type[T]) -> T:
        number = self.integer(4)
        try:
            return types(number)  # type: ignore[call-arg]
        except ValueError:
            raise InputError(
                f"{self.file} has the unknown type {number} for {self.within!r:.80}. It is "
                "damaged, or newer than the gguf package."
            ) from None

    def value(self, kind: GGUFValueType) -> Any:
        """An array of strings is a list, and one of numbers is NumPy's."""
        if kind is GGUFValueType.STRING:
            return self.strings(1)[0]
        if kind is not GGUFValueType.ARRAY:
            number = self._numbers(kind, 1)[0]
            # The shortest decimal is what the model's config.json had, such as 1e-05.
            return float(str(number)) if kind is GGUFValueType.FLOAT32 else number.item()
        if (kind := self.type(GGUFValueType)) is GGUFValueType.ARRAY:
            raise self.damaged("it is an array of arrays")
        if kind is not GGUFValueType.STRING:
            return self._numbers(kind, self.integer(8))
        self._strings += (count := self.count("strings", MAX_STRINGS - self._strings))
        return self.strings(count)

    def strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so the loop calls no method of ours."""
        data, end, length_at, strings = self.data, self.place, _LENGTH.unpack_from, []
        self._reach(end + 8 * count)
        try:
            for _ in range(count):
                if (start := end + 8) > len(data):
                    self._reach(start)
                if (end := start + length_at(data, end)[0]) > len(data):
                    self._reach(end)
                strings.append(data[start:end].decode())
        except UnicodeDecodeError:
            raise self.damaged(f"the string at byte {start:,} is not UTF-8") from None
        self.place = end
        return strings

    def _numbers(self, kind: GGUFValueType, count: int) -> NDArray[Any]:
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _reach(self, end: int) -> None:
        if end > self.file.size:
            raise self.damaged(f"that needs {end:,} bytes, and the file has {self.file.size:,}")
        if end > MAX_HEADER:
            raise self.damaged(f"the header would pass the limit of {MAX_HEADER >> 20} MiB")
        if end > (held := len(self.data)):
            wanted = min(max(end, 2 * held, 1 << 21), self.file.size, MAX_HEADER)
            self.data += self.file.read(held, wanted - held)
