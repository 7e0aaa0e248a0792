"""Which blocks a work-group of the GPU's attention can skip, since none of its rows sees them."""

from __future__ import annotations

from dataclasses import dataclass

from snuggrad.core.dtypes import int32
from snuggrad.core.index import Size, ceil_divide
from snuggrad.core.operators import Op
from snuggrad.generators.attention.bounds import Range, Span, bounds_of
from snuggrad.generators.attention.operands import Parts
from snuggrad.generators.gpu.group_reduce import GroupReducer
from snuggrad.loops.arithmetic import compute


@dataclass(frozen=True)
class Spans:
    """What the bounds say of a resident block. Each subgroup finds the same, with no barrier."""

    keys: Range  # outside it, keys and values may be NaN
    columns: Range  # the keys that a query block sees, or the queries that see a key block
    whole: Range | None  # the keys that every query of a query block sees


def spans_of_query_block(parts: Parts, batch: Size, top: Size, height: int) -> Spans:
    code, size = parts.code, min(parts.code.target.subgroup, height & -height)
    reducer, spans = GroupReducer(code, size, 1), (Span(code), Span(code, is_union=False))
    with code.loop(height // size) as step:
        bounds = bounds_of(parts, batch, top + step * size + reducer.own)
        for span in spans:
            span.add(*bounds)
    keys, whole = (span.total(reducer.combine, parts.anchor.key.extent) for span in spans)
    return Spans(keys, keys, whole)


def spans_of_key_block(parts: Parts, batch: Size, top: Size, height: int) -> Spans:
    code, anchor, size = parts.code, parts.anchor, parts.code.target.subgroup
    reducer, keys, queries = GroupReducer(code, size, 1), Span(code), Span(code)
    least, most = (code.convert(code.position(x), int32) for x in (top, top + height))
    with code.loop(ceil_divide(anchor.query.extent, size), unroll=4) as step:
        query = step * size + reducer.own
        first, stop = bounds_of(parts, batch, query)
        first, stop = compute(code, Op.MAXIMUM, first, least), compute(code, Op.MINIMUM, stop, most)
        keys.add(first, stop)
        own = code.convert(code.position(query), int32)
        queries.add(own, code.select(code.less(first, stop), code.add(own, 1), 0))
    return Spans(
        keys.total(reducer.combine, anchor.key.extent),
        queries.total(reducer.combine, anchor.query.extent),
        whole=None,
    )
