"""Prints loop code as LLVM IR.

The entry point is `void name(ptr *buffers, i64 group, ptr scratch)`. Registers are stack slots,
which LLVM promotes. 16-bit floats are held as i16, and booleans as i1 that are bytes in memory.
"""

from __future__ import annotations

import struct

from snuggrad.core.dtypes import Kind, bfloat16, float16, float32
from snuggrad.core.operators import C_FUNCTIONS, Op
from snuggrad.loops import ir
from snuggrad.loops.llvm_memory import MemoryPrinter
from snuggrad.loops.llvm_text import (
    constant,
    element_of,
    suffix_of,
    type_of,
    vector_of,
)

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
_PAIR_SUMS = {  # by the bytes of a vector, and of a lane of the result
    16: {2: "ssse3.pmadd.ub.sw.128", 4: "sse2.pmadd.wd"},
    32: {2: "avx2.pmadd.ub.sw", 4: "avx2.pmadd.wd"},
    64: {2: "avx512.pmaddubs.w.512", 4: "avx512.pmaddw.d.512"},
}


def print_llvm(function: ir.Function) -> str:
    return _Printer(function).module()


class _Printer(MemoryPrinter):
    def __init__(self, function: ir.Function) -> None:
        super().__init__(function.group)
        self.function = function
        self.slots: list[str] = []
        self.hints: list[str] = []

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

    # Statements

    def block(self, statements: list[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Define(value, expression):
                    self.values[value] = self.expression(expression, value)
                case ir.Declare(register, value) | ir.Assign(register, value):
                    if isinstance(statement, ir.Declare):
                        self.slots.append(f"%{register.name} = alloca {type_of(register)}")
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

    # Expressions

    def expression(self, expression: ir.Expression, result: ir.Value) -> str:
        dtype, lanes = result.dtype, result.lanes
        match expression:
            case ir.Literal(bits):
                if (
                    dtype.is_float and not dtype.is_half
                ):  # LLVM spells both kinds as a double's bits
                    return constant(
                        element_of(dtype), "0x" + struct.pack(">d", dtype.decode(bits)).hex(), lanes
                    )
                return constant(element_of(dtype), bits, lanes)
            case ir.Operation(op, arguments):
                return self.operation(op, arguments)
            case ir.Convert(argument):
                return self.convert(argument, result)
            case ir.Reinterpret(argument):
                return self.let(f"bitcast {self.typed(argument)} to {type_of(result)}")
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
                kind, start = type_of(result), self.values[pointer]
                address = self.let(f"getelementptr {kind}, ptr {start}, i64 {self.index(offset)}")
                return self.let(f"load {kind}, ptr {address}, align {dtype.itemsize}")
            case ir.Read(register):
                return self.let(f"load {type_of(register)}, ptr %{register.name}")
            case ir.Shuffle((first, *_), _) if first.lanes == 1:
                return self.splat(element_of(dtype), self.values[first], lanes)
            case ir.Shuffle((first,), (pick,)):
                return self.let(f"extractelement {self.typed(first)}, i32 {pick}")
            case ir.Shuffle(arguments, picks):
                both = f"{self.typed(arguments[0])}, {self.typed(arguments[-1])}"
                order = ", ".join(f"i32 {pick}" for pick in picks)
                return self.let(f"shufflevector {both}, <{lanes} x i32> <{order}>")
            case ir.ByteDot():
                return self.byte_dot(expression)
            case ir.PairSums(left, right):
                name = "llvm.x86." + _PAIR_SUMS[lanes * dtype.itemsize][dtype.itemsize]
                pair = ((type_of(x), self.values[x]) for x in (left, right))
                return self.call(type_of(result), name, *pair)
            case ir.PairDot(total, left, right):
                kind, pairs = type_of(total), f"<{2 * lanes} x bfloat>"
                sides = (self.let(f"bitcast {self.typed(x)} to {pairs}") for x in (left, right))
                name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}"
                return self.call(
                    kind, name, (kind, self.values[total]), *((pairs, x) for x in sides)
                )
            case ir.Lanewise(intrinsic):
                raise ir.missing_intrinsic(intrinsic, self.function, "LLVM IR")
        raise AssertionError(f"A CPU has no {expression}")

    def byte_dot(self, dot: ir.ByteDot) -> str:
        kind, lanes, total = type_of(dot.total), dot.total.lanes, self.values[dot.total]
        if dot.instruction == "vpdpbusd":
            arguments = ((kind, self.values[x]) for x in (dot.total, dot.unsigned, dot.signed))
            return self.call(kind, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", *arguments)
        if dot.instruction == "sdot":
            cast = (f"bitcast {self.typed(x)} to <16 x i8>" for x in (dot.unsigned, dot.signed))
            factors = [("<16 x i8>", self.let(x)) for x in cast]
            return self.call(kind, "llvm.aarch64.neon.sdot.v4i32.v16i8", (kind, total), *factors)
        # The even bytes, then the odd ones, as 16-bit pairs. LLVM makes `pmaddwd` or `smlal` of
        # that. `pmaddubsw` would be faster, but it saturates for large bytes.
        halves, wide, eight = f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>", "splat (i16 8)"
        for up in (eight, "zeroinitializer"):
            wides = []
            for value, shift in ((dot.unsigned, "lshr"), (dot.signed, "ashr")):
                x = self.let(f"bitcast {self.typed(value)} to {halves}")
                x = self.let(f"{shift} {halves} {self.let(f'shl {halves} {x}, {up}')}, {eight}")
                wides.append(self.let(f"sext {halves} {x} to {wide}"))
            products, pair = self.let(f"mul nsw {wide} {', '.join(wides)}"), []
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
        dtype, lanes, kind, element = last.dtype, last.lanes, type_of(last), element_of(last.dtype)
        names = [self.values[argument] for argument in arguments]
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op][
                0 if dtype.is_float else 1 if dtype.kind is Kind.SIGNED else 2
            ]
            return self.let(f"{instruction} {kind} {names[0]}, {names[1]}")
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{suffix_of(element, lanes if lanes > 1 else None)}"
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
                return self.let(f"xor {kind} {names[0]}, {constant(element, -1, lanes)}")
            case Op.NEGATIVE if dtype.is_float:
                return self.let(f"fneg {kind} {names[0]}")
            case Op.NEGATIVE:
                return self.let(f"sub {kind} zeroinitializer, {names[0]}")
        raise AssertionError(f"{op} must be written with other operations")

    def convert(self, argument: ir.Value, result: ir.Value) -> str:
        source, dtype, lanes = argument.dtype, result.dtype, result.lanes
        value, kind = self.typed(argument), type_of(result)
        half_type = vector_of("half", lanes)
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
        if element_of(source) == element_of(dtype):
            return self.values[argument]
        extend = "sext" if sign == "s" else "zext"
        return self.let(
            f"{'trunc' if dtype.itemsize < source.itemsize else extend} {value} to {kind}"
        )
