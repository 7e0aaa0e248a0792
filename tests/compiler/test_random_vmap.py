"""Random programs give under `vmap` what they give in a loop."""

import functools
import random

import numpy as np
from float_programs import FloatProgram
from helpers import looped, sample
from programs import Unrolled, random_dynamic_program, random_inputs, random_program, region_steps
from rounding import wrong_value

import snuggrad as sg


def integer_results(seed, transform, device, wrapper=lambda function: function):
    """With one or two levels of `transform`, each over any axis of some of the inputs."""
    rng, arrays = random.Random(seed), random_inputs(seed)
    more = region_steps(sg if transform is sg.vmap else Unrolled) if rng.random() < 0.4 else ()

    def function(*inputs):
        return random_program(seed, *(x.copy() for x in inputs), steps=8, more=more)

    for level in range(rng.choice([1, 1, 2])):
        size, shared = rng.choice([1, 2, 3]), rng.choice([0, 1, None])
        axes = [None if n == shared else rng.randint(0, x.ndim) for n, x in enumerate(arrays)]
        arrays = [
            x if axis is None else np.stack([np.roll(x, n) + n + level for n in range(size)], axis)
            for x, axis in zip(arrays, axes, strict=True)
        ]
        function = transform(function, tuple(axes), rng.choice([0, -1]))
    with sg.config(device=device):
        sg.realize(results := wrapper(function)(*map(sg.asarray, arrays)))
        return [x.numpy() for x in results]


def assert_same(ours, theirs, seed):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), f"seed {seed}", strict=True)


def test_integer_programs(fast_device):
    for seed in range(24 if fast_device == "reference" else 4):
        ours = integer_results(seed, sg.vmap, fast_device, sg.jit if seed % 2 else lambda f: f)
        assert_same(ours, integer_results(seed, looped, "reference"), seed)


def test_programs_with_a_dynamic_batch_and_dynamic_rows(fast_device):
    sizes = {0: sg.Dim("batch", max=3), 1: sg.Dim("rows", max=9)}
    for seed in range(2):
        program = functools.partial(random_dynamic_program, seed)
        mapped = sg.vmap(program, (0, None))
        jitted = sg.jit(mapped, dynamic={"x": sizes, "count": sg.Dim("count", max=4)})
        for batch, rows, count in [(1, 0, 2), (3, 2, 4), (2, 9, 1)]:
            x = sample(batch, rows, 5, dtype=sg.int32)
            with sg.config(device="reference"):
                expected = looped(program, (0, None))(sg.asarray(x), count)
            assert_same(jitted(x, count), expected, seed)


class MappedProgram(FloatProgram):
    """`vmap` lies around the whole program with its gradients, or inside them around the model."""

    def _call(self, is_oracle, x, operands, gain, position):
        call = functools.partial(super()._call, is_oracle)
        if self.seed % 2:
            return call(x, operands, gain, position)
        return self._mapped(lambda *given: call(*given, gain, position), x, operands, is_oracle)

    def _forward(self, x, operands, gain, position, is_oracle):
        forward = super()._forward
        if not self.seed % 2 or operands is None:
            return forward(x, operands, gain, position, is_oracle)

        def one(x, operands):
            results, weights = forward(x, operands, gain, position, is_oracle)
            return [*results, results[0] if weights is None else weights]

        *results, weights = self._mapped(one, x, [*operands.values()], is_oracle)
        return results, weights

    def _mapped(self, function, x, operands, is_oracle):
        """Over two examples, which differ in some of the tensors."""
        rng, tensors = random.Random(f"axes {self.seed}"), [x, *operands]
        axes = [rng.choice([None, None, 0, -1]) for _ in tensors]
        axes[rng.choice([0, 0, rng.randrange(len(axes))])] = 0
        stacks = [
            y if axis is None else sg.stack([y, sg.flip(y)], axis=axis)
            for y, axis in zip(tensors, axes, strict=True)
        ]

        def on_copies(x, *operands):
            return function(x, [y.copy() for y in operands])

        return (looped if is_oracle else sg.vmap)(on_copies, tuple(axes))(*stacks)


def test_float_programs(fast_device):
    count, first = (14, 0) if fast_device == "reference" else (2, 1000)
    programs = (x for x in map(MappedProgram, range(first, first + 100)) if not x.is_large)
    for program, _ in zip(programs, range(count), strict=False):
        problem = wrong_value(program, program.run(fast_device))
        assert not problem, f"seed {program.seed}, {program}: {problem}"
