"""What Linux and macOS have in common."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

KILL_SIGNAL = signal.SIGKILL
HAS_JITLINK = True  # LLVM's newer linker, which keeps a kernel's code and constants together
_MOST_AT_ONCE = 1 << 30  # macOS refuses a transfer of 2 GiB, rather than make a part of it


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def map_pages(nbytes: int) -> mmap.mmap:
    """Pages of zeros that no other process shares."""
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)


def nameless_file(folder: Path) -> FileIO:
    """An unbuffered file, which the system removes however the process ends."""
    return tempfile.TemporaryFile(dir=folder, buffering=0)


def move_at(file: FileIO, start: int, data: memoryview, is_write: bool) -> int:
    """Read or write some of `data` at an offset, and say how much. Threads may share the file."""
    return (os.pwritev if is_write else os.preadv)(file.fileno(), [data[:_MOST_AT_ONCE]], start)


def start_process(
    command: Sequence[str], handles: Sequence[int], **options: Any
) -> subprocess.Popen[bytes]:
    """`Popen`, for a child that inherits the connections whose `fileno` is among `handles`."""
    return subprocess.Popen(command, pass_fds=handles, **options)


def inherited_connection(handle: int) -> Connection[Any, Any]:
    from multiprocessing.connection import Connection  # which only a search needs

    return Connection(handle)


def prepare_streams() -> None:
    """Give standard output and error the encoding that their reader expects. The locale has."""


def c_symbols(names: Iterable[str]) -> dict[str, int]:
    """The addresses of those C functions that a search of the whole process would get wrong."""
    return {}


def opencl_function(name: str, extension: str) -> Any:
    """The one that this extension module calls: a preloaded library's, else its own loader's."""
    return getattr(ctypes.CDLL(None), name, None) or ctypes.CDLL(extension)[name]
