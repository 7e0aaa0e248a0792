"""Weight pre-packing: the layout in which a CPU's GEMM reads a constant right operand in place.

A matrix of (K, columns) is padded to whole panels and stored as (panels, K, width). The graph sees
an ordinary view of that: the first two axes swapped, the last two merged, the padding cut off. Any
kernel can read the view, and the GEMM finds from its strides that it is packed. For a product of
bytes, each element of that layout is a word: four neighbours along K.
"""

from __future__ import annotations

from snuggrad.core.dtypes import DType, int8, int32, uint8
from snuggrad.core.target import Target
from snuggrad.graph.node import Cast, Node, View

WORD = 4  # bytes
BLOCK_PANEL = 16  # columns of block-scaled weights whose words are interleaved, on every processor


def bytes_behind(x: Node) -> Node | None:
    """`x` in the 8-bit integers that it was widened from, if it is a view of such a conversion."""
    if isinstance(x.op, Cast):
        is_widened = x.dtype is int32 and x.inputs[0].dtype in (int8, uint8)
        return x.inputs[0] if is_widened else None
    if isinstance(x.op, View) and x.dtype is int32 and (source := bytes_behind(x.inputs[0])):
        return Node(x.op, (source,), x.shape, source.dtype, x.device)
    return None


def sum_lanes(columns: int, dtype: DType, target: Target) -> int:
    """The accumulators in one vector register. Few columns take only half of a wide one."""
    itemsize = max(dtype.itemsize, 4)
    return min(target.vector_bytes, 32 if columns * itemsize <= 32 else 64) // itemsize


def tile_rows(vectors: int, target: Target) -> int:
    """The most rows of a register tile that leave registers for the operands of one step."""
    others = vectors + (1 if target.has_fma else 2)  # without FMA, a product takes one too
    return min((target.vector_registers - others) // vectors, 12)


def is_sse(target: Target) -> bool:
    """x86 before AVX. A broadcast takes two instructions, and an unrolled tile spills."""
    return target.vector_bytes == 16 and not target.has_fma


def panel_width(columns: int, dtype: DType, target: Target) -> int | None:
    """The columns in a panel, which are those of the register tile. None without SIMD registers."""
    if not target.capabilities.has_simd_registers:
        return None
    lanes = sum_lanes(columns, dtype, target)

    def cost(vectors: int) -> float:
        """Multiply-adds for each row, with the padding, and a little for each load."""
        rows = tile_rows(vectors, target)
        loads = rows * (2 if is_sse(target) else 1) + vectors
        return -(-columns // (vectors * lanes)) * (vectors + loads / rows / 4)

    widest = 4 if target.vector_registers > 16 or is_sse(target) else 2
    return lanes * min(range(1, widest + 1), key=cost)
