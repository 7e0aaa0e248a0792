"""Exports what a trainer computes from a batch, as a function on the linked weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from accelerate.utils import convert_outputs_to_fp32

from snuggrad.core.errors import InputError
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.handle import point_at, value_of
from snuggrad.frontend.base.sizes import Dim
from snuggrad.frontend.tensor import Tensor
from snuggrad.pytorch.calls import Call
from snuggrad.pytorch.exporter import exported_graph
from snuggrad.pytorch.huggingface import exportable
from snuggrad.pytorch.program import ARGUMENT
from snuggrad.pytorch.tensors import from_tensor, identity_of, without_memory
from snuggrad.transformers.guards import Constants, Reads, of_hooks, of_module
from snuggrad.transformers.shapes import Spec
from snuggrad.transformers.weights import Weights

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_HOST = torch.device("cpu")


class Batch:
    """Arguments, as their tensors and all else."""

    def __init__(self, *arguments: Any) -> None:
        self._leaves, self._structure = pytree.flatten(_with_dicts(arguments))
        paths = zip(pytree.paths(self._structure), self._leaves, strict=True)
        named = [(path[-1], x) for path, x in paths if torch.is_tensor(x)]
        self.keys, self.tensors = [key for key, _ in named], tuple(x for _, x in named)
        self.shapes = [tuple(x.shape) for x in self.tensors]
        kinds = [(x.dtype, x.ndim) if torch.is_tensor(x) else repr(x) for x in self._leaves]
        self.kind = self._structure, *kinds  # batches of one kind differ only in sizes and values
        for path, x in zip(pytree.paths(self._structure), self._leaves, strict=True):
            if not isinstance(x, torch.Tensor | int | float | str | None):
                raise InputError(
                    f"The batch holds a {type(x).__name__} in {path[1]!r}. The Trainer takes "
                    "tensors, numbers and strings, in tuples, lists and dicts."
                )

    def with_tensors(self, tensors: Sequence[Any]) -> Any:
        others = iter(tensors)
        leaves = (next(others) if torch.is_tensor(x) else x for x in self._leaves)
        return pytree.unflatten(self._structure, leaves)


def _with_dicts(x: Any) -> Any:
    if isinstance(x, Mapping):  # such as a tokenizer's BatchEncoding
        return {key: _with_dicts(item) for key, item in x.items()}
    return type(x)(map(_with_dicts, x)) if type(x) in (list, tuple) else x


class Step(torch.nn.Module):  # type: ignore[misc]
    """The model, and the trainer's other modules, such as a teacher."""

    def __init__(self, trainer: Any, function: Any = None) -> None:
        super().__init__()
        self.model, self.function = trainer.model, function
        for name, x in vars(trainer).items():
            if isinstance(x, torch.nn.Module) and name != "model_wrapped" and x is not self.model:
                self.add_module(f"trainer_{name}", x)

    def forward(self, tensors: Any) -> Any:
        return self.function(tensors)


class Traced:
    """`function(model, *arguments)`, for the batches that `spec` accepts."""

    def __init__(
        self, trainer: Any, function: Callable[..., Any], batch: Batch, spec: Spec, weights: Weights
    ) -> None:
        self.spec, self._reads, self._constants = spec, Reads(trainer), Constants()
        axes = ({n: x for n, x in enumerate(shape) if isinstance(x, Dim)} for shape in spec)
        self.dynamic = {"tensors": {n: own for n, own in enumerate(axes) if own}}
        model, names = trainer.model, ("tensors",)

        def compute(tensors: Sequence[Any]) -> Any:
            with self._constants:
                return function(model, *batch.with_tensors(tensors))

        step = Step(trainer, compute)
        call = Call(names, (batch.tensors,), {}, self.dynamic, False)
        with contextlib.ExitStack() as stack:
            linked = stack.enter_context(_on_the_host(step, weights))
            stack.enter_context(_as_traced(step, trainer.args.mixed_precision))
            members = dict(step.named_parameters(remove_duplicate=False))
            members |= step.named_buffers(remove_duplicate=False)
            with self._reads.recording(), _with_pure_hooks(step):
                self._graph, constants = exported_graph(step, call, _HOST, names)
            # A write to an argument changes only a copy of the batch.
            updates = self._graph.updates.keys()
            self._written = {path for path in updates if not path.startswith(ARGUMENT)}
            state, paths = members | constants, {*self._graph.state.values(), *self._written}
            found = {path: linked.get(identity_of(state[path])) for path in paths}
            used = [x for x in self._constants.used.values() if identity_of(x) not in linked]
        if any(found[x] is not None and not state[x].requires_grad for x in paths - members.keys()):
            raise InputError(
                "The step reads a weight or a buffer through another reference, such as a list. "
                "Read it from its module."
            )
        self._state = {path: x for path, x in found.items() if x is not None}
        others = {path: state[path] for path in paths - self._state.keys()}
        if written := others.keys() & self._written:
            raise InputError(f"The step writes to {', '.join(written)}, which is no buffer.")
        self._state |= {path: from_tensor(x, path, weights.device) for path, x in others.items()}
        known = {*map(identity_of, used)}
        self._constants.watch(used + [x for x in others.values() if identity_of(x) not in known])
        self._links, self._modules = dict(weights.links), of_module(Step(trainer))

    def changes(self, modules: list[Any], weights: Weights) -> list[str]:
        """What differs from when it was traced. `modules` is what `of_module` gives now."""
        if modules != self._modules or weights.links != self._links:
            return ["model"]
        is_written = self._constants.have_changed()
        return self._reads.changed() + ["tensors outside its modules"] * is_written

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        graph, state = self._graph, self._state
        weights = {value.name: state[path] for value, path in graph.state.items()}
        result, updates = graph.run(graph.bind((tensors,), {}) | weights)
        for path in sorted(self._written):
            point_at(state[path], value_of(updates[path].astype(state[path].dtype)))
        return result


@contextlib.contextmanager
def _with_pure_hooks(step: Step) -> Iterator[None]:
    """A hook that collects activations would get one set, and without values."""
    before = of_hooks(step)
    yield
    if paths := [old[0] for old, new in zip(before, of_hooks(step), strict=True) if old != new]:
        raise InputError(
            f"A hook on {paths[0]} stores something, but hooks run only when the step is traced, "
            "on tensors without values. Return the tensor from the model, or call the model itself."
        )


@contextlib.contextmanager
def _on_the_host(step: Step, weights: Weights) -> Iterator[dict[Any, Tensor]]:
    """Makes each weight a plain tensor there. Gives ours, by the identity of these."""
    with contextlib.ExitStack() as stack:
        plain = {}
        for key, link in weights.links.items():
            stack.enter_context(link.traceable())
            if (x := link.theirs).is_meta:  # where autocast does nothing
                x = without_memory(x.shape, x.dtype, _HOST)
                if isinstance(link.theirs, torch.nn.Parameter):
                    x = torch.nn.Parameter(x, link.theirs.requires_grad)
            plain[key] = x
        for table in (x for part in step.modules() for x in (part._parameters, part._buffers)):
            others = {name: plain[id(x)] for name, x in table.items() if x is not None}
            stack.enter_context(mock.patch.dict(table, others))
        yield {identity_of(x): weights.links[key].ours for key, x in plain.items()}


@contextlib.contextmanager
def _as_traced(step: Step, mixed_precision: str) -> Iterator[None]:
    """With autocast as accelerate applies it, and with recomputation left to the planner."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(exportable(step, {}))
        for module in step.modules():
            if vars(module).get("gradient_checkpointing"):
                stack.enter_context(mock.patch.dict(vars(module), gradient_checkpointing=False))
        if dtype := _AUTOCAST.get(mixed_precision):
            forward = convert_outputs_to_fp32(torch.autocast("cpu", dtype)(step.model.forward))
            stack.enter_context(mock.patch.dict(vars(step.model), forward=forward))
        yield
