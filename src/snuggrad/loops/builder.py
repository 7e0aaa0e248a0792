"""The builder of loop IR. It eliminates common subexpressions, and masks that bounds prove."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from snuggrad.core import index
from snuggrad.core.dtypes import (
    DType,
    Number,
    bfloat16,
    bool_,
    float16,
    float32,
    int16,
    int32,
    int64,
)
from snuggrad.core.index import Size, Var, counter, high, is_nonnegative, low, substitute, variables
from snuggrad.core.operators import Op, result_dtype
from snuggrad.core.target import Target
from snuggrad.loops import half_floats, ir
from snuggrad.loops.ir import Conditions, Memory, Register, Value

Operand = Value | Number  # a number takes the type of the values beside it


class Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.group, self.thread = counter("group", 1), counter("thread", 1)
        self._parameters: list[Memory] = []
        self._locals: list[Memory] = []
        self._maps: list[ir.TensorMap] = []
        self._local_bytes, self._local_end = 0, 0
        self._placement, self._subgroup = (0, 1), 1
        self._blocks: list[list[ir.Statement]] = [[]]
        self._known: ChainMap[Any, Value] = ChainMap()
        self._widths: dict[Var, int] = {}  # of the variables that are bound to vectors
        self._numbers = itertools.count()

    def finish(self, name: str) -> ir.Function:
        memory = tuple(self._parameters), tuple(self._locals), self._local_bytes
        return ir.Function(
            name,
            *memory,
            self.group,
            self.thread,
            self._blocks[0],
            tuple(self._maps),
            *self._placement,
            subgroup=self._subgroup,
        )

    def launch(
        self, groups: int, threads: int = 1, resident: int = 0, cluster: int = 1
    ) -> tuple[Size, Size]:
        """Set the number and size of work-groups. Returns the group's and thread's indices."""
        self.group, self.thread = counter("group", groups), counter("thread", threads)
        self._placement = resident, cluster
        return self.group + 0, self.thread + 0

    # Memory

    def parameter(self, dtype: DType, is_written: bool = False) -> Memory:
        memory = Memory(f"p{len(self._parameters)}", dtype, ir.Space.GLOBAL, is_written)
        self._parameters.append(memory)
        return memory

    def retyped(self, parameter: Memory, dtype: DType) -> Memory:
        """Declare that parameter with another type. No access may use the old one."""
        number = [x.name for x in self._parameters].index(parameter.name)
        if self._parameters[number].dtype is not dtype:
            self._parameters[number] = replace(parameter, dtype=dtype)
        return self._parameters[number]

    def local(self, dtype: DType, size: int) -> Memory:
        memory = Memory(self._name("s"), dtype, ir.Space.LOCAL, True, size, self._local_end)
        self._locals.append(memory)
        self._local_end += -(-size * dtype.itemsize // 64) * 64
        self._local_bytes = max(self._local_bytes, self._local_end)
        return memory

    @contextlib.contextmanager
    def overlaid(self) -> Iterator[None]:
        """Later local memory may lie over what is made here. A barrier must part their uses."""
        start = self._local_end
        yield
        self._local_end = start

    def load(
        self, memory: Memory, offset: Size, valid: Iterable[Size] = (), is_stable: bool = False
    ) -> Value:
        """With `is_stable`, the caller promises that an earlier load can be reused."""
        load = ir.Load(memory, substitute(offset, {}), self.unproven(valid))
        lanes = self.lanes_of(load.offset, *load.valid)
        return self._define(load, memory.dtype, lanes, is_stable or not memory.is_written)

    def store(
        self, memory: Memory, offset: Size, value: Operand, valid: Iterable[Size] = ()
    ) -> None:
        offset, conditions = substitute(offset, {}), self.unproven(valid)
        lanes = self.lanes_of(offset, *conditions)
        self._emit(ir.Store(memory, offset, self._fitted(value, memory.dtype, lanes), conditions))

    def pointer(
        self, memory: Memory, offset: Size, valid: Iterable[Size] = (), spare: Memory | None = None
    ) -> Value:
        """Decide once, for a whole loop of `fetch`, whether it reads `memory` or `spare`."""
        pointer = ir.Pointer(memory, substitute(offset, {}), self.unproven(valid), spare or memory)
        return self._define(pointer, memory.dtype, 1)

    def fetch(self, pointer: Value, offset: Size) -> Value:
        return self._define(ir.Fetch(pointer, substitute(offset, {})), pointer.dtype, 1, False)

    def prefetch(self, memory: Memory, offset: Size) -> None:
        self._emit(ir.Prefetch(memory, substitute(offset, {})))

    def barrier(self) -> None:
        self._emit(ir.Barrier())

    def tensor_map(self, memory: Memory, start: int, *axes: tuple[Any, ...]) -> ir.TensorMap:
        """`axes` are the sizes, the strides and the box."""
        self._maps.append(ir.TensorMap(self._parameters.index(memory), memory.dtype, start, *axes))
        return self._maps[-1]

    def address(self, memory: Memory, offset: Size) -> ir.Address:
        return ir.Address(memory, substitute(offset, {}))

    def intrinsic(
        self,
        intrinsic: ir.Intrinsic,
        *inputs: Any,
        registers: Sequence[Register] = (),
        **attributes: Hashable,
    ) -> None:
        """Generators call the functions of `loops/intrinsics.py`, which call this."""
        plain = tuple(substitute(x, {}) if isinstance(x, index.Expr) else x for x in inputs)
        self._emit(ir.IntrinsicCall(intrinsic, tuple(registers), plain, tuple(attributes.items())))

    # Registers

    def register(self, initial: Operand, dtype: DType, lanes: int = 1) -> Register:
        register = Register(self._name("r"), dtype, lanes)
        self._emit(ir.Declare(register, self._fitted(initial, dtype, lanes)))
        return register

    def read(self, register: Register) -> Value:
        return self._define(ir.Read(register), register.dtype, register.lanes, is_pure=False)

    def assign(self, register: Register, value: Operand) -> None:
        self._emit(ir.Assign(register, self._fitted(value, register.dtype, register.lanes)))

    # Control

    @contextlib.contextmanager
    def loop(self, stop: Size, start: Size = 0, unroll: int = 1) -> Iterator[Size]:
        start, stop = substitute(start, {}), substitute(stop, {})
        if stop - start == 1:
            yield start
            return
        top = stop - 1 if index.is_fixed(stop) and high(stop) > low(start) else None
        least = low(start)
        var = Var.of(
            self._name("k"), least, max(high(stop) - 1, least) if top is None else top, False
        )
        with self._inside(ir.Loop(var, start, stop, unroll), is_reached=high(stop) > least):
            yield var + 0

    @contextlib.contextmanager
    def when(self, *conditions: Size) -> Iterator[None]:
        """Run the block if no condition is negative. They must be the same in every lane."""
        if holds := self.holds(conditions):
            with self.when_true(holds):
                yield
        else:
            yield

    def when_true(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self._inside(ir.When(condition))

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        """The other branch of the `when` that has just ended."""
        last = self._blocks[-1][-1]
        assert isinstance(last, ir.When)
        return self._writing_to(last.otherwise)

    # Indices as values, and values as indices

    def position(self, position: Size) -> Value:
        position = substitute(position, {})
        return self._define(ir.Position(position), int64, self.lanes_of(position))

    def holds(self, conditions: Iterable[Size]) -> Value | None:
        """Where no condition is negative, or None if that is everywhere."""
        left = self.unproven(conditions)
        return self._define(ir.Holds(left), bool_, self.lanes_of(*left)) if left else None

    def bind(self, value: Value, extent: Size) -> Var:
        """A variable for `value`, which the caller has made to lie in `range(extent)`."""
        var = counter(self._name("x"), extent)
        self.bind_to(var, value)
        return var

    def bind_to(self, var: Var, value: Value) -> None:
        self._widths[var] = value.lanes
        self._emit(ir.Bind(var, self.convert(value, int64)))

    # Arithmetic

    def literal(self, value: Number, dtype: DType, lanes: int = 1) -> Value:
        return self.literal_bits(dtype.encode(value), dtype, lanes)

    def literal_bits(self, bits: int, dtype: DType, lanes: int = 1) -> Value:
        return self._define(ir.Literal(bits), dtype, lanes)

    def apply(self, op: Op, *operands: Operand) -> Value:
        values = [x for x in operands if isinstance(x, Value)]
        dtype, lanes = values[-1].dtype, max(x.lanes for x in values)
        arguments = tuple(self._fitted(x, dtype, lanes) for x in operands)
        return self._define(ir.Operation(op, arguments), result_dtype(op, dtype), lanes)

    def add(self, a: Operand, b: Operand) -> Value:
        return self.apply(Op.ADD, a, b)

    def subtract(self, a: Operand, b: Operand) -> Value:
        return self.apply(Op.SUBTRACT, a, b)

    def multiply(self, a: Operand, b: Operand) -> Value:
        return self.apply(Op.MULTIPLY, a, b)

    def multiply_add(self, a: Value, b: Operand, c: Operand) -> Value:
        """`a * b + c`, with one rounding if the target has FMA. Nothing else is ever fused."""
        is_fused = a.dtype.is_float and self.target.has_fma
        return self.apply(Op.FMA, a, b, c) if is_fused else self.add(self.multiply(a, b), c)

    def byte_dot(
        self, unsigned: Value, signed: Value, total: Value, uses_sdot: bool = False
    ) -> Value:
        """With `uses_sdot`, both are signed."""
        instruction = "sdot" if uses_sdot else "vpdpbusd" if self.target.has_vnni else ""
        unsigned, signed = (self.splat(x, total.lanes) for x in (unsigned, signed))
        dot = ir.ByteDot(total, unsigned, signed, instruction)
        return self._define(dot, total.dtype, total.lanes)

    def pair_sums(self, left: Value, right: Value) -> Value:
        wide = int32 if left.dtype is int16 else int16
        return self._define(ir.PairSums(left, right), wide, left.lanes // 2)

    def pair_dot(self, left: Value, right: Value, total: Value) -> Value:
        left, right = (self.splat(x, total.lanes) for x in (left, right))
        return self._define(ir.PairDot(total, left, right), total.dtype, total.lanes)

    def less(self, a: Operand, b: Operand) -> Value:
        return self.apply(Op.LESS, a, b)

    def equal(self, a: Operand, b: Operand) -> Value:
        return self.apply(Op.EQUAL, a, b)

    def select(self, condition: Value | None, chosen: Operand, otherwise: Operand) -> Value:
        """A condition of None is always true, as `holds` gives it."""
        if condition is None:
            assert isinstance(chosen, Value)
            return chosen
        return self.apply(Op.WHERE, condition, chosen, otherwise)

    def convert(self, value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        if (value.dtype.is_half or dtype.is_half) and float32 not in (value.dtype, dtype):
            value = self.convert(value, float32)
        if dtype is bool_:
            return self.apply(Op.NOT_EQUAL, value, 0)
        if value.dtype is bfloat16:
            return half_floats.from_bfloat16(self, value)
        if dtype is bfloat16 and not self.target.has_bfloat16:
            return half_floats.to_bfloat16(self, value)
        if value.dtype is float16 and not self.target.converts_float16:
            return half_floats.from_float16(self, value)
        if dtype is float16 and not self.target.converts_float16:
            return half_floats.to_float16(self, value)
        return self._define(ir.Convert(value), dtype, value.lanes)

    def reinterpret(self, value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        return self._define(ir.Reinterpret(value), dtype, value.lanes)

    def regroup(self, value: Value, dtype: DType) -> Value:
        """The bytes of a vector, as lanes of another width."""
        lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
        return self._define(ir.Reinterpret(value), dtype, lanes)

    def shuffle(self, values: Sequence[Value], picks: Iterable[int]) -> Value:
        shuffle = ir.Shuffle(tuple(values), tuple(picks))
        return self._define(shuffle, values[0].dtype, len(shuffle.picks))

    def splat(self, value: Value, lanes: int) -> Value:
        assert value.lanes in (1, lanes), f"{value} does not fit {lanes} lanes"
        return value if value.lanes == lanes else self.shuffle([value], [0] * lanes)

    def exchange(self, value: Value, distance: int) -> Value:
        self._subgroup = self.target.subgroup
        return self._define(ir.Exchange(value, distance), value.dtype, value.lanes, is_pure=False)

    def lanewise(
        self, intrinsic: ir.Intrinsic, dtype: DType, *arguments: Value, **attributes: Hashable
    ) -> Value:
        call = ir.Lanewise(intrinsic, arguments, tuple(attributes.items()))
        return self._define(call, dtype, arguments[0].lanes)

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def _emit(self, statement: ir.Statement) -> None:
        self._blocks[-1].append(statement)

    def _define(
        self, expression: ir.Expression, dtype: DType, lanes: int, is_pure: bool = True
    ) -> Value:
        key = expression, dtype, lanes
        if is_pure and (known := self._known.get(key)):
            return known
        value = Value(self._name("v"), dtype, lanes)
        self._emit(ir.Define(value, expression))
        if is_pure:
            self._known[key] = value
        return value

    def _fitted(self, operand: Operand, dtype: DType, lanes: int) -> Value:
        if isinstance(operand, Value):
            return self.splat(operand, lanes)
        return self.literal(operand, dtype, lanes)

    def lanes_of(self, *indices: Size) -> int:
        """The width of the vector that these indices describe, or 1."""
        used = (var for expression in indices for var in variables(expression))
        return max(
            (v.high + 1 if v.name == "lane" else self._widths.get(v, 1) for v in used), default=1
        )

    def unproven(self, conditions: Iterable[Size]) -> Conditions:
        """The conditions that bounds do not prove, made scalar where all lanes agree."""
        left: dict[Size, None] = {}
        for condition in conditions:
            if not is_nonnegative(condition):
                condition = substitute(condition, {})
                # Division keeps the sign, and may show that all lanes agree.
                coarse = condition // self.lanes_of(condition)
                left[coarse if self.lanes_of(coarse) == 1 else condition] = None
        return tuple(condition for condition in left if not is_nonnegative(condition))

    def _inside(
        self, block: ir.Loop | ir.When, is_reached: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        if is_reached:
            self._emit(block)
        return self._writing_to(block.body)

    @contextlib.contextmanager
    def _writing_to(self, body: list[ir.Statement]) -> Iterator[None]:
        self._blocks.append(body)
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self._blocks.pop()
