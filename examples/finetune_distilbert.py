"""Fine-tune transformers' DistilBERT in half of the memory that PyTorch takes for the same step.

It learns to tell Python's manual from Python's source. It needs torch and transformers.
"""

import argparse
import inspect
import itertools
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import snuggrad as sg

NAME, RATE = "distilbert/distilbert-base-uncased", 5e-5


def batches(size, length):
    """Endless random windows of the two texts, each with the number of its text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    texts = "\n".join(topics.values()), inspect.getsource(argparse) + inspect.getsource(inspect)
    tokens = [tokenizer(x, add_special_tokens=False, verbose=False).input_ids for x in texts]
    random = np.random.default_rng(0)
    while True:
        labels = random.integers(0, 2, size)
        starts = [(tokens[n], random.integers(len(tokens[n]) - length)) for n in labels]
        ids = [[tokenizer.cls_token_id, *text[at : at + length - 1]] for text, at in starts]
        yield {"input_ids": np.array(ids), "labels": labels}


def pytorch_peak(model, batch, device):
    """The most bytes that PyTorch's tensors take in a step, once the optimizer has its state."""
    optimizer = torch.optim.AdamW(model.to(device).parameters(), RATE, fused=True)
    batch = {name: torch.tensor(x, device=device) for name, x in batch.items()}

    def two_steps():
        for rows in (1, None):  # the first only makes the optimizer's state
            model(**{name: x[:rows] for name, x in batch.items()}).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    if device == "cuda":
        two_steps()
        return torch.cuda.max_memory_allocated()
    with torch.profiler.profile(profile_memory=True) as profile:
        two_steps()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
    return sum(x.nbytes for x in model.parameters()) + max(itertools.accumulate(changes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args()
    sg.set_defaults(device=options.device)
    data = batches(options.batch, options.length)
    example = next(data)
    original = transformers.AutoModelForSequenceClassification.from_pretrained(NAME).train()

    model = sg.from_torch(original)

    theirs = pytorch_peak(original, example, options.device)
    original.cpu()
    torch.cuda.empty_cache()
    print(f"PyTorch's peak: {theirs / 1e6:.0f} MB", flush=True)
    optimizer = sg.optim.AdamW(model.parameters(), RATE)

    @sg.jit(memory=int(0.49 * theirs))  # the peak below also counts what the allocator holds spare
    def step(batch):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss

    for number, batch in enumerate(itertools.islice(data, options.steps), 1):
        print(f"step {number}: loss {step(batch).item():.4f}", flush=True)
    ours = sg.memory.stats().peak_bytes
    print(f"snuggrad's peak: {ours / 1e6:.0f} MB, {ours / theirs:.0%} of PyTorch's")

    original.load_state_dict(model.torch_state_dict())
    batch = next(data)
    with torch.no_grad():
        guesses = original.eval()(torch.tensor(batch["input_ids"])).logits.argmax(-1).numpy()
    print(
        f"Back in PyTorch, it gets {(guesses == batch['labels']).mean():.0%} of a new batch right"
    )


if __name__ == "__main__":
    main()
