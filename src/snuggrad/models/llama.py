"""Llama and its descendants, under Hugging Face's names.

They share one decoder. Gemma 3 has more norms, Phi-3 fuses matrices, and Mixtral and Qwen3-MoE
have experts in place of the MLP.
"""

from __future__ import annotations

import math
from typing import Any

import snuggrad as sg
from snuggrad import nn
from snuggrad.models.configs import ACTIVATIONS, gated
from snuggrad.models.decoder import Decoder, attend
from snuggrad.models.experts import SparseMLP
from snuggrad.models.kv_cache import Cache
from snuggrad.models.llama_config import LlamaConfig as LlamaConfig
from snuggrad.models.rotary import RotaryTables, rotated
from snuggrad.nn import functional as F
from snuggrad.nn.functional.precision import widened


class GemmaNorm(nn.Module):
    """It scales by one plus its weight, which starts at zero."""

    def __init__(self, size: int, eps: float) -> None:
        self.weight, self.eps = nn.Parameter(sg.zeros(size)), eps

    def forward(self, input: sg.Tensor) -> sg.Tensor:
        return F.rms_norm(input, self.weight.shape, 1 + widened(self.weight), self.eps)


def _norm(config: LlamaConfig, size: int) -> GemmaNorm | nn.RMSNorm:
    kind = GemmaNorm if config.model_type == "gemma3_text" else nn.RMSNorm
    return kind(size, config.rms_norm_eps)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        family, width, self.features = config.model_type, config.hidden_size, config.features
        self.layer, self.dropout = layer, config.attention_dropout
        self.window = config.windows[layer] if config.windows else None
        self.scale = 1 / math.sqrt(config.query_pre_attn_scalar or self.features)
        queries, keys = config.num_attention_heads * self.features, config.key_heads * self.features
        has_bias = config.attention_bias or family == "qwen2"
        self.qkv_proj, self._splits = None, (queries, queries + keys)
        if family == "phi3":
            self.qkv_proj = nn.Linear(width, queries + 2 * keys, has_bias)
        else:
            self.q_proj = nn.Linear(width, queries, has_bias)
            self.k_proj = nn.Linear(width, keys, has_bias)
            self.v_proj = nn.Linear(width, keys, has_bias)
        self.o_proj = nn.Linear(queries, width, has_bias and family != "qwen2")
        self.q_norm = self.k_norm = None
        if family in ("qwen3", "qwen3_moe", "gemma3_text"):
            self.q_norm, self.k_norm = _norm(config, self.features), _norm(config, self.features)

    def forward(self, x: sg.Tensor, rope: RotaryTables, cache: Cache | None) -> Any:
        query, keys, values = self._projected(x)
        mixed = attend(
            rotated(self._by_head(query, self.q_norm), rope),
            (rotated(self._by_head(keys, self.k_norm), rope), self._by_head(values)),
            cache,
            self.layer,
            scale=self.scale,
            dropout=self.dropout * self.training,
            window=self.window,
        )
        return self.o_proj(mixed)

    def _projected(self, x: sg.Tensor) -> tuple[sg.Tensor, sg.Tensor, sg.Tensor]:
        if self.qkv_proj is None:
            return self.q_proj(x), self.k_proj(x), self.v_proj(x)
        fused, (keys, values) = self.qkv_proj(x), self._splits
        return fused[..., :keys], fused[..., keys:values], fused[..., values:]

    def _by_head(self, x: sg.Tensor, norm: nn.Module | None = None) -> sg.Tensor:
        x = x.reshape(*x.shape[:-1], x.shape[-1] // self.features, self.features)
        return (norm(x).astype(x.dtype) if norm else x).swapaxes(-3, -2)


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_up_proj = None
        if config.model_type == "phi3":
            self.gate_up_proj = nn.Linear(width, 2 * inner, config.mlp_bias)
        else:
            self.gate_proj = nn.Linear(width, inner, config.mlp_bias)
            self.up_proj = nn.Linear(width, inner, config.mlp_bias)
        self.down_proj = nn.Linear(inner, width, config.mlp_bias)
        self.activation, self._inner = ACTIVATIONS[config.hidden_act], inner

    def forward(self, x: sg.Tensor) -> Any:
        if self.gate_up_proj is None:
            gate, up = self.gate_proj(x), self.up_proj(x)
        else:
            fused = self.gate_up_proj(x)
            gate, up = fused[..., : self._inner], fused[..., self._inner :]
        return self.down_proj(gated(self.activation, gate, up))


class Layer(nn.Module):
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        width, mixture = config.hidden_size, config.mixture
        self.self_attn, self.dropout = Attention(config, layer), config.resid_pdrop
        self.mlp: nn.Module = (
            SparseMLP(mixture, width, ACTIVATIONS[config.hidden_act])
            if mixture and layer in mixture.layers
            else MLP(config)
        )
        self.input_layernorm = _norm(config, width)
        self.post_attention_layernorm = _norm(config, width)

    def forward(self, x: sg.Tensor, rope: RotaryTables, cache: Cache | None) -> Any:
        mixed = self.self_attn(self.input_layernorm(x), rope, cache)
        x = x + F.dropout(mixed, self.dropout, self.training)
        y = self.mlp(self.post_attention_layernorm(x))
        return x + F.dropout(y, self.dropout, self.training)


class GemmaLayer(Layer):
    """Each block has a norm on both sides, so `post_attention_layernorm` is not the MLP's."""

    def __init__(self, config: LlamaConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.pre_feedforward_layernorm = _norm(config, config.hidden_size)
        self.post_feedforward_layernorm = _norm(config, config.hidden_size)

    def forward(self, x: sg.Tensor, rope: RotaryTables, cache: Cache | None) -> Any:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), rope, cache))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Body(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        kind = GemmaLayer if config.model_type == "gemma3_text" else Layer
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_tokens.padding_idx = config.pad_token_id
        self.layers = nn.ModuleList(kind(config, n) for n in range(config.num_hidden_layers))
        self.norm = _norm(config, config.hidden_size)


class Llama(Decoder):
    PREFIX, TABLE = "model.", "model.embed_tokens.weight"

    def __init__(self, config: LlamaConfig) -> None:
        cached = config.num_hidden_layers, config.key_heads, config.features
        super().__init__(config.vocab_size, config.max_position_embeddings, cached)
        self.longrope_switch = config.rotary.switch
        self.config, self.model = config, Body(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    @property
    def _last_norm(self) -> Any:
        return self.model.norm.weight

    def hidden(self, tokens: sg.Tensor, cache: Cache | None = None) -> sg.Tensor:
        config, positions = self.config, self._positions(tokens, cache)
        rotaries = config.rotaries or (config.rotary,) * config.num_hidden_layers
        furthest = positions if cache is None else cache.furthest()
        tables = {
            x: x.tables(positions, furthest, config.features) for x in dict.fromkeys(rotaries)
        }
        x: sg.Tensor = self.model.embed_tokens(tokens).astype(self.dtype)
        if config.model_type == "gemma3_text":
            # The model was trained with this factor rounded to its dtype.
            x = x * float(self.dtype.numpy.type(math.sqrt(config.hidden_size)))
        for layer, rotary in zip(self.model.layers, rotaries, strict=True):
            x = layer(x, tables[rotary], cache)
        return x

    def logits(self, hidden: sg.Tensor) -> Any:
        logits, cap = self.lm_head(self.model.norm(hidden)), self.config.final_logit_softcapping
        return (sg.tanh(widened(logits) / cap) * cap).astype(logits.dtype) if cap else logits
