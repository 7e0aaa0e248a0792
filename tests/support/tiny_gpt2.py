"""A GPT-2 with random weights and a tokenizer of bytes, in Hugging Face's layout."""

import json

from helpers import sample
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 256,
    "n_positions": 40,
    "n_embd": 24,
    "n_layer": 2,
    "n_head": 3,
}
BLOCK = {
    "ln_1": (24,),
    "attn.c_attn": (24, 72),
    "attn.c_proj": (24, 24),
    "ln_2": (24,),
    "mlp.c_fc": (24, 96),
    "mlp.c_proj": (96, 24),
}


def tiny_weights():
    shapes = {"wte.weight": (256, 24), "wpe.weight": (40, 24)}
    layers = {f"h.{n}.{name}": shape for n in range(2) for name, shape in BLOCK.items()}
    for name, shape in (layers | {"ln_f": (24,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {name: sample(*shape, seed=n) / 3 for n, (name, shape) in enumerate(shapes.items())}


def write_tiny_gpt2(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(tiny_weights(), folder / "model.safetensors")
    return folder
