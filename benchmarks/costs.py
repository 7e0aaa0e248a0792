"""A plan's predicted time, beside the real one. The ratio is the prediction over the real time.

It runs on the default device. `small` suits a CPU, and `large` a GPU.
"""

import numpy as np
from harness import Report, chosen_parts, seconds

import snuggrad as sg
from snuggrad.models.generation.stepper import Stepper

GPT2 = {"model_type": "gpt2", "vocab_size": 50304}
SMALL_GPT = GPT2 | {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 256}
SHORT = 64  # a context for decoding, since a plan counts the KV cache at its bound


def llama(width, inner, layers, heads, key_heads, vocabulary=128256, is_tied=True):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return sizes | {"model_type": "llama", "vocab_size": vocabulary, "tie_word_embeddings": is_tied}


SMOL = llama(576, 1536, 30, 9, 3, 49152)
LLAMA_1B, LLAMA_8B = llama(2048, 8192, 16, 32, 8), llama(4096, 14336, 32, 32, 8, is_tied=False)


def training(config, batch, tokens, autocasts=False, memory=None):
    """Like `decoding`, it gives a function under jit and its arguments."""
    model = sg.models.blank(config).train()
    optimizer = sg.optim.AdamW(model.parameters())
    loss_of = sg.autocast(sg.bfloat16)(model.loss) if autocasts else model.loss

    @sg.jit(memory=memory)
    def step(ids, targets):
        loss_of(ids, targets).backward()
        optimizer.step()

    ids = np.random.default_rng(0).integers(0, 256, (batch, tokens + 1))
    return step, (sg.asarray(ids[:, :-1]), sg.asarray(ids[:, 1:]))


def decoding(config, dtype=sg.bfloat16, quantize=None):
    config = config | {"n_positions": SHORT, "max_position_embeddings": SHORT}
    stepper = Stepper(sg.models.blank(config, dtype, quantize), SHORT)
    return stepper.programs.decode, stepper.arguments(1, SHORT - 1)


def compare(report, work, function, arguments, calls):
    """The least of several calls, as the rates are the best of several samples."""

    def call():
        function(*arguments)
        sg.synchronize()

    real, predicted = min(seconds(call) for _ in range(calls)), function.plan(*arguments).seconds
    times = f"{predicted * 1e3:.2f} ms predicted", f"{real * 1e3:.2f} ms"
    report.add(work, *times, predicted / real)


def small(report):
    compare(report, "GPT-2 step, 2 x 256", *training(GPT2, 2, 256), 4)
    compare(report, "Small GPT step, 16 x 256", *training(SMALL_GPT, 16, 256), 6)
    compare(report, "GPT-2 decoding, float32", *decoding(GPT2, sg.float32), 60)
    for kind in None, "int8", "int4":
        work = f"SmolLM2 decoding, {kind or 'bfloat16'}"
        compare(report, work, *decoding(SMOL, quantize=kind), 60)


def large(report):
    compare(report, "GPT-2 step, 8 x 1024", *training(GPT2, 8, 1024, True), 10)
    compare(report, "The same in 3 GB", *training(GPT2, 8, 1024, True, "3GB"), 10)
    compare(report, "1B decoding", *decoding(LLAMA_1B), 60)


def main():
    report = Report("Predicted and real times")
    for part in chosen_parts(__doc__, [small, large])[0]:
        part(report)
    report.print()


if __name__ == "__main__":
    main()
