"""`save` and `load`: tensors in a safetensors file, and all around them as JSON in its metadata."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core import files
from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import DTypeError, InputError, SnuggradError
from snuggrad.frontend.base.handle import Handle, value_of, wrap
from snuggrad.frontend.base.transaction import atomic
from snuggrad.frontend.ops.creation import asarray, realize

FORMAT = "2"
MAX_DEPTH = 200  # of nesting, well within what `load` can rebuild
_VERSION, _STRUCTURE, _CHECKSUMS = (f"snuggrad.{x}" for x in ("format", "structure", "checksums"))
_MAX_CHECKSUM = 2**32 - 1
_SEQUENCES = {"list": list, "tuple": tuple}


def save(value: Any, path: str | os.PathLike[str]) -> None:
    """Write tensors, numbers, strings and None, nested in dicts, lists and tuples.

    The file appears whole or not at all. Other programs see each tensor under its keys, joined
    with dots.
    """
    tensors: dict[str, Any] = {}
    try:
        structure = json.dumps(_described(value, "", tensors, 0))
    except ValueError as error:  # also for an integer of thousands of digits
        raise InputError(str(error)) from None
    tensors = _snapshot(tensors)
    realize(tensors)
    _save(tensors, structure, path)


def save_one_by_one(tensors: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Like `save`, but it empties `tensors`, so that only one that is lazy takes memory at once."""
    _save(tensors, json.dumps(_described(tensors, "", {}, 0)), path)


def _save(tensors: dict[str, Any], structure: str, path: str | os.PathLike[str]) -> None:
    from safetensors import SafetensorError, safe_open

    dtypes = {name: _dtype_of(name, x) for name, x in tensors.items()}
    with files.replacing(path) as draft:
        try:
            if not draft.is_file():
                raise ValueError("it is not a regular file")
            with open(draft, "wb") as stream:
                _write(stream, tensors, dtypes, {_VERSION: FORMAT, _STRUCTURE: structure})
            with safe_open(draft, "numpy", backend="pread") as file:
                _verified_checksums(file, path)  # so what `load` would refuse replaces nothing
        except (SafetensorError, ValueError) as error:
            raise InputError(f"{path} cannot be written: {error}") from None


def load(path: str | os.PathLike[str], device: str | None = None) -> Any:
    """What `save` wrote or, for any other safetensors file, a dict of its tensors."""
    with _opened(path) as file:
        metadata = file.metadata() or {}
        is_ours = any(key in metadata for key in (_VERSION, _STRUCTURE, _CHECKSUMS))
        checksums = _verified_checksums(file, path) if is_ours else None
        tensors = {
            name: asarray(_verified_array(file, name, checksums, path), device=device)
            for name in file.keys()  # noqa: SIM118
        }
        return _rebuilt(json.loads(metadata[_STRUCTURE]), tensors) if is_ours else tensors


class SavedTensors:
    """Reads the tensors of a file of `save` one at a time, onto the host."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        with _opened(path) as file:
            self._checksums = _verified_checksums(file, path)
            self.shapes = {x: tuple(file.get_slice(x).get_shape()) for x in self._checksums}

    def read(self, name: str) -> NDArray[Any]:
        with _opened(self.path) as file:
            return _verified_array(file, name, self._checksums, self.path)


def _verified_array(
    file: Any, name: str, checksums: dict[str, int] | None, path: str | os.PathLike[str]
) -> NDArray[Any]:
    array: NDArray[Any] = read_array(file, name)
    if checksums is not None and checksums[name] != _checksum(array):
        raise InputError(f"{path} is damaged: {name} does not match its checksum.")
    return array


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}.")
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            yield file
    except SnuggradError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not a safetensors file: {error}") from None


def _verified_checksums(file: Any, path: str | os.PathLike[str]) -> dict[str, int]:
    """Check the header, and give the checksum of each tensor."""
    metadata = dict(file.metadata())
    if (version := metadata[_VERSION]) not in ("1", FORMAT):
        raise InputError(
            f"{path} has the format {version!r}, but this version of snuggrad reads only '1' and "
            f"{FORMAT!r}."
        )
    checksums = json.loads(metadata.pop(_CHECKSUMS))
    if version != "1":
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        layout = {name: (x.get_dtype(), x.get_shape()) for name, x in slices.items()}
        header, checksums = checksums["header"], checksums["tensors"]
        if header != _header_checksum(metadata, layout, checksums):
            raise InputError(f"{path} is damaged: its header does not match its checksum.")
    # The two formats lay their checksums out differently, so neither can pass for the other.
    if not isinstance(checksums, dict) or checksums.keys() != set(file.keys()):
        raise InputError(f"{path} is damaged: its checksums are not those of its tensors.")
    return checksums


def _header_checksum(metadata: dict[str, str], layout: dict[str, Any], checksums: Any) -> int:
    text = json.dumps([metadata, layout, checksums], sort_keys=True, separators=(",", ":"))
    return zlib.crc32(text.encode())


def _write(
    file: IO[bytes], tensors: dict[str, Any], dtypes: dict[str, DType], metadata: dict[str, str]
) -> None:
    """The host holds one tensor at a time, where safetensors' own writer needs them all.

    The header has their checksums, so it is written last, into room for the longest there can be.
    """
    layout = {name: (_stored_dtype(dtypes[name]), x.shape) for name, x in tensors.items()}
    entries, end = dict[str, Any](), 0
    for name in sorted(tensors, key=lambda name: -dtypes[name].itemsize):  # which aligns each
        start, end = end, end + tensors[name].size * dtypes[name].itemsize
        entries[name] = {
            "dtype": layout[name][0],
            "shape": layout[name][1],
            "data_offsets": (start, end),
        }

    def header(own: int, checksums: dict[str, int]) -> bytes:
        whole = metadata | {_CHECKSUMS: json.dumps({"header": own, "tensors": checksums})}
        return json.dumps({"__metadata__": whole, **entries}, separators=(",", ":")).encode()

    room = -(-len(header(_MAX_CHECKSUM, dict.fromkeys(tensors, _MAX_CHECKSUM))) // 8) * 8
    file.seek(8 + room)
    checksums = {}
    for name in entries:
        array = np.asarray(tensors.pop(name), dtypes[name].numpy, order="C")
        checksums[name] = _checksum(array)
        file.write(array.reshape(-1).view(np.uint8).data)
        del array
    file.seek(0)
    text = header(_header_checksum(metadata, layout, checksums), checksums)
    file.write(room.to_bytes(8, "little") + text.ljust(room))


def _dtype_of(name: str, value: Any) -> DType:
    try:
        return as_dtype(value.dtype if isinstance(value, Handle) else value.dtype.newbyteorder("="))
    except DTypeError:
        raise InputError(f"{name} has the dtype {value.dtype}, which cannot be saved.") from None


def _stored_dtype(dtype: DType) -> str:
    """Its name in safetensors."""
    named = {"bool": "BOOL", "bfloat16": "BF16"}
    return named.get(dtype.name) or f"{dtype.numpy.kind.upper()}{8 * dtype.itemsize}"


def read_array(file: Any, name: str) -> Any:
    stored = file.get_slice(name).get_dtype()
    if stored == "BF16":
        import ml_dtypes  # noqa: F401  (it teaches NumPy the name that safetensors asks for)
    elif stored.startswith(("F4", "F6_", "F8_", "C")):
        raise InputError(f"The tensor {name} has the dtype {stored}, which is not supported.")
    return file.get_tensor(name)


@atomic
def _snapshot(tensors: dict[str, Any]) -> dict[str, Any]:
    """Their values at one moment, though another thread may be training."""
    return {k: wrap(value_of(x)) if isinstance(x, Handle) else x for k, x in tensors.items()}


def _checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _described(value: Any, name: str, tensors: dict[str, Any], depth: int) -> Any:
    """JSON for `value`: a scalar as itself, and all else as a pair of its kind and its contents."""
    if depth > MAX_DEPTH:
        raise InputError(f"{name[:60]}... is nested over {MAX_DEPTH} deep, or holds itself.")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Handle | np.ndarray):
        while name in tensors or name in ("", "__metadata__"):
            name += "_"
        tensors[name] = value
        return ["tensor", name]

    def inner(key: Any, item: Any) -> Any:
        return _described(item, f"{name}.{key}" if name else str(key), tensors, depth + 1)

    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return ["dict", [[key, inner(key, item)] for key, item in value.items()]]
    if isinstance(value, list | tuple):
        return [
            "list" if isinstance(value, list) else "tuple",
            [inner(*x) for x in enumerate(value)],
        ]
    raise InputError(
        f"{name or 'The value'} is a {type(value).__name__}, which cannot be saved. Save tensors, "
        "numbers and strings in lists and in dicts keyed by strings or integers: a state_dict()."
    )


def _rebuilt(description: Any, tensors: Mapping[str, Any]) -> Any:
    match description:
        case None | bool() | int() | float() | str():
            return description
        case ["tensor", str(name)]:
            return tensors[name]
        case ["dict", list(pairs)]:
            return {key: _rebuilt(item, tensors) for key, item in pairs}
        case ["list" | "tuple" as kind, list(items)]:
            return _SEQUENCES[kind]([_rebuilt(item, tensors) for item in items])
    raise ValueError("its structure has an entry of no known kind")
