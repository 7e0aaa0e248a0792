"""Rotary position embeddings (RoPE), and the RoPE scalings that extend a model's context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.models.configs import checked, given_fields


class RotaryTables(NamedTuple):
    """Each broadcasts to (..., head, position, half of the features, feature in that half)."""

    cosines: sg.Tensor
    sines: sg.Tensor
    signs: sg.Tensor


# `dynamic` only scales positions beyond the model's context, which no run reaches.
_NEEDS = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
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
    short_factor: tuple[float, ...] = ()  # longrope: a divisor of each pair's frequency
    long_factor: tuple[float, ...] = ()
    partial_rotary_factor: float = 1.0  # the share of a head's features that turn

    def __post_init__(self) -> None:
        if not (
            self.rope_theta > 1
            and self.factor > 0
            and 0 < self.low_freq_factor < self.high_freq_factor
            and 0 < self.beta_slow <= self.beta_fast
            and 0 < self.partial_rotary_factor <= 1
            and all(self.short_factor + self.long_factor)
            and (self.rope_type != "longrope" or self.original_max_position_embeddings > 1)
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
        inner.setdefault("partial_rotary_factor", values.get("partial_rotary_factor"))
        is_phi = values.get("model_type") == "phi3"
        if is_phi and inner["rope_type"] in ("su", "yarn"):  # its first names for longrope
            inner["rope_type"] = "longrope"
        given = given_fields(cls, inner)
        if given.get("partial_rotary_factor", 1) != 1 and not is_phi:
            raise InputError("config.json has a partial_rotary_factor, which only phi3 supports.")
        if given["rope_type"] == "longrope":
            given.setdefault("factor", context / given[trained])
            given |= {x: _divisors(x, inner[x]) for x in _NEEDS["longrope"] if x in inner}
        if (kind := given["rope_type"]) not in _NEEDS:
            raise InputError(
                f"The rotary scaling {kind!r} is not supported. These are: {', '.join(_NEEDS)}."
            )
        if unknown := inner.keys() - cls.__dataclass_fields__.keys():
            raise InputError(f"The rotary setting {', '.join(sorted(unknown))} is not supported.")
        if absent := [name for name in _NEEDS[kind] if name not in given]:
            raise InputError(f"The rotary scaling {kind!r} needs {', '.join(absent)}.")
        return cls(**given)

    @property
    def switch(self) -> int | None:
        """For longrope, the length past which a sequence has the long factors at every position."""
        return self.original_max_position_embeddings if self.rope_type == "longrope" else None

    def turned(self, features: int) -> int:
        return int(features * self.partial_rotary_factor)

    def check(self, features: int) -> None:
        """Whether the settings fit heads of this size."""
        if (turned := self.turned(features)) % 2 or not turned:
            raise InputError(
                f"partial_rotary_factor leaves {turned} features, which are not pairs."
            )
        for name in _NEEDS["longrope"] if self.rope_type == "longrope" else ():
            if (count := len(getattr(self, name))) != turned // 2:
                raise InputError(f"{name} has {count} numbers, but a head has {turned // 2} pairs.")

    def tables(self, positions: sg.Tensor, furthest: sg.Tensor, features: int) -> RotaryTables:
        """In float32 whatever the model's dtype, since bfloat16 cannot count past 256.

        The largest of `furthest` along its last axis is the position of each sequence's last token.
        """
        plain, device = self._frequencies(self.turned(features)), positions.device
        if self.rope_type == "longrope":
            short, long = (
                sg.asarray((plain / divisors).astype(np.float32), device=device)
                for divisors in (self.short_factor, self.long_factor)
            )
            is_long = (furthest >= self.original_max_position_embeddings).any(-1, keepdims=True)
            frequencies = sg.where(is_long[..., None], long, short)
        else:
            frequencies = sg.asarray(plain.astype(np.float32), device=device)
        angles = positions.astype(sg.float32)[..., None] * frequencies
        parts = angles.cos(), angles.sin()
        if (length := self._length()) != 1:
            parts = parts[0] * length, parts[1] * length
        cosines, sines = (part[..., None, :, None, :] for part in parts)
        signs = (sg.arange(2, device=device) * 2 - 1).astype(sg.float32)[:, None]
        return RotaryTables(cosines, sines, signs)

    def _length(self) -> float:
        """What queries and keys are scaled by, to keep attention sharp over a longer context."""
        stretch = math.log(max(self.factor, 1))
        match self.rope_type:
            case "yarn":
                return self.attention_factor or 1 + 0.1 * stretch
            case "longrope":
                trained = math.log(self.original_max_position_embeddings)
                return self.attention_factor or math.sqrt(1 + stretch / trained)
        return 1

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


def _divisors(name: str, values: Any) -> tuple[float, ...]:
    if not isinstance(values, list):
        raise InputError(f"config.json has {values!r:.80} for {name}, which must be a list.")
    return tuple(checked(name, x, 1.0) for x in values)


def rotated(x: sg.Tensor, tables: RotaryTables) -> sg.Tensor:
    """`x` of (..., head, position, feature). The two halves of the features make the pairs.

    Features beyond those of the tables stay as they are.
    """
    if (turned := 2 * tables.cosines.shape[-1]) < x.shape[-1]:
        return sg.concat([rotated(x[..., :turned], tables), x[..., turned:]], axis=-1)
    halves = x.astype(sg.float32).reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
    result = halves * tables.cosines + sg.flip(halves, axis=-2) * tables.signs * tables.sines
    return result.reshape(x.shape).astype(x.dtype)
