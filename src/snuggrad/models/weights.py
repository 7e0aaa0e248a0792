"""Reads weights one at a time, so that the host never holds a second copy of the model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from snuggrad.core.activity import report_progress
from snuggrad.core.errors import InputError
from snuggrad.frontend.files import read_array

HEAD = "lm_head.weight"
FLOATS = ("F64", "F32", "F16", "BF16")
# Old files hold masks and rotary speeds, which the config implies.
_DERIVED = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    def read(self) -> Any:
        with _opened(self.path) as file:
            return read_array(file, self.key)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None


def find_weights(
    paths: Sequence[Path], shapes: Mapping[str, tuple[int, ...]], prefix: str, table: str
) -> dict[str, Stored]:
    """Where each tensor of `shapes` lies. Names match with or without their `prefix`.

    If `shapes` has no head, the head is tied to the embedding, which is called `table`.
    """
    names = {name.removeprefix(prefix): name for name in shapes}
    found: dict[str, Stored] = {}
    for path in paths:
        with _opened(path) as file:
            for key in file.keys():  # noqa: SIM118
                part, name = file.get_slice(key), names.get(key.removeprefix(prefix), key)
                if name in found:
                    raise InputError(f"{key} is both in {found[name].path} and in {path}.")
                found[name] = Stored(path, key, tuple(part.get_shape()), part.get_dtype())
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
        if stored.dtype not in FLOATS:
            raise InputError(f"{name} in {stored.path} has the unsupported dtype {stored.dtype}.")
        if stored.shape != shape:
            raise InputError(
                f"{name} in {stored.path} has the shape {stored.shape}, but config.json implies "
                f"{shape}."
            )


def largest_first(weights: Mapping[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """The largest come while there is the most room for their copy on the host."""
    for count, name in enumerate(sorted(weights, key=lambda x: -math.prod(weights[x].shape)), 1):
        yield name, weights[name]
        report_progress("Loading", count, len(weights))
