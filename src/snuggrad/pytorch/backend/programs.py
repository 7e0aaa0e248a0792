"""The programs of a part for a range of sizes, and the autograd function that runs them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from snuggrad.core.errors import InputError
from snuggrad.core.index import Var, evaluate
from snuggrad.engine.realize import buffer_of
from snuggrad.frontend.base.handle import value_of
from snuggrad.graph.node import Input
from snuggrad.graph.walk import topological
from snuggrad.pytorch.backend.joint import Joint
from snuggrad.pytorch.backend.launcher import Launcher, saved_memory
from snuggrad.pytorch.backend.options import Options
from snuggrad.pytorch.backend.passes import Passes
from snuggrad.pytorch.backend.recording import Recording
from snuggrad.pytorch.backend.sizes import Layout, Values, evaluated
from snuggrad.runtime.registry import get_device

_address = torch.Tensor.data_ptr


class Programs:
    """The backward pass is compiled at its first use, for the results that then have gradients."""

    def __init__(self, recording: Recording, joint: Joint, options: Options) -> None:
        self.recording, self.joint, self._options = recording, joint, options
        self.target, writes = get_device(str(recording.device)).target, recording.writes
        self.passes = Passes(joint, {x.input for x in writes.values()}, self.target)
        work = self.passes.plan_forward(options.memory)
        self.forward = Launcher(work, recording.device, joint.checks)
        self.constants = [buffer_of(value_of(x)).block.handle for x in joint.constants]
        self.saved = self.passes.saved_slots
        draws = any(x.op == Input(joint.seed) for x in topological(work.graph.outputs))
        self.is_random = draws or joint.seed in self.saved
        self._backwards: dict[tuple[int, ...], tuple[Launcher, list[int]]] = {}

    def backward(self, tangents: tuple[int, ...]) -> tuple[Launcher, list[int]]:
        """Also gives the inputs that get a gradient."""
        if tangents not in self._backwards:
            self._backwards[tangents] = self._options.applied(self._compile_backward, tangents)
        return self._backwards[tangents]

    def _compile_backward(self, tangents: tuple[int, ...]) -> tuple[Launcher, list[int]]:
        found = self.passes.plan_backward(tangents)
        return Launcher(found.work, self.recording.device, checks=None), found.inputs


class _Memory:
    """A layout with known sizes, on the device that runs the part."""

    def __init__(self, layout: Layout, values: Values, device: Any, alignment: int) -> None:
        self.layout, self._device = layout, device
        self.shape, self.strides = evaluated(layout.shape, values), layout.strides(values)
        self._alignment = layout.dtype.itemsize if device.type == "cpu" else alignment
        self.is_local = layout.device == device

    def empty(self) -> Any:
        return torch.empty_strided(
            self.shape, self.strides, dtype=self.layout.dtype, device=self._device
        )

    def holding(self, x: Any) -> Any:
        """`x` itself if kernels can read it as it lies, and otherwise a copy."""
        is_laid_out = x.stride() == self.strides or x.permute(self.layout.order).is_contiguous()
        address = x.data_ptr()  # null for the zeros that autograd keeps without memory
        is_plain = self.is_local and address and not address % self._alignment and not x.is_neg()
        return x if is_laid_out and is_plain else self.empty().copy_(x)

    def restored(self, x: Any) -> Any:
        """Of a saved tensor. A hook, or an assignment to `.data`, may have replaced its memory."""
        found, saved = (
            (x.dtype, tuple(x.shape), x.device),
            (self.layout.dtype, self.shape, self._device),
        )
        if found != saved:
            raise InputError(
                f"The forward pass saved a tensor as {saved}, but it is now {found}. Convert or "
                "move the model only after the backward pass."
            )
        return self.holding(x)

    def at_home(self, x: Any) -> Any:
        return x if self.is_local else x.to(self.layout.device)


class Call:
    """Programs with the sizes of a call."""

    def __init__(self, programs: Programs, values: Values, sizes: Mapping[Var, int]) -> None:
        self.programs, self._sizes = programs, sizes
        recording, alignment = programs.recording, programs.target.alignment
        self._device = recording.device
        self.inputs, self._results = (
            [_Memory(x, values, self._device, alignment) for x in layouts]
            for layouts in (recording.inputs, recording.results)
        )
        self.shapes = [x.shape for x in self.inputs]
        self.dtypes = [x.layout.dtype for x in self.inputs]
        nbytes = (evaluate(x.size, sizes) * x.dtype.itemsize for x in programs.passes.packed)
        padded = (-(-x // alignment) * alignment for x in nbytes)
        *self._offsets, self._packed_bytes = itertools.accumulate(padded, initial=0)
        self._rest = [0] * len(self._results) + programs.constants
        self._saved = [
            _Memory(replace(x, device=self._device), values, self._device, alignment)
            for x in self._saved_layouts()
        ]

    def _saved_layouts(self) -> list[Layout]:
        """Of the inputs, the seed and the results that are saved, and of the packed values."""
        programs, recording = self.programs, self.programs.recording
        by_slot = dict(enumerate([*recording.inputs, Layout((), (), torch.int64, None, None)]))
        by_slot.update(enumerate(recording.results, programs.passes.first_output))
        packed = Layout((self._packed_bytes,), (0,), torch.uint8, None, None)
        return [*map(by_slot.__getitem__, programs.saved), packed]

    def __call__(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """The results. One that has overwritten an input is None."""
        if self.programs.joint.gradients:
            with torch.enable_grad():
                return _Function.apply(self, *tensors)  # type: ignore[no-any-return]
        with torch.no_grad():
            return self.forward(tensors)[0]

    def forward(self, tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The results, and the tensors that the backward pass needs."""
        programs, state = self.programs, self.programs.joint.state
        given = list(map(_Memory.holding, self.inputs, tensors))
        addresses = [*map(_address, given), 0, *self._rest]
        if programs.is_random:
            given.append(torch.empty((), dtype=torch.int64, device=self._device).random_())
            addresses[programs.joint.seed] = given[-1].data_ptr()
        results = [None if n in state else x.empty() for n, x in enumerate(self._results)]
        outputs = [0 if x is None else x.data_ptr() for x in results]
        saved = []
        if programs.joint.gradients:
            first = programs.passes.first_output
            saved = [given[n] if n < first else results[n - first] for n in programs.saved]
            saved.append(saved_memory(self._packed_bytes, self._device))
            outputs += self._packed_addresses(saved[-1])
        programs.forward.run(addresses, outputs, self._sizes)
        if state:
            for n in state.values():
                if given[n] is not tensors[n]:
                    tensors[n].copy_(given[n])
            changed = [tensors[n] for n in state.values()]
            torch.autograd.graph.increment_version(changed)
        pairs = zip(self._results, results, strict=True)
        return [x if x is None else own.at_home(x) for own, x in pairs], saved

    def backward(self, saved: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        programs, joint = self.programs, self.programs.joint
        gradients: list[Any] = [None] * len(self.inputs)
        present = tuple(n for n in joint.differentiable if tangents[n] is not None)
        if not present:
            return gradients
        launcher, reached = programs.backward(present)
        *tensors, packed = map(_Memory.restored, self._saved, saved)
        held = dict(zip(programs.saved, tensors, strict=True))
        for n in present:
            held[joint.tangent_slot(n)] = self._results[n].holding(_dense(tangents[n]))
        addresses = [0] * (joint.seed + 1) + self._rest + [0] * len(self._results)
        for slot, x in held.items():
            addresses[slot] = x.data_ptr()
        addresses += self._packed_addresses(packed)
        found = [self.inputs[n].empty() for n in reached]
        launcher.run(addresses, list(map(_address, found)), self._sizes)
        for n, x in zip(reached, found, strict=True):
            gradients[n] = self.inputs[n].at_home(x)
        return gradients

    def _packed_addresses(self, memory: Any) -> list[int]:
        return list(map(operator.add, self._offsets, itertools.repeat(memory.data_ptr())))


def _dense(tangent: Any) -> Any:
    if not torch._C._has_storage(tangent := tangent.to_dense()):
        raise InputError(
            "A graph that torch.compile has given to snuggrad takes one gradient at a time. Call "
            "the model itself where is_grads_batched or vectorize is needed."
        )
    return tangent


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, call: Call, *tensors: Any) -> tuple[Any, ...]:
        results, saved = call.forward(tensors)
        differentiable = call.programs.joint.differentiable
        context.call = call
        context.save_for_backward(*saved)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(
            *(x for n, x in enumerate(results) if x is not None and n not in differentiable)
        )
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, *tangents: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise InputError(
                "A graph that torch.compile has given to snuggrad has no second derivative. Call "
                "the model itself where create_graph=True is needed."
            )
        return None, *context.call.backward(context.saved_tensors, tangents)
