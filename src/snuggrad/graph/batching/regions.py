"""The batching rules of loops and branches, which rewrite their bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from snuggrad.core.dtypes import int64
from snuggrad.core.errors import CaptureError
from snuggrad.core.index import Size, high
from snuggrad.core.operators import Op
from snuggrad.graph import build
from snuggrad.graph.batching.rules import moved, repeated
from snuggrad.graph.custom import Region, Type
from snuggrad.graph.index_checks import fallible_lookups
from snuggrad.graph.node import Node
from snuggrad.graph.regions import (
    Body,
    Branch,
    ScanLoop,
    WhileLoop,
    outputs_of,
    placeholders,
    region_of,
    union,
)
from snuggrad.graph.walk import topological


@dataclass(frozen=True)
class RegionRules:
    size: Size
    device: str
    # The results of a body on arguments of which some are batched.
    inline: Callable[[Body, Sequence[Node], str], list[Node]]

    def outputs(
        self, region: Region, operands: Sequence[Node], mapped: Sequence[bool]
    ) -> list[Node]:
        """Those that need no mapped operand stay shared."""
        mask = union(flag << n for n, flag in enumerate(mapped))
        varies = [bool(needs & mask) for needs in region.needs]
        match region:
            case ScanLoop():
                return self._scan(region, operands, mapped, varies)
            case WhileLoop():
                return self._while(region, operands, varies)
            case Branch() if mapped[0]:
                return self._select(region, operands[0], operands[1:])
            case Branch(bodies):
                first, second = (self._body(x, operands[1:], varies) for x in bodies)
                return outputs_of(Branch((first, second)), operands, self.device)
        raise CaptureError(f"vmap has no rule for {type(region).__name__}. Call it outside vmap.")

    def _scan(
        self, loop: ScanLoop, operands: Sequence[Node], mapped: Sequence[bool], varies: list[bool]
    ) -> list[Node]:
        carries, end = loop.carries, loop.carries + loop.sequences
        starts = self._widened(operands, loop.outputs[:carries], varies)
        sequences = [
            moved(operands[n], 0, 1) if mapped[n] else operands[n] for n in range(carries, end)
        ]
        rows = placeholders([(x.shape[1:], x.dtype) for x in sequences], self.device)
        body = self._body(loop.body, [*starts, *rows, *operands[end:]], varies)
        found = outputs_of(
            replace(loop, body=body), [*starts, *sequences, *operands[end:]], self.device
        )
        return [moved(x, 1, 0) if n >= carries and varies[n] else x for n, x in enumerate(found)]

    def _while(self, loop: WhileLoop, operands: Sequence[Node], varies: list[bool]) -> list[Node]:
        """It goes on while any example does. Those that have finished keep their values."""
        operands = [*self._widened(operands, loop.outputs, varies), *operands[len(varies) :]]
        own = self._parameters(operands)
        (flags,) = self._inlined(loop.test, own)
        if not flags.shape:
            test, body = Body.of(own, [flags]), self._body(loop.body, operands, varies)
        else:
            stepped = self._inlined(loop.body, self._only_where(flags, loop.body, own))
            results = map(_where, [flags] * len(varies), stepped, own)
            test, body = Body.of(own, [_any(flags)]), Body.of(own, list(results))
        return outputs_of(WhileLoop(test, body), operands, self.device)

    def _select(self, branch: Branch, flags: Node, operands: Sequence[Node]) -> list[Node]:
        """Both bodies run, and each example takes the results of its own."""
        if_false = self._results_where(build.elementwise(Op.NOT, flags), branch.bodies[0], operands)
        if_true = self._results_where(flags, branch.bodies[1], operands)
        pairs = zip(self._all_widened(if_true, branch.outputs), if_false, strict=True)
        return [_where(flags, *pair) for pair in pairs]

    def _results_where(self, flags: Node, body: Body, operands: Sequence[Node]) -> list[Node]:
        """The results for the examples with a flag. Those of the others have no meaning."""
        if not self._may_fail(body):
            return self._inlined(body, operands)
        chosen, *own = parameters = self._parameters([flags, *operands])
        results = self._inlined(body, self._only_where(chosen, body, own))
        skipped = Body.of(parameters, [build.filled_like(x, 0) for x in results])
        guarded = Branch((skipped, Body.of(parameters, results)))
        return outputs_of(guarded, [_any(flags), flags, *operands], self.device)

    def _only_where(self, flags: Node, body: Body, arguments: Sequence[Node]) -> Sequence[Node]:
        """Arguments with which `body` fails only if it would for an example that has a flag.

        An example without one repeats the work of one with. On its own values it might meet the bad
        index, or enter the endless loop, that its predicate guards against.
        """
        if not self._may_fail(body):
            return arguments
        places = build.arange(self.size, self.device)
        last = build.reduce(
            Op.MAXIMUM, _where(flags, places, build.constant(0, (), int64, self.device)), [0]
        )
        sources = _where(flags, places, last)
        return [
            build.gather(x, [sources]) if len(x.shape) > len(shape) else x
            for x, (shape, _) in zip(arguments, body.parameters, strict=True)
        ]

    def _may_fail(self, body: Body) -> bool:
        order = topological(body(placeholders(body.parameters, self.device), self.device))
        return bool(high(self.size)) and bool(fallible_lookups(order) or any(map(region_of, order)))

    def _body(self, body: Body, arguments: Sequence[Node], varies: Sequence[bool]) -> Body:
        """For arguments like these. It batches each result that `varies`."""
        own = self._parameters(arguments)
        return Body.of(own, self._widened(self._inlined(body, own), body.types, varies))

    def _inlined(self, body: Body, arguments: Sequence[Node]) -> list[Node]:
        return self.inline(body, arguments, self.device)

    def _parameters(self, like: Sequence[Node]) -> list[Node]:
        return placeholders([(x.shape, x.dtype) for x in like], self.device)

    def _widened(
        self, values: Sequence[Node], types: Sequence[Type], varies: Sequence[bool]
    ) -> list[Node]:
        """As many as there are `types`, which are those of one example."""
        return [
            repeated(x, self.size) if is_wanted and len(x.shape) == len(shape) else x
            for x, (shape, _), is_wanted in zip(values, types, varies, strict=False)
        ]

    def _all_widened(self, values: Sequence[Node], types: Sequence[Type]) -> list[Node]:
        return self._widened(values, types, [True] * len(types))


def _any(flags: Node) -> Node:
    return build.reshape(build.reduce(Op.MAXIMUM, flags, [0]), ())


def _where(flags: Node, chosen: Node, otherwise: Node) -> Node:
    """With a flag for each example. `chosen` or `otherwise` is batched."""
    rank = max(len(chosen.shape), len(otherwise.shape))
    flags = build.reshape(flags, (*flags.shape, *[1] * (rank - 1)))
    return build.elementwise(Op.WHERE, flags, chosen, otherwise)
