"""What the families for decode attention share, where there is one query or a few.

They read the KV cache in place, and a vector holds adjacent features.
"""

from __future__ import annotations

from snuggrad.core.index import (
    Size,
    counter,
    exact_quotient,
    substitute,
    variables,
)
from snuggrad.fusion.attention import BOUNDS, has_few_queries
from snuggrad.fusion.kernel import Attention, Kernel, indices_of
from snuggrad.generators.attention.bounds import Range, as_range, bounds_of
from snuggrad.generators.attention.operands import (
    Parts,
    at_least,
    is_backward,
)
from snuggrad.generators.attention.pages import CACHED
from snuggrad.generators.config import (
    length_of,
)
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value


def is_decoding(kernel: Kernel) -> bool:
    anchor = kernel.anchor
    return (
        isinstance(anchor, Attention)
        and not (is_backward(kernel) or anchor.dropout)
        and has_few_queries(anchor.query.extent)
    )


def shares_keys(kernel: Kernel, heads: int) -> bool:
    """Whether each group of that many heads sees the same keys and values (grouped-query)."""
    anchor = kernel.anchor_as(Attention)
    runs, own = exact_quotient(anchor.batch.extent, heads), counter("own", heads)
    if runs is None:
        return False
    place = {anchor.batch: counter("run", runs) * heads + own}
    shared = (ref for name, ref in anchor.operands if name in (*CACHED, *BOUNDS))
    indices = (x for ref in kernel.needed_by(*shared) for x in indices_of(kernel.values[ref]))
    return not any(own in variables(substitute(x, place)) for x in indices)


def key_range(parts: Parts, batch: Size, query: Size, split: Size) -> Range:
    """The keys of one split (Flash-Decoding). Splits divide the keys that the query sees."""
    seen, splits = Range(0, parts.keys_seen(query)), length_of(parts.anchor.split)
    if parts.is_bounded:
        own = as_range(parts.code, bounds_of(parts, batch, query), parts.anchor.key.extent)
        seen = own.cut_to(0, seen.stop)
    count = at_least(seen.stop - seen.first, 0)
    return Range(*(seen.first + n * count // splits for n in (split, split + 1)))


def dot(code: Builder, lefts: list[Value], rights: list[Value]) -> Value:
    total = code.multiply(lefts[0], rights[0])
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total = code.multiply_add(left, right, total)
    return total
