"""Runs a node whose rule cannot prove, for all sizes, what holds for the sizes of this call.

A file does not say which of its sizes are equal. So where a rule fails on dynamic sizes, those that
are equal in this call are taken to be equal, or as a last resort to be fixed. Each such assumption
is a guard, and a call that breaks one is traced again. A node that fails even on fixed sizes is at
fault, and its error has the real numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import snuggrad as sg
from snuggrad.core.dtypes import DType
from snuggrad.core.errors import SnuggradError
from snuggrad.core.index import Size, Var, evaluate, variables
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.graph import build
from snuggrad.onnx.graph import OnnxNode
from snuggrad.onnx.interpreter import run_node
from snuggrad.onnx.symbolic import is_symbolic, sizes_in, with_sizes
from snuggrad.onnx.values import Value, ValuesNeeded

Sizes = Mapping[Var, int]


@dataclass
class Guards:
    sizes: Sizes  # of the call that is traced
    conditions: set[Size] = field(default_factory=set)  # none may be negative
    fixed: dict[Var, str] = field(default_factory=dict)  # the node that needs each to be fixed

    def hold(self, sizes: Sizes) -> bool:
        return all(evaluate(condition, sizes) >= 0 for condition in self.conditions)

    def run(self, node: OnnxNode, scope: Mapping[str, Any], half: DType | None) -> dict[str, Value]:
        assert active.capture
        required, error = active.capture.requirements, None
        for equal in self._assumptions(node, scope):
            own = scope
            if equal:
                own = {x: _changed(scope[x], lambda n: equal.get(n, n)) for x in node.reads}  # noqa: B023
            try:
                results = run_node(node, own, half)
                if all(evaluate(condition, self.sizes) >= 0 for condition in required):
                    self._assume(node, equal)
                    self.conditions.update(required)
                    return results
            except ValuesNeeded as needed:
                self._assume(node, equal)
                self.conditions.update(required if needed.node is node else ())
                raise
            except (SnuggradError, TypeError) as failure:  # as when a size is hashed
                error = failure
            finally:
                required.clear()
        assert error
        if symbols := sorted({x for size in equal for x in variables(size)}, key=str):
            values = ", ".join(f"{x} = {self.sizes[x]}" for x in symbols)
            error.args = (f"{error} Here {values}.",)
        raise error

    def _assume(self, node: OnnxNode, equal: Mapping[Size, Size]) -> None:
        for size, other in equal.items():
            self.conditions |= {size - other, other - size}
            if isinstance(other, int):
                self.fixed = dict.fromkeys(variables(size), node.label) | self.fixed

    def _assumptions(self, node: OnnxNode, scope: Mapping[str, Any]) -> Iterator[dict[Size, Size]]:
        """What to put in place of each size, from the least that can be assumed to the most."""
        yield {}
        places = [x for name in sorted(node.reads) for x in _sizes_by_axis(scope[name])]
        values = {size: evaluate(size, self.sizes) for _, size in places}
        dynamic = [(axis, size) for axis, size in places if not isinstance(size, int)]
        tried: list[dict[Size, Size]] = [{}]
        fixed: dict[Size, Size] = {size: values[size] for _, size in dynamic}
        for equal in (
            _merged([((axis, values[size]), size) for axis, size in dynamic]),
            _merged([(values[size], size) for _, size in dynamic]),
            _merged([((axis, values[size]), size) for axis, size in places]),
            fixed,
        ):
            if equal not in tried:
                tried.append(equal)
                yield equal


def _merged(keyed: list[tuple[Hashable, Size]]) -> dict[Size, Size]:
    """Sizes that have one key all become the simplest of them."""
    simplest: dict[Hashable, Size] = {}
    for key, size in sorted(keyed, key=lambda x: (len(variables(x[1])), len(repr(x[1])))):
        simplest.setdefault(key, size)
    return {size: simplest[key] for key, size in keyed if size != simplest[key]}


def _sizes_by_axis(value: Any) -> Iterator[tuple[int, Size]]:
    """Axes count from the end, as in broadcasting."""
    for leaf in pytree.leaves_of(value):
        if isinstance(leaf, sg.Tensor):
            yield from enumerate(reversed(node_of(leaf).shape))
        elif is_symbolic(leaf):
            yield from enumerate(reversed(sizes_in(leaf)))


def _changed(value: Any, change: Callable[[Size], Size]) -> Any:
    def changed(leaf: Any) -> Any:
        if isinstance(leaf, sg.Tensor):
            rank, shape = leaf.ndim, tuple(map(change, node_of(leaf).shape))
            return wrap(build.strided_slice(node_of(leaf), (0,) * rank, (1,) * rank, shape))
        return with_sizes(leaf, change) if is_symbolic(leaf) else leaf

    leaves, structure = pytree.flatten(value)
    return pytree.unflatten(structure, map(changed, leaves))
