"""Finds the model's own calls and lines among those of PyTorch and of the importer."""

from __future__ import annotations

import contextlib
import dis
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock


def is_model(frame: Any) -> bool:
    name = frame.f_globals.get("__name__", "")
    return name.partition(".")[0] not in ("torch", "snuggrad", "sympy", contextlib.__name__)


def caller() -> Any:
    """The innermost frame of the model's."""
    frame: Any = sys._getframe()
    while not is_model(frame):
        frame = frame.f_back
    return frame


@contextlib.contextmanager
def before_each_call(module: Any, prepare: Callable[[], None]) -> Iterator[None]:
    """Export's call of `module` is followed by others, which check it."""
    call, depth = module._call_impl, 0

    def prepared(*args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if not depth:
            prepare()
        depth += 1
        try:
            return call(*args, **kwargs)
        finally:
            depth -= 1

    with mock.patch.object(module, "_call_impl", prepared):
        yield


def place_of(frame: Any, line: int | None = None) -> str:
    """The file, the function and the line's text."""
    path, line = frame.f_code.co_filename, line or frame.f_lineno
    text = linecache.getline(path, line).strip()
    return f"{path}:{line}, in {frame.f_code.co_qualname}" + (f": `{text}`" if text else "")


def failing_place(error: BaseException) -> str | None:
    frames = [x for x in traceback.walk_tb(error.__traceback__) if is_model(x[0])]
    return place_of(*frames[-1]) if frames else None


def is_raised_by_model(error: BaseException) -> bool:
    """By a `raise` or an `assert` of its own, and not by what it calls."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not is_model(last.tb_frame):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
