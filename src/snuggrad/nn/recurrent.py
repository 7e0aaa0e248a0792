"""Recurrent layers. Each direction of each layer is one `scan`, so any length compiles once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.sizes import as_size
from snuggrad.frontend.control_flow import scan
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn import functional as F
from snuggrad.nn import init
from snuggrad.nn.module import Module, Parameter


class Weights(NamedTuple):
    """Of one direction of one layer, in PyTorch's order."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


# From the weights, the input's share of the gates and the state, to the next state.
Cell = Callable[..., Sequence[Tensor]]


def rnn_cell(w: Weights, gates: Tensor, h: Tensor, relu: bool = False) -> list[Tensor]:
    return [(F.relu if relu else xp.tanh)(gates + F.linear(h, w.weight_hh, w.bias_hh))]


def gru_cell(w: Weights, gates: Tensor, h: Tensor) -> list[Tensor]:
    given, own = (xp.chunk(x, 3, axis=1) for x in (gates, F.linear(h, w.weight_hh, w.bias_hh)))
    reset, update = (F.sigmoid(given[n] + own[n]) for n in range(2))
    new = xp.tanh(given[2] + reset * own[2])
    return [new + update * (h - new)]


def lstm_cell(w: Weights, gates: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    i, f, g, o = xp.chunk(gates + F.linear(h, w.weight_hh, w.bias_hh), 4, axis=1)
    c = F.sigmoid(f) * c + F.sigmoid(i) * xp.tanh(g)
    h = F.sigmoid(o) * xp.tanh(c)
    return [h if w.weight_hr is None else F.linear(h, w.weight_hr), c]


def over_time(
    cell: Cell,
    w: Weights,
    x: Tensor,
    state: Sequence[Tensor],
    reverse: bool,
    lengths: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Each hidden state and the last state, for `x` of the shape (time, batch, features).

    Past its length, a sequence keeps its state and gives zeros.
    """

    def step(state: list[Tensor], row: tuple[Tensor, Tensor | None]) -> tuple[list[Tensor], Tensor]:
        gates, is_live = row
        new = [a.astype(b.dtype) for a, b in zip(cell(w, gates, *state), state, strict=True)]
        if is_live is None:
            return new, new[0]
        kept = [xp.where(is_live, a, b) for a, b in zip(new, state, strict=True)]
        return kept, xp.where(is_live, new[0], 0)

    times = xp.arange(x.shape[0], device=x.device)[:, None, None]
    rows = (
        F.linear(x, w.weight_ih, w.bias_ih),
        None if lengths is None else times < lengths[:, None],
    )
    last, hidden = scan(step, list(state), rows, reverse=reverse)
    return hidden, last


def stacked_layers(
    cell: Cell,
    weights: Sequence[Weights],
    x: Tensor,
    state: Sequence[Tensor],
    dropout: float,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """The output, and then the last state. The first axis of a state goes with `weights`."""
    x, ways, ends = xp.swapaxes(x, 0, 1) if batch_first else x, 1 + bidirectional, []
    for first in range(0, len(weights), ways):
        x, outputs = F.dropout(x, dropout) if first and dropout else x, []
        for n in range(first, first + ways):
            hidden, last = over_time(cell, weights[n], x, [s[n] for s in state], reverse=n > first)
            outputs.append(hidden)
            ends.append(last)
        x = xp.concat(outputs, axis=2)
    return [xp.swapaxes(x, 0, 1) if batch_first else x, *map(xp.stack, zip(*ends, strict=True))]


class _Recurrent(Module):
    """Parameters start uniform within 1 / sqrt(hidden_size), as in PyTorch."""

    _gates: ClassVar[int]
    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        if min(input_size, hidden_size, num_layers) < 1 or not 0 <= dropout <= 1:
            raise InputError(
                f"{type(self).__name__} needs positive sizes and a dropout from 0 to 1, not "
                f"{input_size=}, {hidden_size=}, {num_layers=} and {dropout=}."
            )
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, dropout
        self.bidirectional = bidirectional
        rows, width, ways = self._gates * hidden_size, self._widths[0], 1 + bidirectional
        for n, suffix in enumerate(self._suffixes):
            shapes = {
                "weight_ih": (rows, input_size if n < ways else ways * width),
                "weight_hh": (rows, width),
                **dict.fromkeys(("bias_ih", "bias_hh") if bias else (), (rows,)),
                **({"weight_hr": (width, hidden_size)} if self.proj_size else {}),
            }
            for name, shape in shapes.items():
                setattr(self, name + suffix, Parameter(xp.zeros(shape, dtype=dtype, device=device)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    @property
    def _suffixes(self) -> list[str]:
        ways = ["", "_reverse"][: 1 + self.bidirectional]
        return [f"_l{layer}{way}" for layer in range(self.num_layers) for way in ways]

    @property
    def _widths(self) -> list[int]:
        """Of each part of the state."""
        return [self.hidden_size]

    def _run(self, cell: Cell, x: Tensor, state: Sequence[Tensor] | None) -> list[Tensor]:
        name, is_batched = type(self).__name__, x.ndim == 3
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{name} takes 2 or 3 axes that end in {self.input_size}, not {x.shape}."
            )
        batch = [x.shape[0 if self.batch_first else 1]] if is_batched else []
        shapes = [(len(self._suffixes), *batch, width) for width in self._widths]
        if state is None:
            state = [xp.zeros(shape, dtype=x.dtype, device=x.device) for shape in shapes]
        given = [s.shape for s in state]
        if [[*map(as_size, s)] for s in given] != [[*map(as_size, s)] for s in shapes]:
            raise ShapeError(f"For this input, the state of {name} must be {shapes}, not {given}.")
        weights = [
            Weights(*(getattr(self, name + suffix, None) for name in Weights._fields))  # type: ignore[arg-type]
            for suffix in self._suffixes
        ]
        if not is_batched:
            x, state = x[:, None], [s[:, None] for s in state]
        dropout, batch_first = self.dropout * self.training, self.batch_first and is_batched
        results = stacked_layers(cell, weights, x, state, dropout, self.bidirectional, batch_first)
        return results if is_batched else [y[:, 0] for y in results]


class RNN(_Recurrent):
    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The other arguments are those of `GRU`."""
        if nonlinearity not in ("tanh", "relu"):
            raise InputError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}.")
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        cell = functools.partial(rnn_cell, relu=self.nonlinearity == "relu")
        output, h = self._run(cell, input, None if hx is None else [hx])
        return output, h


class GRU(_Recurrent):
    _gates = 3

    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output, h = self._run(gru_cell, input, None if hx is None else [hx])
        return output, h


class LSTM(_Recurrent):
    _gates = 4

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        if proj_size and not 0 < proj_size < hidden_size:
            raise InputError(f"proj_size must be from 0 to {hidden_size - 1}, not {proj_size}.")
        self.proj_size = proj_size
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, device=device, dtype=dtype)

    @property
    def _widths(self) -> list[int]:
        return [self.proj_size or self.hidden_size, self.hidden_size]

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, h, c = self._run(lstm_cell, input, hx)
        return output, (h, c)
