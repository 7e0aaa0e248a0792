"""Reads weights one at a time, so that the host never holds a second copy of the model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from snuggrad.core.activity import report_progress
from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError
from snuggrad.frontend.creation import asarray
from snuggrad.frontend.files import read_array
from snuggrad.frontend.tensor import Tensor


def read_weights(
    path: Path, shapes: Mapping[str, tuple[int, ...]], prefix: str, dtype: DType, device: str
) -> dict[str, Tensor]:
    """The tensors that `shapes` names. In the file, each name may start with `prefix`."""
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            stored = {key.removeprefix(prefix): key for key in file.keys()}  # noqa: SIM118
            for name, shape in shapes.items():
                if name not in stored:
                    raise InputError(f"{path} has no tensor {name}.")
                if (found := tuple(file.get_slice(stored[name]).get_shape())) != shape:
                    raise InputError(
                        f"{name} in {path} has the shape {found}, but config.json implies {shape}."
                    )
            weights = {}
            # The largest come first, while there is the most room for their copy on the host.
            for name in sorted(shapes, key=lambda name: -math.prod(shapes[name])):
                weights[name] = asarray(read_array(file, stored[name]), dtype=dtype, device=device)
                report_progress("Loading", len(weights), len(shapes))
            return weights
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None
