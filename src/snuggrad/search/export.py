"""Exports and imports autotuning results, as versioned JSON with configs and no code."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.core.settings import settings
from snuggrad.runtime.disk_cache import PINS, WINNERS, cache_root
from snuggrad.search.results import Winner, winners_in, write_winners

FORMAT, VERSION = "snuggrad tuning", 1
MAX_BYTES = 64 << 20

_FIELDS: dict[str, tuple[Callable[[Any], object], str]] = {
    "device": (lambda x: isinstance(x, str) and x.isprintable(), "a device's description"),
    "kernel": (lambda x: isinstance(x, str) and re.fullmatch("[0-9a-f]{32}", x), "a digest"),
    "kind": (lambda x: isinstance(x, str), "text"),
    "shape": (
        lambda x: isinstance(x, list) and all(type(n) is int and n > 0 for n in x),
        "a list of sizes",
    ),
    "family": (lambda x: isinstance(x, str), "text"),
    "knobs": (lambda x: isinstance(x, dict), "an object"),
}


def all_winners() -> list[Winner]:
    """The winners of this machine's searches, and the pinned configs of all other kernels."""
    _require_cache()
    found = {winner.key: winner for winner in (*winners_in(PINS), *winners_in(WINNERS))}
    return sorted(found.values(), key=lambda x: (x.device, x.kind, x.shape, x.kernel))


def format_export(winners: Sequence[Winner], library: str) -> str:
    """One line for each kernel, so that two exports are easy to diff."""
    head = json.dumps({"format": FORMAT, "version": VERSION, "snuggrad": library})[:-1]
    lines = ",\n".join(json.dumps(dataclasses.asdict(winner)) for winner in winners)
    return f'{head}, "configs": [\n{lines}\n]}}\n'


def parse_export(data: bytes, library: str) -> tuple[list[Winner], list[str]]:
    """The configs, and a reason for each one that was skipped since this version lacks it."""
    if len(data) > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES >> 20} MiB")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"its `format` is not {FORMAT!r}, so it was not written by an export")
    if (version := document.get("version")) != VERSION or type(version) is not int:
        raise InputError(f"its format has version {version!r}, and this snuggrad reads {VERSION}")
    if not isinstance(entries := document.get("configs"), list):
        raise InputError("it has no list of `configs`")
    winners, left_out = dict[str, Winner](), []
    for number, entry in enumerate(entries, 1):
        for name, (is_valid, expected) in _FIELDS.items():
            if not (isinstance(entry, dict) and is_valid(entry.get(name))):
                raise InputError(f"in config {number}, `{name}` must be {expected}")
        winner = Winner(**{name: entry[name] for name in _FIELDS})
        try:
            winner.option() if winner.is_decision else winner.config()
        except InputError as error:
            if document.get("snuggrad", library) == library:
                raise InputError(f"in config {number}, {error}") from None
            left_out.append(f"config {number}: {error}")
            continue
        if winners.setdefault(winner.key, winner) != winner:
            raise InputError(f"config {number} is a second one for the same kernel and device")
    return list(winners.values()), left_out


def pin(winners: Sequence[Winner]) -> None:
    """Make these the choices for their kernels, with `deterministic` and without."""
    _require_cache()
    try:
        for cache in (PINS, WINNERS):
            write_winners(cache, winners)
    except OSError as error:
        raise InputError(f"The cache {cache_root()} cannot be written: {error.strerror}.") from None


def _require_cache() -> None:
    if not settings().cache:
        raise InputError("The disk cache is switched off. Unset SNUGGRAD_CACHE to use it.")
