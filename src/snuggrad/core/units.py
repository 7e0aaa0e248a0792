"""Byte counts as people write and read them."""

import re

from snuggrad.core.errors import InputError

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(amount: int | float | str) -> int:
    """`"3GB"` is 3e9 and `"3GiB"` is 3 * 2**30. A plain number counts bytes."""
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d\d?)?)\s*([a-z]*)\s*", str(amount).lower())
    if not found or found[2] not in _UNITS:
        raise InputError(f"{amount!r} is not an amount of memory. Write it as '3GB' or '512MiB'.")
    return round(float(found[1]) * _UNITS[found[2]])


def format_bytes(count: int) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} B"
