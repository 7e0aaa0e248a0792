"""Marks where gradients stop, with operators of our own, since decomposing forgets it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._export.passes import replace_set_grad_with_hop_pass as grad_blocks

from snuggrad.pytorch.names import Missing, arguments_of, origin_of, written_by
from snuggrad.pytorch.tensors import address_of

aten = torch.ops.aten
_NO_GRAD = "snuggrad_no_grad"  # a key of a node's `meta`

_library = torch.library.Library("snuggrad", "DEF")
_library.define("stop_gradient(Tensor x) -> Tensor")
_library.impl("stop_gradient", torch.clone, "CompositeExplicitAutograd")
# The value of `new`, whose gradient goes to `old`: autograd does not see a write under no_grad.
_library.define("overwritten(Tensor old, Tensor new) -> Tensor")
_library.impl("overwritten", lambda old, new: new.clone(), "CompositeExplicitAutograd")

# These return their argument itself, with its history, if they have nothing to do.
_MAY_RETURN_SELF = {"to", "type_as", "contiguous", "positive", "resolve_conj", "resolve_neg"}
_MAY_RETURN_SELF |= {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_MAY_RETURN_SELF |= {"conj", "real", "atleast_1d", "atleast_2d", "atleast_3d", "flatten"}


@contextlib.contextmanager
def noting_no_grad() -> Iterator[None]:
    """Export drops a `no_grad` block that holds a loop or a branch, so its nodes get a note."""
    split = grad_blocks.sequential_split

    def noted(module: Any, *args: Any) -> Any:
        is_enabled = True
        for node in module.graph.nodes:
            if node.target is torch._C._set_grad_enabled:
                is_enabled = node.args[0]
            elif not is_enabled:
                node.meta[_NO_GRAD] = True
        return split(module, *args)

    with mock.patch.object(grad_blocks, "sequential_split", noted):
        yield


def mark_gradients(module: Any) -> Missing:
    """Changes a graph module in place, and gives what could not be kept."""
    marker = _Marker()
    marker.walk(module, [], is_enabled=True, is_root=True)
    return marker.lost


class _Marker:
    def __init__(self) -> None:
        self.detached: set[Any] = set()  # views without history, which see writes to their base
        self.lost: Missing = []

    def walk(self, module: Any, operands: Sequence[Any], is_enabled: bool, is_root: bool) -> None:
        graph = module.graph
        for inner, outer in zip(graph.find_nodes(op="placeholder"), operands, strict=False):
            if outer in self.detached:
                self.detached.add(inner)
        for node in list(graph.nodes):
            if node.op == "output" and is_root:
                self.stop_inputs(node)
            elif region := _region(node):
                is_switch = node.target is torch.ops.higher_order.wrap_with_set_grad_enabled
                self.walk(*region, node.args[0] if is_switch else is_enabled, is_root=False)
            elif node.op == "call_function":
                own = is_enabled and _NO_GRAD not in node.meta
                for body, given in _branches(node):
                    self.walk(body, given, own, is_root=True)
                self.visit(node, own)
        module.recompile()

    def visit(self, node: Any, is_enabled: bool) -> None:
        call = node.args[0] if node.target is operator.getitem else node
        if region := _region(call):
            if region[0].graph.output_node().args[0][node.args[1]] in self.detached:
                self.detached.add(node)
        elif node.target is aten.detach.default and _is_new(base := node.args[0]):
            # It shares memory with nothing, so it may be written to. `torch.zeros` ends like this.
            if any(map(_is_float, base.all_input_nodes)) and "_like" not in str(base.target):
                node.target = torch.ops.snuggrad.stop_gradient.default
        elif _is_detach(node):
            self.detached.add(node)
        elif written := written_by(node):
            self.write(node, written, is_enabled)
        elif (base := _base(call)) is not None:
            if base in self.detached or not (is_enabled or _returns_self(call, base)):
                self.detached.add(node)
        elif is_enabled:
            self.stop_inputs(node)
        elif _is_float(node) and not all(map(_only_computes, users := list(node.users))):
            with node.graph.inserting_after(node):
                stopped = _call(torch.ops.snuggrad.stop_gradient, node, node)
            for user in users:
                user.replace_input_with(node, stopped)

    def write(self, node: Any, written: list[Any], is_enabled: bool) -> None:
        if written[0] in self.detached:
            self.detached.add(node)
        sources = [x for x in node.all_input_nodes if _is_float(x) and x not in self.detached]
        if is_enabled and sources:
            self.stop_inputs(node, but=written)
        for x in filter(_is_float, written):
            if is_enabled and x not in self.detached:
                continue
            if is_enabled and any(map(_may_have_history, sources)):
                self.lost.append((f"{node.target} on a detached tensor", origin_of(node)))
            elif hasattr(node.target, "tags") and torch.Tag.inplace_view in node.target.tags:
                continue
            with node.graph.inserting_before(node):
                old = _call(aten.clone, x, x)
            with node.graph.inserting_before(node.next):
                _call(aten.copy_, x, x, _call(torch.ops.snuggrad.overwritten, x, old, x))

    def stop_inputs(self, node: Any, but: Sequence[Any] = ()) -> None:
        """The mark goes before each reader, so that it sees the writes until then."""
        # Batch norm writes to its statistics, although its schema does not say so.
        but = [*but, *(x for name, x in arguments_of(node).items() if name.startswith("running_"))]
        for x in node.all_input_nodes:
            if x in self.detached and _is_float(x) and x not in but:
                with node.graph.inserting_before(node):
                    node.replace_input_with(x, _call(torch.ops.snuggrad.stop_gradient, x, x))


def _call(op: Any, like: Any, *args: Any) -> Any:
    node = like.graph.call_function(op.default, args)
    node.meta = dict(like.meta)
    return node


def _region(node: Any) -> tuple[Any, Sequence[Any]] | None:
    """The body and the operands of a `with` block that sets the gradient mode or autocast."""
    wraps = torch.ops.higher_order
    if node.target not in (wraps.wrap_with_set_grad_enabled, wraps.wrap_with_autocast):
        return None
    at = next(n for n, x in enumerate(node.args) if isinstance(x, torch.fx.Node))
    return getattr(node.graph.owning_module, node.args[at].target), node.args[at + 1 :]


def _branches(node: Any) -> list[tuple[Any, Sequence[Any]]]:
    """Each body of a `torch.cond` or a `torch.while_loop`, with its operands."""
    if node.target is torch.ops.higher_order.cond:
        bodies, operands = node.args[1:3], node.args[3]
    elif node.target is torch.ops.higher_order.while_loop:  # its carries are new in each step
        bodies, operands = node.args[:2], [*(None for _ in node.args[2]), *node.args[3]]
    else:
        return []
    return [(getattr(node.graph.owning_module, x.target), operands) for x in bodies]


def _is_float(node: Any) -> bool:
    return torch.is_tensor(value := node.meta.get("val")) and bool(value.is_floating_point())


def _is_detach(node: Any) -> bool:
    if node.target is aten.detach_.default:  # torch.tensor(...) ends with one
        return node.args[0].target is not aten.lift_fresh_copy.default
    return node.target is aten.detach.default


def _is_new(node: Any) -> bool:
    """Whether it is a new tensor, with one user."""
    return len(node.users) == 1 and _only_computes(node)


def _may_have_history(node: Any) -> bool:
    return node.target is not torch.ops.snuggrad.stop_gradient.default


def _base(node: Any) -> Any:
    """The first argument, if the result shares its memory. A schema says only that it may."""
    if not (node.args and isinstance(base := node.args[0], torch.fx.Node)):
        return None
    own, theirs = node.meta.get("val"), base.meta.get("val")
    own = own[0] if isinstance(own, list | tuple) and own else own
    if not (torch.is_tensor(own) and torch.is_tensor(theirs)):
        return None
    return base if address_of(own) == address_of(theirs) else None


def _returns_self(node: Any, base: Any) -> bool:
    if getattr(node.target, "_opname", None) not in _MAY_RETURN_SELF:
        return False
    return bool(node.meta["val"].ndim == base.meta["val"].ndim)


def _only_computes(node: Any) -> bool:
    """Whether it makes a new tensor, which is then marked in place of its operands."""
    return hasattr(node.target, "_schema") and not written_by(node) and _base(node) is None
