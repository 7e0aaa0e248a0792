"""SmolLM2 on the CPU, offloaded to disk and resident: `python benchmarks/offload.py [PART ...]`.

Memory is the growth of a process's peak RSS, with a warm kernel cache. The scratch files go in the
current folder, since the system's temporary folder may be in memory.
"""

import sys
import tempfile
from pydoc_data.topics import topics

import numpy as np
from harness import Report, chosen_parts, in_turns
from llama import MODEL, PROMPT, TOKENS
from processes import Contender

WEIGHT_BYTES = 269_030_016  # in bfloat16
BATCH, STEPS = (2, 128), 6


def generating(library, folder):
    import snuggrad as sg

    if folder:
        sg.memory.set_limit("80MB")
    model = sg.models.load(MODEL, offload=folder)
    return lambda: np.array(model.generate(PROMPT, TOKENS))


def training(library, folder):
    """In float32, on Python's manual."""
    import snuggrad as sg

    if folder:
        sg.memory.set_limit("300MB")
    model = sg.models.load(MODEL, sg.float32, offload=folder).train()
    optimizer = sg.optim.AdamW(model.parameters(), 1e-4)
    ids = model.tokenizer.encode(topics["specialnames"])
    batches = np.resize(ids, (100, BATCH[0], BATCH[1] + 1)).tolist()

    @sg.jit
    def step(tokens):
        loss = model.loss(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        optimizer.step()
        return loss

    return lambda: step(sg.asarray(batches.pop(0))).item()


def compared(report, name, work, calls):
    """The results of the first calls, and the memory: offloaded and resident."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for own in (folder, False):  # which fills the kernel cache
            Contender("snuggrad", SNUGGRAD_DEVICE="cpu").prepare(work, own)
        both = [Contender("snuggrad", SNUGGRAD_DEVICE="cpu") for _ in range(2)]
        pairs = zip(both, (folder, False), strict=True)
        results = [contender.prepare(work, own, calls=calls) for contender, own in pairs]
        report.add_times(name, *in_turns([x.sample for x in both], 3), "resident")
        ours, resident = (x.memory() for x in both)
    sizes = f"{ours / 1e6:.0f} MB", f"{resident / 1e6:.0f} MB"
    report.add("  growth of the process", *sizes, resident / ours)
    return results, ours, resident


def decoding(report):
    (ours, expected), memory, resident = compared(report, f"{TOKENS} tokens", generating, 1)
    if (ours != expected).any():
        sys.exit(f"The tokens {ours} are not the resident model's {expected}")
    report.add("  weights resident, by RSS", f"{1 - (resident - memory) / WEIGHT_BYTES:.0%}")


def finetuning(report):
    (ours, expected), *_ = compared(report, "a full AdamW step", training, STEPS)
    if not np.allclose(ours, expected, rtol=1e-4):
        sys.exit(f"The losses {ours} are not the resident ones {expected}")
    report.add(f"  largest error of {STEPS} losses", f"{np.abs(ours / expected - 1).max():.0e}")


if __name__ == "__main__":
    report = Report("SmolLM2-135M on the CPU, offloaded to disk")
    for part in chosen_parts(__doc__, [decoding, finetuning])[0]:
        part(report)
    report.print()
