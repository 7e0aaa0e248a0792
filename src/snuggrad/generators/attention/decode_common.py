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
from snuggrad.fusion.attention import has_few_queries
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.generators.attention.operands import (
    Parts,
    at_least,
    is_backward,
)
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
    """Whether each group of that many heads reads the same keys, as in grouped-query attention."""
    anchor = kernel.anchor_as(Attention)
    runs, own = exact_quotient(anchor.batch.extent, heads), counter("own", heads)
    if runs is None:
        return False
    place = {anchor.batch: counter("run", runs) * heads + own}
    loads = kernel.loads(dict(anchor.operands)["key"])
    return not any(own in variables(substitute(load.offset, place)) for load in loads)


def key_range(parts: Parts, split: Size, last_query: Size) -> tuple[Size, Size]:
    """The keys of one split (Flash-Decoding). Splits divide the keys that are not masked."""
    seen, splits = at_least(parts.keys_seen(last_query), 0), length_of(parts.anchor.split)
    return split * seen // splits, (split + 1) * seen // splits


def dot(code: Builder, lefts: list[Value], rights: list[Value]) -> Value:
    total = code.multiply(lefts[0], rights[0])
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total = code.multiply_add(left, right, total)
    return total
