"""Prints loop code as LLVM IR.

The entry point is `void name(ptr *buffers, i64 group, ptr scratch)`. Registers are stack slots,
which LLVM promotes. 16-bit floats are held as i16, and booleans as i1 that are bytes in memory.
"""

from __future__ import annotations

import itertools
import struct

from snuggrad.core import index
from snuggrad.core.dtypes import DType, Kind, bfloat16, bool_, float16, float32
from snuggrad.core.index import Atom, Size, Var, stride_along, substitute, terms_of, variables
from snuggrad.core.operators import C_FUNCTIONS, Op
from snuggrad.loops import ir

# The instruction for floats, for signed integers, and for unsigned integers and booleans.
_INSTRUCTIONS = {
    Op.ADD: ("fadd", "add", "add"),
    Op.SUBTRACT: ("fsub", "sub", "sub"),
    Op.MULTIPLY: ("fmul", "mul", "mul"),
    Op.DIVIDE: ("fdiv", "sdiv", "udiv"),
    Op.EQUAL: ("fcmp oeq", "icmp eq", "icmp eq"),
    Op.NOT_EQUAL: ("fcmp une", "icmp ne", "icmp ne"),
    Op.LESS: ("fcmp olt", "icmp slt", "icmp ult"),
    Op.LESS_EQUAL: ("fcmp ole", "icmp sle", "icmp ule"),
    Op.AND: ("", "and", "and"),
    Op.OR: ("", "or", "or"),
    Op.XOR: ("", "xor", "xor"),
    Op.SHIFT_LEFT: ("", "shl", "shl"),
    Op.SHIFT_RIGHT: ("", "ashr", "lshr"),
}
_INTRINSICS = {Op.ABS: "fabs"} | {
    op: op.value for op in (Op.FMA, Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.COPYSIGN)
}


def print_llvm(function: ir.Function) -> str:
    return _Printer(function).module()


def _element(dtype: DType) -> str:
    if dtype.is_float and not dtype.is_half:
        return "float" if dtype is float32 else "double"
    return "i1" if dtype is bool_ else f"i{dtype.bits}"


def _stored_element(dtype: DType) -> str:
    return "i8" if dtype is bool_ else _element(dtype)


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _type(value: ir.Value | ir.Register) -> str:
    return _vector(_element(value.dtype), value.lanes)


def _constant(element: str, text: object, lanes: int) -> str:
    return str(text) if lanes == 1 else f"splat ({element} {text})"


def _suffix(element: str, lanes: int | None) -> str:
    """How an overloaded intrinsic spells a type."""
    return (f"v{lanes}" if lanes else "") + {"float": "f32", "double": "f64"}.get(element, element)


class _Printer:
    def __init__(self, function: ir.Function) -> None:
        self.function = function
        self.slots: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.hints: list[str] = []
        self.values: dict[ir.Value, str] = {}
        self.indices: dict[Var, tuple[str, int]] = {function.group: ("%group", 1)}
        self.numbers = itertools.count()

    def module(self) -> str:
        function = self.function
        for memory in function.locals:
            self.lines.append(
                f"%{memory.name} = getelementptr i8, ptr %scratch, i64 {memory.start}"
            )
        self.block(function.body)
        names = [memory.name for memory in function.parameters]
        passed = ", ".join(
            [*(f"ptr noalias %{n}" for n in names), "i64 %group, ptr noalias %scratch"]
        )
        unpack = [
            f"%{name}.at = getelementptr ptr, ptr %buffers, i64 {number}\n"
            f"  %{name} = load ptr, ptr %{name}.at"
            for number, name in enumerate(names)
        ]
        body = [
            f"define internal void @body({passed}) alwaysinline #0 {{",
            *self.slots,
            *self.lines,
        ]
        entry = [f"define void @{function.name}(ptr %buffers, i64 %group, ptr %scratch) #0 {{"]
        entry += [*unpack, f"call void @body({passed})"]
        attributes = 'attributes #0 = { nounwind "no-builtins" "prefer-vector-width"="512" }'
        functions = ["\n  ".join([*lines, "ret void\n}"]) for lines in (body, entry)]
        return "\n".join([*functions, *self.declarations, attributes, *self.hints, ""])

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
        return f"{_type(value)} {self.values[value]}"

    def splat(self, element: str, scalar: str, lanes: int) -> str:
        vector = f"<{lanes} x {element}>"
        first = self.let(f"insertelement {vector} poison, {element} {scalar}, i32 0")
        return self.let(
            f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        )

    # Statements

    def block(self, statements: list[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Define(value, expression):
                    self.values[value] = self.expression(expression, value)
                case ir.Declare(register, value) | ir.Assign(register, value):
                    if isinstance(statement, ir.Declare):
                        self.slots.append(f"%{register.name} = alloca {_type(register)}")
                    self.lines.append(f"store {self.typed(value)}, ptr %{register.name}")
                case ir.Bind(var, value):
                    self.indices[var] = self.values[value], value.lanes
                case ir.Store():
                    self.store(statement)
                case ir.Prefetch(memory, offset):
                    hints = ("i32", "0"), ("i32", "2"), ("i32", "1")  # a read of data, into L2
                    address = "ptr", self.address(memory, offset)
                    self.call("void", "llvm.prefetch.p0", address, *hints)
                case ir.Loop():
                    self.loop(statement)
                case ir.When(condition, body, otherwise):
                    label = f"when{next(self.numbers)}"
                    self.lines.append(
                        f"br {self.typed(condition)}, label %{label}, label %{label}.not"
                    )
                    for name, branch in ((label, body), (f"{label}.not", otherwise)):
                        self.lines.append(f"{name}:")
                        self.block(branch)
                        self.lines.append(f"br label %{label}.end")
                    self.lines.append(f"{label}.end:")
                case ir.Barrier():
                    pass  # a work-group is one thread
                case ir.IntrinsicCall(intrinsic):
                    raise ir.missing_intrinsic(intrinsic, self.function, "LLVM IR")

    def loop(self, loop: ir.Loop) -> None:
        name, start, stop = loop.var.name, self.index(loop.start), self.index(loop.stop)
        self.indices[loop.var] = f"%{name}", 1
        self.lines += [
            f"br label %{name}.enter",
            f"{name}.enter:",
            f"br label %{name}.test",
            f"{name}.test:",
            f"%{name} = phi i64 [{start}, %{name}.enter], [%{name}.next, %{name}.step]",
            f"%{name}.more = icmp slt i64 %{name}, {stop}",
            f"br i1 %{name}.more, label %{name}.body, label %{name}.end",
            f"{name}.body:",
        ]
        self.block(loop.body)
        hint = ""
        if loop.unroll > 1:
            number = len(self.hints)
            hint = f", !llvm.loop !{number}"
            count = f'!{{!"llvm.loop.unroll.count", i32 {loop.unroll}}}'
            self.hints.append(f"!{number} = distinct !{{!{number}, {count}}}")
        self.lines += [
            f"br label %{name}.step",
            f"{name}.step:",
            f"%{name}.next = add nsw i64 %{name}, 1",
            f"br label %{name}.test{hint}",
            f"{name}.end:",
        ]

    # Indices

    def varies(self, size: Size) -> bool:
        return any(v.name == "lane" or self.indices.get(v, ("", 1))[1] > 1 for v in variables(size))

    def index(self, size: Size, lanes: int = 1, element: str = "i64") -> str:
        """`size` as an i64, or as a vector of `element`."""
        if lanes > 1 and not self.varies(size):
            return self.splat(element, self.narrowed(self.index(size), 1, element), lanes)
        kind, total = _vector(element, lanes), None
        for atoms, factor in terms_of(size):
            term = _constant(element, factor, lanes)
            for atom in atoms:
                term = self.let(f"mul nsw {kind} {self.atom(atom, lanes, element)}, {term}")
            total = term if total is None else self.let(f"add nsw {kind} {total}, {term}")
        return total or "0"

    def typed_index(self, size: Size, lanes: int) -> str:
        """Vectors are of i32 where that is enough, since they then take half the instructions."""
        element = "i32" if lanes > 1 and index.reach(size) < 2**31 else "i64"
        return f"{_vector(element, lanes)} {self.index(size, lanes, element)}"

    def narrowed(self, value: str, lanes: int, element: str) -> str:
        if element == "i64":
            return value
        return self.let(f"trunc {_vector('i64', lanes)} {value} to {_vector(element, lanes)}")

    def atom(self, atom: Atom, lanes: int, element: str) -> str:
        if lanes > 1 and not self.varies(atom):
            return self.index(atom, lanes, element)
        kind = _vector(element, lanes)
        match atom:
            case Var(name="lane"):
                return f"<{', '.join(f'{element} {number}' for number in range(lanes))}>"
            case Var():
                return self.narrowed(self.indices[atom][0], lanes, element)
            case index.Minimum(left=left, right=right):
                both = ((kind, self.index(x, lanes, element)) for x in (left, right))
                return self.call(
                    kind, f"llvm.smin.{_suffix(element, lanes if lanes > 1 else None)}", *both
                )
        assert isinstance(atom, index.Division)
        *operands, lift = atom.as_unsigned()
        numerator, divisor = (self.index(operand, lanes, element) for operand in operands)
        if isinstance(atom, index.Remainder):
            return self.let(f"urem {kind} {numerator}, {divisor}")
        quotient = self.let(f"udiv {kind} {numerator}, {divisor}")
        return self.let(f"sub {kind} {quotient}, {_constant(element, lift, lanes)}")

    def holds(self, conditions: ir.Conditions, lanes: int) -> str:
        result = _constant("i1", "true", lanes)
        for condition in conditions:
            test = self.let(f"icmp sge {self.typed_index(condition, lanes)}, zeroinitializer")
            result = self.let(f"and {_vector('i1', lanes)} {result}, {test}")
        return result

    # Memory

    def address(self, memory: ir.Memory, offset: Size) -> str:
        element = _stored_element(memory.dtype)
        return self.let(f"getelementptr {element}, ptr %{memory.name}, i64 {self.index(offset)}")

    def locate(self, memory: ir.Memory, offset: Size, lanes: int) -> tuple[str, str]:
        """One pointer if the lanes are contiguous, and otherwise a vector of them for a gather."""
        first = substitute(offset, {ir.lane(lanes): 0})
        if lanes == 1 or (stride_along(offset, ir.lane(lanes)) == 1 and not self.varies(first)):
            return "ptr", self.address(memory, first)
        element, offsets = _stored_element(memory.dtype), self.typed_index(offset, lanes)
        pointers = self.let(f"getelementptr {element}, ptr %{memory.name}, {offsets}")
        return f"<{lanes} x ptr>", pointers

    def mask(self, conditions: ir.Conditions, lanes: int) -> tuple[str, str]:
        holds = self.holds(conditions, lanes)
        return f"<{lanes} x i1>", self.splat("i1", holds, 1) if lanes == 1 else holds

    def load(self, load: ir.Load, lanes: int) -> str:
        element, align = _stored_element(load.memory.dtype), load.memory.dtype.itemsize
        kind, (pointer_kind, pointer) = (
            _vector(element, lanes),
            self.locate(load.memory, load.offset, lanes),
        )
        if pointer_kind == "ptr" and not load.valid:
            result = self.let(f"load {kind}, ptr {pointer}, align {align}")
        else:
            vector, suffix = f"<{lanes} x {element}>", _suffix(element, lanes)
            name = f"load.{suffix}.p0" if pointer_kind == "ptr" else f"gather.{suffix}.v{lanes}p0"
            rest = ("i32", str(align)), self.mask(load.valid, lanes), (vector, "zeroinitializer")
            result = self.call(vector, f"llvm.masked.{name}", (pointer_kind, pointer), *rest)
            result = self.let(f"extractelement {vector} {result}, i32 0") if lanes == 1 else result
        if load.memory.dtype is bool_:
            return self.let(f"icmp ne {kind} {result}, zeroinitializer")
        return result

    def store(self, store: ir.Store) -> None:
        element, align = _stored_element(store.memory.dtype), store.memory.dtype.itemsize
        lanes, value = store.value.lanes, self.values[store.value]
        kind, (pointer_kind, pointer) = (
            _vector(element, lanes),
            self.locate(store.memory, store.offset, lanes),
        )
        if store.memory.dtype is bool_:
            value = self.let(f"zext {self.typed(store.value)} to {kind}")
        if pointer_kind == "ptr" and not store.valid:
            self.lines.append(f"store {kind} {value}, ptr {pointer}, align {align}")
            return
        suffix = _suffix(element, lanes)
        name = f"store.{suffix}.p0" if pointer_kind == "ptr" else f"scatter.{suffix}.v{lanes}p0"
        stored = f"<{lanes} x {element}>", self.splat(element, value, 1) if lanes == 1 else value
        rest = ("i32", str(align)), self.mask(store.valid, lanes)
        self.call("void", f"llvm.masked.{name}", stored, (pointer_kind, pointer), *rest)

    # Expressions

    def expression(self, expression: ir.Expression, result: ir.Value) -> str:
        dtype, lanes = result.dtype, result.lanes
        match expression:
            case ir.Literal(bits):
                if (
                    dtype.is_float and not dtype.is_half
                ):  # LLVM spells both kinds as a double's bits
                    return _constant(
                        _element(dtype), "0x" + struct.pack(">d", dtype.decode(bits)).hex(), lanes
                    )
                return _constant(_element(dtype), bits, lanes)
            case ir.Operation(op, arguments):
                return self.operation(op, arguments)
            case ir.Convert(argument):
                return self.convert(argument, result)
            case ir.Reinterpret(argument):
                return self.let(f"bitcast {self.typed(argument)} to {_type(result)}")
            case ir.Position(position):
                return self.index(position, lanes)
            case ir.Holds(conditions):
                return self.holds(conditions, lanes)
            case ir.Load():
                return self.load(expression, lanes)
            case ir.Pointer(memory, offset, valid, spare):
                inside, address = self.holds(valid, 1), self.address(memory, offset)
                return self.let(f"select i1 {inside}, ptr {address}, ptr %{spare.name}")
            case ir.Fetch(pointer, offset):
                kind, start = _type(result), self.values[pointer]
                address = self.let(f"getelementptr {kind}, ptr {start}, i64 {self.index(offset)}")
                return self.let(f"load {kind}, ptr {address}, align {dtype.itemsize}")
            case ir.Read(register):
                return self.let(f"load {_type(register)}, ptr %{register.name}")
            case ir.Shuffle((first, *_), _) if first.lanes == 1:
                return self.splat(_element(dtype), self.values[first], lanes)
            case ir.Shuffle((first,), (pick,)):
                return self.let(f"extractelement {self.typed(first)}, i32 {pick}")
            case ir.Shuffle(arguments, picks):
                both = f"{self.typed(arguments[0])}, {self.typed(arguments[-1])}"
                order = ", ".join(f"i32 {pick}" for pick in picks)
                return self.let(f"shufflevector {both}, <{lanes} x i32> <{order}>")
            case ir.ByteDot():
                return self.byte_dot(expression)
            case ir.Lanewise(intrinsic):
                raise ir.missing_intrinsic(intrinsic, self.function, "LLVM IR")
        raise AssertionError(f"A CPU has no {expression}")

    def byte_dot(self, dot: ir.ByteDot) -> str:
        kind, lanes, total = _type(dot.total), dot.total.lanes, self.values[dot.total]
        if dot.uses_vnni:
            arguments = ((kind, self.values[x]) for x in (dot.total, dot.unsigned, dot.signed))
            return self.call(kind, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", *arguments)
        # The even bytes, then the odd ones, as 16-bit pairs. LLVM makes `pmaddwd` or `smlal` of
        # that. `pmaddubsw` would be faster, but it saturates.
        halves, wide, eight = f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>", "splat (i16 8)"
        for up in (eight, "zeroinitializer"):
            factors = []
            for value, shift in ((dot.unsigned, "lshr"), (dot.signed, "ashr")):
                x = self.let(f"bitcast {self.typed(value)} to {halves}")
                x = self.let(f"{shift} {halves} {self.let(f'shl {halves} {x}, {up}')}, {eight}")
                factors.append(self.let(f"sext {halves} {x} to {wide}"))
            products, pair = self.let(f"mul nsw {wide} {', '.join(factors)}"), []
            for first in (0, 1):
                picks = ", ".join(f"i32 {n}" for n in range(first, 2 * lanes, 2))
                pair.append(
                    self.let(f"shufflevector {wide} {products}, {wide} poison, {kind} <{picks}>")
                )
            # `freeze` keeps the pair's sum whole, which the instruction's pattern needs.
            summed = self.let(f"freeze {kind} {self.let(f'add {kind} {pair[0]}, {pair[1]}')}")
            total = self.let(f"add {kind} {total}, {summed}")
        return total

    def operation(self, op: Op, arguments: tuple[ir.Value, ...]) -> str:
        last = arguments[-1]
        dtype, lanes, kind, element = last.dtype, last.lanes, _type(last), _element(last.dtype)
        names = [self.values[argument] for argument in arguments]
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op][
                0 if dtype.is_float else 1 if dtype.kind is Kind.SIGNED else 2
            ]
            return self.let(f"{instruction} {kind} {names[0]}, {names[1]}")
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{_suffix(element, lanes if lanes > 1 else None)}"
            return self.call(kind, name, *((kind, x) for x in names))
        if op in C_FUNCTIONS:
            name, result = op.value + ("f" if dtype is float32 else ""), "poison"
            if lanes == 1:
                return self.call(element, name, *((element, x) for x in names))
            for lane in range(lanes):
                scalars = [
                    (element, self.let(f"extractelement {kind} {x}, i32 {lane}")) for x in names
                ]
                scalar = self.call(element, name, *scalars)
                result = self.let(f"insertelement {kind} {result}, {element} {scalar}, i32 {lane}")
            return result
        match op:
            case Op.WHERE:
                return self.let(f"select {', '.join(map(self.typed, arguments))}")
            case Op.NOT:
                return self.let(f"xor {kind} {names[0]}, {_constant(element, -1, lanes)}")
            case Op.NEGATIVE if dtype.is_float:
                return self.let(f"fneg {kind} {names[0]}")
            case Op.NEGATIVE:
                return self.let(f"sub {kind} zeroinitializer, {names[0]}")
        raise AssertionError(f"{op} must be written with other operations")

    def convert(self, argument: ir.Value, result: ir.Value) -> str:
        source, dtype, lanes = argument.dtype, result.dtype, result.lanes
        value, kind = self.typed(argument), _type(result)
        half_type = _vector("half", lanes)
        if source is float16:
            return self.let(
                f"fpext {half_type} {self.let(f'bitcast {value} to {half_type}')} to {kind}"
            )
        if dtype is float16:
            return self.let(
                f"bitcast {half_type} {self.let(f'fptrunc {value} to {half_type}')} to {kind}"
            )
        assert bfloat16 not in (source, dtype), "bfloat16 is converted with integer operations"
        sign = "s" if Kind.SIGNED is (dtype if source.is_float else source).kind else "u"
        if source.is_float and dtype.is_float:
            return self.let(f"{'fptrunc' if dtype is float32 else 'fpext'} {value} to {kind}")
        if source.is_float:  # out of range, this is poison, which must not spread
            return self.let(f"freeze {kind} {self.let(f'fpto{sign}i {value} to {kind}')}")
        if dtype.is_float:
            return self.let(f"{sign}itofp {value} to {kind}")
        if _element(source) == _element(dtype):
            return self.values[argument]
        extend = "sext" if sign == "s" else "zext"
        return self.let(
            f"{'trunc' if dtype.itemsize < source.itemsize else extend} {value} to {kind}"
        )
