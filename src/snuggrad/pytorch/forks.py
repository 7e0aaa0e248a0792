"""Joins the graphs of all ways through a model's Python into one.

A way that raises becomes an assertion. Two ways that both return become a `cond`, after all the
steps that they have in common.
"""

from __future__ import annotations

import hashlib
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active
from snuggrad.frontend.control_flow import cond
from snuggrad.pytorch.decisions import Decisions, marker
from snuggrad.pytorch.failures import ModelRaises
from snuggrad.pytorch.program import (
    ARGUMENT,
    ExportedGraph,
    OperatorCall,
    Subgraph,
    Value,
    values_in,
)
from snuggrad.pytorch.rules.values import Assertion, ModelCheck

MAX_WAYS = 8  # that return


def explored(export: Callable[[Decisions], ExportedGraph]) -> ExportedGraph:
    """`export` gives the graph of one way."""
    if isinstance(found := _Explorer(export).after([]), ModelRaises):
        raise found
    return found


@dataclass
class _Explorer:
    export: Callable[[Decisions], ExportedGraph]
    ways: int = 0
    settled: dict[str, object] | None = None  # by the first way that returns

    def after(self, wanted: list[bool]) -> ExportedGraph | ModelRaises:
        """All the ways that start with these choices."""
        decisions = Decisions(wanted)
        found: ExportedGraph | ModelRaises
        try:
            found = self.export(decisions)
            self.ways += 1
            self._require_same_state(decisions.settled)
        except ModelRaises as error:
            found = error
        places = decisions.places
        if self.ways > MAX_WAYS:
            raise InputError(
                f"The model's Python branches on values in more than {MAX_WAYS} ways, as at\n  "
                f"{places[len(wanted) - 1]}\nUse torch.where, torch.cond or torch.while_loop. "
                "If this is layer drop, set it to 0."
            )
        for number in reversed(range(len(wanted), len(places))):
            other = self.after([*decisions.choices[:number], True])
            if isinstance(found, ModelRaises):
                found, other = other, found
            if isinstance(found, ModelRaises):
                continue
            if isinstance(other, ModelRaises):
                found = _asserting(found, number, other.summary)
            else:
                found = _joined(other, found, number, places[number])
        return found

    def _require_same_state(self, settled: dict[str, object]) -> None:
        self.settled = settled if self.settled is None else self.settled
        if differing := {path for path, _ in settled.items() ^ self.settled.items()}:
            raise InputError(
                f"The model sets {', '.join(sorted(differing))} depending on a tensor's values, "
                "and a graph keeps no Python state. Keep it in a buffer."
            )


def _asserting(graph: ExportedGraph, number: int, message: str) -> ExportedGraph:
    marked = _marked(graph, number)
    told = replace(marked, args=(marked.args[0], ModelCheck(message)))
    return replace(graph, steps=tuple(told if x is marked else x for x in graph.steps))


def _marked(graph: ExportedGraph, number: int) -> OperatorCall:
    for step in graph.steps:
        if _is_marker(step, number):
            return step
    raise InputError("PyTorch has dropped a test of a value from the graph. Use torch.cond there.")


def _is_marker(step: OperatorCall, number: int) -> bool:
    return step.args[1:] == (marker(number),)


def _joined(a: ExportedGraph, b: ExportedGraph, number: int, place: str) -> ExportedGraph:
    """`a` is the way on which the choice was True."""
    a, b = _canonical(a), _canonical(b)
    test = _marked(a, number).args[0]
    state = a.state | b.state
    held = {path: value for value, path in state.items()}
    held |= {ARGUMENT + x.name: x for x in values_in(a.arguments)}
    ends = [
        pytree.flatten(
            (x.result, {k: x.updates.get(k, held.get(k)) for k in a.updates | b.updates})
        )
        for x in (a, b)
    ]
    pairs = list(zip(ends[0][0], ends[1][0], strict=False))
    if ends[0][1] != ends[1][1] or not all(_are_alike(*pair) for pair in pairs):
        raise InputError(
            f"The model's results have other shapes or types, depending on a value at\n  {place}"
        )
    # Whatever both ways compute may run first, as may all that the choice itself needs.
    shared = {x.result.name for x in a.steps} & {x.result.name for x in b.steps}
    shared |= _ancestors(a.steps, [test])
    steps = [x for x in a.steps if x.result.name in shared]
    differing = [(x, y) for x, y in pairs if x != y]
    own = [_needed(x.steps, [pair[n] for pair in differing], number) for n, x in enumerate((a, b))]
    own = [[x for x in way if x.result.name not in shared] for way in own]
    made = {x.result.name for way in own for x in way}
    read = values_in([differing, *((x.args, x.kwargs) for way in own for x in way)])
    operands = tuple({x.name: x for x in read if x.name not in made}.values())
    names = [x.name for x in operands]
    ways = [Subgraph(names, own[n], [pair[n] for pair in differing]) for n in (0, 1)]
    fork = Value(_digest(test.name, *sorted(made), differing))
    if made or differing:
        steps.append(OperatorCall(fork, _fork, (test, *ways, operands), {}, f"a branch at {place}"))
        verdict = Value(f"{fork.name}.verdict")
        steps.append(OperatorCall(verdict, _verdict, (fork,), {}, f"_assert at {place}"))
    taken = {x: replace(x[0], name=f"{fork.name}.{n}") for n, x in enumerate(differing)}
    steps += [
        OperatorCall(taken[x], operator.getitem, (fork, n), {}, place)
        for n, x in enumerate(differing)
    ]
    result, updates = pytree.unflatten(ends[0][1], (taken.get(x, x[0]) for x in pairs))
    return replace(a, state=state, steps=tuple(steps), result=result, updates=updates)


def _fork(test: Any, if_true: Subgraph, if_false: Subgraph, operands: Sequence[Any]) -> Any:
    test = test if active.capture or test.device == "meta" else bool(test)

    def way(graph: Subgraph) -> list[Any]:
        results, is_valid = graph.unchecked(*operands)
        return [*results, xp.full((), True) if is_valid is None else is_valid]

    *results, is_valid = cond(test, lambda: way(if_true), lambda: way(if_false))
    return *results, is_valid if if_true.asserts or if_false.asserts else None


def _verdict(fork: Sequence[Any]) -> Assertion | None:
    return None if fork[-1] is None else Assertion(fork[-1])


def _needed(steps: Sequence[OperatorCall], results: list[Value], number: int) -> list[OperatorCall]:
    """The steps that lead to these results, or to an assertion other than that of the choice."""
    checks = [x.result for x in steps if x.is_assertion and not _is_marker(x, number)]
    names = _ancestors(steps, [*results, *checks])
    return [x for x in steps if x.result.name in names]


def _are_alike(x: Any, y: Any) -> bool:
    if type(x) is Value and type(y) is Value:
        sizes = ([n if isinstance(n, int) else None for n in z.shape] for z in (x, y))
        return x.dtype is y.dtype and operator.eq(*sizes) is True
    return bool(x == y)


def _ancestors(steps: Sequence[OperatorCall], values: Iterable[Value]) -> set[str]:
    names = {x.name for x in values}
    for step in reversed(steps):
        if step.result.name in names:
            names.update(x.name for x in values_in((step.args, step.kwargs)))
    return names


def _canonical(graph: ExportedGraph) -> ExportedGraph:
    """Each value named by how it is computed, so that equal values of two ways have one name."""
    names = {value.name: _digest(path) for value, path in graph.state.items()}
    seen: Counter[str] = Counter()  # two draws are not the same for being made alike

    def renamed(nest: Any, in_full: bool = True) -> Any:
        def one(x: Value) -> Any:
            name = names.get(x.name, x.name)
            return replace(x, name=name) if in_full else (name,)

        leaves, structure = pytree.flatten(nest)
        return pytree.unflatten(structure, (one(x) if type(x) is Value else x for x in leaves))

    steps = []
    for step in graph.steps:
        how = _digest(step.origin, step.result.dtype, renamed((step.args, step.kwargs), False))
        seen[how] += 1
        args, kwargs = renamed((step.args, step.kwargs))
        names[step.result.name] = _digest(how, seen[how])
        steps.append(replace(step, result=renamed(step.result), args=args, kwargs=kwargs))
    result, updates = renamed((graph.result, graph.updates))
    state = {renamed(value): path for value, path in graph.state.items()}
    return replace(graph, state=state, steps=tuple(steps), result=result, updates=updates)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
