"""GPT-2, with its weights under Hugging Face's names."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.nn import functional as F

Cache = list[sg.Tensor]  # for each layer: keys and values, by head, position and feature

_ACTIVATIONS: dict[str, Callable[[sg.Tensor], sg.Tensor]] = {
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
}


@dataclass(frozen=True)
class GPT2Config:
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int = 0  # 0 is four times n_embd
    layer_norm_epsilon: float = 1e-5
    activation_function: str = "gelu_new"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        given = {
            f.name: values[f.name]
            for f in dataclasses.fields(cls)
            if values.get(f.name) is not None
        }
        for name, value in given.items():
            kind = type(getattr(cls, name))
            if type(value) is not kind or (kind is int and value <= 0):
                raise InputError(
                    f"config.json has {value!r} for {name}, which must be "
                    f"like {getattr(cls, name)!r}."
                )
        config = cls(**given)
        if config.activation_function not in _ACTIVATIONS:
            raise InputError(f"The activation {config.activation_function!r} is not supported.")
        if config.n_embd % config.n_head:
            raise InputError(f"config.json has {config.n_head} heads, which do not divide n_embd.")
        return config

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, inner = self.n_embd, self.n_inner or 4 * self.n_embd
        block = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, inner),
            "mlp.c_proj": (inner, width),
        }
        layers = {
            f"h.{n}.{name}": shape for n in range(self.n_layer) for name, shape in block.items()
        }
        shapes: dict[str, tuple[int, ...]] = {
            "wte.weight": (self.vocab_size, width),
            "wpe.weight": (self.n_positions, width),
        }
        for name, shape in (layers | {"ln_f": (width,)}).items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
        return (
            shapes
            if self.tie_word_embeddings
            else shapes | {"lm_head.weight": shapes["wte.weight"]}
        )


@dataclass(eq=False)
class GPT2:
    config: GPT2Config
    weights: dict[str, sg.Tensor]

    @property
    def device(self) -> str:
        return self.weights["wte.weight"].device

    def new_cache(self, length: int) -> Cache:
        config, dtype = self.config, self.weights["wte.weight"].dtype
        shape = 2, config.n_head, length, config.n_embd // config.n_head
        zeros = np.zeros(shape, np.float32)  # an upload, since a kernel would serve one length only
        return [sg.asarray(zeros, dtype=dtype, device=self.device) for _ in range(config.n_layer)]

    def hidden(self, tokens: sg.Tensor, position: int, cache: Cache) -> sg.Tensor:
        """The last layer's output for `tokens`, which follow the `position` tokens in `cache`."""
        end = position + tokens.shape[0]
        x = (
            F.embedding(tokens, self.weights["wte.weight"])
            + self.weights["wpe.weight"][position:end]
        )
        activation = _ACTIVATIONS[self.config.activation_function]
        for layer in range(self.config.n_layer):
            x = x + self._attend(self._norm(x, f"h.{layer}.ln_1"), layer, position, cache[layer])
            inner = self._affine(self._norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            x = x + self._affine(activation(inner), f"h.{layer}.mlp.c_proj")
        return x

    def logits(self, hidden: sg.Tensor) -> sg.Tensor:
        head = self.weights.get("lm_head.weight", self.weights["wte.weight"])
        return F.linear(self._norm(hidden, "ln_f"), head)

    def _attend(self, x: sg.Tensor, layer: int, position: int, cache: sg.Tensor) -> sg.Tensor:
        config, count = self.config, x.shape[0]
        features, end = config.n_embd // config.n_head, position + count
        parts = self._affine(x, f"h.{layer}.attn.c_attn").reshape(count, 3, config.n_head, features)
        parts = parts.permute(1, 2, 0, 3)
        cache[:, :, position:end] = parts[1:]
        seen = sg.arange(end, device=x.device) <= sg.arange(position, end, device=x.device)[:, None]
        scale = 1 / math.sqrt(features) if config.scale_attn_weights else 1
        scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        keys, values = cache[0, :, :end], cache[1, :, :end]
        mixed = F.scaled_dot_product_attention(parts[0], keys, values, seen, scale=scale)
        return self._affine(
            mixed.swapaxes(0, 1).reshape(count, config.n_embd), f"h.{layer}.attn.c_proj"
        )

    def _affine(self, x: sg.Tensor, name: str) -> sg.Tensor:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _norm(self, x: sg.Tensor, name: str) -> sg.Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.layer_norm(x, self.config.n_embd, weight, bias, self.config.layer_norm_epsilon)
