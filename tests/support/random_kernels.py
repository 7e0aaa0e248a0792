"""Programs on awkward shapes, and legal configs, drawn at random."""

import dataclasses
import functools

import kernel_cases

import snuggrad as sg
from snuggrad.nn import functional as F

AWKWARD = (1, 2, 3, 7, 17, 31, 33, 65, 100, 129, 257)


def scatter(x, rows):
    return kernel_cases.scatter(x, sg.arange(rows.shape[0]) * 7 % x.shape[0], rows)


def random_cases(rng):
    """A function, the shapes of its arguments, and its dynamic axes."""
    a, b, c = rng.choices(AWKWARD, k=3)
    few, rows = rng.randint(1, 3), {"x": {0: sg.Dim("rows", min=1, max=a + 40)}}
    for dynamic in (None, rows):
        yield lambda x, y: (x * 2 + y.T).tanh(), [(a, b), (b, 1)], dynamic
        yield lambda x: F.softmax(x, axis=-1), [(a, b)], dynamic
        yield lambda x: (x.sum(0), x.max(0)), [(a, few * 97)], dynamic
        yield lambda x, y, z: x @ y + z, [(a, b), (b, c), (c,)], dynamic
    yield lambda x, y: x.T - y, [(a, b), (b, a)], None
    yield lambda x, y: x @ y, [(1, a + 300), (a + 300, b + 300)], None
    yield lambda x, y: x.mT @ y.mT, [(few, b, a), (few, c, b)], None
    yield lambda x, y: F.conv2d(x, y, padding=1), [(few, 5, 9, 11), (a, 5, 3, 3)], None
    grouped = functools.partial(F.conv2d, padding=1, groups=a)
    yield grouped, [(few, 4 * a, 9, 11), (2 * a, 4, 3, 3)], None
    yield grouped, [(few, a, 7, b + 12), (a, 1, 3, 3)], None
    yield F.scaled_dot_product_attention, [(few, 2, a, 64), *[(few, 2, b, 64)] * 2], None
    yield scatter, [(a, b), (c, b)], None
    yield lambda x: sg.cumulative_sum(x, axis=1), [(few, a, b)], None
    yield sg.sort, [(few, a + b)], None


def random_config(family, kernel, target, rng):
    """Any legal one, if the dice find it, else one that is some way from the default."""
    config = family.default(kernel, target)
    for _ in range(100):
        knobs = {knob: rng.choice(values) for knob, values in family.CHOICES.items()}
        if (drawn := dataclasses.replace(config, **knobs)).is_legal(kernel, target):
            return drawn
    for _ in range(20):
        config = rng.choice([config, *config.variants(kernel, target)])
    return config
