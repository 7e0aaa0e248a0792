"""Recurrent layers with their usual activations. ONNX orders the gates in its own way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.nn.functional import linear, sigmoid
from snuggrad.nn.recurrent import Cell, Weights, over_time, rnn_cell
from snuggrad.onnx.table import require_among, rule


def _directions(
    cell: Cell,
    inputs: Sequence[Any],
    initial: Sequence[Tensor | None],
    direction: str,
    layout: int,
) -> list[Tensor]:
    require_among("direction", direction, ("forward", "reverse", "bidirectional"))
    x, w, r, bias, lengths, *others = inputs
    require_among("num_directions", r.shape[0], (1, 2))
    x = sg.swapaxes(x, 0, 1) if layout else x
    zeros = sg.zeros((r.shape[0], x.shape[1], r.shape[2]), dtype=x.dtype)
    starts = [zeros if s is None else sg.swapaxes(s, 0, 1) if layout else s for s in initial]
    histories, ends = [], []
    for way in range(r.shape[0]):
        weights = Weights(w[way], r[way], *(() if bias is None else sg.chunk(bias[way], 2)))
        own = functools.partial(cell, peepholes=others[0][way]) if others else cell
        is_reverse = way == 1 or direction == "reverse"
        history, end = over_time(own, weights, x, [s[way] for s in starts], is_reverse, lengths)
        if lengths is not None:  # as in ONNX Runtime, an empty sequence has no last state
            end = [sg.where(lengths[:, None] > 0, state, 0) for state in end]
        histories.append(history)
        ends.append(end)
    y = sg.stack(histories, axis=1)
    last = [sg.stack(parts, axis=layout) for parts in zip(*ends, strict=True)]
    return [y.permute(2, 0, 1, 3) if layout else y, *last]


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
            return _directions(functools.partial(cell, **given), inputs, initial, direction, layout)

        return cell

    return register


_layer("RNN", "Tanh")(rnn_cell)


@_layer("GRU", "Sigmoid", "Tanh", options="linear_before_reset")
def gru(w: Weights, gates: Tensor, h: Tensor, linear_before_reset: int = 0) -> list[Tensor]:
    def recurrent(x: Tensor, rows: slice) -> Tensor:
        return linear(x, w.weight_hh[rows], None if w.bias_hh is None else w.bias_hh[rows])

    n = 2 * h.shape[1]
    own = recurrent(h, slice(None if linear_before_reset else n))
    update, reset = sg.chunk(sigmoid(gates[:, :n] + own[:, :n]), 2, axis=1)
    kept = reset * own[:, n:] if linear_before_reset else recurrent(reset * h, slice(n, None))
    return [(1 - update) * sg.tanh(gates[:, n:] + kept) + update * h]


@_layer("LSTM", "Sigmoid", "Tanh", "Tanh", states=2, options="input_forget")
def lstm(
    w: Weights,
    gates: Tensor,
    h: Tensor,
    c: Tensor,
    peepholes: Tensor | None = None,
    input_forget: int = 0,
) -> list[Tensor]:
    require_among("input_forget", input_forget, [0])
    i, o, f, candidate = sg.chunk(gates + linear(h, w.weight_hh, w.bias_hh), 4, axis=1)
    if peeps := peepholes is not None and sg.chunk(peepholes, 3):
        i, f = i + peeps[0] * c, f + peeps[2] * c
    c = sigmoid(f) * c + sigmoid(i) * sg.tanh(candidate)
    return [sigmoid(o + peeps[1] * c if peeps else o) * sg.tanh(c), c]
