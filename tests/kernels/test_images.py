import contextlib
import dataclasses
import functools
import gc
import math
import re

import numpy as np
import pytest
from helpers import assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.core.image import Image
from snuggrad.frontend.base.handle import node_of
from snuggrad.generators.families import generate
from snuggrad.generators.opencl_images import usable_defaults
from snuggrad.models.checkpoint import Checkpoint
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device
from snuggrad.search import results
from snuggrad.search.bench import Bench, arguments_of
from snuggrad.search.kernel_key import kernel_key
from snuggrad.search.testbed import Testbed
from snuggrad.search.trials import Trials
from snuggrad.search.workload import workloads_of


@pytest.fixture
def images(device):
    if not device.startswith("opencl"):
        pytest.skip("only OpenCL has images")
    sg.memory.release_cache()
    with sg.config(images=True):
        yield get_device()
    sg.memory.release_cache()


def held(device):
    return [x.image for x in device.images.held.values()]


def layers(x, w):
    return sg.tanh(x @ w.T) @ w


def with_sources(capsys, function, *arrays):
    with sg.config(debug=3):
        return sg.jit(function)(*map(sg.asarray, arrays)).numpy(), capsys.readouterr().err


X, W = sample(10, 32), sample(24, 32) / 4
EXPECTED = np.tanh(X @ W.T) @ W


def test_operands_and_results_are_read_and_written_as_images(images, capsys):
    result, text = with_sources(capsys, layers, X, W)
    assert_close(result, EXPECTED)
    products = [k for k in text.split("\nvoid ") if k.startswith("contraction")]
    assert [k.partition("\n")[0].count("__read_only image2d_t") for k in products] == [2, 2]
    assert all("read_imagef" in k for k in products) and "write_imagef" in products[0]
    assert set(held(images)) == {
        Image(8, 10, 4),
        Image(8, 24, 4),
        Image(6, 10, 4),
    }


def test_half_images_round_what_they_hold(images):
    def rounded(a):
        return a.astype(np.float16).astype(np.float32)

    with sg.config(images="half"):
        result = sg.jit(layers)(sg.asarray(X), sg.asarray(W)).numpy()
    assert_close(result, rounded(np.tanh(rounded(X) @ rounded(W).T)) @ rounded(W), 2e-3)
    assert np.abs(result - EXPECTED).max() > 1e-5


def test_float16_lies_in_images_of_float16(images):
    x, w = (sg.asarray(a.astype(np.float16)) for a in (X, W))
    assert_close(sg.jit(layers)(x, w), EXPECTED.astype(np.float16))
    assert len(held(images)) >= 3 and {x.channel_bytes for x in held(images)} == {2}


def test_convolutions_read_and_write_images(images, capsys):
    def network(x, w):
        return F.conv2d(F.relu(F.conv2d(x, w, padding=1)), w, stride=2).sum(1)

    arrays = sample(1, 16, 8, 8), sample(16, 16, 3, 3) / 12
    result, text = with_sources(capsys, network, *arrays)
    assert_close(result, network(*(sg.asarray(x, device="reference") for x in arrays)).numpy())
    heads = [k.partition("\n")[0] for k in text.split("\nvoid ") if k.startswith("contraction")]
    assert [(x.count("__read_only image"), x.count("__write_only image")) for x in heads] == [
        (2, 1),
        (2, 1),
    ]


def test_the_plan_counts_images_at_their_pitch(images, monkeypatch):
    monkeypatch.setitem(vars(images), "_pitch", 512)
    function, x, w = sg.jit(layers), sg.asarray(X), sg.asarray(W)
    plan = function.plan(x, w)
    gc.collect()
    before = sg.memory.stats().used_bytes
    function(x, w)
    assert sg.memory.stats().used_bytes - before == plan.arena_bytes
    assert plan.arena_bytes == sum(512 * image.height for image in held(images))
    sg.memory.set_limit(before + sg.memory.stats().cached_bytes + 100)
    try:
        assert images.arena_bytes == 0
    finally:
        sg.memory.set_limit(None)
    assert_close(function(x, w), EXPECTED)


def test_what_exceeds_the_limits_stays_in_buffers(images, monkeypatch):
    monkeypatch.setattr(images, "_target", dataclasses.replace(images._target, image_height=16))
    assert_close(sg.jit(layers)(sg.asarray(X), sg.asarray(W)), EXPECTED)
    assert {image.height for image in held(images)} == {10}


def test_rows_that_end_within_a_texel_and_dynamic_sizes(images):
    x, w = sample(9, 13), sample(7, 13) / 3
    function = sg.jit(layers, dynamic={"x": {0: sg.Dim("rows", min=2, max=9)}})
    for rows in (9, 2, 5):
        assert_close(function(sg.asarray(x[:rows]), sg.asarray(w)), np.tanh(x[:rows] @ w.T) @ w)
    assert held(images)


def launches(function, *arguments):
    before = sg.counters().launches
    return function(*arguments).numpy(), sg.counters().launches - before


def test_a_weight_is_copied_to_its_image_again_only_when_it_has_changed(images):
    function, x, w = sg.jit(layers), sg.asarray(X), sg.asarray(W)
    first = launches(function, x, w)[1]
    sg.jit(lambda x, w: layers(x + 1, w * 2))(x, w)  # another program, with images of these shapes
    result, count = launches(function, x, w)
    assert count == 2 < first
    assert_close(result, EXPECTED)
    result, count = launches(function, sg.asarray(-X), w)
    assert count == 3
    assert_close(result, -EXPECTED)

    @sg.jit
    def negate():
        w[...] = -w

    for _ in range(2):  # in place, by a kernel
        function(x, w)
        negate()
        assert_close(function(x, w), layers(*(a.to("reference") for a in (x, w))).numpy())
        assert_close(sg.jit(lambda x, w: x @ w.T)(x, w), X @ w.numpy().T)
    buffer = node_of(w).op.buffer
    buffer.view(0, 32, sg.float32).write(np.zeros(32))  # by a copy from the host, of one row
    assert_close(function(x, w), np.tanh(X @ W[1:].T) @ W[1:])
    (other := buffer.copy()).write(W)
    buffer.fill_from(other)  # by a copy on the device
    assert_close(function(x, w), EXPECTED)


def test_the_images_of_dead_tensors_are_reused(images):
    function, w = sg.jit(layers), sg.asarray(W)
    counts = []
    for n in range(1, 5):
        assert_close(function(sg.asarray(X / n), w), np.tanh(X / n @ W.T) @ W)
        counts.append(len(held(images)))
    assert counts[1:] == counts[1:2] * 3


@pytest.mark.long
def test_under_a_tight_budget_weights_share_an_image(images):
    def chain(x, *weights):
        return functools.reduce(lambda x, w: sg.tanh(x @ w), weights, x)

    arrays = [sample(10, 96), *(sample(96, 96, seed=n) / 10 for n in range(4))]
    tensors = [*map(sg.asarray, arrays)]
    roomy = sg.jit(chain).plan(*tensors)
    function = sg.jit(chain, memory=roomy.peak_bytes - 2 * 4 * 96 * 96)
    for _ in range(2):
        assert_close(function(*tensors), chain(*(x.to("reference") for x in tensors)).numpy())
    assert held(images).count(Image(24, 96, 4)) == 1


@pytest.mark.parametrize("kind", [True, "half"])
@pytest.mark.long
def test_the_bench_checks_kernels_that_use_images(images, kind):
    with sg.config(images=kind):
        kernel = next(x.kernel for x in plan_of(layers, X, W).calls if len(x.kernel.images) == 3)
        target = images.target
        default, *others = (generate(kernel, x, target) for x in usable_defaults(kernel, target))
        bench = Bench(images, arguments_of(kernel), is_cold=False)
    wrong = dataclasses.replace(default, text=default.text.replace("write_imagef", "(void)"))
    assert others
    assert [bench.check(x) for x in (default, *others, wrong)] == [True] * (1 + len(others)) + [
        False
    ]
    assert kernel_key(kernel) != kernel_key(
        dataclasses.replace(
            kernel, operands=(*(dataclasses.replace(x, image=None) for x in kernel.operands),)
        )
    )


@pytest.mark.long
def test_kernels_that_use_images_are_searched_and_their_winners_used(images, disk_cache, capsys):
    plan = plan_of(layers, X, W)
    workloads = workloads_of([plan], images.target)
    assert workloads.keys() == {x.kernel for x in plan.calls}
    kernel = next(x for x in workloads if len(x.images) == 3)
    with contextlib.closing(Testbed(images)) as testbed:
        trials = Trials(kernel, workloads[kernel], testbed)
        (other,) = trials.build(trials.alternatives[-1:], math.inf)
        assert trials.time_default(math.inf) and trials.is_right(other, math.inf)
    results.store_winner(results.winner_of(kernel, images.target, other))
    result, text = with_sources(capsys, layers, X, W)
    assert_close(result, EXPECTED)
    assert repr(other) in text


@pytest.mark.peers
def test_gpt2_gives_the_same_tokens(images, fast_device, capsys):
    def tokens(device):
        model = Checkpoint("openai-community/gpt2").load(sg.float32, device)
        return model.generate([464, 3616, 286, 1204, 318] * 2, 8)

    with sg.config(debug=3):
        ours = tokens(images.name)
    text = capsys.readouterr().err
    with_images = set(re.findall(r"void (contraction\w+)\(.*image2d_t", text))
    assert with_images and with_images <= set(re.findall(r": (\w+) .*GFLOP/s", text))
    assert ours == tokens("cpu")


def test_the_setting_is_checked_and_other_devices_ignore_it():
    with pytest.raises(ValueError, match="true, false or half"), sg.config(images="double"):
        pass
    with sg.config(images=True):
        assert_close(layers(sg.asarray(X), sg.asarray(W)), EXPECTED)
