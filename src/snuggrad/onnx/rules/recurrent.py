"""Recurrent layers with their usual activations, unrolled over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.nn.functional import sigmoid
from snuggrad.onnx.table import require_among, rule

# From the direction, the input's share of the gates, the state's weights and bias, and the state.
Cell = Callable[..., list[Tensor]]


def _unrolled(
    cell: Cell,
    inputs: Sequence[Any],
    initial: Sequence[Tensor | None],
    direction: str,
    layout: int,
) -> list[Tensor]:
    require_among("direction", direction, ("forward", "reverse", "bidirectional"))
    x, w, r, bias, lengths = inputs
    x = sg.swapaxes(x, 0, 1) if layout else x
    zeros = sg.zeros((r.shape[0], x.shape[1], r.shape[2]), dtype=x.dtype)
    starts = [zeros if s is None else sg.swapaxes(s, 0, 1) if layout else s for s in initial]
    bias = sg.zeros((r.shape[0], 2 * r.shape[1]), dtype=x.dtype) if bias is None else bias
    histories, ends = [], []
    for way in range(r.shape[0]):
        w_bias, r_bias = sg.chunk(bias[way], 2)
        gates, state, history = x @ w[way].mT + w_bias, [s[way] for s in starts], {}
        for t in range(x.shape[0])[:: -1 if way or direction == "reverse" else 1]:
            new = cell(way, gates[t], r[way], r_bias, *state)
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


@rule("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    *,
    activations: Any = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    def cell(way: int, gates: Tensor, r: Tensor, bias: Tensor, h: Tensor) -> list[Tensor]:
        return [sg.tanh(gates + h @ r.mT + bias)]

    _require_usual(activations, "Tanh")
    return _unrolled(cell, (x, w, r, bias, lengths), [hidden], direction, layout)


@rule("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    *,
    activations: Any = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    def cell(way: int, gates: Tensor, r: Tensor, bias: Tensor, h: Tensor) -> list[Tensor]:
        n = 2 * h.shape[1]
        update, reset = sg.chunk(sigmoid(gates[:, :n] + h @ r[:n].mT + bias[:n]), 2, axis=1)
        if linear_before_reset:
            kept = reset * (h @ r[n:].mT + bias[n:])
        else:
            kept = (reset * h) @ r[n:].mT + bias[n:]
        return [(1 - update) * sg.tanh(gates[:, n:] + kept) + update * h]

    _require_usual(activations, "Sigmoid", "Tanh")
    return _unrolled(cell, (x, w, r, bias, lengths), [hidden], direction, layout)


@rule("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    memory: Any = None,
    peepholes: Any = None,
    *,
    activations: Any = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    def cell(way: int, gates: Tensor, r: Tensor, bias: Tensor, h: Tensor, c: Tensor) -> Any:
        i, o, f, candidate = sg.chunk(gates + h @ r.mT + bias, 4, axis=1)
        if peeps := peepholes is not None and sg.chunk(peepholes[way], 3):
            i, f = i + peeps[0] * c, f + peeps[2] * c
        c = sigmoid(f) * c + sigmoid(i) * sg.tanh(candidate)
        return [sigmoid(o + peeps[1] * c if peeps else o) * sg.tanh(c), c]

    require_among("input_forget", input_forget, [0])
    _require_usual(activations, "Sigmoid", "Tanh", "Tanh")
    return _unrolled(cell, (x, w, r, bias, lengths), [hidden, memory], direction, layout)
