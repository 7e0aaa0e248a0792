"""`vmap`: its arguments, how it composes with `grad` and `jit`, and what it refuses."""

import dataclasses
import itertools
import typing

import numpy as np
import pytest
from helpers import assert_close, looped, sample

import snuggrad as sg
from snuggrad import nn
from snuggrad.graph import node as ops
from snuggrad.graph.walk import topological
from snuggrad.nn import functional as F
from snuggrad.nn.utils import functional_call


@pytest.fixture(autouse=True)
def on_the_reference(request):
    """The rules make plain graphs, so most tests need no compiler."""
    has_own = {"device", "compiled"} & {*request.fixturenames}
    with sg.config(**({} if has_own else {"device": "reference"})):
        yield


def tensor(*shape, seed=0):
    return sg.asarray(sample(*shape, dtype=sg.float64, seed=seed))


def assert_all_close(ours, theirs, tolerance=1e-10):
    sg.realize(ours, theirs)
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b.numpy(), tolerance, scale=1)


def check(function, *shapes):
    """For every choice of mapped arguments: values, and gradients inside and outside `vmap`."""
    numbers = range(len(shapes))

    def loss(function):
        return lambda *xs: sum(y.sin().sum() for y in function(*xs))

    def listed(*xs):
        return [function(*xs)]

    for axes in [*itertools.product([0, None], repeat=len(shapes))][:-1]:
        xs = [tensor(*[3] * (axes[n] == 0), *shape, seed=n) for n, shape in enumerate(shapes)]
        ours, theirs = (
            [
                *transform(listed, axes)(*xs),
                *transform(sg.grad(loss(listed), numbers), axes)(*xs),
                *sg.grad(loss(transform(listed, axes)), numbers)(*xs),
            ]
            for transform in (sg.vmap, looped)
        )
        assert_all_close(ours, theirs)


def positions(x, count):
    return (x * 100).astype(sg.int64) % count


def assigned(x, values, places):
    x = x.copy()
    x[positions(places, 4)] = values
    return x


def cubed_while(x):
    return sg.while_loop(lambda y: y.abs().sum() < 9, lambda y: 1.5 * y, x.detach()) * x


FUNCTIONS = {
    "matmul": (sg.matmul, (2, 3, 4), (2, 4, 5)),
    "conv": (lambda x, w: F.conv2d(x, w, None, (2, 1), 1, groups=2), (2, 4, 4, 3), (6, 2, 2, 2)),
    "conv_transpose": (lambda x, w: F.conv_transpose1d(x, w, None, 2, groups=2), (4, 3), (4, 3, 2)),
    "attention": (F.scaled_dot_product_attention, (2, 3, 4), (1, 5, 4), (1, 5, 2), (3, 5)),
    "gather": (lambda x, i: x[positions(i, 4), positions(i, 3)], (4, 3, 2), (2, 5)),
    "assignment": (assigned, (4, 2), (6, 2), (6,)),
    "strided": (lambda x, y: sg.concat([x[::2], y]), (5, 2), (1, 2)),
    "sort and scan": (lambda x: sg.sort(x, 0).cumprod(1) + x.argmax(), (4, 3)),
    "pooling": (lambda x: F.max_pool2d(x, 3, 2, 1), (1, 5, 4)),
    "norms": (lambda x, w: F.layer_norm(F.gelu(x), 4, w).logsumexp(0), (3, 4), (4,)),
    "bits": (lambda x, y: sg.nextafter(x.detach(), y.detach()) * y, (3,), (3,)),
    "scan": (
        lambda h, xs, w: sg.scan(lambda h, x: ((h @ w + x).tanh(), h * x), h, xs, reverse=True)[1],
        *[(2,), (4, 2), (2, 2)],
    ),
    "cond": (
        lambda p, x, w: sg.cond(p > 0, lambda x: x * w, lambda x: x.sin(), x) + p,
        *[(), (2,), (2,)],
    ),
    "cond in scan": (
        lambda x, xs: sg.scan(lambda c, p: (sg.cond(p > 0, sg.cos, sg.square, c), None), x, xs)[0],
        *[(2,), (3,)],
    ),
    "while_loop": (cubed_while, (2,)),
    "nested": (lambda x, y: sg.vmap(lambda row: F.softmax(row * y) @ y)(x), (2, 4), (4,)),
    "vmap in scan": (
        lambda x, w: sg.scan(lambda c, _: (sg.vmap(lambda y: F.silu(y @ w))(c), c), x, length=2)[1],
        *[(4, 2), (2, 2)],
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_match_a_loop(name):
    check(*FUNCTIONS[name])


def test_every_operation_that_a_function_can_make_is_tested():
    def kinds(function, *shapes):
        gradient = sg.grad(lambda *xs: function(*xs).sum(), range(len(shapes)))
        xs = [tensor(*shape) for shape in shapes]
        nodes = [x._node for x in (function(*xs), *gradient(*xs))]
        return {type(x.op) for x in topological(nodes)}

    seen = set().union(*(kinds(*case) for case in FUNCTIONS.values()))
    leaves = {ops.Input, ops.Parameter}
    elsewhere = {ops.Merge, ops.Attend, ops.Transfer}  # only fusion makes the first two
    elsewhere |= {ops.Draw}  # only the sampler of language models makes it
    assert set(typing.get_args(ops.Operation)) - seen <= leaves | elsewhere


def test_products_convolutions_and_attention_stay_single_operations():
    def counts(name, axes):
        function, *shapes = FUNCTIONS[name]
        gradient = sg.grad(lambda *xs: function(*xs).sin().sum(), (0, 1))
        xs = [tensor(*[3] * (axes is not None), *shape) for shape in shapes]
        found = (gradient if axes is None else sg.vmap(gradient))(*xs)
        heavy = ops.Contract | ops.Conv | ops.ConvImage | ops.ConvWeights | ops.AttentionGradient
        order = topological([x._node for x in found])
        return sorted(type(x.op).__name__ for x in order if isinstance(x.op, heavy | ops.Attention))

    for name in "matmul", "conv", "attention":
        assert counts(name, 0) == counts(name, None) != []


def test_the_gradient_of_a_shared_weight_is_never_made_for_each_example():
    weight, xs = sg.Spec((64, 64)), sg.Spec((100, 64))
    loss = sg.grad(lambda w, xs: sg.vmap(lambda x: F.relu(x @ w).sum())(xs).sum())
    assert sg.jit(loss).plan(weight, xs, target="h100").peak_bytes < 100 * 64 * 64 * 4 / 10


@dataclasses.dataclass
class Pair:
    left: typing.Any
    right: typing.Any


def test_axes_follow_containers():
    def function(table, pair, scale, *, shift):
        total = table["a"] * table["b"][0] + pair.left * pair.right * scale + shift
        return {"total": total, "same": (table["b"][0], "text"), "number": 2, "none": None}

    a, b, left, right, shift = tensor(2, 3), tensor(2), tensor(3, 2), tensor(2, seed=1), tensor(3)
    in_axes = {"b": None, "a": -1}, Pair(0, None), None
    out_axes = {"total": 1, "same": None, "number": 0, "none": 0}
    given = {"a": a, "b": [b]}, Pair(left.numpy(), right), 0.5
    found = sg.vmap(function, in_axes, out_axes)(*given, shift=shift)
    assert_all_close(
        [found["total"].T, found["same"][0]], [a.T * b + left * right / 2 + shift[:, None], b]
    )
    assert (found["same"][1], found["number"].tolist(), found["none"]) == ("text", [2] * 3, None)
    assert sg.vmap(lambda: sg.ones(2), axis_size=3)().shape == (3, 2)


def test_an_empty_batch():
    function, image, weights = FUNCTIONS["conv"]
    assert sg.vmap(function)(tensor(0, *image), tensor(0, *weights)).numpy().shape == (
        0,
        2,
        6,
        3,
        4,
    )


@pytest.mark.parametrize("order", [*itertools.permutations(["vmap", "grad", "jit"])], ids="-".join)
def test_it_composes_with_grad_and_jit_in_any_order(order):
    function = lambda x: F.silu(x).sum()  # noqa: E731
    for name in order:
        if name == "grad":
            function = sg.grad(lambda x, inner=function: inner(x).sum())
        else:
            function = getattr(sg, name)(function)
    for x in sample(3, 4), sample(3, 4, seed=1):
        gate = 1 / (1 + np.exp(-x))
        assert_close(function(sg.asarray(x)), gate * (1 + x * (1 - gate)))


def test_grad_of_jit_reaches_closures_and_takes_arrays():
    def loss(table):
        return sg.jit(lambda ids: F.embedding(ids, table).square().sum())(np.array([1, 1]))

    assert sg.grad(loss)(sg.ones((2, 1))).tolist() == [[0], [4]]


def test_second_derivatives_and_backward():
    def penalty(transform):
        def loss(xs, w):
            return transform(lambda x: [F.softmax(x * w)[0]], (0,))(xs)[0].sin().sum()

        xs, w = tensor(3, 4).requires_grad_(), tensor(4).requires_grad_()
        sum(g.square().sum() for g in sg.grad(loss, (0, 1))(xs, w)).backward()
        return [xs.grad, w.grad]

    assert_all_close(penalty(sg.vmap), penalty(looped))


def test_a_custom_gradient_may_use_other_tensors_of_its_example():
    @sg.custom_gradient(lambda g, result, x, *, slope: g * slope)
    def rounded(x, *, slope):
        return x.round()

    slopes = tensor(3, 2)
    total = sg.vmap(lambda x, slope: rounded(x, slope=2 * slope).sum(), (None, 0))
    assert_all_close([sg.grad(lambda x: total(x, slopes).sum())(tensor(2))], [2 * slopes.sum(0)])


def test_an_example_runs_nothing_that_its_predicate_guards_against(fast_device):
    def function(table, start):
        def total(state):
            return state[0] + 1, state[1] + table[state[0]]

        def counted_down(n):  # which would not end from a negative number
            return sg.while_loop(lambda k: k != 0, lambda k: k - 1, n) + table[n]

        summed = sg.while_loop(lambda state: state[0] < 3, total, (start.abs(), 0))[1]
        return summed, sg.cond((start >= 0) & (start < 3), counted_down, lambda n: n, start)

    mapped, tables = sg.jit(sg.vmap(function)), sg.arange(12).reshape(4, 3)
    for starts, expected in [
        ([-1, 0, 2, 7], [[3, 12, 8, 0], [-1, 3, 8, 7]]),
        ([-3, 9, 3, 4], [[0, 0, 0, 0], [-3, 9, 3, 4]]),
    ]:
        assert [x.tolist() for x in mapped(tables, sg.asarray(starts))] == expected


def test_the_branch_that_is_not_taken_spoils_no_gradient():
    root = sg.vmap(lambda x: sg.cond(x > 0, sg.sqrt, sg.negative, x))
    assert sg.grad(lambda x: root(x).sum())(sg.asarray([4.0, 0, -1])).tolist() == [0.25, -1, -1]


def test_a_bad_index_of_one_example_is_an_error(device):
    with pytest.raises(IndexError):
        sg.vmap(lambda x, i: x[i])(sg.ones((2, 3)), sg.asarray([3, 0])).numpy()


def test_each_example_draws_its_own_numbers():
    def draws():
        steps = sg.scan(lambda c, _: (c, sg.random.uniform()), None, length=2)[1]
        return sg.concat([sg.random.uniform(3), steps, sg.random.uniform(1)])

    mapped, found = sg.vmap(sg.vmap(draws, axis_size=4), axis_size=2), []
    for function in mapped, sg.jit(mapped):
        sg.random.seed(3)
        found.append(np.stack([function().numpy(), function().numpy()]))
    assert np.array_equal(*found) and len(np.unique(found[0])) == 2 * 2 * 4 * 6


def test_dropout_has_one_mask_for_an_example_and_its_gradient():
    both = sg.value_and_grad(lambda x: ((y := F.dropout(x)).sum(), y), has_aux=True)
    (_, dropped), gradient = sg.vmap(both)(sg.ones((2, 64)))
    assert dropped.tolist() == gradient.tolist() != gradient[::-1].tolist()


def test_another_number_compiles_nothing(compiled):
    def scaled(factor):
        return sg.vmap(lambda x: x * factor)(sg.asarray([1.0, 2.0])).tolist()

    assert scaled(2.0) == [2, 4]
    before = sg.counters().compiles
    assert scaled(3.0) == [3, 6] and sg.counters().compiles == before


def test_transfers_need_jit():
    mapped = sg.vmap(lambda x: x.to("cpu") + 1)
    result = sg.jit(mapped)(sg.ones(2))
    assert (result.device, result.tolist()) == ("cpu", [2, 2])
    with pytest.raises(sg.SnuggradError, match="put jit around vmap"):
        mapped(sg.ones(2))


def test_a_user_kernel_is_refused(compiled):
    if compiled != "opencl":
        pytest.skip("the source is OpenCL C")
    copy = sg.kernel("kernel void copy(global float* y, global float* x) { *y = *x; }", "copy")
    with pytest.raises(sg.SnuggradError, match="copy cannot run inside vmap"):
        sg.vmap(lambda x: copy(sg.Spec((1,)), x, threads=1))(sg.ones((2, 1)))


def test_a_budget_checkpoints_a_scan_under_vmap():
    def last(w, xs):
        return sg.scan(lambda h, x: ((h @ w + x).tanh(), None), w[0], xs)[0]

    gradient = sg.grad(lambda w, xs: sg.vmap(last, (None, 0))(w, xs).sum())
    specs = sg.Spec((64, 64), device="cpu"), sg.Spec((8, 400), device="cpu")
    half = sg.jit(gradient).plan(*specs).peak_bytes // 2
    assert sg.jit(gradient, memory=half).plan(*specs).peak_bytes <= half


class Transformer(nn.Module):
    def __init__(self):
        self.tokens, self.places = nn.Embedding(11, 8), nn.Parameter(sg.random.normal((5, 8)))
        self.attention, self.norm = nn.MultiheadAttention(8, 2, batch_first=True), nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.places
        x = x + self.attention(x, x, x, is_causal=True)[0]
        return self.head(x + self.mlp(self.norm(x)))[:, -1]


def cnn():
    return nn.Sequential(
        *[nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Conv2d(4, 6, 2, stride=2), nn.Flatten(), nn.Linear(24, 11)],
    )


@pytest.mark.parametrize("make", [cnn, Transformer])
def test_per_sample_gradients_match_a_loop(make, fast_device):
    inputs = sample(4, 2, 8, 8) if make is cnn else abs(sample(4, 5, dtype=sg.int64))
    labels, model = np.array([3, 0, 10, 3]), make()

    def loss(weights, x, label):
        return F.cross_entropy(functional_call(model, weights, x[None]), label[None])

    weights = {name: x.detach() for name, x in model.named_parameters()}
    rows = {0: sg.Dim("batch", min=1, max=4)}
    mapped = sg.vmap(sg.grad(loss), (None, 0, 0))
    step = sg.jit(mapped, dynamic={"x": rows, "label": rows})
    found = [
        {k: x.numpy() for k, x in step(weights, inputs[:n], labels[:n]).items()} for n in (4, 3)
    ]
    model.to("reference")
    for n in range(4):
        model.zero_grad()
        x, label = (sg.asarray(x[n : n + 1], device="reference") for x in (inputs, labels))
        F.cross_entropy(model(x), label).backward()
        for (name, weight), each in itertools.product(
            model.named_parameters(), found[: 2 - n // 3]
        ):
            assert_close(each[name][n], weight.grad.numpy(), 1e-4, scale=0.1)


def test_an_ensemble_of_modules():
    models, x = [cnn() for _ in range(3)], sg.asarray(sample(2, 2, 8, 8))
    states = [model.state_dict() for model in models]
    stacked = {name: sg.stack([state[name] for state in states]) for name in states[0]}
    found = sg.vmap(lambda state: functional_call(models[0], state, x))(stacked)
    assert_close(found, np.stack([model(x).numpy() for model in models]))


@pytest.mark.parametrize("wrapper", [sg.jit, lambda f: f], ids=["jit", "plain"])
def test_functional_call_writes_the_buffers_that_it_is_given(wrapper):
    norm, mean = nn.BatchNorm1d(1, momentum=0.5), sg.zeros(1)
    call = wrapper(lambda mean, x: functional_call(norm, {"running_mean": mean}, x))
    for _ in range(2):
        call(mean, sg.asarray([[3.0], [5.0]]))
    assert (mean.item(), norm.running_mean.item()) == (3, 0)


def test_functional_call_replaces_a_weight_in_gradient_rules_and_results_but_not_in_arguments():
    class Scale(nn.Module):
        def __init__(self):
            self.by = nn.Parameter(sg.asarray(2.0))

        def forward(self, x):
            return sg.custom_gradient(lambda g, result, x: g * self.by)(lambda x: x * self.by)(x)

    with sg.config(device="reference"):
        module, weights = Scale(), {"by": sg.asarray(3.0)}
        (holder := Scale()).forward = lambda: [holder.by]
        assert functional_call(holder, weights)[0].item() == 3
        assert functional_call(module, weights, module.by).item() == 6
        assert sg.grad(lambda x: functional_call(module, weights, x))(sg.ones(())).item() == 3


def leaking(x):
    kept = []
    sg.vmap(lambda row: kept.append(row))(x)
    return kept[0] + 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: sg.vmap(lambda row: x.__iadd__(row))(x), "all examples share"),
        (lambda x: sg.vmap(nn.BatchNorm1d(1))(x[..., None]), "track_running_stats=False"),
        (lambda x: sg.vmap(lambda row: float(row[0]))(x), "cannot be read inside jit, vmap"),
        (lambda x: sg.vmap(lambda row: row[row > 0])(x), "inside jit or vmap"),
        (lambda x: sg.vmap(lambda row: row.sum().backward())(x.requires_grad_()), "Use sg.grad"),
        (leaking, "has no value outside"),
        (lambda x: sg.vmap(sg.add, (0, 1))(x, x), r"one size, but have \[2, 3\]"),
        (lambda x: sg.vmap(sg.add, (0,))(x, x), r"in_axes has \(0,\) where"),
        (lambda x: sg.vmap(sg.add)(x, 1), "cannot slice a int"),
        (lambda x: sg.vmap(sg.sin, 2)(x), "cannot slice axis 2"),
        (lambda x: sg.vmap(sg.sin, "0")(x), "integers and None"),
        (lambda x: sg.vmap(sg.sin, None)(x), "or an axis_size"),
        (lambda x: sg.vmap(sg.sin, 0, None)(x), "differs between examples"),
        (lambda x: sg.vmap(sg.sin, 0, 2)(x), "Axis 2 is out of range"),
        (lambda x: sg.vmap(str)(x), "cannot stack a str"),
        (lambda x: functional_call(nn.Linear(3, 2), {"w": x}, x), "has no w"),
        (lambda x: functional_call(nn.Linear(3, 3), {"weight": x}, x), "has the shape"),
    ],
)
def test_mistakes_are_named_and_change_nothing(mistake, message):
    x = sg.ones((2, 3))
    with pytest.raises(sg.SnuggradError, match=message):
        mistake(x)
    assert x.tolist() == [[1] * 3] * 2
