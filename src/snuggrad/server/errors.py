"""A refusal or a failure, in OpenAI's error form."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from snuggrad.core.errors import InputError

MAX_MESSAGE = 1000  # characters, since a message may quote the request
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(eq=False)
class ApiError(Exception):
    message: str
    param: str | None = None
    status: int = 400
    code: str | None = None

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": self.message[:MAX_MESSAGE],
            "type": _TYPES.get(self.status, usual),
            "param": self.param and self.param[:MAX_MESSAGE],
            "code": self.code,
        }
        return {"error": error}

    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


@contextlib.contextmanager
def blaming(param: str | None) -> Iterator[None]:
    """What the library refuses inside the block is the fault of this parameter."""
    try:
        yield
    except InputError as error:
        raise ApiError(str(error), param) from None


def quoted(value: Any) -> str:
    """A value from a request, short enough for a message."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
