"""The weights file: a header, and then each tensor's bytes from a multiple of 64 on.

The header has `MAGIC` and the checksum of all that follows it, which also identifies the file.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.errors import InputError
from snuggrad.export.bundle import Weights

FILE = "weights.bin"
MAGIC = b"snuggrad weights"
ALIGNMENT = 64  # and the bytes of the header
_PIECE = 1 << 16  # words


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def checksum(data: NDArray[np.uint8]) -> int:
    """Any change to one word changes it. C computes it at the memory's rate, unlike a CRC."""
    words, total = data.view("<u8"), 0
    for start in range(0, len(words), _PIECE):
        piece = words[start : start + _PIECE]
        odd = np.arange(2 * start + 1, 2 * (start + len(piece)), 2, dtype=np.uint64)
        total += int(((piece ^ piece >> np.uint64(32)) * odd).sum())
    return total % (1 << 64)


def write_weights(path: Path, arrays: Iterable[NDArray[Any] | None]) -> tuple[Weights, list[int]]:
    """Gives the offset of each array, and 0 for a None."""
    with open(path, "w+b") as file:
        file.write(bytes(ALIGNMENT))
        offsets = [0 if array is None else _append(file, array) for array in arrays]
        file.flush()
        weights = Weights(file.tell(), checksum(np.memmap(path, mode="r")[ALIGNMENT:]))
        file.seek(0)
        file.write(_header(weights))
    return weights, offsets


def _append(file: BinaryIO, array: NDArray[Any]) -> int:
    offset = file.tell()
    file.write(array.view(np.uint8).data)
    file.write(bytes(-array.nbytes % ALIGNMENT))
    return offset


def _header(weights: Weights) -> bytes:
    return struct.pack("<16sQ40x", MAGIC, weights.checksum)


def map_weights(path: Path, expected: Weights) -> NDArray[np.uint8]:
    if (nbytes := path.stat().st_size) != expected.nbytes:
        raise InputError(
            f"{path} has {nbytes:,} bytes, not {expected.nbytes:,}. It is cut short, or another "
            "export's."
        )
    data = np.memmap(path, mode="r")
    if bytes(data[:ALIGNMENT]) != _header(expected):
        raise InputError(f"{path} is not the weights file of this export.")
    if checksum(data[ALIGNMENT:]) != expected.checksum:
        raise InputError(f"{path} is damaged: its checksum is wrong.")
    return data
