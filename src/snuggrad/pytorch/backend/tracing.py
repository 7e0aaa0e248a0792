"""Runs the nodes of Dynamo's graph under the recorder, with the graphs that some of them hold."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from snuggrad.core.dtypes import float32
from snuggrad.core.operators import Op
from snuggrad.frontend.base.handle import node_of, value_of, wrap
from snuggrad.frontend.control_flow import cond
from snuggrad.graph import build
from snuggrad.graph.node import Node
from snuggrad.graph.tape import Joint, Output, recorded
from snuggrad.pytorch.backend import nodes
from snuggrad.pytorch.backend.aliases import CHECKPOINT, SOURCE
from snuggrad.pytorch.backend.nodes import Modes, example_of, has_tensors, is_numbers
from snuggrad.pytorch.backend.options import Unsupported
from snuggrad.pytorch.backend.recorder import Recorder
from snuggrad.pytorch.backend.recording import function_of
from snuggrad.pytorch.backend.sizes import leaves_of


def traced(recorder: Recorder, node: Any, fakes: Mapping[Any, Any]) -> Any:
    """The value of `node`, given those of its operands."""
    if obstacle := nodes.obstacle_in(node):
        raise Unsupported(obstacle)
    name = nodes.shown_name(node)
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        if name not in _HIGHER_ORDER:
            raise Unsupported(name)
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), fakes.__getitem__)
        return _HIGHER_ORDER[name](recorder, *args, **kwargs)
    count = len(recorder.values.graph.nodes)
    with recorder.listening():
        result = nodes.called(node, fakes)
    tensors = [x for x in leaves_of(result) if torch.is_tensor(x)]
    is_idle = count == len(recorder.values.graph.nodes) and name != "getitem"
    is_for_effect = not tensors and not is_numbers(result)
    if is_idle and is_for_effect and has_tensors([fakes[x] for x in node.all_input_nodes]):
        raise Unsupported(name)  # its effect is not one that the dispatcher sees
    if not all(map(recorder.values.alias_of, tensors)):
        raise Unsupported(name)
    return result


def _inlined(recorder: Recorder, body: Any, *operands: Any) -> Any:
    fakes = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in body.graph.nodes:
        if node.op == "get_attr":
            fakes[node] = example_of(node)
        elif node.op.startswith("call"):
            fakes[node] = traced(recorder, node, fakes)
    return torch.fx.node.map_arg(body.graph.output_node().args[0], fakes.__getitem__)


def _checkpointed(recorder: Recorder, body: Any, *operands: Any, **_: Any) -> Any:
    recorder.values.notes.setdefault(CHECKPOINT, object())
    return _inlined(recorder, body, *operands)


class _Body:
    """A graph that is recorded apart. It is called with our tensors, and values for `numbers`."""

    def __init__(self, around: Recorder, body: Any, operands: Sequence[Any]) -> None:
        recorder = Recorder()
        recorder.values.notes = {SOURCE: around.values.notes[SOURCE]}
        fakes = [recorder.add_input(x, True) if torch.is_tensor(x) else x for x in operands]
        self.results = leaves_of(_inlined(recorder, body, *fakes))
        if recorder.made or any(x.version for x in recorder.inputs):
            raise Unsupported("a branch or a backward function with constants or writes")
        refused: dict[Any, str] = {}
        tensors = [x for x in self.results if torch.is_tensor(x)]
        self._function = function_of(recorder, [*map(recorder.values.alias_of, tensors)], refused)
        for what in refused.values():
            raise Unsupported(what)
        self.numbers = [x.meta["val"] for x in recorder.values.numbers.values()]

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        """A result that is no tensor is None."""
        found = iter(self._function(*tensors, *numbers))
        return [next(found) if torch.is_tensor(x) else None for x in self.results]


def _tensors(nest: Any) -> list[Any]:
    return [x for x in leaves_of(nest) if torch.is_tensor(x)]


def _cond(recorder: Recorder, predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    if not torch.is_tensor(predicate):
        return _inlined(recorder, if_true if predicate else if_false, *operands)
    first, second = (_Body(recorder, body, operands) for body in (if_true, if_false))
    if not all(map(torch.is_tensor, first.results)):
        raise Unsupported("cond with results that are no tensors")

    def branch(test: Any, tensors: Any, of_first: Any, of_second: Any) -> Any:
        return cond(test != 0, lambda: first(tensors, of_first), lambda: second(tensors, of_second))

    args = predicate, _tensors(operands), first.numbers, second.numbers
    return recorder.add_call(branch, args, first.results)


def _autograd_function(
    recorder: Recorder, forward: Any, backward: Any, *args: Any, **options: Any
) -> Any:
    """Dynamo's `forward` gives results and saved values, and `backward` a gradient for each arg."""
    versions = [(x, x.base.version) for x in filter(None, map(recorder.values.alias_of, args))]
    with torch.no_grad():
        results, saved = _inlined(recorder, forward, *args)
    outputs = leaves_of(results)
    is_plain = all(map(torch.is_tensor, outputs))
    if not is_plain or any(x.base.version != version for x, version in versions):
        raise Unsupported("an autograd.Function that writes to its inputs, or returns numbers")
    with torch.no_grad(), Modes.now().without_autocast().applied():
        body = _Body(recorder, backward, [*outputs, *saved])
    if len(body.results) != len(args):
        raise Unsupported("an autograd.Function with nested arguments")
    places = [n for n, x in enumerate(args) if torch.is_tensor(x)]
    rule = functools.partial(_with_gradient, body, places, options["non_differentiable_idx"])
    operands = _tensors(args), outputs, _tensors(saved), body.numbers
    found = iter(recorder.add_call(rule, operands, outputs))
    return torch.fx.node.map_aggregate(results, lambda _: next(found))


def _with_gradient(
    backward: _Body,
    places: list[int],
    constants: Sequence[int],
    inputs: Any,
    outputs: Any,
    saved: Any,
    numbers: Any,
) -> list[Any]:
    values, operands = [*map(value_of, outputs)], tuple(map(node_of, inputs))

    def gradients(given: Mapping[int, Node], *_: Any) -> list[Node | None]:
        tangents = [wrap(given.get(n) or build.filled_like(x, 0)) for n, x in enumerate(values)]
        found = backward([*tangents, *saved], numbers)
        return [
            None if found[n] is None else _summed_to(value_of(found[n]), x)
            for n, x in zip(places, operands, strict=True)
        ]

    joint = recorded(build.constant(0, (), float32, values[0].device), Joint(gradients), operands)
    return [
        wrap(x if n in constants else recorded(x, Output(n), (joint,)))
        for n, x in enumerate(values)
    ]


def _summed_to(gradient: Node, like: Node) -> Node:
    """PyTorch takes the gradient of a broadcast input, in any dtype."""
    shape = (1,) * (len(gradient.shape) - len(like.shape)) + like.shape
    axes = [n for n, size in enumerate(gradient.shape) if size != shape[n]]
    return build.cast(build.reshape(build.reduce(Op.ADD, gradient, axes), like.shape), like.dtype)


_HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "autograd_function_apply": _autograd_function,
    "cond": _cond,
    "tag_activation_checkpoint": _checkpointed,
    "wrap": _inlined,
}
