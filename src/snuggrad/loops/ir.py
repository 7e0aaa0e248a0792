"""The loop IR. A `Function` is what one thread of one work-group (CUDA's thread block) does.

Values are scalars or vectors, and are assigned once (SSA). A 16-bit float can only be moved,
selected, reinterpreted, or converted to and from float32. Addresses are index expressions. In one
that goes with a vector, the variable `lane(width)` stands for the position within the vector.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import CompileError
from snuggrad.core.image import Image
from snuggrad.core.index import Size, Var, counter, variables
from snuggrad.core.operators import Op

Conditions = tuple[Size, ...]  # they hold where none is negative


def lane(width: int) -> Var:
    return counter("lane", width)


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    dtype: DType
    lanes: int


@dataclass(frozen=True, eq=False)
class Register:
    """A variable: unlike a `Value`, it can be assigned again."""

    name: str
    dtype: DType
    lanes: int


class Space(enum.Enum):
    GLOBAL = "global"
    LOCAL = "local"  # shared by a work-group: CUDA's shared memory


@dataclass(frozen=True, eq=False)
class Memory:
    """An array that no other aliases. It is aligned to the widest vector."""

    name: str
    dtype: DType
    space: Space
    is_written: bool
    size: int = 0  # local memory only: its elements,
    start: int = 0  # and its first byte within the work-group's scratch


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor of an array. Axes come innermost first.

    Its shape may have a call's symbols, but not a loop's step, which only the device knows.
    """

    parameter: int
    dtype: DType
    start: int  # in elements, like the strides
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]  # for all axes but the innermost
    box: tuple[Size, ...]  # what one copy moves; with `steps`, channels and pixels
    steps: tuple[int, ...] = ()  # im2col mode: the strides of the windows along the spatial axes
    firsts: tuple[int, ...] = ()  # where the first window starts
    overhangs: tuple[int, ...] = ()  # how far beyond the last position the last one starts

    @property
    def symbols(self) -> frozenset[Var]:
        return frozenset(
            var for size in (*self.sizes, *self.strides, *self.box) for var in variables(size)
        )


class Intrinsic(enum.StrEnum):
    """An instruction that only some back ends have. `loops/intrinsics.py` says what each does."""

    EXP2 = enum.auto()
    RECIPROCAL = enum.auto()
    FMAX = enum.auto()
    MASKED_XOR = enum.auto()
    PACK_PAIR = enum.auto()
    FMA_PAIR = enum.auto()
    ROUND_TO_TF32 = enum.auto()
    SYNC_WARP = enum.auto()
    COPY_ASYNC = enum.auto()
    COPY_ASYNC_IF = enum.auto()
    COMMIT_COPIES = enum.auto()
    WAIT_FOR_COPIES = enum.auto()
    LDMATRIX = enum.auto()
    STMATRIX = enum.auto()
    MMA = enum.auto()
    MMA_TF32 = enum.auto()
    SET_REGISTER_LIMIT = enum.auto()
    FENCE_ASYNC_PROXY = enum.auto()
    MBARRIER_INIT = enum.auto()
    MBARRIER_ARRIVE = enum.auto()
    MBARRIER_ARRIVE_REMOTE = enum.auto()
    MBARRIER_EXPECT = enum.auto()
    MBARRIER_WAIT = enum.auto()
    CLUSTER_SYNC = enum.auto()
    CLUSTER_ARRIVE = enum.auto()
    CLUSTER_WAIT = enum.auto()
    CLUSTER_STORE = enum.auto()
    TMA_LOAD = enum.auto()
    WGMMA_FENCE = enum.auto()
    WGMMA = enum.auto()
    WGMMA_COMMIT = enum.auto()
    WGMMA_WAIT = enum.auto()


Attributes = tuple[tuple[str, Hashable], ...]  # an intrinsic's compile-time arguments, by name


# Expressions


@dataclass(frozen=True)
class Literal:
    bits: int


@dataclass(frozen=True)
class Operation:
    """What the hardware does: integer division and shifts are only defined for safe operands."""

    op: Op
    arguments: tuple[Value, ...]


@dataclass(frozen=True)
class Convert:
    argument: Value


@dataclass(frozen=True)
class Reinterpret:
    """With native vectors, the result may have wider lanes and fewer of them."""

    argument: Value


@dataclass(frozen=True)
class Position:
    index: Size


@dataclass(frozen=True)
class Holds:
    conditions: Conditions


@dataclass(frozen=True)
class Load:
    """A masked load: lanes for which `valid` fails touch no memory, and give zero."""

    memory: Memory
    offset: Size
    valid: Conditions


@dataclass(frozen=True)
class Pointer:
    """CPUs only: a place that `Fetch` can read from. Where `valid` fails, the start of `spare`."""

    memory: Memory
    offset: Size
    valid: Conditions
    spare: Memory


@dataclass(frozen=True)
class Fetch:
    """The scalar that lies `offset` elements past a `Pointer`."""

    pointer: Value
    offset: Size


@dataclass(frozen=True)
class Read:
    register: Register


@dataclass(frozen=True)
class Shuffle:
    """Lane `i` is lane `picks[i]` of the arguments laid end to end."""

    arguments: tuple[Value, ...]
    picks: tuple[int, ...]


@dataclass(frozen=True)
class Exchange:
    """A warp shuffle: the argument of the thread `thread ^ distance` in the same subgroup."""

    argument: Value
    distance: int


@dataclass(frozen=True)
class Lanewise:
    """An intrinsic with no side effect, applied to each lane."""

    intrinsic: Intrinsic
    arguments: tuple[Value, ...]
    attributes: Attributes


@dataclass(frozen=True)
class ByteDot:
    """CPUs only: `total` plus the dot product of the four bytes in each lane of two values."""

    total: Value
    unsigned: Value  # but signed for `sdot`
    signed: Value
    instruction: str  # vpdpbusd, sdot, or nothing for portable code


@dataclass(frozen=True)
class PairSums:
    """x86 only: products, of which each two neighbours are added in a lane of twice the width.

    It takes uint8 by int8 (pmaddubsw), whose sum saturates, or int16 by int16 (pmaddwd).
    """

    left: Value
    right: Value


@dataclass(frozen=True)
class PairDot:
    """x86 only: the same for the two bfloat16 in each lane. Subnormal numbers count as zero."""

    total: Value
    left: Value
    right: Value


Expression = (
    Literal
    | Operation
    | Convert
    | Reinterpret
    | Position
    | Holds
    | Load
    | Pointer
    | Fetch
    | Read
    | Shuffle
    | Exchange
    | Lanewise
    | ByteDot
    | PairDot
    | PairSums
)

# Statements


@dataclass(frozen=True)
class Define:
    value: Value
    expression: Expression


@dataclass(frozen=True)
class Declare:
    register: Register
    value: Value


@dataclass(frozen=True)
class Assign:
    register: Register
    value: Value


@dataclass(frozen=True)
class Bind:
    """Make an integer value, which must lie within the bounds of `var`, usable in indices."""

    var: Var
    value: Value


@dataclass(frozen=True)
class Store:
    memory: Memory
    offset: Size
    value: Value
    valid: Conditions


@dataclass(frozen=True)
class Prefetch:
    """CPUs only: a software prefetch of one cache line. `offset` may lie outside `memory`."""

    memory: Memory
    offset: Size


@dataclass(frozen=True)
class Barrier:
    """Wait for the whole work-group, and see what it stored in local memory."""


@dataclass(frozen=True)
class Address:
    memory: Memory
    offset: Size


@dataclass(frozen=True)
class IntrinsicCall:
    """An intrinsic with side effects. No access to memory is moved across it."""

    intrinsic: Intrinsic
    registers: tuple[Register, ...]  # which it may read and write
    inputs: tuple[Value | Address | TensorMap | Size, ...]
    attributes: Attributes


@dataclass(frozen=True)
class Loop:
    var: Var
    start: Size
    stop: Size
    unroll: int
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class When:
    condition: Value
    body: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


Statement = (
    Define | Declare | Assign | Bind | Store | Prefetch | Barrier | IntrinsicCall | Loop | When
)


@dataclass(frozen=True)
class Share:
    """The bytes of a parameter that each of the first `groups` work-groups prefetches."""

    stride: int
    nbytes: int
    groups: int


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[Memory, ...]
    locals: tuple[Memory, ...]
    local_bytes: int
    group: Var  # which work-group this is; the launch has one for each value
    thread: Var  # likewise, which thread of the work-group
    body: list[Statement]
    tensor_maps: tuple[TensorMap, ...]  # passed after the parameters
    resident: int  # work-groups that must fit on one core together, or 0 to leave it open
    cluster: int = 1  # work-groups in a thread block cluster, which can access each other's memory
    images: Mapping[int, Image] = field(default_factory=dict)  # the parameters that are images
    # With programmatic dependent launch, it starts while the previous kernel still runs. Until that
    # one ends, it only prefetches shares of these parameters.
    is_dependent_launch: bool = False
    prefetched: Mapping[int, Share] = field(default_factory=dict)
    triggers_early: bool = False  # the next kernel may start even before the previous one ends
    subgroup: int = 1  # the threads among which it exchanges registers


def missing_intrinsic(intrinsic: Intrinsic, function: Function, language: str) -> CompileError:
    """The error of a printer that has no text for `intrinsic`."""
    return CompileError(
        f"{function.name} uses the intrinsic `{intrinsic}`, which {language} does not have. Add it "
        "to the printer, or take the capability that offers it out of core/capabilities.py."
    )
