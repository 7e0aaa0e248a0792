"""What the readers of config.json share."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import snuggrad as sg
from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError
from snuggrad.nn import functional as F
from snuggrad.nn.functional.precision import widened

FLOATS = sg.float32, sg.bfloat16, sg.float16  # that a model may have
Activation = Callable[[sg.Tensor], sg.Tensor]
ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}

# Far beyond any real model. Without them a damaged file could ask for any time and memory.
_LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "n_layer"), 512),
    **dict.fromkeys(("hidden_size", "intermediate_size", "n_embd", "n_inner"), 1 << 20),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "n_head", "head_dim"), 1 << 14),
    "moe_intermediate_size": 1 << 20,
    **dict.fromkeys(("num_experts", "num_local_experts"), 1 << 12),
    "vocab_size": 1 << 24,
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 1 << 30),
}


def gated(activation: Activation, gate: sg.Tensor, up: sg.Tensor) -> sg.Tensor:
    """A gated linear unit, such as SwiGLU, rounded once."""
    return (activation(widened(gate)) * widened(up)).astype(up.dtype)


def named_dtype(values: Mapping[str, Any]) -> DType | None:
    named = values.get("dtype") or values.get("torch_dtype")
    return next((x for x in FLOATS if x.name == named), None)


def check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise InputError(
            f"The activation {name!r} is not supported. These are: {', '.join(ACTIVATIONS)}."
        )


def given_fields(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers, flags and words that `values` has for a dataclass, each like its default."""
    return {
        field.name: checked(field.name, values[field.name], field.default)
        for field in dataclasses.fields(kind)
        if values.get(field.name) is not None and isinstance(field.default, int | float | str)
    }


def checked(name: str, value: Any, like: float | str) -> Any:
    match like:
        case bool():
            wanted, is_fit = "true or false", type(value) is bool
        case int():
            most = _LIMITS.get(name, sys.maxsize)
            wanted = f"a positive integer of at most {most:,}"
            is_fit = type(value) is int and 0 < value <= most
        case float():
            wanted = "a number that is not negative"
            is_fit = type(value) in (int, float) and 0 <= value <= sys.float_info.max
        case _:
            wanted, is_fit = "a string", type(value) is str
    if not is_fit:
        raise InputError(f"config.json has {value!r:.80} for {name}, which must be {wanted}.")
    return value
