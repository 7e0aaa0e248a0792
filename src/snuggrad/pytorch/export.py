"""Has PyTorch trace a module, and reduce the graph to the operators that have rules."""

from __future__ import annotations

import copy
import inspect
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
from snuggrad.pytorch.gradients import mark_gradients, noting_no_grad
from snuggrad.pytorch.hooks import module_hooks, watching_autograd
from snuggrad.pytorch.names import Missing, name_of
from snuggrad.pytorch.program import by_name
from snuggrad.pytorch.recurrent import WholeRecurrences
from snuggrad.pytorch.rules import RULES
from snuggrad.pytorch.second_call import checking_second_call
from snuggrad.pytorch.tensors import to_torch

_library = torch.library.Library("snuggrad", "FRAGMENT")


def _stand_in(op: Any) -> Any:
    name = op._opname
    _library.define(str(op._schema).removeprefix("aten::"))
    _library.impl(name, op, "CompositeExplicitAutograd")
    return getattr(torch.ops.snuggrad, name).default


# PyTorch decomposes these whatever its table says, so operators of our own take their place.
_STAND_INS = {
    op.default: _stand_in(op.default)
    for op in (torch.ops.aten.multi_margin_loss, torch.ops.aten.multilabel_margin_loss)
}


def positional_names(module: Any) -> tuple[str, ...]:
    parameters = inspect.signature(module.forward).parameters.values()
    return tuple(x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD)


def export(
    module: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    dynamic: Mapping[str, Mapping[int, Dim]],
) -> tuple[Any, Missing]:
    """The `ExportedProgram`, and what it leaves out of the module."""
    device = next((x.device for x in (*module.parameters(), *module.buffers())), None)
    args, kwargs = pytree.tree_map(lambda x: _example(x, device), (args, dict(kwargs)))
    shapes = _dynamic_shapes(by_name(positional_names(module), args, kwargs), dynamic)
    try:
        with (
            watching_autograd() as dropped,
            checking_second_call(module) as frozen,
            noting_no_grad(),
            WholeRecurrences(),
        ):
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    except Exception as error:  # the model's own code runs here, and may raise anything
        hint = " Pass use_cache=False." if "Cache" in str(error) else ""
        raise InputError(
            f"torch.export cannot trace this {type(module).__name__}.{hint}\n{error}"
        ) from error
    return program, dropped + module_hooks(module) + frozen


def _example(x: Any, device: Any) -> Any:
    """Each example gets its own tensor, or export would take `labels=ids` to be `ids` for good."""
    if isinstance(x, Tensor | np.ndarray):
        x = to_torch(x if isinstance(x, Tensor) else xp.asarray(x, device="reference"))
    if not isinstance(x, torch.Tensor):
        return x
    return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)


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


def decomposed(program: Any) -> tuple[Any, Missing]:
    """A copy without mutation and with few kinds of operators, and what could not be kept."""
    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.target = _STAND_INS.get(node.target, node.target)
    lost = mark_gradients(program.graph_module)
    table = torch.export.default_decompositions()
    for op in [op for op in table if name_of(op) in RULES]:
        table.pop(op)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of torch's, about its own code
            return program.run_decompositions(table), lost
    except Exception as error:  # PyTorch asserts what it cannot do
        raise InputError(f"PyTorch cannot decompose this model.\n{error!r}") from error
