"""FlashAttention: attention and its gradients as fused kernels, which never materialise scores.

An `Attend` node is one part of a kernel. Its inputs are batches of matrices, one for each head:

    kernel     parts                        inputs
    forward    result, and its statistics   query, key, value[, bias[, mask]]
    query      query                        query, key, value, gradient, statistics, delta[, ...]
    keys       key, value                   the same
    backward   query, key, value            the same
    bias       bias                         the same
    gated      bias                         the same, and a gate

The parts after the first row are the gradients of those inputs. `delta` is the sum over the
features of the result times its gradient. The statistics of the online softmax let the backward
pass recompute each query's weights: `row_max` is its largest score, and `inverse_sum` is one over
the softmax's denominator, or zero if every key is masked. Where tensor cores take 16-bit floats
with no bias, there is only `logsumexp`, in base 2. So too with a bias of 0 and -inf, which they get
as booleans. The bounds `first` and `stop` may follow. With dropout, the inputs end in `query_seed`
and `key_seed`, from which each kernel computes the mask.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence

from snuggrad.core.dtypes import DType, bool_, float32
from snuggrad.core.index import Size, counter, divide, high, low, stride_along
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, flatten
from snuggrad.core.target import Target
from snuggrad.fusion import kernel as ir
from snuggrad.fusion.kernel import Call
from snuggrad.fusion.layout import ALIGNED, behind_views, with_rows_contiguous
from snuggrad.fusion.lower import Body
from snuggrad.fusion.paging import page_lookup
from snuggrad.graph import build
from snuggrad.graph.attention_gradient import attention_gradients
from snuggrad.graph.decompose import decompose_attention, slice_along
from snuggrad.graph.formula import Term, apply, where, widened
from snuggrad.graph.node import Attend, Attention, AttentionGradient, Fill, Node
from snuggrad.graph.patterns.key_ranges import where_seen
from snuggrad.graph.simplify import unbroadcast

MAX_FEATURES = 256
BOUNDS = "first", "stop"
BIAS = 3  # its number among the operands
_MATRICES = ("query", "key", "value", "gradient")
_STATISTICS = ("logsumexp", "row_max", "inverse_sum", "delta")  # one for each query


def lower_attention(node: Node, target: Target) -> Node:
    if isinstance(node.op, AttentionGradient):
        return _lower_gradient(node, node.op, target)
    assert isinstance(node.op, Attention)
    if not can_fuse(node.inputs, target):
        return decompose_attention(node)
    inputs = _by_head(node.op, node.inputs, target)
    if not node.op.dropout and (splits := _splits(node.inputs, target)) > 1:
        return _shaped_like(node, _merged_splits(node.op, inputs, splits))
    op, beside = Attend(node.op, "result", "forward"), _heads_side_by_side(node.inputs)
    return _shaped_like(node, _matrices(op, inputs, inputs[0].shape, node.dtype, beside))


def _gradient_inputs(node: Node, attention: Attention, target: Target) -> tuple[Node, ...]:
    """What the backward kernels read, for an `AttentionGradient`."""
    result, gradient, *given = node.inputs
    query, key, value, *rest = inputs = _by_head(attention, given, target)
    bias = attention.unpacked(rest)[0]
    delta = (widened(result) * widened(gradient)).reduce(Op.ADD, 3).node
    gradient = _padded(
        build.reshape(gradient, (*query.shape[:2], gradient.shape[3])), query.shape[2]
    )
    gradient = with_rows_contiguous(gradient) if _is_copied(given, target) else gradient
    is_folded = _can_fold(attention, given, target) and all(x.dtype is bool_ for x in bias[:1])
    names = ("logsumexp",) if is_folded else ("row_max", "inverse_sum")
    statistics = [_forward(attention, name, inputs, splits=1) for name in names]
    delta = build.reshape(delta, statistics[0].shape)
    return query, key, value, gradient, *statistics, delta, *rest


def bias_gradient(
    node: Node, matrices: Size, dtype: DType, target: Target, gate: Node | None = None
) -> Node:
    """An `AttentionGradient` of the bias, in which head `n` adds to matrix `n % matrices`.

    A `gate` has an element for each score. Where it is false, nothing is added.
    """
    assert isinstance(node.op, AttentionGradient)
    inputs = _gradient_inputs(node, node.op.attention, target)
    if gate:
        inputs += (build.reshape(gate, (inputs[0].shape[0], *node.shape[2:])),)
    op = Attend(node.op.attention, "bias", "gated" if gate else "bias")
    return build.derive(op, inputs, (matrices, *node.shape[2:]), dtype)


def _lower_gradient(node: Node, of: AttentionGradient, target: Target) -> Node:
    attention, operand, (result, gradient, *given) = of.attention, of.operand, node.inputs
    if not can_fuse(given, target):
        return attention_gradients(attention, gradient, result, tuple(given))[operand]
    if operand == BIAS:
        heads = node.shape[0] * node.shape[1]
        return build.reshape(bias_gradient(node, heads, node.dtype, target), node.shape)
    operands = _gradient_inputs(node, attention, target)
    kernel = (
        "backward" if _takes_whole_heads(operands[1], target) else "keys" if operand else "query"
    )
    op, shape = Attend(attention, _MATRICES[operand], kernel), operands[operand].shape
    batch, heads = node.shape[:2]
    if (group_size := given[0].shape[1] // heads) == 1:
        beside = _heads_side_by_side(given)
        return _shaped_like(node, _matrices(op, operands, shape, node.dtype, beside))
    # Each head that shares these keys adds to their gradient.
    each = build.derive(op, operands, shape, float32)
    total = build.reduce(Op.ADD, build.reshape(each, (batch * heads, group_size, *shape[1:])), [1])
    return _shaped_like(node, build.reshape(total, (batch * heads, *shape[1:])))


def has_few_queries(queries: Size) -> bool:
    """Whether this is decoding, where queries are better taken one at a time than as a matrix."""
    return high(queries) <= 8


def max_cluster_size(target: Target) -> int:
    """Work-groups that can split a query's keys, and merge their results within one kernel."""
    return 8 if target.has_wgmma else 1


def can_fuse(inputs: Sequence[Node], target: Target) -> bool:
    query, key, value = inputs[:3]
    features = key.shape[3], value.shape[3]
    width = max(map(high, features))
    return (
        query.dtype.computed_as is float32
        and all(high(x.size) for x in inputs)
        and all(isinstance(size, int) for size in (*features, query.shape[1], key.shape[1]))
        and width <= MAX_FEATURES
        and (target.capabilities.uses_thread_pool or target.max_threads >= 64)
        and target.local_bytes
        >= (2 << 20 if target.capabilities.uses_thread_pool else 128 * (width + 64))
    )


def _is_copied(inputs: Sequence[Node], target: Target) -> bool:
    """Whether tensor cores will read the matrices, through copies that need contiguous rows."""
    query, key, value = inputs[:3]
    return (
        target.has_mma_for(query.dtype)
        and (target.has_wgmma or all(isinstance(size, int) for size in (*query.shape, *key.shape)))
        and max(high(key.shape[3]), high(value.shape[3])) % ALIGNED == 0
        and min(high(query.shape[2]), high(key.shape[2])) >= 16
    )


def _takes_whole_heads(key: Node, target: Target) -> bool:
    """One task for all three gradients does five products where two kernels do seven.

    It needs enough heads for the cores, and room for the sums of all of a head's keys.
    """
    heads, keys, features = map(high, key.shape)
    return (
        target.capabilities.uses_thread_pool
        and 5 * -(-heads // target.cores) * target.cores <= 7 * heads
        and 8 * keys * (features + 15) <= 0.7 * target.local_bytes
    )


def _splits(inputs: Sequence[Node], target: Target) -> int:
    """Into how many splits to cut the keys (Flash-Decoding), where few queries leave cores idle."""
    (batch, heads, queries, _), (_, key_heads, keys, _) = (map(high, x.shape) for x in inputs[:2])
    nbytes = keys * sum(high(x.shape[3]) * x.dtype.itemsize for x in inputs[1:3])
    # Merging the splits takes another kernel, which only pays if each core has much to read.
    cluster = max_cluster_size(target)
    fills_cores = cluster > 1 and batch * heads * queries * cluster >= target.cores
    if not has_few_queries(queries) or nbytes <= cluster * (512 if fills_cores else 256) << 10:
        return 1
    if target.capabilities.uses_thread_pool:
        return max(min(target.cores // (batch * heads), nbytes >> 16), 1)
    groups = batch * queries * max(key_heads, heads // 4)  # each takes up to four heads
    if groups * cluster >= 2 * target.cores:
        return 1
    return max(min(2 * target.cores // groups, nbytes >> 16, 32), 1)


def _merged_splits(attention: Attention, inputs: Sequence[Node], splits: int) -> Node:
    heads, queries, features = inputs[0].shape

    def pieces(part: str) -> Term:
        node = _forward(attention, part, inputs, splits)
        node = build.reshape(node, (heads, splits, queries, node.shape[2]))
        # With the same shape, all three reductions share a kernel.
        return Term(build.broadcast(node, (heads, splits, queries, features)))

    results, row_max, inverse_sum = map(pieces, ("result", "row_max", "inverse_sum"))
    weights = where(
        inverse_sum.equals(0),
        0,
        apply(Op.EXP, row_max - row_max.reduce(Op.MAXIMUM, 1)) / inverse_sum,
    )
    total = weights.reduce(Op.ADD, 1)
    total = where(total.equals(0), 1, total) if attention.zeroes_masked_rows else total
    result = (results * weights).reduce(Op.ADD, 1) / total
    return build.reshape(result.node, inputs[0].shape)


def _can_fold(attention: Attention, inputs: Sequence[Node], target: Target) -> bool:
    """Whether the scale can be folded into the exponent, unless there is a bias of numbers."""
    query = inputs[0]
    is_plain = attention.scale > 0 and not attention.softcap and not has_few_queries(query.shape[2])
    return target.has_mma_for(query.dtype) and is_plain


def _by_head(attention: Attention, inputs: Sequence[Node], target: Target) -> list[Node]:
    has_bias_alone = len(attention.unpacked(inputs)[0]) == BIAS + 1
    is_foldable = has_bias_alone and _can_fold(attention, inputs, target)
    if is_foldable and attention.zeroes_masked_rows and (seen := where_seen(inputs[BIAS])):
        inputs = [*inputs[:BIAS], seen, *inputs[BIAS + 1 :]]
    # A bias that is the same for the whole batch is then stored once, and stays in the cache.
    inputs = [*inputs[:BIAS], *(build.broadcast(unbroadcast(x), x.shape) for x in inputs[BIAS:])]
    batch, heads = inputs[0].shape[:2]
    width = max(high(x.shape[3]) for x in inputs[:3])

    def matrices(x: Node) -> Node:
        own, matrix = x.shape[1], x.shape[2:]
        shared = build.broadcast(
            build.reshape(x, (batch, own, 1, *matrix)), (batch, own, heads // own, *matrix)
        )
        return build.reshape(shared, (batch * heads, *matrix))

    factors = [_padded(matrices(x), width) for x in inputs[:3]]
    if _is_copied(inputs, target):
        factors = [
            x if n and page_lookup(x) else with_rows_contiguous(x) for n, x in enumerate(factors)
        ]
    return [*factors, *map(matrices, inputs[3:])]


def _heads_side_by_side(inputs: Sequence[Node]) -> int:
    """How many heads to interleave in memory: all if the values are so, and otherwise one.

    A projection leaves its result as (position, head, feature), and the next one will want the
    same, so a result in that layout saves a copy.
    """
    query, _, value = inputs[:3]
    if page_lookup(value) and not has_few_queries(
        query.shape[2]
    ):  # a cache has a layout of its own
        return high(query.shape[1])
    axes = [counter(f"axis{n}", size) for n, size in enumerate(value.shape)]
    _, offset = behind_views(value, flatten(axes, value.shape), casts_too=True)
    head, position = (stride_along(offset, axis) or 0 for axis in axes[1:3])
    return high(query.shape[1]) if 0 < high(head) < low(position) else 1


def _matrices(op: Attend, inputs: Sequence[Node], shape: Shape, dtype: DType, beside: int) -> Node:
    """A part as a batch of matrices, of which `beside` are interleaved in memory."""
    heads, rows, features = shape
    part = build.derive(op, tuple(inputs), (heads // beside, rows, beside * features), dtype)
    by_head = build.reshape(part, (heads // beside, rows, beside, features))
    return build.reshape(build.permute(by_head, (0, 2, 1, 3)), shape)


def _padded(matrices: Node, width: Size) -> Node:
    """Kernels have one head size, so where that of the values differs, pad with zeros."""
    missing = width - matrices.shape[2]
    return build.pad(matrices, 2, 0, missing, 0) if missing else matrices


def _shaped_like(node: Node, matrices: Node) -> Node:
    wanted = slice_along(matrices, 2, 0, 1, node.shape[3])
    return build.reshape(build.cast(wanted, node.dtype), node.shape)


def _forward(attention: Attention, part: str, inputs: Sequence[Node], splits: int) -> Node:
    """A part in float32. A head's splits are stacked along the rows."""
    heads, queries, features = inputs[0].shape
    shape = heads, splits * queries, 1 if part in _STATISTICS else features
    return build.derive(Attend(attention, part, "forward"), tuple(inputs), shape, float32)


def _named_inputs(node: Node) -> dict[str, Node]:
    assert isinstance(node.op, Attend)
    names: tuple[str, ...] = _MATRICES[:3]
    count = len(node.inputs) - (node.op.kernel == "gated")
    inputs, bounds, seeds = node.op.attention.unpacked(node.inputs[:count])
    if node.op.kernel != "forward":  # `logsumexp` goes with no bias, or a boolean one
        is_folded = len(inputs) == 6 or inputs[6].dtype is bool_
        statistics = ("logsumexp",) if is_folded else ("row_max", "inverse_sum")
        names = (*_MATRICES, *statistics, "delta")
    named = dict(zip((*names, "bias", "mask"), inputs, strict=False))
    named |= dict(zip(BOUNDS, bounds, strict=False))
    named |= dict(zip(("query_seed", "key_seed"), seeds, strict=False))
    return named | dict(zip(("gate",), node.inputs[count:], strict=False))


def factors_of(node: Node) -> tuple[Node, ...]:
    """The inputs that tensor cores may read."""
    if not node.inputs[0].dtype.is_half or high(node.inputs[0].shape[1]) < 16:
        return ()
    named = _named_inputs(node).items()
    return tuple(x for name, x in named if name in _MATRICES and not _is_paged(name, x))


def _is_paged(name: str, x: Node) -> bool:
    return name in ("key", "value") and bool(page_lookup(x))


def inlined_in(node: Node) -> set[Node]:
    """What must not be materialised for this part: the gathers of a paged KV cache."""
    named = _named_inputs(node)
    return {x for name in ("key", "value") for x in page_lookup(named[name])}


def stored_for(node: Node) -> set[Node]:
    """The bounds must be materialised, so that the autotuner can give them realistic values."""
    named = _named_inputs(node)
    sources = (behind_views(named[x], 0)[0] for x in BOUNDS if x in named)
    return {x for x in sources if not isinstance(x.op, Fill)}


def _splits_of(node: Node) -> Size:
    assert isinstance(node.op, Attend)
    if node.op.part == "bias":
        return node.shape[0]
    return node.shape[1] // node.inputs[0].shape[1] if node.op.kernel == "forward" else 1


def kernel_of(node: Node) -> Hashable:
    """Equal for the parts that one kernel computes."""
    assert isinstance(node.op, Attend)
    return node.op.attention, node.op.kernel, node.inputs, _splits_of(node)


def attention_call(parts: Sequence[Node], materialized: Container[Node]) -> Call:
    first, body = parts[0], Body(materialized)
    assert isinstance(first.op, Attend)
    (heads, queries, features), keys = first.inputs[0].shape, first.inputs[1].shape[1]
    extents = heads, queries, keys, features, _splits_of(first)
    axes = map(counter, ("batch", "query", "key", "feature", "split"), extents)
    batch, query, key, feature, split = axes

    def offset(name: str, node: Node, below: Size = 0) -> Size:
        row = key if name in ("key", "value") else query
        if name == "key_seed":
            return flatten((batch, 0, key), node.shape)
        if name not in (*_MATRICES, "result"):
            column = key if name in ("bias", "mask", "gate") else 0
            return flatten((batch, below + row, column), node.shape)
        outer, beside = divide(batch + 0, node.shape[2] // features)
        return flatten((outer, below + row, beside * features + feature), node.shape)

    named = _named_inputs(first).items()
    operands = tuple((name, body.element(node, offset(name, node))) for name, node in named)
    results = {}
    for node in parts:
        assert isinstance(node.op, Attend)
        value = body.add(ir.Product(float32, node.op.part))
        value = body.add(ir.Convert(node.dtype, value)) if node.dtype.is_half else value
        if node.op.part == "bias":
            results[node] = flatten((split, query, key), node.shape), value
        else:
            results[node] = offset(node.op.part, node, below=split * queries), value
    of = first.op.attention
    is_merged = first.op.kernel == "forward" and split.extent != 1
    zeroes = of.zeroes_masked_rows or is_merged  # `_merged_splits` decides
    anchor = ir.Attention(
        batch,
        query,
        key,
        feature,
        split,
        of.scale,
        of.diagonal,
        operands,
        zeroes,
        of.dropout,
        of.softcap,
    )
    return body.to_call(anchor, results)
