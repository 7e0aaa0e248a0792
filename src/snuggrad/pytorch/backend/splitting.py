"""Cuts Dynamo's graph into parts for snuggrad, around the nodes that only PyTorch can run.

Those nodes stay as the user wrote them, so autograd, autocast and hooks treat them as ever.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode

from snuggrad.graph.tape import GradientError
from snuggrad.pytorch.backend import nodes
from snuggrad.pytorch.backend.aliases import SOURCE
from snuggrad.pytorch.backend.nodes import Modes, example_of, has_tensors, is_numbers
from snuggrad.pytorch.backend.options import Options, Unsupported
from snuggrad.pytorch.backend.part import Part
from snuggrad.pytorch.backend.recorder import Recorder
from snuggrad.pytorch.backend.recording import recording_of
from snuggrad.pytorch.backend.sizes import (
    SYMBOLIC,
    Values,
    evaluated,
    hint_of,
    leaves_of,
    with_formulas,
)
from snuggrad.pytorch.backend.tracing import traced

map_aggregate = torch.fx.node.map_aggregate


def compiled(module: Any, options: Options) -> Callable[..., Any]:
    """A refusal shows only once its node is traced, so a graph that has any is traced again."""
    if transform := nodes.transform_in(module.graph):
        options.leave_to_pytorch([transform])
        return module.forward  # type: ignore[no-any-return]
    examples = [example_of(x) for x in module.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(examples) or FakeTensorMode()
    refused: dict[Any, str] = {}
    while True:
        count = len(refused)
        with Modes.now().applied():
            graph = _Splitter(mode, options, refused).split(module.graph)
        if len(refused) == count:
            options.leave_to_pytorch(refused.values())
            return torch.fx.GraphModule(module, graph).forward  # type: ignore[no-any-return]


class _Draft:
    """A part that is being recorded."""

    def __init__(self) -> None:
        self.recorder = Recorder()
        self.members: dict[Any, Modes] = {}
        self.given: list[Any] = []  # the nodes from outside that have tensors
        self.inputs: dict[int, tuple[Any, Any]] = {}  # by id: each example tensor, and its fake
        self.numbers: dict[Any, Any] = {}  # the other nodes from outside: formulas, and graphs
        self.fakes: dict[Any, Any] = {}  # the value of each node

    def take(self, node: Any) -> None:
        """Make the value of a node from outside an input."""

        def fake(x: Any) -> Any:
            if torch.is_tensor(x) and id(x) not in self.inputs:
                self.inputs[id(x)] = x, self.recorder.add_input(x, x.requires_grad)
            return self.inputs[id(x)][1] if torch.is_tensor(x) else x

        example = example_of(node)
        if has_tensors(example):
            self.given.append(node)
        elif is_numbers(example):
            self.numbers[node] = with_formulas(example)
        elif isinstance(example, torch.fx.GraphModule):
            self.numbers[node] = example
        else:
            raise Unsupported(f"an operator that takes a {type(example).__name__}")
        self.fakes[node] = map_aggregate(example, fake) if has_tensors(example) else example


class _Splitter:
    """Builds the graph that PyTorch runs: calls of parts, and the nodes that are `refused`."""

    def __init__(self, mode: Any, options: Options, refused: dict[Any, str]) -> None:
        self._mode, self._options, self._refused = mode, options, refused
        self._known = len(refused)  # if more are added, this attempt's graph is dropped
        self._graph = torch.fx.Graph()
        self._copies: dict[Any, Any] = {}
        self._symbols: dict[str, Any] = {}  # the node that gives each
        self._draft = _Draft()

    def split(self, graph: Any) -> Any:
        switches: dict[Any, Any] = {}
        for node in graph.nodes:
            example = example_of(node)
            takes_tensors = has_tensors([*map(example_of, node.all_input_nodes)])
            if node.op in ("placeholder", "get_attr") or _unwraps_number(node):
                self._copy(node)
            elif node.op == "output" or node in self._refused:
                self._finish_part()
                self._copy(node)
            elif self._follows_from_symbols(node):
                continue
            elif takes_tensors or example is not None:
                self._record(node)
            else:  # it sets a mode, or checks sizes
                is_operator = isinstance(node.target, torch._ops.OperatorBase)
                if not is_operator and switches.keys() >= {*node.all_input_nodes}:
                    switches[node] = nodes.called(node, switches)
                self._copy(node)
        return self._graph

    def _follows_from_symbols(self, node: Any) -> bool:
        if not nodes.gives_sizes(node) or node in self._refused:
            return False
        symbolic = (x for x in leaves_of(example_of(node)) if isinstance(x, SYMBOLIC))
        return all(str(s) in self._symbols for x in symbolic for s in x.node.expr.free_symbols)

    def _copy(self, node: Any) -> None:
        self._copies[node] = self._graph.node_copy(node, self._copy_of)
        if isinstance(example := example_of(node), SYMBOLIC) and hint_of(example) is not None:
            for expr in (example.node._expr, example.node.expr):
                if expr.is_Symbol:
                    self._symbols.setdefault(str(expr), node)

    def _copy_of(self, node: Any) -> Any:
        if node not in self._copies and len(self._refused) > self._known:
            return None
        if node not in self._copies:
            function = _Numbers(with_formulas(example_of(node)), list(self._symbols))
            self._copies[node] = self._graph.call_function(function, self._symbol_nodes())
        return self._copies[node]

    def _symbol_nodes(self) -> tuple[Any, ...]:
        return tuple(self._copies[x] for x in self._symbols.values())

    def _record(self, node: Any) -> None:
        draft = self._draft
        draft.recorder.values.notes = {SOURCE: node}
        try:
            if obstacle := nodes.obstacle_in(node):  # before its operands become inputs
                raise Unsupported(obstacle)
            with self._mode:
                for x in node.all_input_nodes:
                    if x not in draft.fakes:
                        draft.take(x)
                draft.fakes[node] = traced(draft.recorder, node, draft.fakes)
            draft.members[node] = Modes.now()
        except Unsupported as error:
            self._refused[node], self._draft = error.what, _Draft()
        except (RuntimeError, AssertionError) as error:  # of a decomposition, on fake tensors
            reason = f"{nodes.shown_name(node)} ({type(error).__name__} in tracing)"
            self._refused[node], self._draft = reason, _Draft()

    def _finish_part(self) -> None:
        draft, self._draft = self._draft, _Draft()
        if not draft.members:
            return
        outside = {x for node in draft.members for x in node.users if x not in draft.members}
        readers = {x for x in outside if not self._follows_from_symbols(x)}
        used = [x for x in draft.members if not readers.isdisjoint(x.users)]
        recording = recording_of(draft.recorder, [draft.fakes[x] for x in used], self._refused)
        if len(self._refused) > self._known:
            return
        in_pytorch = functools.partial(_in_pytorch, draft.members, draft.given, draft.numbers, used)
        part = Part(recording, list(self._symbols), in_pytorch, self._options)
        hints = {name: hint_of(example_of(x)) for name, x in self._symbols.items()}
        wanted = tuple(x.requires_grad for x, _ in draft.inputs.values())
        try:
            part.variant_for(hints, wanted if recording.is_differentiated else ())
        except Unsupported as error:
            self._refused[error.source] = error.what
        except GradientError as error:
            self._refused |= dict.fromkeys(draft.members, f"a gradient ({error})")
        givers = {key: x for node in draft.given for key, x in self._tensors_of(node).items()}
        tensors = map(givers.__getitem__, draft.inputs)
        call = self._graph.call_function(part, (*self._symbol_nodes(), *tensors))
        for n, node in enumerate(used):
            self._copies[node] = self._graph.call_function(operator.getitem, (call, n))

    def _tensors_of(self, node: Any) -> dict[int, Any]:
        """By the ids of their examples."""
        copy, example = self._copy_of(node), example_of(node)
        if torch.is_tensor(example):
            return {id(example): copy}
        leaves = self._graph.call_function(leaves_of, (copy,))
        places = {id(x): n for n, x in enumerate(leaves_of(example)) if torch.is_tensor(x)}
        return {
            k: self._graph.call_function(operator.getitem, (leaves, n)) for k, n in places.items()
        }


def _unwraps_number(node: Any) -> bool:
    """Dynamo passes a float that changes as a tensor, and calls `item` on it."""
    if node.op != "call_method" or node.target != "item" or node.args[0].op != "placeholder":
        return False
    return isinstance(x := example_of(node), torch.SymFloat) and hint_of(x) is not None


class _Numbers:
    __name__ = "numbers"  # for FX

    def __init__(self, formulas: Any, symbols: Sequence[str]) -> None:
        self._formulas, self._symbols = formulas, symbols

    def __call__(self, *values: Any) -> Any:
        return evaluated(self._formulas, dict(zip(self._symbols, values, strict=True)))


def _in_pytorch(
    members: dict[Any, Modes],
    given: list[Any],
    numbers: dict[Any, Any],
    used: list[Any],
    symbols: Values,
    tensors: Sequence[Any],
) -> list[Any]:
    """Runs a part's own nodes, for a call that its programs cannot take."""
    values = {x: evaluated(own, symbols) for x, own in numbers.items()}
    keys = (id(x) for x in leaves_of([*map(example_of, given)]) if torch.is_tensor(x))
    real = dict(zip(dict.fromkeys(keys), tensors, strict=True))
    for node in given:
        nest = evaluated(with_formulas(example_of(node)), symbols)
        values[node] = map_aggregate(nest, lambda x: real.get(id(x), x))
    for node, modes in members.items():
        with modes.applied():
            values[node] = nodes.called(node, values)
    return [values[x] for x in used]
