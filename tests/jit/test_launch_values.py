"""Offsets and changing numbers are values of a launch, so they compile no new kernels."""

import contextlib
import copy
import math
import warnings

import numpy as np
import pytest
from float_programs import FloatProgram
from helpers import assert_close, sample
from rounding import wrong_value

import snuggrad as sg
from snuggrad.core.dtypes import bfloat16
from snuggrad.core.named_targets import find_target
from snuggrad.engine.pipeline import plan_graph
from snuggrad.frontend.jit.arguments import without_data
from snuggrad.fusion.displace import without_displacements
from snuggrad.fusion.fuse import fuse
from snuggrad.generators.families import default_configs
from snuggrad.models.generation.programs import Bounds, Programs
from snuggrad.models.llama import Llama, LlamaConfig
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device
from snuggrad.search import results
from snuggrad.search.choice import choose_configs
from snuggrad.search.export import pin


@contextlib.contextmanager
def compiling_at_most(count):
    before = sg.counters().compiles
    yield
    assert sg.counters().compiles - before <= count


SLICES = {
    "rows": ((140, 5), lambda x, i: x[i : i + 32] * 3),
    "elements": ((140,), lambda x, i: x[i : i + 32].sum()),
    "columns": ((3, 140), lambda x, i: x[:, i : i + 32].max(1)),
    "reversed": ((140, 3), lambda x, i: x[i + 33 : i + 1 : -2] + 1),
    "overlapping": ((140,), lambda x, i: x[i + 2 : i + 34] - x[i : i + 32]),
    "product": ((140, 16), lambda x, i: x[i : i + 8] @ x[i + 4 : i + 13].T),
}


@pytest.mark.parametrize("name", SLICES)
def test_slices_share_their_kernels(compiled, name):
    shape, function = SLICES[name]
    x = sg.asarray(data := sample(*shape))
    with compiling_at_most(3):
        for i in range(0, 100, 3):
            assert_close(function(x, i), function(data, i))


def test_writes_to_slices_share_their_kernels(compiled):
    x, expected = sg.asarray(np.zeros((40, 3), np.float32)), np.zeros((40, 3), np.float32)
    with compiling_at_most(4):  # one of which copies the base
        for i in range(39):
            x[i, 1:] = expected[i, 1:] = sample(2, seed=i)
            sg.realize(x)
    assert_close(x, expected)


def test_an_integer_among_index_tensors_is_written_in_place(device):
    state, expected = sg.zeros((6, 3, 512)), np.zeros((6, 3, 512), np.float32)

    @sg.jit(dynamic={"at": sg.Dim("at", max=2)})
    def write(rows, at, x):
        state[rows, at] = x
        state[-1, rows % 3] = 2 * x[0]

    arguments = sg.asarray([4, -6]), 1, sg.asarray(x := sample(2, 512))
    write(*arguments)
    expected[[4, 0], 1], expected[-1, [1, 0]] = x, 2 * x[0]
    assert_close(state, expected)
    assert write.plan(*arguments).arena_bytes < 6 * 512 * 4
    with pytest.raises(sg.SnuggradError, match="index"):
        write(sg.asarray([4, 6]), *arguments[1:])


def test_padded_slices_share_their_kernels(compiled):
    data, weight = sample(6, 4, 6, 6), sample(4, 4, 3, 3)

    def each(x, w):
        return [F.conv2d(x[i : i + 1], w, padding=1) for i in range(6)]

    kernels = sg.jit(each).plan(data, weight).kernels
    with compiling_at_most(len(kernels) // 6 + 2):
        found = [x.numpy() for x in sg.jit(each)(data, weight)]
    with sg.config(device="reference"):
        assert_close(found, [x.numpy() for x in each(sg.asarray(data), sg.asarray(weight))])


def test_an_offset_that_depends_on_a_dynamic_size_follows_it(compiled):
    @sg.jit(dynamic={"x": {1: sg.Dim("n", min=1, max=9)}})
    def function(x):
        doubled = sg.cumulative_sum(x, axis=1)
        return doubled[1] * 2, doubled[2] * 2, doubled[2, -1] + x[1, -1]

    for length in (9, 2, 5, 2):
        sums = (data := sample(3, length, 4)).cumsum(1)
        expected = sums[1] * 2, sums[2] * 2, sums[2, -1] + data[1, -1]
        for pair in zip(function(data), expected, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_more_layers_make_no_more_kernels(target):
    target = get_device("cpu").target if target == "cpu" else find_target(target)

    def kernels(layers):
        config = LlamaConfig("llama", 64, 64, 128, layers, 4, 2, max_position_embeddings=256)
        with sg.config(device="meta"):
            programs = Programs(Llama(config).eval(), Bounds(256, 16, 1, 128))
        traces = [f._trace(*without_data((x, {}), f._function))[0] for f, x in programs.calls()]
        return {call.kernel for x in traces for call in plan_graph(x.graph, target).calls}

    assert len(kernels(32)) <= len(kernels(4)) <= 35


def test_an_export_that_names_a_kernel_with_its_offset_still_matches(disk_cache):
    device = get_device("cpu")
    trace, _ = sg.jit(lambda x: x[512:] * 2)._trace((sg.ones((1024, 512)),), {})
    (fused,) = fuse(trace.graph.outputs, device.target).calls
    plan = plan_graph(trace.graph, device.target)
    assert without_displacements(plan.calls[0], device.target) == fused.kernel
    config = next(
        default_configs(fused.kernel, device.target)[0].neighbours(fused.kernel, device.target)
    )
    pin([results.winner_of(fused.kernel, device.target, config)])
    assert choose_configs(plan, device, {}) == {plan.calls[0].kernel: config}


ON_THE_TAPE = {
    "factor": lambda v, lr: v * lr,
    "arithmetic": lambda v, lr: v - (1 - lr) * v / abs(-lr) ** 2,
    "branch": lambda v, lr: v * lr if lr > 1 else v + lr,
    "halves": lambda v, lr: (v.astype(sg.bfloat16) * lr).astype(sg.float32),
}
IN_PYTHON = {
    "tensor": lambda v, lr: sg.maximum(v, sg.asarray(lr)),
    "math": lambda v, lr: v + math.sqrt(lr),
    "numpy": lambda v, lr: v * (np.float32(2) * lr) + np.sqrt(lr),
    "text": lambda v, lr: v + float(f"{lr:.1f}"),
    "rounded": lambda v, lr: v + round(lr, 1),
    "type": lambda v, lr: v + (lr if type(lr) is float else 0.5),
    "copied": lambda v, lr: v + copy.deepcopy([lr])[0] * 2,
    "looked up": lambda v, lr: v * {0.5: 7.0}.get(lr, lr),
    "compared": lambda v, lr: v + (3.0 if lr == np.float32(0.5) else lr),
}


@pytest.mark.parametrize("name", [*ON_THE_TAPE, *IN_PYTHON])
def test_a_changing_float_compiles_no_more_and_equals_the_plain_call(device, name):
    plain, v, rates = (ON_THE_TAPE | IN_PYTHON)[name], sg.asarray(sample(7)), range(1, 29)
    expected, function = [plain(v, n / 16).numpy() for n in rates], sg.jit(plain)
    with compiling_at_most(4):
        for n, wanted in zip(rates, expected, strict=True):
            assert_close(function(v, n / 16), wanted)
    assert function._captures <= 3 or name in IN_PYTHON


def test_a_hundred_rates_are_captured_twice(compiled):
    function, v = sg.jit(lambda v, lr: v * lr), sg.asarray(data := sample(11))
    with compiling_at_most(2), warnings.catch_warnings():
        warnings.filterwarnings("error", "jit has captured")
        for n in range(100):
            assert_close(function(v, n / 7), data * np.float32(n / 7))


def test_a_run_time_float_raises_where_the_plain_call_does():
    function, v = (
        sg.jit(lambda v, lr: (1 / lr, sg.full_like(v, lr))[1]),
        sg.ones(2, dtype=sg.float16),
    )
    for rate in (1.0, 2.0, 3.0):
        assert function(v, rate).tolist() == [rate] * 2
    with pytest.raises(ZeroDivisionError):
        function(v, 0.0)
    with pytest.raises(sg.SnuggradError, match="does not fit"):
        function(v, 1e6)


def test_floats_that_are_returned_or_kept_stay_floats():
    history, v = [], sg.ones(2)
    returning = sg.jit(lambda v, lr: (v * lr, lr * 2))
    keeping = sg.jit(lambda v, lr: history.append(lr) or v * lr)
    for rate in (1.0, 2.0, 3.0):
        assert type(doubled := returning(v, rate)[1]) is float and doubled == 2 * rate
        assert keeping(v, rate).tolist() == [rate] * 2
    assert [(type(x), x) for x in history] == [(float, 1.0), (float, 2.0), (float, 3.0)]


@pytest.mark.parametrize("check", [False, True])
def test_integers_and_closures_that_change_share_one_program(compiled, check):
    v, scale = sg.asarray(data := sample(13)), 0.0
    function = sg.jit(lambda v, k: v * k + scale, check=check)
    with compiling_at_most(3):
        for k in [*range(2, 12), 2, 3]:
            scale = 1 / k if k > 5 else 0.0
            assert_close(function(v, k), data * k + np.float32(scale))


def test_bfloat16_constants_round_as_arrays_do():
    bits = np.random.default_rng(0).integers(0, 1 << 32, 3000, np.uint32)
    ties = bits & 0xFFFF0000 | 0x8000
    floats = np.concatenate([bits, ties]).view(np.float32)
    for value in [*floats[~np.isnan(floats)].tolist(), math.nan, math.inf, -0.0, 1e39, 3, True]:
        with np.errstate(over="ignore"):
            expected = np.array(value, bfloat16.numpy)
        assert bfloat16.encode(value) == expected.view(np.uint16)
        assert repr(bfloat16.decode(bfloat16.encode(value))) == repr(float(expected))


def test_a_budget_that_only_constants_keep_still_holds():
    program = FloatProgram(987)  # its float folds away as a constant, and takes memory otherwise
    assert program.has_budget and wrong_value(program, program.run("cpu")) is None


def test_an_error_that_the_function_catches_is_a_branch():
    @sg.jit
    def divided(x, p):
        with contextlib.suppress(ZeroDivisionError):
            return x * (1 / p)
        return x * 0.0

    assert [divided(sg.ones(1), p).item() for p in (2.0, 0.0, 4.0)] == [0.5, 0, 0.25]


def test_a_call_like_the_last_one_still_has_its_integers_checked():
    x, size = sg.asarray(np.arange(8, dtype=np.float32)), sg.Dim("size", min=1, max=8)
    free = sg.jit(lambda x, n: x[:n].sum(), dynamic={"n": size})
    assert [free(x, n).item() for n in (2, 3, 8)] == [1, 3, 28]
    with pytest.raises(sg.SnuggradError, match="goes from 1 to 8"):
        free(x, 9)
    tied = sg.jit(lambda x, n: x.sum() + n, dynamic={"x": {0: size}, "n": size})
    assert [tied(x, 8).item() for _ in range(2)] == [36, 36]
    with pytest.raises(sg.SnuggradError, match="is 8 elsewhere"):
        tied(x, 7)
    fixed = sg.jit(lambda x, n: x[:n].sum())
    assert [fixed(x, n).item() for n in (2, 3)] == [1, 3]
