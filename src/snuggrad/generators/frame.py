"""Emits a kernel's fused loads, prologue and epilogue, masked, at points that a family picks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from snuggrad.core.dtypes import float32, int32, int64, uint64
from snuggrad.core.index import Size, Var, is_nonnegative, substitute, variables
from snuggrad.core.operators import Op
from snuggrad.fusion import kernel as ir
from snuggrad.fusion.kernel import Kernel, Ref
from snuggrad.loops import intrinsics
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value
from snuggrad.loops.shuffle_loads import load_shuffled


class Frame:
    """A kernel's parameters: its operands, its symbols, and the fault flag if it needs one."""

    def __init__(self, kernel: Kernel, code: Builder) -> None:
        self.kernel, self.code = kernel, code
        shared = dict(kernel.in_place)
        written = {shared.get(store.operand, store.operand) for store in kernel.stores}
        declared = [code.parameter(x.dtype, n in written) for n, x in enumerate(kernel.operands)]
        self.operands = [declared[shared.get(number, number)] for number in range(len(declared))]
        for symbol in kernel.symbols:
            code.bind_to(symbol, code.load(code.parameter(int64), 0))
        self.fault = code.parameter(int32, is_written=True) if kernel.lookups else None
        self.hoisted: dict[Var, tuple[Value, Size]] = {}

    def hoist_lookups(self, axes: Mapping[Var, Size]) -> Point:
        """Make the lookups that depend only on `axes`. Every later point must lie there too."""
        point = self.at(axes)
        for var, ref in self.kernel.lookups.items():
            if self.kernel.varies_with[ref] <= axes.keys():
                self.hoisted[var] = point.value(ref), point.positions[var]
        return point

    def at(self, axes: Mapping[Var, Size], known: Mapping[Ref, Value] | None = None) -> Point:
        return Point(self, axes, known or {})

    def size_of(self, operand: int) -> Size | None:
        """None if the kernel cannot tell: it is displaced, or its size has a symbol of its own."""
        kernel, size = self.kernel, self.kernel.operands[operand].size
        is_known = operand not in kernel.displaced and variables(size) <= {*kernel.symbols}
        return size if is_known else None


class Point:
    """One position on some axes, or one for each lane of a vector.

    A position may lie past the end of its axis. Then its loads give zero and its stores do nothing.
    """

    def __init__(self, frame: Frame, axes: Mapping[Var, Size], known: Mapping[Ref, Value]) -> None:
        self.frame, self.kernel, self.code = frame, frame.kernel, frame.code
        room = {axis: axis.top - position for axis, position in axes.items()}
        self.guards = {axis: left for axis, left in room.items() if not is_nonnegative(left)}
        self.positions = {axis: substitute(position, {}) for axis, position in axes.items()}
        self.values = dict(known)
        for var, (value, position) in frame.hoisted.items():
            self.values[self.kernel.lookups[var]], self.positions[var] = value, position

    def moved(self, axes: Mapping[Var, Size]) -> Point:
        """This point with a position on further axes. What it has evaluated still holds."""
        point = Point(self.frame, axes, self.values)
        point.guards, point.positions = self.guards | point.guards, self.positions | point.positions
        return point

    def only_where(self, condition: Size) -> Point:
        """This point, for those threads that share it in which `condition` is not negative."""
        point = self.moved({})
        point.guards[self.code.thread] = condition
        return point

    def is_inside(self, axis: Var) -> Value | None:
        return self.code.holds(self._guards_of([axis]))

    def value(self, ref: Ref) -> Value:
        missing, pending = set(), [ref]
        while pending:
            if (next_ref := pending.pop()) not in self.values and next_ref not in missing:
                missing.add(next_ref)
                pending += self.kernel.sources[next_ref]
        for needed in sorted(missing):
            self.values[needed] = self._evaluate(needed)
        return self.values[ref]

    def store(self, stores: Iterable[ir.Store], only_if: Iterable[Size] = ()) -> None:
        # All loads come first, since a store may overwrite what another value needs.
        values = [(store, self.value(store.value)) for store in stores]
        valid = (*self.guards.values(), *only_if)
        for store, value in values:
            self.code.store(
                self.frame.operands[store.operand], self.index(store.offset), value, valid
            )

    def index(self, index: Size) -> Size:
        for ref in self.kernel.lookups_in(index):
            self.value(ref)
        return substitute(index, self.positions)

    def _guards_of(self, axes: Iterable[Var]) -> list[Size]:
        return [guard for axis, guard in self.guards.items() if axis in axes]

    def _evaluate(self, ref: Ref) -> Value:
        code, value = self.code, self.kernel.values[ref]
        match value:
            case ir.Literal(dtype, bits):
                return code.literal_bits(bits, dtype)
            case ir.Position(_, index):
                return code.position(self.index(index))
            case ir.Holds(dtype, conditions):
                return code.holds(map(self.index, conditions)) or code.literal(True, dtype)
            case ir.Load(_, operand, offset, valid):
                guards = self._guards_of(
                    {v for index in (offset, *valid) for v in variables(index)}
                )
                conditions = (*guards, *map(self.index, valid))
                memory, offset = self.frame.operands[operand], self.index(offset)
                if memory.is_written and not code.target.capabilities.allows_idle_reads:
                    # A thread that stores nothing would read another thread's elements.
                    conditions += tuple(x for x in self.guards.values() if code.lanes_of(x) == 1)
                if code.target.capabilities.has_native_vectors and (
                    near := load_shuffled(
                        code, memory, offset, conditions, self.frame.size_of(operand)
                    )
                ):
                    return near
                return code.load(memory, offset, conditions, is_stable=True)
            case ir.Apply(dtype, op, arguments):
                operands = [self.values[argument] for argument in arguments]
                is_wide = any(x.lanes > 1 for x in operands)
                is_wide &= code.target.capabilities.has_math_intrinsics
                if op is Op.DIVIDE and dtype is float32 and is_wide:
                    return intrinsics.divide(code, *operands)
                return compute(code, op, *operands)
            case ir.Convert(dtype, argument):
                return code.convert(self.values[argument], dtype)
            case ir.Reinterpret(dtype, argument):
                return code.reinterpret(self.values[argument], dtype)
            case ir.Lookup():
                return self._look_up(value, self._guards_of(self.kernel.varies_with[ref]))
        raise AssertionError(f"The generator must supply {value}")

    def _look_up(self, lookup: ir.Lookup, guards: list[Size]) -> Value:
        code, position = self.code, self.values[lookup.argument]
        limit = code.position(lookup.var.extent)
        is_in_range = code.less(code.convert(position, uint64), code.convert(limit, uint64))
        is_fault = code.apply(Op.NOT, is_in_range)
        is_fault = code.select(
            code.holds((*guards, *map(self.index, lookup.valid))), is_fault, False
        )
        with code.when_true(across_lanes(code, Op.OR, is_fault)):
            assert self.frame.fault is not None
            code.store(self.frame.fault, 0, 1)
        position = code.select(is_in_range, position, 0)
        self.positions[lookup.var] = code.bind(position, lookup.var.extent)
        return position


def across_lanes(code: Builder, op: Op, value: Value) -> Value:
    """A horizontal reduction: combine the lanes of a vector into a scalar."""
    while value.lanes > 1:
        half = value.lanes // 2
        low, high = (code.shuffle([value], range(start, start + half)) for start in (0, half))
        value = compute(code, op, low, high)
    return value
