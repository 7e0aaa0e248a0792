"""Prints loop code as C. The dialects, OpenCL C and CUDA C, fill in what differs.

A vector is one scalar variable for each lane. Only loads and stores use wide types.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Sequence

from snuggrad.core import index
from snuggrad.core.dtypes import SIGNED, UNSIGNED, DType, Kind, bool_, int32, int64
from snuggrad.core.index import (
    Atom,
    Size,
    Var,
    high,
    stride_along,
    substitute,
    terms_of,
)
from snuggrad.core.operators import Op
from snuggrad.loops import ir

_INFIX = {
    Op.ADD: "+",
    Op.SUBTRACT: "-",
    Op.MULTIPLY: "*",
    Op.DIVIDE: "/",
    Op.EQUAL: "==",
    Op.NOT_EQUAL: "!=",
    Op.LESS: "<",
    Op.LESS_EQUAL: "<=",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.SHIFT_LEFT: "<<",
    Op.SHIFT_RIGHT: ">>",
}
_WRAPPING = {Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.SHIFT_LEFT, Op.NEGATIVE}
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
WIDEST_ACCESS = 16  # bytes


def index_dtype(size: Size) -> DType:
    """The narrowest type in which no partial sum of `size` overflows."""
    return int32 if index.reach(size) < 2**31 else int64


def in_lane(size: Size, lane: int) -> Size:
    return substitute(size, {var: lane for var in index.variables(size) if var.name == "lane"})


class CPrinter(abc.ABC):
    def __init__(self, function: ir.Function) -> None:
        self.function = function
        self.lines: list[str] = []
        self.depth = 1
        self.values: dict[ir.Value | ir.Register, Sequence[str]] = {}
        self.indices: dict[Var, Sequence[str]] = {
            function.group: ["group"],
            function.thread: ["thread"],
        }
        self.divisions: dict[str, str] = {}  # the variables of the divisions that are in scope
        self.numbers = itertools.count()

    # What a dialect says

    language: str  # for errors
    barrier: str

    @abc.abstractmethod
    def opening(self) -> list[str]:
        """The text up to the first statement. It defines `group`, `thread` and every memory."""

    @abc.abstractmethod
    def wide_access(self, memory: ir.Memory, offset: str, count: int) -> tuple[str, str, list[str]]:
        """For a vector access of `count` elements: its type, the lvalue, and each one's field."""

    def wide_load(self, memory: ir.Memory, offset: str, count: int) -> tuple[str, str, list[str]]:
        """Like `wide_access`, but the fields are only read."""
        return self.wide_access(memory, offset, count)

    @abc.abstractmethod
    def reinterpret(self, value: str, source: DType, dtype: DType) -> str:
        """Between a float32 or float64 and the signed integer of its size, in either direction."""

    @abc.abstractmethod
    def convert_half(self, value: str, source: DType, dtype: DType) -> str: ...

    @abc.abstractmethod
    def function_call(self, name: str, dtype: DType, arguments: Sequence[str]) -> str: ...

    def exchange(self, value: str, dtype: DType, distance: int) -> str:
        raise AssertionError("This dialect has no subgroups")

    def intrinsic(self, call: ir.IntrinsicCall) -> None:
        raise ir.missing_intrinsic(call.intrinsic, self.function, self.language)

    def lanewise(self, call: ir.Lanewise, result: ir.Value) -> Sequence[str]:
        raise ir.missing_intrinsic(call.intrinsic, self.function, self.language)

    def type(self, dtype: DType) -> str:
        if dtype.is_float and not dtype.is_half:
            return "float" if dtype.itemsize == 4 else "double"
        return f"{'i' if dtype.kind is Kind.SIGNED else 'u'}{dtype.bits}"

    def typedefs(self, longest: str) -> str:
        names = _INTEGERS | {8: longest}
        return " ".join(
            f"typedef signed {name} i{8 * size}; typedef unsigned {name} u{8 * size};"
            for size, name in names.items()
        )

    # Statements

    def source(self) -> str:
        self.block(self.function.body)
        return "\n".join([*self.opening(), *self.lines, "}", ""])

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def declare(self, name: str, dtype: DType, lanes: Sequence[str]) -> list[str]:
        names = [name] if len(lanes) == 1 else [f"{name}_{lane}" for lane in range(len(lanes))]
        pairs = (f"{n} = {text}" for n, text in zip(names, lanes, strict=True))
        self.line(f"{self.type(dtype)} {', '.join(pairs)};")
        return names

    def nested(self, head: str, body: list[ir.Statement]) -> None:
        self.line(head + " {")
        outer, self.depth = dict(self.divisions), self.depth + 1
        self.block(body)
        self.divisions, self.depth = outer, self.depth - 1
        self.line("}")

    def block(self, statements: list[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Define(value, expression):
                    self.values[value] = self.expression(expression, value)
                case ir.Declare(register, value):
                    self.values[register] = self.declare(
                        register.name, register.dtype, self.values[value]
                    )
                case ir.Assign(register, value):
                    pairs = zip(self.values[register], self.values[value], strict=True)
                    self.line(" ".join(f"{name} = {text};" for name, text in pairs))
                case ir.Bind(var, value):
                    name = f"n{next(self.numbers)}"
                    self.indices[var] = self.declare(name, index_dtype(var), self.values[value])
                case ir.Store():
                    self.store(statement)
                case ir.Barrier():
                    self.line(self.barrier)
                case ir.Loop(var, start, stop, unroll, body):
                    self.indices[var], i = [var.name], var.name
                    first = f"{self.type(index_dtype(var + 1))} {i} = {self.index(start)}"
                    head = f"for ({first}; {i} < {self.index(stop)}; {i}++)"
                    self.line(f"#pragma unroll {unroll}")
                    self.nested(head, body)
                case ir.When(condition, body, otherwise):
                    self.nested(f"if ({self.values[condition][0]})", body)
                    if otherwise:
                        self.nested("else", otherwise)
                case ir.IntrinsicCall():
                    self.intrinsic(statement)

    # Indices

    def index(self, size: Size, lane: int = 0) -> str:
        widen = "(i64)" if index_dtype(size) is int64 else ""
        text = ""
        for atoms, factor in terms_of(in_lane(size, lane)):
            factors = [widen + self.atom(atom, lane) for atom in atoms]
            factors += [str(abs(factor))] if abs(factor) != 1 or not atoms else []
            text += (" - " if factor < 0 else " + ") + "*".join(factors)
        text = text.removeprefix(" +").strip() or "0"
        return text if text.isalnum() else f"({text})"

    def atom(self, atom: Atom, lane: int) -> str:
        match atom:
            case Var():
                names = self.indices[atom]
                return names[lane % len(names)]
            case index.Minimum(left=left, right=right):
                a, b = self.index(left, lane), self.index(right, lane)
                return f"({a} < {b} ? {a} : {b})"
        assert isinstance(atom, index.Division)
        numerator, divisor, lift = atom.as_unsigned()
        bits = 32 if max(high(numerator), high(divisor), lift) < 2**31 else 64
        sign = "%" if isinstance(atom, index.Remainder) else "/"
        text = f" {sign} ".join(f"(u{bits}){self.index(x, lane)}" for x in (numerator, divisor))
        if text not in self.divisions:
            name = self.divisions[text] = f"n{next(self.numbers)}"
            self.line(f"i{bits} {name} = {text};")
        return (
            f"({self.divisions[text]} - {lift})" if lift and sign == "/" else self.divisions[text]
        )

    def holds(self, conditions: ir.Conditions, lane: int) -> str:
        return "(" + " && ".join(f"{self.index(c, lane)} >= 0" for c in conditions) + ")"

    # Memory

    def access_width(
        self, memory: ir.Memory, offset: Size, valid: ir.Conditions, lanes: int
    ) -> int:
        """How many lanes one aligned instruction can move."""
        lane = ir.lane(lanes)
        first = substitute(offset, {lane: 0})
        used = {var for expression in (first, *valid) for var in index.variables(expression)}
        if stride_along(offset, lane) != 1 or any(len(self.indices.get(v, "..")) > 1 for v in used):
            return 1
        width = min(lanes, WIDEST_ACCESS // memory.dtype.itemsize)
        while any(factor % width for _, factor in terms_of(first)):
            width //= 2
        return width

    def load(self, load: ir.Load, result: ir.Value) -> list[str]:
        memory, offset, valid = load.memory, load.offset, load.valid
        width, lanes = self.access_width(memory, offset, valid, result.lanes), []
        for lane in range(0, result.lanes, width):
            if width == 1:
                parts = [f"{memory.name}[{self.index(offset, lane)}]"]
                lanes += [f"{self.holds(valid, lane)} ? {parts[0]} : 0" if valid else parts[0]]
                continue
            kind, place, fields = self.wide_load(memory, self.index(offset, lane), width)
            name = f"w{next(self.numbers)}"
            guarded = f"{self.zero(kind)}; if {self.holds(valid, lane)} {name} = " if valid else ""
            self.line(f"{kind} {name} = {guarded}{place};")
            lanes += [name + field for field in fields]
        if result.dtype is bool_:
            lanes = [f"({text}) != 0" for text in lanes]
        return self.declare(result.name, result.dtype, lanes)

    @abc.abstractmethod
    def zero(self, kind: str) -> str:
        """All zeros, in a type that `wide_access` gave."""

    def store(self, store: ir.Store) -> None:
        memory, offset, valid, values = (
            store.memory,
            store.offset,
            store.valid,
            self.values[store.value],
        )
        width = self.access_width(memory, offset, valid, len(values))
        for lane in range(0, len(values), width):
            guard = f"if {self.holds(valid, lane)} " if valid else ""
            if width == 1:
                self.line(f"{guard}{memory.name}[{self.index(offset, lane)}] = {values[lane]};")
                continue
            kind, place, fields = self.wide_access(memory, self.index(offset, lane), width)
            filled = " ".join(f"w{field} = {values[lane + n]};" for n, field in enumerate(fields))
            self.line(f"{guard}{{ {kind} w; {filled} {place} = w; }}")

    # Expressions

    def expression(self, expression: ir.Expression, result: ir.Value) -> Sequence[str]:
        match expression:
            case ir.Literal(bits):
                return [self.literal(bits, result.dtype)] * result.lanes
            case ir.Shuffle(arguments, picks):
                joined = [name for argument in arguments for name in self.values[argument]]
                return [joined[pick] for pick in picks]
            case ir.Load():
                return self.load(expression, result)
            case ir.Lanewise():
                return self.lanewise(expression, result)
        lanes = [self.scalar(expression, result.dtype, lane) for lane in range(result.lanes)]
        return self.declare(result.name, result.dtype, lanes)

    def literal(self, bits: int, dtype: DType) -> str:
        if not dtype.is_float or dtype.is_half:
            return f"(({self.type(dtype)}){bits}u)"
        value = dtype.decode(bits)
        if value - value == 0:
            return f"({float(value).hex()}{'f' if dtype.itemsize == 4 else ''})"
        integer = SIGNED[dtype.itemsize]
        return self.reinterpret(self.literal(bits, integer), integer, dtype)

    def scalar(self, expression: ir.Expression, dtype: DType, lane: int) -> str:
        match expression:
            case ir.Operation(op, arguments):
                return self.operation(
                    op, arguments[-1].dtype, [self.values[x][lane] for x in arguments]
                )
            case ir.Convert(x) if x.dtype.is_half or dtype.is_half:
                return self.convert_half(self.values[x][lane], x.dtype, dtype)
            case ir.Reinterpret(x) if dtype.itemsize >= 4 and (dtype.is_float or x.dtype.is_float):
                integer = SIGNED[dtype.itemsize]
                if x.dtype.is_float:
                    return self.reinterpret(self.values[x][lane], x.dtype, integer)
                return self.reinterpret(
                    f"({self.type(integer)}){self.values[x][lane]}", integer, dtype
                )
            case ir.Convert(x) | ir.Reinterpret(x):
                return f"({self.type(dtype)}){self.values[x][lane]}"
            case ir.Position(position):
                return self.index(position, lane)
            case ir.Holds(conditions):
                return self.holds(conditions, lane)
            case ir.Read(register):
                return self.values[register][lane]
            case ir.Exchange(x, distance):
                return self.exchange(self.values[x][lane], dtype, distance)
        raise AssertionError(expression)

    def operation(self, op: Op, dtype: DType, arguments: Sequence[str]) -> str:
        if dtype.is_integer and op in _WRAPPING:  # signed overflow is undefined in C
            arguments = [f"({self.type(UNSIGNED[max(dtype.itemsize, 4)])}){x}" for x in arguments]
        match op:
            case _ if op in _INFIX:
                return f"{arguments[0]} {_INFIX[op]} {arguments[1]}"
            case Op.WHERE:
                return f"{arguments[0]} ? {arguments[1]} : {arguments[2]}"
            case Op.NOT:
                return ("!" if dtype is bool_ else "~") + arguments[0]
            case Op.NEGATIVE:
                return "-" + arguments[0]
        return self.function_call("fabs" if op is Op.ABS else op.value, dtype, arguments)
