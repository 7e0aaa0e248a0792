"""Which gathers and scatters may meet an index that is out of range, and a graph that tests them.

Interval arithmetic clears the indices that cannot, such as those from `arange`, a sort, `argmax`
or a clamp.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from snuggrad.core.dtypes import bool_, uint8, uint64
from snuggrad.core.index import Size, high, is_nonnegative, low, minimum
from snuggrad.core.operators import Op
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.custom import Custom, Region
from snuggrad.graph.node import Node
from snuggrad.graph.regions import (
    Body,
    Branch,
    ScanLoop,
    WhileLoop,
    outputs_of,
    placeholders,
    region_of,
)
from snuggrad.graph.walk import topological

Interval = tuple[Size, Size]  # both ends are included
Lookup = tuple[Node, Size]  # indices, and the length of the axis that they index


def fallible_lookups(order: Sequence[Node]) -> dict[Node, list[Lookup]]:
    """For the nodes of a topological `order` that have any."""
    found = {node: own for node in order if (own := [*_lookups(node)])}
    intervals: dict[Node, Interval] = {}
    for node in order if found else ():
        if not node.dtype.is_float:
            intervals[node] = _interval(node, intervals)
    found = {
        node: [
            (x, size)
            for x, size in own
            if not (x in intervals and _is_inside(intervals[x], (0, size - 1)))
        ]
        for node, own in found.items()
    }
    return {node: own for node, own in found.items() if own}


def any_out_of_range(lookups: Sequence[Lookup]) -> Node:
    """One number, which is not zero if any index is. They must all be on one device."""
    verdicts = []
    for index, size in lookups:
        while isinstance(index.op, ops.Reshape | ops.Broadcast) and low(index.size) > 0:
            index = index.inputs[0]
        index = build.cast(build.reshape(index, (index.size,)), uint64)  # a negative one is huge
        length = build.cast(build.arange(1, index.device, start=size), uint64)
        is_bad = build.cast(build.elementwise(Op.LESS_EQUAL, length, index), uint8)
        verdicts.append(build.reduce(Op.MAXIMUM, is_bad, [0]))
    return functools.reduce(functools.partial(build.elementwise, Op.MAXIMUM), verdicts)


def _lookups(node: Node) -> Iterator[Lookup]:
    if isinstance(node.op, ops.Gather | ops.Scatter):
        indices = node.inputs[1 if isinstance(node.op, ops.Gather) else 2 :]
        yield from zip(indices, node.inputs[0].shape, strict=False)
    elif (region := region_of(node)) and (watched := _watched(region, node.device)):
        outputs = _watched_outputs(watched, node)
        yield outputs[0 if isinstance(watched, WhileLoop) else -1], 1  # all must be zero


def stopping_at_faults(node: Node) -> Node:
    """A `WhileLoop` that went on after a bad index might never end, so it is made to stop there."""
    region = region_of(node)
    if isinstance(region, WhileLoop) and (watched := _watched(region, node.device)):
        assert isinstance(node.op, Custom)
        return _watched_outputs(watched, node)[1 + node.op.output]
    return node


def _watched_outputs(watched: Region, node: Node) -> list[Node]:
    operands = node.inputs
    if isinstance(watched, WhileLoop):
        loop = region_of(node)
        assert isinstance(loop, WhileLoop)
        own = placeholders(loop.test.parameters, node.device)
        test = Body.of(own, [_verdict(loop.test(own, node.device), node.device)])
        operands = (*test(operands, node.device), *operands)
    return outputs_of(watched, operands, node.device)


@functools.lru_cache(maxsize=64)
def _watched(region: Region, device: str) -> Region | None:
    """The region with one more output, which is not zero if it meets a bad index.

    That output comes last or, for a `WhileLoop`, first. There is none if no index can be bad.
    """

    def is_fallible(*bodies: Body) -> bool:
        results = [
            x for body in bodies for x in body(placeholders(body.parameters, device), device)
        ]
        return bool(fallible_lookups(topological(results)))

    def with_verdict(body: Body) -> Body:
        results = body(own := placeholders(body.parameters, device), device)
        return Body.of(own, [*results, _verdict(results, device)])

    match region:
        case ScanLoop(body) if is_fallible(body):
            return replace(region, body=with_verdict(body))
        case Branch(bodies) if is_fallible(*bodies):
            return Branch((with_verdict(bodies[0]), with_verdict(bodies[1])))
        case WhileLoop(test, body) if is_fallible(test, body):
            verdict, *own = parameters = placeholders([((1,), uint8), *body.parameters], device)
            results, later = body(own, device), placeholders(test.parameters, device)
            of_test = Body.of(later, [_verdict(test(later, device), device)])
            (upcoming,) = of_test([*results, *own[len(results) :]], device)
            found = build.elementwise(Op.MAXIMUM, _verdict(results, device), upcoming)
            # This lookup reports the fault, even if nothing reads the value that had it.
            goes_on = build.gather(build.reshape(test(own, device)[0], (1,)), [verdict])
            is_sound = build.elementwise(Op.EQUAL, verdict, build.filled_like(verdict, 0))
            flag = build.reshape(build.elementwise(Op.AND, goes_on, is_sound), ())
            return WhileLoop(Body.of(parameters, [flag]), Body.of(parameters, [found, *results]))
    return None


def _verdict(results: Sequence[Node], device: str) -> Node:
    lookups = [x for own in fallible_lookups(topological(results)).values() for x in own]
    return any_out_of_range(lookups) if lookups else build.constant(0, (1,), uint8, device)


def _is_inside(inner: Interval, outer: Interval) -> bool:
    return is_nonnegative(inner[0] - outer[0]) and is_nonnegative(outer[1] - inner[1])


def _interval(node: Node, known: dict[Node, Interval]) -> Interval:
    whole = int(node.dtype.lowest), int(node.dtype.highest)
    own = _exact_interval(node, [known.get(x) for x in node.inputs], known)
    return own if own and _is_inside(own, whole) else whole  # or else it may have wrapped round


def _exact_interval(
    node: Node, inputs: list[Interval | None], known: dict[Node, Interval]
) -> Interval | None:
    match node.op, inputs:
        case ops.Constant(bits), _:
            return (int(node.dtype.decode(bits)),) * 2
        case ops.Arange(start), _:
            return start, start + node.shape[0] - 1
        case ops.Sort(axis), _:
            return 0, node.shape[axis] - 1
        case ops.Reduce(Op.MINIMUM), _ if places := _argmax_places(node):
            return known[places]
        case ops.Reduce(Op.MINIMUM | Op.MAXIMUM), [x] if low(node.inputs[0].size) > 0:
            return x
        case ops.Cast(), [x] if node.dtype is not bool_:
            return x
        case view, [x, *_] if isinstance(view, ops.View | ops.Gather):
            return x
        case ops.Concat(), _:
            return _hull(*map(known.__getitem__, node.inputs))
        case ops.Elementwise(Op.WHERE), [_, tuple(a), tuple(b)] if clamp := _as_clamp(node):
            return _combined(clamp, a, b)
        case ops.Elementwise(Op.WHERE), [tuple(condition), tuple(chosen), tuple(other)]:
            return other if condition == (0, 0) else _hull(chosen, other)
        case ops.Elementwise(op), [tuple(a), tuple(b)]:
            return _combined(op, a, b)
    return None


def _combined(op: Op, a: Interval, b: Interval) -> Interval | None:
    match op:
        case Op.ADD:
            return a[0] + b[0], a[1] + b[1]
        case Op.SUBTRACT:
            return a[0] - b[1], a[1] - b[0]
        case Op.MULTIPLY if low(a[0]) >= 0 and low(b[0]) >= 0:
            return a[0] * b[0], a[1] * b[1]
        case Op.FLOOR_DIVIDE if low(a[0]) >= 0 and low(b[0]) > 0:
            return low(a[0]) // high(b[1]), high(a[1]) // low(b[0])
        case Op.REMAINDER if low(b[0]) > 0:
            return 0, b[1] - 1
        case Op.MINIMUM:
            return _least(a[0], b[0]), b[1] if high(b[1]) <= high(a[1]) else a[1]
        case Op.MAXIMUM:
            return b[0] if low(b[0]) >= low(a[0]) else a[0], -_least(-a[1], -b[1])
        case Op.LESS if is_nonnegative(a[0] - b[1]):
            return 0, 0
    return None


def _hull(*intervals: Interval) -> Interval:
    least = functools.reduce(_least, (x[0] for x in intervals))
    return least, -functools.reduce(_least, (-x[1] for x in intervals))


def _least(a: Size, b: Size) -> Size:
    """Unlike `minimum`, it never makes an expression larger."""
    return found if (found := minimum(a, b)) in (a, b) else min(low(a), low(b))


def _as_clamp(choice: Node) -> Op | None:
    """`where(a < b, a, b)` is a minimum, and `where(a < b, b, a)` a maximum."""
    condition, *sides = choice.inputs
    match condition.op, condition.inputs:
        case ops.Elementwise(Op.OR), (test, is_nan) if is_nan.op == ops.Elementwise(Op.NOT_EQUAL):
            if is_nan.inputs == (sides[0], sides[0]):  # which no integer is
                condition = test
    if condition.op != ops.Elementwise(Op.LESS):
        return None
    return {(*sides,): Op.MINIMUM, (*sides[::-1],): Op.MAXIMUM}.get(condition.inputs)


def _argmax_places(node: Node) -> Node | None:
    """The positions of which `node` is the first with the best value. One of them always has it."""
    match (chosen := node.inputs[0]).op, chosen.inputs:
        case ops.Elementwise(Op.WHERE), (is_best, places, fill) if (
            is_best.op == ops.Elementwise(Op.OR)
            and fill.op == ops.Constant(node.dtype.encode(node.dtype.highest))
            and [x.op for x in is_best.inputs] == _EQUAL_OR_NAN
        ):
            (x, best), is_nan = is_best.inputs[0].inputs, is_best.inputs[1]
            best = best.inputs[0] if isinstance(best.op, ops.Broadcast) else best
            along = [ops.Reduce(op, node.op.axis) for op in (Op.MINIMUM, Op.MAXIMUM)]  # type: ignore[union-attr]
            is_own = best.op in along and best.inputs == (x,) and is_nan.inputs == (x, x)
            return places if is_own and low(x.size) > 0 else None
    return None


_EQUAL_OR_NAN = [ops.Elementwise(Op.EQUAL), ops.Elementwise(Op.NOT_EQUAL)]
