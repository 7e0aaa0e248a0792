"""The architectures that load: which config and which model a `model_type` stands for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.models.decoder import Decoder
from snuggrad.models.gpt2 import GPT2, GPT2Config
from snuggrad.models.llama import Llama
from snuggrad.models.llama_config import RELATIVES, LlamaConfig

Config = GPT2Config | LlamaConfig

# Keys that would change what a model computes, each with the value at which it does not.
_UNSUPPORTED: dict[str, Any] = {
    "add_cross_attention": False,
    "attn_logit_softcapping": None,
    "auto_map": {},  # the model comes with code of its own
    "is_causal": True,
    "lm_head_bias": False,
    "output_router_logits": False,  # which adds the load-balancing loss
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization_config": {},
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
}
# Microsoft's checkpoints name the code that became transformers' own.
_PHI3_CODE = "configuration_phi3.Phi3Config", "modeling_phi3.Phi3For"


def config_of(model: str, values: Mapping[str, Any]) -> Config:
    """`values` are those of a config.json, and `model` names it in errors."""
    if (architecture := values.get("model_type")) not in (known := ("gpt2", *RELATIVES, "gemma3")):
        raise InputError(
            f"{model} has the architecture {architecture!r}. Supported are: {', '.join(known)}."
        )
    for key, harmless in _UNSUPPORTED.items():
        if values.get(key) not in (None, harmless) and not (key == "auto_map" and _is_phi3(values)):
            raise InputError(f"The config.json of {model} sets {key}, which is not supported.")
    if architecture == "gemma3":
        return config_of(model, _text_part(model, values))
    return (GPT2Config if architecture == "gpt2" else LlamaConfig).from_json(values)


def _is_phi3(values: Mapping[str, Any]) -> bool:
    """Whether `auto_map` names no model but the stock Phi-3."""
    classes = values["auto_map"]
    return (
        values["model_type"] == "phi3"
        and isinstance(classes, dict)
        and all(
            str(name).rpartition("--")[2].startswith(_PHI3_CODE)  # after its repository, if any
            for kind, name in classes.items()
            if kind != "AutoTokenizer"
        )
    )


def _text_part(model: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a multimodal Gemma's language model."""
    text = values.get("text_config") or {}
    if not isinstance(text, dict) or text.get("model_type", "gemma3_text") != "gemma3_text":
        raise InputError(f"The text_config of {model} is not that of a gemma3_text model.")
    if text.get("final_logit_softcapping"):  # transformers applies it only to a text-only model
        raise InputError(f"The text_config of {model} sets final_logit_softcapping.")
    tied = values.get("tie_word_embeddings", text.get("tie_word_embeddings"))
    return text | {"model_type": "gemma3_text", "tie_word_embeddings": tied in (None, True)}


def context_of(config: Config) -> int:
    return config.n_positions if isinstance(config, GPT2Config) else config.max_position_embeddings


def model_of(config: Config) -> Decoder:
    """In float32 on the default device, with lazy random weights."""
    return GPT2(config) if isinstance(config, GPT2Config) else Llama(config)
