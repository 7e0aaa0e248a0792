"""Brings messages and tools in OpenAI's form into the one that chat templates are written for."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from snuggrad.core.errors import InputError

Messages = Sequence[Mapping[str, Any]]  # each with a "role", and a "content" or "tool_calls"
Tools = Sequence[Mapping[str, Any]]  # the JSON schema of each function


def plain_message(message: Any) -> dict[str, Any]:
    """With one text as its content. One that only calls tools has None there."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise _incomplete(message)
    plain = dict(message)
    # Clients send back an empty `tool_calls`, and templates test whether the key is there.
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_plain_call(call) for call in objects("tool_calls", calls)]
    match plain.get("content"):
        case str():
            return plain
        case list() | tuple() as parts:
            return plain | {"content": "\n".join(map(_text_of, parts))}
        case None if calls:
            return plain | {"content": None}
    raise _incomplete(message)


def objects(name: str, given: Any) -> list[Mapping[str, Any]]:
    if not isinstance(given, list | tuple) or not all(isinstance(x, Mapping) for x in given):
        raise InputError(f"{name} must be a list of objects, not {given!r:.200}.")
    return list(given)


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InputError(
                f"A content part of the type {kind!r:.80} is not supported, only text."
            )
    raise InputError(f"A content part needs the type 'text' and a text, unlike {part!r:.200}.")


def _plain_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's arguments are JSON in a string, which a template would quote a second time."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            with contextlib.suppress(ValueError):  # a model may have written anything there
                return {**call, "function": {**function, "arguments": json.loads(text or "{}")}}
    return call


def _incomplete(message: Any) -> InputError:
    return InputError(f"A message needs a role and a content, unlike {message!r:.200}.")
