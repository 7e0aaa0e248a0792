"""Turns a GGUF file's metadata into the values of the config.json that it was converted from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.models.gguf.header import Metadata, TensorInfo
from snuggrad.models.gguf.tensors import ROPE_TENSORS, divisors_in

MODEL_TYPES = {
    "llama": "llama",  # also Mistral and Mixtral
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "phi3": "phi3",
    "gpt2": "gpt2",
}
# Settings that converters write, each with the value at which it changes nothing.
_HARMLESS = {
    "attention.causal": True,
    "pooling_type": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "final_logit_softcapping": 0.0,
    "attn_logit_softcapping": 0.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_ext_factor": 1.0,
    "rope.scaling.yarn_attn_factor": 1.0,
}
_GEMMA_27B_LAYERS = 62


def config_values(metadata: Metadata, tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """A key of the architecture that is not read here is refused, as it may change the result."""
    metadata.require("general.type", "model")
    if (architecture := metadata.get("general.architecture", str)) not in MODEL_TYPES:
        raise InputError(
            f"{metadata.file} has the architecture {architecture!r:.80}. Supported are: "
            f"{', '.join(MODEL_TYPES)}."
        )
    if not (table := tensors.get("token_embd.weight")):
        raise InputError(f"{metadata.file} has no tensor token_embd.weight.")
    own = metadata.under(f"{architecture}.")
    own.optional("vocab_size", int)  # Gemma's counts rows that the file leaves out
    values = {
        "model_type": MODEL_TYPES[architecture],
        "vocab_size": table.shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    values |= _gpt2(own) if architecture == "gpt2" else _llama(own, architecture, tensors)
    own.refuse_unread(_HARMLESS)
    return {key: value for key, value in values.items() if value is not None or "window" in key}


def _gpt2(own: Metadata) -> dict[str, Any]:
    return {
        "n_positions": own.size("context_length"),
        "n_embd": own.size("embedding_length"),
        "n_layer": own.size("block_count"),
        "n_head": own.size("attention.head_count"),
        "n_inner": own.size("feed_forward_length"),
        "layer_norm_epsilon": own.get("attention.layer_norm_epsilon", float),
    }


def _llama(own: Metadata, architecture: str, tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    width, heads = own.size("embedding_length"), own.size("attention.head_count")
    layers, context = own.size("block_count"), own.size("context_length")
    features = own.size("attention.key_length", max(width // heads, 1))
    own.require("attention.value_length", features)
    values = {
        "hidden_size": width,
        "intermediate_size": own.size("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "head_dim": features,
        "max_position_embeddings": context,
        "rms_norm_eps": own.get("attention.layer_norm_rms_epsilon", float),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_theta": own.get("rope.freq_base", float, 10000.0),
        **_rope_scaling(own, tensors, context),
    }
    if architecture.startswith("qwen"):
        values["sliding_window"] = None
    else:
        values["sliding_window"] = own.optional("attention.sliding_window", int) or None
    if architecture == "phi3":
        # The half keeps the product with the size of a head from being rounded down.
        if (turned := own.size("rope.dimension_count", features)) != features:
            values["partial_rotary_factor"] = (turned + 0.5) / features
    else:
        own.require("rope.dimension_count", features)
    if architecture == "qwen3moe":
        inner = own.size("expert_feed_forward_length")
        values |= _experts(own) | {"moe_intermediate_size": inner, "norm_topk_prob": True}
    elif architecture == "llama" and own.get("expert_count", int, 0) != 0:
        values |= _experts(own) | {"model_type": "mixtral"}
    elif architecture == "llama" and values["sliding_window"]:
        values["model_type"] = "mistral"
    elif architecture == "gemma3":
        values |= _gemma(own, context)
        # No key holds this. Like llama.cpp, we know the one model that differs by its depth.
        values["query_pre_attn_scalar"] = width / heads if layers == _GEMMA_27B_LAYERS else features
    return values


def _experts(own: Metadata) -> dict[str, Any]:
    return {
        "num_local_experts": own.size("expert_count"),
        "num_experts_per_tok": own.size("expert_used_count"),
    }


def _gemma(own: Metadata, context: int) -> dict[str, Any]:
    window = own.optional("attention.sliding_window", int)
    return {
        "sliding_window": window or context,
        "sliding_window_pattern": own.size("attention.sliding_window_pattern", 6) if window else 1,
        "rope_local_base_freq": own.get("rope.freq_base_swa", float, 10000.0),
        "final_logit_softcapping": own.optional("final_logit_softcapping", float),
    }


def _rope_scaling(own: Metadata, tensors: Mapping[str, TensorInfo], context: int) -> dict[str, Any]:
    own.optional("rope.scaling.finetuned", bool)
    trained = own.size("rope.scaling.original_context_length", context)
    factor = own.get("rope.scaling.factor", float, own.get("rope.scale_linear", float, 0.0)) or 1.0
    kind = own.get("rope.scaling.type", str, "none" if factor == 1 else "linear")
    divisors = {
        name.removesuffix(".weight"): divisors_in(tensors[name])
        for name in ROPE_TENSORS
        if name in tensors
    }
    scaling: dict[str, Any] | None
    match kind, divisors:
        case "none" | "longrope", {"rope_factors_short": short, "rope_factors_long": long}:
            scaling = _longrope(short, long, own.get("rope.scaling.attn_factor", float, 1.0))
        case "none", {"rope_freqs": always} if len(divisors) == 1:
            # This is Llama 3's scaling, worked out for each pair of features.
            scaling, trained = _longrope(always, always, 1.0), context
        case "none", _ if not divisors:
            scaling = None
        case "linear", _ if not divisors:
            scaling = {"rope_type": kind, "factor": factor}
        case "yarn", _ if not divisors:
            scaling = {
                "rope_type": kind,
                "factor": factor,
                "beta_fast": own.optional("rope.scaling.yarn_beta_fast", float),
                "beta_slow": own.optional("rope.scaling.yarn_beta_slow", float),
                "truncate": own.optional("rope.scaling.yarn_truncate", bool),
            }
        case _:
            raise InputError(
                f"{own.file} has the rope.scaling.type {kind!r:.80} with "
                f"{' and '.join(divisors) or 'no tensor of factors'}, which is not supported."
            )
    return {"rope_scaling": scaling, "original_max_position_embeddings": trained}


def _longrope(short: list[float], long: list[float], length: float) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "attention_factor": length,
    }
