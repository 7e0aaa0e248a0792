"""Has PyTorch trace a module, and reduce the graph to the operators that have rules."""

from __future__ import annotations

import copy
import inspect
import operator
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from snuggrad.core.errors import InputError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.sizes import Dim
from snuggrad.frontend.tensor import Tensor
from snuggrad.pytorch.program import by_name
from snuggrad.pytorch.rules import RULES
from snuggrad.pytorch.tensors import to_torch

aten = torch.ops.aten

_library = torch.library.Library("snuggrad", "DEF")
_library.define("stop_gradient(Tensor x) -> Tensor")
_library.impl("stop_gradient", torch.clone, "CompositeExplicitAutograd")


def name_of(target: Any) -> str:
    """The key of an operator in the table of rules."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removeprefix("aten.").removesuffix(".default")
    return f"python.{target.__name__}" if inspect.isroutine(target) else str(target.__name__)


def origin_of(node: Any) -> str:
    """The module that a node comes from."""
    path, kind = [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1]
    return f"{path} ({str(kind).rpartition('.')[2]})" if path else "the model's own forward"


def positional_names(module: Any) -> tuple[str, ...]:
    parameters = inspect.signature(module.forward).parameters.values()
    return tuple(x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD)


def export(
    module: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    dynamic: Mapping[str, Mapping[int, Dim]],
) -> tuple[Any, list[tuple[str, str]]]:
    """The `ExportedProgram`, and what it leaves out of the module."""
    device = next((x.device for x in (*module.parameters(), *module.buffers())), None)
    args, kwargs = pytree.tree_map(lambda x: _example(x, device), (args, dict(kwargs)))
    shapes = _dynamic_shapes(by_name(positional_names(module), args, kwargs), dynamic)
    try:
        with torch.enable_grad(), _CustomGradients() as custom:
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    except Exception as error:  # the model's own code runs here, and may raise anything
        hint = " Pass use_cache=False." if "Cache" in str(error) else ""
        raise InputError(
            f"torch.export cannot trace this {type(module).__name__}.{hint}\n{error}"
        ) from error
    hooked = [
        ("a backward hook", path or "the model")
        for path, x in module.named_modules()
        if x._backward_hooks or x._backward_pre_hooks
    ]
    return program, [("a torch.autograd.Function", name) for name in custom.names] + hooked


def _example(x: Any, device: Any) -> Any:
    """Each example gets its own tensor, or export would take `labels=ids` to be `ids` for good."""
    if isinstance(x, Tensor | np.ndarray):
        x = to_torch(x if isinstance(x, Tensor) else xp.asarray(x, device="reference"))
    return x.detach().to(device, copy=True) if isinstance(x, torch.Tensor) else x


def _dynamic_shapes(given: dict[str, Any], dynamic: Mapping[str, Mapping[int, Dim]]) -> Any:
    shapes, dims = torch.export.ShapesCollection(), dict[Dim, Any]()
    for name, axes in dynamic.items():
        if not isinstance(x := given.get(name), torch.Tensor):
            raise InputError(f"`dynamic` names {name!r}, which is no tensor among the examples.")
        if not isinstance(axes, Mapping) or not all(
            isinstance(dim, Dim) and axis in range(-x.ndim, x.ndim) for axis, dim in axes.items()
        ):
            raise InputError(f"`dynamic` must map axes of {name} to sg.Dim, not be {axes!r}.")
        for axis, dim in axes.items():
            if not max(dim.min, 2) <= x.shape[axis] <= dim.max:
                raise InputError(
                    f"The example of {name} has the size {x.shape[axis]} for {dim}. It must lie "
                    "within the bounds, and be at least 2, since PyTorch fixes sizes of 0 and 1."
                )
            dims.setdefault(dim, torch.export.Dim(f"d{len(dims)}", min=dim.min, max=dim.max))
        shapes[x] = {axis % x.ndim: dims[dim] for axis, dim in axes.items()}
    return shapes if dynamic else None


class _CustomGradients(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notices each `torch.autograd.Function`, since export keeps only its forward."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch._C._is_fwd_grad_enabled():  # as it is inside one
            frame: Any = sys._getframe()
            while frame and frame.f_code is not torch.autograd.Function.apply.__code__:
                frame = frame.f_back
            if frame:
                self.names.add(frame.f_locals["cls"].__name__)
        return func(*args, **(kwargs or {}))


def decomposed(program: Any) -> tuple[Any, list[tuple[str, str]]]:
    """A copy without mutation and with few kinds of operators, and what could not be kept."""
    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    lost = []
    for module in program.graph_module.modules():
        lost += _mark_stopped_gradients(module.graph)
        module.recompile()
    table = torch.export.default_decompositions()
    for op in [op for op in table if name_of(op) in RULES]:
        table.pop(op)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of torch's, about its own code
        return program.run_decompositions(table), lost


def _mark_stopped_gradients(graph: Any) -> list[tuple[str, str]]:
    """Decomposing forgets `detach` and `no_grad`, so an operator of our own stands for them.

    It goes before each reader, since a detached tensor still sees later writes to its base.
    """
    stopped, lost = set(), []
    for node in list(graph.nodes):
        schema = getattr(node.target, "_schema", None)
        alias = schema.arguments[0].alias_info if schema and schema.arguments else None
        base = node.args[0] if alias and node.args else None
        if _stops_gradient(node) or (node.target is operator.getitem and node.args[0] in stopped):
            stopped.add(node)
            continue
        if isinstance(base, torch.fx.Node) and base in stopped and alias and not alias.is_write:
            stopped.add(node)
            continue
        for x in node.all_input_nodes:
            value = x.meta.get("val")
            if x not in stopped or not (torch.is_tensor(value) and value.is_floating_point()):
                continue
            if x is base:
                lost.append((f"{node.target} on a detached tensor", origin_of(node)))
                continue
            with graph.inserting_before(node):
                marked = graph.call_function(torch.ops.snuggrad.stop_gradient.default, (x,))
            marked.meta = dict(x.meta)
            node.replace_input_with(x, marked)
    return lost


def _stops_gradient(node: Any) -> bool:
    if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
        return not node.args[0]
    if node.target is aten.detach_.default:  # torch.tensor(...) ends with one
        return node.args[0].target is not aten.lift_fresh_copy.default
    return node.target is aten.detach.default
