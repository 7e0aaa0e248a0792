"""Writes a sample of the folder of `sg.models.save`, with a matrix of each packed kind.

When the format changes, run `PYTHONPATH=tests/support python tests/formats/saved_model.py NAME`.
"""

import sys
import tempfile
from pathlib import Path

import tiny_gguf

import snuggrad as sg

CONFIG = tiny_gguf.LLAMA | {
    **{"hidden_size": 256, "intermediate_size": 4, "vocab_size": 8, "tie_word_embeddings": False},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 2},
}
KINDS = {
    **{"token_embd": "Q6_K", "blk.0.attn_q": "Q4_K", "blk.0.attn_k": "Q5_K"},
    **{"blk.0.attn_v": "Q8_0", "blk.0.ffn_gate": "Q4_0", "blk.0.ffn_up": "Q5_0"},
}
VOCABULARY = {
    "tokenizer.ggml.tokens": [*tiny_gguf.TOKENS[:3], "h", "i", "Ġ", "hi", "Ġhi"],
    "tokenizer.ggml.token_type": [3, 3, 4, 1, 1, 1, 1, 1],
    "tokenizer.ggml.merges": ["h i", "Ġ hi"],
}


def results(model):
    ids = model.tokenizer.encode_chat([{"role": "user", "content": "hi hi"}])
    return {"ids": ids, "stops": model.stop_tokens, "logits": model(sg.asarray(ids))}


def write(folder):
    metadata, tensors = tiny_gguf.converted("llama", CONFIG, tiny_gguf.random_weights(CONFIG))
    for name, kind in KINDS.items():
        tensors[f"{name}.weight"] = tiny_gguf.blocks_of(tensors[f"{name}.weight"], kind), kind
    with tempfile.TemporaryDirectory() as scratch:
        path = tiny_gguf.write_gguf(Path(scratch, "x.gguf"), metadata | VOCABULARY, tensors)
        model = sg.models.load(path, sg.float32, quantize="int4")  # and so the head is int8
    sg.models.save(model, folder)
    sg.save(results(model), folder / "results.safetensors")


if __name__ == "__main__":
    sg.set_defaults(device="reference")
    write(Path(__file__).with_name(sys.argv[1]))
