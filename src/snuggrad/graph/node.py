"""The grammar of the graph. A `Node` is a value: an operation applied to other values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from snuggrad.core.dtypes import DType, Number
from snuggrad.core.index import Size
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, most_bytes, product
from snuggrad.graph.custom import Custom
from snuggrad.graph.host_step import HostStep

T = TypeVar("T")

# Leaves


@dataclass(frozen=True, slots=True, eq=False)
class Data:
    """A value that has been computed. Only this node refers to the buffer."""

    buffer: Any


@dataclass(frozen=True, slots=True)
class Input:
    """The place of a value that a program is given when it runs."""

    slot: int


@dataclass(frozen=True, slots=True, eq=False)
class Scalar:
    """One Python number in every element. Programs take it at run time, as a `Parameter`."""

    value: Number


@dataclass(frozen=True, slots=True)
class Parameter:
    """One number in every element, which a program is given when it runs."""

    slot: int


@dataclass(frozen=True, slots=True)
class Constant:
    """One number in every element, compiled into the kernels."""

    bits: int


@dataclass(frozen=True, slots=True)
class Arange:
    """A vector that counts up from `start`, which makes a size into a value too."""

    start: Size


# Elementwise: all inputs have the node's shape


@dataclass(frozen=True, slots=True)
class Elementwise:
    op: Op


@dataclass(frozen=True, slots=True)
class Cast:
    """The nearest value in the node's dtype."""


@dataclass(frozen=True, slots=True)
class Bitcast:
    """The same bits, read as the node's dtype."""


# Views: index arithmetic, with no data moved


@dataclass(frozen=True, slots=True)
class Reshape:
    """The same elements in row-major order."""


@dataclass(frozen=True, slots=True)
class Permute:
    axes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Broadcast:
    """Axes of size one are repeated. The rank stays."""


@dataclass(frozen=True, slots=True)
class Slice:
    """Element `i` along an axis is the input's element `start + i * step`."""

    starts: Shape
    steps: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Windows:
    """One axis becomes two. Element `(i, j)` there is the input's `i * step + j * dilation`."""

    axis: int
    step: int
    dilation: int


# Moving elements


@dataclass(frozen=True, slots=True)
class Concat:
    axis: int


@dataclass(frozen=True, slots=True)
class Gather:
    """`source[indices]` for inputs `(source, *indices)`: one index for each leading axis."""

    is_in_place: bool = False  # it is inlined like a view. Only `fusion/batch_gather.py` sets it


@dataclass(frozen=True, slots=True)
class Update:
    """For inputs `(base, values)`, the base with this slice of it replaced."""

    starts: Shape
    steps: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Scatter:
    """For inputs `(base, values, *indices)`, the base with `values` combined into `base[indices]`.

    The indices are vectors and apply in order. `Op.COPY` replaces, so the last of a repeat wins.
    """

    op: Op


@dataclass(frozen=True, slots=True)
class Transfer:
    """The same value on the node's device. Before fusion, it becomes a host step on each side."""


# Combining elements. Halves accumulate in float32 and are rounded once.


@dataclass(frozen=True, slots=True)
class Reduce:
    """Combine along one axis, which is left with size one."""

    op: Op
    axis: int


@dataclass(frozen=True, slots=True)
class Scan:
    """Each element combined with all those before it along one axis."""

    op: Op
    axis: int


@dataclass(frozen=True, slots=True)
class Sort:
    """The positions that put one axis in ascending order. It is stable, and NaN comes last."""

    axis: int


@dataclass(frozen=True, slots=True)
class Merge:
    """One pass of a sort, which only fusion makes. Its inputs are matrices `(keys, payload)`.

    The keys of each row are integers, in sorted runs of `width`. The result is the payload, in
    the order that merging this many `runs` at a time gives the keys.
    """

    width: int
    runs: int


@dataclass(frozen=True, slots=True)
class Draw:
    """Sampling: a column for each row of `scores`, or -1 where the row's maximum is not finite.

    The inputs are float32 matrices `(scores, settings)`. A row's settings are, in order:

    scale    a column's weight is `exp(score * scale)`
    top_k    keep the scores that reach the k-th largest
    top_p    of those, keep the fewest that have this share of the weight, largest and first first
    margin   of those, keep the scores that are within this of the maximum
    uniform  take the column at which their running weight reaches this share of its total. It runs
             from the largest score down if `top_p < 1`, and else from left to right

    Fusion adds a third input, with the maximum of each `chunk` columns.
    """

    chunk: int = 0


@dataclass(frozen=True, slots=True)
class Fold:
    """The reverse of `Windows`: two axes become one, and what overlaps is added."""

    axis: int
    step: int
    dilation: int


@dataclass(frozen=True, slots=True)
class Geometry:
    """How a filter slides over an image, with one entry for each spatial axis.

    Images are (batch, channels, *space), and weights (outputs, channels // groups, *filter).
    """

    steps: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # zeros before and after
    dilations: tuple[int, ...]
    groups: int


@dataclass(frozen=True, slots=True)
class Conv:
    """For inputs `(image, weights)`, their cross-correlation: the result."""

    geometry: Geometry


@dataclass(frozen=True, slots=True)
class ConvImage:
    """For inputs `(result, weights)`, the transpose of `Conv` in its image."""

    geometry: Geometry


@dataclass(frozen=True, slots=True)
class ConvWeights:
    """For inputs `(image, result)`, the transpose of `Conv` in its weights."""

    geometry: Geometry


@dataclass(frozen=True, slots=True)
class Contract:
    """Matrix products: (batch, m, k) with (batch, k, n) gives (batch, m, n)."""


@dataclass(frozen=True, slots=True)
class Attention:
    """`softmax(q @ k.T * scale + bias) @ v` for inputs `(q, k, v)` or `(q, k, v, bias)`.

    Each has the axes (batch, head, position, feature), and consecutive heads of `q` may share one
    of `k` and `v`. With a `diagonal`, query `i` sees only the keys up to `i + diagonal`.
    Beside 16-bit floats, the bias may be float32. A boolean mask may follow the bias. Where it is
    false, the score is the bias alone.

    If it `is_bounded`, two int32 columns come next: each query sees the keys from its `first` up
    to but without its `stop`. What lies outside the bounds of all of a head's queries may be NaN.

    With `dropout` on the weights, the last two inputs are the seeds of `graph/dropout.py`: one for
    each query as a column, and one for each key as a row.
    """

    scale: float
    diagonal: Size | None
    zeroes_masked_rows: bool = True  # a row of -inf gives zeros, or else NaN as in a plain softmax
    dropout: float = 0.0
    is_bounded: bool = False
    softcap: float = 0.0  # if set, a score is `softcap * tanh(score / softcap)` before the bias

    def unpacked(self, inputs: Sequence[T]) -> tuple[tuple[T, ...], tuple[T, ...], tuple[T, ...]]:
        """The inputs before the bounds, the bounds, and dropout's seeds."""
        seeds = len(inputs) - (2 if self.dropout else 0)
        bounds = seeds - (2 if self.is_bounded else 0)
        return tuple(inputs[:bounds]), tuple(inputs[bounds:seeds]), tuple(inputs[seeds:])


@dataclass(frozen=True, slots=True)
class AttentionGradient:
    """For inputs `(result, its gradient, q, k, v, ...)`, the gradient of one of the latter."""

    attention: Attention
    operand: int  # 0 to 3, for `q`, `k`, `v` and the bias


@dataclass(frozen=True, slots=True)
class Attend:
    """One part of a fused attention kernel, which only fusion makes. See `fusion/attention.py`."""

    attention: Attention
    part: str
    kernel: str = ""  # parts share a kernel if this and their inputs are the same


View = Reshape | Permute | Broadcast | Slice | Windows
Fill = Scalar | Parameter | Constant
Operation = (
    Data
    | Input
    | Fill
    | Arange
    | Elementwise
    | Cast
    | Bitcast
    | View
    | Concat
    | Gather
    | Update
    | Scatter
    | Transfer
    | Reduce
    | Scan
    | Sort
    | Merge
    | Draw
    | Fold
    | Conv
    | ConvImage
    | ConvWeights
    | Contract
    | Attention
    | Custom
    | AttentionGradient
    | Attend
)


class Node:
    """A value. What it stands for never changes, though its data may replace its recipe."""

    __slots__ = (
        "__weakref__",
        "depth",
        "device",
        "dtype",
        "holder",
        "inputs",
        "op",
        "origin",
        "reads_shared",
        "shape",
    )

    def __init__(
        self, op: Operation, inputs: tuple[Node, ...], shape: Shape, dtype: DType, device: str
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.holder: Any = None  # a weak reference to the tensor that names this value, if any
        self.origin = ""  # the user's line that made it, noted only under jit
        depth = 0  # the longest chain of operations that have yet to run
        reads_shared = False  # it is, or is made from, memory that another library can write
        for source in inputs:
            if source.reads_shared:
                reads_shared = True
            if source.depth >= depth:
                depth = source.depth + 1
        self.depth: int = depth
        self.reads_shared: bool = reads_shared

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> int:
        return most_bytes(self.shape, self.dtype)

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        if inputs == self.inputs:
            return self
        node = Node(self.op, inputs, self.shape, self.dtype, self.device)
        node.origin = self.origin
        return node

    def replace_with_data(self, buffer: Any) -> None:
        """Keep the computed data, and let go of everything that it was computed from."""
        self.op, self.inputs, self.depth, self.reads_shared = Data(buffer), (), 0, False

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


@dataclass(frozen=True)
class Graph:
    """A computation from `Input` and `Parameter` nodes, with no data in it."""

    outputs: tuple[Node, ...]
    state: Mapping[int, int]  # for some outputs, the input that each overwrites
    parameters: tuple[DType, ...] = ()


def host_step_of(node: Node) -> HostStep | None:
    op = node.op
    return op.kernel if isinstance(op, Custom) and isinstance(op.kernel, HostStep) else None
