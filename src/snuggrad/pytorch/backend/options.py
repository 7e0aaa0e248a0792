"""The options of the back end, and what it does about work that it must leave to PyTorch."""

from __future__ import annotations

import contextvars
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from snuggrad.core.errors import InputError
from snuggrad.core.settings import config
from snuggrad.core.units import parse_bytes

T = TypeVar("T")

_NAMES = "tune", "memory", "strict"
AUTOTUNE_SECONDS = 60  # for each program, under mode="max-autotune"

_announced: set[str] = set()


class Unsupported(InputError):
    """Only PyTorch can run this. `source` is the node of Dynamo's graph, where that is known."""

    def __init__(self, what: str, source: Any = None) -> None:
        super().__init__(what)
        self.what, self.source = what, source


@dataclass(frozen=True)
class Options:
    memory: int | None
    strict: bool
    context: contextvars.Context  # with the settings, `tune` among them

    @classmethod
    def of(cls, given: Mapping[str, Any], mode: str | None) -> Options:
        if unknown := given.keys() - set(_NAMES):
            raise InputError(
                f"The snuggrad back end has no option {', '.join(sorted(map(repr, unknown)))}. "
                f"It takes {', '.join(_NAMES)}."
            )
        if mode and mode != "reduce-overhead" and not mode.startswith("max-autotune"):
            raise InputError(f"The snuggrad back end has no mode {mode!r}.")
        tune = AUTOTUNE_SECONDS if mode and mode != "reduce-overhead" else given.get("tune")
        changes: dict[str, Any] = {} if tune is None else {"tune": tune}
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            changes["tf32"] = True
        with config(**changes):
            context = contextvars.copy_context()
        memory = None if given.get("memory") is None else parse_bytes(given["memory"])
        return cls(memory, bool(given.get("strict")), context)

    def applied(self, work: Callable[..., T], *args: Any) -> T:
        """Compiling happens at a later call, and for a backward pass on another thread."""
        return self.context.copy().run(work, *args)

    def leave_to_pytorch(self, names: Iterable[str]) -> None:
        """Raises if it is strict, and otherwise warns once for each name."""
        names = list(dict.fromkeys(names))
        if names and self.strict:
            raise InputError(
                f"snuggrad cannot run {'; '.join(names)}. Without the option `strict`, that part "
                "runs in PyTorch."
            )
        for name in names:
            if name not in _announced:
                _announced.add(name)
                warnings.warn(f"snuggrad leaves {name} to PyTorch.", stacklevel=2)
