"""Drops a shared library's code pages, and free heap, from the resident set (RSS), on Linux.

The code pages stay in the system's page cache, so code that runs again costs a few minor faults.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import re
from pathlib import Path

# A mapping that cannot be written, and of which no page was changed when the library was loaded.
_UNCHANGED = r"^(\w+)-(\w+) r-.p .*/{}.*\n(?:[A-Z]\w+:.*\n)*?Anonymous: +0 kB"


def release_pages(library: str) -> None:
    for start, end in _unchanged_ranges(library):
        address, length = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps what was freed below its heap's top, such as a compiler's working memory."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@functools.cache
def _unchanged_ranges(library: str) -> list[tuple[int, int]]:
    try:
        mappings = Path("/proc/self/smaps").read_text(errors="replace")
    except OSError:
        return []
    found = re.findall(_UNCHANGED.format(re.escape(library)), mappings, re.MULTILINE)
    return [(int(start, 16), int(end, 16)) for start, end in found]
