"""Memory layouts of a GEMM's operands: strides, and alignment for tensor cores."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snuggrad.core.decisions import Site
from snuggrad.core.image import IN_IMAGES, image_for
from snuggrad.core.index import (
    Size,
    Var,
    ceil_divide,
    coefficients_of,
    counter,
    high,
    is_fixed,
    is_nonnegative,
    recombined,
    stride_along,
    substitute,
    terms_of,
    variables,
)
from snuggrad.core.operators import Op
from snuggrad.core.shapes import flatten
from snuggrad.core.target import Target
from snuggrad.fusion.batch_gather import reads_in_place
from snuggrad.fusion.block_scaled import dequantized_root
from snuggrad.fusion.im2col import ALIGNED as ALIGNED
from snuggrad.fusion.im2col import end_of, patches_of
from snuggrad.fusion.kernel import Conditions, Load
from snuggrad.fusion.lower import Body, view_offset
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.decompose import slice_along
from snuggrad.graph.node import Node
from snuggrad.graph.walk import rewrite, topological

MIN_SIDE = 32  # of a product that is worth tensor cores
FEW_ROWS = 64  # so few that a product's time is that of reading its weights
MIN_STREAMED = 256  # each side of such weights
MIN_TRANSPOSED = 32  # the side of a product whose operands autotuning may copy
MAX_CLUSTER = 8  # work-groups
MAX_FUSED_ROWS = 128  # one block of rows, so that a product dequantises each weight once
MAX_DEQUANTIZED = 1 << 28  # bytes. A vocabulary's matrix would raise a step's least budget.


@dataclass(frozen=True)
class Layout:
    """A strided batch of matrices whose rows or columns are contiguous, and 16-byte aligned."""

    start: int
    inner: Var  # the axis along a line
    pitch: Size  # from line to line: the leading dimension
    # Parts of the batch's number, each with its stride. A start that depends on symbols is one too,
    # so that a new position or a loop's step needs no new tensor map.
    batches: tuple[tuple[Size, Size], ...]
    spans: Mapping[Var, Span]  # of the two axes


class Span(NamedTuple):
    """Position `i` of an axis is `shift + i` of `size` stored ones. The rest is zero padding."""

    size: Size
    shift: Size = 0  # it depends on the batch, whose matrices then take consecutive ranges


def layout_of(offset: Size, first: Var, second: Var, valid: Conditions = ()) -> Layout | None:
    """The layout that `offset` describes for the matrix axes `first` and `second`, if it is one."""
    strides = {axis: stride_along(offset, axis) for axis in (first, second)}
    inner, outer = (first, second) if strides[first] == 1 else (second, first)
    if strides[inner] != 1 or (pitch := strides[outer]) is None or not _is_stride(pitch):
        return None
    if (spans := _spans(valid, first, second)) is None:
        return None
    offset -= inner + spans[inner].shift + (outer + spans[outer].shift) * pitch
    parts = coefficients_of(offset)
    fixed = parts.pop((), 0)
    start = dict(terms_of(fixed)).get((), 0)
    batches: list[tuple[Size, Size]] = [(atoms[0], stride) for atoms, stride in parts.items()]
    if fixed != start:
        unit = math.gcd(*(factor for _, factor in terms_of(fixed)))
        start, batches = 0, [*batches, (fixed // unit, unit)]
    is_plain = all(len(atoms) == 1 for atoms in parts) and all(
        _is_stride(stride) and is_nonnegative(part) and high(part) < 2**31
        for part, stride in batches
    )
    if not is_plain or len(batches) > 3 or start < 0 or start % ALIGNED:
        return None
    return Layout(start, inner, pitch, tuple(batches), spans)


def _spans(valid: Conditions, first: Var, second: Var) -> dict[Var, Span] | None:
    """None unless each of the conditions is the end of an axis."""
    spans = {}
    for condition in valid:
        axis, other = (first, second) if first in variables(condition) else (second, first)
        if axis in spans or other in variables(condition) or not (end := end_of(condition, axis)):
            return None
        spans[axis] = Span(*end)
    return {axis: spans.get(axis, Span(axis.extent)) for axis in (first, second)}


def _is_stride(size: Size) -> bool:
    return size != 0 and is_fixed(size) and is_nonnegative(size) and size % ALIGNED == 0


def runs_along(offset: Size, axis: Var) -> bool:
    """Whether `offset` is contiguous along `axis`, at least in runs of four."""
    run, step = counter("run", axis.high // 4 + 1), counter("step", 4)
    return stride_along(substitute(offset, {axis: run * 4 + step}), step) == 1


def behind_views(node: Node, offset: Size, casts_too: bool = False) -> tuple[Node, Size]:
    """The first node behind `node` that is not a view, and the offset of that element in it."""
    while isinstance(node.op, ops.View) or (casts_too and isinstance(node.op, ops.Cast)):
        if not isinstance(node.op, ops.Reshape | ops.Cast):
            offset = view_offset(node.op, node.inputs[0].shape, node.shape, offset)
        node = node.inputs[0]
    return node, offset


def is_contiguous_along(x: Node, axis: int) -> bool:
    """Whether the data behind the views of `x` is contiguous along `axis`."""
    _, offset, axes = _traced(x)
    return x.shape[axis] == 1 or runs_along(offset, axes[axis])


def contiguous_source(x: Node) -> Node:
    """The node behind the views of `x` if they only cut a range out of it, and otherwise `x`."""
    source, offset, axes = _traced(x)
    return source if isinstance(offset - flatten(axes, x.shape), int) else x


def _traced(matrices: Node) -> tuple[Node, Size, list[Var]]:
    axes = [counter(f"axis{n}", size) for n, size in enumerate(matrices.shape)]
    source, offset = behind_views(matrices, flatten(axes, matrices.shape))
    return source, recombined(offset), axes


def uses_tensor_cores(node: Node, target: Target) -> bool:
    if not (isinstance(node.op, ops.Contract) and target.has_mma_for(node.inputs[0].dtype)):
        return False
    sizes = (*node.shape, node.inputs[0].shape[2])
    if not (target.has_wgmma or all(isinstance(size, int) for size in sizes)):
        return False
    return min(map(high, sizes[1:])) >= MIN_SIDE or streams_weights(node, target)


def is_skinny(sizes: Sequence[Size]) -> bool:
    """Whether a product has a few rows, and a large matrix of fixed size."""
    batch, m, n, k = sizes
    is_large = all(isinstance(size, int) and size >= MIN_STREAMED for size in (n, k))
    return is_large and isinstance(batch, int) and 1 < high(m) <= FEW_ROWS


def streams_weights(node: Node, target: Target) -> bool:
    """Whether it is skinny, and TMA can fetch its matrix as the caller holds it."""
    left, right = node.inputs
    if not (target.has_wgmma and left.dtype.is_half and is_skinny([*node.shape, left.shape[2]])):
        return False
    source = copied_source(right, target)
    return bool(source and isinstance(source.op, ops.Input)) and is_contiguous_along(left, 2)


def fetched_factors(order: Sequence[Node], target: Target) -> Iterator[Node]:
    """The operands that tensor cores should fetch from memory, with cp.async or TMA.

    Packed weights are dequantised into a temporary only for many rows, which repay that. If two
    products still shared them, the temporary would live from the one to the other.
    """
    products = [x for x in order if isinstance(x.op, ops.Contract)]
    products = [x for x in products if target.has_mma_for(x.inputs[0].dtype)]
    packed = {x: dequantized_root(x.inputs[1]) for x in products}
    readers = Counter(packed.values())
    for node, weights in packed.items():
        if uses_tensor_cores(node, target):
            yield from node.inputs[: 1 if weights else 2]
        if weights and readers[weights] == 1 and high(node.shape[1]) > MAX_FUSED_ROWS:
            yield node.inputs[1]


def with_own_dequantization(outputs: list[Node], target: Target) -> list[Node]:
    """Products that share packed weights, as in training, each get a temporary of their own.

    It must be the last rewrite, since simplifying would join them again.
    """
    is_frugal = target.decisions and target.decisions.saves_memory
    if is_frugal or not target.capabilities.has_float16_mma:
        return outputs

    def cloned(x: Node) -> Node:
        return x.with_inputs((cloned(x.inputs[0]),)) if isinstance(x.op, ops.View) else copy.copy(x)

    def rule(node: Node) -> Node:
        if _packed_for_many_rows(node, target) not in shared:
            return node
        return node.with_inputs((node.inputs[0], cloned(node.inputs[1])))

    shared = shared_packed_weights(outputs, target)
    return rewrite(outputs, rule) if shared else outputs


def shared_packed_weights(outputs: Sequence[Node], target: Target) -> set[Node]:
    readers = Counter(_packed_for_many_rows(x, target) for x in topological(outputs))
    return {x for x, count in readers.items() if x and count > 1 and x.nbytes <= MAX_DEQUANTIZED}


def _packed_for_many_rows(node: Node, target: Target) -> Node | None:
    is_large = uses_tensor_cores(node, target) and high(node.shape[1]) > MAX_FUSED_ROWS
    return dequantized_root(node.inputs[1]) if is_large else None


def copied_source(matrices: Node, target: Target, may_mask: bool = True) -> Node | None:
    """The node to materialise so that cp.async or TMA can fetch `matrices`, if there is one.

    They must then have a `Layout`, or be `Patches`. Tensor cores take their operands only that way.
    With `may_mask`, padding at the end of an axis is left to TMA.
    """
    if reads_in_place(matrices):
        return None
    source, offset, axes = _traced(matrices)
    image, last = _behind_padding(source), (axes[-2], axes[-1])
    if target.has_wgmma and len(axes) == 3 and not isinstance(image.op, ops.Fill):
        body = Body(materialized={image})
        ref = body.element(matrices, flatten(axes, matrices.shape))
        load = list(body.values)[ref]
        if patches_of(load, *axes):
            return image
        is_padded = may_mask and image is not source
        if is_padded and isinstance(load, Load) and layout_of(load.offset, *last, load.valid):
            return image
    is_plain = not isinstance(source.op, ops.Parameter) and layout_of(offset, *last)
    return source if is_plain else None


def _behind_padding(node: Node) -> Node:
    while isinstance(node.op, ops.View | ops.Concat):
        inner = [x for x in node.inputs if not isinstance(x.op, ops.Fill)]
        if len(inner) != 1:
            break
        node = inner[0]
    return node


def with_layout(matrices: Node, target: Target) -> Node:
    """`matrices`, copied and padded if cp.async or TMA need that, unless they are broadcast."""
    source, offset, axes = _traced(matrices)
    is_kept = reads_in_place(matrices) or high(source.size) < high(matrices.size)
    if is_kept or copied_source(matrices, target):
        return matrices
    order = (0, 2, 1) if runs_along(offset, axes[1]) else (0, 1, 2)
    return build.permute(_copied(build.permute(matrices, order)), order)


def is_plain_factor(matrices: Node) -> bool:
    """Quantised and gathered matrices have families of their own, which read them as they lie."""
    return matrices.dtype.is_float and not (reads_in_place(matrices) or dequantized_root(matrices))


def product_site(family: str, node: Node, detail: str = "") -> Site:
    """A decision about a product goes by its sizes, and by how its operands lie."""
    orders = ("rows" if is_contiguous_along(x, 2) else "columns" for x in node.inputs)
    kind = " ".join([node.inputs[0].dtype.name, *orders, *detail.split()])
    return Site(family, kind, tuple(map(high, (*node.shape, node.inputs[0].shape[2]))))


def product_time(node: Node, target: Target) -> float:
    """In units of the time that memory takes to move one byte."""
    operations = 2 * high(node.size) * high(node.inputs[0].shape[2])
    return node.nbytes + operations / target.capabilities.operations_per_byte


def with_transposed_operands(node: Node, target: Target) -> Node:
    """Autotuning may copy an operand of a product in plain arithmetic into the other order."""
    if not target.decisions or min(map(high, node.shape[1:])) < MIN_TRANSPOSED:
        return node
    sides = list(node.inputs)
    for number, (name, x) in enumerate(zip(("left", "right"), node.inputs, strict=True)):
        is_whole = high(_traced(x)[0].size) >= high(x.size)
        if is_whole and is_plain_factor(x):
            site = product_site("TransposeOperand", node, name)
            if target.decisions.decide(site, False, product_time(node, target) / 16 - x.nbytes):
                order = (0, 2, 1) if is_contiguous_along(x, 2) else (0, 1, 2)
                sides[number] = build.permute(_copied(build.permute(x, order)), order)
    return node.with_inputs(tuple(sides))


def image_source(matrices: Node) -> Node | None:
    """The node behind a GEMM's operand that could be materialised in an OpenCL image."""
    source = _traced(matrices)[0]
    is_stored = not (isinstance(source.op, ops.Fill) or reads_in_place(source))
    return source if source.dtype in IN_IMAGES and is_stored else None


def with_image_source(matrices: Node, target: Target) -> Node:
    """`matrices`, copied if they are the caller's, and so in a buffer, and would fit an image."""
    source, offset, axes = _traced(matrices)
    if source.dtype not in IN_IMAGES or not isinstance(source.op, ops.Input):
        return matrices
    order = (0, 2, 1) if runs_along(offset, axes[1]) else (0, 1, 2)
    ordered, size = build.permute(matrices, order), high(matrices.size)
    columns = ordered.shape[2]
    if (
        not isinstance(columns, int)
        or size > high(source.size)
        or not image_for(size, columns, target, source.dtype)
    ):
        return matrices
    return build.permute(_copied(ordered), order)


def with_rows_contiguous(matrices: Node) -> Node:
    source, offset, axes = _traced(matrices)
    layout = None if isinstance(source.op, ops.Fill) else layout_of(offset, axes[1], axes[2])
    return matrices if layout and layout.inner is axes[2] else _copied(matrices)


def _copied(matrices: Node) -> Node:
    width = matrices.shape[2]
    padding = ceil_divide(width, ALIGNED) * ALIGNED - width
    padded = build.elementwise(Op.COPY, build.pad(matrices, 2, 0, padding, 0))
    return slice_along(padded, 2, 0, 1, width)
