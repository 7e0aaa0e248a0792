"""Moves updates of offloaded state to the host's cores.

On the device, Adam fetches and stores a weight and two moments. On the host it needs only the
gradient. The bus and the host's cores work at once, so the fastest plan often gives each a share.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from snuggrad.core.tiers import is_worth_offloading
from snuggrad.fusion.fuse import copy_call
from snuggrad.fusion.kernel import Call, Map, Rows
from snuggrad.graph.node import Input, Node
from snuggrad.planning.plan import Ordered, Place


def with_host_updates(
    ordered: Ordered, movable: Mapping[Place, int], share: float
) -> tuple[list[Call], list[tuple[Call, int]]]:
    """The device's calls, and each update for the host, with how many of those precede it.

    The host takes `share` of the bytes of the updates that it can do, evenly over the program.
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
        if (
            any(is_worth_offloading(x.nbytes) for x in others)
            or (owed := owed + share * nbytes) < nbytes / 2
        ):
            calls.append(call)
            continue
        owed -= nbytes
        for node in (x for x in others if x not in copies):  # only temporaries are sent
            calls.append(copy_call(node))
            copies[node] = calls[-1].writes[0]
        updates.append(
            (replace(call, reads=tuple(copies.get(x, x) for x in call.reads)), len(calls))
        )
    return calls, updates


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
