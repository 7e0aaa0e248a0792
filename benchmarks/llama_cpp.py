"""GGUF files on the CPU, beside llama.cpp: `python benchmarks/llama_cpp.py BUILD FILE ...`.

BUILD is the folder that has `bin/llama-bench` and `bin/llama-perplexity`. Build them for this
machine (`-DGGML_NATIVE=ON`), since a portable build is many times slower.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from harness import Report
from processes import Contender

PROMPT, TOKENS, REPEATS = 512, 128, 3
WINDOW = 512  # tokens, of which llama-perplexity scores the second half
TEXT = "\n".join(topics[name] for name in sorted(topics))  # the manual that comes with Python


def our_rates(library, file):
    """Prefill is timed to the first token, and decoding from there. Both include choosing it."""
    import snuggrad as sg

    model, random = sg.models.load(file), np.random.default_rng(0)
    model.stop_tokens = ()

    def times(prompt, tokens):
        ids = random.integers(model.vocabulary, size=prompt).tolist()  # new, so none is cached
        return [time.perf_counter(), *(time.perf_counter() for _ in model.stream(ids, tokens))]

    def prefill():
        start, first = times(PROMPT, 1)
        return PROMPT / (first - start)

    def decoding():
        _, first, *_, last = times(1, TOKENS + 1)
        return TOKENS / (last - first)

    return lambda: np.array(
        [statistics.median(rate() for _ in range(REPEATS)) for rate in (prefill, decoding)]
    )


def run(options, program, *arguments):
    command = [options.build / "bin" / program, "-t", options.threads, *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{program} failed:\n{done.stderr[-2000:]}")
    return done


def peer_rates(options, file):
    """With and without FlashAttention. The faster counts."""
    sizes = "-p", PROMPT, "-n", TOKENS, "-r", REPEATS
    done = run(options, "llama-bench", "-m", file, *sizes, "-fa", "0,1", "-o", "json")
    rows = json.loads(done.stdout)
    return np.array(
        [
            max(statistics.median(row["samples_ts"]) for row in rows if row[size])
            for size in ("n_prompt", "n_gen")
        ]
    )


def speed(report, options, file):
    ours = Contender("snuggrad", SNUGGRAD_DEVICE="cpu", SNUGGRAD_THREADS=str(options.threads))
    ours.prepare(our_rates, str(file))
    rounds = [(ours.call(), peer_rates(options, file)) for _ in range(options.rounds)]
    ours.close()
    works = f"prefill of {PROMPT}", f"decoding of {TOKENS}"
    for work, own, peer in zip(works, *np.median(rounds, axis=0), strict=True):
        report.add(f"{file.name}, {work}", f"{own:.0f} tokens/s", f"{peer:.0f}", own / peer)


def our_perplexity(file, windows):
    """Under `no_grad`, so that activations are rounded as in generation."""
    import snuggrad as sg

    model = sg.models.load(file, device="cpu")
    ids, start = np.array(model.tokenizer.encode(TEXT)), model.tokenizer.encode("")

    @sg.jit
    @sg.no_grad()
    def loss(tokens):
        logits = model.logits(model.hidden(tokens)[WINDOW // 2 : -1]).astype(sg.float32)
        return sg.nn.functional.cross_entropy(logits, tokens[WINDOW // 2 + 1 :])

    cut = ids[: windows * WINDOW].reshape(windows, WINDOW)
    cut[:, : len(start)] = start  # a model's BOS token replaces the first of each window
    return math.exp(np.mean([loss(sg.asarray(window, device="cpu")).item() for window in cut]))


def perplexity(report, options, file):
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text")).write_text(TEXT, encoding="utf-8")
        sizes = "-c", WINDOW, "-b", WINDOW, "--chunks", options.windows
        done = run(options, "llama-perplexity", "-m", file, "-f", text, "--no-escape", *sizes)
    peer = float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])
    own = our_perplexity(file, options.windows)
    report.add(f"{file.name}, perplexity", f"{own:.3f} ({own / peer - 1:+.2%})", f"{peer:.3f}")


def main():
    from snuggrad.runtime.registry import get_device

    parts = {part.__name__: part for part in (speed, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, metavar="BUILD")
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--threads", type=int, default=get_device("cpu").target.cores)
    parser.add_argument("--rounds", type=int, default=3, help="in which the two take turns")
    parser.add_argument("--windows", type=int, default=8, help="of text, for perplexity")
    options = parser.parse_args()
    report = Report(f"snuggrad and llama.cpp, on {options.threads} threads")
    for file in options.files:
        for name in [options.only] if options.only else parts:
            parts[name](report, options, file)
    report.print()


if __name__ == "__main__":
    main()
