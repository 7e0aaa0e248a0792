"""Moves updates of offloaded state to the host's cores.

On the device, Adam fetches and stores a weight and two moments. On the host it needs only the
gradient. The bus and the host's cores work at once, so the fastest plan often gives each a share.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Mapping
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
        is_tied_down = any(is_worth_offloading(x.nbytes) for x in others)
        streaming = None if is_tied_down else _streaming(call, is_sent_as_is)
        nbytes = sum(x.nbytes for x in call.writes)
        if not streaming or (owed := owed + share * nbytes) < nbytes * step / len(ordered.calls):
            calls.append(call)
            continue
        owed -= nbytes
        *transpositions, update = streaming
        calls += transpositions
        for node in (x for x in others if x not in copies):  # only temporaries are sent
            calls.append(copy_call(node))
            copies[node] = calls[-1].writes[0]
        reads = tuple(copies.get(x, x) for x in update.reads)
        updates.append((replace(update, reads=reads), len(calls)))
    return calls, updates


def _streaming(update: Call, is_sent: Callable[[Node], bool]) -> list[Call] | None:
    """Transpositions for the device, and then the update, which reads everything in order.

    A linear layer's gradient lies transposed, which would slow the host up to tenfold. None if an
    operand cannot be put in order.
    """
    kernel, reads, calls = update.kernel, [*update.reads], []
    (*outer, row, column), values = kernel.axes, [*kernel.values]
    in_order, loads = row * column.extent + column, Counter(x.operand for x in kernel.loads())
    for ref, load in enumerate(kernel.values):
        if not isinstance(load, Load) or stride_along(load.offset, column) in (0, 1):
            continue
        node, own = reads[load.operand], kernel.operands[load.operand]
        if not is_worth_offloading(node.nbytes):
            continue
        is_whole = own.size == kernel.points and all(x.extent == 1 for x in outer)
        if not (is_whole and is_sent(node) and loads[load.operand] == 1):
            return None
        stores = (Store(1, in_order, 0),)
        gather = Kernel(Map(row, column), (own, own), (replace(load, operand=0),), stores)
        reads[load.operand] = copy.copy(node)
        values[ref] = Load(load.dtype, load.operand, in_order, ())
        calls.append(Call(gather, (node,), (reads[load.operand],)))
    return [*calls, replace(update, kernel=replace(kernel, values=(*values,)), reads=(*reads,))]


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
