"""Which blocks a work-group of the GPU's attention can skip, since none of its rows sees them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from snuggrad.core.dtypes import bool_, int16, int32
from snuggrad.core.index import Size, ceil_divide, minimum
from snuggrad.core.operators import Op
from snuggrad.generators.attention.bounds import Range, Span, bounds_of
from snuggrad.generators.attention.operands import Parts
from snuggrad.generators.gpu.group_reduce import GroupReducer
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value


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


def open_keys(parts: Parts, batch: Size, first: Size, count: Size) -> Range:
    """Of these keys, the span that a padding mask leaves open. Each subgroup finds the same."""
    code, axis, size = parts.code, parts.anchor.key, parts.code.target.subgroup
    reducer, span = GroupReducer(code, size, 1), Span(code)
    with code.loop(ceil_divide(count, size), unroll=8) as step:
        key = first + step * size + reducer.own
        is_open = code.apply(Op.NOT_EQUAL, parts.at_scores("bias", batch, 0, key), -math.inf)
        is_open = code.select(code.holds([axis.top - key]), is_open, False)
        own = code.convert(code.position(key), int32)
        span.add(own, code.select(is_open, code.add(own, 1), 0))
    return span.total(reducer.combine, axis.extent)


class OpenBlocks:
    """The streamed blocks in which the bias is not all -inf, listed in local memory.

    One element shows that most such blocks are open. Only the others are read whole.
    """

    def __init__(self, code: Builder, most: int) -> None:
        self.code, self.most = code, most
        self.listed, self.flags = (code.local(int16, most) for _ in range(2))

    @staticmethod
    def nbytes(most: int) -> int:
        return 4 * most + 128

    def find(self, blocks: Size, elements: int, is_open: Callable[[Size, Size], Value]) -> Size:
        """Lists them and gives their number. `is_open` takes a block, and an element of it."""
        code, threads = self.code, self.code.thread.high + 1
        with code.loop(-(-self.most // threads)) as step:
            block = step * threads + code.thread
            flag = code.convert(is_open(block, 0), int16)
            for memory in self.listed, self.flags:  # the first stays as it is for the next loop
                code.store(memory, block, flag, [self.most - 1 - block])
        code.barrier()
        blocks = minimum(blocks, self.most)
        with (
            code.loop(blocks) as block,
            code.when_true(code.equal(code.load(self.listed, block), 0)),
        ):
            found, steps = code.register(False, bool_), -(-elements // threads)
            with code.loop(steps, unroll=min(steps, 8)) as step:
                own = is_open(block, (step * threads + code.thread) % elements)
                code.assign(found, code.apply(Op.OR, code.read(found), own))
            with code.when_true(code.read(found)):
                code.store(self.flags, block, 1)
        code.barrier()
        count = code.register(0, int32)
        with code.loop(blocks) as block:
            place, number = code.bind(code.read(count), self.most), code.position(block)
            # A hidden block is overwritten by the next, or else lies past the end of the list.
            code.store(self.listed, place + 0, code.convert(number, int16), [-code.thread])
            flag = code.convert(code.load(self.flags, block), int32)
            code.assign(count, code.add(code.read(count), flag))
        code.barrier()
        return code.bind(code.read(count), self.most + 1) + 0

    def __getitem__(self, step: Size) -> Size:
        return self.code.bind(self.code.load(self.listed, step), self.most) + 0
