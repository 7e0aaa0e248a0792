"""Prints OpenCL C with explicit vectors, for a CPU's driver, which does not auto-vectorise it.

A value of float32 that fills a register is one variable, and its lanes are that variable's fields.
Loads, stores and plain arithmetic take it whole. All else is printed lane by lane, as for a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.dtypes import DType, float32
from snuggrad.core.index import Size, stride_along, substitute, variables
from snuggrad.core.operators import Op
from snuggrad.loops import ir
from snuggrad.loops.opencl import OpenClPrinter

LANES = 8  # wider vectors make the compiler warn, on processors that lack them
_SIGNS = {Op.ADD: "+", Op.SUBTRACT: "-", Op.MULTIPLY: "*"}

# In PoCL, `fma` and `vload` are calls, which take twenty times as long as the instruction.
_FUSED = """\
static inline {0} fused_{0}({0} a, {0} b, {0} c) {{
#pragma OPENCL FP_CONTRACT ON
  return a * b + c;
}}"""
_UNALIGNED = "typedef float8 __attribute__((aligned(4))) unaligned;"


def _is_wide(dtype: DType, lanes: int) -> bool:
    return dtype is float32 and lanes == LANES


def _fields(name: str) -> list[str]:
    return [f"{name}.s{lane}" for lane in range(LANES)]


def _whole(lanes: Sequence[str]) -> str:
    name = lanes[0].removesuffix(".s0")
    if list(lanes) == _fields(name):
        return name
    return f"(float8)({', '.join(lanes if len(set(lanes)) > 1 else lanes[:1])})"


def print_opencl_vectors(function: ir.Function) -> str:
    return _VectorPrinter(function).source()


class _VectorPrinter(OpenClPrinter):
    def opening(self) -> list[str]:
        first, *rest = super().opening()
        return [first, _FUSED.format("float"), _FUSED.format("float8"), _UNALIGNED, *rest]

    def function_call(self, name: str, dtype: DType, arguments: Sequence[str]) -> str:
        is_fused = name == Op.FMA.value and dtype is float32
        return super().function_call("fused_float" if is_fused else name, dtype, arguments)

    def declare(self, name: str, dtype: DType, lanes: Sequence[str]) -> list[str]:
        if not _is_wide(dtype, len(lanes)):
            return super().declare(name, dtype, lanes)
        return self.vector(name, _whole(lanes))

    def vector(self, name: str, text: str) -> list[str]:
        self.line(f"float8 {name} = {text};")
        return _fields(name)

    def block(self, statements: list[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Assign(register, value) if _is_wide(value.dtype, value.lanes):
                    self.line(f"{_whole(self.values[register])} = {_whole(self.values[value])};")
                case _:
                    super().block([statement])

    def expression(self, expression: ir.Expression, result: ir.Value) -> Sequence[str]:
        match expression:
            case ir.Pointer(memory, offset, valid):  # its spare may be in another address space
                self.line(
                    f"{self.pointer(memory)} {result.name} = {memory.name} + {self.index(offset)};"
                )
                self.line(f"bool {result.name}_is = {self.holds(valid, 0) if valid else 1};")
                return [result.name]
            case ir.Fetch(pointer, offset):
                text = f"{pointer.name}_is ? {pointer.name}[{self.index(offset)}] : 0"
                return self.declare(result.name, result.dtype, [text])
            case ir.Operation(op, arguments) if _is_wide(result.dtype, result.lanes):
                if op is Op.FMA or op in _SIGNS:
                    names = [_whole(self.values[x]) for x in arguments]
                    fused = f"fused_float8({', '.join(names)})"
                    text = fused if op is Op.FMA else f" {_SIGNS[op]} ".join(names)
                    return self.vector(result.name, text)
        return super().expression(expression, result)

    def place(
        self, memory: ir.Memory, offset: Size, valid: ir.Conditions, lanes: int
    ) -> str | None:
        """The lvalue of a vector whose lanes are contiguous, and are all valid or all masked."""
        first = substitute(offset, {ir.lane(lanes): 0})
        used = {var for index in (first, *valid) for var in variables(index)}
        if (
            not _is_wide(memory.dtype, lanes)
            or stride_along(offset, ir.lane(lanes)) != 1
            or any(var.name == "lane" or len(self.indices[var]) > 1 for var in used)
        ):
            return None
        kind = self.pointer(memory, "unaligned")
        return f"*({kind})({memory.name} + {self.index(first)})"

    def load(self, load: ir.Load, result: ir.Value) -> list[str]:
        if not (place := self.place(load.memory, load.offset, load.valid, result.lanes)):
            return super().load(load, result)
        if load.valid:
            place = f"{self.holds(load.valid, 0)} ? {place} : (float8)(0)"
        return self.vector(result.name, place)

    def store(self, store: ir.Store) -> None:
        if place := self.place(store.memory, store.offset, store.valid, store.value.lanes):
            guard = f"if {self.holds(store.valid, 0)} " if store.valid else ""
            self.line(f"{guard}{place} = {_whole(self.values[store.value])};")
        else:
            super().store(store)
