"""Has the models of transformers choose the code that can be exported."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock


@contextlib.contextmanager
def exportable(module: Any, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """In the block, a model makes no KV cache unless the call asks for one."""
    with contextlib.ExitStack() as stack:
        for config in _configs(module):
            if vars(config).get("use_cache"):
                stack.enter_context(mock.patch.dict(vars(config), use_cache=False))
        yield


def _configs(module: Any) -> list[Any]:
    found = (vars(x).get("config") for x in module.modules())
    return list({id(x): x for x in found if hasattr(x, "get_text_config")}.values())
