"""Settings: from `config` blocks first, then `set_defaults`, then SNUGGRAD_<NAME> variables."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.core.tiers import Offload, OffloadArgument
from snuggrad.core.units import parse_bytes


@dataclass(frozen=True)
class Settings:
    device: str | None = None  # None picks the best that is present
    tune: float = 0.0  # seconds of autotuning for each new program
    tune_width: int = 3  # the width of the beam search
    use_tuned: bool = True  # whether the results of earlier searches are used
    deterministic: bool = False  # kernel choices never depend on timings
    threads: int = 0  # 0 takes every core that the process may use
    cache: bool = True  # whether plans, compiled kernels and tuning results are kept on disk
    cache_dir: Path | None = None  # None is the user's cache folder
    cache_limit: int = 1 << 30  # the bytes that it may take
    plan_memory: bool = True
    tf32: bool = False  # whether CUDA may use TF32 tensor cores for float32 matmuls
    debug: int = 0
    images: bool | str = False  # whether OpenCL keeps matrices in images; "half" uses float16
    offload: Offload = False  # whether values may move to the host; a folder also allows disk

    def __hash__(self) -> int:
        return hash(self.device)  # every eager operation asks, and few settings are ever in use


_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True)
_FLAGS |= dict.fromkeys(("0", "false", "no", "off"), False)


def _flag(value: Any) -> bool:
    return _FLAGS[str(value).lower()]


def _flag_or_folder(value: Any) -> Offload:
    if not isinstance(value, os.PathLike) and str(value).lower() in _FLAGS:
        return _flag(value)
    if not value or value in ("cpu", "host", "disk", "nvme", "auto"):  # as other tools spell it
        raise ValueError(value)
    return Path(value).expanduser().absolute()


def _amount(kind: type[int] | type[float], least: int = 0) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        if not least <= kind(value) < math.inf:
            raise ValueError(value)
        return kind(value)

    return parse


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "device": (lambda name: name and str(name), "a device name"),
    "tune": (_amount(float), "a number of seconds, 0 or more"),
    "tune_width": (_amount(int, 1), "a whole number, 1 or more"),
    "use_tuned": (_flag, "true or false (1 or 0)"),
    "deterministic": (_flag, "true or false (1 or 0)"),
    "threads": (_amount(int), "a whole number, 0 or more"),
    "cache": (_flag, "true or false (1 or 0)"),
    "cache_dir": (lambda path: path and Path(path).expanduser(), "a folder"),
    "cache_limit": (parse_bytes, "an amount, such as 500MB"),
    "tf32": (_flag, "true or false (1 or 0)"),
    "plan_memory": (_flag, "true or false (1 or 0)"),
    "images": (lambda x: "half" if x == "half" else _flag(x), "true, false or half"),
    "offload": (_flag_or_folder, "true for the host, a folder's path for a disk too, or false"),
    "debug": (_amount(int), "a whole number, 0 or more"),
}


def _parsed(values: Mapping[str, Any], spell: Callable[[str], str] = str) -> dict[str, Any]:
    parsed = {}
    for name, value in values.items():
        if name not in _PARSERS:
            raise InputError(f"There is no setting {name!r}. There are: {', '.join(_PARSERS)}.")
        parse, expected = _PARSERS[name]
        try:
            parsed[name] = parse(value)
        except (ValueError, TypeError, KeyError, OverflowError):
            raise InputError(f"{spell(name)} must be {expected}, not {value!r}.") from None
    return parsed


def _variable(name: str) -> str:
    return f"SNUGGRAD_{name.upper()}"


def bytes_variable(name: str) -> int | None:
    """The amount of memory in SNUGGRAD_<NAME>, for what belongs to a device and not to a thread."""
    text = os.environ.get(_variable(name))
    try:
        return parse_bytes(text) if text else None
    except InputError as error:
        raise InputError(f"{_variable(name)}: {error}") from None


_defaults: Settings | None = None
_block: contextvars.ContextVar[Settings | None] = contextvars.ContextVar("settings", default=None)


def _process_settings() -> Settings:
    global _defaults
    if _defaults is None:
        found = {name: text for name in _PARSERS if (text := os.environ.get(_variable(name)))}
        _defaults = Settings(**_parsed(found, _variable))
    return _defaults


def settings() -> Settings:
    """The settings in force on this thread."""
    return _block.get() or _defaults or _process_settings()


def offload_or_setting(given: OffloadArgument) -> Offload:
    offload: Offload = (
        settings().offload if given is None else _parsed({"offload": given})["offload"]
    )
    return offload


def set_defaults(**values: Any) -> None:
    """Change settings for the whole process. A `config` block that is open keeps its own."""
    global _defaults
    _defaults = dataclasses.replace(_process_settings(), **_parsed(values))


@contextlib.contextmanager
def config(**values: Any) -> Iterator[None]:
    """Change settings for this thread until the block ends."""
    current, parsed = settings(), _parsed(values)
    is_same = parsed.items() <= vars(current).items()  # as at each call of an ONNX model
    token = _block.set(current if is_same else dataclasses.replace(current, **parsed))
    try:
        yield
    finally:
        _block.reset(token)
