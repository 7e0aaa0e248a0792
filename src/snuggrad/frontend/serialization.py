"""`save` and `load`: tensors in a safetensors file, and all around them as JSON in its metadata."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core import files
from snuggrad.core.dtypes import as_dtype
from snuggrad.core.errors import DTypeError, InputError, SnuggradError
from snuggrad.frontend.base.handle import Handle, value_of, wrap
from snuggrad.frontend.base.transaction import atomic
from snuggrad.frontend.ops.creation import asarray, realize

FORMAT = "2"
MAX_DEPTH = 200  # of nesting, well within what `load` can rebuild
_VERSION, _STRUCTURE, _CHECKSUMS = (f"snuggrad.{x}" for x in ("format", "structure", "checksums"))
_SEQUENCES = {"list": list, "tuple": tuple}


def save(value: Any, path: str | os.PathLike[str]) -> None:
    """Write tensors, numbers, strings and None, nested in dicts, lists and tuples.

    The file appears whole or not at all. Other programs see each tensor under its keys, joined
    with dots.
    """
    from safetensors import SafetensorError, safe_open
    from safetensors.numpy import save_file

    tensors: dict[str, Any] = {}
    try:
        structure = json.dumps(_described(value, "", tensors, 0))
    except ValueError as error:  # also for an integer of thousands of digits
        raise InputError(str(error)) from None
    tensors = _snapshot(tensors)
    realize(tensors)
    arrays = {name: _storable(name, x) for name, x in tensors.items()}
    metadata = {_VERSION: FORMAT, _STRUCTURE: structure}
    checksums = {name: _checksum(x) for name, x in arrays.items()}
    layout = {name: (_stored_dtype(x), x.shape) for name, x in arrays.items()}
    header = _header_checksum(metadata, layout, checksums)
    metadata[_CHECKSUMS] = json.dumps({"header": header, "tensors": checksums})
    with files.replacing(path) as draft:
        try:
            if not draft.is_file():
                raise ValueError("it is not a regular file")
            save_file(arrays, draft, metadata)
            with safe_open(draft, "numpy", backend="pread") as file:
                _verified_checksums(file, path)  # so what `load` would refuse replaces nothing
        except (SafetensorError, ValueError) as error:
            raise InputError(f"{path} cannot be written: {error}") from None


def load(path: str | os.PathLike[str], device: str | None = None) -> Any:
    """What `save` wrote or, for any other safetensors file, a dict of its tensors."""
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}.")
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            metadata, tensors = file.metadata() or {}, {}
            is_ours = any(key in metadata for key in (_VERSION, _STRUCTURE, _CHECKSUMS))
            checksums = _verified_checksums(file, path) if is_ours else {}
            for name in file.keys():  # noqa: SIM118
                array = read_array(file, name)
                if is_ours and checksums[name] != _checksum(array):
                    raise InputError(f"{path} is damaged: {name} does not match its checksum.")
                tensors[name] = asarray(array, device=device)
        return _rebuilt(json.loads(metadata[_STRUCTURE]), tensors) if is_ours else tensors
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


def _storable(name: str, value: Any) -> NDArray[Any]:
    array = np.asarray(value, order="C")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    try:
        as_dtype(array.dtype)
    except DTypeError:
        raise InputError(f"{name} has the dtype {array.dtype}, which cannot be saved.") from None
    return array


def _stored_dtype(array: NDArray[Any]) -> str:
    """Its name in safetensors."""
    named = {"bool": "BOOL", "bfloat16": "BF16"}
    return named.get(array.dtype.name, f"{array.dtype.kind.upper()}{8 * array.itemsize}")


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
