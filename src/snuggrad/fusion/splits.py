"""Long sums in two steps: split-K for products, and the same for reductions."""

from __future__ import annotations

from snuggrad.core.decisions import Site
from snuggrad.core.index import Size, ceil_divide, high
from snuggrad.core.operators import Op, identity
from snuggrad.core.shapes import product, with_size
from snuggrad.core.target import Target
from snuggrad.fusion.im2col import ALIGNED, RUN
from snuggrad.fusion.layout import (
    MAX_CLUSTER,
    copied_source,
    is_plain_factor,
    product_site,
    product_time,
    streams_weights,
    uses_tensor_cores,
)
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node

SHORTEST_PART = 256  # that autotuning tries
LONGEST_COLUMN = 1 << 16  # that is summed in one step, since rounding errors pile up


def split_k(node: Node, target: Target) -> Node:
    """Split-K: make a GEMM with a small result and a long K into a batch, and sum that batch."""
    (batch, m, n), k = node.shape, node.inputs[0].shape[2]
    tiles = high(batch) * -(-high(m) // 128) * -(-high(n) // 128)
    most = 0 if target.capabilities.uses_thread_pool else target.cores // tiles
    most = min(most, high(k) // _shortest_part(node, target))
    if streams_weights(node, target):
        most //= MAX_CLUSTER  # its kernel splits K within a cluster
    longest = min(high(k) // SHORTEST_PART, 8 * target.cores // tiles)
    if target.decisions and (most > 1 or longest > 2) and all(map(is_plain_factor, node.inputs)):
        most = max(most, 1)
        options = (x for x in (2 * most, most // 2, 1, 4 * most) if x <= longest)
        idle = -(tiles * most) % target.cores / (tiles * most)  # in the last wave
        site, stake = product_site("SplitK", node), product_time(node, target) * (0.1 + idle / 2)
        most = min(target.decisions.decide(site, most, stake, options), max(most, longest))
    return node if most < 2 else _in_at_most(most, node, target)


def _shortest_part(node: Node, target: Target) -> int:
    """Without tensor cores, even short parts repay the kernel that sums them."""
    left = node.inputs[0]
    has_tensor_cores = target.has_mma_for(left.dtype) or target.uses_tf32
    is_plain = not (has_tensor_cores or target.capabilities.has_simd_registers)
    is_worth_it = high(left.shape[2]) >= 512 and all(map(is_plain_factor, node.inputs))
    return 128 if is_plain and is_worth_it else 1024


def _in_at_most(most: int, node: Node, target: Target) -> Node:
    (batch, m, n), k = node.shape, node.inputs[0].shape[2]
    uses_copies = uses_tensor_cores(node, target)
    fetched = [x for x in (0, 1) if uses_copies and copied_source(node.inputs[x], target)]
    splits = [
        (p, k // p) for unit in (RUN, ALIGNED) for p in range(most, 1, -1) if k % (p * unit) == 0
    ]
    if target.has_wgmma and len(fetched) == 2:  # TMA pads for nothing
        splits.insert(0, (most, ceil_divide(k, most * RUN) * RUN))
    for parts, each in splits[:2]:
        sides = _in_parts(node, parts, each)
        # Idle cores cost less than operands that cp.async and TMA cannot fetch.
        if all(_is_fetched_alike(node.inputs[x], sides[x], target) for x in fetched):
            partial = build.derive(
                node.op, sides, (sides[0].shape[0], m, n), node.dtype.computed_as
            )
            total = build.reduce(Op.ADD, build.reshape(partial, (batch, parts, m, n)), [1])
            return build.reshape(build.cast(total, node.dtype), node.shape)
    return node


def _in_parts(node: Node, parts: int, each: Size) -> tuple[Node, Node]:
    (left, right), (batch, m, n) = node.inputs, node.shape
    padding, count = parts * each - left.shape[2], product((batch, parts))
    left, right = build.pad(left, 2, 0, padding, 0), build.pad(right, 1, 0, padding, 0)
    left = build.permute(build.reshape(left, (batch, m, parts, each)), (0, 2, 1, 3))
    return build.reshape(left, (count, m, each)), build.reshape(right, (count, each, n))


def _is_fetched_alike(whole: Node, parts: Node, target: Target) -> bool:
    """Whether `parts` need no copy that `whole` does not."""
    return copied_source(parts, target) is copied_source(whole, target)


def split_reduction(node: Node, target: Target) -> Node:
    """Reduce in two steps where one would leave cores idle, or let rounding errors pile up."""
    if not isinstance(node.op, ops.Reduce):
        return node
    (x,), op, axis = node.inputs, node.op.op, node.op.axis
    length, chunk = x.shape[axis], _chunk(x, axis, target)
    if chunk is None:
        return node
    chunks = ceil_divide(length, chunk)
    padded = build.pad(x, axis, 0, chunks * chunk - length, identity(op, x.dtype))
    parts = build.reshape(padded, with_size(x.shape, axis, chunks, chunk))
    total = build.reduce(op, build.reduce(op, parts, [axis + 1]), [axis])
    return build.reshape(total, node.shape)


def _chunk(x: Node, axis: int, target: Target) -> int | None:
    """How much of `axis` the first step should take, or None if one step is best."""
    outer, length, inner = (
        high(product(x.shape[a:b])) for a, b in ((0, axis), (axis, axis + 1), (axis + 1, None))
    )
    chunk = _default_chunk(outer, length, inner, target)
    if not target.decisions or inner == 1 or length < 2 * SHORTEST_PART:
        return chunk
    default, fewest = -(-length // (chunk or length)), -(-length // LONGEST_COLUMN)
    options = (4 * default, default // 4, 1) if chunk else (length // SHORTEST_PART, 2)
    site = Site("SplitReduction", x.dtype.name, (outer, length, inner))
    allowed = (n for n in options if fewest <= n <= length // 16)
    parts = target.decisions.decide(site, default, x.nbytes / 2, allowed)
    if parts == default or not fewest <= parts <= length:
        return chunk
    return None if parts == 1 else -(-length // parts)


def _default_chunk(outer: int, length: int, inner: int, target: Target) -> int | None:
    balanced = 1 << (length.bit_length() + 1) // 2
    if inner == 1:
        return (
            max(balanced, 4096) if length > 1 << (16 if outer < 2 * target.cores else 20) else None
        )
    few = (64 if length > 1 << 12 else 8 if length >= 1 << 11 else 0) * target.cores  # columns
    if length > LONGEST_COLUMN or (
        outer * inner < few and not target.capabilities.uses_thread_pool
    ):
        return max(balanced, 256)
    # A CPU reads one contiguous range far faster than strided ones, so its threads split the
    # reduced axis and not the columns.
    pieces = min(2 * target.cores // outer, length // 16, length * inner >> 16)
    if not target.capabilities.has_private_cache or target.cores == 1 or pieces < 2:
        return None
    return -(-length // next((n for n in range(pieces, 2 * pieces) if length % n == 0), pieces))
