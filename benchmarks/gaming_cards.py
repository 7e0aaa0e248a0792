"""What cards without Hopper's instructions get, measured on an H100.

The device takes the capabilities of an sm_86 or sm_75 card, and its limit on a work-group's shared
memory. It keeps its own cores, caches and tensor cores, so the ratios judge the code, and do not
predict those cards' speed.
"""

import argparse
import contextlib
import sys
from pathlib import Path

from harness import Report, check, chosen_parts, in_turns
from stock_steps import our_step, race

import snuggrad as sg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

SM_86, SM_75 = "rtx3090", "t4"
ROUNDS = 5


def works():
    """Each has a function of a `functional` module and the inputs, and their shapes."""
    from gpu_kernels import HEADS, attention, convolution_nhwc

    return {
        "matmul 4096³": (lambda F, a, b: a @ b, [(4096, 4096)] * 2),
        "a weight's gradient, 768x3072x8192": (
            lambda F, x, g: x.T @ g,
            [(8192, 768), (8192, 3072)],
        ),
        "conv 3x3 64x128x56x56": (convolution_nhwc, [(64, 56, 56, 128), (128, 3, 3, 128)]),
        "causal attention 4x16x4096x128": (attention, [HEADS] * 3),
    }


def our_timer(name, function, inputs, expected, tune=0):
    """Builds the program now, and checks it."""
    from gpu_kernels import some_rows, timer

    jitted = sg.jit(lambda *x: function(sg.nn.functional, *x), tune=tune)
    check(name, some_rows(jitted(*inputs)).numpy(), expected, 2e-2)
    return timer(lambda: jitted(*inputs), sg.synchronize)


def prepared(function, shapes, dtype):
    """Our inputs, some rows of the exact result, and PyTorch's timer."""
    import torch
    from gpu_kernels import inputs_of, some_rows, timer

    ours, theirs = inputs_of(shapes, dtype, "cuda")
    exact = some_rows(function(torch.nn.functional, *(x.float() for x in theirs))).cpu()
    return (
        ours,
        exact,
        timer(lambda: function(torch.nn.functional, *theirs), torch.cuda.synchronize),
    )


def sm_86(report, tune):
    from older_cards import as_card
    from torch.nn.attention import SDPBackend, sdpa_kernel

    for name, (function, shapes) in works().items():
        inputs, exact, theirs = prepared(function, shapes, "bfloat16")
        peer = {"causal": "FlashAttention-2", "conv": "cuDNN"}.get(name.split()[0], "cuBLAS")
        with as_card(SM_86), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            ours = our_timer(name, function, inputs, exact, tune)
            report.add_times(f"sm_86: {name} bf16", *in_turns([ours, theirs], ROUNDS), peer)


def sm_75(report, tune):
    """Beside the same work in bfloat16, for which that card has only plain arithmetic."""
    from older_cards import as_card

    for name, (function, shapes) in works().items():
        half, plain = (prepared(function, shapes, x)[:2] for x in ("float16", "bfloat16"))
        with as_card(SM_75):
            timers = [our_timer(name, function, *x, tune) for x in (half, plain)]
            report.add_times(f"sm_75: {name} float16", *in_turns(timers, 3), "plain bf16")


_disguise = contextlib.ExitStack()  # lasts as long as its process


def step_as_sm_86(*arguments):
    from older_cards import as_card

    _disguise.enter_context(as_card(SM_86))
    return our_step(*arguments)


def training_step(report, name, tune):
    whole = {"size": "full", "batch": None, "length": None, "trains": True}
    options = argparse.Namespace(device="cuda", is_mixed=True, tune=tune, rounds=ROUNDS, **whole)
    sides = [("snuggrad", make, name, options) for make in (step_as_sm_86, our_step)]
    report.add_times(f"sm_86: the stock {name} step", *race(sides, options)[1], "with Hopper")


def vit(report, tune):
    training_step(report, "vit", tune)


def qwen(report, tune):
    training_step(report, "qwen", tune)


def main():
    parts, tune = chosen_parts(__doc__, [sm_86, sm_75, vit, qwen])
    sg.set_defaults(device="cuda")
    report = Report("An H100 as older cards")
    for part in parts:
        part(report, tune)
    report.print()


if __name__ == "__main__":
    main()
