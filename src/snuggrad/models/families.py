"""The architectures that load: which config and which model a `model_type` stands for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.models.decoder import Decoder
from snuggrad.models.gpt2 import GPT2, GPT2Config
from snuggrad.models.llama import RELATIVES, Llama, LlamaConfig

Config = GPT2Config | LlamaConfig

# Keys that would change what a model computes, each with the value at which it does not.
_UNSUPPORTED: dict[str, Any] = {
    "add_cross_attention": False,
    "auto_map": {},  # the model comes with code of its own
    "is_causal": True,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization_config": {},
    "rope_interleaved": False,
}


def config_of(model: str, values: Mapping[str, Any]) -> Config:
    """`values` are those of a config.json, and `model` names it in errors."""
    if (architecture := values.get("model_type")) not in (known := ("gpt2", *RELATIVES)):
        raise InputError(
            f"{model} has the architecture {architecture!r}. Supported are: {', '.join(known)}."
        )
    for key, harmless in _UNSUPPORTED.items():
        if values.get(key) not in (None, harmless):
            raise InputError(f"The config.json of {model} sets {key}, which is not supported.")
    return (GPT2Config if architecture == "gpt2" else LlamaConfig).from_json(values)


def context_of(config: Config) -> int:
    return config.n_positions if isinstance(config, GPT2Config) else config.max_position_embeddings


def model_of(config: Config) -> Decoder:
    """In float32 on the default device, with lazy random weights."""
    return GPT2(config) if isinstance(config, GPT2Config) else Llama(config)
