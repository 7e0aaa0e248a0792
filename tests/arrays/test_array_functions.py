"""The array functions that are built from several primitives, against NumPy."""

import math

import numpy as np
import pytest
from helpers import assert_close, check, sample

import snuggrad as sg

pytestmark = pytest.mark.usefixtures("device")


def with_ties(*shape):
    x = sample(*shape, dtype=sg.int32).astype(np.float32)
    x.ravel()[1:8] = [math.nan, -0.0, math.inf, 0.0, -math.inf, math.nan, -0.0]
    return x


def test_creation(fast_device):
    def make(xp):
        single = {"dtype": xp.float32}
        return (
            xp.eye(3, 5, k=1, **single),
            xp.eye(4, k=-9, dtype=xp.bool),
            xp.linspace(-1, 0.3, 7, **single),
            xp.linspace(2, 3, 4, endpoint=False, **single),
            xp.linspace(2, 3, 1, **single),
            xp.linspace(2, 3, 0, **single),
            *xp.meshgrid(xp.arange(2), xp.arange(3), xp.arange(4)),
            *xp.meshgrid(xp.arange(2), xp.arange(3), indexing="ij"),
        )

    check(make)
    assert sg.linspace(0.1, 0.7, 10, dtype=sg.float64)[-1].item() == 0.7
    assert sg.empty((2, 0)).shape == sg.empty_like(sg.ones((2, 0))).shape == (2, 0)


def test_rearranging(fast_device):
    def rearrange(xp, x):
        return (
            xp.tril(x, k=1),
            xp.triu(x, k=-1),
            xp.moveaxis(x, (0, 2), (-1, 0)),
            xp.roll(x, 7),
            xp.roll(x, (1, -6), axis=(0, 2)),
            xp.roll(x, 1, axis=(1, 2)),
            xp.roll(x[:0], 1, axis=0),
            xp.tile(x, (2, 3)),
            xp.tile(x[0], (2, 1, 0)),
            xp.repeat(x, 2),
            xp.repeat(x, 3, axis=1),
            xp.squeeze(x[:1, :, :1]),
            *xp.unstack(x, axis=1),
            *xp.broadcast_arrays(x[:, :1], x[0]),
        )

    check(rearrange, with_ties(3, 4, 5))


def test_chunk_and_flatten():
    x = sg.asarray(sample(2, 6, 5))
    assert [part.shape[2] for part in sg.chunk(x, 3, -1)] == [2, 2, 1]
    assert_close(sg.chunk(x, 3, 1)[2], sample(2, 6, 5)[:, 4:])
    assert (sg.flatten(x).shape, sg.flatten(x, 1).shape) == ((60,), (2, 30))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(fast_device, mode):
    def pad(xp, x):
        return (
            xp.pad(x, ((0, 2), (11, 9)), mode),
            xp.pad(x[:1], 2, mode),
            xp.pad(x[0], (3, 0), mode),
            xp.pad(x, 1, constant_values=-math.inf),
        )

    check(pad, sample(3, 4))


def test_cumulative_functions(fast_device):
    def run(xp, x, small):
        return (
            xp.cumulative_sum(x, axis=1),
            xp.cumulative_prod(x, axis=0, include_initial=True),
            xp.cumulative_sum(small),
            xp.cumulative_sum(small > 0, include_initial=True),
            xp.cumulative_sum(x[:0], axis=0, include_initial=True),
            xp.diff(x, n=2, prepend=x[:, :1], append=x[:, :2]),
            xp.diff(small > 0),
            xp.diff(x, axis=0, n=7),
            xp.count_nonzero(x > 0, axis=0),
        )

    check(run, sample(5, 37), np.abs(sample(300, dtype=sg.int8)))


@pytest.mark.parametrize("dtype", [sg.float32, sg.bfloat16, sg.int8, sg.uint64, sg.bool], ids=str)
def test_sorting(fast_device, dtype):
    x = with_ties(3, 37) if dtype.is_float else sample(3, 37, dtype=dtype)
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)

    def oracle(x):
        up, down = np.argsort(ranks, 0, stable=True), np.argsort(-ranks, stable=True)
        falling = np.take_along_axis(x, down, 1)
        return up, np.take_along_axis(x, up, 0), down, falling, falling[:, :5], down[:, :5], up[:1]

    def sort(xp, x):
        rising = sg.argsort(x, axis=0), sg.sort(x, axis=0)
        falling = sg.argsort(x, descending=True), sg.sort(x, descending=True)
        return *rising, *falling, *sg.topk(x, 5), sg.topk(x, 1, 0, largest=False).indices

    check(sort, x.astype(dtype.numpy), oracle=oracle)


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(side):
    def search(xp, table, x, order):
        return (
            xp.searchsorted(table, x, side=side),
            xp.searchsorted(table[:0], x, side=side),
            xp.searchsorted(x[0], 2.5, side=side, sorter=order),
        )

    x = with_ties(2, 16)
    check(search, np.sort(with_ties(21)), x, np.argsort(x[0]))


def test_take_along_axis(fast_device):
    def take(xp, x, at):
        return (
            xp.take_along_axis(x, at, axis=1),
            xp.take_along_axis(x, at[:1, :, :1], axis=1),
            xp.take_along_axis(x[:1], at, axis=1),
            xp.take(x, at[0, 0], axis=1),
        )

    check(take, sample(3, 10, 5), sample(3, 4, 5, dtype=sg.int32))


def test_scatter_add_and_index_add():
    def oracle(x, at, values):
        first, second, counts = x.copy(), x.copy(), np.zeros(10, np.int64)
        np.add.at(first, (np.arange(3)[:, None], at), values)
        np.add.at(second, (slice(None), at[0]), values)
        np.add.at(counts, at[1], 1)
        return first, second, counts

    def add(xp, x, at, values):
        counts = sg.scatter_add(sg.zeros(10, dtype=sg.int64), 0, at[1], 1)
        return sg.scatter_add(x, 1, at, values), sg.index_add(x, -1, at[0], values), counts

    check(add, sample(3, 10), sample(3, 25, dtype=sg.int64), sample(3, 25), oracle=oracle)
    total = sg.index_add(sg.zeros(1, dtype=sg.bfloat16), 0, sg.zeros(1024, dtype=sg.int32), 1)
    assert total.item() == 1024


@pytest.mark.parametrize(
    "x", [with_ties(4, 9), sample(50, dtype=sg.uint8), sample(0, 2), np.array(True)], ids=np.shape
)
def test_unique(fast_device, x):
    found = np.unique(x, True, True, True, equal_nan=False)
    ours = sg.unique_all(sg.asarray(x))
    sg.realize(list(ours))
    for actual, expected in zip(ours, found, strict=True):
        assert_close(actual, expected)
    assert ours._fields == np.unique_all(x)._fields
    assert_close(sg.unique_values(sg.asarray(x)), found[0])
    assert_close(sg.unique_counts(sg.asarray(x)).counts, found[3])
    assert_close(sg.unique_inverse(sg.asarray(x)).inverse_indices, found[2])


def test_nonzero_and_repeat():
    def run(xp, x, counts):
        return *xp.nonzero(x), *xp.nonzero(x[0, 0] > 99), xp.repeat(x, counts, axis=1)

    check(run, with_ties(2, 4, 5), np.array([2, 0, 0, 3]))
    check(lambda xp, x: xp.nonzero(x), sample(3, 0))


MASK_KEYS = {
    "whole": lambda m: m,
    "rows": lambda m: m[:, 0, 0],
    "two axes": lambda m: (slice(1, None), m[0]),
    "after an integer": lambda m: (2, slice(None, None, -1), m[0, 0]),
    "with a list": lambda m: ([1], m[0, :, 0]),
    "no axes": lambda m: (Ellipsis, m[0, 0, 0], 1),
    "nothing": lambda m: m != m,
    "a bool": lambda m: (0, False),
    "an empty mask": lambda m: m[:0, 0, 0],
    "a list": lambda m: [True, False, True],
}


@pytest.mark.parametrize("key", MASK_KEYS.values(), ids=MASK_KEYS)
def test_masks(fast_device, key):
    def read_and_write(xp, x, y, mask):
        picked = x[key(mask)]
        x[key(mask)] = picked * 2
        y[key(mask)] = -1
        return picked, x, y

    mask = sample(3, 4, 5, dtype=sg.bool)
    mask[0, 0, 0] = True
    check(read_and_write, sample(3, 4, 5), sample(3, 4, 5), mask)


def random_key(random, shape):
    """Any mix of parts, which need not be valid."""
    parts, axis = [], 0
    while axis < len(shape) and random.random() < 0.85:
        size, ends = shape[axis], [None, None, *range(-6, 7)]
        options = [
            (0, None),
            (0, random.random() < 0.8),
            (int(random.integers(2)), Ellipsis),
            (1, int(random.integers(-size - 1, size + 1))),
            (1, slice(*random.choice(ends, 2), random.choice([None, 2, -1, -3]))),
            (1, slice(None)),
            (
                1,
                random.integers(
                    -size, size, random.choice([1, 2], random.integers(3)) if size else 0
                ),
            ),
            (1, random.random(size) < 0.5),
            (2, random.random(shape[axis : axis + 2]) < 0.5),
        ]
        used, part = options[random.integers(len(options))]
        parts.append(part)
        axis += used
    return tuple(parts)


def test_random_keys_read_write_and_fail_as_in_numpy(fast_device):
    random = np.random.default_rng(0)
    for turn in range(2000 if fast_device == "reference" else 100):
        shape = tuple(random.choice([0, 1, 2, 3, 4, 4, 5], random.integers(5)).tolist())
        array, key = np.array(sample(*shape)), random_key(random, shape)
        own = tuple(sg.asarray(x) if turn % 2 and isinstance(x, np.ndarray) else x for x in key)
        x = sg.asarray(array)
        try:
            expected = np.array(array[key])
        except IndexError:
            with pytest.raises(IndexError):
                x[own].numpy()
            continue
        picked = x[own]
        assert_close(picked, expected)
        del picked
        sizes = [size if random.random() < 0.7 else 1 for size in expected.shape]
        values = np.array(sample(*sizes[random.integers(len(sizes) + 1) :], seed=1))
        array[key], x[own] = values, sg.asarray(values)
        assert_close(x, array)


def test_masks_under_jit(fast_device):
    def fill(xp, x):
        x[x > 1] = 0
        x[:, x[0] < 0] = x[:, :1]
        x[x[:, 1] > 0, 1:] = x[0, 1:]
        return x, x[np.array([True, False, True, True])]

    check(
        lambda xp, x: sg.jit(lambda x: fill(sg, x))(x),
        sample(4, 6),
        oracle=lambda x: fill(np, x.copy()),
    )


@pytest.mark.parametrize(
    "function",
    [lambda x: x[x > 0], sg.nonzero, sg.unique_values, lambda x: sg.repeat(x, x.astype(sg.int8))],
)
def test_sizes_that_depend_on_values_are_refused_under_jit(function):
    with pytest.raises(sg.SnuggradError, match="size of its result depends on values"):
        sg.jit(function)(sg.ones(3))


EINSUMS = [
    ("ij,jk", (3, 4), (4, 5)),
    ("bhqd, bhkd -> bqhk", (2, 3, 4, 5), (2, 3, 6, 5)),
    ("...ij,j...->...i", (2, 1, 3, 4), (4, 5)),
    ("ii", (4, 4)),
    ("iji->ij", (3, 2, 3)),
    ("ba", (2, 3)),
    ("aB", (2, 3)),
    ("i,j->ji", (3,), (4,)),
    ("ij,ij->i", (3, 1), (3, 4)),
    ("ab,cd,bc,->ad", (2, 3), (4, 5), (3, 4), ()),
    ("ij,ij,ik->k", (2, 3), (2, 3), (2, 4)),
    ("ij,jk", (3, 0), (0, 2)),
]


def test_einsum(fast_device):
    for subscripts, *shapes in EINSUMS:
        arrays = [sample(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        assert_close(
            sg.einsum(subscripts, *map(sg.asarray, arrays)), np.einsum(subscripts, *arrays)
        )


def test_einsum_multiplies_in_a_cheap_order(compiled):
    matrix, vector = sg.zeros((512, 512)), sg.zeros(512)
    chain = sg.jit(lambda a, b, v: sg.einsum("ij,jk,k->i", a, b, v))
    assert chain.plan(matrix, matrix.copy(), vector).arena_bytes < 512 * 512


def test_tensordot_and_vecdot(fast_device):
    def products(xp, a, b):
        return (
            xp.tensordot(a, b),
            xp.tensordot(a[0, 0], b[0], axes=0),
            xp.tensordot(a, b, axes=([2, 0], [1, -1])),
            xp.vecdot(a, b[:, :, 0]),
            xp.vecdot(a, b[:, :1, 0], axis=-2),
        )

    check(products, sample(2, 3, 4), sample(3, 4, 2))


DYNAMIC = {
    "running": lambda x: (sg.cumulative_sum(x, axis=0, include_initial=True), sg.diff(x, axis=0)),
    "sorted": lambda x: (sg.sort(x, axis=0, descending=True), *sg.topk(x, 2)),
    "searched": lambda x: sg.searchsorted(sg.sort(x[:, 0]), x, side="right"),
    "moved": lambda x: (sg.roll(x, -2, axis=0), sg.tile(x, (2, 1)), sg.repeat(x, 2, axis=0)),
    "made": lambda x: (sg.tril(x), sg.eye(x.shape[0]), sg.arange(x.shape[0], 0, -2)),
    "multiplied": lambda x: (sg.einsum("ij,kj,kl->il", x, x, x), sg.tensordot(x, x, axes=2)),
    "padded": lambda x: (sg.pad(x, 1), sg.pad(sg.pad(x, 1), ((3, 1), (0, 0)), "reflect")),
    "counted": lambda x: (x.astype(sg.float16) / (x.shape[0] * 70_000), x.var(0, correction=1)),
}


@pytest.mark.parametrize("function", DYNAMIC.values(), ids=DYNAMIC)
def test_dynamic_sizes_give_what_fixed_ones_do(fast_device, function):
    jitted = sg.jit(lambda x: function(x), dynamic={"x": {0: sg.Dim("n", max=9)}})
    for rows in (5, 0, 1, 9):
        with sg.config(device="reference"):
            expected = function(sg.asarray(sample(rows, 3)))
        check(lambda xp, x: jitted(x), sample(rows, 3), oracle=lambda x, known=expected: known)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: x.astype(sg.int8) + n, "does not fit in int8"),
        (lambda x, n: x * (1 / n), "make it a tensor"),
        (lambda x, n: sg.topk(x, n).values, "topk cannot take"),
    ],
)
def test_dynamic_numbers_are_checked(function, message):
    with pytest.raises(sg.SnuggradError, match=message):
        sg.jit(function, dynamic={"n": sg.Dim("n", max=999)})(sg.ones(3), 200)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x[[0, 2]], "Index 2 is out of range"),
        (lambda x: x[x[0] > 0], "does not fit"),
        (lambda x: x[x], "integers or booleans"),
        (lambda x: x[..., ...], "one ellipsis"),
        (lambda x: x.__setitem__(x > 0, sg.ones(5)), "cannot be assigned"),
        (lambda x: sg.take(x, x[0] > 0, axis=1), "must be integers"),
        (lambda x: sg.take_along_axis(x, [0]), "as many axes"),
        (lambda x: sg.take_along_axis(x, [[3]]).numpy(), "out of range"),
        (lambda x: sg.scatter_add(x.astype(sg.int8), 0, [[0]], 0.5), "cannot be added"),
        (lambda x: sg.scatter_add(x, 0, [[0] * 4], 1), "exceeds"),
        (lambda x: sg.repeat(x, [1, -1], axis=0), "not be negative"),
        (lambda x: sg.cumulative_sum(x), "leave out the axis"),
        (lambda x: sg.searchsorted(x, x), "in a vector"),
        (lambda x: sg.roll(x, (1, 2)), "one axis for each shift"),
        (lambda x: sg.pad(x, -1), "negative"),
        (lambda x: sg.pad(x[:0], 1, "edge"), "nothing to pad with"),
        (lambda x: sg.tril(x[0]), "Only matrices"),
        (lambda x: sg.einsum("ij,ij", x), "2 terms, for 1 operands"),
        (lambda x: sg.einsum("ij,jk", x, x), "'j' has the sizes 3 and 2"),
        (lambda x: sg.einsum("ii", x[:1]), "'i' has the sizes 1 and 3"),
        (lambda x: sg.einsum("ij->k", x), "must be in an operand"),
        (lambda x: sg.einsum("i", x), "do not fit"),
        (lambda x: sg.einsum("i.j", x), "letters"),
        (lambda x: sg.tensordot(x, x, axes=1), "differ in size"),
        (lambda x: sg.vecdot(x, x[:, :1]), "equal lengths"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(sg.SnuggradError, match=message):
        call(sg.asarray(np.ones((2, 3), np.float32)))


@pytest.mark.parametrize("dtype", [sg.float16, sg.bfloat16, sg.float32])
def test_the_sign_of_either_zero_is_plus_zero(device, dtype):
    x = sg.asarray([-0.0, 0.0, -2, np.inf, np.nan], dtype=dtype)
    assert str(sg.sign(x).tolist()) == "[0.0, 0.0, -1.0, 1.0, nan]"
