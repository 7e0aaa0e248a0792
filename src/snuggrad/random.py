"""Counter-based random numbers (Threefry). Each is a pure function of the seed and a counter.

So a draw fuses like any other operation. It reserves its counters when it is created, whenever it
is later computed. Each device has its own counter, and after the same calls all devices give the
same bits.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from snuggrad.core.dtypes import SIGNED, DType, as_dtype, float32, float64, int64, uint32, uint64
from snuggrad.core.errors import CaptureError, DTypeError, InputError
from snuggrad.core.forks import at_fork, fork_safe_lock
from snuggrad.core.index import Size
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, product
from snuggrad.frontend.base.context import active, switched
from snuggrad.frontend.base.handle import Handle, node_of, point_at, wrap
from snuggrad.frontend.base.mapping import MappedScope, innermost_vmap
from snuggrad.frontend.base.operands import apply, filled, tensor_node
from snuggrad.frontend.base.sizes import ShapeLike, SizeLike, as_axis, as_shape, shown
from snuggrad.frontend.base.transaction import atomic, on_rollback
from snuggrad.frontend.ops import gather_scatter, reductions
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph import build
from snuggrad.graph.node import Constant, Elementwise, Node, Scalar
from snuggrad.runtime.registry import get_device

__all__ = [
    "categorical",
    "get_state",
    "normal",
    "permutation",
    "randint",
    "seed",
    "set_state",
    "uniform",
]

_PERIOD = 1 << 64


@dataclass(frozen=True)
class Stream:
    """A key and a counter. Both are updated in place, so captured programs see changes."""

    key: Tensor
    counter: Tensor


def _fresh_seed() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


_lock = fork_safe_lock()
_streams: dict[str, Stream] = {}
_chosen: ContextVar[Stream | None] = ContextVar("stream", default=None)
_seed = _fresh_seed()
_is_seeded = False
_starts: dict[str, int] = {}  # the counters from `set_state`, for devices that have yet to draw


def seed(seed: int) -> None:
    """Reseed every device. Without a call, each process has a seed of its own."""
    set_state({"seed": seed, "counters": {}})


@atomic
def get_state() -> dict[str, Any]:
    """The seed and each device's counter, as plain integers that `sg.save` can store."""
    _refuse_capture()
    with _lock:
        counters = {
            name: _value(stream.counter) for name, stream in _streams.items() if name != "meta"
        }
        return {"seed": _seed, "counters": {k: n for k, n in (_starts | counters).items() if n}}


@atomic
def set_state(state: Mapping[str, Any]) -> None:
    """Restore the state that `get_state` returned. Functions under `jit` follow too."""
    global _seed, _starts, _is_seeded
    _refuse_capture()
    try:
        key, counters = state["seed"], dict(state["counters"])
    except (KeyError, TypeError, ValueError, IndexError):
        raise InputError("set_state takes the dict that get_state gave.") from None
    with _lock:
        before = {"_seed": _seed, "_starts": _starts, "_is_seeded": _is_seeded}
        on_rollback(functools.partial(globals().update, before))
        _seed, _starts = _word(key, "seed"), {k: _word(n, "counter") for k, n in counters.items()}
        _is_seeded = True
        for name, stream in _streams.items():
            point_at(stream.key, _number(_seed, name))
            point_at(stream.counter, _number(_starts.get(name, 0), name))


def uniform(
    shape: ShapeLike = (),
    low: float = 0.0,
    high: float = 1.0,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Uniformly distributed in `[low, high)`."""
    dtype = _float_dtype("uniform", dtype)
    wide = dtype.computed_as
    if not 0 <= high - low < math.inf:
        raise InputError(f"uniform needs finite bounds with low <= high, not {low} and {high}.")
    result = _fraction(_bits(as_shape(shape), device), wide)
    if (low, high, dtype) == (0, 1, wide):
        return wrap(result)
    result = build.cast(_stretched(result, high - low, low), dtype)
    first, end = (filled(x, result.shape, dtype, result.device) for x in (low, high))
    return wrap(apply(Op.WHERE, apply(Op.LESS, result, end), result, first))  # if rounded up


def normal(
    shape: ShapeLike = (),
    mean: float = 0.0,
    std: float = 1.0,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Normally distributed. Devices agree to within the rounding of `log` and `cos`."""
    dtype, sizes = _float_dtype("normal", dtype), as_shape(shape)
    if not std >= 0:
        raise InputError(f"normal needs std >= 0, not {std}.")
    bits = _bits(sizes, device)
    if dtype is float64:
        height = apply(Op.SUBTRACT, 1, _fraction(bits, float64))
        turn = _fraction(_bits(sizes, device), float64)
    else:
        height, turn = _positive_fraction(bits), _fraction(bits, float32)
    # The Box-Muller transform, which needs no rejection and so no loop.
    radius = apply(Op.SQRT, apply(Op.MULTIPLY, apply(Op.LOG, height), -2))
    result = apply(Op.MULTIPLY, radius, apply(Op.COS, apply(Op.MULTIPLY, turn, math.tau)))
    return wrap(
        build.cast(result if (mean, std) == (0, 1) else _stretched(result, std, mean), dtype)
    )


def randint(
    low: int,
    high: int,
    shape: ShapeLike = (),
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Integers in `[low, high)`: 64 random bits, modulo the difference."""
    dtype, low, high = as_dtype(dtype or int64), operator.index(low), operator.index(high)
    if not dtype.is_integer:
        raise DTypeError(f"randint makes integers, not {dtype}.")
    if not dtype.lowest <= low < high <= dtype.highest + 1:
        raise InputError(f"randint needs low < high, both within {dtype}, not {low} and {high}.")
    bits = _bits(as_shape(shape), device)
    span, first = (filled(x % _PERIOD, bits.shape, uint64, bits.device) for x in (high - low, low))
    offset = bits if high - low == _PERIOD else apply(Op.REMAINDER, bits, span)
    return wrap(build.cast(apply(Op.ADD, offset, first), dtype))


def categorical(logits: Tensor, axis: int = -1) -> Tensor:
    """A position along `axis`, drawn with the probabilities `softmax(logits, axis)`.

    Where those are NaN, the position is in range and has no meaning.
    """
    node = tensor_node(logits)
    if not node.dtype.is_float:
        raise DTypeError(f"categorical takes float logits, not {node.dtype}.")
    axis, wide = as_axis(axis, len(node.shape)), node.dtype.computed_as
    # The Gumbel-max trick: each position draws an exponential waiting time, and the first wins.
    # Rare positions win by very short waits, so those must be the finely spaced ones.
    fraction = apply(Op.MINIMUM, _positive_fraction(_bits(node.shape, node.device)), 1 - 2**-24)
    wait = apply(Op.NEGATIVE, apply(Op.LOG1P, apply(Op.NEGATIVE, fraction)))
    node = build.cast(node, wide)
    if 0 not in node.shape:  # large logits would round the noise away
        node = apply(Op.SUBTRACT, node, build.reduce(Op.MAXIMUM, node, [axis]))
    scores = apply(Op.SUBTRACT, node, build.cast(apply(Op.LOG, wait), wide))
    return reductions.argmax(wrap(scores), axis)


def permutation(x: SizeLike | Tensor, /, axis: int = 0, *, device: str | None = None) -> Tensor:
    """The integers below `x` in a random order or, for a tensor, its slices along `axis`."""
    if not isinstance(x, Handle):
        return wrap(build.argsort(_bits(as_shape([x]), device), 0))
    order = permutation(x.shape[as_axis(axis, x.ndim)], device=device or x.device)
    return gather_scatter.take(x, order, axis=axis)


def dropout_seeds(shape: Shape, device: str) -> tuple[Node, Node]:
    """For a mask of this shape, a word for each row and a word for each column, from one draw."""
    rows, columns = product(shape[:-1]), product(shape[-1:])
    words = build.cast(_bits((columns + rows,), device), uint32)
    return (
        build.reshape(build.narrow(words, 0, columns, rows), (*shape[:-1], 1)[: len(shape)]),
        build.reshape(build.narrow(words, 0, 0, columns), (1, columns)[2 - min(len(shape), 2) :]),
    )


def _bits(shape: Shape, device: str | None) -> Node:
    """64 random bits in each element, from counters that no other draw gets."""
    name = get_device(device).name
    with get_device(name).lock, _lock:  # a replay on another thread moves the counter too
        return _drawn(_chosen.get() or _streams.get(name) or _open(name), shape)


def _drawn(stream: Stream, shape: Shape) -> Node:
    if scope := innermost_vmap():
        stream = scope.streams.get(id(stream)) or _split(stream, scope)
    key, first, count = node_of(stream.key), node_of(stream.counter), product(shape)
    point_at(stream.counter, _advanced(first, count))
    offsets = build.reshape(build.cast(build.arange(count, key.device), uint64), shape)
    return apply(Op.THREEFRY, key, apply(Op.ADD, offsets, first))


def _split(stream: Stream, scope: MappedScope) -> Stream:
    """Under `vmap`, each example has a stream of its own, whose key is drawn from `stream`."""
    with switched(capture=scope.around):
        keys = _drawn(stream, (scope.size,))
    with switched(capture=scope):
        own = Stream(wrap(scope.example(keys)), wrap(filled(0, (), uint64, keys.device)))
    scope.streams[id(stream)] = own
    return own


def new_stream(key: int, counter: int = 0, device: str | None = None) -> Stream:
    with switched(capture=None):  # the state outlives a capture that starts it
        return Stream(*(wrap(_number(x, get_device(device).name)) for x in (key, counter)))


@contextlib.contextmanager
def drawing_from(stream: Stream | None) -> Iterator[None]:
    """Draws inside it take their counters from `stream`, and leave the device's alone."""
    token = _chosen.set(stream)
    try:
        yield
    finally:
        _chosen.reset(token)


def _open(name: str) -> Stream:
    return _streams.setdefault(name, new_stream(_seed, _starts.get(name, 0), name))


def _advanced(counter: Node, count: Size) -> Node:
    """Fold constant increments, or else each draw would compile a longer chain of additions."""
    base: Node | None = counter
    if isinstance(count, int):
        if isinstance(counter.op, Scalar):
            base, count = None, int(counter.op.value) + count
        elif counter.op == Elementwise(Op.ADD):
            match counter.inputs[1].op:
                case Scalar(taken) | Constant(taken):
                    base, count = counter.inputs[0], int(taken) + count
        count %= _PERIOD
    step = filled(shown(count), (), uint64, counter.device)
    return step if base is None else apply(Op.ADD, base, step)


def _fraction(bits: Node, dtype: DType) -> Node:
    """The high bits, as evenly spaced numbers in `[0, 1)`."""
    digits, holder = dtype.digits, SIGNED[dtype.itemsize]
    whole = build.cast(apply(Op.SHIFT_RIGHT, bits, 64 - digits), holder)
    return apply(Op.MULTIPLY, build.cast(whole, dtype), 2.0**-digits)


def _positive_fraction(bits: Node) -> Node:
    """The low 32 bits, as a float32 in `(0, 1]`."""
    whole = build.cast(build.cast(bits, uint32), float32)
    return apply(Op.MULTIPLY, apply(Op.ADD, whole, 0.5), 2.0**-32)


def _stretched(x: Node, scale: float, shift: float) -> Node:
    factor, offset = (filled(number, x.shape, x.dtype, x.device) for number in (scale, shift))
    return apply(Op.ADD, apply(Op.MULTIPLY, x, factor), offset)


def _float_dtype(name: str, dtype: DType | None) -> DType:
    dtype = as_dtype(dtype or float32)
    if not dtype.is_float:
        raise DTypeError(f"{name} makes floats, not {dtype}. For integers, use randint.")
    return dtype


def _number(value: int, device: str) -> Node:
    return Node(Scalar(value), (), (), uint64, device)


def _value(counter: Tensor) -> int:
    op = node_of(counter).op
    return int(op.value if isinstance(op, Scalar) else counter)


def _word(value: Any, name: str) -> int:
    if not (hasattr(value, "__index__") and 0 <= operator.index(value) < _PERIOD):
        raise InputError(f"A {name} must be an integer from 0 to 2**64 - 1, not {value!r}.")
    return operator.index(value)


def _reseed_child() -> None:
    """Or all forked workers would draw the same numbers. A seed that the user chose stays."""
    global _seed
    if not _is_seeded:
        _seed = _fresh_seed()
        with switched(capture=None):
            for name, stream in _streams.items():
                point_at(stream.key, _number(_seed, name))


at_fork(after_in_child=_reseed_child)


def _refuse_capture() -> None:
    if active.capture:
        raise CaptureError(
            "The random state cannot be set or read inside jit, since a replay does not run "
            "Python. Do it before the call: the function follows it."
        )
