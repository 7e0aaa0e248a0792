"""Random legal configs of every family, on awkward shapes, against the reference device."""

import random

import kernel_cases
import numpy as np
import pytest
from helpers import assert_close, plan_of, sample
from random_kernels import random_cases, random_config

import snuggrad as sg
from snuggrad.engine import pipeline
from snuggrad.generators.families import FAMILIES
from snuggrad.runtime.registry import get_device
from snuggrad.search.roofline import runs_on_host


def cases_for(family, target, rng):
    """With the cases that each family must add to kernel_cases, none can be left out."""
    own = [(*case, dtype) for dtype in (sg.float32, sg.bfloat16) for case in random_cases(rng)]
    rng.shuffle(own)
    shared = [
        (function, shapes, None, sg.bfloat16 if name.startswith("half") else sg.float32)
        for name, (function, shapes) in kernel_cases.CASES.items()
    ]
    for function, shapes, dynamic, dtype in own + shared:
        arrays = [sample(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]
        calls = plan_of(function, *arrays, dynamic=dynamic).calls
        if any(family.applies(call.kernel, target) for call in calls):
            yield function, arrays, dynamic


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
@pytest.mark.long("opencl")
def test_random_configs_match_the_reference(compiled, family, monkeypatch, request):
    rng, used, choose = random.Random(family.__name__), [], pipeline.choose_configs

    def choose_at_random(plan, device, found):
        chosen = choose(plan, device, found)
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
