"""Runs a graph as a chain of stages under `jit`, and reads only sizes and conditions between them.

Most models are one stage. Where a stage ends depends on its inputs' shapes, and what follows
depends on what is read, so the stages that have been traced form a tree. A call walks down it.
"""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad.core.dtypes import DType
from snuggrad.core.errors import OutOfMemoryError, SnuggradError
from snuggrad.core.index import Expr, Var, evaluate
from snuggrad.core.lru import Lru
from snuggrad.core.shapes import Shape
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.handle import node_of
from snuggrad.frontend.base.sizes import DerivedDim, shown
from snuggrad.frontend.jit.function import Jitted
from snuggrad.frontend.jit.plan import in_sequence
from snuggrad.onnx.bounds import Bounds
from snuggrad.onnx.cut import Cut, Read, Remainder, Slot, Tracer
from snuggrad.onnx.graph import OnnxGraph
from snuggrad.onnx.guards import Guards, Sizes
from snuggrad.onnx.interpreter import run_node
from snuggrad.onnx.symbolic import is_symbolic, of_sizes, with_sizes
from snuggrad.onnx.values import ValuesNeeded, as_tensor

if TYPE_CHECKING:
    from snuggrad.frontend.jit.export import Entry

MAX_VARIANTS = 32  # that are kept at each fork of the tree


@dataclass(frozen=True)
class Source:
    """All that a stage is made from, besides its place in the graph."""

    graph: OnnxGraph
    half: DType | None
    finished: Callable[[list[Any]], list[sg.Tensor]]  # makes the model's results of its outputs
    options: Mapping[str, Any]  # of `jit`


def jit_by_position(
    function: Callable[..., list[sg.Tensor]], dynamic: Sequence[Any], options: Mapping[str, Any]
) -> Jitted[..., list[sg.Tensor]]:
    """`jit` finds dynamic axes by parameter, and ONNX's names need not be identifiers."""
    specs = {f"_{n}": x for n, x in enumerate(dynamic)}

    def onnx_model(*arguments: Any) -> list[sg.Tensor]:
        return function(*arguments)

    onnx_model.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in specs]
    )
    return sg.jit(onnx_model, dynamic={name: x for name, x in specs.items() if x}, **options)


class _Stage:
    def __init__(self, source: Source, start: Remainder, sizes: Sizes) -> None:
        self.is_first = start.nodes is source.graph.nodes
        self.guards, self._symbols = Guards(dict(sizes)), tuple(sizes)
        self.cut: Cut | None = None  # which the last stage does not have
        self.forks: Lru[Hashable, _Fork] = Lru(MAX_VARIANTS)

        def traced(*arguments: Any) -> list[sg.Tensor]:
            tensors, guards = arguments[: len(start.types)], Guards(self.guards.sizes)
            for x in source.graph.constants.values():  # each stage's plan counts all the weights
                if isinstance(x, sg.Tensor):
                    node_of(x)
            with sg.autocast(enabled=False):  # the file says each value's dtype
                tracer = Tracer(source.graph, start, tensors, source.half)
                if tracer.run(guards):
                    results = source.finished([tracer.scope[x] for x in source.graph.outputs])
                else:
                    self.cut, results = tracer.cut(tensors[: len(source.graph.inputs)])
            self.guards = guards
            return results

        axes = [
            {axis: DerivedDim.of(n) for axis, n in enumerate(shape) if isinstance(n, Expr)}
            for shape, _ in start.types
        ]
        dynamic = [*axes, *map(DerivedDim.of, sizes)]
        self.jitted = jit_by_position(traced, dynamic, source.options)

    def arguments(self, tensors: Sequence[Any], sizes: Sizes) -> list[Any]:
        return [*tensors, *[sizes[x] for x in self._symbols]]


@dataclass
class _Fork:
    """The stages that begin at one point of the graph. They differ in their guards."""

    start: Remainder
    stages: tuple[_Stage, ...] = ()
    has_warned: bool = False

    def add(self, stage: _Stage) -> None:
        before, self.stages = self.stages, (stage, *self.stages)[:MAX_VARIANTS]
        for size, label in stage.guards.fixed.items():
            if not self.has_warned and any(size in x.guards.fixed for x in before):
                self.has_warned = True
                warnings.warn(
                    f"{label} needs the size {size.text!r} to be fixed, so each of its values "
                    "takes a program of its own.",
                    stacklevel=5,
                )


class Stages:
    def __init__(self, source: Source, bounds: Bounds) -> None:
        self._source, self._bounds = source, bounds
        self._has_budget = source.options["memory"] is not None
        self._forks: Lru[Hashable, _Fork] = Lru(MAX_VARIANTS)

    def run(self, inputs: list[Any], shapes: Sequence[Shape], sizes: Sizes) -> list[sg.Tensor]:
        """`shapes` are those of the inputs, in terms of `sizes`."""

        def call(stage: _Stage, arguments: list[Any]) -> list[sg.Tensor]:
            if self._has_budget and (stage.cut or not stage.is_first):
                sg.memory.release_cache()  # another stage's arena is not in this one's budget
            return stage.jitted(*arguments)

        try:
            return self._walk(inputs, shapes, sizes, call)
        except OutOfMemoryError:
            if not self._bounds.tighten():
                raise
        return self._walk(inputs, shapes, sizes, call)

    def plan(
        self,
        specs: list[sg.Spec],
        shapes: Sequence[Shape],
        sizes: Sizes,
        target: Any,
        data: Callable[[], list[sg.Tensor]] | None,
    ) -> sg.Plan:
        """With data, all stages but the last are run. Without, each size is at its bound."""
        plans: list[sg.Plan] = []

        def call(stage: _Stage, arguments: list[Any]) -> list[Any]:
            plans.append(stage.jitted.plan(*arguments, target=target))
            if stage.cut and stage.cut.eager:
                raise _refusal(stage.cut.eager[0].label, "planned")
            if not (stage.cut and data):
                return []
            if len(plans) == 1:
                arguments[: len(specs)] = data()
            return stage.jitted(*arguments)

        self._walk(specs, shapes, sizes, call, has_data=data is not None)
        return in_sequence(plans, keeps_arena=not self._has_budget)

    def entry(self, specs: list[sg.Spec], shapes: Sequence[Shape], sizes: Sizes) -> Entry:
        """For an export, which is one program. A call that breaks a guard is an error there."""
        entries = []

        def call(stage: _Stage, arguments: list[Any]) -> list[Any]:
            entry = stage.jitted._entry("run", arguments, {})
            if cut := stage.cut:
                raise _refusal((cut.eager or cut.reads)[0].label, "exported")
            needs = [
                (x, f"The model was exported for sizes where {x} is not negative.")
                for x in sorted(stage.guards.conditions, key=repr)
            ]
            for size, label in stage.guards.fixed.items():
                warnings.warn(
                    f"{label} needs the size {size.text!r} to be fixed, so the export takes only "
                    f"{sizes[size]}.",
                    stacklevel=6,
                )
            entries.append(dataclasses.replace(entry, requirements=[*entry.requirements, *needs]))
            return []

        self._walk(specs, shapes, sizes, call, has_data=False)
        return entries[0]

    def _walk(
        self,
        tensors: list[Any],
        shapes: Sequence[Shape],
        given: Sizes,
        call: Callable[[_Stage, list[Any]], list[Any]],
        has_data: bool = True,
    ) -> list[sg.Tensor]:
        sizes, graph = dict(given), self._source.graph
        if not (fork := self._forks.get(key := tuple(shapes))):
            scope = {name: Slot(n) for n, name in enumerate(graph.inputs)}
            types = tuple(zip(shapes, [x.dtype for x in tensors], strict=True))
            if len(self._forks) == MAX_VARIANTS - 1:
                warnings.warn(
                    f"The model has had {MAX_VARIANTS} shapes of inputs, and takes a program for "
                    "each. Give the sizes that change a bound, with dims=.",
                    stacklevel=4,
                )
            fork = self._forks.put(key, _Fork(Remainder(graph.nodes, scope, types)))
        guessed: list[Read] = []
        while True:
            known = next((x for x in fork.stages if x.guards.hold(sizes)), None)
            stage = known or _Stage(self._source, fork.start, sizes)
            try:
                tensors = call(stage, stage.arguments(tensors, sizes))
            except SnuggradError as error:
                error.args = (f"{error}{self._advice(error, sizes, guessed)}",)
                raise
            if not known:
                fork.add(stage)
            if not (cut := stage.cut):
                return tensors
            if has_data:
                arrays = [tensors[cut.remainder.scope[x.name].number].numpy() for x in cut.reads]
            else:
                types = cut.remainder.types
                tensors = [sg.Spec([evaluate(n, sizes) for n in x], dtype) for x, dtype in types]
                arrays = [
                    self._guess(x, tensors[cut.remainder.scope[x.name].number]) for x in cut.reads
                ]
                guessed += cut.reads
            fork, tensors = self._after(stage, cut, tensors, arrays, sizes)

    def _advice(self, error: SnuggradError, sizes: Sizes, guessed: Sequence[Read]) -> str:
        if isinstance(error, OutOfMemoryError):
            largest = sorted(sizes, key=lambda x: -x.high)[:4]
            bounds = ", ".join(f"{x.text!r}: {x.high}" for x in largest)
            return bounds and f" Sizes count at their bounds, which dims sets: {bounds}."
        if not guessed or isinstance(error, ValuesNeeded):
            return ""
        names = ", ".join(repr(x.count or x.name) for x in guessed)
        return (
            f" Without data, a plan takes {names} to be at their bounds. Set those in dims, or "
            "plan with real inputs."
        )

    def _guess(self, read: Read, like: sg.Spec) -> NDArray[Any]:
        if not read.is_size or np.prod(like.shape) != 1:
            raise _refusal(read.label, "planned without real inputs")
        return np.full(like.shape, self._bounds.largest(read), like.dtype.numpy)

    def _after(
        self,
        stage: _Stage,
        cut: Cut,
        tensors: list[Any],
        arrays: Sequence[NDArray[Any]],
        sizes: dict[Var, int],
    ) -> tuple[_Fork, list[Any]]:
        """Where to go on, given the values of the cut's reads. It adds the new sizes to `sizes`."""
        made, structure = pytree.flatten(dict(self._eager_results(cut, tensors, sizes)))
        made = [as_tensor(x).copy() for x in made]
        types = tuple((x.shape, x.dtype) for x in made)
        pairs = list(zip(cut.reads, arrays, strict=True))
        values = [self._bounds.sizes(read, array, sizes) for read, array in pairs]
        shapes = tuple(array.shape for array in arrays)
        key = tuple(map(_exactly, values)), tuple(sizes), shapes, structure, types
        if not (fork := stage.forks.get(key)):
            rest = cut.remainder
            scope = dict(rest.scope)
            for (read, array), own in zip(pairs, values, strict=True):
                if any(isinstance(x, Expr) for x in own):
                    elements = [shown(x) if isinstance(x, Expr) else x for x in own]
                    array = of_sizes(elements, array.dtype).reshape(array.shape)
                scope[read.name] = array
            slots = map(Slot, range(len(tensors), len(tensors) + len(made)))
            scope |= pytree.unflatten(structure, slots)
            start = dataclasses.replace(rest, scope=scope, types=rest.types + types)
            fork = stage.forks.put(key, _Fork(start))
        return fork, tensors + made

    def _eager_results(
        self, cut: Cut, tensors: list[Any], sizes: Sizes
    ) -> Iterator[tuple[str, Any]]:
        for node in cut.eager:
            if self._has_budget:
                raise _refusal(node.label, "given a memory budget")
            scope = cut.remainder.filled(self._source.graph, tensors)
            for name in filter(lambda name: is_symbolic(scope[name]), node.reads):
                scope[name] = with_sizes(scope[name], lambda size: evaluate(size, sizes))
            with sg.autocast(enabled=False):
                results = run_node(node, scope, self._source.half)
            yield from results.items()


def _exactly(values: list[Any]) -> Hashable:
    """As a key, in which the two zeros differ, and NaN equals itself."""
    return tuple(x.hex() if isinstance(x, float) else x for x in values)


def _refusal(label: str, what: str) -> ValuesNeeded:
    return ValuesNeeded(
        f"{label}: It needs the values of a tensor to know a shape or a branch, so this model "
        f"cannot be {what}."
    )
