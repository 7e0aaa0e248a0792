"""Imports tiny random models of transformers, and compares outputs and gradients with PyTorch's.

    python tests/support/torch_architectures.py [--device cpu] [--log FILE] [TASK/TYPE ...]

Without names it takes every type of every task below. Those that FILE has already are left out.
"""

import argparse
import contextlib
import inspect
import signal
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import snuggrad as sg

SMALL = {
    32: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size pooler_hidden_size "
    "word_embed_proj_dim intermediate_size d_ff ffn_dim n_inner hidden_dim encoder_ffn_dim "
    "decoder_ffn_dim d_inner dff ffn_hidden_size image_size mamba_d_ssm true_hidden_size",
    16: "head_dim d_kv d_head moe_intermediate_size shared_expert_intermediate_size kv_lora_rank "
    "q_lora_rank v_head_dim shared_intermediate_size expert_ffn_hidden_size projection_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state chunk_size "
    "mamba_chunk_size linear_key_head_dim linear_value_head_dim",
    2: "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads "
    "decoder_attention_heads num_experts_per_tok num_hidden_layers n_layer n_layers num_layers "
    "encoder_layers decoder_layers num_decoder_layers linear_num_key_heads linear_num_value_heads",
    4: "num_experts num_local_experts n_routed_experts sliding_window mamba_n_heads",
    1: "n_group topk_group first_k_dense_replace pad_token_id decoder_start_token_id",
    64: "vocab_size max_position_embeddings n_positions",
}
SMALL = {name: size for size, names in SMALL.items() for name in names.split()}
MAX_PARAMETERS = 30e6


def text(_config):
    ids, mask = torch.randint(3, 60, (2, 8)), torch.ones(2, 8, dtype=torch.int64)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def sentences(config):
    inputs = text(config) | {"labels": torch.tensor([1, 0])}
    inputs["input_ids"][:, 5] = 2  # the end, for models that read the state there
    return inputs


def pictures(config):
    size = getattr(config, "image_size", 32)
    size = (size, size) if isinstance(size, int) else size[-2:]
    return {"pixel_values": torch.randn(2, 3, *size), "labels": torch.tensor([1, 0])}


def speech(_config):
    return {"input_values": torch.randn(2, 2400), "labels": torch.tensor([[3, 4], [5, -100]])}


TASKS = {
    "causal": ("CAUSAL_LM", text),
    "masked": ("MASKED_LM", text),
    "seq2seq": ("SEQ_TO_SEQ_CAUSAL_LM", text),
    "sentence": ("SEQUENCE_CLASSIFICATION", sentences),
    "image": ("IMAGE_CLASSIFICATION", pictures),
    "ctc": ("CTC", speech),
}


def classes_for(task):
    return getattr(modeling_auto, f"MODEL_FOR_{TASKS[task][0]}_MAPPING_NAMES")


def small_config(kind):
    usual = kind()
    names = inspect.signature(kind).parameters
    sizes = {k: SMALL[k] for k in names if k in SMALL and type(getattr(usual, k, None)) is int}
    always = "pad_token_id", "num_key_value_heads", "vocab_size"
    sizes |= {k: SMALL[k] for k in always if k in names}
    sizes |= {"decoder_start_token_id": 1} if usual.is_encoder_decoder else {}
    if "window_size" in names and "depths" in names:  # its windows and heads fit the usual sizes
        sizes = {}
    sizes |= {k: n for k, n in (("bos_token_id", 0), ("eos_token_id", 2)) if k in names}
    sizes |= {k: [1] * len(usual.depths) for k in names if k == "depths"}
    for key in kind.sub_configs:
        if (part := getattr(usual, key, None)) is not None:
            sizes[key] = small_config(type(part))
    return kind(**sizes)


def model_and_inputs(name):
    task, kind = name.split("/")
    found, config = classes_for(task)[kind], small_config(hf.CONFIG_MAPPING[kind])
    make = getattr(hf, found if isinstance(found, str) else found[0])
    with torch.device("meta"):
        if sum(x.numel() for x in make(config).parameters()) > MAX_PARAMETERS:
            raise ValueError("It is still large.")
    torch.manual_seed(0)
    return make(config).eval(), TASKS[task][1](config)


def compare(name, device):
    """One of "right", "wrong", "refused", "failed" and "unbuilt", with the reason."""
    try:
        peer, inputs = model_and_inputs(name)
        theirs = peer(**inputs, **{"use_cache": False} if "causal" in name else {})
        theirs.loss.backward()
    except Exception as error:
        return "unbuilt", repr(error)

    @sg.jit
    def step(inputs):
        (result := model(**inputs)).loss.backward()
        return result.loss, result.logits

    try:
        model = sg.from_torch(peer, device=device)
        with sg.config(device=device):
            loss, logits = (x.numpy() for x in step(inputs))
    except Exception as error:
        kind = "refused" if isinstance(error, sg.SnuggradError) else "failed"
        return kind, " ".join([repr(error), *getattr(error, "__notes__", ())])
    pairs = [("loss", loss, theirs.loss, 0), ("logits", logits, theirs.logits, 0)]
    gradients = {k: x.grad for k, x in peer.named_parameters() if x.grad is not None}
    largest = max(x.abs().max().item() for x in gradients.values())
    for key, x in model.named_parameters():
        ours = np.zeros(x.shape) if x.grad is None else x.grad.numpy()
        pairs.append((key, ours, gradients.get(key, torch.zeros(x.shape)), largest / 100))
    for key, ours, x, least in pairs:
        x = x.detach().numpy()
        if not np.allclose(ours, x, 0, 1e-3 * max(np.abs(x).max(), least), equal_nan=True):
            return "wrong", f"{key} is off by {np.abs(ours - x).max()} of {np.abs(x).max()}"
    return "right", ""


def give_up(*_):
    raise TimeoutError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="reference")
    parser.add_argument("--log", type=Path)
    parser.add_argument("--seconds", type=int, default=120, help="of CPU time for each")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    signal.signal(signal.SIGPROF, give_up)
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    done = {line.split()[0] for line in lines}
    names = options.names or [f"{task}/{kind}" for task in TASKS for kind in classes_for(task)]
    for name in (x for x in names if x not in done):
        signal.setitimer(signal.ITIMER_PROF, options.seconds)
        verdict = "failed", "It took too long."
        with contextlib.suppress(TimeoutError):
            verdict = compare(name, options.device)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(line := f"{name} {verdict[0]} {verdict[1][:900]}", flush=True)
        if options.log:
            with options.log.open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
