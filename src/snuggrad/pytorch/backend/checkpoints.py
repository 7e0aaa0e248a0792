"""Honours `torch.utils.checkpoint`: the backward pass computes such a block again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.handle import Handle, value_of
from snuggrad.graph import build
from snuggrad.graph.node import Node
from snuggrad.graph.walk import topological

Blocks = dict[Node, Any]  # for each value that is made inside a block, which block
_blocks: ContextVar[Blocks] = ContextVar("blocks")


@contextlib.contextmanager
def noting_checkpoints() -> Iterator[Blocks]:
    token = _blocks.set({})
    try:
        yield _blocks.get()
    finally:
        _blocks.reset(token)


def note_checkpointed(block: Any, operands: Any, results: Any) -> None:
    """What lies between the operands and the results of a rule belongs to `block`."""
    blocks, given, pending = _blocks.get(), set(_nodes(operands)), _nodes(results)
    for node in pending:
        if node.inputs and node not in given and node not in blocks:
            blocks[node] = block
            pending += node.inputs


def _nodes(nest: Any) -> list[Node]:
    return [value_of(x) for x in pytree.leaves_of(nest) if isinstance(x, Handle)]


def recomputing(gradients: Sequence[Node], results: Sequence[Node], blocks: Blocks) -> list[Node]:
    """`gradients`, which read copies of the blocks that start behind barriers."""
    forward, new = set(topological(results)), dict[Node, Node]()
    for node in topological(gradients):
        if node in blocks:
            inputs = (
                new[x] if blocks.get(x) is blocks[node] else _behind_barrier(x) for x in node.inputs
            )
            new[node] = node.with_inputs(tuple(inputs))
        elif node in forward:
            new[node] = node
        else:
            new[node] = node.with_inputs(tuple(map(new.__getitem__, node.inputs)))
    return [new[x] for x in gradients]


def _behind_barrier(x: Node) -> Node:
    return build.optimization_barrier(x) if x.shape else x
