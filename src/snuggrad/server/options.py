"""What the operator of a server chooses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ServerOptions:
    name: str  # of the model, in requests and replies
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any that is free
    queue: int = 256  # sequences that are held beyond the engine's batch
    max_request: int = 4_000_000  # bytes
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # of the web pages that may call; "*" is all
    # These hold for the requests that do not say otherwise.
    max_tokens: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    template_options: Mapping[str, Any] = field(default_factory=dict)
