"""Reads weights one at a time, so that the host never holds a second copy of the model."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from snuggrad.core.activity import report_progress
from snuggrad.core.background import in_background
from snuggrad.core.dtypes import DType, bfloat16, float16, float32, float64
from snuggrad.core.errors import InputError
from snuggrad.core.system import move_at
from snuggrad.core.tiers import Offload, is_worth_offloading
from snuggrad.frontend.base.operands import ready_for
from snuggrad.frontend.serialization import read_array
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Bytes, Device
from snuggrad.runtime.extents import FileExtent, SourceFile
from snuggrad.runtime.offloaded import Offloaded

HEAD = "lm_head.weight"
DTYPES = {"F64": float64, "F32": float32, "F16": float16, "BF16": bfloat16}
CONVERTED_AT_ONCE = 1 << 20  # elements
# Old files hold masks and RoPE frequencies, which the config implies.
_DERIVED = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")


class Weight(Protocol):
    """A parameter in a file of any format."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def floats(self) -> DType | None:
        """The dtype in which it is stored, if that is known and not a quantised type."""

    def read(self) -> NDArray[Any]: ...

    def read_into(self, buffer: Buffer) -> None:
        """It takes no lock, so another thread may call it."""

    def place(self, dtype: DType) -> tuple[Path, int] | None:
        """The file and the offset of its values in `dtype`, if they lie there in one piece."""


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    start: int  # in the file
    file: SourceFile  # shared, since each call to the system makes a reader wait for the GIL again
    parts: tuple[Stored, ...] = ()  # if its bytes are those of several places, one after another

    @property
    def floats(self) -> DType:
        return DTYPES[self.dtype]

    def place(self, dtype: DType) -> tuple[Path, int] | None:
        return (self.path, self.start) if self.floats is dtype and not self.parts else None

    def read(self) -> Any:
        if self.parts:
            whole = np.empty(self.shape, DTYPES[self.dtype].numpy)
            self._copy(0, whole.reshape(-1).view(np.uint8))
            return whole
        with _opened(self.path) as file:
            return read_array(file, self.key)

    def read_into(self, buffer: Buffer) -> None:
        """Through `Buffer.receive`, so the host holds no copy of the whole tensor."""
        own, wanted = DTYPES[self.dtype], buffer.dtype
        done = 0

        def copy(piece: Bytes) -> None:
            nonlocal done
            self._copy(done, piece)
            done += len(piece)

        def convert(piece: Bytes) -> None:
            values = piece.view(wanted.numpy)
            for start in range(0, len(values), CONVERTED_AT_ONCE):
                part = values[start : start + CONVERTED_AT_ONCE]
                copy(raw := np.empty(len(part) * own.itemsize, np.uint8))
                part[:] = ready_for(raw.view(own.numpy), wanted)

        with _reading(self.path):
            buffer.receive(copy if own is wanted else convert)

    def _copy(self, offset: int, piece: Bytes) -> None:
        """Fills `piece` with the tensor's bytes from `offset` on."""
        parts = self.parts or (self,)
        nbytes = math.prod(parts[0].shape) * DTYPES[self.dtype].itemsize
        while len(piece):
            part, within = parts[offset // nbytes], offset % nbytes
            wanted = piece[: nbytes - within]
            with _reading(part.path):
                if not (count := move_at(part.file.file, part.start + within, wanted.data, False)):
                    raise InputError(f"{part.path} is truncated, in {part.key}.")
            offset, piece = offset + count, piece[count:]


def receive_array(buffer: Buffer, array: NDArray[Any]) -> None:
    """Like `Buffer.write`, but it takes no lock."""
    values = np.ascontiguousarray(ready_for(array, buffer.dtype), buffer.dtype.numpy)
    rest = values.reshape(-1).view(np.uint8)

    def copy(piece: Bytes) -> None:
        nonlocal rest
        piece[:], rest = rest[: len(piece)], rest[len(piece) :]

    buffer.receive(copy)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with _reading(path), safe_open(path, "numpy", backend="pread") as file:
        yield file


def _contents(path: Path) -> Iterator[Stored]:
    """safetensors checks the header, but does not tell where a tensor lies."""
    with _opened(path), open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        source = SourceFile(path)
        for key, x in sorted(header.items()):
            start = file.tell() + x["data_offsets"][0]
            yield Stored(path, key, tuple(x["shape"]), x["dtype"], start, source)


def find_weights(
    paths: Sequence[Path],
    shapes: Mapping[str, tuple[int, ...]],
    prefix: str,
    table: str,
    arranged: Callable[[Iterable[Stored]], Iterable[tuple[str, Stored]]],
) -> dict[str, Stored]:
    """Where each tensor of `shapes` lies. Names match with or without their `prefix`.

    If `shapes` has no head, the head is tied to the embedding, which is called `table`.
    `arranged` gives the files' tensors the names and the shapes that the model has.
    """
    names = {name.removeprefix(prefix): name for name in shapes}
    found: dict[str, Stored] = {}
    for key, stored in arranged(stored for path in paths for stored in _contents(path)):
        name = names.get(key.removeprefix(prefix), key)
        if name in found:
            raise InputError(f"{stored.key} is both in {found[name].path} and in {stored.path}.")
        found[name] = stored
    head = None if HEAD in shapes else found.pop(HEAD, None)
    if head:
        found.setdefault(table, head)
    _check(found, shapes, paths[0] if len(paths) == 1 else paths[0].parent)
    # Any other head, as for classifying, does no harm. A stray tensor inside the model would.
    parts = {name.partition(".")[0] for name in (*names, HEAD)}
    for name, stored in found.items():
        is_inside = name.startswith(prefix) or name.partition(".")[0] in parts
        if is_inside and name not in shapes and not name.endswith(_DERIVED):
            raise InputError(f"{stored.path} has {name}, for which config.json gives no use.")
    if head and head is not found[table] and not np.array_equal(head.read(), found[table].read()):
        raise InputError(f"config.json has tie_word_embeddings, but {HEAD} differs from {table}.")
    return {name: found[name] for name in shapes}


def _check(found: Mapping[str, Stored], shapes: Mapping[str, tuple[int, ...]], place: Path) -> None:
    for name, shape in shapes.items():
        if not (stored := found.get(name)):
            raise InputError(f"{place} has no tensor {name}.")
        if stored.dtype not in DTYPES:
            raise InputError(f"{name} in {stored.path} has the unsupported dtype {stored.dtype}.")
        if stored.shape != shape:
            raise InputError(
                f"{name} in {stored.path} has the shape {stored.shape}, but config.json implies "
                f"{shape}."
            )


def left_in_files(
    weights: Mapping[str, Weight], dtype: DType, device: Device, offload: Offload
) -> dict[str, Buffer]:
    """Offloaded buffers for those that need no converting. A plan brings in what fits."""
    opened = functools.cache(SourceFile)
    buffers: dict[str, Buffer] = {}
    for name, x in weights.items():
        size = math.prod(x.shape)
        if is_worth_offloading(nbytes := size * dtype.itemsize) and (place := x.place(dtype)):
            path, start = place
            with _reading(path):
                extent = FileExtent(opened(path), start, nbytes)
            buffers[name] = Offloaded(device, size, dtype, extent, offload)
    return buffers


def for_each(
    weights: Mapping[str, Weight], work: Callable[[str, Weight], None], threads: int
) -> None:
    """Largest first, and several at once, since NumPy lets other threads run."""
    running: deque[Future[None]] = deque()
    try:
        for name, weight in largest_first(weights):
            running.append(in_background(functools.partial(work, name, weight)))
            if len(running) == threads:
                running.popleft().result()
    finally:
        wait(running)  # so that none takes memory after an error
    while running:  # a future that stayed in this frame would make a cycle with its error
        running.popleft().result()


def largest_first(weights: Mapping[str, Weight]) -> Iterator[tuple[str, Weight]]:
    """Largest first, while there is the most free memory for their copies on the host."""
    for count, name in enumerate(sorted(weights, key=lambda x: -math.prod(weights[x].shape)), 1):
        yield name, weights[name]
        report_progress("Loading", count, len(weights))
