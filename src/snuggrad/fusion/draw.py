"""Lowers sampling to two kernels: the maximum of each chunk of a row, and then the draw."""

from __future__ import annotations

import math
from collections.abc import Container

from snuggrad.core.index import ceil_divide, counter, high
from snuggrad.core.operators import Op
from snuggrad.fusion import kernel as ir
from snuggrad.fusion.lower import Body
from snuggrad.graph import build
from snuggrad.graph.node import Draw, Node

MIN_CHUNK, MAX_CHUNKS = 32, 2048  # the draw lists the chunks that it reads in local memory


def with_peaks(node: Node) -> Node:
    """One work-group draws from a row. With the peaks, which all cores find, it can skip most."""
    scores, settings = node.inputs
    rows, length = scores.shape
    chunk = max(MIN_CHUNK, 1 << ((high(length) - 1) // MAX_CHUNKS).bit_length())
    chunks = ceil_divide(length, chunk)
    padded = build.pad(scores, 1, 0, chunks * chunk - length, -math.inf)
    peaks = build.reduce(Op.MAXIMUM, build.reshape(padded, (rows, chunks, chunk)), [2])
    return build.derive(Draw(chunk), (scores, settings, peaks), node.shape, node.dtype)


def draw_call(node: Node, materialized: Container[Node]) -> ir.Call:
    assert isinstance(node.op, Draw)
    (scores, settings, peaks), chunk, body = node.inputs, node.op.chunk, Body(materialized)
    row, column = map(counter, ("row", "column"), scores.shape)
    setting = counter("setting", settings.shape[1])
    anchor = ir.Draw(
        row,
        column,
        setting,
        chunk,
        score=body.element(scores, row * column.extent + column),
        peak=body.element(peaks, row * peaks.shape[1] + column // chunk),
        value=body.element(settings, row * setting.extent + setting),
    )
    return body.to_call(anchor, {node: (row + 0, body.add(ir.Product(node.dtype)))})
