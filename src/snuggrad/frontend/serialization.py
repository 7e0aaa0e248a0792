"""`save` and `load`: tensors in a safetensors file, and all around them as JSON in its metadata."""

from __future__ import annotations

import json
import os
import secrets
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.errors import InputError, SnuggradError
from snuggrad.frontend.base.handle import Handle, value_of, wrap
from snuggrad.frontend.base.transaction import atomic
from snuggrad.frontend.ops.creation import asarray, realize

FORMAT = "1"
_VERSION, _STRUCTURE, _CHECKSUMS = (f"snuggrad.{x}" for x in ("format", "structure", "checksums"))
_SEQUENCES = {"list": list, "tuple": tuple}


def save(value: Any, path: str | os.PathLike[str]) -> None:
    """Write tensors, numbers, strings and None, nested in dicts, lists and tuples.

    The file appears whole or not at all. Other programs see each tensor under its keys, joined
    with dots.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    tensors: dict[str, Any] = {}
    structure = _described(value, "", tensors)
    tensors = _snapshot(tensors)
    realize(tensors)
    arrays = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    metadata = {
        _VERSION: FORMAT,
        _STRUCTURE: json.dumps(structure),
        _CHECKSUMS: json.dumps({name: _checksum(x) for name, x in arrays.items()}),
    }
    target = Path(path).resolve()
    draft = target.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        draft.touch(exist_ok=False)
        mode = (target if target.is_file() else draft).stat().st_mode
        save_file(arrays, draft, metadata)
        with open(draft, "r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be written: {getattr(error, 'strerror', error)}") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()


def load(path: str | os.PathLike[str], device: str | None = None) -> Any:
    """What `save` wrote or, for any other safetensors file, a dict of its tensors."""
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}.")
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            metadata = file.metadata() or {}
            if metadata.get(_VERSION, FORMAT) != FORMAT:
                raise InputError(
                    f"{path} has the format {metadata[_VERSION]!r}, but this version of snuggrad "
                    f"reads only {FORMAT!r}."
                )
            checksums, tensors = json.loads(metadata.get(_CHECKSUMS, "{}")), {}
            for name in file.keys():  # noqa: SIM118
                array = read_array(file, name)
                if name in checksums and checksums[name] != _checksum(array):
                    raise InputError(f"{path} is damaged: {name} does not match its checksum.")
                tensors[name] = asarray(array, device=device)
        return (
            _rebuilt(json.loads(metadata[_STRUCTURE]), tensors) if _VERSION in metadata else tensors
        )
    except SnuggradError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not a safetensors file: {error}") from None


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


def _described(value: Any, name: str, tensors: dict[str, Any]) -> Any:
    """JSON for `value`: a scalar as itself, and all else as a pair of its kind and its contents."""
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
        return _described(item, f"{name}.{key}" if name else str(key), tensors)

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
    if not isinstance(description, list):
        return description
    kind, contents = description
    if kind == "tensor":
        return tensors[contents]
    if kind == "dict":
        return {key: _rebuilt(item, tensors) for key, item in contents}
    return _SEQUENCES[kind](_rebuilt(item, tensors) for item in contents)
