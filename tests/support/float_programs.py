"""Random float programs, with gradients, state, changing arguments, dynamic sizes and budgets."""

import functools
import math
import random

import numpy as np
from float_steps import STEPS, image_layers, in_cond, in_scan

import snuggrad as sg

SMALL_SIDES = [1, 2, 3, 5, 8, 12, 16, 17, 24, 33, 36]
LARGE_SIDES = [64, 64, 72, 96, 128, 128, 136, 192, 256, 65, 100, 129, 255, 300]
DTYPES = [sg.float32] * 4 + [sg.float64] + [sg.float16, sg.bfloat16] * 2


class Draw:
    """The choices of one pass through a program, and its operands in the order that it asks."""

    LAST_POSITION = 19

    def __init__(self, program, operands, gain, position, is_oracle):
        self.random = random.Random(f"steps {program.seed}")
        self.choice = self.random.choice
        self.dtype, self.is_large = program.dtype, program.is_large
        self.dynamic_axis = program.dynamic_axis
        self.fixed_axes = [axis for axis in range(3) if axis != program.dynamic_axis]
        self.may_write, self.is_oracle = program.order == 0, is_oracle
        self._program, self._operands = program, operands
        self._gain, self._position, self._count = gain, position, 0

    def chance(self, probability):
        return self.random.random() < probability

    def side(self):
        return self.choice(LARGE_SIDES if self.is_large else SMALL_SIDES)

    def bound(self, x, axis):
        return self._program.shape[axis] if axis == self.dynamic_axis else x.shape[axis]

    def gain(self):
        self._program.calls = 3  # a capture, one with a run-time value, and a replay
        return self._gain

    def position(self):
        self._program.calls = 3
        return self._position

    def operand(self, shape, dtype, scale=1.0):
        """A whole tensor, its transpose, or a slice at an aligned or an odd offset."""
        layout = self.choice(["whole", "whole", "whole", "transposed", "shifted", "columns"])
        offset = self.choice([1, 3, 8, 64])
        if layout == "transposed" and len(shape) > 1:
            return self._next((*shape[:-2], shape[-1], shape[-2]), dtype, scale).mT
        if layout == "shifted":
            return self._next((offset + math.prod(shape),), dtype, scale)[offset:].reshape(shape)
        if layout == "columns":
            return self._next((*shape[:-1], offset + shape[-1]), dtype, scale)[..., offset:]
        return self._next(shape, dtype, scale)

    def state(self, shape, dtype):
        self._program.calls = 3
        return self._next(shape, dtype, 1.0)

    def indices(self, shape, below):
        return self._next(shape, sg.int32, below)

    def like(self, x, axes, below=None):
        """An operand with the sizes of `x` on these axes. With `below`, it holds indices."""
        shape = [self.bound(x, axis) if axis in axes else 1 for axis in range(3)]
        whole = self.indices(shape, below) if below else self.operand(shape, x.dtype)
        return whole[tuple(slice(x.shape[axis] if axis in axes else 1) for axis in range(3))]

    def _next(self, shape, dtype, scale):
        self._count += 1
        if self._operands is not None:
            return self._operands[self._count - 1]
        self._program.specs.append((tuple(shape), dtype, scale))
        return sg.zeros(shape, dtype=dtype)


class FloatProgram:
    """All of it follows from the seed. A first pass that computes nothing finds its operands."""

    def __init__(self, seed):
        rng, self.seed = random.Random(seed), seed
        self.dtype, self.is_large = rng.choice(DTYPES), rng.random() < 0.2
        self.order = rng.choices([0, 1, 2], [60, 35, 5])[0]  # of the derivative
        self.dynamic_axis = rng.choice([None] * 6 + [0, 1])
        self.has_budget = rng.random() < 0.15
        self.is_jitted = self.has_budget or self.dynamic_axis is not None or rng.random() < 0.8
        self.has_updates = rng.random() < 0.2
        sides = LARGE_SIDES if self.is_large else SMALL_SIDES
        batch = rng.choice([1, 1, 2] if self.is_large else [1, 2, 3, 8])
        self.shape = [batch, rng.choice(sides), rng.choice(sides)]
        if self.is_large and rng.random() < 0.15:
            self.shape[1] = rng.choice([1, 4])  # decoding
        if self.dynamic_axis is not None:
            self.shape[self.dynamic_axis] += 1
        steps = [x for x in STEPS if x is not image_layers or self.dynamic_axis != 1]
        self.steps = rng.choices(steps, k=rng.randint(1, [4, 3, 2][self.order]))
        self.calls = 3 if self.has_updates or self.dynamic_axis is not None else 1
        self.region = rng.choice([None] * 9 + [in_scan, in_scan, in_cond])  # around one step
        self._enclosed = rng.randrange(len(self.steps))
        self.specs = []
        with sg.config(device="meta"):
            self._forward(sg.zeros(self.shape, dtype=self.dtype), None, 1.0, 0, True)

    def __str__(self):
        features = {
            f"derivative {self.order}": self.order,
            f"dynamic axis {self.dynamic_axis}": self.dynamic_axis is not None,
            "budget": self.has_budget,
            "updates": self.has_updates,
            f"step {self._enclosed} {getattr(self.region, '__name__', '')}": self.region,
            "lazy": not self.is_jitted,
        }
        names = [x.__name__ for x in self.steps] + [name for name, on in features.items() if on]
        return f"{self.dtype}{self.shape}: {', '.join(names)}"

    def _forward(self, x, operands, gain, position, is_oracle):
        """The result, an earlier value, and weights for the result that make a loss of it."""
        draw, values = Draw(self, operands, gain, position, is_oracle), [x]
        for number, step in enumerate(self.steps):
            if self.region and number == self._enclosed:
                step = functools.partial(self.region, step)
            values.append(step(draw, values[-1]))
        earlier = [draw.choice(values[1:])] if draw.chance(0.3) else []
        weights = draw.like(values[-1], [0, 1, 2]) if self.order else None
        return [values[-1], *earlier], weights

    def _call(self, is_oracle, x, operands, gain, position):
        floats = [n for n, operand in enumerate(operands) if operand.dtype.is_float]
        learned = random.Random(self.seed).sample(floats, min(len(floats), 2))

        def loss(x, *parameters):
            given = dict(enumerate(operands)) | dict(zip(learned, parameters, strict=True))
            results, weights = self._forward(x, given, gain, position, is_oracle)
            return ((results[0] * weights).sum() if self.order else None), results

        def penalty(*arguments):
            gradient, results = sg.grad(loss, has_aux=True)(*arguments)
            return (sg.sin(gradient) + sg.sin(results[0]).mean()).sum(), results

        arguments = [x, *(operands[n] for n in learned)]
        if self.order:
            function = loss if self.order == 1 else penalty
            gradients, results = sg.grad(function, range(len(arguments)), has_aux=True)(*arguments)
            results, changes = [*results, *gradients], gradients[1:]
        else:
            results = loss(*arguments)[1]
            changes = [sg.flip(old) + results[0].mean().astype(old.dtype) for old in arguments[1:]]
        results = [y.copy() for y in results]
        if self.has_updates:
            for n, change in zip(learned, changes, strict=True):
                wide = change.astype(change.dtype.computed_as)
                step = wide * self.specs[n][2] / sg.sqrt(1 + (wide * wide).mean())
                operand = operands[n]
                operand -= gain / 8 * step.astype(change.dtype)
        return results

    @functools.cached_property
    def _arrays(self):
        """The operands, and `x` for each call."""
        rng = np.random.default_rng(self.seed)

        def array(shape, dtype, scale):
            if not dtype.is_float:
                return rng.integers(0, scale, shape).astype(dtype.numpy)
            return (rng.standard_normal(shape) * scale).astype(dtype.numpy)

        shapes = [list(self.shape) for _ in range(self.calls)]
        if (axis := self.dynamic_axis) is not None:
            for shape in shapes[::2]:
                shape[axis] = int(rng.integers(1, shape[axis] + 1))
        return [array(*spec) for spec in self.specs], [array(x, self.dtype, 1) for x in shapes]

    def run(self, device, is_oracle=False, disturb=lambda array: array, budget_of=None):
        """The results of each call, and then the operands, which it may have written to.

        As an oracle, it uses neither `jit` nor fused attention. `budget_of(jit, *arguments)` gives
        the `memory` of `jit`.
        """
        plain = functools.partial(self._call, is_oracle)
        dynamic = {"position": sg.Dim("position", max=Draw.LAST_POSITION)}
        if (axis := self.dynamic_axis) is not None:
            dynamic["x"] = {axis: sg.Dim("size", min=1, max=self.shape[axis])}
        with sg.config(device=device):
            operands, inputs = ([sg.asarray(disturb(x)) for x in xs] for xs in self._arrays)
            calls = list(zip(inputs, [0.75, -1.3, 0.4], [8, 3, Draw.LAST_POSITION], strict=False))
            function, arrays = plain, []
            if self.is_jitted and not is_oracle:
                jit = functools.partial(sg.jit, plain, dynamic=dynamic)
                x, *numbers = calls[0]
                budget_of = budget_of or (least_budget if self.has_budget else lambda *_: None)
                function = jit(memory=budget_of(jit, x, operands, *numbers))
            for x, *numbers in calls:
                results = function(x, operands, *numbers)
                sg.realize(results, operands)
                arrays += [y.numpy() for y in results]
            return arrays + [x.numpy() for x in operands if self.calls > 1]


def least_budget(jit, *arguments):
    try:
        jit(memory=0).plan(*arguments)
    except sg.OutOfMemoryError as refusal:
        return refusal.required_bytes
    raise AssertionError("A budget of no bytes was accepted.")
