"""Moves updates of offloaded state to the host's cores.

On the device, Adam fetches and stores a weight and two moments. On the host it needs only the
gradient. The bus and the host's cores work at once, so the fastest plan often gives each a share.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace

from snuggrad.core.index import stride_along
from snuggrad.core.tiers import is_worth_offloading
from snuggrad.fusion.fuse import copy_call
from snuggrad.fusion.kernel import Call, Kernel, Load, Map, Rows, Store
from snuggrad.graph.node import Input, Node
from snuggrad.planning.plan import Ordered, Place


def with_host_updates(
    ordered: Ordered, movable: Mapping[Place, int], share: float
) -> tuple[list[Call], list[tuple[Call, int]]]:
    """The device's calls, and each update for the host, with how many of those precede it.

    The host takes `share` of the bytes of the updates that it can do, evenly over the program. It
    may run ahead of its share at first, but not at the end, when the bus would wait for it.
    """
    overwritten, copies = set(ordered.aliases.values()), dict[Node, Node]()
    calls, updates, owed = list[Call](), list[tuple[Call, int]](), 0.0

    def is_sent_as_is(node: Node) -> bool:
        return node not in ordered.places and node not in overwritten

    def is_at_home(node: Node, call: Call) -> bool:
        """An offloaded input, which nothing else changes while the host has yet to read it."""
        is_own = any(ordered.aliases.get(x) is node for x in call.writes)
        is_steady = is_own or node not in overwritten
        return isinstance(node.op, Input) and ordered.places[node] in movable and is_steady

    for step, call in enumerate(ordered.calls):
        if not _is_last_update(call, step, ordered, movable):
            calls.append(call)
            continue
        others = [x for x in call.reads if not (is_sent_as_is(x) or is_at_home(x, call))]
        nbytes = sum(x.nbytes for x in call.writes)
        if any(is_worth_offloading(x.nbytes) for x in others) or (
            (owed := owed + share * nbytes) < nbytes * step / len(ordered.calls)
        ):
            calls.append(call)
            continue
        owed -= nbytes
        for node in (x for x in others if x not in copies):  # only temporaries are sent
            calls.append(copy_call(node))
            copies[node] = calls[-1].writes[0]
        update = replace(call, reads=tuple(copies.get(x, x) for x in call.reads))
        for node in filter(is_sent_as_is, call.reads):
            if found := _transposed_first(update, node):
                transposition, update = found
                calls.append(transposition)
        updates.append((update, len(calls)))
    return calls, updates


def _transposed_first(update: Call, node: Node) -> tuple[Call, Call] | None:
    """If the update reads `node` transposed: a call that transposes it, and the update after that.

    A linear layer's gradient lies so. The device turns it cheaply, and the host then streams.
    """
    kernel, operand = update.kernel, update.reads.index(node)
    loads = [x for x in kernel.loads() if x.operand == operand]
    if not isinstance(anchor := kernel.anchor, Map) or len(loads) != 1:
        return None
    load, own = loads[0], kernel.operands[operand]
    if own.size != kernel.points or stride_along(load.offset, anchor.column) in (0, 1):
        return None
    in_order = anchor.row * anchor.column.extent + anchor.column
    gather = Kernel(anchor, (own, own), (replace(load, operand=0),), (Store(1, in_order, 0),))
    turned, streamed = copy.copy(node), Load(load.dtype, operand, in_order, ())
    return Call(gather, (node,), (turned,)), replace(
        update,
        kernel=replace(kernel, values=tuple(streamed if x is load else x for x in kernel.values)),
        reads=tuple(turned if x is node else x for x in update.reads),
    )


def _is_last_update(call: Call, step: int, ordered: Ordered, movable: Mapping[Place, int]) -> bool:
    """Whether it is an elementwise write of state that no later call reads."""
    kernel = call.kernel
    if not isinstance(kernel.anchor, Map | Rows) or call.base or kernel.symbols or kernel.lookups:
        return False
    return all(
        (old := ordered.aliases.get(x))
        and isinstance(old.op, Input)
        and ordered.places[x] in movable
        and ordered.last_use[x] == step
        for x in call.writes
    )
