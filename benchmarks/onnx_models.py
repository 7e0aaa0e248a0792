"""ONNX files beside ONNX Runtime on the CPU: agreement, speed, and the peak of resident memory.

MiniLM comes from the Hub, in float32 and as int8. On first use, its other variants are made by ONNX
Runtime's tools, and the other models are exported from transformers, into `--folder`.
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
from onnx_variants import HUB_FILES, VARIANTS, cut_at_roundings, make_variant

TOLERANCE = 1e-3
# The model, or None for random weights; its class in transformers, and the shape of its input.
EXPORTS = {
    "mobilenet": (None, "MobileNetV2ForImageClassification", (1, 3, 224, 224)),
    "resnet": ("microsoft/resnet-50", "AutoModelForImageClassification", (1, 3, 224, 224)),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", (1, 3, 224, 224)),
    "whisper": ("openai/whisper-tiny", "WhisperModel", (1, 80, 3000)),
}
MODELS = [*HUB_FILES, *VARIANTS, *EXPORTS]
MINILM_SHAPES = [(8, 128), (1, 16), (3, 37), (1, 1)]  # the first is timed


def path_of(name, folder):
    if name in HUB_FILES:
        from huggingface_hub import hf_hub_download

        return hf_hub_download("Xenova/all-MiniLM-L6-v2", HUB_FILES[name])
    if not (path := folder / f"{name}.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part.onnx")
        if name in VARIANTS:
            make_variant(name, path_of(VARIANTS[name][0], folder), draft, inputs_of(name))
        else:
            export(name, draft)
        draft.replace(path)
    return str(path)


def export(name, path):
    import torch
    import transformers

    source, kind, shape = EXPORTS[name]
    architecture = getattr(transformers, kind)
    model = architecture.from_pretrained(source).eval() if source else seeded(architecture, shape)
    torch.onnx.export(
        model.encoder if name == "whisper" else model,
        (torch.zeros(shape),),
        str(path),
        input_names=["x"],
        dynamic_axes={"x": {0: "batch"}},
        dynamo=False,
    )


def seeded(architecture, shape):
    """With random weights, and batch norms that have seen random images."""
    import torch

    torch.manual_seed(0)
    model = architecture(architecture.config_class(num_labels=1000, tf_padding=False))
    for norm in (x for x in model.modules() if isinstance(x, torch.nn.BatchNorm2d)):
        norm.momentum = 1
    model.train()(torch.randn(8, *shape[1:]))
    return model.eval()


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


def theirs(path, threads, is_exact=False):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if is_exact:  # or it rounds the activations of a 4-bit product to int8
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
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


def stepwise_difference(path, cases, options):
    """The largest difference of any float that is about to be rounded, or of the result.

    A difference in the last bit can move a quantised value by a step, and that grows from layer to
    layer. So here each rounding of ours is given ONNX Runtime's input. None if nothing rounds.
    """
    with tempfile.TemporaryDirectory() as folder:
        exposed, cut = (str(Path(folder, f"{x}.onnx")) for x in ("exposed", "cut"))
        if not (fed := cut_at_roundings(path, exposed, cut)):
            return None
        peer, run, errors = theirs(exposed, options.threads), ours(cut, device=options.device), []
        for x in cases:
            wanted = peer(x)
            for a, b in zip(run(x | dict(zip(fed, wanted[1:], strict=True))), wanted, strict=True):
                errors.append(np.abs(a - b).max())
        return max(errors)


def compare_calls(report, name, path, options):
    runs = ours(path, device=options.device, tune=options.tune), theirs(path, options.threads)
    cases = inputs_of(name)[: 1 if options.what == "speed" else None]
    peer = theirs(path, options.threads, is_exact=True)
    results = [(runs[0](x)[0], peer(x)[0]) for x in cases]
    error = max(np.abs(a - b).max() for a, b in results)
    if name not in EXPORTS and (stepwise := stepwise_difference(path, cases, options)) is not None:
        exact = theirs(path_of("minilm", options.folder), options.threads)(cases[0])[0]
        (a, b), error = results[0], stepwise
        for what, x in (
            ("ours to ONNX Runtime", a - b),
            ("ours to float32", a - exact),
            ("ONNX Runtime to float32", b - exact),
        ):
            report.add(f"{name}: RMS distance, {what}", f"{np.sqrt(np.mean(x**2)):.1e}")
    if not error <= TOLERANCE:
        sys.exit(f"{name} differs from ONNX Runtime by {error:.1e}")
    report.add(f"{name}: largest difference", f"{error:.1e}")
    if options.what == "speed":
        times = in_turns([lambda f=f: best_of_a_turn(f, cases[0]) for f in runs], rounds=15)
        report.add_times(name, *times, "ONNX Runtime")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["speed", "memory", "match"], default="speed")
    parser.add_argument("--models", nargs="+", choices=MODELS)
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
    for name in options.models or MODELS:
        path = path_of(name, options.folder)
        if options.what == "memory":
            compare_memory(report, name, path, options.threads)
        else:
            compare_calls(report, name, path, options)
    report.print()


if __name__ == "__main__":
    main()
