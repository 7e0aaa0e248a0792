"""Random programs give what the `reference` device gives."""

import functools

import hypothesis
import numpy as np
from helpers import sample
from hypothesis import strategies
from programs import random_dynamic_program, random_inputs, random_program

import snuggrad as sg

SEEDS = strategies.integers(0, 2**32)


def results(seed, device, wrapper=lambda function: function):
    """Of two calls, and then the inputs, which the program may have written to."""
    with sg.config(device=device):
        inputs = [sg.asarray(x) for x in random_inputs(seed)]
        program = wrapper(functools.partial(random_program, seed))
        tensors = [*(x.copy() for _ in range(2) for x in program(*inputs)), *inputs]
        sg.realize(tensors)
        return [x.numpy() for x in tensors]


def check_seed(seed, device, wrapper):
    for ours, theirs in zip(
        results(seed, device, wrapper), results(seed, "reference"), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def for_seeds(count, test):
    # A smaller seed is no simpler program, so there is nothing to shrink.
    limits = hypothesis.settings(max_examples=count, phases=[hypothesis.Phase.generate])
    limits(hypothesis.given(SEEDS)(test))()


def test_jitted_programs(compiled):
    for_seeds(8 if compiled == "opencl" else 120, lambda seed: check_seed(seed, compiled, sg.jit))


def test_lazy_programs(compiled):
    for_seeds(
        2 if compiled == "opencl" else 40, lambda seed: check_seed(seed, compiled, lambda f: f)
    )


def test_programs_without_planning():
    with sg.config(plan_memory=False):
        for_seeds(30, lambda seed: check_seed(seed, "cpu", sg.jit))


def test_programs_with_dynamic_sizes(compiled):
    def check_sizes(seed):
        program = functools.partial(random_dynamic_program, seed)
        dynamic = {"x": {0: sg.Dim("rows", max=21)}, "count": sg.Dim("count", max=4)}
        jitted = sg.jit(program, dynamic=dynamic)
        for rows, count in [(0, 2), (1, 0), (2, 4), (16, 1), (21, 3)]:
            x = sample(rows, 5, dtype=sg.int32)
            with sg.config(device="reference"):
                expected = program(sg.asarray(x), count)
            for ours, theirs in zip(jitted(x, count), expected, strict=True):
                np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)

    for_seeds(1 if compiled == "opencl" else 25, check_sizes)
