"""Random legal configs of every family, on awkward shapes, against the reference device."""

import dataclasses
import random

import numpy as np
import pytest
import test_generators
from helpers import assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.engine import pipeline
from snuggrad.generators.families import FAMILIES
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device
from snuggrad.search.roofline import runs_on_host

AWKWARD = (1, 2, 3, 7, 17, 31, 33, 65, 100, 129, 257)


def scatter(x, rows):
    return test_generators.scatter(x, sg.arange(rows.shape[0]) * 7 % x.shape[0], rows)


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
    yield F.scaled_dot_product_attention, [(few, 2, a, 64), *[(few, 2, b, 64)] * 2], None
    yield scatter, [(a, b), (c, b)], None
    yield lambda x: sg.cumulative_sum(x, axis=1), [(few, a, b)], None
    yield sg.sort, [(few, a + b)], None


def cases_for(family, target, rng):
    """With the cases that each family must add to test_generators, none can be left out."""
    own = [(*case, dtype) for dtype in (sg.float32, sg.bfloat16) for case in random_cases(rng)]
    rng.shuffle(own)
    shared = [
        (function, shapes, None, sg.bfloat16 if name.startswith("half") else sg.float32)
        for name, (function, shapes) in test_generators.CASES.items()
    ]
    for function, shapes, dynamic, dtype in own + shared:
        arrays = [sample(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]
        calls = plan_of(function, *arrays, dynamic=dynamic).calls
        if any(family.applies(call.kernel, target) for call in calls):
            yield function, arrays, dynamic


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


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_configs_match_the_reference(compiled, family, monkeypatch, request):
    rng, used, choose = random.Random(family.__name__), [], pipeline.choose_configs

    def choose_at_random(plan, device, seconds):
        chosen = choose(plan, device, seconds)
        for kernel in [x for x in chosen if family.applies(x, device.target)]:
            used.append(random_config(family, kernel, device.target, rng))
            chosen[kernel] = used[-1]
        return chosen

    monkeypatch.setattr(pipeline, "choose_configs", choose_at_random)
    is_slow = compiled.startswith("opencl") and runs_on_host(get_device())
    count = (1 if is_slow else 4) * (10 if request.config.getoption("--slow") else 1)
    with sg.config(tf32="Tf32" in family.__name__):
        target = get_device().target
        while len(used) < count:
            for function, arrays, dynamic in cases_for(family, target, rng):
                actual = sg.jit(function, dynamic=dynamic)(*map(sg.asarray, arrays))
                with sg.config(device="reference"):
                    expected = function(*map(sg.asarray, arrays))
                print(used[-1], [x.shape for x in arrays], arrays[0].dtype, dynamic)
                pairs = (x if isinstance(x, tuple) else (x,) for x in (actual, expected))
                for ours, theirs in zip(*pairs, strict=True):
                    is_rounded = target.allows_tf32 and ours.dtype is sg.float32
                    assert_close(np.asarray(ours), theirs, 1e-2 if is_rounded else None)
                if len(used) >= count:
                    break
            if not used:
                pytest.skip(f"the family is not for {compiled}")
