"""The text of LLVM IR: how it spells types and constants, and a function body being written."""

from __future__ import annotations

import itertools

from snuggrad.core.dtypes import DType, bool_, float32
from snuggrad.loops import ir


def element_of(dtype: DType) -> str:
    if dtype.is_float and not dtype.is_half:
        return "float" if dtype is float32 else "double"
    return "i1" if dtype is bool_ else f"i{dtype.bits}"


def stored_element_of(dtype: DType) -> str:
    return "i8" if dtype is bool_ else element_of(dtype)


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_of(value: ir.Value | ir.Register) -> str:
    return vector_of(element_of(value.dtype), value.lanes)


def constant(element: str, text: object, lanes: int) -> str:
    return str(text) if lanes == 1 else f"splat ({element} {text})"


def suffix_of(element: str, lanes: int | None) -> str:
    """How an overloaded intrinsic spells a type."""
    return (f"v{lanes}" if lanes else "") + {"float": "f32", "double": "f64"}.get(element, element)


class Body:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.values: dict[ir.Value, str] = {}
        self.numbers = itertools.count()

    def let(self, instruction: str) -> str:
        name = f"%t{next(self.numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        self.declarations[f"declare {result} @{name}({', '.join(t for t, _ in arguments)})"] = None
        call = f"call {result} @{name}({', '.join(' '.join(pair) for pair in arguments)})"
        if result != "void":
            return self.let(call)
        self.lines.append(call)
        return ""

    def typed(self, value: ir.Value) -> str:
        return f"{type_of(value)} {self.values[value]}"

    def splat(self, element: str, scalar: str, lanes: int) -> str:
        vector = f"<{lanes} x {element}>"
        first = self.let(f"insertelement {vector} poison, {element} {scalar}, i32 0")
        return self.let(
            f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        )
