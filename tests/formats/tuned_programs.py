"""The programs whose kernels the samples `*/kernels.json` name: every anchor, and every family.

To add a sample, run `python tests/formats/tuned_programs.py NAME`. A program may be added here, but
an old sample then does not cover it, so give the test of that sample the programs of its time.
"""

import dataclasses
import sys
from pathlib import Path

import snuggrad as sg
from snuggrad.nn import functional as F

CPU = sg.Target("llvm", "znver4", "znver4", 2, 1 << 33, 1 << 33, 32 << 20, 4 << 20, 64, 32, 1 << 20)


def attention_gradients(**options):
    def loss(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, **options).astype(sg.float32).sum()

    return lambda q, k, v: sg.grad(lambda x: loss(*x))([q, k, v])


def scatter(x, rows):
    x = x + 1
    x[sg.arange(len(rows), device=x.device) * 7 % len(x)] = rows
    return x


def decode(cache, q):
    return F.scaled_dot_product_attention(q, cache[3, :1], cache[3, 1:])


HEADS = [(2, 4, 256, 64)] * 3
PROGRAMS = [
    (lambda x: x.T * 2, [(512, 512)]),
    (lambda x, y: sg.concat([x[1:], y]).astype(sg.int32), [(9, 64), (3, 64)]),
    (lambda x: x[300:].sum(0), [(2048, 2048)]),
    (F.softmax, [(512, 1000)]),
    (lambda x, w: F.gelu(F.layer_norm(x, (768,), w)), [(256, 768), (768,)]),
    (lambda a, b, c: (a @ b + c).tanh(), [(512, 256), (256, 384), (384,)]),
    (lambda a, b: a @ b[2].T, [(256, 128), (4, 192, 128)]),
    (lambda a, b: a @ b, [(1, 2048), (2048, 2048)]),
    (lambda x, w: F.conv2d(x, w, padding=1), [(4, 64, 16, 16), (64, 64, 3, 3)]),
    (attention_gradients(is_causal=True), HEADS),
    (attention_gradients(scale=0.25), HEADS),
    (decode, [(4, 2, 4, 512, 64), (1, 4, 1, 64)]),
    (scatter, [(9, 21), (30, 21)]),
    (lambda x: sg.cumulative_sum(x, axis=1), [(5, 330)]),
    (sg.sort, [(5, 230)]),
]


def plans():
    """Each plan, with its target."""
    from helpers import CUDA_TARGET, plan_of

    for target in (CPU, dataclasses.replace(CUDA_TARGET, allows_tf32=True)):
        for function, shapes in PROGRAMS:
            for dtype in (sg.float32, sg.bfloat16):
                arguments = [sg.zeros(shape, dtype=dtype, device="meta") for shape in shapes]
                yield plan_of(function, *arguments, target=target), target


def write(path):
    from snuggrad.generators.families import default_configs
    from snuggrad.search.export import format_export
    from snuggrad.search.results import winner_of

    winners, counts = {}, {}
    for plan, target in plans():
        for call in plan.calls:
            configs = default_configs(call.kernel, target)
            config = min(configs, key=lambda x: counts.get(type(x), 0))
            counts[type(config)] = counts.get(type(config), 0) + 1
            winner = winner_of(call.kernel, target, config)
            winners[winner.key] = winner
    path.write_text(format_export(list(winners.values()), sg.__version__), "utf-8")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
    write(Path(__file__).with_name(sys.argv[1]) / "kernels.json")
