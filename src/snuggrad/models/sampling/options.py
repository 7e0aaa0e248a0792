"""What a request may ask of sampling, and the token that it gets."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import math
import numbers
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

from snuggrad.core.errors import InputError

MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
# Names that other libraries have for these options.
_SYNONYMS = {
    "do_sample": "temperature",
    "stop_strings": "stop",
    "stop_sequences": "stop",
    "top_logprobs": "logprobs",
    "sequence_bias": "logit_bias",
    "response_format": "json_schema",
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
}


@dataclass(frozen=True)
class Token:
    """One token of a reply. Log-probabilities are the model's own, before any option applies."""

    id: int
    text: str = ""  # what it adds to the reply, which may include text that was held back
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (id, logprob), the likeliest first
    finish_reason: Literal["stop", "length"] | None = None


@dataclass(frozen=True)
class Sampling:
    """The options of one request. docs/sampling.md has their meaning and their order."""

    temperature: float = 0.0  # 0 always takes the likeliest token
    top_k: int = 0  # 0 keeps all
    seed: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None  # the number of alternatives; 0 gives only the token's own
    stop: Sequence[str] = ()
    json_schema: Mapping[str, Any] | None = None
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self._number("temperature") < math.inf:
            raise InputError(
                f"The temperature must be finite and not negative, unlike {self.temperature}."
            )
        for name in ("top_p", "min_p"):
            if not 0 <= self._number(name) <= 1:
                self._refuse(name, "from 0 to 1")
        if not 1e-3 <= self._number("repetition_penalty") <= 1e3:
            self._refuse("repetition_penalty", "from 0.001 to 1000, where 1 changes nothing")
        for name in ("presence_penalty", "frequency_penalty"):
            if not -2 <= self._number(name) <= 2:
                self._refuse(name, "from -2 to 2")
        for name in ("top_k",) if self.seed is None else ("top_k", "seed"):
            if not isinstance(count := getattr(self, name), numbers.Integral) or int(count) < 0:
                self._refuse(name, "an integer from 0 up")
        if self.logprobs is not None and not (
            _is_integer(self.logprobs) and 0 <= self.logprobs <= MAX_LOGPROBS
        ):
            self._refuse("logprobs", f"a number of alternatives from 0 to {MAX_LOGPROBS}")
        if not isinstance(self.json_schema, Mapping | None):
            self._refuse("json_schema", "a dict, such as {'type': 'object'}")
        object.__setattr__(self, "stop", _checked_stops(self.stop))
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        if self.stop and self.json_schema is not None:
            raise InputError("A stop string could cut the JSON short. Give stop or json_schema.")

    @classmethod
    def of(cls, **options: Any) -> Sampling:
        """From a user's keywords. It objects to those that are unknown or would have no effect."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in names:
                near = difflib.get_close_matches(name, [*names, *_SYNONYMS], 1)
                hint = f" Did you mean {_SYNONYMS.get(near[0], near[0])}?" if near else ""
                raise InputError(
                    f"There is no option {reprlib.repr(name)}.{hint} "
                    f"The options of sampling are {', '.join(names)}."
                )
        sampling = cls(**options)
        if not sampling.temperature:
            cause = "no effect without a temperature, since the likeliest token is always taken"
            remedy = "Give a temperature above 0, or leave"
            if sampling.min_p:
                raise InputError(f"min_p has {cause}. {remedy} it out.")
            # These three have always been accepted, so they only warn.
            if idle := [
                x for x in ("top_k", "top_p", "seed") if getattr(sampling, x) != getattr(cls, x)
            ]:
                verb, pronoun = ("has", "it") if len(idle) == 1 else ("have", "them")
                message = f"{' and '.join(idle)} {verb} {cause}. {remedy} {pronoun} out."
                warnings.warn(message, stacklevel=_levels_to_user())
        return sampling

    @property
    def adjusts_scores(self) -> bool:
        penalties = self.repetition_penalty - 1, self.presence_penalty, self.frequency_penalty
        return any(penalties) or bool(self.logit_bias)

    def _number(self, name: str) -> float:
        if (number := _as_float(getattr(self, name))) is None:
            self._refuse(name, "a number")
        return number

    def _refuse(self, name: str, wanted: str) -> NoReturn:
        raise InputError(f"{name} must be {wanted}, not {reprlib.repr(getattr(self, name))}.")


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _as_float(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _checked_stops(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(x, str) and x for x in stops):
        raise InputError(
            f"stop must be a string or a list of strings, none empty, not {reprlib.repr(stop)}."
        )
    if len(stops) > MAX_STOPS or any(len(x) > MAX_STOP_LENGTH for x in stops):
        raise InputError(
            f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters, not "
            f"{len(stops)} of up to {max(map(len, stops))}."
        )
    return tuple(stops)


def _checked_bias(bias: Any) -> dict[int, float] | None:
    """A key may be a string of digits, since JSON has no other keys."""
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, not {reprlib.repr(bias)}.")
    checked = {}
    for key, value in bias.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20
        if not (is_digits or (_is_integer(key) and key >= 0)):
            raise InputError(f"The keys of logit_bias are token ids, unlike {reprlib.repr(key)}.")
        number = _as_float(value)
        if number is None or not (-100 <= number <= 100 or number == -math.inf):
            raise InputError(
                f"logit_bias must be from -100 to 100, or -inf, not {reprlib.repr(value)} for the "
                f"token {key}."
            )
        checked[int(key)] = number
    return checked


def _levels_to_user() -> int:
    """The `stacklevel` with which this function's caller blames the first line outside snuggrad."""
    package, frame, levels = Path(__file__).parents[2], inspect.currentframe(), 0
    while frame and Path(frame.f_code.co_filename).is_relative_to(package):
        frame, levels = frame.f_back, levels + 1
    return levels
