"""Loops in the graph: the time to compile, and an LSTM beside ONNX Runtime on the CPU.

SNUGGRAD_THREADS sets the threads of both sides. With one thread, times are the process's own.
"""

import functools
import json
import os
import subprocess
import sys
import time

import numpy as np
from harness import Report, check, chosen_parts, in_turns

import snuggrad as sg
from snuggrad import nn
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device

THREADS = get_device("cpu").target.cores
clock = time.process_time if THREADS == 1 else time.perf_counter
BOUND = 5000


def timed(function):
    start = clock()
    function()
    return clock() - start


def cold(function, *arguments):
    """What `function` gives in a new process, with no cache."""
    code = f"import json, regions; print(json.dumps(regions.{function.__name__}(*{arguments!r})))"
    folder = os.path.dirname(os.path.abspath(__file__))
    env = {"SNUGGRAD_CACHE": "0", "SNUGGRAD_DEVICE": "cpu"}
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | env))


def lstm_compile_time(steps):
    """Also gives how many kernels a second length compiles."""
    model = nn.LSTM(64, 128).requires_grad_(False)
    function = sg.jit(lambda x: model(x), dynamic={"x": {0: sg.Dim("time", max=BOUND)}})
    sg.realize(x := sg.ones((steps, 1, 64)), other := sg.ones((77, 1, 64)), [*model.parameters()])
    seconds, before = timed(lambda: function.compile(x)), sg.counters().compiles
    function(other)
    return seconds, sg.counters().compiles - before


def lengths(report):
    (short, _), (long, again) = (cold(lstm_compile_time, steps) for steps in (50, BOUND))
    report.add_times(f"Compiling an LSTM for {BOUND} steps", long, short, "for 50")
    report.add("Kernels compiled for a second length", str(again))


def lstm(report):
    small = [(steps, 1, 64, 128) for steps in (200, BOUND)]
    for sizes in *small, (200, 1, 256, 256), (200, 4, 256, 256), (100, 32, 256, 256):
        work = "LSTM, {} steps, batch {}, {} to {}".format(*sizes)
        report.add_times(work, *lstm_times(*sizes), "ONNX Runtime")


def lstm_times(steps, batch, inputs, hidden):
    import onnx
    import onnxruntime

    def normal(*shape):
        return (np.random.default_rng(shape).normal(size=shape) / shape[-1] ** 0.5).astype("f")

    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17]> g (float[time, {batch}, {inputs}] x) => '
        f"(float[time, 1, {batch}, {hidden}] y) {{ y = LSTM<hidden_size={hidden}>(x, w, r, b) }}"
    )
    shapes = {"w": (1, 4 * hidden, inputs), "r": (1, 4 * hidden, hidden), "b": (1, 8 * hidden)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(normal(*shape), name) for name, shape in shapes.items()
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    net, x = sg.onnx.load(model, dims={"time": BOUND}), normal(steps, batch, inputs)
    sides = lambda: net(x)["y"].numpy(), lambda: session.run(None, {"x": x})[0]
    check("The LSTM", *(side() for side in sides), 1e-4)
    return in_turns([functools.partial(best_of_a_burst, side) for side in sides], rounds=9)


def best_of_a_burst(side):
    """The other side's threads spin for a while after a call, and must first go to sleep."""
    time.sleep(0.1)
    return min(timed(side) for _ in range(10))


class Block(nn.Module):
    def __init__(self, width):
        self.norms = [nn.LayerNorm(width), nn.LayerNorm(width)]
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).reshape(*x.shape[:2], 3, 4, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.permute(0, 2, 1, 3).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


def step_times(count, is_repeated):
    """Of the first training step of `count` transformer blocks, and of a later one."""
    layers = [Block(128) for _ in range(count)]
    model = nn.Repeated(layers) if is_repeated else nn.Sequential(*layers)
    optimizer = sg.optim.AdamW(model.parameters(), 1e-4)
    sg.realize(x := sg.random.normal(shape=(2, 64, 128)), [*model.parameters()])

    @sg.jit
    def step():
        optimizer.zero_grad()
        (loss := (model(x) ** 2).mean()).backward()
        optimizer.step()
        return loss

    first, *later = [timed(lambda: step().item()) for _ in range(4)]
    return first, min(later)


def depth(report):
    steady = []
    for name, is_repeated in ("Repeated", True), ("Sequential", False):
        (few, _), (many, later) = (cold(step_times, count, is_repeated) for count in (12, 120))
        report.add_times(f"First step of 120 layers, {name}", many, few, "12 layers")
        steady.append(later)
    report.add_times("Later steps of 120 layers, Repeated", *steady, "Sequential")


if __name__ == "__main__":
    sg.set_defaults(device="cpu")
    parts, _ = chosen_parts(__doc__, [lengths, lstm, depth])
    report = Report(f"Regions on the CPU, {THREADS} threads")
    for part in parts:
        part(report)
    report.print()
