"""Every portable family under Oclgrind, which reports races and wild accesses on standard error.

Run it with `.ci/platform oclgrind`. Each operand has a buffer of exactly its size, since an access
that strays within a slab or an arena would go unseen.
"""

import dataclasses
import functools
import random
import re

import numpy as np
import pytest
from attention_cases import Case, inputs_of, paged, paged_inputs, with_gradients
from helpers import plan_of, sample
from random_kernels import random_cases, random_config

import snuggrad as sg
from snuggrad.cli.self_test import CASES, draw_case
from snuggrad.core.index import high
from snuggrad.generators.draw import PivotDraw
from snuggrad.generators.families import FAMILIES, generate
from snuggrad.generators.opencl_images import usable_defaults
from snuggrad.generators.source import Source
from snuggrad.nn import functional as F
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.device import Launch, Region
from snuggrad.runtime.registry import get_device
from snuggrad.search.inputs import arguments_of, scratch_data
from snuggrad.search.workload import small_sizes

PORTABLE = "GpuMap RowSweep TiledMatmul DirectMatmul PackedMatmul GpuDecoding TiledAttention"
PORTABLE += " OwnedScatter SerialScan RankMerge PivotDraw"
ATTENTION = [
    Case(2, 1, 19, 37, 12, diagonal=18, batch=1),
    Case(1, 1, 9, 40, 5, bias="holes", value_features=11, batch=1, dtype=sg.bfloat16),
    Case(2, 1, 3, 75, 24, diagonal=72, batch=1),
    Case(1, 1, 9, 70, 5, bias="holes", batch=1, window=30, softcap=2, learns_bias=True),
]
IN_PLACE = [  # each result overwrites the first argument
    (F.softmax, [(74, 24)]),
    (lambda x: F.softmax(x, 0), [(37, 45)]),
    (lambda y, x: y + x.sum(1), [(21,), (21, 301)]),
    (lambda y, x: y + x.sum(0), [(33,), (75, 33)]),
    (lambda y, x: y + x @ x.T, [(45, 45), (45, 19)]),
    (lambda x: x * 2, [(37, 45)]),
]
# The simulator is slow. Work is the threads of a launch, times the length of its source.
MOST_POINTS, MOST_WORK = 150_000, 20_000_000


@pytest.fixture
def simulator(request):
    if "opencl" not in (request.config.getoption("--devices") or ""):
        pytest.skip("needs Oclgrind")
    if "Oclgrind" not in (device := get_device("opencl")).target.name:
        pytest.skip("needs Oclgrind")
    return device


def launch(device, source, arguments):
    blocks, numbers = [], np.random.default_rng(0)
    for x in arguments:
        data = np.resize(scratch_data(x, numbers), x.size)
        if x.image:
            blocks.append(Block(device.allocate_image(x.image, 0), data.nbytes))
            device.copy_image(blocks[-1], data.astype(x.image.dtype.numpy), is_upload=True)
        else:
            blocks.append(Block(device.allocate(data.nbytes), data.nbytes))
            device.copy_in(blocks[-1], data.view(np.uint8))
    device.record([Launch(source, device.compile(source), [Region(x, 0) for x in blocks])]).run()
    for block in blocks:
        device.free(block.handle)


def without_guards(kernel, sizes):
    arguments = list(arguments_of(kernel, sizes=sizes))
    for n, operand in enumerate(kernel.operands):
        if not operand.image and n not in kernel.displaced:
            size = min(arguments[n].size, max(high(operand.size), 1))
            arguments[n] = dataclasses.replace(arguments[n], size=size)
    return arguments


@functools.cache
def kernels_for(target):
    rng = random.Random(0)
    programs = [(x.function, x.inputs(), None) for x in CASES.values() if x.function != draw_case]
    programs.append((draw_case, [sample(2, 333), sample(2, 5)], None))  # a smaller one
    programs += [(with_gradients(x), inputs_of(x, x.dtype), None) for x in ATTENTION]
    programs += [(paged, paged_inputs([40, 9], n, 16, 25, (2, 1), 8), None) for n in (1, 9)]
    for dtype in (sg.float32, sg.float16):
        programs += [(f, [sample(*s, dtype=dtype) for s in x], d) for f, x, d in random_cases(rng)]
    calls = (c for f, x, d in programs for c in plan_of(f, *x, dynamic=d, target=target).calls)
    return [*dict.fromkeys(x.kernel for x in calls if x.kernel.points <= MOST_POINTS)]


def targets_of(device):
    """As a GPU, as a CPU's driver, and with images."""
    plain = device.target
    cpu = dataclasses.replace(plain, vector_bytes=32, vector_registers=16, core_cache_bytes=1 << 19)
    return {"gpu": plain, "cpu": cpu, "images": dataclasses.replace(plain, image_channel_bytes=4)}


def assert_clean(device, kernel, config, target, capfd):
    if isinstance(config, PivotDraw):  # each thread's hundreds of barriers are slow here
        config = dataclasses.replace(config, threads=min(config.threads, 4))
    source = generate(kernel, config, target)
    largest = {x: x.high for x in kernel.symbols}
    for sizes in [small_sizes(kernel), largest] if largest else [{}]:
        launch(device, source, without_guards(kernel, sizes))
        report = re.sub(r"\d+ warnings? generated.\n", "", capfd.readouterr().err)  # by Clang
        assert not report, f"{config}\n{report[:2000]}\n{source.text}"


@pytest.mark.parametrize(
    ("body", "words"),
    [("y[0] = get_global_id(0);", "data race"), ("y[get_global_id(0) + 1] = 1;", "Invalid write")],
)
def test_the_simulator_does_report(simulator, capfd, body, words):
    text = f"__kernel void bad(__global int* y, ulong at) {{ {body} }}"
    kernel = plan_of(sg.negative, sample(4), target=simulator.target).calls[0].kernel
    launch(simulator, Source("bad", text, 1, 4, 0), without_guards(kernel, {})[:1])
    assert words in capfd.readouterr().err


def test_one_default_of_each_family(simulator, capfd):
    seen = {}
    for target in [targets_of(simulator)[kind] for kind in ("gpu", "cpu")]:
        plans = [plan_of(x.function, *x.inputs(), target=target) for x in CASES.values()]
        plans.append(plan_of(draw_case, sample(2, 150), sample(2, 5), target=target))  # a small one
        for kernel in sorted((x.kernel for y in plans for x in y.calls), key=lambda x: x.points):
            for config in usable_defaults(kernel, target):
                seen.setdefault(type(config).__name__, (kernel, config, target))
    has_room = simulator.target.local_bytes >= 30 << 10
    assert seen.keys() == {x for x in PORTABLE.split() if has_room or x != "PackedMatmul"}
    for kernel, config, target in seen.values():
        assert_clean(simulator, kernel, config, target, capfd)


@pytest.mark.parametrize(("function", "shapes"), IN_PLACE)
def test_kernels_that_write_in_place(simulator, capfd, function, shapes):
    target, (state, *others) = simulator.target, (sg.asarray(sample(*x)) for x in shapes)

    def step(*others):
        state[...] = function(state, *others)

    calls = plan_of(step, *others, target=target).calls
    kernels = [x.kernel for x in calls if x.kernel.in_place]
    assert kernels
    for kernel in kernels:
        for config in usable_defaults(kernel, target):
            assert_clean(simulator, kernel, config, target, capfd)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["gpu", "cpu", "images"])
@pytest.mark.parametrize("name", PORTABLE.split())
def test_defaults_and_random_configs(simulator, capfd, name, kind):
    (family,) = (x for x in FAMILIES if x.__name__ == name)
    target, rng = targets_of(simulator)[kind], random.Random(name + kind)

    def is_light(kernel, config):
        source = generate(kernel, config, target)
        return source.groups * max(source.threads, 256) * len(source.text) <= MOST_WORK

    cases = [
        (kernel, config)
        for kernel in kernels_for(target)
        if bool(kernel.images) == (kind == "images")
        for config in usable_defaults(kernel, target)
        if type(config) is family
    ]
    if not cases:
        pytest.skip("the family is not for such a target")
    for kernel, config in rng.sample(cases, min(len(cases), 6 if kind == "gpu" else 2)):
        assert_clean(simulator, kernel, config, target, capfd)
        drawn = (random_config(family, kernel, target, rng) for _ in range(10))
        if not kernel.images and (other := next((x for x in drawn if is_light(kernel, x)), None)):
            assert_clean(simulator, kernel, other, target, capfd)
