"""Writes a sample of an export, for any x86-64 processor and for a plain OpenCL device.

When the format changes, run `python tests/formats/exported.py NAME`. Only what Python reads is
kept, since the C files depend on nothing outside their folder.
"""

import sys
from pathlib import Path

import numpy as np

import snuggrad as sg

OPENCL = sg.Target(
    "opencl", "any", "OpenCL 1.2", 2, 1 << 28, 1 << 27, 1 << 18, 16384, max_threads=32
)


def function():
    """It has weights, state, dynamic sizes, a lookup, and each kind of region."""
    table, seen = sg.arange(24.0).reshape(6, 4) / 8, sg.ones(4)

    @sg.jit(dynamic={"ids": {0: sg.Dim("length", min=1, max=9)}, "skip": sg.Dim("skip", max=5)})
    def step(ids, skip, scale=0.5):
        last, _ = sg.scan(lambda h, x: (h * scale + x, None), seen, table[ids])
        last = sg.while_loop(lambda x: x[0] > 2, lambda x: x / 2, last)
        seen[...] = sg.cond(last[1] > 1, lambda: last - 1, lambda: last + 1)
        return {"last": last, "rest": [table[skip // 2 :] * 2, skip % 2, 0.25]}

    return step


def results(step):
    return [step(np.arange(length) % 6, skip) for length, skip in ((9, 0), (1, 5), (4, 2))]


def write(folder):
    for name, target in (("cpu", "x86-64"), ("opencl", OPENCL)):
        function().export(folder / name, np.arange(2), 0, scale=0.5, target=target)
        for path in (folder / name).iterdir():
            if path.suffix not in (".json", ".o", ".bin"):
                path.unlink()
    sg.save(results(function()), folder / "results.safetensors")


if __name__ == "__main__":
    sg.set_defaults(device="reference")
    write(Path(__file__).with_name(sys.argv[1]))
