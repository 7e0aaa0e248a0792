"""Recognises a paged KV cache: keys and values that are gathered from a pool, a page at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from snuggrad.core.index import (
    Division,
    Size,
    Var,
    counter,
    divide,
    high,
    substitute,
    terms_of,
    variables,
)
from snuggrad.core.shapes import flatten, product
from snuggrad.fusion.layout import behind_views, runs_along
from snuggrad.graph import node as ops
from snuggrad.graph.custom import Custom
from snuggrad.graph.node import Node

MIN_PAGE = 4  # keys
_STORED = ops.Input | ops.Update | ops.Scatter | Custom


def page_lookup(matrices: Node) -> tuple[Node, ...]:
    """The gather and the casts behind the views of `matrices`, if one index serves a page of rows.

    Attention then reads the pool in place. For any other matrices, there are none.
    """
    node, casts = _behind_casts(matrices)
    if not isinstance(node.op, ops.Gather):
        return ()
    source, more_casts = _behind_casts(node.inputs[0])
    if not isinstance(source.op, _STORED):  # or it would be computed anew for every use
        return ()
    axes = [counter(f"axis{n}", size) for n, size in enumerate(matrices.shape)]
    _, offset = behind_views(matrices, flatten(axes, matrices.shape), casts_too=True)
    pool, *indices = node.inputs
    entry, rest = divide(offset, product(pool.shape[len(indices) :]))
    is_paged = (
        axes[-1] not in variables(entry)
        and page_size([entry], axes[-2]) >= MIN_PAGE
        and runs_along(behind_views(pool, rest, casts_too=True)[1], axes[-1])
    )
    return (node, *casts, *more_casts) if is_paged else ()


def _behind_casts(node: Node) -> tuple[Node, list[Node]]:
    """The first node that is neither a view nor a cast, and the casts on the way there."""
    casts = []
    while isinstance(node.op, ops.View | ops.Cast):
        casts += [node] if isinstance(node.op, ops.Cast) else []
        node = node.inputs[0]
    return node, casts


def page_size(indices: Iterable[Size], key: Var) -> int:
    """The length of the aligned runs of keys over which none of the `indices` changes."""
    varying = [x for x in indices if key in variables(x)]
    if not varying:
        return max(high(key.extent), MIN_PAGE)
    for size in sorted({n for x in varying for n in _divisors(x)}, reverse=True):
        step = counter("step", size)
        place = {key: counter("page", key.high // size + 1) * size + step}
        if not any(step in variables(substitute(x, place)) for x in varying):
            return size
    return 1


def _divisors(index: Size) -> Iterator[int]:
    for atoms, _ in terms_of(index):
        for atom in atoms:
            if isinstance(atom, Division):
                yield from [atom.divisor] if isinstance(atom.divisor, int) else []
                yield from _divisors(atom.numerator)
