"""Says in a few lines why an export failed, and keeps PyTorch's own account out of the way."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

from snuggrad.core.errors import InputError
from snuggrad.pytorch.frames import failing_place, is_raised_by_model

_UNEVEN = "Constraints violated|ConstraintViolation"
# A pattern in the error's type or text, what it means, and what to try.
_CAUSES = [
    (
        "DataDependent|data-dependent|DynamicOutputShape",
        "Python needs a number or a size that depends on a tensor's values.",
        "Keep it in a tensor and use torch.where, torch.cond or a mask, or pass it as an int.",
    ),
    (
        r"\.numpy\(\)|data pointer|tensor subclasses",
        "It reads a tensor's memory, as NumPy does.",
        "Use PyTorch's operators there, or compute that part before the call.",
    ),
    (
        _UNEVEN,
        "",
        "The model does not treat all these sizes alike. Narrow the Dim, give axes that must be "
        "equal the same one, or leave the axis out of `dynamic`.",
    ),
    ("Cache", "It returns a KV cache.", "Pass use_cache=False, or call `generate`."),
    ("not a known type", "", "Return tensors in tuples, lists, dicts or registered dataclasses."),
]


class ModelRaises(InputError):
    """The model's own code has raised."""

    summary = ""


class SizesDiffer(InputError):
    """One graph does not serve all the sizes of a `Dim`."""


def explained(error: Exception, module: Any) -> InputError:
    """PyTorch's error stays in its `__context__`."""
    place, text = failing_place(error), f"{type(error).__name__}: {error}"
    lines = [f"torch.export cannot trace this {type(module).__name__}."]
    lines += [f"At {place}"] if place else []
    if is_raised_by_model(error):
        raised = ModelRaises("\n  ".join([*lines, f"It raises {summary(error)}"]))
        raised.summary = f"{summary(error)} (at {(place or '').partition(', in ')[0]})"
        return raised
    usual = "", "Check that PyTorch runs this call. If it does, rewrite that line."
    cause, advice = next((x[1:] for x in _CAUSES if re.search(x[0], text)), usual)
    kind = SizesDiffer if re.search(_UNEVEN, text) else InputError
    return kind("\n  ".join([*lines, cause or summary(error), advice]))


def summary(error: BaseException) -> str:
    lines = [x.strip() for x in str(error).splitlines() if x.strip()]
    if len(lines) > 1 and lines[0].startswith("Constraints violated"):
        return lines[1].removeprefix("- ")[:300]
    return ": ".join([type(error).__name__, *lines[:1]])[:300]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Export logs and prints whole graphs, and warns of what the importer handles."""
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.ExitStack() as stack,
    ):
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if name.partition(".")[0] == "torch" and isinstance(logger, logging.Logger):
                stack.enter_context(mock.patch.object(logger, "disabled", True))
        yield
