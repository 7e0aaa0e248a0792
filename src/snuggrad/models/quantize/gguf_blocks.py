"""Takes GGUF's blocks apart into the parts of `kinds.py`. No value is rounded."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.models.quantize.kinds import KINDS, RUN

Array = NDArray[Any]
_FIELDS = {  # of a block, in order, with their bytes
    "Q4_0": {"scales": 2, "codes": 16},
    "Q5_0": {"scales": 2, "highs": 4, "codes": 16},
    "Q8_0": {"scales": 2, "codes": 32},
    "Q4_K": {"scales": 2, "leasts": 2, "subscales": 12, "codes": 128},
    "Q5_K": {"scales": 2, "leasts": 2, "subscales": 12, "highs": 32, "codes": 128},
    "Q6_K": {"codes": 128, "highs": 64, "subscales": 16, "scales": 2},
}


def block_bytes(kind: str) -> int:
    return sum(_FIELDS[kind].values())


def parts_of(rows: Array, kind: str) -> dict[str, Array]:
    """`rows` is uint8, with whole blocks along its second axis."""
    sizes = _FIELDS[kind]
    columns = np.hsplit(rows.reshape(-1, block_bytes(kind)), np.cumsum([*sizes.values()])[:-1])
    fields = dict(zip(sizes, map(np.ascontiguousarray, columns), strict=True))
    if kind == "Q5_0":
        fields["highs"] = _packed(np.unpackbits(fields["highs"], bitorder="little"), 1)
    elif kind == "Q6_K":
        fields["codes"] = _packed(_unpacked(fields["codes"], 4, 64), 4)
        fields["highs"] = _packed(_unpacked(fields["highs"], 2, 32), 2)
    elif kind in ("Q4_K", "Q5_K"):
        fields["codes"] = _packed(_unpacked(fields["codes"], 4, 32), 4)
        fields["subscales"], fields["subleasts"] = _six_bit_pairs(fields["subscales"])
        fields["leasts"] = -fields["leasts"].view(np.float16)  # the file's are subtracted
        if kind == "Q5_K":
            fields["highs"] = _packed(_unpacked(fields["highs"], 1, 32), 1)
    return {
        name: fields[name].view(part.dtype.numpy).reshape(len(rows), -1, part.length)
        for name, part in KINDS[kind].parts.items()
    }


def _unpacked(packed: Array, bits: int, length: int) -> Array:
    """Each `length` bytes give their lowest fields, then their next ones."""
    words = packed.view(np.uint64).reshape(-1, length // 8)  # NumPy is slow along short axes
    mask = np.uint64(((1 << bits) - 1) * 0x0101010101010101)
    planes = [(words >> np.uint64(shift) & mask).view(f"V{length}") for shift in range(0, 8, bits)]
    return np.stack(planes, 1).view(np.uint8)


def _packed(fields: Array, bits: int) -> Array:
    """The reverse of `_unpacked`, for runs of `RUN` fields."""
    length = RUN * bits // 8
    runs = fields.reshape(-1).view(f"V{length}").reshape(-1, 8 // bits)
    planes = np.ascontiguousarray(runs.T).view(np.uint32)
    return np.asarray(sum(plane << n * bits for n, plane in enumerate(planes))).view(np.uint8)


def _six_bit_pairs(packed: Array) -> tuple[Array, Array]:
    """Eight scales and eight minimums from 12 bytes.

    The first four of each have a byte to themselves. Its two spare bits complete the last four,
    whose low bits share the last four bytes.
    """
    scales, minimums, shared = np.hsplit(packed, 3)
    return (
        np.hstack([scales & 63, scales >> 6 << 4 | shared & 15]),
        np.hstack([minimums & 63, minimums >> 6 << 4 | shared >> 4]),
    )
