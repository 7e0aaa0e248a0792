"""The kernel IR. A `Kernel` says what to compute at each point, and nothing about how.

Its anchor is its iteration space, whose elements are called points. Its values are a list in SSA
form, each of which refers to earlier ones by position. Kernels that do the same work on other
buffers compare equal.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from snuggrad.core.dtypes import DType
from snuggrad.core.image import Image
from snuggrad.core.index import Size, Var, high, variables
from snuggrad.core.operators import Op
from snuggrad.core.shapes import product
from snuggrad.graph.custom import Region, UserKernel
from snuggrad.graph.host_step import HostStep
from snuggrad.graph.node import Node

A = TypeVar("A")
Ref = int  # a position in `Kernel.values`
Conditions = tuple[Size, ...]  # they hold where none is negative

# Values


@dataclass(frozen=True)
class Literal:
    dtype: DType
    bits: int


@dataclass(frozen=True)
class Position:
    """An index expression as a number."""

    dtype: DType
    index: Size


@dataclass(frozen=True)
class Holds:
    dtype: DType
    conditions: Conditions


@dataclass(frozen=True)
class Load:
    """An element as it was before the kernel ran. Where the mask `valid` fails, it is zero."""

    dtype: DType
    operand: int
    offset: Size
    valid: Conditions


@dataclass(frozen=True)
class Apply:
    dtype: DType
    op: Op
    arguments: tuple[Ref, ...]


@dataclass(frozen=True)
class Convert:
    dtype: DType
    argument: Ref


@dataclass(frozen=True)
class Reinterpret:
    dtype: DType
    argument: Ref


@dataclass(frozen=True)
class Lookup:
    """Give `var` the argument's value, so that offsets can use it.

    A value outside the range of `var` becomes 0, and is reported as a fault where `valid` holds.
    """

    dtype: DType
    var: Var
    argument: Ref
    valid: Conditions


@dataclass(frozen=True)
class Reduction:
    """The argument, combined over all columns of a `Rows` anchor."""

    dtype: DType
    op: Op
    argument: Ref


@dataclass(frozen=True)
class Product:
    """The result of a `Contraction` or a `Draw`, or one of an `Attention`, before rounding."""

    dtype: DType
    part: str = ""


Value = (
    Literal | Position | Holds | Load | Apply | Convert | Reinterpret | Lookup | Reduction | Product
)

# Anchors


@dataclass(frozen=True)
class Map:
    """Elementwise work: every point is independent."""

    row: Var
    column: Var


@dataclass(frozen=True)
class Rows:
    """The columns of each (outer, row) are reduced, perhaps several times, and may be stored."""

    outer: Var
    row: Var
    column: Var


@dataclass(frozen=True)
class Contraction:
    """A batched GEMM: for each (batch, row, column), the sum over `k` of `left * right`."""

    batch: Var
    row: Var
    column: Var
    k: Var  # printed as `depth`, the name that tuning keys know it by
    left: Ref
    right: Ref


@dataclass(frozen=True)
class Scatter:
    """Each step is combined into what memory holds already, in order. Columns are independent."""

    step: Var
    column: Var
    op: Op


@dataclass(frozen=True)
class Scan:
    """An inclusive scan: each value is combined with those of all earlier columns."""

    outer: Var
    row: Var
    column: Var
    op: Op


@dataclass(frozen=True)
class Merge:
    """A row's keys are sorted in runs of `width`. Values go to the column that merging gives."""

    row: Var
    column: Var
    width: int
    runs: int
    key: Ref


@dataclass(frozen=True)
class Draw:
    """Samples a column of each row, as the graph's `Draw` does. The `Product` is that column."""

    row: Var
    column: Var
    setting: Var
    chunk: int
    score: Ref
    peak: Ref  # the largest score in the column's chunk
    value: Ref  # of the setting


@dataclass(frozen=True)
class Attention:
    """FlashAttention or its gradients. Each `Product` names a part.

    The operands are named, and `fusion/attention.py` says which there are and what the parts mean.
    """

    batch: Var
    query: Var
    key: Var
    feature: Var
    # Several take even shares of the unmasked keys or, for the gradient of the bias, of the heads.
    split: Var
    scale: float
    diagonal: Size | None
    operands: tuple[tuple[str, Ref], ...]
    zeroes_masked_rows: bool = True  # a row of -inf gives zeros, or else NaN
    dropout: float = 0.0
    softcap: float = 0.0


@dataclass(frozen=True)
class UserSource:
    """A kernel that a user wrote. It has no points or values, and a store is only an operand."""

    user: UserKernel
    arguments: tuple[int | Literal | Load, ...]  # an integer is the address of that operand


@dataclass(frozen=True)
class OnHost:
    """The start of a host step or the wait for it, which is planned like a kernel."""

    step: HostStep
    arguments: tuple[int, ...]  # the operands that the step is given
    is_wait: bool = False


@dataclass(frozen=True)
class Nested:
    """A loop or a branch, which has kernels and a memory plan of its own."""

    region: Region
    arguments: tuple[int, ...]  # the operands that the region is given


Opaque = OnHost | UserSource | Nested
Anchor = Opaque | Map | Rows | Contraction | Scatter | Scan | Merge | Draw | Attention


@dataclass(frozen=True)
class Store:
    operand: int
    offset: Size
    value: Ref


@dataclass(frozen=True)
class Operand:
    dtype: DType
    size: Size
    image: Image | None = None  # if it is an OpenCL image, and not a buffer


@dataclass(frozen=True)
class Kernel:
    anchor: Anchor
    operands: tuple[Operand, ...]  # those that it loads, then one for each store
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    in_place: tuple[tuple[int, int], ...] = ()  # (stored operand, loaded operand) in one buffer
    displaced: tuple[int, ...] = ()  # operands that start inside a value, so end before `size`

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what its properties have cached: a hash is valid in one process only."""
        return Kernel, tuple(getattr(self, x.name) for x in fields(self))

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.__reduce__()[1])

    @functools.cached_property
    def axes(self) -> tuple[Var, ...]:
        return tuple(x for x in vars(self.anchor).values() if isinstance(x, Var))

    @functools.cached_property
    def images(self) -> dict[int, Image]:
        return {number: x.image for number, x in enumerate(self.operands) if x.image}

    @functools.cached_property
    def symbols(self) -> tuple[Var, ...]:
        """The dynamic sizes, which it is passed at run time."""
        extents = [var.extent for var in (*self.axes, *self.lookups)]
        found = {var for index in (*extents, *self.indices()) for var in variables(index)}
        return tuple(sorted((var for var in found if var.is_symbol), key=repr))

    @functools.cached_property
    def lookups(self) -> dict[Var, Ref]:
        return {v.var: ref for ref, v in enumerate(self.values) if isinstance(v, Lookup)}

    @functools.cached_property
    def sources(self) -> tuple[tuple[Ref, ...], ...]:
        """For each value, those that it is directly made from."""
        return tuple((*arguments_of(v), *self.lookups_in(*indices_of(v))) for v in self.values)

    @functools.cached_property
    def varies_with(self) -> tuple[frozenset[Var], ...]:
        """For each value, the axes that it depends on."""
        found: list[frozenset[Var]] = []
        for value, sources in zip(self.values, self.sources, strict=True):
            axes = {var for index in indices_of(value) for var in variables(index)}
            axes.update(*(found[source] for source in sources))
            match value, self.anchor:
                case Reduction(), Rows(column=column):
                    axes.discard(column)
                case Product(), Contraction(batch, row, column):
                    axes = {batch, row, column}
            found.append(frozenset(axes.intersection(self.axes)))
        return tuple(found)

    def anchor_as(self, kind: type[A]) -> A:
        assert isinstance(self.anchor, kind)
        return self.anchor

    def lookups_in(self, *indices: Size) -> list[Ref]:
        used = {var for index in indices for var in variables(index)}
        return [ref for var, ref in self.lookups.items() if var in used]

    def indices(self) -> Iterator[Size]:
        for value in self.values:
            yield from indices_of(value)
        yield from (store.offset for store in self.stores)
        if isinstance(self.anchor, Attention) and self.anchor.diagonal is not None:
            yield self.anchor.diagonal

    def needed_by(self, *refs: Ref) -> list[Ref]:
        """`refs` and all that they are made from, in order."""
        needed = set(refs)
        for ref in range(max(refs, default=-1), -1, -1):
            if ref in needed:
                needed.update(self.sources[ref])
        return sorted(needed)

    def unchecked(self, ref: Ref) -> Ref:
        """A gathered value, without the copy that ties it to the checks of its indices."""
        value = self.values[ref]
        is_copy = isinstance(value, Apply) and value.op is Op.COPY
        return arguments_of(value)[-1] if is_copy else ref

    def loads(self, *refs: Ref) -> list[Load]:
        values = (self.values[ref] for ref in self.needed_by(*refs)) if refs else self.values
        return [value for value in values if isinstance(value, Load)]

    @property
    def points(self) -> int:
        shared = self.anchor.split if isinstance(self.anchor, Attention) else None
        shared = self.anchor.setting if isinstance(self.anchor, Draw) else shared
        return high(product([axis.extent for axis in self.axes if axis is not shared]))

    def can_overwrite(self, loaded: int, store: Store) -> bool:
        """Whether each element of `loaded` is read only by the point that `store` puts there."""
        if self.operands[loaded] != self.operands[store.operand]:
            return False
        match self.anchor:
            case OnHost(step, arguments):
                return step.in_place and loaded in arguments[:1] and loaded not in arguments[1:]
            case Nested(region, arguments):
                output = store.operand - self.stores[0].operand
                is_once = arguments.count(loaded) == 1
                return is_once and region.can_donate(arguments.index(loaded), output)
            case UserSource() | Scatter() | Merge() | Draw() | Attention():
                return False
            case Rows(column=column) if column not in variables(store.offset):
                # All threads that share the row read it, so only the one that writes may need it.
                swept = [ref for ref, axes in enumerate(self.varies_with) if column in axes]
                summed = [v.argument for v in self.values if isinstance(v, Reduction)]
                if any(load.operand == loaded for load in self.loads(*swept, *summed)):
                    return False
            case Contraction(left=left, right=right):
                if any(load.operand == loaded for load in self.loads(left, right)):
                    return False
        return all(load.offset == store.offset for load in self.loads() if load.operand == loaded)


def arguments_of(value: Value) -> tuple[Ref, ...]:
    match value:
        case Apply():
            return value.arguments
        case Convert() | Reinterpret() | Lookup() | Reduction():
            return (value.argument,)
    return ()


def indices_of(value: Value) -> tuple[Size, ...]:
    match value:
        case Position():
            return (value.index,)
        case Holds():
            return value.conditions
        case Load():
            return (value.offset, *value.valid)
        case Lookup():
            return value.valid
    return ()


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel, and the graph's values that its operands hold."""

    kernel: Kernel
    reads: tuple[Node, ...]
    writes: tuple[Node, ...]
    base: Node | None = None  # if set, the one write starts as this value and is changed in part
    displacements: Mapping[int, Size] = field(default_factory=dict)  # in elements, by operand
    # Symbols whose values belong to this call.
    skews: Mapping[Var, int] = field(default_factory=dict)
    # For the step of each loop around it, the place of that loop's counter.
    counters: Mapping[Var, Any] = field(default_factory=dict)
    whole: Kernel | None = None  # the kernel of which this one is a slice


def is_deterministic(call: Call) -> bool:
    anchor = call.kernel.anchor
    return (
        anchor.region.is_deterministic if type(anchor) is Nested else not isinstance(anchor, Opaque)
    )
