"""`scan`, `while_loop` and `cond`, against the same loops and branches in Python."""

import dataclasses

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.errors import VerificationError
from snuggrad.engine.control import spliced
from snuggrad.generators.families import default_configs, generate
from snuggrad.planning.check import check_plan
from snuggrad.planning.routine import routine_of


def python_scan(f, carry, xs, reverse=False):
    ys = {}
    for t in range(xs.shape[0])[:: -1 if reverse else 1]:
        carry, ys[t] = f(carry, xs[t])
    return carry, sg.stack([ys[t] for t in sorted(ys)])


def on_reference(function, *arrays):
    with sg.config(device="reference"):
        return [x.numpy() for x in function(*map(sg.asarray, arrays))]


def assert_all_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_close(one, other, 1e-4, scale=1)


def recurrence(scan, reverse=False):
    def function(xs, w, h):
        def step(carry, x):
            h, c = carry
            new = sg.tanh(h @ w.T + x)
            return (new, c * 0.5 + h), new * c

        (h, c), ys = scan(step, (h, h + 1), xs, reverse=reverse)
        return h, c, ys

    return function


def with_gradients(function):
    def loss(*arguments):
        return sum((x * x).sum() for x in function(*arguments))

    return lambda xs, w, h: (*function(xs, w, h), *sg.grad(loss, (0, 1, 2))(xs, w, h))


def inputs(steps, width=8, batch=3):
    return sample(steps, batch, width), sample(width, width) / 4, sample(batch, width)


def up_to(steps):
    return {"xs": {0: sg.Dim("steps", max=steps)}}


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_and_its_gradient_compile_once_for_every_length(fast_device, reverse):
    function = sg.jit(with_gradients(recurrence(sg.scan, reverse)), dynamic=up_to(5000))
    h, _, ys, _, of_w, _ = function(*map(sg.asarray, arrays := inputs(0)))
    assert (h.numpy() == arrays[2]).all() and ys.shape == (0, 3, 8) and not of_w.numpy().any()
    for steps in 1, 7:
        expected = on_reference(with_gradients(recurrence(python_scan, reverse)), *inputs(steps))
        before = sg.counters().compiles
        assert_all_close(function(*map(sg.asarray, inputs(steps))), expected)
        assert sg.counters().compiles == before


def test_a_scan_reads_and_writes_the_rows_of_its_step(compiled):
    sums = sg.jit(
        lambda xs: sg.scan(lambda c, x: (c + x, c), 0, xs, reverse=True)[1], dynamic=up_to(9)
    )
    assert sums(sg.asarray([1, 2, 3, 4])).tolist() == [9, 7, 4, 0]
    assert sums(sg.asarray([5, 6])).tolist() == [6, 0]


@pytest.mark.parametrize(("batch", "width"), [(1, 128), (1, 24), (3, 72)])
def test_a_scan_reads_packed_weights(batch, width):
    arrays = inputs(9, width, batch)
    arrays[1][...] /= 4
    expected = on_reference(recurrence(python_scan), *arrays)
    assert_all_close(sg.jit(recurrence(sg.scan))(*map(sg.asarray, arrays)), expected)


def test_a_scan_takes_containers_numbers_and_a_length(fast_device):
    @dataclasses.dataclass
    class Pair:
        low: sg.Tensor
        high: sg.Tensor

    def step(carry, _):
        pair = carry["pair"]
        return {"count": carry["count"] + 1, "pair": Pair(pair.high, pair.low + pair.high)}, [
            pair.low,
            None,
        ]

    last, (lows, nothing) = sg.scan(step, {"pair": Pair(0, 1), "count": 0.0}, length=8)
    assert lows.tolist() == [0, 1, 1, 2, 3, 5, 8, 13] and nothing is None
    assert (last["pair"].high.item(), last["count"].item()) == (34, 8.0)


def test_dicts_are_matched_by_their_keys_at_any_depth():
    def step(carry, _):
        return ({"b": carry[0]["b"] + 10, "a": carry[0]["a"] + 1},), None

    with sg.config(device="reference"):
        (last,), _ = sg.scan(step, ({"a": 0, "b": 100},), length=1)
        (other,) = sg.cond(sg.asarray(False), lambda: [last], lambda: [{"b": 110, "a": 1}])
    for found in last, other:
        assert {key: x.item() for key, x in found.items()} == {"a": 1, "b": 110}


def test_a_custom_gradient_in_a_body_takes_a_keyword_that_needs_none():
    scaled = sg.custom_gradient(lambda g, result, x, by: 2 * g * by)(lambda x, by: x * by)

    def twice(x, by):
        return sg.scan(lambda c, _: (scaled(c, by=by), None), x, length=2)[0]

    with sg.config(device="reference"):
        assert sg.grad(twice)(sg.ones(()), sg.asarray(3.0)).item() == 36
        with pytest.raises(sg.SnuggradError, match="by position"):
            sg.grad(twice, 1)(sg.ones(()), sg.asarray(3.0))


def test_a_scan_packs_no_weights_if_the_budget_has_no_room():
    def function(x, w):
        return sg.scan(lambda h, _: (sg.tanh(h @ w), None), x, length=10)[0]

    specs = sg.Spec((4, 512), sg.float32, "cpu"), sg.Spec((512, 512), sg.float32, "cpu")
    assert sg.jit(function, memory="1.3MB").plan(*specs).fits


def test_a_loop_compiles_for_hopper():
    """The weights move with the step, which no tensor map may depend on."""
    pytest.importorskip("cuda.bindings.nvrtc")
    from snuggrad.runtime.cuda.compiler import compile_cuda

    def function(x, weights):
        return sg.scan(lambda h, w: (h @ w, None), x, weights)[0]

    arguments = (sg.ones(shape, dtype=sg.bfloat16) for shape in [(256, 256), (3, 256, 256)])
    plan, _ = spliced(plan_of(function, *arguments, target=CUDA_TARGET))
    moving = [call.kernel for call in plan.calls if call.kernel.symbols]
    assert moving
    for kernel in moving:
        source = generate(kernel, default_configs(kernel, CUDA_TARGET)[0], CUDA_TARGET)
        assert not any(x.symbols for x in source.tensor_maps)
        assert compile_cuda(source.text, "sm_90").startswith(b"\x7fELF")


def test_each_step_multiplies_by_its_own_weights(fast_compiled):
    def layer(h, w):
        return h @ w / 16, h[0]

    shapes = (256, 256), (3, 256, 256)
    x, weights = (sg.asarray(sample(*shape, dtype=sg.bfloat16)) for shape in shapes)
    assert_close(sg.scan(layer, x, weights)[0], python_scan(layer, x, weights)[0])


def test_parameters_get_gradients_through_nested_regions(fast_device):
    def gradients(scan, cond):
        layer, xs = nn.Linear(4, 4), sg.asarray(sample(3, 5, 4))
        layer.load_state_dict({"weight": sg.asarray(sample(4, 4)), "bias": sg.asarray(sample(4))})

        def inner(h, x):
            h = cond(
                x[0] > 0, lambda h: sg.tanh(layer(h + x)), lambda h: h * layer.bias.detach(), h
            )
            return h, h.sum()

        h, ys = scan(lambda h, rows: scan(inner, h, rows), sg.ones(4), xs)
        (h.sum() + (ys * ys).sum()).backward()
        return h, ys, layer.weight.grad, layer.bias.grad

    expected = on_reference(lambda: gradients(python_scan, lambda p, a, b, x: (a if p else b)(x)))
    assert_all_close(gradients(sg.scan, sg.cond), expected)


def test_second_derivatives_and_custom_gradients():
    doubled = sg.custom_gradient(lambda g, result, x: 2 * g * x)(lambda x: x + 0)

    def curvature(scan, x):
        def loss(x):
            def step(c, y):
                return sg.cond(y > 0, lambda: sg.sin(c * x), lambda: doubled(c) * y), c * y

            c, ys = scan(step, x, sg.asarray([0.5, -0.7, 0.9]))
            return c + ys.sum()

        return [sg.grad(loss)(x), sg.grad(sg.grad(loss))(x)]

    def plain(x):
        def loss(x):
            first = sg.sin(x * x)
            second = doubled(first) * -0.7
            return sg.sin(second * x) + 0.5 * x - 0.7 * first + 0.9 * second

        return [sg.grad(loss)(x), sg.grad(sg.grad(loss))(x)]

    assert_all_close(curvature(sg.scan, sg.asarray(0.8)), on_reference(plain, np.float32(0.8)))


def test_a_while_loop_and_a_branch_follow_their_values(device):
    @sg.jit
    def collatz(n):
        def step(pair):
            n, count = pair
            return sg.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return sg.while_loop(lambda pair: pair[0] != 1, step, (n, 0))[1]

    assert collatz(sg.asarray(1)).item() == 0
    before = sg.counters().compiles
    assert [collatz(sg.asarray(n)).item() for n in (6, 27)] == [8, 111]
    assert sg.counters().compiles == before


def test_a_float_that_changes_reaches_the_body_without_a_compile(fast_device):
    power = sg.jit(lambda x, rate: sg.scan(lambda c, _: (c * rate, None), x, length=3)[0])
    assert [power(sg.ones(()), rate).item() for rate in (2.0, 3.0)] == [8, 27]
    before = sg.counters().compiles
    assert power(sg.ones(()), 4.0).item() == 64
    assert sg.counters().compiles == before


@pytest.mark.parametrize("wrap", [lambda f: f, sg.jit], ids=["eager", "jit"])
def test_writes_and_random_numbers_are_carried_as_in_python(fast_device, wrap):
    def run(scan, cond, wrap):
        total, hits = sg.zeros(2), sg.zeros(())

        def step(carry, x):
            total[...] = total + x
            cond(x[0] > 0, lambda: hits.__setitem__(..., hits + 1), lambda: None)
            return carry, sg.random.uniform(shape=(2,))

        sg.random.seed(3)
        function = wrap(lambda xs: scan(step, sg.zeros(()), xs)[1])
        return [function(sg.asarray(sample(4, 2))) for _ in range(2)] + [total, hits]

    expected = on_reference(
        lambda: run(python_scan, lambda p, a, b: (a if p else b)(), lambda f: f)
    )
    assert_all_close(run(sg.scan, sg.cond, wrap), expected)


def test_a_bad_index_in_a_body_changes_no_state(fast_device):
    table, total = sg.asarray([1.0, 2.0, 3.0]), sg.zeros(())

    def add(ids, is_on):
        def step(carry, i):
            total[...] = total + sg.cond(is_on, lambda: table[i], lambda: 0.5)
            return carry, None

        sg.scan(step, None, ids)

    for function in add, sg.jit(add):
        total[...] = 0
        function(sg.asarray([0, 2]), sg.asarray(True))
        function(sg.asarray([0, 9]), sg.asarray(False))  # the branch that is not taken may not fail
        with pytest.raises(IndexError):
            function(sg.asarray([0, 9]), sg.asarray(True))
        assert total.item() == 5


def test_a_while_loop_stops_at_a_bad_index(device):
    find = sg.jit(lambda xs: sg.while_loop(lambda i: xs[i] != 0, lambda i: i + 1, sg.asarray(0)))
    assert find(sg.asarray([4, 5, 0])).item() == 2
    with pytest.raises(IndexError):
        find(sg.asarray([4, 5, 6])).item()


def test_a_bad_index_before_a_while_loop_does_not_make_it_endless(fast_device):
    strides, total = sg.asarray([0, 2, 0]), sg.asarray(0)

    def climb(stride):
        return sg.while_loop(lambda n: n < 7, lambda n: n + stride, sg.asarray(0))

    def add(i):
        total[...] = total + sg.asarray([*range(9)])[climb(strides[i])]

    good, bad = sg.asarray(1), sg.asarray(9)
    sg.realize(spoiled := strides[bad])
    for endless in lambda: climb(strides[bad]).item(), lambda: climb(spoiled).item():
        with pytest.raises(IndexError):
            endless()
    with pytest.raises(IndexError):
        (step := sg.jit(add))(bad)
    step(good)
    assert total.item() == 8


@pytest.mark.parametrize("reverse", [False, True])
def test_a_budget_checkpoints_a_long_scan(reverse):
    def function(xs, w, h):
        def loss(w):
            return sg.scan(lambda h, x: (sg.tanh(h @ w + x[0]), None), h, xs, reverse=reverse)[
                0
            ].sum()

        return [sg.grad(loss)(w)]

    xs, (_, w, h) = sample(100, 1, 32), inputs(0, 32, 64)
    arguments = [*map(sg.asarray, (xs, w, h))]
    plain = sg.jit(function, dynamic=up_to(100))
    budget = plain.plan(*arguments).peak_bytes // 3
    tight = sg.jit(function, dynamic=up_to(100), memory=budget)
    plan = tight.plan(*arguments)
    assert plan.recomputed and plan.peak_bytes <= budget
    for steps in 100, 23, 0:
        arguments[0] = sg.asarray(xs[:steps])
        assert (tight(*arguments)[0].numpy() == plain(*arguments)[0].numpy()).all()


def test_the_plan_holds_the_body_and_is_checked_with_it(compiled):
    def function(x):
        return sg.scan(lambda c, _: (sg.tanh(c @ c.T) @ c, None), x, length=3)[0]

    x, jitted = sg.asarray(sample(256, 16)), sg.jit(function)
    sg.realize(x)
    assert jitted.plan(x).arena_bytes >= 256 * 256 * 4
    plan = plan_of(function, x)
    (call,) = plan.calls
    routine = routine_of(call)
    object.__setattr__(routine, "types", (*routine.types[:-1], ((64,), sg.uint8)))
    with pytest.raises(VerificationError, match="too small"):
        check_plan(plan, ())


def test_a_loop_runs_between_transfers_of_offloaded_weights(tmp_path):
    weights = [sg.asarray(sample(512, 512, seed=n) / 23) for n in range(4)]

    def function(x):
        for w in weights:
            x = sg.scan(lambda h, _, w=w: (sg.tanh(h @ w), None), x, length=2)[0]
        return x

    x = sg.asarray(sample(2, 512))
    expected, small = (
        sg.jit(function)(x).numpy(),
        sg.jit(function, memory="2.5MB", offload=tmp_path),
    )
    assert small.plan(x).fetched_bytes
    assert (small(x).numpy() == expected).all()


def test_a_plan_with_regions_comes_back_from_the_disk(disk_cache, monkeypatch):
    arrays, function = inputs(4), with_gradients(recurrence(sg.scan))
    first = sg.jit(function)(*map(sg.asarray, arrays))
    monkeypatch.delattr("snuggrad.engine.pipeline._plan")
    assert_all_close(sg.jit(function)(*map(sg.asarray, arrays)), first)


def leaked():
    kept = []
    sg.scan(lambda c, x: (c, kept.append(c + x)), 0.0, sg.ones(2))
    return kept[0] + 1


def backward_in_body():
    w = sg.ones(()).requires_grad_()
    sg.scan(lambda c, x: (c, (w * x).backward()), 0.0, sg.ones(2))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: sg.scan(lambda c, x: c, 0.0, sg.ones(2)), "pair"),
        (lambda: sg.scan(lambda c, x: (c, x), 0.0), "xs or a length"),
        (lambda: sg.scan(lambda c, x: (c, x), 0.0, (sg.ones(2), sg.ones(3))), "must agree"),
        (lambda: sg.scan(lambda c, x: (c + x, x), 0.0, sg.ones((2, 3))), r"float32\[3\]"),
        (lambda: sg.scan(lambda c, x: (c + x, x), 0, sg.ones(2)), "int64.*float32"),
        (lambda: sg.scan(lambda c, x: ((c, c), x), 0.0, sg.ones(2)), "structure"),
        (lambda: sg.scan(lambda c, x: (c + x.item(), x), 0.0, sg.ones(2)), "cannot be read"),
        (lambda: sg.scan(lambda c, x: (c, x.to("reference").to("cpu")), 0.0, sg.ones(2)), "alone"),
        (lambda: sg.cond(sg.ones(2) > 0, lambda: 1, lambda: 2), "one value"),
        (lambda: sg.while_loop(lambda x: x < sg.random.uniform(), lambda x: x, 0.0), "condition"),
        (
            lambda: sg.grad(lambda x: sg.while_loop(lambda x: x < 9, sg.exp, x))(sg.ones(())),
            "no grad",
        ),
        (leaked, "no value outside"),
        (backward_in_body, "sg.grad"),
    ],
)
def test_misuse_is_refused(function, words):
    with pytest.raises(sg.SnuggradError, match=words):
        function()
