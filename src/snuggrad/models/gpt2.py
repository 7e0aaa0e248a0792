"""GPT-2, with its weights under Hugging Face's names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.errors import InputError
from snuggrad.models.configs import ACTIVATIONS, check_activation, given_fields
from snuggrad.models.decoder import Decoder, attend
from snuggrad.models.kv_cache import Cache
from snuggrad.models.quantize import linear
from snuggrad.nn.functional.dense import with_bias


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
        check_activation(self.activation_function)
        if self.n_head < 1 or self.n_embd % self.n_head:
            raise InputError(f"The config has {self.n_head} heads, which do not divide n_embd.")

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(**given_fields(cls, values))


class Affine(nn.Module):
    """A linear layer whose weight is (inputs, outputs), as GPT-2's files have it."""

    is_transposed = True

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
        self.layer, self.dropout = layer, config.attn_pdrop
        self.c_attn = Affine(config.n_embd, 3 * config.n_embd)
        self.c_proj = _to_residual(config.n_embd, config)

    def forward(self, x: sg.Tensor, cache: Cache | None) -> Any:
        parts = self.c_attn(x).reshape(*x.shape[:-1], 3, self.heads, self.features)
        parts, dropout = sg.moveaxis(parts, (-3, -4), (0, -2)), self.dropout * self.training
        return self.c_proj(
            attend(parts[0], parts[1:], cache, self.layer, scale=self.scale, dropout=dropout)
        )


class MLP(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        inner = config.n_inner or 4 * config.n_embd
        self.activation = ACTIVATIONS[config.activation_function]
        self.c_fc, self.c_proj = Affine(config.n_embd, inner), _to_residual(inner, config)

    def forward(self, x: sg.Tensor) -> Any:
        return self.c_proj(self.activation(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp, self.drop = MLP(config), nn.Dropout(config.resid_pdrop)

    def forward(self, x: sg.Tensor, cache: Cache | None) -> Any:
        x = x + self.drop(self.attn(self.ln_1(x), cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(Decoder):
    """Calling it on tokens of (..., position) gives logits of (..., position, vocabulary)."""

    PREFIX, TABLE = "transformer.", "wte.weight"

    def __init__(self, config: GPT2Config) -> None:
        cached = config.n_layer, config.n_head, config.n_embd // config.n_head
        super().__init__(config.vocab_size, config.n_positions, cached)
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
    def _last_norm(self) -> Any:
        return self.ln_f.weight

    def hidden(self, tokens: sg.Tensor, cache: Cache | None = None) -> sg.Tensor:
        positions = self._positions(tokens, cache)
        places = self.wpe(positions) if cache else self.wpe.weight[: tokens.shape[-1]]
        embedded = self.wte(tokens).astype(self.dtype) + places
        x: sg.Tensor = self.drop(embedded)
        for block in self.h:
            x = block(x, cache)
        return x

    def logits(self, hidden: sg.Tensor) -> Any:
        x = self.ln_f(hidden)
        return self.lm_head(x) if self.lm_head else linear(x, self.wte.weight)
