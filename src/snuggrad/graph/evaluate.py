"""What each operation means, in NumPy. This is the `reference` device and the constant folder."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core import index
from snuggrad.core.dtypes import DType, float32
from snuggrad.core.errors import IndexingError
from snuggrad.core.index import Var
from snuggrad.core.operators import C_FUNCTIONS, Op, identity
from snuggrad.core.shapes import Shape
from snuggrad.core.threefry import threefry
from snuggrad.graph import dropout
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node

Array = NDArray[Any]


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    # A negative exponent gives a fraction, which truncates to zero unless the base is 1 or -1.
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


_SPELLED_OTHERWISE: dict[Op, Callable[..., Any]] = {
    Op.NOT: np.invert,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHIFT_LEFT: np.left_shift,
    Op.SHIFT_RIGHT: np.right_shift,
    Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Op.POW: _power,
    Op.THREEFRY: threefry,
}


def _function(op: Op) -> Any:
    return _SPELLED_OTHERWISE.get(op) or getattr(np, op.value)


def _widened(array: Array, dtype: DType) -> Array:
    return array.astype(np.float64) if dtype.is_float else array


def _converted(array: Array, dtype: DType) -> Array:
    return (array.astype(float32.numpy) if dtype.is_half else array).astype(dtype.numpy)


def evaluate_node(node: Node, inputs: Sequence[Array], sizes: Mapping[Var, int]) -> Array:
    """The value of `node`, given those of its inputs and of the symbols."""
    shape = _concrete(node.shape, sizes)
    with np.errstate(all="ignore"):
        result = np.asarray(_compute(node, inputs, shape, sizes))
        if result.dtype != node.dtype.numpy:
            result = _converted(result, node.dtype)
    return np.broadcast_to(result, shape)


def _compute(
    node: Node, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Mapping[Var, int]
) -> Any:
    dtype = node.dtype
    match node.op:
        case ops.Constant(bits):
            return np.array(dtype.decode(bits), dtype.numpy)
        case ops.Arange(start):
            return np.arange(shape[0]) + index.evaluate(start, sizes)
        case ops.Elementwise(op):
            operand = node.inputs[-1].dtype
            if op in C_FUNCTIONS:
                inputs = [_widened(x, operand) for x in inputs]
            elif operand.is_half:
                inputs = [x.astype(np.float32) for x in inputs]
            return _function(op)(*inputs)
        case ops.Cast() | ops.Broadcast():
            return inputs[0]
        case ops.Bitcast():
            return inputs[0].view(dtype.numpy)
        case ops.Reshape():
            return inputs[0].reshape(shape)
        case ops.Permute(axes):
            return inputs[0].transpose(axes)
        case ops.Slice(starts, steps):
            return inputs[0][_grid(_concrete(starts, sizes), steps, shape)]
        case ops.Concat(axis):
            return np.concatenate(inputs, axis)
        case ops.Gather():
            return inputs[0][_checked(inputs[1:], inputs[0].shape)]
        case ops.Update(starts, steps):
            result = inputs[0].copy()
            result[_grid(_concrete(starts, sizes), steps, inputs[1].shape)] = inputs[1]
            return result
        case ops.Scatter(op):
            result, where = inputs[0].copy(), _checked(inputs[2:], shape)
            if op is Op.COPY:
                result[where] = inputs[1]
            else:
                _function(op).at(result, where, inputs[1])
            return result
        case ops.Reduce(op, axis):
            wide = _widened(inputs[0], dtype)
            return _function(op).reduce(
                wide, axis, wide.dtype, keepdims=True, initial=identity(op, dtype)
            )
        case ops.Scan(op, axis):
            wide = _widened(inputs[0], dtype)
            return _function(op).accumulate(wide, axis, wide.dtype)
        case ops.Sort(axis):
            return np.argsort(_widened(inputs[0], node.inputs[0].dtype), axis, kind="stable")
        case ops.Draw():
            rows = zip(*(_widened(x, float32) for x in inputs[:2]), strict=True)
            return np.array([_draw(scores, *settings) for scores, settings in rows], np.int64)
        case ops.Windows(axis, step, dilation):
            return np.take(inputs[0], _window_places(shape[axis:], step, dilation), axis)
        case ops.Fold(axis, step, dilation):
            wide = _widened(inputs[0], dtype)
            places, result = (
                _window_places(wide.shape[axis:], step, dilation),
                np.zeros(shape, wide.dtype),
            )
            key: Any = (*[slice(None)] * axis, places)
            np.add.at(result, key, wide)
            return result
        case ops.Conv() | ops.ConvImage() | ops.ConvWeights():
            return _convolution(node.op, *(_widened(x, dtype) for x in inputs), shape=shape)
        case ops.Contract():
            return _widened(inputs[0], dtype) @ _widened(inputs[1], dtype)
        case ops.Attention() as attention:
            return _attention(inputs, dtype, attention, sizes)[0]
        case ops.AttentionGradient(attention, operand):
            gradient = _widened(inputs[1], dtype)
            by_head = _attention(inputs[2:], dtype, attention, sizes, gradient)[1 + operand]
            return by_head.reshape(*shape[:2], by_head.shape[1] // shape[1], *shape[2:]).sum(2)
    raise AssertionError(f"{node} has no value of its own")


def _draw(
    scores: Array, scale: float, top_k: float, top_p: float, margin: float, uniform: float
) -> int:
    if not np.isfinite(top := scores.max()):
        return -1
    order = np.argsort(-scores, kind="stable")
    kept = order[scores[order] >= scores[order[min(int(top_k), len(order)) - 1]]]
    weights = np.exp((scores - top) * scale)
    if top_p < 1:
        totals = weights[kept].cumsum()
        kept = kept[: np.searchsorted(totals, top_p * totals[-1]) + 1]
    else:
        kept = np.sort(kept)
    kept = kept[(scores[kept] >= top - margin) & (weights[kept] > 0)]
    totals = weights[kept].cumsum()
    return int(kept[np.searchsorted(totals, uniform * totals[-1])])


def _concrete(shape: Shape, sizes: Mapping[Var, int]) -> tuple[int, ...]:
    return tuple(index.evaluate(size, sizes) for size in shape)


def _grid(starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Any:
    return np.ix_(*(a + b * np.arange(n) for a, b, n in zip(starts, steps, shape, strict=True)))


def _checked(indices: Sequence[Array], shape: Sequence[int]) -> tuple[Array, ...]:
    for positions, size in zip(indices, shape, strict=False):
        if ((positions < 0) | (positions >= size)).any():
            raise IndexingError(f"An index tensor is out of range for an axis of size {size}.")
    return tuple(indices)


def _attention(
    operands: Sequence[Array],
    dtype: DType,
    op: ops.Attention,
    sizes: Mapping[Var, int],
    gradient: Array | None = None,
) -> list[Any]:
    """The result and, given its gradient, those of the query, key, value and bias of each head."""
    given, bounds, seeds = op.unpacked(operands)
    inputs = [_widened(x, dtype) for x in given]
    query, key, value = inputs[:3]
    mask = inputs[4] != 0 if inputs[4:] else True
    key, value = (x.repeat(query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    is_seen: Any = True
    if bounds:
        is_seen = (bounds[0] <= np.arange(key.shape[2])) & (np.arange(key.shape[2]) < bounds[1])
        key, value = (np.where(is_seen.any(axis=2)[..., None], x, 0) for x in (key, value))
    scores, slope = query @ key.swapaxes(2, 3) * op.scale, op.scale
    if op.softcap:
        bent = np.tanh(scores / op.softcap)
        scores, slope = bent * op.softcap, (1 - bent * bent) * op.scale
    scores = np.where(is_seen, np.where(mask, scores, 0) + sum(inputs[3:4]), -np.inf)
    if op.diagonal is not None:
        diagonal = index.evaluate(op.diagonal, sizes)
        scores = np.where(np.tri(scores.shape[2], scores.shape[3], diagonal, bool), scores, -np.inf)
    top = scores.max(axis=3, keepdims=True, initial=-np.inf)
    powers = np.exp(scores - top)
    weights = powers / powers.sum(axis=3, keepdims=True)
    weights = np.where(top == -np.inf, 0, weights) if op.zeroes_masked_rows else weights

    def dropped(x: Array) -> Array:
        if not seeds:
            return x
        hashes = (seeds[0] ^ seeds[1]) * np.uint32(dropout.MULTIPLIER)
        is_kept = hashes >= dropout.threshold_of(op.dropout)
        return np.where(is_kept, x * dropout.scale_of(op.dropout), 0)

    if gradient is None:
        return [dropped(weights) @ value]
    of_weights = dropped(gradient @ value.mT)
    delta = (of_weights * weights).sum(axis=3, keepdims=True)
    of_bias = weights * (of_weights - delta)
    of_scores, weights = np.where(mask, slope * of_bias, 0), dropped(weights)
    return [weights @ value, of_scores @ key, of_scores.mT @ query, weights.mT @ gradient, of_bias]


def _window_places(shape: Sequence[int], step: int, dilation: int) -> Array:
    return np.arange(shape[0])[:, None] * step + np.arange(shape[1]) * dilation


def _convolution(
    op: ops.Conv | ops.ConvImage | ops.ConvWeights, *given: Array, shape: tuple[int, ...]
) -> Any:
    """All three sum the same products of an image, weights and a result. Each lacks one of them."""
    lacking, geometry = {ops.ConvImage: 0, ops.ConvWeights: 1, ops.Conv: 2}[type(op)], op.geometry
    operands: list[Any] = list(given[::-1] if isinstance(op, ops.ConvImage) else given)
    operands.insert(lacking, np.zeros(shape, given[0].dtype))
    image, weights, result = operands
    inside = [
        slice(before, before + n)
        for (before, _), n in zip(geometry.padding, image.shape[2:], strict=True)
    ]
    image = np.pad(image, [(0, 0), (0, 0), *geometry.padding])
    space, groups = "xyzuvw"[: len(inside)], geometry.groups
    labels = [f"ngc{space}", "goc", f"ngo{space}"]
    formula = f"{','.join(labels[:lacking] + labels[lacking + 1 :])}->{labels[lacking]}"
    images: Any
    images, results = (
        x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:]) for x in (image, result)
    )
    filters = weights.reshape(groups, len(weights) // groups, *weights.shape[1:])
    for tap in np.ndindex(weights.shape[2:]):
        spans = zip(tap, geometry.dilations, geometry.steps, result.shape[2:], strict=True)
        window = [
            slice(t * dilation, t * dilation + n * step, step) for t, dilation, step, n in spans
        ]
        parts: list[Any] = [images[..., *window], filters[..., *tap], results]
        total = parts.pop(lacking)
        total += np.einsum(formula, *parts, optimize=True)
    return (images.reshape(image.shape)[..., *inside], weights, result)[lacking]
