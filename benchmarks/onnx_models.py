"""ONNX files beside ONNX Runtime on the CPU: agreement, speed, and the peak of resident memory.

All but MiniLM are exported from transformers on first use, into `--folder`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import Report, in_turns, seconds

TOLERANCE = 1e-3
# The model, its class in transformers, and the shape of its input.
EXPORTS = {
    "resnet": ("microsoft/resnet-50", "AutoModelForImageClassification", (1, 3, 224, 224)),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", (1, 3, 224, 224)),
    "whisper": ("openai/whisper-tiny", "WhisperModel", (1, 80, 3000)),
}
MINILM_SHAPES = [(8, 128), (1, 16), (3, 37), (1, 1)]  # the first is timed


def path_of(name, folder):
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if not (path := folder / f"{name}.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        export(name, draft := path.with_suffix(".part"))
        draft.replace(path)
    return str(path)


def export(name, path):
    import torch
    import transformers

    source, kind, shape = EXPORTS[name]
    model = getattr(transformers, kind).from_pretrained(source).eval()
    torch.onnx.export(
        model.encoder if name == "whisper" else model,
        (torch.zeros(shape),),
        str(path),
        input_names=["x"],
        dynamic_axes={"x": {0: "batch"}},
        dynamo=False,
    )


def inputs_of(name):
    random = np.random.default_rng(0)
    if name in EXPORTS:
        return [{"x": random.normal(size=EXPORTS[name][2]).astype(np.float32)}]
    found = []
    for batch, length in MINILM_SHAPES:
        ids = random.integers(0, 30000, (batch, length))
        mask = np.arange(length) <= random.integers(length // 2, length, (batch, 1))
        found.append({"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": ids % 2})
    return found


def ours(path, **options):
    import snuggrad as sg

    net = sg.onnx.load(path, **options)
    return lambda inputs: [x.numpy() for x in net(**inputs).values()]


def theirs(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda inputs: session.run(None, inputs)


def best_of_a_turn(run, inputs):
    """Either side's threads spin for a while after a call, and must first go to sleep."""
    time.sleep(0.1)
    return min(seconds(lambda: run(inputs)) for _ in range(3))


def peak_rss(name, path, threads, cache=None):
    """In a process that loads the model and calls it three times: ours, if a `cache` is given."""
    job = json.dumps([name, path, threads, bool(cache)])
    environment = os.environ | ({"SNUGGRAD_CACHE_DIR": cache} if cache else {})
    command = [sys.executable, sys.argv[0], "--job", job]
    return float(subprocess.check_output(command, env=environment))


def measure_own_peak(name, path, threads, is_ours):
    run = ours(path, device="cpu") if is_ours else theirs(path, threads)
    for _ in range(3):
        run(inputs_of(name)[0])
    print(own_peak_rss())


def own_peak_rss():
    """In MiB. Unlike getrusage, this does not start from the peak of the parent."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def compare_memory(report, name, path, threads):
    peer = peak_rss(name, path, threads)
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            peak = peak_rss(name, path, threads, cache)
            figures = f"{peak:.0f} MiB", f"{peer:.0f} MiB (ONNX Runtime)", peer / peak
            report.add(f"{name}: peak RSS, {state} cache", *figures)


def compare_calls(report, name, path, options):
    runs = ours(path, device=options.device, tune=options.tune), theirs(path, options.threads)
    cases = inputs_of(name)[: 1 if options.what == "speed" else None]
    error = max(np.abs(runs[0](x)[0] - runs[1](x)[0]).max() for x in cases)
    if not error <= TOLERANCE:
        sys.exit(f"{name} differs from ONNX Runtime by {error:.1e}")
    report.add(f"{name}: largest difference", f"{error:.1e}")
    if options.what == "speed":
        times = in_turns([lambda f=f: best_of_a_turn(f, cases[0]) for f in runs], rounds=15)
        report.add_times(name, *times, "ONNX Runtime")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["speed", "memory", "match"], default="speed")
    parser.add_argument("--models", nargs="+", choices=["minilm", *EXPORTS])
    parser.add_argument("--device", default="cpu", help="ours, for speed and match")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--tune", type=float, help="seconds of search for each model")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/snuggrad-exports")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["SNUGGRAD_THREADS"] = str(options.job[2] if options.job else options.threads)
    if options.job:
        return measure_own_peak(*options.job)
    report = Report(f"ONNX files on {options.device}, with {options.threads} threads")
    for name in options.models or ["minilm", *EXPORTS]:
        path = path_of(name, options.folder)
        if options.what == "memory":
            compare_memory(report, name, path, options.threads)
        else:
            compare_calls(report, name, path, options)
    report.print()


if __name__ == "__main__":
    main()
