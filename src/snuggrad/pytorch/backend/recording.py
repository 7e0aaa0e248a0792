"""What a part of Dynamo's graph does, as plain data: its rules, its writes and what it returns."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from snuggrad.core.errors import SnuggradError
from snuggrad.frontend.base import pytree
from snuggrad.frontend.tensor import Tensor
from snuggrad.pytorch.backend.aliases import CHECKPOINT, NO_GRAD, SOURCE, Alias
from snuggrad.pytorch.backend.checkpoints import note_checkpointed
from snuggrad.pytorch.backend.options import Unsupported
from snuggrad.pytorch.backend.recorder import OwnRule, Recorder
from snuggrad.pytorch.backend.sizes import Layout, are_equal, leaves_of, symbols_in, with_formulas
from snuggrad.pytorch.masks import simplify_masks
from snuggrad.pytorch.program import OperatorCall
from snuggrad.pytorch.translate import Translation

_ASSERTIONS = torch.ops.aten._assert_async.default, torch.ops.aten._assert_async.msg


@dataclass(frozen=True)
class View:
    op: Any
    args: tuple[Any, ...]  # after the tensor
    kwargs: dict[str, Any]
    no_grad: bool


@dataclass(frozen=True)
class Returned:
    """An input or a result, or a view of one that PyTorch takes so that the two share memory."""

    is_input: bool
    number: int
    views: tuple[View, ...] = ()


@dataclass(frozen=True)
class Write:
    input: int
    has_history: bool  # autograd sees it


@dataclass(frozen=True)
class Recording:
    function: Callable[..., Any]  # from our tensors for the inputs, and `numbers`, to the results
    inputs: tuple[Layout, ...]  # the given ones, and then those that are `made`
    made: tuple[Any, ...]  # each a constant tensor, or the formula of a number
    numbers: tuple[Any, ...]
    results: tuple[Layout, ...]
    writes: dict[int, Write]  # the results that are new values of inputs
    returned: Any  # a nest of `Returned`
    device: Any  # where it runs. Tensors on another device are moved there and back.
    is_differentiated: bool  # some operator runs with gradients enabled

    @functools.cached_property
    def symbols(self) -> list[str]:
        """Those that its programs depend on."""
        return sorted(symbols_in((self.numbers, [x.shape for x in (*self.inputs, *self.results)])))


def recording_of(recorder: Recorder, returned: Any, refused: dict[Any, str]) -> Recording:
    """`returned` is a nest of fake tensors. It adds the nodes that have no rule to `refused`."""
    values, inputs = recorder.values, [*recorder.inputs, *recorder.made]
    results = [x for x in inputs if x.version]
    writes = {n: Write(inputs.index(x), x.has_history) for n, x in enumerate(results)}
    aliases = {values.alias_of(x) for x in leaves_of(returned) if torch.is_tensor(x)}
    sharers = Counter(x.base for x in aliases if x)

    def place_of(fake: Any) -> Any:
        if not torch.is_tensor(fake):
            return with_formulas(fake)
        alias = values.alias_of(fake)
        assert alias
        views = tuple(map(_view, alias.views))
        if alias.base in inputs:
            return Returned(True, inputs.index(alias.base), views)
        if sharers[alias.base] == 1 and _fills_base(fake, alias):
            views = ()
        else:
            alias = alias.base
        if alias not in results:
            results.append(alias)
        return Returned(False, results.index(alias), views)

    places = torch.fx.node.map_aggregate(returned, place_of)
    graph = values.graph
    # A failed assertion shows through the results, and there may be no other that has elements.
    results += [Alias(x.args[0]) for x in graph.nodes if x.target in _ASSERTIONS][:1]
    function = function_of(recorder, results, refused)
    nodes = graph.output_node().args[0]
    devices = [x.meta["val"].device for x in graph.nodes if torch.is_tensor(x.meta.get("val"))]
    device = next((x for x in devices if x.type != "cpu"), torch.device("cpu"))
    layouts, given = [Layout.of(x.meta["val"]) for x in recorder.placeholders], len(recorder.inputs)
    made = (x.to(device) if torch.is_tensor(x) else x for x in recorder.made.values())
    return Recording(
        function,
        (*layouts[:given], *(replace(x, device=device) for x in layouts[given:])),
        with_formulas(tuple(made)),
        with_formulas(tuple(x.meta["val"] for x in values.numbers.values())),
        tuple(Layout.of(x.meta["val"]) for x in nodes),
        writes,
        places,
        device,
        any(x.op == "call_function" and not x.meta[NO_GRAD] for x in graph.nodes),
    )


def function_of(recorder: Recorder, results: Sequence[Any], refused: dict[Any, str]) -> Any:
    """From our tensors for the inputs, and the symbolic numbers, to the values of the aliases."""
    values, graph = recorder.values, recorder.values.graph
    graph.output(tuple(map(values.read, results)))
    order = {x: n for n, x in enumerate([*recorder.placeholders, *values.numbers.values()])}
    places = [order[x] for x in graph.find_nodes(op="placeholder")]
    simplify_masks(graph)
    subgraph = _Rules(refused).subgraph(graph)
    return lambda *operands: subgraph(*(operands[n] for n in places))


def _view(node: Any) -> View:
    nest = torch.fx.node.map_arg((node.args[1:], node.kwargs), lambda x: x.meta["val"])
    args, kwargs = with_formulas(nest)
    return View(node.target, args, kwargs, node.meta[NO_GRAD])


def _fills_base(fake: Any, alias: Alias) -> bool:
    base = alias.base.node.meta["val"]
    return alias.parent is None or (are_equal([fake.numel()], [base.numel()]) and is_dense(fake))


class _Rules(Translation):
    def __init__(self, refused: dict[Any, str]) -> None:
        super().__init__()
        self._refused = refused

    def step(self, node: Any) -> OperatorCall | None:
        self.missing.clear()
        call: OperatorCall | None
        if isinstance(node.target, OwnRule):
            name, args = node.target.__name__, self.argument(node.args, node)
            call = OperatorCall(self.value(node), node.target.rule, args, {}, name)
        else:
            name, call = str(node.target), super().step(node)
        if self.missing or call is None:
            self._refused.setdefault(node.meta[SOURCE], self.missing[0][0])
            return None
        notes = name, node.meta[SOURCE], node.meta[NO_GRAD], node.meta.get(CHECKPOINT)
        return replace(call, rule=_Rule(call.rule, *notes))


@dataclass(frozen=True)
class _Rule:
    rule: Callable[..., Any]
    name: str
    source: Any
    no_grad: bool
    checkpoint: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.no_grad:
            leaves, structure = pytree.flatten((args, kwargs))
            args, kwargs = pytree.unflatten(structure, _detached(leaves))
        try:
            result = self.rule(*args, **kwargs)
        except SnuggradError as error:
            raise Unsupported(f"{self.name} ({error})", self.source) from error
        if self.checkpoint is not None:
            note_checkpointed(self.checkpoint, (args, kwargs), result)
        return result


def _detached(leaves: Sequence[Any]) -> list[Any]:
    return [x.detach() if isinstance(x, Tensor) else x for x in leaves]
