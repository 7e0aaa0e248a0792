"""Descriptions of devices that need not be present: by name, or from a JSON file."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import reprlib
from typing import Any

from snuggrad.core.cards import CARDS
from snuggrad.core.errors import InputError
from snuggrad.core.target import LANGUAGES, Target

NAMED = {name: card.target for name, card in CARDS.items()}
MAX_BYTES = 1 << 20
_MAY_BE_ZERO = ("cache_bytes", "local_bytes", "vector_registers", "core_cache_bytes")


def find_target(target: Target | str | os.PathLike[str]) -> Target:
    """A file holds a `Target`'s fields, or what `snuggrad devices --json` prints."""
    if isinstance(target, Target):
        return target
    if named := NAMED.get(str(target).lower()):
        return named
    try:
        with open(os.path.expanduser(target), "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        saved = json.loads(data)
    except OSError as error:
        raise InputError(
            f"The target {str(target)!r} is not one of {', '.join(NAMED)}, and cannot be read as "
            f"a file: {error.strerror}. Save one with `snuggrad devices --json`."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{target} cannot be read as JSON: {error}") from None
    try:
        return _checked(Target(**_fields_in(saved)))
    except TypeError as error:
        raise InputError(f"{target} does not describe a device: {error}.") from None


def _fields_in(saved: Any) -> dict[str, Any]:
    if isinstance(saved, dict) and "devices" in saved:
        devices, default = saved["devices"], saved.get("default")
        if not isinstance(devices, dict) or not devices:
            raise TypeError("`devices` lists none")
        if not isinstance(default, str) or default not in devices:
            raise TypeError(f"`default` must be one of {reprlib.repr(list(devices))}")
        saved = devices[default]
    if not isinstance(saved, dict):
        raise TypeError("it must be a JSON object")
    return saved


def _checked(target: Any) -> Target:
    for field in dataclasses.fields(Target):
        value, like = getattr(target, field.name), getattr(NAMED["h100"], field.name)
        is_low = type(value) is int and value < (field.name not in _MAY_BE_ZERO and like > 0)
        if type(value) is not type(like) or is_low:
            raise TypeError(f"{field.name} is {reprlib.repr(value)}, but must be like {like!r}")
        if type(value) is int and value >= (1 << 62 if field.name.endswith("bytes") else 1 << 24):
            raise TypeError(f"{field.name} is {reprlib.repr(value)}, which is too large")
    if target.language not in LANGUAGES:
        *others, last = LANGUAGES
        raise TypeError(
            f"language is {target.language!r}, but must be {', '.join(others)} or {last}"
        )
    if target.language == "cuda" and not re.fullmatch("sm_[0-9]{2,3}", target.architecture):
        raise TypeError(
            f"architecture is {reprlib.repr(target.architecture)}, but must be like sm_90"
        )
    checked: Target = target
    return checked
