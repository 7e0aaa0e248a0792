"""Recurrent layers with their usual activations, unrolled over time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.nn.functional import sigmoid
from snuggrad.onnx.limits import check_unrolled
from snuggrad.onnx.table import require_among, rule

# From the input's contribution to the gates, the state's weights and bias, and the state.
Cell = Callable[..., list[Tensor]]


def _unrolled(
    cell: Cell,
    inputs: Sequence[Any],
    initial: Sequence[Tensor | None],
    direction: str,
    layout: int,
) -> list[Tensor]:
    require_among("direction", direction, ("forward", "reverse", "bidirectional"))
    x, w, r, bias, lengths, *others = inputs
    x = sg.swapaxes(x, 0, 1) if layout else x
    check_unrolled(int(x.shape[0]), "time steps")
    zeros = sg.zeros((r.shape[0], x.shape[1], r.shape[2]), dtype=x.dtype)
    starts = [zeros if s is None else sg.swapaxes(s, 0, 1) if layout else s for s in initial]
    bias = sg.zeros((r.shape[0], 2 * r.shape[1]), dtype=x.dtype) if bias is None else bias
    require_among("num_directions", r.shape[0], (1, 2))
    histories, ends = [], []
    for way in range(r.shape[0]):
        w_bias, r_bias = sg.chunk(bias[way], 2)
        gates, state, history = x @ w[way].mT + w_bias, [s[way] for s in starts], {}
        for t in range(x.shape[0])[:: -1 if way or direction == "reverse" else 1]:
            new = cell(gates[t], r[way], r_bias, *state, *(y[way] for y in others))
            history[t] = new[0]
            if lengths is not None:
                is_live = (t < lengths)[:, None]
                history[t] = sg.where(is_live, new[0], 0)
                new = [sg.where(is_live, a, b) for a, b in zip(new, state, strict=True)]
            state = new
        histories.append(sg.stack([history[t] for t in sorted(history)]))
        ends.append(state)
    y = sg.stack(histories, axis=1)
    last = [sg.stack(parts, axis=layout) for parts in zip(*ends, strict=True)]
    return [y.permute(2, 0, 1, 3) if layout else y, *last]


def _require_usual(activations: list[str] | None, *usual: str) -> None:
    require_among("activations", activations, (None, [*usual], [*usual] * 2))


def _layer(name: str, *usual: str, states: int = 1, options: str = "") -> Callable[[Cell], Cell]:
    """Make a rule of a cell. The cell also takes the layer's further inputs, and its `options`."""

    def register(cell: Cell) -> Cell:
        @rule(name, attributes=options)
        def layer(
            x: Tensor,
            w: Tensor,
            r: Tensor,
            bias: Tensor | None = None,
            lengths: Tensor | None = None,
            *rest: Tensor | None,
            activations: list[str] | None = None,
            direction: str = "forward",
            hidden_size: int = 0,
            layout: int = 0,
            **given: int,
        ) -> list[Tensor]:
            require_among("activations", activations, (None, [*usual], [*usual] * 2))
            initial = [*rest, *[None] * states][:states]
            inputs = x, w, r, bias, lengths, *(y for y in rest[states:] if y is not None)
            return _unrolled(functools.partial(cell, **given), inputs, initial, direction, layout)

        return cell

    return register


@_layer("RNN", "Tanh")
def rnn(gates: Tensor, r: Tensor, bias: Tensor, h: Tensor) -> list[Tensor]:
    return [sg.tanh(gates + h @ r.mT + bias)]


@_layer("GRU", "Sigmoid", "Tanh", options="linear_before_reset")
def gru(
    gates: Tensor, r: Tensor, bias: Tensor, h: Tensor, linear_before_reset: int = 0
) -> list[Tensor]:
    n = 2 * h.shape[1]
    update, reset = sg.chunk(sigmoid(gates[:, :n] + h @ r[:n].mT + bias[:n]), 2, axis=1)
    if linear_before_reset:
        kept = reset * (h @ r[n:].mT + bias[n:])
    else:
        kept = (reset * h) @ r[n:].mT + bias[n:]
    return [(1 - update) * sg.tanh(gates[:, n:] + kept) + update * h]


@_layer("LSTM", "Sigmoid", "Tanh", "Tanh", states=2, options="input_forget")
def lstm(
    gates: Tensor,
    r: Tensor,
    bias: Tensor,
    h: Tensor,
    c: Tensor,
    peepholes: Tensor | None = None,
    input_forget: int = 0,
) -> list[Tensor]:
    require_among("input_forget", input_forget, [0])
    i, o, f, candidate = sg.chunk(gates + h @ r.mT + bias, 4, axis=1)
    if peeps := peepholes is not None and sg.chunk(peepholes, 3):
        i, f = i + peeps[0] * c, f + peeps[2] * c
    c = sigmoid(f) * c + sigmoid(i) * sg.tanh(candidate)
    return [sigmoid(o + peeps[1] * c if peeps else o) * sg.tanh(c), c]
