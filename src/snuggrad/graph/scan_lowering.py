"""Lowers each scan to a `ForLoop` that reads and writes rows in place, and checkpoints long ones.

The gradient of a scan reads the history of its carries, which has a row for each step. With
checkpoints, the forward scan keeps only the carries at the start of each chunk of about sqrt(n)
steps, and the backward scan recomputes the history of one chunk at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from snuggrad.core.index import Size, Var, ceil_divide, high, minimum, symbol
from snuggrad.graph import build
from snuggrad.graph.custom import Custom
from snuggrad.graph.node import Node
from snuggrad.graph.regions import Body, ForLoop, ScanLoop, outputs_of, placeholders, region_of
from snuggrad.graph.walk import topological

MIN_CHECKPOINTED = 9  # steps

Step = Callable[[list[Node], list[Node]], list[Node]]  # from carries and invariants to carries


@dataclass(frozen=True)
class _Scan:
    """A scan on its operands. All its outputs have the same."""

    loop: ScanLoop
    operands: tuple[Node, ...]
    device: str

    @classmethod
    def of(cls, node: Node) -> _Scan | None:
        loop = region_of(node)
        return cls(loop, node.inputs, node.device) if isinstance(loop, ScanLoop) else None

    def recomputable(self) -> tuple[_Scan | None, dict[int, int]]:
        """The scan whose histories this one reads backwards, and which output each operand is."""
        own, forward, histories = self.loop, None, {}
        for n in range(own.carries, own.carries + own.sequences):
            op, other = self.operands[n].op, _Scan.of(self.operands[n])
            if other and isinstance(op, Custom) and forward in (None, other):
                loop = other.loop
                is_history = op.output >= loop.carries > loop.body.results[op.output]
                if is_history and loop.reverse != own.reverse:
                    forward, histories[n] = other, op.output
        return (forward, histories) if high(own.length) >= MIN_CHECKPOINTED else (None, {})


def without_scans(outputs: Sequence[Node], depth: int, checkpoints: bool) -> list[Node]:
    """Needs a simplified graph, which lies inside `depth` loops. The bodies keep their scans."""
    order = topological(outputs)
    scans = {node: scan for node in order if (scan := _Scan.of(node))}
    pairs = {scan: scan.recomputable() for scan in scans.values()} if checkpoints else {}
    chunked = {forward for forward, _ in pairs.values()}
    new, lowered = dict[Node, Node](), dict[_Scan, list[Node]]()
    for node in order:
        if not (scan := scans.get(node)):
            new[node] = node.with_inputs(tuple(new[x] for x in node.inputs))
            continue
        if scan not in lowered:
            own = _Lowering(scan.loop, depth, node.device)
            operands = [new[x] for x in scan.operands]
            forward, histories = pairs.get(scan, (None, {}))
            if forward:
                sources = lowered[forward][len(forward.loop.outputs) :]
                sources += [new[x] for x in forward.operands[forward.loop.carries :]]
                lowered[scan] = own.in_chunks(operands, _Replay(forward.loop, sources, histories))
            else:
                lowered[scan] = own.in_chunks(operands) if scan in chunked else own.whole(operands)
        assert isinstance(node.op, Custom)
        new[node] = lowered[scan][node.op.output]
        new[node].origin = new[node].origin or node.origin
    return [new[x] for x in outputs]


@dataclass(frozen=True)
class _Replay:
    """How a backward scan gets the histories of a chunk."""

    loop: ScanLoop
    sources: Sequence[Node]  # the checkpoints of its carries, and then its other operands
    histories: dict[int, int]  # for some operands of the backward scan, an output of `loop`


@dataclass(frozen=True)
class _Lowering:
    loop: ScanLoop
    depth: int
    device: str

    def whole(self, operands: list[Node]) -> list[Node]:
        loop, state = self.loop, self._start(operands)
        if not high(loop.length):
            return state
        step = _step(self.depth, high(loop.length))
        body = self._rows(lambda _: step + 0, step + 0)
        return self._repeated(body, loop.length, step, state, operands[loop.carries :])

    def in_chunks(self, operands: list[Node], replay: _Replay | None = None) -> list[Node]:
        """The outputs, and then a checkpoint of each carry."""
        loop, size = self.loop, math.isqrt(high(self.loop.length) - 1) + 1
        chunks, histories = ceil_divide(loop.length, size), replay.histories if replay else {}
        chunk, step = _step(self.depth, high(chunks)), _step(self.depth + 1, size)
        count = minimum(loop.length - chunk * size, size)
        row = minimum(chunk * size + step, high(loop.length) - 1)
        outputs, own = len(loop.outputs), len(operands) - loop.carries

        def one_chunk(state: list[Node], others: list[Node]) -> list[Node]:
            others, sources = others[:own], others[own:]
            if replay:
                forward, carries = _Lowering(replay.loop, 0, self.device), replay.loop.carries
                starts = forward._start([_row(x, chunk) for x in sources[:carries]], size)
                body = forward._rows(lambda _: row, step)
                made = forward._repeated(body, count, step, starts, sources[carries:])
                for operand, output in histories.items():
                    others[operand - loop.carries] = made[output]
            body = self._rows(lambda operand: step if operand in histories else row, row)
            saved = map(_with_row, state[outputs:], [chunk] * loop.carries, state)
            return [*self._repeated(body, count, step, state[:outputs], others), *saved]

        empty = (self._zeros(chunks, x.shape, x) for x in operands[: loop.carries])
        others = [*operands[loop.carries :], *(replay.sources if replay else ())]
        return self._repeated(one_chunk, chunks, chunk, [*self._start(operands), *empty], others)

    def _start(self, operands: list[Node], rows: Size | None = None) -> list[Node]:
        """The first carries, and stacks to fill."""
        loop = self.loop
        stacks = (
            build.constant(0, (rows or length, *shape), dtype, self.device)
            for (length, *shape), dtype in loop.outputs[loop.carries :]
        )
        return [*operands[: loop.carries], *stacks]

    def _zeros(self, rows: Size, shape: tuple[Size, ...], like: Node) -> Node:
        return build.constant(0, (rows, *shape), like.dtype, self.device)

    def _rows(self, read: Callable[[int], Size], written: Size) -> Step:
        """The step that takes the row `read(n)` of operand `n`, and fills the rows `written`."""
        carries, sequences = self.loop.carries, self.loop.sequences

        def step(state: list[Node], others: list[Node]) -> list[Node]:
            rows = (_row(x, read(n)) for n, x in enumerate(others[:sequences], carries))
            results = self.loop.body([*state[:carries], *rows, *others[sequences:]], self.device)
            pairs = zip(state[carries:], results[carries:], strict=True)
            return [*results[:carries], *(_with_row(stack, written, y) for stack, y in pairs)]

        return step

    def _repeated(
        self, body: Step, count: Size, step: Var, state: list[Node], others: Sequence[Node]
    ) -> list[Node]:
        operands = [*state, *others]
        own = placeholders(((x.shape, x.dtype) for x in operands), self.device)
        closed = Body.of(own, body(own[: len(state)], own[len(state) :]))
        return outputs_of(ForLoop(closed, count, step, self.loop.reverse), operands, self.device)


def _step(depth: int, most: int) -> Var:
    return symbol(f"$step{depth}", 0, most - 1)


def _row(x: Node, at: Size) -> Node:
    return build.reshape(build.narrow(x, 0, at, 1), x.shape[1:])


def _with_row(x: Node, at: Size, row: Node) -> Node:
    rank, values = len(x.shape), build.reshape(row, (1, *row.shape))
    return build.update(x, (at, *[0] * (rank - 1)), (1,) * rank, values)
