"""Rotary position embeddings (RoPE), and the RoPE scalings that extend a model's context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.models.configs import given_fields

RotaryTables = tuple[sg.Tensor, sg.Tensor]  # cosines and sines of (..., position, pair of features)

# `dynamic` only scales positions beyond the model's context, which no run reaches.
_NEEDS = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


@dataclass(frozen=True)
class Rotary:
    rope_type: str = "default"
    rope_theta: float = 10000.0
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_slow: float = 1.0  # yarn
    beta_fast: float = 32.0
    truncate: bool = True
    attention_factor: float = 0.0  # 0 derives it from `factor`

    def __post_init__(self) -> None:
        if not (
            self.rope_theta > 1
            and self.factor > 0
            and 0 < self.low_freq_factor < self.high_freq_factor
            and 0 < self.beta_slow <= self.beta_fast
        ):
            raise InputError(f"config.json has rotary settings that are out of range: {self}.")

    @classmethod
    def from_json(cls, values: Mapping[str, Any], context: int) -> Self:
        """transformers 4 wrote `rope_theta` and `rope_scaling`, and 5 writes `rope_parameters`."""
        inner = values.get("rope_scaling") or values.get("rope_parameters") or {}
        if not isinstance(inner, dict):
            raise InputError(f"config.json has {inner!r} for rope_scaling, not an object.")
        inner = {name: value for name, value in inner.items() if value is not None}
        inner.setdefault("rope_type", inner.pop("type", "default"))
        inner.setdefault("rope_theta", values.get("rope_theta"))
        trained = "original_max_position_embeddings"
        inner[trained] = values.get(trained) or inner.get(trained, context)
        if inner.get("partial_rotary_factor") == 1:
            del inner["partial_rotary_factor"]
        given = given_fields(cls, inner)
        if (kind := given["rope_type"]) not in _NEEDS:
            raise InputError(
                f"The rotary scaling {kind!r} is not supported. These are: {', '.join(_NEEDS)}."
            )
        if unknown := inner.keys() - cls.__dataclass_fields__.keys():
            raise InputError(f"The rotary setting {', '.join(sorted(unknown))} is not supported.")
        if absent := [name for name in _NEEDS[kind] if name not in given]:
            raise InputError(f"The rotary scaling {kind!r} needs {', '.join(absent)}.")
        return cls(**given)

    def tables(self, positions: sg.Tensor, features: int) -> RotaryTables:
        """In float32 whatever the model's dtype, since bfloat16 cannot count past 256."""
        frequencies = self._frequencies(features).astype(np.float32)
        on_device = sg.asarray(frequencies, device=positions.device)
        angles = positions.astype(sg.float32)[..., None] * on_device
        if self.rope_type != "yarn":
            return angles.cos(), angles.sin()
        length = self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))
        return angles.cos() * length, angles.sin() * length

    def _frequencies(self, features: int) -> NDArray[Any]:
        """Radians per position, for each pair of features. Scaling lowers the low frequencies."""
        pairs = np.arange(features // 2)
        frequencies = self.rope_theta ** (-2.0 * pairs / features)
        laps = self.original_max_position_embeddings / math.tau  # at a frequency of 1, in training
        slowed: Any = 0
        match self.rope_type:
            case "linear":
                slowed = 1
            case "llama3":
                edges = self.low_freq_factor, self.high_freq_factor
                slowed = np.interp(laps * frequencies, edges, (1, 0))
            case "yarn":
                first, last = (
                    features / 2 * math.log(laps / beta, self.rope_theta)
                    for beta in (self.beta_fast, self.beta_slow)
                )
                if self.truncate:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, features - 1)
                slowed = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        scaled: NDArray[Any] = frequencies * (1 - slowed + slowed / self.factor)
        return scaled


def rotated(x: sg.Tensor, tables: RotaryTables) -> sg.Tensor:
    """`x` of (..., head, position, feature). The two halves of the features make the pairs."""
    halves = x.astype(sg.float32).reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
    signs = (sg.arange(2, device=x.device) * 2 - 1).astype(sg.float32)[:, None]
    cosines, sines = (part[..., None, :, None, :] for part in tables)
    result = halves * cosines + sg.flip(halves, axis=-2) * signs * sines
    return result.reshape(x.shape).astype(x.dtype)
