"""The module that `from_torch` returns: PyTorch's tree of weights, and the graph that reads it."""

from __future__ import annotations

import functools
from typing import Any, Self

import numpy as np

from snuggrad.core.errors import CaptureError, DTypeError, InputError
from snuggrad.core.settings import config
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import value_of, write_later
from snuggrad.frontend.base.transaction import atomic
from snuggrad.frontend.ops.creation import asarray
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.module import Module
from snuggrad.pytorch.program import ExportedGraph


class WeightHolder(Module):
    """Holds the weights and the mode of one of PyTorch's modules."""

    def __init__(self, training: bool) -> None:
        self.training = training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("An imported model runs only as a whole. Import this part on its own.")

    def __getitem__(self, key: int | str) -> Any:
        """A child, as from a `Sequential`, `ModuleList` or `ModuleDict`."""
        return vars(self)[str(key)]


class Imported(WeightHolder):
    def __init__(self, graph_for: Any, training: bool) -> None:
        """`graph_for(model, args, kwargs)` gives the graph for a call."""
        super().__init__(training)
        self._graph_for = graph_for

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        graph = self._graph_for(self, args, kwargs)
        state = {value: member(self, path) for value, path in graph.state.items()}
        for value, x in state.items():
            if x.dtype is not value.dtype:
                raise DTypeError(
                    f"{graph.state[value]} was exported as {value.dtype}, and is now "
                    f"{x.dtype}. Convert the PyTorch model before importing it, or use autocast."
                )
        tensors = [*state.values(), *pytree.leaves_of(args, kwargs)]
        device = next((x.device for x in tensors if isinstance(x, Tensor)), None)
        with config(**({"device": device} if device else {})):  # for what the graph creates
            values = graph.bind(args, kwargs)
            result, updates = graph.run(values | {k.name: x for k, x in state.items()})
        if updates:
            written = graph.written(args, kwargs)
            self._write(
                [(written[k] if k in written else member(self, k), x) for k, x in updates.items()]
            )
        return result

    @atomic
    def _write(self, updates: list[tuple[Any, Tensor]]) -> None:
        for own, value in updates:
            if isinstance(own, Tensor):
                write_later(own, value_of(asarray(value, dtype=own.dtype, device=own.device)))
            elif active.capture:
                raise CaptureError("The model writes to an array, which a replay would not do.")
            else:
                from snuggrad.pytorch.tensors import to_torch

                own[...] = value.numpy() if isinstance(own, np.ndarray) else to_torch(value)

    def train(self, mode: bool = True) -> Self:
        """Sets the modes that the original's `train` would."""
        modes = self._graph_for.modes_after(self, mode)
        super().train(mode)
        for path, is_training in modes.items():
            member(self, path).training = is_training
        return self

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """That of transformers, with its arguments and its results, which are PyTorch's tensors."""
        return self._graph_for.generate(self, args, kwargs)

    def torch_state_dict(self) -> dict[str, Any]:
        """The state dict as PyTorch tensors on the CPU, for the original's `load_state_dict`."""
        from snuggrad.pytorch.tensors import to_torch

        return {name: to_torch(x) for name, x in self.state_dict().items()}


class Frozen(Imported):
    """An `ExportedProgram`, which is one graph in one mode."""

    def __init__(self, graph: ExportedGraph, training: bool) -> None:
        super().__init__(lambda *_: graph, training)

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        raise InputError("An ExportedProgram cannot generate. Pass from_torch the module.")

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        for module in self.modules():
            self.train(module.training)
        return super().forward(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        if mode != self.training:
            now = "training" if self.training else "evaluation"
            raise InputError(
                f"This program was exported in {now} mode, which is part of its graph. Pass "
                "from_torch the module."
            )
        return self


def member(root: Any, path: str) -> Any:
    return functools.reduce(getattr, filter(None, path.split(".")), root)
