"""Control flow at run time: which launches of a program repeat, and which depend on a flag.

The parts of each routine are spliced into one list of launches. Every step of a loop is the same
launches on the same memory, since its counter is on the device. So a device needs only to replay.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from snuggrad.core.index import Size, Var, evaluate
from snuggrad.fusion.kernel import Call, Nested, OnHost
from snuggrad.graph.node import Node
from snuggrad.planning.plan import Home, MemoryPlan, Place
from snuggrad.planning.routine import For, If, Routine, While, routine_of


@dataclass(frozen=True)
class Repeat:
    count: Size
    step: Var
    reverse: bool
    body: Script


@dataclass(frozen=True)
class RepeatWhile:
    test: Script
    flag: Place
    body: Script


@dataclass(frozen=True)
class Choose:
    flag: Place
    bodies: tuple[Script, Script]


Item = range | Repeat | RepeatWhile | Choose  # a range is of launches
Script = tuple[Item, ...]


def follow(
    script: Script,
    sizes: Mapping[Var, int],
    launch: Callable[[range, int], None],
    is_set: Callable[[Place], bool],
) -> None:
    """`launch` is told how many times to run its launches. `is_set` waits for a flag."""
    for item in script:
        match item:
            case _ if type(item) is range:  # every replay comes here, and a class pattern is slower
                launch(item, 1)
            case Repeat(count, _, _, (range() as launches,)):
                launch(launches, evaluate(count, sizes))
            case Repeat(count, step, reverse, body):
                for value in range(evaluate(count, sizes))[:: -1 if reverse else 1]:
                    follow(body, {**sizes, step: value}, launch, is_set)
            case RepeatWhile(test, flag, body):
                follow(test, sizes, launch, is_set)
                while is_set(flag):
                    follow((*body, *test), sizes, launch, is_set)
            case Choose(flag, bodies):
                follow(bodies[is_set(flag)], sizes, launch, is_set)


def runs_of(script: Script) -> Iterator[range]:
    """Its runs of launches, in their order."""
    for item in script:
        match item:
            case range():
                yield item
            case Repeat(body=body):
                yield from runs_of(body)
            case RepeatWhile(test=test, body=body):
                yield from runs_of((*test, *body))
            case Choose(bodies=bodies):
                yield from runs_of((*bodies[0], *bodies[1]))


def has_while(script: Script) -> bool:
    """Whether values, and not only sizes, say how long it runs."""
    return any(
        type(x) is RepeatWhile
        or (type(x) is Repeat and has_while(x.body))
        or (type(x) is Choose and any(map(has_while, x.bodies)))
        for x in script
    )


def clipped(script: Script, segment: range) -> Script:
    """The part of `script` for a segment of its launches, which cuts through no routine."""
    items = (
        range(max(x.start, segment.start), min(x.stop, segment.stop)) if type(x) is range else x
        for x in script
    )
    return tuple(x for x in items if x and next(runs_of((x,))).start in segment)


def spliced(plan: MemoryPlan) -> tuple[MemoryPlan, Script]:
    """The plan with the calls of each routine in its place, and the script of its kernels."""
    splicer = _Splicer(plan.places)
    starts, items = [], list[Item]()
    for call in plan.calls:
        starts.append(len(splicer.calls))
        items += splicer.add(call)
    if not any(map(routine_of, plan.calls)):
        return plan, _joined(items)
    starts.append(len(splicer.calls))
    whole = replace(
        plan,
        calls=tuple(splicer.calls),
        places=splicer.places,
        swaps=tuple(replace(x, start=starts[x.start], wait=starts[x.wait]) for x in plan.swaps),
        host_updates=tuple(x._replace(start=starts[x.start]) for x in plan.host_updates),
    )
    return whole, _joined(items)


def _joined(items: Sequence[Item]) -> Script:
    script: list[Item] = []
    for item in items:
        if type(item) is range and script and type(last := script[-1]) is range:
            script[-1] = range(last.start, item.stop)
        else:
            script.append(item)
    return tuple(script)


class _Splicer:
    def __init__(self, places: Mapping[Node, Place]) -> None:
        self.calls, self.places, self._launches = list[Call](), dict(places), 0

    def add(self, call: Call) -> Script:
        if routine := routine_of(call):
            return self._routine(routine, call)
        self.calls.append(call)
        if isinstance(call.kernel.anchor, OnHost):
            return ()
        self._launches += 1
        return (range(self._launches - 1, self._launches),)

    def _routine(self, routine: Routine, call: Call) -> Script:
        count = len(call.writes) - routine.arenas
        operands = (call.reads[n] for n in call.kernel.anchor_as(Nested).arguments)
        slots = [self.places[x] for x in (*call.writes[:count], *operands)]
        arenas = [self.places[x] for x in call.writes[count:]]

        def outer(place: Place) -> Place:
            if place.home is Home.ARENA:
                return arenas[place.arena]._replace(at=arenas[place.arena].at + place.at)
            return slots[place.at] if place.home is Home.INPUT else place

        def parts(*plans: MemoryPlan, counters: Mapping[Var, Place] = call.counters) -> Script:
            items: list[Item] = []
            for plan in plans:
                nodes = {
                    x: copy.copy(x) for x in plan.places
                }  # a repeated routine has other places
                self.places |= {nodes[x]: outer(place) for x, place in plan.places.items()}
                for own in plan.calls:
                    reads, writes = (
                        tuple(map(nodes.__getitem__, x)) for x in (own.reads, own.writes)
                    )
                    base = own.base and nodes[own.base]
                    items += self.add(
                        replace(own, reads=reads, writes=writes, base=base, counters=counters)
                    )
            return _joined(items)

        given = {n for operand, n in routine.donations if slots[count + operand] == slots[n]}
        entry = parts(*(x for n, x in enumerate(routine.entries) if n not in given))
        match routine.control:
            case For(times, step, reverse, counter, body, advance):
                steps = parts(body, advance, counters={**call.counters, step: slots[counter]})
                return *entry, Repeat(times, step, reverse, steps)
            case While(test, flag, body):
                return *entry, RepeatWhile(parts(test), slots[flag], parts(body))
            case If(test, flag, (if_false, if_true)):
                return *parts(test), Choose(slots[flag], (parts(if_false), parts(if_true)))
