"""Turns an FX graph into calls of our rules, or lists all that stands in the way."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from snuggrad.core.errors import InputError
from snuggrad.frontend.base.sizes import Dim
from snuggrad.pytorch.functions import WITH_GRADIENT, backward_nodes
from snuggrad.pytorch.names import Missing, name_of, origin_of
from snuggrad.pytorch.padding import with_padding
from snuggrad.pytorch.program import ARGUMENT, ExportedGraph, OperatorCall, Subgraph, Value, by_name
from snuggrad.pytorch.promotion import with_promotion
from snuggrad.pytorch.rules import RULES
from snuggrad.pytorch.rules.functions import with_gradient
from snuggrad.pytorch.rules.layers import RESULTS
from snuggrad.pytorch.tensors import DTYPES

# Arguments that say where or how PyTorch computes, and not what.
_IGNORED = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "cudnn_enable"}
_IGNORED |= {"cudnn_enabled", "implicit", "sparse", "sparse_grad", "sorted", "stable"}
_STATE = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR


class Translation:
    """Notes in `missing` all that has no rule. `ranges` has the bounds of the symbols of sizes."""

    def __init__(
        self, missing: Missing | None = None, ranges: Mapping[Any, Any] | None = None
    ) -> None:
        self.missing = [] if missing is None else missing
        self.ranges = ranges or {}

    def program(self, exported: Any, positional: tuple[str, ...]) -> ExportedGraph:
        graph, signature = exported.graph, exported.graph_signature
        state, leaves = {}, []
        for spec, node in zip(
            signature.input_specs, graph.find_nodes(op="placeholder"), strict=True
        ):
            if spec.kind in _STATE:
                state[self.value(node)] = spec.target
            elif spec.kind is InputKind.USER_INPUT and hasattr(spec.arg, "value"):
                leaves.append(spec.arg.value)
            elif spec.kind is InputKind.USER_INPUT and torch.is_tensor(node.meta["val"]):
                leaves.append(self.value(node))
                if None in leaves[-1].shape:
                    self.missing.append(("a size that is derived from another", node.name))
            else:
                self.missing.append(("an input that is no tensor and no constant", node.name))
                leaves.append(None)
        steps = self.steps(graph)
        updates, results = {}, []
        for spec, x in zip(signature.output_specs, graph.output_node().args[0], strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(self.argument(x, graph.output_node()))
            elif spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
                updates[spec.target] = self.value(x)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                updates[ARGUMENT + spec.target] = self.value(x)
            else:
                self.missing.append((spec.kind.name.lower().replace("_", " "), str(spec.target)))
        args, kwargs = self.nest(exported.call_spec.in_spec, iter(leaves))
        result = self.nest(exported.call_spec.out_spec, iter(results))
        self.refuse_missing()
        arguments = by_name(positional, args, kwargs)
        return ExportedGraph(positional, arguments, state, tuple(steps), updates, result)

    def subgraph(self, graph: Any) -> Subgraph:
        names = [node.name for node in graph.find_nodes(op="placeholder")]
        steps = self.steps(graph)
        return Subgraph(
            names, steps, self.argument(graph.output_node().args[0], graph.output_node())
        )

    def steps(self, graph: Any) -> list[OperatorCall]:
        backward = backward_nodes(graph)
        for node in filter(_is_assertion, backward):
            self.missing.append(("a backward that branches on its gradient", origin_of(node)))
        steps = (
            self.function(x, backward) if x.target is WITH_GRADIENT else self.step(x)
            for x in _needed(graph)
            if x not in backward
        )
        return [*filter(None, steps)]

    def function(self, node: Any, backward: set[Any]) -> OperatorCall:
        """The results of a `torch.autograd.Function`, with its backward as a graph."""
        results, inputs, cotangents, gradients = node.args
        own, others, pending = set(), [], list(gradients)
        while pending:
            if (x := pending.pop()) in own or x in cotangents or x in others:
                continue
            if x in backward:
                own.add(x)
                pending += x.all_input_nodes
            else:
                others.append(x)
        names = [x.name for x in (*cotangents, *others)]
        steps = [*filter(None, map(self.step, sorted(own)))]
        results, inputs, gradients, saved = self.argument(
            (results, inputs, gradients, others), node
        )
        args = results, inputs, Subgraph(names, steps, gradients), saved
        origin = f"a torch.autograd.Function, in {origin_of(node)}"
        return OperatorCall(self.value(node), with_gradient, args, {}, origin)

    def refuse_missing(self) -> None:
        places: dict[str, list[str]] = {}
        for what, where in dict.fromkeys(self.missing):
            places.setdefault(what, []).append(where)
        lines = [
            f"\n  {what}, in {', '.join(at[:3])}" + (f" and {len(at) - 3} more" if at[3:] else "")
            for what, at in places.items()
        ]
        if lines:
            raise InputError(f"The model uses what snuggrad does not support:{''.join(lines)}")

    def step(self, node: Any) -> OperatorCall | None:
        name, where = name_of(node.target), origin_of(node)
        shown = str(node.target) if hasattr(node.target, "_schema") else name
        if (rule := RULES.get(name)) is None:
            self.missing.append((shown, where))
            return None
        if node.target is operator.getitem:
            source = name_of(node.args[0].target)
            if source in RESULTS and node.args[1] not in RESULTS[source]:
                self.missing.append((f"result {node.args[1]} of aten.{source}", where))
            if "unique" in source and node.args[1] and node.meta["val"].dtype != torch.int64:
                what = f"aten.{source}'s inverse or counts, whose dtype this PyTorch gets wrong"
                self.missing.append((what, where))
        args, kwargs = node.args, node.kwargs
        if hasattr(node.target, "_schema"):
            args, kwargs = self.fitted(node, rule)
        args, kwargs = self.argument((args, kwargs), node)
        rule = with_padding(with_promotion(rule, node), node)
        return OperatorCall(self.value(node), rule, args, kwargs, f"{shown}, in {where}")

    def fitted(self, node: Any, rule: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that `rule` takes. Any other must have its default."""
        parameters = inspect.signature(rule).parameters
        room = sum(x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters.values())
        args, kwargs = [], {}
        for place, x in enumerate(node.target._schema.arguments):
            is_given = place < len(node.args)
            value = node.args[place] if is_given else node.kwargs.get(x.name, x.default_value)
            if x.name == "dtype" and x.name in parameters:
                value = node.meta["val"].dtype
            if not x.kwarg_only and place < room:
                args.append(value)
            elif x.kwarg_only and x.name in parameters:
                kwargs[x.name] = value
            elif x.name not in _IGNORED and value != x.default_value:
                self.missing.append((f"{node.target} with {x.name}={value}", origin_of(node)))
        return tuple(args), kwargs

    def argument(self, x: Any, user: Any) -> Any:
        match x:
            case torch.fx.Node(op="get_attr"):
                return self.subgraph(getattr(x.graph.owning_module, x.target).graph)
            case torch.fx.Node():
                return self.value(x)
            case tuple() | list():
                return tuple(self.argument(item, user) for item in x)
            case dict():
                return {key: self.argument(item, user) for key, item in x.items()}
            case torch.dtype():
                return self.dtype(x, user)
        return x

    def dtype(self, dtype: Any, node: Any) -> Any:
        if dtype not in DTYPES:
            self.missing.append((str(dtype), origin_of(node)))
        return DTYPES.get(dtype)

    def value(self, node: Any) -> Value:
        if not torch.is_tensor(x := node.meta.get("val")):
            return Value(node.name)
        return Value(node.name, self.dtype(x.dtype, node), tuple(map(self.size, x.shape)))

    def size(self, size: Any) -> int | Dim | None:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        bounds = self.ranges.get(size.node.expr)
        if bounds is None or not size.node.expr.is_Symbol:
            return None
        least, most = max(bounds.lower, 0), min(bounds.upper, sys.maxsize)
        return Dim(str(size.node.expr), min=int(least), max=int(most))

    def nest(self, spec: Any, leaves: Iterator[Any]) -> Any:
        """One of PyTorch's trees, made of containers that `jit` can take apart."""
        if spec.is_leaf():
            return next(leaves)
        items = [self.nest(spec.child(n), leaves) for n in range(spec.num_children)]
        keys = spec.context
        if spec.type in (tuple, list):
            return spec.type(items)
        if spec.type in (dict, OrderedDict):
            return spec.type(zip(keys, items, strict=True))
        if spec.type is namedtuple:
            return keys(*items)
        if isinstance(keys, list) and keys and isinstance(keys[0], list):
            keys = keys[0]  # a dataclass also lists its fields that are None
        if keys is None and issubclass(spec.type, tuple):
            keys = list(spec.type.__match_args__)  # as from torch.topk
        if isinstance(keys, list) and len(keys) == len(items):
            return _record(spec.type.__name__, tuple(keys))(*items)
        self.missing.append((f"the container {spec.type.__name__}", "the arguments or results"))
        return None


def _needed(graph: Any) -> list[Any]:
    """The calls that the results depend on, and the checks of sizes and values."""
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in needed or _is_assertion(node):
            needed.update([node, *node.all_input_nodes])
    return [node for node in graph.nodes if node in needed and node.op == "call_function"]


def _is_assertion(node: Any) -> bool:
    return str(node.target).startswith(("aten._assert_scalar", "aten._assert_async"))


@functools.cache
def _record(name: str, keys: tuple[str, ...]) -> Any:
    """A named tuple that also takes names as indices, like the outputs of transformers."""

    def item(self: Any, key: Any) -> Any:
        return getattr(self, key) if isinstance(key, str) else tuple.__getitem__(self, key)

    return type(name, (namedtuple(name, keys),), {"__getitem__": item, "__slots__": ()})
