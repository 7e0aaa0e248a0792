"""Keeps the length of a recurrent layer dynamic.

PyTorch finds such a layer's shapes by unrolling it, which fixes the length. So while a model is
exported, each layer is an operator of our own, whose shapes need no loop.
"""

from __future__ import annotations

from typing import Any

import torch

_library = torch.library.Library("snuggrad", "FRAGMENT")


def _shapes(x: Any, hx: Any, *options: Any) -> tuple[Any, ...]:
    state, bidirectional = hx if isinstance(hx, list | tuple) else [hx], options[5]
    output = x.new_empty(*x.shape[:2], state[0].shape[2] * (1 + bidirectional))
    return output, *(part.new_empty(part.shape) for part in state)


def _stand_in(name: str) -> Any:
    op = getattr(torch.ops.aten, name).input
    _library.define(str(op._schema).replace(f"aten::{name}.input", name))
    _library.impl(name, op, "CompositeExplicitAutograd")
    torch.library.register_fake(f"snuggrad::{name}", _shapes, lib=_library)
    return getattr(torch.ops.snuggrad, name).default


_STAND_INS = {getattr(torch, x): _stand_in(x) for x in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


class WholeRecurrences(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # For a packed sequence, the fourth argument is not `has_biases`.
        if func in _STAND_INS and len(args) == 9 and isinstance(args[3], bool):
            func = _STAND_INS[func]
        return func(*args, **(kwargs or {}))
