"""Places a capture's pure host steps: the all-gathers and reduce-scatters of sharded tensors.

All ranks must take the same steps in one order. So this looks only at the order of the program and
at what depends on what, and never at a budget, a cost or the size of a batch.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from snuggrad.core.index import high
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.host_step import PureStep
from snuggrad.graph.node import Node, host_step_of
from snuggrad.graph.origin import stamp
from snuggrad.graph.tape import detached
from snuggrad.graph.walk import topological

_CHEAP = ops.View | ops.Cast | ops.Bitcast | ops.Elementwise | ops.Concat


def is_fetch(node: Node) -> bool:
    return isinstance(step := host_step_of(node), PureStep) and step.is_fetch


def refetcher(result: Node, steps: list[Node]) -> Callable[[Node], Node]:
    """Maps the values of a forward pass to those that the backward pass of `result` reads.

    What is cheaply made from fetches alone is made again, from new ones that are added to `steps`.
    """
    fetched: set[Node] = set()
    for node in topological([result]) if any(map(is_fetch, steps)) else ():
        tensors = [x for x in node.inputs if not isinstance(x.op, ops.Fill)]
        is_derived = isinstance(node.op, _CHEAP) and tensors and fetched.issuperset(tensors)
        if is_derived or is_fetch(node):
            fetched.add(node)
    copies: dict[Node, Node] = {}

    def again(node: Node) -> Node:
        if (node := detached(node)) in fetched and node not in copies:
            inputs = node.inputs if is_fetch(node) else tuple(map(again, node.inputs))
            copies[node] = Node(node.op, inputs, node.shape, node.dtype, node.device)
            copies[node].origin = node.origin
            steps.extend(filter(is_fetch, [copies[node]]))
        return copies.get(node, node)

    return again


@dataclass
class _Bucket:
    """Steps that become one. Those with the same operand are taken once."""

    place: float  # among the steps of the program
    members: dict[Node, list[Node]] = field(default_factory=dict)  # by operand
    nbytes: int = 0

    def take(self, step: Node) -> bool:
        operand = step.inputs[1]
        if operand not in self.members:
            nbytes = self.nbytes + max(step.nbytes, operand.nbytes)
            if self.members and nbytes > _pure(step).bucket_bytes:
                return False
            self.nbytes = nbytes
        self.members.setdefault(operand, []).append(step)
        return True

    @property
    def steps(self) -> list[Node]:
        return [step for same in self.members.values() for step in same]


def bucketed(outputs: Sequence[Node], steps: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The outputs and the steps, with the pure steps that are needed joined into buckets."""
    fixed = [x for x in steps if not isinstance(host_step_of(x), PureStep)]
    if len(fixed) == len(steps):
        return list(outputs), fixed
    needed = set(order := topological([*outputs, *fixed]))
    places = {step: place for place, step in enumerate(x for x in steps if x in needed)}
    follows: dict[Node, int] = {}  # the place of the last step that each value is made from
    for node in order:
        follows[node] = max((places.get(x, follows[x]) for x in node.inputs), default=-1)
    fetches = _fetch_buckets(filter(is_fetch, places), places, follows)
    buckets = fetches[:]
    for is_push, run in itertools.groupby(places, _is_push):
        if is_push:
            buckets += _push_buckets(list(run), places, follows, [x.place for x in fetches])
    turns: list[_Bucket | Node] = [*buckets, *fixed]
    turns.sort(key=lambda x: places[x] if isinstance(x, Node) else x.place)
    return _joined(outputs, turns)


def _fetch_buckets(
    steps: Iterable[Node], places: Mapping[Node, int], follows: Mapping[Node, int]
) -> list[_Bucket]:
    """Each runs where its first member would have."""
    buckets, filling = [], dict[Hashable, _Bucket]()
    for step in steps:
        bucket = filling.get(_stream(step))
        if not (bucket and follows[step] < bucket.place and bucket.take(step)):
            buckets.append(bucket := _Bucket(places[step]))
            filling[_stream(step)] = bucket
            bucket.take(step)
    return buckets


def _push_buckets(
    run: list[Node], places: Mapping[Node, int], follows: Mapping[Node, int], fetches: list[float]
) -> list[_Bucket]:
    """Each runs soon after its operands can be computed, which frees them.

    The next fetch goes first, since kernels wait for that.
    """
    buckets, filling = [], dict[Hashable, _Bucket]()
    for step in sorted(run, key=follows.__getitem__):
        if not ((bucket := filling.get(_stream(step))) and bucket.take(step)):
            buckets.append(bucket := _Bucket(0))
            filling[_stream(step)] = bucket
            bucket.take(step)
        later = fetches[bisect.bisect_right(fetches, follows[step]) :]
        bucket.place = min([places[run[0]], *(place + 0.5 for place in later[:1])])
    return buckets


def _joined(
    outputs: Sequence[Node], turns: Sequence[_Bucket | Node]
) -> tuple[list[Node], list[Node]]:
    roots, bucket_of = list[Node](), dict[Node, _Bucket]()
    for turn in turns:
        roots += [turn] if isinstance(turn, Node) else [*turn.members, *turn.steps]
        bucket_of |= {} if isinstance(turn, Node) else dict.fromkeys(turn.steps, turn)
    new, steps = dict[Node, Node](), []
    for node in topological([*roots, *outputs]):
        if node not in bucket_of:
            new[node] = node.with_inputs(tuple(new[x] for x in node.inputs))
            steps += [new[node]] if host_step_of(node) else []
        elif node not in new:
            members, start = bucket_of[node].members, 0
            first, *others = (_pure(same[0]) for same in members.values())
            shape = (sum(same[0].size for same in members.values()),)
            operands = [new[x] for x in members]
            steps.append(
                build.host_step(first.joined(others), operands, shape, node.dtype, node.device)
            )
            for same in members.values():
                new |= dict.fromkeys(same, build.narrow(steps[-1], 0, start, same[0].size))
                stamp(new[same[0]], same[0].origin)
                start += high(same[0].size)
    return [new[x] for x in outputs], steps


def _is_push(step: Node) -> bool:
    return isinstance(host_step_of(step), PureStep) and not is_fetch(step)


def _pure(step: Node) -> PureStep:
    own = host_step_of(step)
    assert isinstance(own, PureStep)
    return own


def _stream(step: Node) -> Hashable:
    return _pure(step).stream, step.dtype, step.device
