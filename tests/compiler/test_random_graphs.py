"""Random programs give what the `reference` device gives."""

import functools
import os
import sys

import float_steps
import hypothesis
import numpy as np
import pytest
from float_programs import FloatProgram
from fuzz import fuzz
from fuzz_faults import FAULTS, die_at_odd_seeds, small_programs
from helpers import run_python, sample
from hypothesis import strategies
from programs import Unrolled, random_dynamic_program, random_inputs, random_program, region_steps
from rounding import wrong_value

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


@pytest.mark.long("opencl")
def test_jitted_programs(compiled):
    for_seeds(8 if compiled == "opencl" else 120, lambda seed: check_seed(seed, compiled, sg.jit))


def test_lazy_programs(compiled):
    for_seeds(
        2 if compiled == "opencl" else 40, lambda seed: check_seed(seed, compiled, lambda f: f)
    )


def test_programs_with_regions(fast_device):
    def run(seed, control, wrapper):
        program = functools.partial(random_program, seed, steps=4, more=region_steps(control) * 3)
        return wrapper(lambda *inputs: program(*inputs))(*map(sg.asarray, random_inputs(seed)))

    for seed in range(8):
        with sg.config(device="reference"):
            expected = run(seed, Unrolled, lambda f: f)
        for ours, theirs in zip(
            run(seed, sg, sg.jit if seed % 4 else lambda f: f), expected, strict=True
        ):
            np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), f"seed {seed}", strict=True)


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


@pytest.mark.parametrize("first", [0, 1000])
@pytest.mark.long("1000")
def test_float_programs(compiled, first):
    count = {"cpu": 25, "opencl": 1}.get(compiled, 10)
    for program in map(FloatProgram, range(first, first + count)):
        problem = wrong_value(program, program.run(compiled))
        assert not problem, f"seed {program.seed}, {program}: {problem}"


@pytest.mark.parametrize(
    ("dtype", "error"),
    [(sg.float64, 1e-11), (sg.float32, 1e-3), (sg.float16, 0.05), (sg.bfloat16, 0.3)],
)
def test_one_wrong_element_of_middling_size_is_seen(dtype, error):
    def is_wanted(x):
        return x.dtype is dtype and x.calls == 1 and float_steps.linear in x.steps

    program = next(small_programs(is_wanted))
    results = program.run("reference", is_oracle=True)
    assert not wrong_value(program, results)
    wrong = results[0] = results[0].copy()
    wrong.flat[np.abs(wrong).argsort(axis=None)[wrong.size // 2]] *= 1 + error
    assert "result 0 is wrong in 1 of" in wrong_value(program, results)


@pytest.mark.long
def test_faults_in_the_compiler_are_found(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    code = """
        from fuzz_faults import FAULTS, programs_until_found

        print(*map(programs_until_found, FAULTS))
    """
    assert len(run_python(code).stdout.split()) == len(FAULTS)


@pytest.mark.long
def test_the_long_mode_outlives_a_worker(capsys):
    counts = fuzz("cpu", range(3), jobs=1, seconds=100, timeout=100, target=die_at_odd_seeds)
    assert counts == {"right": 2, "crashed": 1}
    report = capsys.readouterr().out
    assert "seed 1 crashed: its process ended with status 7" in report
    assert "--device cpu --start 1 --programs 1" in report
