"""A small GPT's final loss with short moments: `python benchmarks/state_dtype.py`.

All runs have the same weights and batches. The loss is the mean over the last tenth of the steps.
"""

import argparse
import time
from pydoc_data.topics import topics

import numpy as np

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.models import GPT2, GPT2Config

BATCH = 16


def train(options, state_dtype):
    sg.random.seed(0)
    text = sg.asarray(np.frombuffer("\n".join(topics.values()).encode(), np.uint8))
    model = GPT2(GPT2Config(256, options.context, options.width, options.layers, n_head=4))
    betas = 0.9, options.beta2
    optimizer = optim.AdamW(model.parameters(), 1e-3, betas, state_dtype=state_dtype)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    @sg.jit
    def step():
        starts = sg.random.randint(0, len(text) - options.context, (BATCH, 1))
        tokens = text[starts + sg.arange(options.context + 1)]
        loss = model.loss(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss.detach()

    step()
    began = time.process_time()
    losses = [step().item() for _ in range(options.steps - 1)]
    return np.mean(losses[-(options.steps // 10) :]), (time.process_time() - began) / len(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"steps": 1000, "context": 64, "width": 128, "layers": 2, "beta2": 0.999}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    results = {name: train(options, name) for name in ("float32", "bfloat16", "int8")}
    for name, (loss, seconds) in results.items():
        change = loss / results["float32"][0] - 1
        print(f"{name:9} loss {loss:.4f} ({change:+.2%}), {seconds * 1e3:.1f} CPU-ms a step")
        if not abs(change) <= 0.01:
            raise SystemExit(f"The loss with {name} moments is not within 1%.")


if __name__ == "__main__":
    main()
