"""Prints index expressions as LLVM IR, and the loads and stores that they address."""

from __future__ import annotations

from snuggrad.core import index
from snuggrad.core.dtypes import bool_
from snuggrad.core.index import Atom, Size, Var, stride_along, substitute, terms_of, variables
from snuggrad.loops import ir
from snuggrad.loops.llvm_text import (
    Body,
    constant,
    stored_element_of,
    suffix_of,
    vector_of,
)

_ZEROS = 256  # bytes


class MemoryPrinter(Body):
    def __init__(self, group: Var) -> None:
        super().__init__()
        self.indices: dict[Var, tuple[str, int]] = {group: ("%group", 1)}  # a name, and its lanes

    # Indices

    def varies(self, size: Size) -> bool:
        return any(v.name == "lane" or self.indices.get(v, ("", 1))[1] > 1 for v in variables(size))

    def index(self, size: Size, lanes: int = 1, element: str = "i64") -> str:
        """`size` as an i64, or as a vector of `element`."""
        if lanes > 1 and not self.varies(size):
            return self.splat(element, self.narrowed(self.index(size), 1, element), lanes)
        kind, total = vector_of(element, lanes), None
        for atoms, factor in terms_of(size):
            term = constant(element, factor, lanes)
            for atom in atoms:
                term = self.let(f"mul nsw {kind} {self.atom(atom, lanes, element)}, {term}")
            total = term if total is None else self.let(f"add nsw {kind} {total}, {term}")
        return total or "0"

    def typed_index(self, size: Size, lanes: int) -> str:
        """Vectors are of i32 where that is enough, since they then take half the instructions."""
        element = "i32" if lanes > 1 and index.reach(size) < 2**31 else "i64"
        return f"{vector_of(element, lanes)} {self.index(size, lanes, element)}"

    def narrowed(self, value: str, lanes: int, element: str) -> str:
        if element == "i64":
            return value
        return self.let(f"trunc {vector_of('i64', lanes)} {value} to {vector_of(element, lanes)}")

    def atom(self, atom: Atom, lanes: int, element: str) -> str:
        if lanes > 1 and not self.varies(atom):
            return self.index(atom, lanes, element)
        kind = vector_of(element, lanes)
        match atom:
            case Var(name="lane"):
                return f"<{', '.join(f'{element} {number}' for number in range(lanes))}>"
            case Var():
                return self.narrowed(self.indices[atom][0], lanes, element)
            case index.Minimum(left=left, right=right):
                both = ((kind, self.index(x, lanes, element)) for x in (left, right))
                return self.call(
                    kind, f"llvm.smin.{suffix_of(element, lanes if lanes > 1 else None)}", *both
                )
        assert isinstance(atom, index.Division)
        *operands, lift = atom.as_unsigned()
        numerator, divisor = (self.index(operand, lanes, element) for operand in operands)
        if isinstance(atom, index.Remainder):
            return self.let(f"urem {kind} {numerator}, {divisor}")
        quotient = self.let(f"udiv {kind} {numerator}, {divisor}")
        return self.let(f"sub {kind} {quotient}, {constant(element, lift, lanes)}")

    def holds(self, conditions: ir.Conditions, lanes: int) -> str:
        result = constant("i1", "true", lanes)
        for condition in conditions:
            test = self.let(f"icmp sge {self.typed_index(condition, lanes)}, zeroinitializer")
            result = self.let(f"and {vector_of('i1', lanes)} {result}, {test}")
        return result

    # Memory

    def address(self, memory: ir.Memory, offset: Size) -> str:
        element = stored_element_of(memory.dtype)
        return self.let(f"getelementptr {element}, ptr %{memory.name}, i64 {self.index(offset)}")

    def locate(self, memory: ir.Memory, offset: Size, lanes: int) -> tuple[str, str]:
        """One pointer if the lanes are contiguous, and otherwise a vector of them for a gather."""
        first = substitute(offset, {ir.lane(lanes): 0})
        if lanes == 1 or (stride_along(offset, ir.lane(lanes)) == 1 and not self.varies(first)):
            return "ptr", self.address(memory, first)
        element, offsets = stored_element_of(memory.dtype), self.typed_index(offset, lanes)
        pointers = self.let(f"getelementptr {element}, ptr %{memory.name}, {offsets}")
        return f"<{lanes} x ptr>", pointers

    def mask(self, conditions: ir.Conditions, lanes: int) -> tuple[str, str]:
        holds = self.holds(conditions, lanes)
        return f"<{lanes} x i1>", self.splat("i1", holds, 1) if lanes == 1 else holds

    def unless_padding(self, pointer: str, conditions: ir.Conditions) -> str:
        """Where all lanes are padding, a load reads zeros from elsewhere.

        A mask costs more, and on x86 far more if its address is in no page.
        """
        if not conditions:
            return pointer
        zeros = f"@zeros = private unnamed_addr constant [{_ZEROS} x i8] zeroinitializer, align 64"
        self.declarations[zeros] = None
        return self.let(f"select i1 {self.holds(conditions, 1)}, ptr {pointer}, ptr @zeros")

    def load(self, load: ir.Load, lanes: int) -> str:
        element, align = stored_element_of(load.memory.dtype), load.memory.dtype.itemsize
        kind, (pointer_kind, pointer) = (
            vector_of(element, lanes),
            self.locate(load.memory, load.offset, lanes),
        )
        valid = load.valid
        if pointer_kind == "ptr" and lanes > 1 and lanes * align <= _ZEROS:
            pointer = self.unless_padding(pointer, tuple(x for x in valid if not self.varies(x)))
            valid = tuple(filter(self.varies, valid))
        if pointer_kind == "ptr" and not valid:
            result = self.let(f"load {kind}, ptr {pointer}, align {align}")
        else:
            vector, suffix = f"<{lanes} x {element}>", suffix_of(element, lanes)
            name = f"load.{suffix}.p0" if pointer_kind == "ptr" else f"gather.{suffix}.v{lanes}p0"
            rest = ("i32", str(align)), self.mask(valid, lanes), (vector, "zeroinitializer")
            result = self.call(vector, f"llvm.masked.{name}", (pointer_kind, pointer), *rest)
            result = self.let(f"extractelement {vector} {result}, i32 0") if lanes == 1 else result
        if load.memory.dtype is bool_:
            return self.let(f"icmp ne {kind} {result}, zeroinitializer")
        return result

    def store(self, store: ir.Store) -> None:
        element, align = stored_element_of(store.memory.dtype), store.memory.dtype.itemsize
        lanes, value = store.value.lanes, self.values[store.value]
        kind, (pointer_kind, pointer) = (
            vector_of(element, lanes),
            self.locate(store.memory, store.offset, lanes),
        )
        if store.memory.dtype is bool_:
            value = self.let(f"zext {self.typed(store.value)} to {kind}")
        if pointer_kind == "ptr" and not store.valid:
            self.lines.append(f"store {kind} {value}, ptr {pointer}, align {align}")
            return
        suffix = suffix_of(element, lanes)
        name = f"store.{suffix}.p0" if pointer_kind == "ptr" else f"scatter.{suffix}.v{lanes}p0"
        stored = f"<{lanes} x {element}>", self.splat(element, value, 1) if lanes == 1 else value
        rest = ("i32", str(align)), self.mask(store.valid, lanes)
        self.call("void", f"llvm.masked.{name}", stored, (pointer_kind, pointer), *rest)
