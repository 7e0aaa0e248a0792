"""The manifest: a bundle as JSON, from which Python loads an export.

A tuple is an array. Anything else that JSON lacks is an object with one key, its tag, whose value
lists its fields in order. Tags and orders are a stored format: a change needs a new `FORMAT`, and
a way to read the old one.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from snuggrad.core import index
from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import InputError
from snuggrad.core.image import Image
from snuggrad.engine.control import Choose, Repeat, RepeatWhile
from snuggrad.engine.program import LaunchStep, Program
from snuggrad.export import bundle as parts
from snuggrad.export.bundle import Bundle, Cpu
from snuggrad.generators.source import Source
from snuggrad.planning.plan import Home, Place
from snuggrad.runtime.cpu.compiler import Processor

FILE = "export.json"
FORMAT = 1

_RECORDS: dict[str, type] = {
    "bundle": Bundle,
    "function": parts.Function,
    "port": parts.Port,
    "result": parts.Result,
    "stored": parts.Stored,
    "weights": parts.Weights,
    "generation": parts.Generation,
    "cpu": Cpu,
    "opencl": parts.OpenCl,
    "processor": Processor,
    "program": Program,
    "step": LaunchStep,
    "source": Source,
    "image": Image,
    "repeat": Repeat,
    "while": RepeatWhile,
    "choose": Choose,
}
_ATOMS: dict[str, type[index.Atom]] = {
    "var": index.Var,
    "quotient": index.Quotient,
    "remainder": index.Remainder,
    "minimum": index.Minimum,
    "within": index.Within,
}
_TAGS = {kind: tag for tag, kind in (_RECORDS | _ATOMS).items()}
_MAKERS: dict[str, Callable[..., Any]] = {
    **_RECORDS,
    **{tag: kind.of for tag, kind in _ATOMS.items()},
    "sum": lambda *terms: index.Sum(terms),
    "place": lambda home, at, arena: Place(Home[home], at, arena),
    "dtype": as_dtype,
    "range": range,
    "float": float.fromhex,
    "list": lambda *items: list(items),
    "dict": lambda *pairs: dict(pairs),
}


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def format_manifest(bundle: Bundle, code: bytes) -> str:
    """`code` is the object file."""

    def encoded(value: Any) -> Any:
        if isinstance(value, Source):
            return {"kernel": [bundle.kernels[value]]}
        return _encoded(value, encoded)

    kernels = [
        dataclasses.replace(x, text=bundle.symbol(x)) if isinstance(bundle.platform, Cpu) else x
        for x in bundle.kernels
    ]
    contents = {
        "code": digest(code),
        "kernels": [_encoded(x, encoded) for x in kernels],
        "bundle": encoded(bundle),
    }
    return _compact({"snuggrad_export": FORMAT, "sha256": _digest_of(contents), **contents}) + "\n"


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _digest_of(contents: dict[str, Any]) -> str:
    return digest(_compact([contents[x] for x in ("code", "kernels", "bundle")]).encode())


def _encoded(value: Any, inner: Callable[[Any], Any]) -> Any:
    fields: Any
    match value:
        case None | int() | str():
            return value
        case Place(home, at, arena):
            tag, fields = "place", (home.name, at, arena)
        case tuple():
            return list(map(inner, value))
        case list():
            tag, fields = "list", value
        case dict():
            tag, fields = "dict", value.items()
        case float():
            tag, fields = "float", [value.hex()]
        case range():
            tag, fields = "range", (value.start, value.stop)
        case DType():
            tag, fields = "dtype", [value.name]
        case index.Sum():
            tag, fields = "sum", value.terms
        case index.Atom():
            tag, fields = _TAGS[type(value)], value.parts
        case _:
            if isinstance(value, LaunchStep):
                value = dataclasses.replace(value, kernel=None)
            tag = _TAGS[type(value)]
            fields = [getattr(value, x.name) for x in dataclasses.fields(value)]
    return {tag: list(map(inner, fields))}


def read_manifest(path: Path) -> tuple[Bundle, str]:
    """The bundle, and the digest of its object file. A CPU kernel's text is its symbol there."""
    try:
        saved = json.loads(path.read_bytes())
        if (version := saved["snuggrad_export"]) != FORMAT:
            raise InputError(
                f"{path} has the format {version!r}, and this version reads {FORMAT}. "
                "Upgrade snuggrad."
            )
        if saved["sha256"] != _digest_of(saved):
            raise ValueError("its checksum is wrong")
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is no export's manifest: {error}.") from None
    kernels: list[Source] = []
    makers = _MAKERS | {"kernel": kernels.__getitem__}

    def decoded(value: Any) -> Any:
        if isinstance(value, dict):
            ((tag, fields),) = value.items()
            return makers[tag](*map(decoded, fields))
        return tuple(map(decoded, value)) if isinstance(value, list) else value

    kernels += decoded(saved["kernels"])
    return decoded(saved["bundle"]), saved["code"]
