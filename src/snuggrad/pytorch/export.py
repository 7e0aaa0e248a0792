"""Has PyTorch trace a module, and reduce the graph to the operators that have rules."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import _config as size_config
from torch.fx.experimental.symbolic_shapes import statically_known_true

from snuggrad.core.errors import InputError
from snuggrad.frontend.base.sizes import Dim
from snuggrad.pytorch.calls import Call, TensorSpec
from snuggrad.pytorch.decisions import Decisions
from snuggrad.pytorch.failures import explained, quietly, summary
from snuggrad.pytorch.functions import tracing_functions
from snuggrad.pytorch.gradients import mark_gradients, noting_no_grad
from snuggrad.pytorch.hooks import module_hooks, watching_autograd
from snuggrad.pytorch.names import Missing, name_of
from snuggrad.pytorch.recurrent import WholeRecurrences
from snuggrad.pytorch.rules import RULES
from snuggrad.pytorch.second_call import checking_second_call
from snuggrad.pytorch.stand_ins import StandIns
from snuggrad.pytorch.tensors import TORCH_DTYPES, without_memory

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


def export(
    module: Any, call: Call, device: Any, decisions: Decisions | None = None
) -> tuple[Any, Missing]:
    """The `ExportedProgram`, and what it leaves out of the module."""
    shapes, dims = torch.export.ShapesCollection(), dict[Dim, Any]()

    def example(spec: TensorSpec) -> Any:
        """Each is its own tensor, or export would take `labels=ids` to be `ids` for good."""
        x = without_memory(spec.example, TORCH_DTYPES[spec.dtype], device)
        axes = {axis: dim for axis, dim in enumerate(spec.shape) if isinstance(dim, Dim)}
        for dim in axes.values():
            dims.setdefault(dim, torch.export.Dim(f"d{len(dims)}", min=dim.min, max=dim.max))
        if axes:
            shapes[x] = {axis: dims[dim] for axis, dim in axes.items()}
        return x

    args, kwargs = call.filled(example)
    try:
        with (
            quietly(),
            _naming_arguments(module, len(args), kwargs),
            decisions.answering(module) if decisions else contextlib.nullcontext(),
            tracing_functions(module) as untraced,
            watching_autograd(module) as dropped,
            checking_second_call(module, decisions.settled if decisions else {}) as frozen,
            noting_no_grad(),
            WholeRecurrences(),
            StandIns(),
        ):
            program = torch.export.export(
                module, args, kwargs, dynamic_shapes=shapes if dims else None, strict=False
            )
            hooks = module_hooks(module)
    except Exception as error:  # the model's own code runs here, and may raise anything
        raise explained(error, module) from None
    return program, untraced + dropped + hooks + frozen


@contextlib.contextmanager
def ignoring_strides() -> Iterator[None]:
    """In the block, PyTorch does not ask whether a size such as `n - 1` is 1 to lay tensors out."""

    def overlaps(x: Any) -> bool:
        pairs = zip(x.shape, x.stride(), strict=True)
        return any(statically_known_true(stride == 0) and size > 1 for size, stride in pairs)

    with (
        size_config.patch(backed_size_oblivious=True),
        mock.patch.object(torch, "_debug_has_internal_overlap", overlaps),
    ):
        yield


def _naming_arguments(module: Any, count: int, keywords: Iterable[str]) -> Any:
    """Export cannot match dynamic sizes to `*args` and `**kwargs`, so each gets a name."""
    kinds, forward = inspect.Parameter, functools.partial(module.forward)
    own = inspect.signature(forward).parameters.values()
    if not any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in own):
        return contextlib.nullcontext()
    names = [x.name for x in own if x.kind <= x.POSITIONAL_OR_KEYWORD]
    names = [*names, *(f"argument_{n}" for n in range(len(names), count))][:count]
    named = [kinds(name, kinds.POSITIONAL_OR_KEYWORD) for name in (*names, *keywords)]
    vars(forward)["__signature__"] = inspect.Signature(named)
    return mock.patch.dict(vars(module), forward=forward)


def decompositions() -> Any:
    """PyTorch's table, without the operators that have rules."""
    table = torch.export.default_decompositions()
    for op in [op for op in table if name_of(op) in RULES]:
        table.pop(op)
    return table


def decomposed(program: Any) -> tuple[Any, Missing]:
    """A copy without mutation and with few kinds of operators, and what could not be kept."""
    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.target = _STAND_INS.get(node.target, node.target)
    lost = mark_gradients(program.graph_module)
    try:
        with quietly():
            return program.run_decompositions(decompositions()), lost
    except Exception as error:  # PyTorch asserts what it cannot do
        raise InputError(f"PyTorch cannot decompose this model: {summary(error)}") from None
