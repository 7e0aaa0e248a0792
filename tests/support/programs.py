"""Random programs of views, broadcasts, reductions and writes on odd sizes."""

import random

from helpers import sample

import snuggrad as sg

SIZES = [1, 2, 3, 5, 8, 17, 33]
MAX_ELEMENTS = 20_000


def random_inputs(seed):
    """Small integers, so that every order of summation gives the same bits."""
    rng = random.Random(seed)
    shapes = [[rng.choice(SIZES) for _ in range(rng.randint(1, 3))] for _ in range(2)]
    return [sample(*shape, dtype=sg.int32, seed=seed % 1000) for shape in shapes]


def random_program(seed, *inputs, steps=10, more=()):
    """The same seed and shapes give the same program. It may write to its inputs."""
    rng, values = random.Random(seed), list(inputs)
    for _ in range(steps):
        x = rng.choice(values[-3:] if rng.random() < 0.7 else values)
        y = rng.choice([*STEPS, *more])(rng, x if x.ndim else x[None], values)
        if y.size <= MAX_ELEMENTS:
            values.append(y)
    return [values[-1], rng.choice(values), rng.choice(values)]


def _like(rng, shape, values):
    """Some earlier value, cut or repeated to broadcast with `shape`."""
    other = rng.choice(values)
    if other.shape == shape:
        return other
    shape = [size if rng.random() < 0.7 else 1 for size in shape]
    count = sg.zeros(shape).size
    flat = other.reshape(-1)
    repeated = sg.broadcast_to(flat, (count // flat.size + 1, flat.size)).reshape(-1)
    return repeated[:count].reshape(shape)


def _key(rng, x):
    def part(size):
        start = rng.randrange(size)
        return rng.choice([slice(None), start, slice(start, None, rng.choice([1, 2, -1, -3]))])

    return tuple(part(size) for size in x.shape)


def _combine(rng, x, values):
    function = rng.choice([sg.add, sg.subtract, sg.multiply, sg.maximum, sg.remainder])
    return function(x, _like(rng, x.shape, values))


def _reshape(rng, x, values):
    divisors = [n for n in range(1, 40) if x.size % n == 0]
    return x.reshape(rng.choice([(rng.choice(divisors), -1), (-1, rng.choice(divisors)), (-1,)]))


def _reduce(rng, x, values):
    axes = rng.sample(range(x.ndim), rng.randint(1, x.ndim))
    return rng.choice([sg.sum, sg.max, sg.min])(x, axes, keepdims=rng.random() < 0.5).astype(
        sg.int32
    )


def _normalise(rng, x, values):
    return x - x.max(rng.randrange(x.ndim), keepdims=True)


def _matmul(rng, x, values):
    shape = x.shape[-1], rng.choice(SIZES)
    return x @ sg.broadcast_to(_like(rng, shape, values), shape)


def _multiply_and_sum(rng, x, values):
    rows = x.reshape(-1, x.shape[-1])[:20]
    return (rows[:, None] * rows[None, ::-1]).sum(2, dtype=sg.int32)


def _concat(rng, x, values):
    other = sg.broadcast_to(_like(rng, x.shape, values), x.shape)
    return sg.concat([x, other, x][: rng.randint(2, 3)], rng.randrange(x.ndim))


def _gather(rng, x, values):
    axis = rng.randrange(x.ndim)
    return sg.take(x, _like(rng, (rng.choice(SIZES),), values) % x.shape[axis], axis)


def _assign(rng, x, values):
    x = x if rng.random() < 0.5 and x._base is None else x.copy()
    key = _key(rng, x) if rng.random() < 0.7 else _like(rng, (3,), values) % x.shape[0]
    x[key] = _like(rng, x[key].shape, values)
    return x.copy()


def _add_in_place(rng, x, values):
    x += _like(rng, x.shape, values)
    return x.copy()


STEPS = [
    *[_combine] * 3,
    lambda rng, x, values: x.permute(rng.sample(range(x.ndim), x.ndim)),
    lambda rng, x, values: x[_key(rng, x)],
    lambda rng, x, values: sg.where(x > 0, x + 3, sg.arange(x.shape[-1], dtype=sg.int32)),
    _reshape,
    _reduce,
    _normalise,
    _matmul,
    _multiply_and_sum,
    _concat,
    _gather,
    _assign,
    _add_in_place,
]


class Unrolled:
    """Control flow in Python, as the oracle of that in the graph."""

    @staticmethod
    def scan(f, carry, xs, reverse):
        ys = {}
        for t in range(len(xs))[:: -1 if reverse else 1]:
            carry, ys[t] = f(carry, xs[t])
        return carry, sg.stack([ys[t] for t in sorted(ys)])

    @staticmethod
    def while_loop(test, body, value):
        while test(value):
            value = body(value)
        return value

    @staticmethod
    def cond(predicate, if_true, if_false, *operands):
        return (if_true if predicate else if_false)(*operands)


def region_steps(control, depth=2):
    """For `more`: loops and branches of `control`, whose bodies are random programs themselves."""

    def body_of(rng, outside):
        seed, more = rng.random(), region_steps(control, depth - 1) if depth > 1 else ()

        def body(*given):
            """Like each of `given`. It may also write to the tensor from outside."""
            results = random_program(seed, outside, *(x.copy() for x in given), steps=3, more=more)
            own = random.Random(seed)
            return [sg.broadcast_to(_like(own, x.shape, results), x.shape).copy() for x in given]

        return body

    def scan(rng, x, values):
        body = body_of(rng, outside := rng.choice(values).copy())

        def step(carry, row):
            *carry, y = body(*carry, row)
            return carry, y

        start = [rng.choice(values), rng.choice(values)]
        last, ys = control.scan(step, start, x[:3], reverse=rng.random() < 0.5)
        values += [outside, *last]
        return ys

    def while_loop(rng, x, values):
        body, count = body_of(rng, outside := rng.choice(values).copy()), x.max() % 4
        start = [sg.zeros((), dtype=sg.int32), x, x]
        last = control.while_loop(
            lambda v: v[0] < count, lambda v: [v[0] + 1, *body(*v[:0:-1])], start
        )
        values += [outside, last[1].copy()]
        return last[2].copy()

    def cond(rng, x, values):
        values.append(outside := rng.choice(values).copy())
        return control.cond(x.min() % 2, body_of(rng, outside), body_of(rng, outside), x)[0]

    return [scan, scan, while_loop, cond]


def random_dynamic_program(seed, x, count):
    """On a matrix of any number of rows and five columns, and on an integer up to four."""
    rng, values = random.Random(seed), [x]
    for _ in range(5):
        step = rng.choice(DYNAMIC_STEPS)
        values.append(step(rng.choice(values[-2:]), rng.choice(values), count))
    return [values[-1].T @ values[-1], values[-1], rng.choice(values).sum(0, dtype=sg.int32)]


def _overwrite(x, y, count):
    x = x.copy()
    x[:, count] = x[::-1, 4 - count] + y.sum(dtype=sg.int32)
    return x


DYNAMIC_STEPS = [
    _overwrite,
    lambda x, y, count: sg.scan(lambda c, row: (c * 3 + row, c), y.sum(0, dtype=sg.int32), x)[1],
    lambda x, y, count: sg.scan(lambda c, _: (c[::-1] + count, None), x, length=count)[0],
    lambda x, y, count: sg.concat([x, y]),
    lambda x, y, count: sg.concat([x[:, count:], x[:, :count]], axis=1),
    lambda x, y, count: x.T.reshape(-1, 5) + count,
    lambda x, y, count: x[1:] - x[:-1],
    lambda x, y, count: x[::2] * x.shape[0],
    lambda x, y, count: x[x.shape[0] // 2 :][::-1],
    lambda x, y, count: (x @ y.T) @ y,
    lambda x, y, count: x[:, :count] @ (y.T @ y)[:count],
    lambda x, y, count: x - y.sum(0, dtype=sg.int32),
    lambda x, y, count: sg.stack([x, x + 1], axis=1).reshape(-1, 5),
    lambda x, y, count: x[sg.arange(x.shape[0])[::-1]],
    lambda x, y, count: x * sg.arange(x.shape[0], dtype=sg.int32)[:, None],
]
