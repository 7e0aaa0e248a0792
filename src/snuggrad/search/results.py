"""The autotuning cache: the winners of past searches, kept on disk as configs and never as code."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import pickle
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from snuggrad.core.decisions import KNOBS, Site, is_option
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
MAX_DECISIONS = 4096  # that searches keep for one device


@dataclass(frozen=True)
class Winner:
    """A kernel's config or a site's decision, as it is stored and as it is exported."""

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

    @property
    def is_decision(self) -> bool:
        return self.family in KNOBS

    def option(self) -> int:
        """Of a decision. Raises InputError if this version has no such option."""
        knob = KNOBS[self.family]
        if self.knobs.keys() != {knob} or not is_option(self.family, self.knobs[knob]):
            raise InputError(f"{self.family} has one knob, {knob!r}, and cannot take {self.knobs}")
        option: int = self.knobs[knob]
        return option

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
    return [winner for data in cache.values() for winner in _all_decoded(data)]


def decision_of(site: Site, target: Target, option: int) -> Winner:
    described = _device_key(target), site.key, site.kind, [max(n, 1) for n in site.shape]
    return Winner(*described, site.family, {KNOBS[site.family]: option})


def stored_decisions(target: Target) -> dict[str, int]:
    """The options by the keys of their sites. Under `deterministic`, only pinned ones count."""
    chosen = {}
    if settings().cache and settings().use_tuned:
        for cache in [PINS] if settings().deterministic else [PINS, WINNERS]:
            for winner in _all_decoded(cache.get(_decisions_key(_device_key(target)))):
                with contextlib.suppress(InputError, KeyError):  # another version wrote it
                    chosen[winner.kernel] = winner.option()
    return chosen


def write_winners(cache: DiskCache, winners: Iterable[Winner]) -> None:
    """Raises OSError. A device's decisions are one entry, since every plan needs them all."""
    decisions: defaultdict[str, list[Winner]] = defaultdict(list)
    for winner in winners:
        if winner.is_decision:
            decisions[_decisions_key(winner.device)].append(winner)
        else:
            cache.write(winner.key, winner.encoded())
    for key, new in decisions.items():
        from filelock import FileLock  # which a warm start does without

        cache.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(cache.folder / "lock", timeout=10):
            merged = [*{x.key: x for x in (*_all_decoded(cache.get(key)), *new)}.values()]
            kept = merged if cache.share is None else merged[-MAX_DECISIONS:]
            cache.write(key, b"[" + b",".join(x.encoded() for x in kept) + b"]")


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
    if settings().cache:
        with contextlib.suppress(OSError):
            write_winners(WINNERS, [winner])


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


def seconds_spent(program: object, device: Device) -> float:
    """The largest budget with which a search has finished, for what `program` describes."""
    key = settings().use_tuned and _search_key((program, settings().tune_width), device)
    return float(SEARCHES.get(key) or 0) if key else 0


def store_seconds_spent(program: object, device: Device, seconds: float) -> None:
    if key := _search_key((program, settings().tune_width), device):
        SEARCHES.put(key, repr(float(max(seconds, seconds_spent(program, device)))).encode())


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


def _decisions_key(device: str) -> str:
    return f"{device} decisions"


def _all_decoded(data: bytes | None) -> list[Winner]:
    try:
        entry = json.loads(data) if data else []
        return [Winner(**x) for x in (entry if isinstance(entry, list) else [entry])]
    except (ValueError, TypeError):  # written by another version
        return []


def _decoded(data: bytes | None) -> Winner | None:
    return next(iter(_all_decoded(data)), None)


def _legal_config(winner: Winner | None, kernel: Kernel, target: Target) -> Config | None:
    with contextlib.suppress(InputError):
        if winner and (config := winner.config()).is_legal(kernel, target):
            return config
    return None
