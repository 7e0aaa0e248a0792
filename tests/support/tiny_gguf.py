"""Writes tiny GGUF files as llama.cpp's converter would, under the gguf package's own names."""

import gguf
import numpy as np
from helpers import sample
from tokenizers import pre_tokenizers

import snuggrad as sg

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
}
LLAMA = SIZES | {"model_type": "llama", "tie_word_embeddings": True}
KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_embd": "embedding_length",
    "n_inner": "feed_forward_length",
    "n_layer": "block_count",
    "n_head": "attention.head_count",
    "n_positions": "context_length",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
}
TOKENS = ["<|im_start|>", "<|im_end|>", "<think>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
TOKENS += ["hi", "Ġhi", "12", "[PAD262]", "[PAD263]"]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}{{ eos_token }}{% endfor %}"
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3, 3, 4] + [1] * 259 + [5, 5],
    "tokenizer.ggml.merges": ["h i", "Ġ hi", "1 2"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 1,
    "tokenizer.chat_template": TEMPLATE,
}
# Where the float16 scales of a block lie, for the types that the package cannot quantise to.
SCALES = {"Q2_K": (80, 82), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def random_weights(config):
    shapes = sg.models.blank(config, device="meta").named_parameters()
    return {
        name: sample(*x.shape, seed=n) / (1 if x.ndim == 1 else x.shape[-1] ** 0.5)
        for n, (name, x) in enumerate(shapes)
    }


def converted(architecture, config, weights):
    """Metadata and tensors."""
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], 8)
    metadata = {f"{architecture}.{KEYS[key]}": x for key, x in config.items() if key in KEYS}
    tensors = {}
    for name, x in weights.items():
        key = names.get_name(name, (".weight", ".bias"))
        if architecture == "llama" and (".q_proj" in name or ".k_proj" in name):
            x = x[interleaving(len(x), config["head_dim"])]
        if architecture == "gpt2" and name.startswith("h."):
            x = np.ascontiguousarray(x.T)
        tensors[key] = x + 1 if architecture == "gemma3" and "norm" in name else x
    return {"general.architecture": architecture} | metadata | VOCABULARY, tensors


def interleaving(rows, head):
    return [n - n % head + n % head // 2 + n % 2 * head // 2 for n in range(rows)]


def blocks_of(x, kind):
    """For a K-quant they are random."""
    if kind not in SCALES:
        return gguf.quantize(x, Type[kind])
    shape = (*x.shape[:-1], x.shape[-1] // 256, gguf.GGML_QUANT_SIZES[Type[kind]][1])
    blocks = np.random.default_rng(x.size).integers(0, 256, shape, np.uint8)
    for start in SCALES[kind]:
        blocks[..., start : start + 2] = np.array([1e-4], np.float16).view(np.uint8)
    return blocks.reshape(*x.shape[:-1], -1)


def write_gguf(path, metadata, tensors, **options):
    """A tensor is an array of floats, or its blocks and their type. None leaves an entry out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, x in tensors.items():
        if isinstance(x, tuple):
            writer.add_tensor(name, x[0], raw_dtype=Type[x[1]])
        elif x is not None:
            writer.add_tensor(name, x)
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_tiny_gguf(path, changes=None, tensor_changes=None, kind="Q8_0", **options):
    metadata, tensors = converted("llama", LLAMA, random_weights(LLAMA))
    tensors |= {name: (blocks_of(x, kind), kind) for name, x in tensors.items() if x.ndim > 1}
    return write_gguf(path, metadata | (changes or {}), tensors | (tensor_changes or {}), **options)
