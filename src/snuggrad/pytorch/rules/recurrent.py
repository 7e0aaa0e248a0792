"""Recurrent layers and control flow, which stay loops and branches in the graph."""

from __future__ import annotations

import functools
from typing import Any

from snuggrad.frontend.control_flow import cond, while_loop
from snuggrad.nn.recurrent import Cell, Weights, gru_cell, lstm_cell, rnn_cell, stacked_layers
from snuggrad.pytorch.rules.common import Rule


def _layers(cell: Cell) -> Rule:
    def rule(
        x: Any,
        hx: Any,
        params: Any,
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Any]:
        each = len(params) // (num_layers * (1 + bidirectional))
        names = [name for name in Weights._fields if has_biases or "bias" not in name]
        weights = [
            Weights(**dict(zip(names, params[first : first + each], strict=False)))
            for first in range(0, len(params), each)
        ]
        state = hx if isinstance(hx, tuple) else [hx]
        return stacked_layers(cell, weights, x, state, dropout * train, bidirectional, batch_first)

    return rule


def _cond(predicate: Any, if_true: Rule, if_false: Rule, operands: Any) -> Any:
    return cond(predicate, lambda: if_true(*operands), lambda: if_false(*operands))


def _while_loop(test: Rule, body: Rule, carries: Any, others: Any) -> Any:
    return while_loop(lambda own: test(*own, *others), lambda own: body(*own, *others), carries)


RULES: dict[str, Rule] = {
    "lstm.input snuggrad.lstm": _layers(lstm_cell),
    "gru.input snuggrad.gru": _layers(gru_cell),
    "rnn_tanh.input snuggrad.rnn_tanh": _layers(rnn_cell),
    "rnn_relu.input snuggrad.rnn_relu": _layers(functools.partial(rnn_cell, relu=True)),
    "cond": _cond,
    "while_loop": _while_loop,
}
