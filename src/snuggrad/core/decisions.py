"""Decisions: the choices that are made before a kernel exists, and that autotuning may overrule.

A pass works out its default by a formula, and then asks `Decisions.decide`. Every option gives the
same values, up to the order of a sum.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

Option = TypeVar("Option", int, bool)
MAX_PARTS = 4096

# Each family of decisions has one knob. Tuning exports hold these names.
KNOBS = {
    "SplitK": "parts",
    "SplitReduction": "parts",
    "ChannelsFirst": "enabled",
    "DirectGroups": "enabled",
    "TransposeGradient": "enabled",
    "TransposeOperand": "enabled",
    "Materialize": "enabled",
    "Fuse": "enabled",
}


def is_option(family: str, value: object) -> bool:
    if KNOBS[family] == "enabled":
        return type(value) is bool
    return type(value) is int and 1 <= value <= MAX_PARTS


class Site(NamedTuple):
    """What a decision is about. Layers that are alike share one.

    Users keep exports, so `kind` is written from fixed words, and never from Python names.
    """

    family: str
    kind: str
    shape: tuple[int, ...]

    @property
    def key(self) -> str:
        return hashlib.sha256(f"{self.family} {self.kind} {self.shape}".encode()).hexdigest()[:32]


@dataclass
class Question:
    """What the passes asked about one site."""

    default: int
    options: tuple[int, ...]  # the others that are worth timing
    stake: float = 0  # the time that all its uses could save, in the units of `planning.time_of`


@dataclass(eq=False)
class Decisions:
    """The options that autotuning chose, by the keys of their sites. It notes what it is asked."""

    chosen: Mapping[str, int]
    asked: dict[Site, Question] = field(default_factory=dict)
    met: set[tuple[str, int]] = field(default_factory=set)  # each site's key, with its default
    overruled: dict[str, int] = field(default_factory=dict)  # the options that are not defaults
    saves_memory: bool = False  # no plan has fitted, so passes give up speed for it

    def decide(
        self, site: Site, default: Option, stake: float, options: Iterable[int] = (False, True)
    ) -> Option:
        if site not in self.asked:
            others = (x for x in options if x != default and is_option(site.family, x))
            self.asked[site] = Question(default, tuple(dict.fromkeys(others)))
        self.asked[site].stake += stake
        self.met.add((key := site.key, default))
        if (option := type(default)(self.chosen.get(key, default))) != default:
            self.overruled[key] = option
        return option
