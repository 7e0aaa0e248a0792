"""The programs whose sites the samples `decisions-*.json` name: one or more of every family.

To add a sample, run `python tests/formats/decided_programs.py NUMBER`.
"""

import sys
from pathlib import Path

import snuggrad as sg
from snuggrad.nn import functional as F


def gradients(function):
    def step(*arguments):
        return sg.grad(lambda x: function(*x).astype(sg.float32).sin().sum())([*arguments])

    return step


def block(x, up, bias, down):
    return F.layer_norm(x + F.gelu(x @ up + bias) @ down, (x.shape[-1],))


def stem_and_groups(x, stem, grouped):
    x = F.relu(F.conv2d(x, stem, stride=2, padding=1))
    return F.conv2d(x, grouped, padding=1, groups=8)


def loop(x, w):
    return sg.scan(lambda total, row: ((total + row @ w).tanh(), None), x[0, :, :40], x)[0]


PROGRAMS = {
    "product": (lambda a, b, c: (a @ b + c).tanh(), [(48, 2048), (2048, 40), (40,)]),
    "block": (gradients(block), [(1024, 32), (32, 48), (48,), (48, 32)]),
    "groups": (gradients(stem_and_groups), [(2, 3, 24, 24), (16, 3, 3, 3), (16, 2, 3, 3)]),
    "depthwise": (
        lambda x, w: F.conv2d(x, w, padding=1, groups=8),
        [(2, 8, 20, 20), (8, 1, 3, 3)],
    ),
    "loop": (loop, [(3, 36, 1024), (1024, 40)]),
}


def sites(function, arguments, target):
    """What the passes ask about a call, under their defaults."""
    from helpers import plan_of

    from snuggrad.core.decisions import Decisions
    from snuggrad.core.target import TunedTarget

    with sg.config(cache=False):
        plan_of(function, *arguments, target=TunedTarget.of(target, decisions := Decisions({})))
    return decisions.asked


def all_sites():
    """Each site with its question and its target."""
    from formats.tuned_programs import CPU
    from helpers import CUDA_TARGET

    for target in (CPU, CUDA_TARGET):
        for function, shapes in PROGRAMS.values():
            arguments = [sg.zeros(shape, device="meta") for shape in shapes]
            for site, question in sites(function, arguments, target).items():
                yield site, question, target


def write(path):
    from snuggrad.search.export import format_export
    from snuggrad.search.results import decision_of

    found = (decision_of(site, target, x.default) for site, x, target in all_sites())
    path.write_text(format_export([*{x.key: x for x in found}.values()], sg.__version__), "utf-8")


if __name__ == "__main__":
    sys.path[:0] = [str(Path(__file__).parents[1] / x) for x in ("support", ".")]
    write(Path(__file__).with_name(f"decisions-{sys.argv[1]}.json"))
