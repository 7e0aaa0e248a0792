"""In-place aliasing: orders calls so that a value's readers all run before it is overwritten.

Updates and new state reuse the storage of the values that they replace.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from snuggrad.fusion.custom import is_host_step
from snuggrad.fusion.fuse import Schedule, copy_call
from snuggrad.fusion.kernel import Call, Kernel
from snuggrad.graph.node import Input, Node

Aliases = dict[Node, Node]  # maps a value to the earlier one whose storage it overwrites

TINY_BYTES = 256


def order_calls(schedule: Schedule, state: Mapping[int, int]) -> tuple[list[Call], Aliases]:
    """Return the ordered calls and their aliases.

    `state` maps an output to the input slot that it must overwrite. A value is overwritten only
    once all its readers have run. Where no such order exists, the value is copied first.
    """
    calls, aliases = _claim_storage(schedule, state)
    readers = Counter(node for call in calls for node in call.reads)
    unwritten = {node for call in calls for node in call.writes}
    steps = [call.writes[0] for call in calls if is_host_step(call)]
    follows = dict(zip(steps[1:], steps, strict=False))
    ordered: list[Call] = []

    def overwritten_by(call: Call) -> list[Node]:
        return [aliases[node] for node in call.writes if node in aliases]

    def still_needed(call: Call) -> list[Node]:
        return [node for node in overwritten_by(call) if readers[node] > call.reads.count(node)]

    def must_wait(call: Call) -> bool:
        """A tiny value, such as a counter, is copied rather than delaying this call's users."""
        needed = still_needed(call)
        if any(node.nbytes > TINY_BYTES for node in needed):
            return True
        return bool(needed) and not any(readers[node] for node in call.writes)

    def has_inputs(call: Call) -> bool:
        return unwritten.isdisjoint((*call.reads, call.base, follows.get(call.writes[0])))

    def save(node: Node) -> Node:
        ordered.append(copy_call(node))
        return ordered[-1].writes[0]

    while calls:
        call = next((c for c in calls if has_inputs(c) and not must_wait(c)), None)
        call = call or next(filter(has_inputs, calls))
        calls.remove(call)
        for node in still_needed(call):  # its other readers come after this call
            saved = save(node)
            calls = [_reading(other, node, saved) for other in calls]
        readers.subtract(call.reads)
        for written in call.writes:
            if (overwritten := aliases.get(written)) in call.reads:
                call = in_place(call, written, overwritten) or _reading(
                    call, overwritten, save(overwritten)
                )
        unwritten.difference_update(call.writes)
        ordered.append(call)
    return ordered, aliases


def in_place(call: Call, written: Node, read: Node) -> Call | None:
    """`call` with one buffer for both values, if its kernel can work that way."""
    kernel = _overwriting(call.kernel, call.writes.index(written), call.reads.index(read))
    return replace(call, kernel=kernel) if kernel else None


@functools.lru_cache(maxsize=512)  # every layer, recomputation and trial schedule asks the same
def _overwriting(kernel: Kernel, written: int, loaded: int) -> Kernel | None:
    store = kernel.stores[written]
    if not kernel.can_overwrite(loaded, store):
        return None
    return replace(kernel, in_place=(*kernel.in_place, (store.operand, loaded)))


def _reading(call: Call, old: Node, new: Node) -> Call:
    if old not in call.reads:
        return call
    return replace(call, reads=tuple(new if node is old else node for node in call.reads))


def _claim_storage(schedule: Schedule, state: Mapping[int, int]) -> tuple[list[Call], Aliases]:
    """Alias each update to its base, copied if shared, and each state output to its input."""
    writer = {node: call for call in schedule.calls for node in call.writes}
    used = (node for call in schedule.calls for node in (*call.reads, call.base) if node)
    inputs = {node.op.slot: node for node in used if isinstance(node.op, Input)}
    claimed = set(schedule.outputs)
    aliases: Aliases = {}
    copied_first: dict[Call, list[Call]] = {}

    def claim_chain(node: Node, own_input: Node | None) -> Node:
        while node not in aliases and (call := writer.get(node)) and (base := call.base):
            if base in claimed or (isinstance(base.op, Input) and base is not own_input):
                copy = copy_call(base)
                base = copy.writes[0]
                copied_first[call] = [copy, replace(call, base=base)]
            claimed.add(base)
            aliases[node] = base
            node = base
        return node

    for output, slot in state.items():
        first = claim_chain(schedule.outputs[output], inputs.get(slot))
        if slot in inputs and first is not inputs[slot]:
            aliases[first] = inputs[slot]
    for node in reversed(writer):  # of updates that share a base, the last one overwrites it
        claim_chain(node, None)
    return [c for call in schedule.calls for c in copied_first.get(call, [call])], aliases
