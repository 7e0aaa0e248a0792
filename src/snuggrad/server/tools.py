"""Tool calls: reads `tools` and `tool_choice`, and finds the calls in a reply's text."""

from __future__ import annotations

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

from snuggrad.server.errors import quoted
from snuggrad.server.fields import Fields, parse_json

OPEN, CLOSE = "<tool_call>", "</tool_call>"  # Hermes and Qwen
# Before the bare JSON of Mistral and Llama 3. As control tokens they are not in the text at all.
PREFIXES = "[TOOL_CALLS]", "<|python_tag|>"
_SEPARATORS = re.compile(r"[\s,;]*")


@dataclass(frozen=True)
class Tools:
    declared: list[dict[str, Any]]  # for the template
    names: frozenset[str]
    is_parallel: bool
    schema: dict[str, Any] | None  # of the reply, if it must be a call


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        # Mistral's template takes back only ids of nine letters and digits.
        return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def read_tools(body: Fields) -> Tools | None:
    """None if the reply cannot call any."""
    declared = body.rest.get("tools", [])
    parameters: dict[str, dict[str, Any]] = {}
    strict = []
    for tool in body.each("tools"):
        tool.one_of("type", "function")
        function = tool.inner("function")
        if (name := function.require("name", str)) in parameters:
            raise function.error("name", f"is {quoted(name)}, like that of an earlier tool.")
        none = {"properties": {}, "additionalProperties": False}
        parameters[name] = {"type": "object"} | (function.take("parameters", dict) or none)
        strict += [function] if function.take("strict", bool) else []
    is_parallel = body.take("parallel_tool_calls", bool) is not False
    forced = _forced_names(body, list(parameters))
    if forced is None or not parameters:
        return None
    if strict and not forced:
        raise strict[0].error("strict", 'is enforced only if tool_choice is "required" or a name.')
    schema = _call_schema({name: parameters[name] for name in forced}) if forced else None
    return Tools(declared, frozenset(parameters), is_parallel, schema)


def _forced_names(body: Fields, names: list[str]) -> list[str] | None:
    """The tools of which one must be called. None if no call is allowed."""
    if isinstance(body.rest.setdefault("tool_choice", "auto"), dict):
        choice = body.inner("tool_choice")
        choice.one_of("type", "function")
        if (name := choice.inner("function").require("name", str)) not in names:
            raise body.error("tool_choice", f"names {quoted(name)}, which is not among the tools.")
        return [name]
    mode = body.one_of("tool_choice", "auto", "none", "required")
    if mode == "required" and not names:
        raise body.error("tool_choice", 'is "required", but there are no tools.')
    return {"auto": [], "none": None, "required": names}[mode]


def _call_schema(parameters: dict[str, dict[str, Any]]) -> dict[str, Any]:
    calls, definitions = [], {}
    for index, (name, schema) in enumerate(parameters.items()):
        place = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _moved(schema, place)
        members = {"name": {"const": name}, "arguments": {"$ref": place}}
        closed = {"required": list(members), "additionalProperties": False}
        calls.append({"type": "object", "properties": members} | closed)
    return {"anyOf": calls, "$defs": definitions}


def _moved(schema: Any, place: str) -> Any:
    """The schema, with its references to itself corrected for its place in another."""
    if isinstance(schema, list):
        return [_moved(part, place) for part in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(part, place) for key, part in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and re.match("#(/|$)", target):
        moved["$ref"] = place + target[1:]
    return moved


class CallFinder:
    """Passes a reply's text on as it comes, and holds it back from where a call may begin."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._held = ""
        self._is_at_start = True

    def add(self, text: str) -> str:
        self._held += text
        if self._is_at_start:
            start, openings = self._held.lstrip(), ("{", "[{", "[ ", "[\n", *PREFIXES)
            if any(start.startswith(x) or x.startswith(start) for x in openings):
                return ""
            self._is_at_start = False
        held = self._held
        if (end := held.find(OPEN)) < 0:
            tag = held.rfind("<")
            end = tag if tag >= 0 and OPEN.startswith(held[tag:]) else len(held)
        passed = held[:end].rstrip()  # the space before a call is no content
        self._held = held[len(passed) :]
        return passed

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls. What does not parse as a call stays text."""
        text, calls = self._held, []
        if self._is_at_start:
            bare = text.strip().removeprefix(PREFIXES[0]).removeprefix(PREFIXES[1])
            calls = _calls_in(bare)
        if calls and all(call.name in self._tools.names for call in calls):
            text = ""
        else:
            text, calls = _tagged_calls(text)
        return text, calls if self._tools.is_parallel else calls[:1]


def _tagged_calls(text: str) -> tuple[str, list[Call]]:
    calls: list[Call] = []

    def taken(block: re.Match[str]) -> str:
        calls.extend(found := _calls_in(block[1]))
        return "" if found else block[0]

    # Strings are matched whole, since an argument may hold a tag.
    inside = rf'(?:"(?:[^"\\\n]|\\.)*+"|(?!{OPEN}|{CLOSE}).)*+'
    rest = re.sub(rf"{OPEN}({inside})(?:{CLOSE}|\Z)", taken, text, flags=re.DOTALL)
    return rest.rstrip() if calls else rest, calls


def _calls_in(text: str) -> list[Call]:
    """If the text is nothing but calls in JSON, one after another or in a list, those calls."""
    values, text = [], text.strip()
    try:
        while text:
            _, end = json.JSONDecoder().raw_decode(text)
            value = parse_json(text[:end])
            values += value if isinstance(value, list) else [value]
            text = _SEPARATORS.sub("", text[end:], count=1)
        return [_call(value) for value in values]
    except (ValueError, RecursionError):
        return []


def _call(value: Any) -> Call:
    match value:
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            if isinstance(arguments := parse_json(given) if type(given) is str else given, dict):
                return Call(name, arguments)
    raise ValueError("not a call")
