"""Every operation, on every device, against NumPy."""

import math

import numpy as np
import pytest
from helpers import assert_close, check, sample

import snuggrad as sg
from snuggrad.nn import functional as F

pytestmark = pytest.mark.usefixtures("device")

INTEGERS = [sg.int8, sg.int16, sg.int32, sg.int64, sg.uint8, sg.uint16, sg.uint32, sg.uint64]
FLOATS = [sg.float16, sg.bfloat16, sg.float32, sg.float64]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.25, math.inf, -math.inf, math.nan]
UNARY = [
    "abs",
    "negative",
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "floor",
    "ceil",
    "trunc",
    "round",
    "square",
    "isnan",
]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
ARITHMETIC = ["add", "subtract", "multiply", "floor_divide", "remainder", "maximum", "minimum"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"]


def all_pairs(values, dtype):
    return [x.ravel() for x in np.meshgrid(*[np.array(values, dtype.numpy)] * 2)]


def check_each_element(names, dtype, *arrays):
    """In one program, since a kernel for each function would take long to compile."""
    results = [getattr(sg, name)(*map(sg.asarray, arrays)) for name in names]
    sg.realize(results)
    for name, result in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            wide = [x.astype(np.float64) if dtype.is_float else x for x in arrays]
            expected = getattr(np, name)(*wide)
            rounded = expected.astype(dtype.numpy).astype(np.float64)
        if expected.dtype.kind == "f":
            assert result.dtype is dtype
            actual, rtol = (
                result.numpy().astype(np.float64),
                2.0 ** -{2: 7, 4: 21, 8: 49}[dtype.itemsize],
            )
            np.testing.assert_allclose(actual, rounded, rtol, err_msg=name)
        else:
            np.testing.assert_array_equal(result.numpy(), expected, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", [sg.float32, sg.float64], ids=str)
def test_unary_functions(dtype):
    check_each_element(UNARY, dtype, np.concat([SPECIAL, sample(40)]).astype(dtype.numpy))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_binary_functions_of_floats(dtype):
    names = [*ARITHMETIC, *COMPARISONS, "divide", "pow", "atan2", "hypot", "copysign"]
    check_each_element(names, dtype, *all_pairs(SPECIAL, dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_binary_functions_of_integers(dtype):
    values = [dtype.lowest, dtype.highest, 0, 1, 2, 7, 64, *([-1, -2, -7] if dtype.lowest else [])]
    check_each_element([*ARITHMETIC, *COMPARISONS, *BITWISE], dtype, *all_pairs(values, dtype))


def test_boolean_functions():
    names = ["logical_and", "logical_or", "logical_xor", "add", "multiply", "maximum", *COMPARISONS]
    check_each_element(names, sg.bool, *all_pairs([False, True], sg.bool))
    check(
        lambda xp, x, n: (~x, ~n, abs(n), -n), sample(9, dtype=sg.bool), sample(9, dtype=sg.int32)
    )


def test_integer_powers():
    base, exponent = sg.asarray([2, -3, 0, 5, 1, -1, 2]), sg.asarray([40, 5, 0, 1, -4, -3, -1])
    assert (base**exponent).tolist() == [2**40, -243, 1, 5, 1, -1, 0]


def test_erf_and_tanh_at_the_extremes():
    x = np.array([math.inf, -math.inf, math.nan, -0.0, 1e30], np.float32)
    assert_close(sg.erf(sg.asarray(x)), np.array([1, -1, math.nan, 0, 1], np.float32))
    np.testing.assert_array_equal(sg.tanh(sg.asarray(x)), [1, -1, math.nan, 0, 1])


@pytest.mark.parametrize("source", [sg.bool, sg.int8, sg.uint16, sg.int64, *FLOATS], ids=str)
def test_conversions(source):
    x = np.array([0, 1, 2.75, 100, 127, 0.25]).astype(source.numpy)
    check(lambda xp, x: [x.astype(dtype.numpy) for dtype in [sg.bool, *INTEGERS, *FLOATS]], x)


@pytest.mark.parametrize("half", [sg.float16, sg.bfloat16], ids=str)
def test_halves_round_to_nearest_even(half):
    x = np.random.default_rng(0).integers(0, 2**32, 4000, np.uint32)
    x = np.concat([x, x & 0xFFFF8000, x & 0xFFFFF000]).view(np.float32)
    with np.errstate(all="ignore"):
        expected = x.astype(half.numpy).astype(np.float32)
    np.testing.assert_array_equal(sg.asarray(x).astype(half).astype(sg.float32).numpy(), expected)


@pytest.mark.parametrize("half", [sg.float16, sg.bfloat16], ids=str)
def test_fused_halves_round_as_stored_ones_do(half):
    x, y = (sample(500, dtype=half, seed=seed) for seed in (1, 2))
    a, b = sg.asarray(x), sg.asarray(y)
    np.testing.assert_array_equal(((a * b + a) * b).numpy(), (x * y + x) * y)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((7,), 0),
        ((5, 301), 1),
        ((67, 35), 0),
        ((40, 700), 0),
        ((3, 5, 7, 9), (0, 2)),
        ((6, 10), None),
    ],
)
def test_reductions(shape, axis):
    names = ["sum", "max", "min", "mean", "var"]
    check(lambda xp, x: [getattr(xp, name)(x, axis=axis) for name in names], sample(*shape))


def test_reductions_of_other_dtypes():
    check(
        lambda xp, x: (x.sum(axis=1), x.max(axis=1), x.prod(axis=1)), sample(4, 11, dtype=sg.int8)
    )
    check(lambda xp, x: (x.any(axis=0), x.all(axis=0), x.sum(axis=0)), sample(3, 21, dtype=sg.bool))
    check(lambda xp, x: x.std(axis=1, keepdims=True), sample(3, 70, dtype=sg.float64))


@pytest.mark.parametrize(("shape", "axis"), [((3_000_001,), 0), ((70_001, 3), 0)])
def test_long_sums_stay_accurate(shape, axis):
    x = np.abs(sample(*shape))
    check(
        lambda xp, x: x.sum(axis),
        x,
        oracle=lambda x: x.sum(axis, np.float64).astype(np.float32),
        tolerance=2e-6,
    )


def test_argmax_takes_the_first_and_sees_nan():
    x = sample(6, 45, dtype=sg.int32).astype(np.float32)
    x[2, [30, 40]] = np.nan
    check(lambda xp, x: (x.argmax(axis=1), x.argmin(axis=0), x.argmax(), x.max(axis=1)), x)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((37, 53), (53, 29)),
        ((130, 600), (600, 70)),
        ((53,), (53, 29)),
        ((1, 400), (400, 700)),
        ((37, 53), (53,)),
        ((53,), (53,)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((3, 1, 20), (3, 20, 9)),
        ((4, 1), (1, 5)),
    ],
)
def test_matmul(left, right):
    check(lambda xp, a, b: a @ b, sample(*left), sample(*right, seed=1))


def test_matmul_layouts_with_prologues_and_epilogues():
    a, b, bias = sample(45, 33), sample(21, 45), sample(21)
    check(lambda xp, a, b, bias: xp.tanh((a + 1).T @ xp.abs(b).T + bias), a, b, bias)
    check(lambda xp, b, v: b @ v[:, 0] + v[:, 1] @ b.T, b, a)


@pytest.mark.parametrize("dtype", [sg.bfloat16, sg.float16, sg.float64, sg.int32], ids=str)
def test_matmul_dtypes(dtype):
    def exact(a, b):
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype.numpy)

    check(
        lambda xp, a, b: a @ b,
        sample(19, 300, dtype=dtype),
        sample(300, 24, dtype=dtype),
        oracle=exact,
    )


def test_views():
    def views(xp, x):
        turned = xp.permute_dims(x, (2, 0, 1))
        return (
            turned.reshape(-1, 6)[::-2, 1:5] + 1,
            xp.broadcast_to(x[:, None, 2], (4, 3, 5)) * 2,
            xp.flip(x, axis=(0, 2)).swapaxes(0, 1),
            xp.squeeze(xp.expand_dims(x[-1, ..., 9:0:-3], axis=1), axis=1),
        )

    check(views, sample(4, 6, 5))


def test_concat_and_stack():
    def joined(xp, a, b):
        many = xp.concat([a[:, n : n + 1] * n for n in range(9)], axis=1)
        return (
            xp.concat([a, b, a[:, :0]], axis=1).sum(axis=1),
            xp.stack([a[:, :3], b], axis=-1),
            many,
        )

    check(joined, sample(5, 18), sample(5, 3))


KEYS = [
    ([2, 0, -1],),
    (slice(None), [[1, 2], [3, 0]]),
    ([0, 1], slice(1, None, 2), [4, 3]),
    (1, slice(None), [4, 3]),
    (Ellipsis, None, [1, 2], 3),
    (slice(None, None, -2), 2, slice(1, 4)),
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_indexing_and_assignment(key):
    def read_and_write(xp, x):
        before = x[key] * 1
        x[key] = before * 2 + 1
        return before, x

    check(read_and_write, sample(4, 6, 5))


def test_assignment_in_order_and_from_itself():
    def assign(xp, x, y, mask):
        x[[1, 3, 1]] = y[:3]
        y[1:] = y[:-1]
        y[mask] = 0
        return x, y

    check(assign, sample(5, 19), sample(5, 19, seed=1), sample(5, 19, dtype=sg.bool))


def test_creation():
    assert_close(sg.arange(10, 1, -3), np.arange(10, 1, -3))
    assert_close(sg.arange(0, 1, 0.125), np.arange(0, 1, 0.125, dtype=np.float32))
    assert_close(sg.full((2, 3), -7, dtype=sg.int8), np.full((2, 3), -7, np.int8))
    assert_close(sg.asarray([[1.5], [2]]), np.array([[1.5], [2]], np.float32))
    assert_close(sg.asarray(sample(4, 6)[::2, ::-1]), sample(4, 6)[::2, ::-1])


def test_where_and_clip():
    check(lambda xp, x: (xp.where(x > 0, x, -1.5), xp.clip(x, -0.5, x[0])), sample(3, 17))


def test_empty_tensors():
    def empties(xp, x):
        return (
            x + 1,
            x.sum(axis=0),
            x.T @ x,
            x @ x.T,
            xp.concat([x, xp.ones((1, 3), dtype=x.dtype)]),
        )

    check(empties, sample(0, 3))


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(axis):
    check(lambda xp, x: F.softmax(x, axis), sample(37, 150), oracle=lambda x: softmax(x, axis))


def test_layer_norm_and_activations():
    def oracle(x, weight):
        y = (x - x.mean(1, keepdims=True)) / np.sqrt(
            x.var(1, keepdims=True) + 1e-5
        ) * weight + weight
        inner = math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)
        erf = np.vectorize(math.erf, otypes=[np.float32])(y / math.sqrt(2))
        return (
            y / 2 * (1 + np.tanh(inner)),
            y / 2 * (1 + erf),
            y / (1 + np.exp(-y)),
            np.log(softmax(y)),
        )

    def layers(xp, x, weight):
        y = F.layer_norm(x, 100, weight, weight)
        return F.gelu(y, "tanh"), F.gelu(y), F.silu(y), F.log_softmax(y)

    check(layers, sample(9, 100), sample(100), oracle=oracle)


def test_attention_with_grouped_heads_and_masks():
    mask = sample(7, 9, dtype=sg.bool)
    mask[0], mask[1:, 0] = False, True

    def oracle(q, k, v, mask):
        scores = q @ k.repeat(2, 1).mT / 4
        weights = softmax(np.where(mask & np.tri(7, 9, dtype=bool), scores, -np.inf))
        return np.nan_to_num(weights) @ v.repeat(2, 1)

    def attend(xp, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=True, enable_gqa=True)

    check(attend, sample(2, 4, 7, 16), sample(2, 2, 9, 16), sample(2, 2, 9, 5), mask, oracle=oracle)


def test_a_value_computed_twice_is_the_same():
    assert F.softmax(sg.asarray([0.1, 0.7, 0.3]) * 1e12).tolist() == [0, 1, 0]


def test_halves_accumulate_in_float32():
    assert sg.asarray(np.ones(1024), dtype=sg.bfloat16).sum().item() == 1024


@pytest.mark.parametrize("bad", [5, -6, 2**40])
def test_a_bad_index_is_an_error(bad):
    table, ids = sg.asarray(sample(5, 8)), sg.asarray([1, bad])
    fetched = table[ids]
    for _ in range(2):
        with pytest.raises(IndexError):
            fetched.numpy()
    with pytest.raises(IndexError):
        F.embedding(sg.asarray([-1, 0]), table).numpy()
    written = table.copy()
    written[ids] = 0
    with pytest.raises(IndexError):
        written.numpy()
    assert_close(table[sg.asarray([4, 0])], sample(5, 8)[[4, 0]])
