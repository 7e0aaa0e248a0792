"""Turns views and writes into a graph of values.

Each tensor is a base or a view of another. A write gives the base a new value, through the inverse
of each view on the way, and the other views are then taken again when they are read.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from snuggrad.pytorch import gradients  # noqa: F401 (it defines snuggrad.overwritten)
from snuggrad.pytorch.backend.options import Unsupported
from snuggrad.pytorch.backend.sizes import SYMBOLIC, are_equal

aten = torch.ops.aten

# Keys of a node's `meta`
SOURCE = "snuggrad_source"  # the node of Dynamo's graph
NO_GRAD = "snuggrad_no_grad"  # no gradient passes to its operands
TRACKED = "snuggrad_tracked"  # it depends on a tensor that requires a gradient
CHECKPOINT = "snuggrad_checkpoint"  # the outermost `checkpoint` around it

_RESHAPES = {aten.view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, aten.alias}
_RESHAPES |= {aten.detach, aten.expand}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}


@dataclass(eq=False)
class Alias:
    node: Any  # its value when the base had been written `version` times
    parent: Alias | None = None
    view: Any = None  # the node that first took it from its parent
    version: int = 0
    has_history: bool = False  # of a base: whether autograd has seen a write to it

    @property
    def base(self) -> Alias:
        return self if self.parent is None else self.parent.base

    @property
    def views(self) -> list[Any]:
        """Those that lead from the base to it."""
        return [] if self.parent is None else [*self.parent.views, self.view]


class ValueGraph:
    """An FX graph without mutation, and the node of each fake tensor in it."""

    def __init__(self) -> None:
        self.graph = torch.fx.Graph()
        self.notes: dict[str, Any] = {}  # for the `meta` of new nodes
        self.numbers: dict[Any, Any] = {}  # the placeholder of each symbolic number, by its formula
        self._aliases: dict[int, tuple[Any, Alias]] = {}  # by id, with the tensor to keep that id

    def alias_of(self, fake: Any) -> Alias | None:
        return self._aliases.get(id(fake), (None, None))[1]

    def name(self, fake: Any, alias: Alias) -> Alias:
        self._aliases[id(fake)] = fake, alias
        return alias

    def placeholder(self, value: Any, is_tracked: bool = False) -> Any:
        node = self.graph.placeholder("given")
        node.meta = {"val": value, TRACKED: is_tracked}
        return node

    def add(self, op: Any, args: Any, kwargs: Any, value: Any, no_grad: bool = False) -> Any:
        args, kwargs = torch.fx.node.map_aggregate((tuple(args), kwargs), self._argument)
        node = self.graph.create_node("call_function", op, args, kwargs, name="value")
        is_tracked = not no_grad and any(x.meta[TRACKED] for x in node.all_input_nodes)
        is_tracked &= not torch.is_tensor(value) or value.is_floating_point()
        node.meta = {**self.notes, "val": value, NO_GRAD: no_grad, TRACKED: is_tracked}
        return node

    def _argument(self, x: Any) -> Any:
        if isinstance(x, SYMBOLIC):
            if x.node.expr not in self.numbers:
                self.numbers[x.node.expr] = self.placeholder(x)
            return self.numbers[x.node.expr]
        return self.read(self._aliases[id(x)][1]) if torch.is_tensor(x) else x

    def read(self, alias: Alias) -> Any:
        if alias.parent and alias.version != alias.base.version:
            view, version = alias.view, alias.base.version
            args = self.read(alias.parent), *view.args[1:]
            node = self.add(view.target, args, view.kwargs, view.meta["val"], view.meta[NO_GRAD])
            alias.node, alias.version = node, version
        return alias.node

    def write(self, alias: Alias, node: Any, no_grad: bool) -> None:
        path = [alias]
        while path[-1].parent:
            path.append(path[-1].parent)
        changes = []
        if no_grad:
            node = self._unseen_by_autograd(self.read(alias), node)
        for own in path:
            changes.append((own, node))
            if own.parent:
                before = self.read(own.parent)
                if own.view.meta[NO_GRAD] and node.meta[TRACKED]:
                    raise Unsupported("a write that gives a detached tensor a gradient")
                node = self._inverse(own.view, before, node)
                if own.view.meta[NO_GRAD]:
                    node, no_grad = self._unseen_by_autograd(before, node), True
        version = alias.base.version + 1
        alias.base.has_history |= not no_grad
        for own, node in changes:
            own.node, own.version = node, version

    def _unseen_by_autograd(self, old: Any, new: Any) -> Any:
        if not (like := old.meta["val"]).is_floating_point():
            return new
        return self.add(torch.ops.snuggrad.overwritten.default, (old, new), {}, like)

    def _inverse(self, view: Any, parent: Any, node: Any) -> Any:
        """`parent`, with `node` in the place of `view`."""
        op, like, own = view.target, parent.meta["val"], view.meta["val"]
        if op in _SCATTERS:
            return self.add(_SCATTERS[op], (parent, node, *view.args[1:]), view.kwargs, like)
        if op is aten.permute.default:
            axes = [axis % like.ndim for axis in view.args[1]]
            return self.add(op, (node, [*map(axes.index, range(like.ndim))]), {}, like)
        if op in (aten.t.default, aten.transpose.int):
            return self.add(op, (node, *view.args[1:]), {}, like)
        is_same = own.dtype is like.dtype and are_equal([own.numel()], [like.numel()])
        if op.overloadpacket in _RESHAPES and is_same:
            return self.add(aten.view.default, (node, list(like.shape)), {}, like)
        raise Unsupported(f"a write through {op}")
