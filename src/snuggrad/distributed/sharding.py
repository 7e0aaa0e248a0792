"""Divides a parameter among the ranks, with an all-gather to read it (ZeRO stage 3)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from snuggrad.core.index import high
from snuggrad.distributed.collective_step import exchanged
from snuggrad.distributed.transport import Exchange, Kind
from snuggrad.distributed.world import joined, rank, size
from snuggrad.frontend.base.handle import value_of, wrap
from snuggrad.frontend.base.host_steps import on_host
from snuggrad.graph import build
from snuggrad.graph.formula import Term, widened
from snuggrad.graph.host_step import PureStep
from snuggrad.graph.node import Node
from snuggrad.runtime.buffer import Buffer


@dataclass(frozen=True)
class ShardStep(PureStep):
    """An all-gather or a reduce-scatter of each operand by itself.

    So each whole tensor is contiguous, and nothing is packed before the step or unpacked after it.
    """

    kind: Kind
    numbers: tuple[int, ...]  # of the parameters
    is_fetch: bool
    bucket_bytes: int
    stream: tuple[Kind, bool]

    @property
    def name(self) -> str:
        return self.kind.value

    def joined(self, others: Sequence[Self]) -> Self:
        return replace(self, numbers=tuple(n for step in (self, *others) for n in step.numbers))

    def start(self, operands: Sequence[Buffer], result: Buffer) -> Callable[[], None]:
        world, dtype, at, exchanges = joined(), result.dtype, 0, []
        assert world is not None
        for sent in operands:
            part = result.view(
                at, sent.size * size() if self.is_fetch else sent.size // size(), dtype
            )
            if self.is_fetch:
                own = result.view(at + rank() * sent.nbytes, sent.size, dtype)
                result.device.copy(own.block, sent.block, sent.nbytes)
            exchanges.append(Exchange(self.kind, 0, own if self.is_fetch else sent, part))
            at += part.nbytes
        numbers = ", ".join(map(str, self.numbers))
        what = f"{self.name} of {result.size} {dtype} (the shards of parameters {numbers})"
        return world.transport_for(result.device).start(what, exchanges)


@dataclass(frozen=True)
class EqualParts:
    """Each rank has `length` of the flattened elements, which are padded with zeros."""

    number: int  # it names the parameter between ranks
    shape: tuple[int, ...]
    length: int
    bucket_bytes: int

    def gathered(self, shard: Node) -> Node:
        return whole(self._exchanged(Kind.ALL_GATHER, shard, self.length * size()), self.shape)

    def own_part(self, whole: Node) -> Node:
        return own_part(whole, self.length)

    def mean_part(self, whole: Node) -> Node:
        flat = build.reshape(widened(whole).node, (whole.size,))
        padded = build.pad(flat, 0, 0, self.length * size() - whole.size, 0)
        total = Term(self._exchanged(Kind.REDUCE_SCATTER, padded, self.length))
        return build.cast((total / size()).node, whole.dtype)

    def of_each_rank(self, number: Node) -> Node:
        return value_of(exchanged(Kind.ALL_GATHER, [wrap(number)], "a figure of the gradients"))

    def _exchanged(self, kind: Kind, operand: Node, length: int) -> Node:
        """Biases and other vectors have their own buckets, so they are there before a product."""
        is_vector = math.prod(self.shape) == max(self.shape, default=1)
        is_fetch = kind is Kind.ALL_GATHER
        step = ShardStep(kind, (self.number,), is_fetch, self.bucket_bytes, (kind, is_vector))
        return on_host(step, [operand], (length,), operand.dtype, operand.device)


def own_part(x: Node, length: int) -> Node:
    """This rank's `length` of the flattened elements, padded with zeros."""
    start, end = (min(n * length, high(x.size)) for n in (rank(), rank() + 1))
    part = build.narrow(build.reshape(x, (x.size,)), 0, start, end - start)
    return build.pad(part, 0, 0, length - part.size, 0)


def whole(parts: Node, shape: tuple[int, ...]) -> Node:
    """The tensor of this shape, from the parts of all ranks."""
    flat = build.reshape(parts, (parts.size,))
    return build.reshape(build.narrow(flat, 0, 0, math.prod(shape)), shape)
