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
from snuggrad import nn
from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend.capture import require
from snuggrad.frontend.sizes import as_size
from snuggrad.nn import functional as F
from snuggrad.nn.functional.dense import with_bias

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
    embd_pdrop: float = 0.0
    attn_pdrop: float = 0.0
    resid_pdrop: float = 0.0

    def __post_init__(self) -> None:
        if self.activation_function not in _ACTIVATIONS:
            raise InputError(f"The activation {self.activation_function!r} is not supported.")
        if self.n_head < 1 or self.n_embd % self.n_head:
            raise InputError(f"The config has {self.n_head} heads, which do not divide n_embd.")

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        given = {
            f.name: values[f.name]
            for f in dataclasses.fields(cls)
            if values.get(f.name) is not None
        }
        for name, value in given.items():
            kind = type(getattr(cls, name))
            is_number = kind is float and type(value) is int
            if not (type(value) is kind or is_number) or (kind is int and value <= 0):
                raise InputError(
                    f"config.json has {value!r} for {name}, which must be "
                    f"like {getattr(cls, name)!r}."
                )
        return cls(**given)


class Affine(nn.Module):
    """A linear layer whose weight is (inputs, outputs), as GPT-2's files have it."""

    def __init__(self, inputs: int, outputs: int, std: float = 0.02) -> None:
        self.weight = nn.Parameter(sg.random.normal((inputs, outputs), std=std))
        self.bias = nn.Parameter(sg.zeros(outputs))

    def forward(self, x: sg.Tensor) -> sg.Tensor:
        return with_bias(x @ self.weight, self.bias)


def _to_residual(inputs: int, config: GPT2Config) -> Affine:
    """It starts smaller in a deeper model, so that the sum over the layers does not grow."""
    return Affine(inputs, config.n_embd, std=0.02 / math.sqrt(2 * config.n_layer))


class Attention(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        self.heads, self.features = config.n_head, config.n_embd // config.n_head
        self.scale = 1 / math.sqrt(self.features) if config.scale_attn_weights else 1
        self.scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        self.dropout = config.attn_pdrop
        self.c_attn = Affine(config.n_embd, 3 * config.n_embd)
        self.c_proj = _to_residual(config.n_embd, config)

    def forward(self, x: sg.Tensor, position: int, cache: sg.Tensor | None) -> Any:
        parts = self.c_attn(x).reshape(*x.shape[:-1], 3, self.heads, self.features)
        dropout = self.dropout if self.training else 0
        if cache is None:
            query, keys, values = (parts[..., n, :, :].swapaxes(-3, -2) for n in range(3))
            mixed = F.scaled_dot_product_attention(
                query, keys, values, None, dropout, is_causal=True, scale=self.scale
            )
        else:
            parts, end = parts.permute(1, 2, 0, 3), position + x.shape[0]
            cache[:, :, position:end] = parts[1:]
            seen = (
                sg.arange(end, device=x.device)
                <= sg.arange(position, end, device=x.device)[:, None]
            )
            keys, values = cache[0, :, :end], cache[1, :, :end]
            mixed = F.scaled_dot_product_attention(
                parts[0], keys, values, seen, dropout, scale=self.scale
            )
        return self.c_proj(mixed.swapaxes(-3, -2).reshape(x.shape))


class MLP(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        inner = config.n_inner or 4 * config.n_embd
        self.activation = _ACTIVATIONS[config.activation_function]
        self.c_fc, self.c_proj = Affine(config.n_embd, inner), _to_residual(inner, config)

    def forward(self, x: sg.Tensor) -> Any:
        return self.c_proj(self.activation(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp, self.drop = MLP(config), nn.Dropout(config.resid_pdrop)

    def forward(self, x: sg.Tensor, position: int, cache: sg.Tensor | None) -> Any:
        x = x + self.drop(self.attn(self.ln_1(x), position, cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(nn.Module):
    """Calling it on tokens of (..., position) gives logits of (..., position, vocabulary)."""

    def __init__(self, config: GPT2Config) -> None:
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.lm_head = None
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        for table in (self.wte, self.wpe, self.lm_head or self.wte):
            nn.init.normal_(table.weight, std=0.02)

    @property
    def device(self) -> str:
        return self.wte.weight.device

    def forward(self, tokens: sg.Tensor) -> sg.Tensor:
        return self.logits(self.hidden(tokens))

    def loss(self, tokens: sg.Tensor, targets: sg.Tensor) -> sg.Tensor:
        """The mean cross-entropy. Each target is the token that follows the one in its place."""
        return F.cross_entropy(
            self(tokens).reshape(-1, self.config.vocab_size), targets.reshape(-1)
        )

    def new_cache(self, length: int) -> Cache:
        config, dtype = self.config, self.wte.weight.dtype
        shape = 2, config.n_head, length, config.n_embd // config.n_head
        zeros = np.zeros(shape, np.float32)  # an upload, since a kernel would serve one length only
        return [sg.asarray(zeros, dtype=dtype, device=self.device) for _ in range(config.n_layer)]

    def hidden(self, tokens: sg.Tensor, position: int = 0, cache: Cache | None = None) -> sg.Tensor:
        """The last layer's output. With a `cache` of `position` tokens, `tokens` is one vector."""
        end, context = position + tokens.shape[-1], self.config.n_positions
        require(
            context - as_size(end),
            lambda: ShapeError(f"{end} tokens do not fit in the model's context of {context}."),
        )
        x: sg.Tensor = self.drop(self.wte(tokens) + self.wpe.weight[position:end])
        for layer, block in enumerate(self.h):
            x = block(x, position, cache[layer] if cache else None)
        return x

    def logits(self, hidden: sg.Tensor) -> sg.Tensor:
        return F.linear(self.ln_f(hidden), (self.lm_head or self.wte).weight)
