"""Notes which line of the user's code made each value, so that a plan can say what is large."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from types import FrameType

from snuggrad.graph.node import Node

_PACKAGE = str(Path(__file__).parents[1] / "_")[:-1]
# These are written like a user's code, and their lines say more than those of their callers.
_AS_USERS = str(Path(_PACKAGE, "models")), str(Path(_PACKAGE, "cli"))


@functools.lru_cache(1024)
def _is_users(path: str) -> bool:
    return not path.startswith(_PACKAGE) or path.startswith(_AS_USERS)


def calling_line() -> str:
    """The innermost line on the stack that is not snuggrad's own, as `path:number`."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if _is_users(path := frame.f_code.co_filename):
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def stamp(node: Node, origin: str) -> None:
    """Give `origin` to `node`, and to the values behind it that have none yet."""
    pending = [node]
    while origin and pending:
        node = pending.pop()
        if not node.origin and node.inputs:
            node.origin = origin
            pending += node.inputs
