"""The autotuning cache: the winners of past searches, kept on disk as configs and never as code."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from snuggrad.core.errors import InputError
from snuggrad.core.fingerprint import fingerprint
from snuggrad.core.settings import settings
from snuggrad.core.target import Target
from snuggrad.fusion.displace import without_displacements
from snuggrad.fusion.kernel import Call, Kernel
from snuggrad.runtime.device import Device
from snuggrad.runtime.disk_cache import PINS, SEARCHES, WINNERS, DiskCache
from snuggrad.search.kernel_key import kernel_key, kernel_kind

if TYPE_CHECKING:
    from snuggrad.generators.config import Config
    from snuggrad.search.beam import History

MAX_SEEDS = 3


@dataclass(frozen=True)
class Winner:
    """One entry, as it is stored and as it is exported."""

    device: str
    kernel: str  # a digest of all that it computes
    kind: str  # with `shape`, for people to read and to find similar kernels by
    shape: list[int]
    family: str
    knobs: dict[str, Any]

    @property
    def key(self) -> str:
        return f"{self.device} {self.kernel}"

    def encoded(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    def config(self) -> Config:
        """Raises InputError if this version has no such config."""
        from snuggrad.generators.families import FAMILIES  # which a warm start may do without

        named = (x for x in FAMILIES if self.family in (x.__name__, *x.FORMER_NAMES))
        family: Any = next(named, None)
        if not family:
            raise InputError(f"there is no family {self.family!r}")
        knobs = {family.FORMER_KNOBS.get(knob, knob): x for knob, x in self.knobs.items()}
        for knob, value in knobs.items():
            if not any(x == value and type(x) is type(value) for x in family.CHOICES.get(knob, ())):
                raise InputError(f"{self.family} has no knob {knob!r} that can be {value!r}")
        try:
            config: Config = family(**knobs)
        except TypeError:
            missing = ", ".join(sorted(family.CHOICES.keys() - knobs.keys()))
            raise InputError(f"{self.family} also needs {missing}") from None
        return config


def winner_of(kernel: Kernel, target: Target, config: Config) -> Winner:
    knobs = {knob: getattr(config, knob) for knob in config.CHOICES}
    described = _device_key(target), kernel_key(kernel), kernel_kind(kernel), _shape(kernel)
    return Winner(*described, type(config).__name__, knobs)


def winners_in(cache: DiskCache) -> list[Winner]:
    return [winner for data in cache.values() if (winner := _decoded(data))]


def stored_config(kernel: Kernel, target: Target) -> Config | None:
    """The stored winner, if any. Under `deterministic`, only a pinned one counts."""
    if not (settings().cache and settings().use_tuned):
        return None
    key = _key(kernel, target)
    for cache in [PINS] if settings().deterministic else [WINNERS, PINS]:
        if config := _legal_config(_decoded(cache.get(key)), kernel, target):
            return config
    return None


def pinned_with_offsets(calls: Sequence[Call], target: Target) -> Config | None:
    """Exports of snuggrad 0.1 name a kernel together with the base offsets of one of its calls."""
    kernel = calls[0].kernel
    if not (kernel.displaced and settings().use_tuned and os.path.isdir(PINS.folder)):
        return None
    keys = (_key(without_displacements(call, target), target) for call in calls)
    configs = (_legal_config(_decoded(PINS.get(key)), kernel, target) for key in keys)
    return next(filter(None, configs), None)


def store_winner(winner: Winner) -> None:
    WINNERS.put(winner.key, winner.encoded())


def seeds_for(kernel: Kernel, target: Target, winners: Iterable[Winner]) -> list[Config]:
    """The configs that won for the kernels of this kind whose shapes are nearest."""
    wanted, shape = (_device_key(target), kernel_kind(kernel)), _shape(kernel)
    similar = [x for x in winners if (x.device, x.kind) == wanted and len(x.shape) == len(shape)]
    similar.sort(
        key=lambda x: sum(
            abs(math.log(a) - math.log(b)) for a, b in zip(x.shape, shape, strict=True)
        )
    )
    configs = (_legal_config(winner, kernel, target) for winner in similar[: 8 * MAX_SEEDS])
    return [*dict.fromkeys(filter(None, configs))][:MAX_SEEDS]


def stored_history(kernel: Kernel, device: Device) -> History | None:
    if settings().use_tuned and (key := _search_key(kernel, device)):
        with contextlib.suppress(Exception):  # a miss, or whatever else unpickling may raise
            history: History = pickle.loads(SEARCHES.get(key) or b"")
            return history
    return None


def store_history(kernel: Kernel, device: Device, history: History) -> None:
    if key := _search_key(kernel, device):
        SEARCHES.put(key, pickle.dumps(history))


def seconds_spent(launches: Mapping[Kernel, int], device: Device) -> float:
    """The largest budget with which a search over just these kernels has finished."""
    key = settings().use_tuned and _search_key((launches, settings().tune_width), device)
    return float(SEARCHES.get(key) or 0) if key else 0


def store_seconds_spent(launches: Mapping[Kernel, int], device: Device, seconds: float) -> None:
    if key := _search_key((launches, settings().tune_width), device):
        SEARCHES.put(key, repr(float(max(seconds, seconds_spent(launches, device)))).encode())


def _search_key(subject: object, device: Device) -> str | None:
    """Unlike winners, timings are invalidated by a new version of snuggrad or of the driver."""
    return fingerprint(subject, _device_key(device.target), device.compiler)


def _key(kernel: Kernel, target: Target) -> str:
    return f"{_device_key(target)} {kernel_key(kernel)}"


def _device_key(target: Target) -> str:
    traits = [target.language, target.architecture, f"{target.cores} cores"]
    if target.allows_tf32:
        traits.append("tf32")
    return f"{target.name} ({', '.join(traits)})"


def _shape(kernel: Kernel) -> list[int]:
    return [max(axis.high + 1, 1) for axis in kernel.axes]


def _decoded(data: bytes | None) -> Winner | None:
    try:
        return Winner(**json.loads(data or b""))
    except (ValueError, TypeError):  # a miss, or written by another version
        return None


def _legal_config(winner: Winner | None, kernel: Kernel, target: Target) -> Config | None:
    with contextlib.suppress(InputError):
        if winner and (config := winner.config()).is_legal(kernel, target):
            return config
    return None
