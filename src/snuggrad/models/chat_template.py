"""Renders a chat template. It is untrusted code, so its reach, time and memory are limited.

Jinja's sandbox limits the reach. For the rest, each value that a template makes is measured, and an
operation that can make a huge value in one step is estimated before it runs.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, GeneratorType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes, pass_context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from snuggrad.core.errors import InputError

MAX_SOURCE = 100_000  # characters
MAX_SECONDS, SECONDS_PER_MESSAGE = 0.5, 0.002  # of this thread's CPU time
MAX_SIZE, SIZE_PER_CHARACTER = 1 << 18, 16  # of a value; it grows with the conversation
MAX_TOTAL = 256  # for all values together, in multiples of the limit for one
MAX_BITS = 4096  # of an integer

# Filters and methods whose result may be as large as the product of their arguments.
_MULTIPLYING = {
    *("batch", "center", "expandtabs", "indent", "join", "ljust", "replace", "rjust", "slice"),
    *("to_bytes", "tojson", "translate", "urlize", "wordwrap", "zfill"),
}
_FORMATTING = {"format", "format_map", "strftime_now"}


@dataclass(frozen=True)
class Compiled:
    code: CodeType
    variables: frozenset[str]  # those that it reads from outside
    keys: frozenset[str]  # those that it may look up, such as in a message
    expects_null_content: bool


@functools.lru_cache(8)
def compiled(template: str) -> Compiled:
    # These blocks only mark the replies for training, so they become ones that always run.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
    with _blaming_the_template():
        if len(source) > MAX_SOURCE:
            raise TemplateError(f"it is longer than {MAX_SOURCE:,} characters.")
        sandbox = _Sandbox({"messages": ()})
        tree = sandbox.parse(source)
        keys = frozenset(filter(None, map(_key, tree.find_all((nodes.Getattr, nodes.Getitem)))))
        keys |= {x.value for x in tree.find_all(nodes.Const) if isinstance(x.value, str)}
        tests = {(x.name, _key(x.node)) for x in tree.find_all(nodes.Test)}
        tree = _Metering().visit(tree).set_environment(sandbox)
        sandbox.started = time.thread_time()  # compiling evaluates what is constant
        variables = frozenset(meta.find_undeclared_variables(tree))
        return Compiled(sandbox.compile(tree), variables, keys, ("none", "content") in tests)


def render(template: str, names: Mapping[str, Any]) -> str:
    """`names` are plain data, with `messages` among them."""
    own, messages = compiled(template), names["messages"]
    # Most templates would print a content of None, but some know a call of tools only by that.
    if own.expects_null_content and any(x["content"] is None for x in messages):
        with contextlib.suppress(InputError):
            return _run(own.code, names)
    return _run(
        own.code, {**names, "messages": [x | {"content": x["content"] or ""} for x in messages]}
    )


def _run(code: CodeType, names: Mapping[str, Any]) -> str:
    with _blaming_the_template():
        sandbox = _Sandbox(names)
        runnable = Template.from_code(sandbox, code, sandbox.make_globals(None))
        return runnable.render({"tools": None, "documents": None, **names})


@contextlib.contextmanager
def _blaming_the_template() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can fail in any way that Python can
        cause = " ".join(str(error)[:1000].split()) or type(error).__name__
        raise InputError(f"The model's chat template failed: {cause}") from None


def _key(node: nodes.Node) -> str | None:
    match node:
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=str(key))):
            return key
    return None


class _Metering(NodeTransformer):
    """Sends through a filter the loops and the expressions for which the sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(0), "_step")))
            case nodes.Concat():
                return _filtered(nodes.List(node.nodes), "join")
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _filtered(node, "_made")
            case nodes.Compare() | nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node, "_step")
        return node


def _filtered(value: nodes.Expr, name: str) -> nodes.Expr:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # it can change after it is measured, so it hides what it holds


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, names: Mapping[str, Any]) -> None:
        extensions = ["jinja2.ext.loopcontrols"]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False
        )
        self._given: dict[int, int] = {}  # the sizes of the messages and their parts, by identity
        self._limit = MAX_SIZE + SIZE_PER_CHARACTER * self._note(names)
        self._room = MAX_TOTAL * self._limit
        self._seconds = MAX_SECONDS + SECONDS_PER_MESSAGE * len(names["messages"])
        self.started = time.thread_time()
        del self.globals["lipsum"]
        self.globals.update(
            namespace=_Namespace, raise_exception=raise_exception, strftime_now=strftime_now
        )
        self.filters["tojson"] = self._tojson
        for table in (self.filters, self.tests):
            table.update({name: self._metered(name, f) for name, f in table.items()})
        self.filters["_made"] = pass_context(lambda _, value: self._made(value))
        self.filters["_step"] = pass_context(lambda _, value: self._step(value))

    def concat(self, pieces: Iterable[str]) -> str:
        return "".join(self._each(pieces))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = getattr(function, "__name__", None)
        if name in _MULTIPLYING or name in _FORMATTING:
            method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
            own = [method.__self__] if hasattr(method, "__self__") else []
            args = tuple(map(_listed, args))
            options = [x for key, x in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
            self._estimate(name, *own, *args, *options)
        return self._made(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        match operator, left, right:
            case "**", int(), int() if abs(left) > 1:
                _check_bits((left.bit_length() - 1) * right)
            case ("*", int(count), Collection() as items) | (
                "*",
                Collection() as items,
                int(count),
            ):
                self._check(len(items) * count)
            case "%", str() | bytes(), _:
                self._estimate("format", left, *(right if isinstance(right, tuple) else [right]))
        return self._made(super().call_binop(context, operator, left, right))

    def _metered(self, name: str, function: Any) -> Any:
        first = int(hasattr(function, "jinja_pass_arg"))  # such a filter is given a context

        @functools.wraps(function)
        def metered(*args: Any, **kwargs: Any) -> Any:
            value, *rest = args[first:]
            if name in _MULTIPLYING or name in _FORMATTING:
                self._estimate(name, value := _listed(value), *rest, *kwargs.values())
            elif name == "round":
                _check_bits(max(map(self._amount, (0, *rest, *kwargs.values()))))
            elif name == "sum":  # of lists, it takes quadratic time
                value = self._each(value)
            return self._made(function(*args[:first], value, *rest, **kwargs))

        return metered

    def _tojson(self, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own escapes HTML."""
        return self.concat(json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value))

    def _estimate(self, name: str, subject: Any, *others: Any) -> None:
        count, measure = self._size(subject), self._amount
        if name in _FORMATTING:
            text = str(subject)
            count = text.count("%") + text.count("{")
            if not re.search(r"\*|\{[^{}]*\{", text):  # no argument is a width
                measure = self._size
            widths = re.findall(r"(?:[%)][-+ #^_]*|:[^{}]{0,5}?|\.)(\d+)", text)
            self._check(count * max(map(int, widths), default=0) // MAX_TOTAL)
        self._check(count * max(map(measure, others), default=0) // MAX_TOTAL)

    def _amount(self, value: Any) -> int:
        return abs(value) if isinstance(value, int) else self._size(value)

    def _note(self, value: Any) -> int:
        if isinstance(value, str) or not isinstance(value, Collection):
            return self._size(value)
        size = self._given[id(value)] = 1 + sum(map(self._note, _parts(value)))
        return size

    def _size(self, value: Any) -> int:
        """About its length as text. A part counts as often as it is held."""
        if isinstance(value, str | bytes | range):
            return len(value) or 1
        if isinstance(value, int):
            return value.bit_length() // 3 or 1
        if size := self._given.get(id(value), 0):
            return size
        for part in _parts(value) if isinstance(value, Collection) else ():
            self._check(size := size + self._size(part))
        return size + 1

    def _made(self, value: Any) -> Any:
        if isinstance(value, int):
            _check_bits(value.bit_length())
        self._check(self._size(value))
        return self._each(value) if isinstance(value, GeneratorType) else self._step(value)

    def _each(self, items: Iterable[Any]) -> Iterator[Any]:
        size = 0
        for item in items:
            self._check(size := size + self._size(item))
            yield self._step(item)

    def _step(self, value: Any) -> Any:
        self._room -= len(value) if isinstance(value, str | bytes | list | tuple) else 0
        if self._room < 0:
            raise TemplateError(f"it builds over {MAX_TOTAL * self._limit:,} characters in all.")
        if time.thread_time() - self.started > self._seconds:
            raise TemplateError(f"it runs for more than {self._seconds:.1f} seconds.")
        return value

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise TemplateError(f"it builds a value of more than {self._limit:,} characters.")


def _parts(value: Collection[Any]) -> Iterable[Any]:
    return (*value, *value.values()) if isinstance(value, Mapping) else value


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _check_bits(bits: int) -> None:
    if bits > MAX_BITS:
        raise TemplateError(f"it builds a number of more than {MAX_BITS:,} bits.")


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def strftime_now(pattern: str) -> str:
    return time.strftime(pattern)
