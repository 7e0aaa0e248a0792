"""Exports, called from C programs, beside the same models in Python: bits, speed, start and memory.

It needs a C compiler, Linux, and the `peers` extra.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import Report, chosen_parts, in_turns, seconds
from onnx_models import inputs_of, path_of

import snuggrad as sg
from snuggrad.models.generation.stepper import Stepper

ROUNDS = 15
MODELS = Path.home() / ".cache/snuggrad-exports"  # as in onnx_models.py
LANGUAGE_MODEL, PROMPT, NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 64

# For each line of numbers, it runs CALL and answers with the seconds. At the end it writes `out`.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "sg_model.h"
#define CHECK(call) do { snuggrad_status s = call; if (s.code) exit(!!puts(s.message)); } while (0)
static void *loaded(const char *path) {
  FILE *file = fopen(path, "rb");
  fseek(file, 0, SEEK_END);
  size_t bytes = ftell(file);
  void *data = aligned_alloc(64, bytes + 64 - bytes % 64);
  rewind(file);
  return fread(data, 1, bytes, file) == bytes ? data : NULL;
}
static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}
int main(int argc, char **argv) {
  sg_model *model;
  void *x[8];
  CHECK(sg_model_create(&model, &(snuggrad_options){.weights_path = "weights.bin"}));
  for (int n = 1; n < argc; n++) x[n - 1] = loaded(argv[n]);
  for (long a, b, bytes; scanf("%ld %ld %ld", &a, &b, &bytes) == 3; fflush(stdout)) {
    double start = now();
    CALL;
    double end = now();
    if (bytes) {
      FILE *file = fopen("result", "wb");
      fwrite(x[argc - 2], 1, bytes, file);
      fclose(file);
    }
    printf("%.9f\\n", end - start);
  }
}
"""
FIRST_RESULT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
ids = numpy.zeros((1, 16), numpy.int64)
session.run(None, {x.name: ids for x in session.get_inputs()})
"""


class Program:
    """The driver in a process of its own. The last of its arrays is the result."""

    def __init__(self, folder, call, arrays):
        self.folder = folder
        (folder / "main.c").write_text(DRIVER.replace("CALL", call))
        sources = "main.c", "sg_model.c", "kernels.o"
        subprocess.run(["cc", "-O2", *sources, "-lm", "-pthread"], cwd=folder, check=True)
        self.command = [folder / "a.out", *map(str, range(len(arrays)))]
        for number, array in enumerate(arrays):
            array.tofile(folder / str(number))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(self.command, cwd=folder, text=True, **pipes)

    def seconds(self, a=0, b=0, nbytes=0):
        print(a, b, nbytes, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def require_bits(self, expected, *sizes):
        self.seconds(*(*sizes, 0, 0)[:2], expected.nbytes)
        if (self.folder / "result").read_bytes() != expected.tobytes():
            sys.exit(f"The C program's result differs from Python's, for {sizes}.")

    def peak_rss(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])


def best_of_a_turn(timer, count=3):
    """The other side's threads spin for a moment after a call."""
    time.sleep(0.02)
    return min(timer() for _ in range(count))


def compare(report, work, in_c, in_python, count=3):
    timers = [lambda: best_of_a_turn(in_c, count)]
    timers += [lambda: best_of_a_turn(lambda: seconds(in_python), count)]
    report.add_times(work, *in_turns(timers, ROUNDS), "snuggrad in Python")


def add_memory(report, name, program, plan):
    rss = program.peak_rss()
    figures = f"{rss / 1e6:.1f} MB", f"{plan.peak_bytes / 1e6:.1f} MB (the plan)"
    report.add(f"{name}: peak RSS", *figures, plan.peak_bytes / rss)
    report.add(f"{name}: object code", f"{(program.folder / 'kernels.o').stat().st_size:,} bytes")


def resnet(report, folder, tune):
    net, (inputs,) = sg.onnx.load(path_of("resnet", MODELS), tune=tune), inputs_of("resnet")
    (expected,) = (x.numpy() for x in net(**inputs).values())
    net.export(folder, **inputs)
    call = "CHECK(sg_model_run(model, x[0], x[1]))"
    (program := Program(folder, call, [inputs["x"], expected])).require_bits(expected)
    x = sg.asarray(inputs["x"])
    compare(report, "ResNet-50", program.seconds, lambda: net(x))
    add_memory(report, "ResNet-50", program, net.plan(x))


def minilm(report, folder, tune):
    path, largest = path_of("minilm", MODELS), inputs_of("minilm")[0]
    net = sg.onnx.load(path, dims={"batch_size": 8, "sequence_length": 128}, tune=tune)
    (expected,) = (x.numpy() for x in net(**largest).values())
    net.export(folder, **largest)
    call = "CHECK(sg_model_run(model, x[0], x[1], x[2], x[3], a, b))"
    program = Program(folder, call, [*(largest[x] for x in net.inputs), expected])
    for shape in ((8, 128), (3, 37), (1, 16)):
        inputs = {k: sg.asarray(np.resize(x, shape)) for k, x in largest.items()}
        program.require_bits(*(x.numpy() for x in net(**inputs).values()), *shape)
        compare(report, f"MiniLM {shape}", lambda: program.seconds(*shape), lambda: net(**inputs))
    add_memory(report, "MiniLM", program, net.plan(**largest))

    def first_line(command, text):
        start = time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=folder, text=True, **pipes) as process:
            process.stdin.write(text), process.stdin.close()
            assert process.stdout.readline()
            return time.perf_counter() - start

    timers = (
        lambda: first_line(program.command, "1 16 0\n"),
        lambda: first_line([sys.executable, "-uc", FIRST_RESULT + "print()", path], ""),
    )
    report.add_times("MiniLM: start to first result", *in_turns(timers, 7), "ONNX Runtime")


def smollm(report, folder, tune):
    with sg.config(tune=tune):
        model = sg.models.load(LANGUAGE_MODEL, quantize="int8")
        model.stop_tokens = ()
        text = " ".join((Path(__file__).parents[1] / "docs/architecture.md").read_text().split())
        prompt = model.tokenizer.encode(text)[:PROMPT]
        ids = np.array(prompt + model.generate(prompt, NEW))
    model.export(folder)
    (stepper := Stepper(model, PROMPT)).prefill(prompt[:-1])
    logits = stepper.logits(prompt[-1], PROMPT - 1).numpy()
    call = """int64_t length = a;
    if (!bytes) ++*(int64_t *)x[0];  /* or the prompt would be found in the cache */
    CHECK(sg_model_generate(model, x[0], &length, a + b));
    if (bytes) CHECK(sg_model_logits(model, x[1]));
    if (bytes && b > 1) __builtin_memcpy(x[1], x[0], bytes)"""
    program = Program(folder, call, [np.pad(prompt, (0, NEW)), logits])
    program.require_bits(logits, PROMPT, 1)
    program.require_bits(ids, PROMPT, NEW)
    firsts = iter(range(1000, 9000))
    for work, length, count in (("prefill", PROMPT, 1), ("decoding", 1, NEW)):
        compare(
            report,
            f"SmolLM2 int8: {work} of {max(length, count)} tokens",
            lambda: program.seconds(length, count),
            lambda: model.generate([next(firsts), *prompt[1:length]], count),
            count=1,
        )


if __name__ == "__main__":
    parts, tune = chosen_parts(__doc__, [resnet, minilm, smollm])
    sg.set_defaults(device="cpu")
    report = Report("Exports from C")
    for part in parts:
        with tempfile.TemporaryDirectory() as scratch:
            part(report, Path(scratch, "model"), tune)
    report.print()
