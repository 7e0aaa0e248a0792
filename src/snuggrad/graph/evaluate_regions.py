"""What each region means, in NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from snuggrad.core.index import Var, evaluate
from snuggrad.graph.custom import Custom, Region
from snuggrad.graph.evaluate import Array, evaluate_node
from snuggrad.graph.node import Node
from snuggrad.graph.regions import Body, Branch, ScanLoop, WhileLoop, placeholders, region_of
from snuggrad.graph.walk import topological


class Evaluator:
    """Like `evaluate_node`, but it takes regions too, and runs each once for all its outputs."""

    def __init__(self, sizes: Mapping[Var, int]) -> None:
        self._sizes = sizes
        self._outputs: dict[tuple[Region, tuple[Node, ...]], list[Array]] = {}

    def __call__(self, node: Node, inputs: Sequence[Array]) -> Array:
        if not (region := region_of(node)):
            return evaluate_node(node, inputs, self._sizes)
        if (key := (region, node.inputs)) not in self._outputs:
            self._outputs[key] = self._run(region, list(inputs))
        assert isinstance(node.op, Custom)
        return self._outputs[key][node.op.output]

    def _run(self, region: Region, operands: list[Array]) -> list[Array]:
        match region:
            case Branch(bodies):
                return self._call(bodies[bool(operands[0])], operands[1:])
            case WhileLoop(test, body):
                while self._call(test, operands)[0]:
                    operands[: len(body.results)] = self._call(body, operands)
                return operands[: len(body.results)]
            case ScanLoop(body, carries, sequences, length, reverse):
                stacks = [
                    np.empty([evaluate(size, self._sizes) for size in shape], dtype.numpy)
                    for shape, dtype in region.outputs[carries:]
                ]
                state, others = operands[:carries], operands[carries:]
                for step in range(evaluate(length, self._sizes))[:: -1 if reverse else 1]:
                    rows = (x[step, ...] for x in others[:sequences])
                    results = self._call(body, [*state, *rows, *others[sequences:]])
                    state = results[:carries]
                    for stack, row in zip(stacks, results[carries:], strict=True):
                        stack[step] = row
                return [*state, *stacks]
        raise AssertionError(f"{region} is only for the compiler")

    def _call(self, body: Body, arguments: Sequence[Array]) -> list[Array]:
        parameters, own = placeholders(body.parameters, "reference"), Evaluator(self._sizes)
        results, values = (
            body(parameters, "reference"),
            dict(zip(parameters, arguments, strict=True)),
        )
        for node in topological(results):
            if node not in values:
                values[node] = own(node, [values[x] for x in node.inputs])
        return [values[x] for x in results]
