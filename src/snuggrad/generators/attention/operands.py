"""What all attention families share: named operands and results, and online softmax arithmetic.

`fusion/attention.py` says what the names mean.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping

from snuggrad.core.dtypes import bool_, float32, int32
from snuggrad.core.index import Size, Var, ceil_divide, minimum, variables
from snuggrad.core.operators import Op
from snuggrad.fusion.attention import BOUNDS
from snuggrad.fusion.kernel import Attention, Kernel, Load, Product, Ref, Store
from snuggrad.generators.frame import Frame, Point
from snuggrad.graph import dropout
from snuggrad.loops import intrinsics
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.builder import Builder, Operand
from snuggrad.loops.ir import Value

SEEDS = "query_seed", "key_seed"
LOG2_E = math.log2(math.e)
# The initial row maximum. Unlike -inf, it can be subtracted from a masked score.
LOWEST = -float.fromhex("0x1.fffffep127")

_EXP2 = (1, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)  # for |x| <= 1/2
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a float's biased exponent in the low bits


def stores_by_part(kernel: Kernel) -> dict[str, Store]:
    products = ((kernel.values[kernel.needed_by(store.value)[0]], store) for store in kernel.stores)
    return {product.part: store for product, store in products if isinstance(product, Product)}


def is_backward(kernel: Kernel) -> bool:
    return "gradient" in dict(kernel.anchor_as(Attention).operands)


def is_whole(kernel: Kernel) -> bool:
    """Whether it is attention whose keys are not split."""
    anchor = kernel.anchor
    return isinstance(anchor, Attention) and (anchor.split.extent == 1 or is_backward(kernel))


def at_least(size: Size, least: Size) -> Size:
    return -minimum(-size, -least)


class Parts:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.code, self.kernel = frame, frame.code, frame.kernel
        self.anchor = frame.kernel.anchor_as(Attention)
        self.refs: dict[str, Ref] = dict(self.anchor.operands)
        self.stores, self.is_bounded = stores_by_part(frame.kernel), "stop" in self.refs

    def row_axis(self, name: str) -> Var:
        return self.anchor.key if name in ("key", "value") else self.anchor.query

    def at(
        self, axes: Mapping[Var, Size], page: Point | None = None, room: Size | None = None
    ) -> Point:
        """A point, perhaps on a `page`. Where `room` is negative, its key is past the end."""
        point = page.moved(axes) if page else self.frame.at(axes)
        if room is not None:
            point.guards[self.anchor.key] = room
        return point

    def features(
        self,
        name: str,
        batch: Size,
        row: Size,
        feature: Size,
        page: Point | None = None,
        room: Size | None = None,
    ) -> Value:
        """Elements of a matrix in float32. Past its last row or feature, they are zero."""
        anchor, axis = self.anchor, self.row_axis(name)
        point = self.at({anchor.batch: batch, axis: row, anchor.feature: feature}, page, room)
        source = self.kernel.values[self.kernel.unchecked(self.refs[name])]
        value = self.code.convert(point.value(self.refs[name]), float32)
        for edge in (axis, anchor.feature):
            if not (isinstance(source, Load) and edge in variables(source.offset)):  # zero already
                value = self.code.select(point.is_inside(edge), value, 0)
        return value

    def at_scores(self, name: str, batch: Size, query: Size, key: Size = 0) -> Value:
        """A seed or a bound, or in float32 the bias or a statistic. Undefined past an end."""
        anchor = self.anchor
        point = self.frame.at({anchor.batch: batch, anchor.query: query, anchor.key: key})
        value = point.value(self.refs[name])
        if name == "bias" and value.dtype is bool_:
            return self.code.select(value, self.code.literal(0, float32), -math.inf)
        return value if name in (*SEEDS, *BOUNDS) else self.code.convert(value, float32)

    def is_kept(self, query_seed: Value, key_seed: Value) -> Value:
        """Dropout's mask, as `graph/dropout.py` defines it."""
        code = self.code
        hashes = code.multiply(code.apply(Op.XOR, query_seed, key_seed), dropout.MULTIPLIER)
        return code.apply(Op.LESS_EQUAL, dropout.threshold_of(self.anchor.dropout), hashes)

    def rescaled(self, x: Value) -> Value:
        """Times dropout's factor. Weights go without it, and the sums over them get it."""
        p = self.anchor.dropout
        return self.code.multiply(x, dropout.scale_of(p)) if p else x

    def capped(self, scores: Value) -> Value:
        """Soft-capping, if there is any, of scores that are scaled already."""
        if not (cap := self.anchor.softcap):
            return scores
        code = self.code
        return code.multiply(compute(code, Op.TANH, code.multiply(scores, 1 / cap)), cap)

    def cap_slope(self, capped: Value) -> Value:
        """The derivative of soft-capping, from its result."""
        code = self.code
        return code.multiply_add(code.multiply(capped, -(self.anchor.softcap**-2)), capped, 1)

    def masked(self, products: Value, batch: Size, query: Size, key: Size) -> Value:
        """Zero where the mask, if there is one, is false."""
        if "mask" not in self.refs:
            return products
        return zero_unless(self.code, self.at_scores("mask", batch, query, key), products)

    def inverse_sum(self, sums: Value) -> Value:
        """What turns weights into a softmax. A fully masked row has a sum of zero."""
        code = self.code
        if not self.anchor.zeroes_masked_rows:
            return code.apply(Op.DIVIDE, 1, sums)
        return code.select(code.equal(sums, 0), 0, code.apply(Op.DIVIDE, 1, sums))

    def sees(self, query: Size, key: Size) -> list[Size]:
        """The condition of the causal mask, if there is one."""
        return [] if self.anchor.diagonal is None else [query + self.anchor.diagonal - key]

    def keys_seen(self, last_query: Size) -> Size:
        """How many keys the queries up to `last_query` attend to. It may be negative."""
        keys, diagonal = self.anchor.key.extent, self.anchor.diagonal
        return keys if diagonal is None else minimum(keys, last_query + diagonal + 1)

    def store(
        self,
        part: str,
        value: Value,
        batch: Size,
        row: Size,
        feature: Size = 0,
        split: Size = 0,
        only_if: Iterable[Size] = (),
    ) -> None:
        """Does nothing if the kernel has no such part."""
        if store := self.stores.get(part):
            anchor, product = self.anchor, self.kernel.needed_by(store.value)[0]
            axes = {anchor.batch: batch, self.row_axis(part): row, anchor.feature: feature}
            self.frame.at(axes | {anchor.split: split}, {product: value}).store([store], only_if)

    @contextlib.contextmanager
    def heads_summed_in(self, owner: Size) -> Iterator[Size]:
        """A loop over the heads that add to one matrix of the bias's gradient.

        All owners take the same steps, and at least one, so the last head may lie past the end.
        """
        heads, owners = self.anchor.batch.extent, self.anchor.split.extent
        steps = 1 if heads == owners else at_least(ceil_divide(heads, owners), 1)
        with self.code.loop(steps) as step:
            yield step * owners + owner

    def store_bias(
        self, gradient: Value, owner: Size, query: Size, key: Size, only_if: Iterable[Size] = ()
    ) -> None:
        anchor, store = self.anchor, self.stores["bias"]
        axes = {anchor.split: owner, anchor.query: query, anchor.key: key}
        self.frame.at(axes, {self.kernel.needed_by(store.value)[0]: gradient}).store(
            [store], only_if
        )


def zero_unless(code: Builder, mask: Value, x: Value) -> Value:
    """The mask holds zeros and ones. A product with it would keep a NaN."""
    return code.select(code.equal(mask, 0), 0, x)


def larger(code: Builder, a: Value, b: Value) -> Value:
    """The maximum. It may drop a NaN, which still reaches the result through its own weight."""
    if code.target.capabilities.has_math_intrinsics:
        lanes = max(a.lanes, b.lanes)
        return intrinsics.fmax(code, code.splat(a, lanes), code.splat(b, lanes))
    return code.select(code.less(a, b), b, a)


def weight(code: Builder, score: Value, row_max: Operand) -> Value:
    """`exp(score - row_max)`, for a score no larger than that. Subnormals are flushed to zero."""
    x = code.subtract(score, row_max)
    if code.target.capabilities.has_math_intrinsics:
        return intrinsics.exp2(code, code.multiply(x, LOG2_E))
    if not code.target.capabilities.has_native_vectors:
        return code.apply(Op.EXP, x)
    x = code.select(code.less(x, -88.0), -88.0, x)  # whose power of two has the bits of zero
    rounded = code.multiply_add(x, LOG2_E, _ROUNDER)
    rest = code.multiply_add(x, LOG2_E, code.subtract(_ROUNDER, rounded))
    power = code.literal(_EXP2[-1], float32, x.lanes)
    for coefficient in reversed(_EXP2[:-1]):
        power = code.multiply_add(power, rest, coefficient)
    whole = code.apply(Op.SHIFT_LEFT, code.reinterpret(rounded, int32), 23)
    return code.multiply(power, code.reinterpret(whole, float32))
