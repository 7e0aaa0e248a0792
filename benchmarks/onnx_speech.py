"""Speech synthesis beside ONNX Runtime on the CPU: agreement, compiles, speed and peak memory.

The length of the audio depends on predicted durations. Sentences are seeded phonemes, Piper's noise
is zero, and Kokoro's style is a seeded vector.

Kokoro's vocoder takes the phase of an STFT that is in places only rounding error, so ONNX Runtime's
own audio changes by a third when an input moves by one float. Its audio is therefore compared with
that phase taken from ONNX Runtime, and its STFT is compared as complex numbers.
"""

import argparse
import json
import os
import sys
import time

import numpy as np
from harness import Report, in_turns
from onnx_models import compare_memory, ours, own_peak_rss, theirs

# Where each is, and its `dims`.
MODELS = {
    "piper": (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        {"phonemes": 512},
    ),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", {"sequence_length": 512}),
}
LENGTHS = {"piper": [101, 41, 170], "kokoro": [24, 12]}  # the first is timed
STFT, PHASE = (f"/decoder/decoder/generator/{x}_output_0" for x in ("STFT", "Where_1"))
TOLERANCES = {"piper": 1e-3, "kokoro": 1e-2}  # Kokoro takes sines of 10,000 radians in float32


def sentence(name, length):
    random = np.random.default_rng(length)
    if name == "piper":
        ids, scales = random.integers(1, 60, (1, length)), np.float32([0, 1, 0])
        return {"input": ids, "input_lengths": np.array([length]), "scales": scales}
    style = random.normal(scale=0.1, size=(1, 256)).astype(np.float32)
    ids = np.pad(random.integers(43, 69, (1, length - 2)), [(0, 0), (1, 1)])
    return {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}


def difference(got, wanted):
    if got.shape != wanted.shape:
        sys.exit(f"A result has the shape {got.shape}, and not {wanted.shape}.")
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def with_shared_phase(path, options):
    """A function that gives both sides' audio and STFT, where ours is given their phase."""
    import onnx

    model = onnx.load(path)
    stft, phase = (onnx.helper.make_tensor_value_info(x, 1, None) for x in (STFT, PHASE))
    model.graph.output.extend([stft, phase])
    peer = theirs(model.SerializeToString(), options.threads)
    model.graph.output.pop()
    model.graph.node.remove(next(x for x in model.graph.node if PHASE in x.output))
    model.graph.input.append(onnx.helper.make_tensor_value_info(PHASE, 1, [1, 11, "steps"]))
    run = ours(model, device=options.device, dims=MODELS["kokoro"][2] | {"steps": 1 << 17})

    def both(inputs):
        *wanted, given = peer(inputs)
        return run(inputs | {PHASE: given}), wanted

    return both


def compare_audio(report, name, both, tolerance):
    import snuggrad as sg

    for number, length in enumerate(LENGTHS[name.split()[0]]):
        before = sg.counters().compiles
        got, wanted = both(sentence(name, length))
        compiles, error = sg.counters().compiles - before, max(map(difference, got, wanted))
        if error > tolerance or np.isnan(error) or (number and compiles):
            sys.exit(f"{name} differs from ONNX Runtime by {error:.1e}, with {compiles} compiles")
        figures = f"relative error {error:.1e}, {compiles} compiles"
        report.add(f"{name}: {length} phonemes, {got[0].size} samples", figures)


def compare_speed(report, name, runs, clock):
    def timed(run):
        time.sleep(0.1)  # either side's threads spin for a while after a call
        start = clock()
        run(inputs)
        return clock() - start

    inputs = sentence(name, LENGTHS[name][0])
    times = in_turns([lambda run=run: timed(run) for run in runs], rounds=5)
    report.add_times(name, *times, "ONNX Runtime")


def measure_own_peak(name, path, threads, is_ours):
    run = ours(path, device="cpu", dims=MODELS[name][2]) if is_ours else theirs(path, threads)
    for length in LENGTHS[name]:
        run(sentence(name, length))
    print(own_peak_rss())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["speed", "memory", "match"], default="speed")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", default="cpu", help="ours, for speed and match")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["SNUGGRAD_THREADS"] = str(options.job[2] if options.job else options.threads)
    if options.job:
        return measure_own_peak(*options.job)
    from huggingface_hub import hf_hub_download  # which would add to a job's memory

    report = Report(f"Speech synthesis on {options.device}, with {options.threads} threads")
    for name in options.models:
        *source, dims = MODELS[name]
        path = hf_hub_download(*source)
        if options.what == "memory":
            compare_memory(report, name, path, options.threads)
            continue
        runs = ours(path, device=options.device, dims=dims), theirs(path, options.threads)
        is_exact = name != "kokoro"
        if not is_exact:
            shared = with_shared_phase(path, options)
            compare_audio(report, f"{name} with their phase", shared, TOLERANCES[name])
        limit = TOLERANCES[name] if is_exact else np.inf
        compare_audio(report, name, lambda x, runs=runs: [run(x) for run in runs], limit)
        if options.what == "speed":
            clock = time.process_time if options.cpu_time else time.perf_counter
            compare_speed(report, name, runs, clock)
    report.print()


if __name__ == "__main__":
    main()
