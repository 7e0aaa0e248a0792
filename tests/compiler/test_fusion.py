"""What shares a kernel, and that large graphs become more kernels rather than a failure."""

import dataclasses

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.core.errors import VerificationError
from snuggrad.frontend.base.handle import node_of
from snuggrad.fusion.inspect import format_kernel, verify_kernel
from snuggrad.graph.inspect import format_graph, verify_graph
from snuggrad.graph.node import Node, Reshape
from snuggrad.nn import functional as F


def adam(weight, gradient, mean, square):
    mean[...] = 0.9 * mean + 0.1 * gradient
    square[...] = 0.99 * square + 0.01 * gradient * gradient
    weight -= mean / (square.sqrt() + 1e-8)


@pytest.mark.parametrize("target", [None, CUDA_TARGET], ids=["cpu", "cuda"])
@pytest.mark.parametrize(
    ("function", "count", "anchors"),
    [
        (lambda x: F.softmax(x * 2 + 1), 1, ["Rows"]),
        (lambda x: F.softmax(x, axis=0), 1, ["Rows"]),
        (lambda x, y: F.gelu(F.layer_norm(x + y, 32, y[0], y[1])), 2, ["Rows"]),
        (lambda x, w: F.gelu(x @ w.T + w[0]) + x, 2, ["Contraction"]),
        (lambda x, w: (x[:, None] * w[None]).sum(-1), 2, ["Contraction"]),
        (lambda x, w: F.relu(x[0] @ w + 1), 2, ["Rows"]),
        (lambda x, w: F.gelu(x @ w) @ w, 2, ["Contraction", "Contraction"]),
        (lambda x: sg.concat([x.T[::2], x[:3] + 1]).exp(), 1, ["Map"]),
        (adam, 4, ["Map"]),
    ],
)
def test_what_shares_a_kernel(function, count, anchors, target):
    plan = plan_of(function, *(sg.zeros((32, 32)) for _ in range(count)), target=target)
    assert [type(call.kernel.anchor).__name__ for call in plan.calls] == anchors


def test_a_term_of_a_sum_is_finished_by_its_own_product():
    def branches(x, w):
        a, b = x @ w[0], x @ w[1]
        return (a @ w[2] + a) + (b @ w[3] + b)

    plan = plan_of(branches, sg.zeros((32, 32)), sg.zeros((4, 32, 32)))
    assert len(plan.calls) == 4
    assert len(plan.calls[-1].reads) == 3  # b, the weights and the first term, but not a


@pytest.mark.parametrize("rows", [4096, 8200])
def test_two_long_sums_of_one_matrix_read_it_once(rows):
    x = sg.zeros((rows, 64), device="meta")
    plan = plan_of(lambda x, y: (x.sum(0), (x * y).sum(0)), x, x + 1, target=CUDA_TARGET)
    assert [len(call.writes) for call in plan.calls] == [2, 2]


def test_a_small_product_without_tensor_cores_is_split_along_k(compiled):
    a, b = sample(40, 768), sample(768, 48)
    product, _ = plan_of(sg.matmul, a, b, target=CUDA_TARGET).calls
    assert product.kernel.anchor.k.extent == 128
    with_tf32 = dataclasses.replace(CUDA_TARGET, allows_tf32=True)
    assert len(plan_of(sg.matmul, a, b, target=with_tf32).calls) == 1
    assert_close(sg.jit(sg.matmul)(a, b), (a.astype(np.float64) @ b).astype(np.float32))


def test_a_bias_that_the_batch_shares_is_stored_once():
    def attend(q, learned, seen):
        bias = sg.where(sg.broadcast_to(seen, (16, 1, 64, 64)), learned.exp().tanh(), -1e9)
        return F.scaled_dot_product_attention(q, q, q, bias)

    arguments = sg.zeros((16, 2, 64, 8)), sg.zeros((2, 64, 64)), sg.zeros((64, 64)) > 0
    assert plan_of(attend, *arguments).arena_bytes <= 2 * 64 * 64 * 4


def test_batch_norms_gradients_take_two_passes_over_the_image():
    def gradients(x, g, scale, shift):
        def loss(x, scale, shift):
            return (F.batch_norm(x, None, None, scale, shift, training=True) * g).sum()

        return sg.grad(loss, (0, 1, 2))(x, scale, shift)

    images, vectors = sg.zeros((8, 16, 28, 28), dtype=sg.bfloat16), sg.zeros(16)
    calls = plan_of(gradients, images, images, vectors, vectors, target=CUDA_TARGET).calls
    size = 8 * 16 * 28 * 28
    assert sum(call.kernel.points >= size for call in calls) == 4  # two are for the statistics
    assert [x.dtype for call in calls for x in call.writes if x.size == size] == [sg.bfloat16]


def test_a_gather_reads_only_its_rows():
    plan = plan_of(
        lambda table, ids: (table * 2)[ids], sg.zeros((10**6, 8)), sample(100, dtype=sg.int64)
    )
    assert [call.kernel.points for call in plan.calls] == [800]


def test_equal_layers_share_their_kernels():
    def layers(x, *weights):
        for weight in weights:
            x = F.log_softmax(x @ weight)  # with a softmax, two layers would be one attention
        return x

    plan = plan_of(layers, *(sample(8, 8) for _ in range(13)))
    assert len(plan.calls) == 24
    assert len({call.kernel for call in plan.calls}) <= 3


def test_a_sum_of_many_inputs_respects_the_limit_on_operands():
    arrays, target = (
        [sample(3, seed=n) for n in range(1000)],
        dataclasses.replace(CUDA_TARGET, max_operands=16),
    )
    assert (
        max(len(call.kernel.operands) for call in plan_of(sum, arrays, target=target).calls) <= 16
    )
    assert_close(sum(map(sg.asarray, arrays)), sum(arrays))


def test_other_numbers_compile_nothing():
    x = sg.asarray(sample(5))
    (x * 2 + 1).numpy()
    before = sg.counters().compiles
    assert_close(x * 3 + 0.5, sample(5) * 3 + 0.5)
    assert sg.counters().compiles == before


def test_a_value_with_a_name_is_computed_once():
    x = sg.asarray(sample(8, 8))
    product = x @ x
    product.sum().numpy()
    before = sg.counters().launches
    assert_close(product, sample(8, 8) @ sample(8, 8))
    assert sg.counters().launches == before


def test_empty_tensors_launch_nothing():
    x, before = sg.asarray(np.zeros((0, 4), np.float32)), sg.counters().launches
    assert (x.exp() @ sg.ones((4, 3))).numpy().shape == (0, 3)
    assert sg.counters().launches == before


def test_the_last_element_past_two_gigabytes(fast_device):
    if fast_device == "reference":
        pytest.skip("NumPy's own indices are not in question")
    x = sg.zeros(2**31 + 8, dtype=sg.uint8)
    x[-1] = 7
    sg.realize(x)
    assert (x[-2:].tolist(), x[sg.asarray([2**31 + 7])].tolist(), x.max().item()) == (
        [0, 7],
        [7],
        7,
    )


def test_the_irs_print_and_are_verified():
    node = node_of(sg.asarray(sample(2, 3)).exp().sum(1))
    assert "float32[2, 1] = reduce(add, axis=1)" in format_graph([node])
    with pytest.raises(VerificationError):
        verify_graph([Node(Reshape(), (node,), (5,), node.dtype, node.device)])
    kernel = plan_of(lambda x: x.exp().sum(1), sample(2, 3)).calls[0].kernel
    assert "$0[(column + row*3)]" in format_kernel(kernel)
    with pytest.raises(VerificationError):
        verify_kernel(dataclasses.replace(kernel, values=kernel.values[::-1]))


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda x: x + x.T, ValueError, r"\(2, 3\) and \(3, 2\) do not broadcast"),
        (lambda x: x @ x, ValueError, "inner sizes 3 and 2 differ"),
        (lambda x: x.reshape(4, -1), ValueError, "cannot be reshaped"),
        (lambda x: x.sum(2), ValueError, "Axis 2 is out of range"),
        (lambda x: x[2], IndexError, "Index 2 is out of range"),
        (lambda x: x + x.to("reference"), RuntimeError, "cannot be mixed"),
        (lambda x: x & x, TypeError, "not float32"),
    ],
)
def test_mistakes_raise_where_they_are_made(mistake, kind, message):
    with pytest.raises(kind, match=message) as raised:
        mistake(sg.zeros((2, 3)))
    assert isinstance(raised.value, sg.SnuggradError)


def test_a_bad_index_is_reported_though_no_value_depends_on_it(device):
    bad, single = sg.asarray([7]), sg.asarray(sample(1, 3))
    single[bad] = 0
    for result in (sg.ones((2, 3))[bad], sg.asarray(sample(1, 3))[bad], single):
        with pytest.raises(IndexError):
            result.numpy()


def test_division_is_correctly_rounded(fast_device):
    bits = np.random.default_rng(0).integers(0, 2**32, (2, 1 << 16), np.uint32)
    a, b = np.concat([bits.view(np.float32), sample(2, 1 << 20)], axis=1)
    a[::7] = np.copysign(0, b[::-7][: len(a[::7])])
    with np.errstate(all="ignore"):
        expected = a / b
    actual, is_number = (sg.asarray(a) / sg.asarray(b)).numpy(), ~np.isnan(expected)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual)[is_number], np.signbit(expected)[is_number])


def test_an_empty_dynamic_axis_writes_nothing(compiled):
    def write(x, cache):
        cache[: x.shape[0]] = x + 1

    cache = sg.asarray(np.full(9, 7, np.float32))
    sg.jit(write, dynamic={"x": {0: sg.Dim("n", max=9)}})(np.zeros(0, np.float32), cache)
    assert cache.tolist() == [7] * 9


def test_padding_whose_zeros_are_also_stored(device):
    def padded(x):
        back = sg.grad(lambda y: (y[:, ::-1] * x).sum())(x)  # an update of zeros, which stores them
        return back, sg.grad(lambda y: (y[:, 3:] * x).sum())(sg.ones((2, 6)))

    x = sample(2, 3)
    assert_close(sg.jit(padded)(sg.asarray(x))[1], np.pad(x, ((0, 0), (3, 0))))
