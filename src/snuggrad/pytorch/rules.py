"""The table from PyTorch's operators to ours. PyTorch decomposes those that are not in it.

A rule takes the operator's arguments in the order of its schema, and its keyword-only ones by name.
It may leave out the last: a model that gives one of those is refused. `dtype` is always that of the
result, and the caller converts the result to it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from snuggrad import random
from snuggrad.core.errors import ShapeError
from snuggrad.frontend import array_api
from snuggrad.nn import functional
from snuggrad.nn.functional.dense import with_bias
from snuggrad.nn.functional.precision import widened

# What a graph passes is typed by PyTorch's schemas, which mypy cannot see.
xp: Any = array_api
F: Any = functional
Rule = Callable[..., Any]

_NO_END = 2**62  # a slice that is open at its end stops beyond this
_REDUCTIONS = "none", "mean", "sum"


def _unary(function: Rule) -> Rule:
    return lambda x: function(x)


def _binary(function: Rule) -> Rule:
    return lambda a, b: function(a, b)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _is_bool(*values: Any) -> bool:
    return all(isinstance(x, bool) or getattr(x, "dtype", None) is xp.bool for x in values)


def _add(a: Any, b: Any, *, alpha: Any) -> Any:
    return a | b if _is_bool(a, b) and alpha else a + _scaled(b, alpha)


def _divide(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode != "trunc":
        return a // b if rounding_mode else a / b
    if (quotient := a // b).dtype.is_float:
        return xp.trunc(a / b)
    return xp.where((quotient < 0) & (a % b != 0), quotient + 1, quotient)


def _fmod(a: Any, b: Any) -> Any:
    rest = abs(a) % abs(b)
    return xp.where(a < 0, -rest, rest)


def _power(x: Any, exponent: Any) -> Any:
    """Squares and cubes are products, as they are in PyTorch."""
    if exponent in (2, 3) and x.dtype.is_float:
        wide = widened(x)
        return (wide * wide if exponent == 2 else wide * wide * wide).astype(x.dtype)
    return x**exponent


def _full(shape: Any, value: Any, *, dtype: Any) -> Any:
    if isinstance(value, float) and dtype.is_float and abs(value) > xp.finfo(dtype).max:
        value *= math.inf
    return xp.full(shape, value, dtype=dtype)


def _number(value: Any, like: Any) -> Any:
    return value if like.dtype.is_float else bool(value) if _is_bool(like) else int(value)


def _at(x: Any, axis: int, key: Any) -> tuple[Any, ...]:
    return *[slice(None)] * (axis % x.ndim), key


def _span(start: Any, end: Any, step: int) -> slice:
    return slice(start, None if isinstance(end, int) and end > _NO_END else end, step)


def _written(x: Any, key: Any, value: Any) -> Any:
    result = x.copy()
    result[key] = value
    return result


def _key(indices: Any) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x for x in indices)


def _index_put(x: Any, indices: Any, values: Any, accumulate: bool) -> Any:
    if not accumulate:
        return _written(x, _key(indices), values)
    places = xp.arange(x.size).reshape(x.shape)[_key(indices)]
    addends = xp.broadcast_to(values, places.shape).reshape(-1)
    return xp.index_add(x.reshape(-1), 0, places.reshape(-1), addends).reshape(x.shape)


def _coordinates(axis: int, index: Any) -> tuple[Any, ...]:
    return tuple(
        index
        if n == axis % index.ndim
        else xp.arange(size).reshape(size, *[1] * (index.ndim - n - 1))
        for n, size in enumerate(index.shape)
    )


def _cropped(x: Any, like: Any) -> Any:
    return x[tuple(slice(size) for size in like.shape)]


def _expand(x: Any, shape: Any) -> Any:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    sizes = [a if isinstance(b, int) and b == -1 else b for a, b in zip(own, shape, strict=True)]
    return xp.broadcast_to(x, sizes)


def _is(size: Any, number: int) -> bool:
    return isinstance(size, int) and size == number


def _squeeze(x: Any, axes: Any) -> Any:
    return xp.squeeze(x, tuple(n for n in axes if x.ndim and _is(x.shape[n], 1)))


def _split(x: Any, sizes: Any, axis: int) -> list[Any]:
    return [x[_at(x, axis, slice(sum(sizes[:n]), sum(sizes[: n + 1])))] for n in range(len(sizes))]


def _concat(tensors: Any, axis: int) -> Any:
    """An empty vector joins tensors of any shape."""
    return xp.concat([x for x in tensors if x.ndim > 1 or not _is(x.size, 0)] or tensors, axis)


def _axes(x: Any, axes: Any) -> Any:
    return None if axes == () or not x.ndim else axes


def _reduction(function: Rule) -> Rule:
    return lambda x, axes=None, keep=False: function(x, _axes(x, axes), keepdims=keep)


def _typed_reduction(function: Rule) -> Rule:
    def rule(x: Any, axes: Any = None, keep: bool = False, *, dtype: Any) -> Any:
        return function(x.astype(dtype), _axes(x, axes), keepdims=keep)

    return rule


def _variance(x: Any, axes: Any, *, correction: Any, keepdim: bool) -> Any:
    correction = 1 if correction is None else correction
    return xp.var(x, _axes(x, axes), correction=correction, keepdims=keepdim)


def _extreme(find: Rule) -> Rule:
    """The value is looked up, so that among equals only one gets the gradient."""

    def rule(x: Any, axis: int, keep: bool) -> Any:
        where = find(x, axis, keepdims=True)
        return [y if keep else y.squeeze(axis) for y in (xp.take_along_axis(x, where, axis), where)]

    return rule


def _norm(x: Any, p: float, axes: Any, keep: bool) -> Any:
    size = abs(widened(x))
    if math.isinf(p):
        return (xp.max if p > 0 else xp.min)(size, axes, keepdims=keep)
    if p in (0, 1):
        return xp.sum(size if p else size != 0, axes, keepdims=keep)
    total = xp.sum(_power(size, p), axes, keepdims=keep)
    # The root has no slope at zero, where PyTorch's gradient is zero.
    return xp.where(total == 0, 0, xp.where(total == 0, 1, total) ** (1 / p))


def _sort(x: Any, axis: int, descending: bool) -> Any:
    order = xp.argsort(x, axis, descending=descending)
    return xp.take_along_axis(x, order, axis), order


def _addmm(bias: Any, a: Any, b: Any, *, beta: Any, alpha: Any) -> Any:
    return with_bias(_scaled(a @ b, alpha), _scaled(bias, beta) if beta else None)


def _convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    extra: Any,
    groups: int,
) -> Any:
    rank = weight.ndim - 2
    stride, padding, dilation, extra = map(_sizes, (stride, padding, dilation, extra))
    if is_transposed:
        transposed = getattr(F, f"conv_transpose{rank}d")
        return transposed(x, weight, bias, stride, padding, extra, groups, dilation)
    return getattr(F, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


def _sizes(sizes: Any) -> Any:
    """One size stands for all axes, and none for the default."""
    return sizes[0] if len(sizes) == 1 else sizes or None


def _max_pool(pool: Rule) -> Rule:
    return lambda x, size, step, pad, dilation, ceil: pool(
        x, *map(_sizes, (size, step, pad, dilation)), ceil
    )


def _upsample(mode: str) -> Rule:
    return lambda x, size, aligns, factors: F.interpolate(x, size, factors, mode, aligns)


def _batch_norm_training(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> Any:
    mean, var = mean.copy(), var.copy()
    return F.batch_norm(x, mean, var, weight, bias, training, momentum, eps), None, None, mean, var


def _attention(
    q: Any, k: Any, v: Any, mask: Any, p: float, is_causal: bool, *, scale: Any, enable_gqa: bool
) -> Any:
    return F.scaled_dot_product_attention(
        q, k, v, mask, p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _cross_entropy(x: Any, y: Any, weight: Any, how: int, ignored: int, smoothing: float) -> Any:
    return F.cross_entropy(
        x, y, weight, ignore_index=ignored, reduction=_REDUCTIONS[how], label_smoothing=smoothing
    )


def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise ShapeError(f"The model cannot take these sizes: {message}")


def _named(table: dict[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in table.items() for name in names.split()}


_UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor isinf isnan log
log10 log1p log2 reciprocal round sign sin sinh sqrt tan tanh trunc"""
_ON_SIZES = "add sub mul floordiv mod neg truediv pow eq ne lt le gt ge and_ or_ getitem"

RULES: dict[str, Rule] = _named(
    {
        # Sizes
        **{f"python.{name}": getattr(operator, name) for name in _ON_SIZES.split()},
        "python.sym_max": max,
        "python.sym_min": min,
        "sym_size.int": lambda x, axis: x.shape[axis],
        "sym_numel": lambda x: x.size,
        "_assert_scalar": _assert,
        # Elementwise
        **{name: _unary(getattr(xp, name)) for name in _UNARY.split()},
        **{
            f"{name}.Tensor {name}.Scalar": _binary(getattr(operator, name))
            for name in ("eq", "ne", "lt", "le", "gt", "ge")
        },
        "neg": _unary(xp.negative),
        "rsqrt": lambda x: 1 / xp.sqrt(x),
        "bitwise_not": _unary(xp.bitwise_invert),
        "logical_not": lambda x: ~x.astype(xp.bool),
        "logical_and": lambda a, b: a.astype(xp.bool) & b.astype(xp.bool),
        "logical_or": lambda a, b: a.astype(xp.bool) | b.astype(xp.bool),
        "logical_xor": lambda a, b: a.astype(xp.bool) ^ b.astype(xp.bool),
        "bitwise_and.Tensor bitwise_and.Scalar": _binary(operator.and_),
        "bitwise_or.Tensor bitwise_or.Scalar": _binary(operator.or_),
        "bitwise_xor.Tensor bitwise_xor.Scalar": _binary(operator.xor),
        "add.Tensor": _add,
        "add.Scalar": lambda a, b, alpha: _add(a, b, alpha=alpha),
        "sub.Tensor": lambda a, b, *, alpha: a - _scaled(b, alpha),
        "sub.Scalar": lambda a, b, alpha: a - _scaled(b, alpha),
        "mul.Tensor mul.Scalar": lambda a, b: a & b if _is_bool(a, b) else a * b,
        "div.Tensor div.Scalar": _binary(operator.truediv),
        "div.Tensor_mode div.Scalar_mode": _divide,
        "remainder.Tensor remainder.Scalar": _binary(operator.mod),
        "fmod.Tensor fmod.Scalar": _fmod,
        "pow.Tensor_Scalar": _power,
        "pow.Tensor_Tensor pow.Scalar": _binary(operator.pow),
        "atan2": _binary(xp.atan2),
        "maximum": _binary(xp.maximum),
        "minimum": _binary(xp.minimum),
        "clamp clamp.Tensor": lambda x, low, high: xp.clip(x, low, high),
        "where.self": lambda condition, a, b: xp.where(condition, a, b),
        "_to_copy": lambda x, *, dtype: x.astype(dtype),
        "clone alias lift_fresh_copy": lambda x: x.copy(),
        "copy": lambda x, source: xp.broadcast_to(source, x.shape).astype(x.dtype),
        "detach snuggrad.stop_gradient": lambda x: x.detach(),
        # Creation
        "full": _full,
        "full_like": lambda x, value, *, dtype: _full(x.shape, value, dtype=dtype),
        "scalar_tensor": lambda value, *, dtype: _full((), value, dtype=dtype),
        "empty.memory_format": lambda shape, *, dtype: xp.empty(shape, dtype=dtype),
        "empty_permuted empty_strided": lambda shape, _, *, dtype: xp.empty(shape, dtype=dtype),
        "arange.start_step": lambda a, b, step, *, dtype: xp.arange(a, b, step, dtype=dtype),
        "rand": lambda shape, *, dtype: random.uniform(shape, dtype=dtype),
        "randn": lambda shape, *, dtype: random.normal(shape, dtype=dtype),
        "rand_like": lambda x, *, dtype: random.uniform(x.shape, dtype=dtype),
        "randn_like": lambda x, *, dtype: random.normal(x.shape, dtype=dtype),
        "bernoulli.p": lambda x, p: random.uniform(x.shape) < p,
        "bernoulli": lambda p: random.uniform(p.shape) < p,
        # Shapes and indices
        "view _unsafe_view": lambda x, shape: xp.reshape(x, shape),
        "permute": lambda x, axes: xp.permute_dims(x, axes),
        "expand": _expand,
        "unsqueeze": lambda x, axis: xp.expand_dims(x, axis),
        "squeeze.dims": _squeeze,
        "flip": lambda x, axes: xp.flip(x, axes),
        "repeat": lambda x, times: xp.tile(x, times),
        "cat": _concat,
        "split_with_sizes": _split,
        "tril": lambda x, k: xp.tril(x, k),
        "triu": lambda x, k: xp.triu(x, k),
        "constant_pad_nd": lambda x, pad, value: F.pad(x, pad, value=_number(value, x)),
        "select.int": lambda x, axis, n: x[_at(x, axis, n)],
        "slice.Tensor": lambda x, axis, a, b, step: x[_at(x, axis, _span(a, b, step))],
        "select_scatter": lambda x, y, axis, n: _written(x, _at(x, axis, n), y),
        "slice_scatter": lambda x, y, axis, a, b, step: _written(
            x, _at(x, axis, _span(a, b, step)), y
        ),
        "index.Tensor": lambda x, indices: x[_key(indices)],
        "index_put": _index_put,
        "index_select": lambda x, axis, index: xp.take(x, index.reshape(-1), axis),
        "gather": lambda x, axis, index: x[_coordinates(axis, index)],
        "scatter.value": lambda x, axis, index, y: _written(x, _coordinates(axis, index), y),
        "scatter.src": lambda x, axis, index, y: _written(
            x, _coordinates(axis, index), _cropped(y, index)
        ),
        "scatter_add": lambda x, axis, index, y: xp.scatter_add(x, axis, index, _cropped(y, index)),
        # Reductions
        "sum.dim_IntList": _typed_reduction(xp.sum),
        "mean mean.dim": _typed_reduction(xp.mean),
        "prod prod.dim_int": _typed_reduction(xp.prod),
        "amax max": _reduction(xp.max),
        "amin min": _reduction(xp.min),
        "argmax": _reduction(xp.argmax),
        "argmin": _reduction(xp.argmin),
        "any any.dim any.dims": lambda x, axes=None, keep=False: xp.any(x, axes, keepdims=keep),
        "max.dim": _extreme(xp.argmax),
        "min.dim": _extreme(xp.argmin),
        "var.correction": _variance,
        "cumsum": lambda x, axis, *, dtype: xp.cumulative_sum(x.astype(dtype), axis),
        "cumprod": lambda x, axis, *, dtype: xp.cumulative_prod(x.astype(dtype), axis),
        "sort": _sort,
        "sort.stable": lambda x, *, dim, descending: _sort(x, dim, descending),
        "topk": lambda x, k, axis, largest: xp.topk(x, k, axis, largest=largest),
        "linalg_vector_norm": lambda x, p, axes, keep: _norm(x, p, _axes(x, axes), keep),
        # Layers, which stay whole
        "mm bmm matmul": _binary(operator.matmul),
        "addmm": _addmm,
        "linear": lambda x, w, bias: with_bias(x @ (w.T if w.ndim == 2 else w), bias),
        "convolution": _convolution,
        "scaled_dot_product_attention": _attention,
        "embedding": lambda w, ids, padding: F.embedding(ids, w, None if padding < 0 else padding),
        "layer_norm": F.layer_norm,
        "native_layer_norm": lambda x, shape, w, b, eps: [F.layer_norm(x, shape, w, b, eps)],
        "native_group_norm": lambda x, w, b, _n, _c, _area, groups, eps: [
            F.group_norm(x, groups, w, b, eps)
        ],
        "rms_norm": F.rms_norm,
        "group_norm": F.group_norm,
        "_native_batch_norm_legit_functional": _batch_norm_training,
        "_native_batch_norm_legit_no_training": lambda x, w, b, mean, var, _, eps: [
            F.batch_norm(x, mean, var, w, b, eps=eps)
        ],
        "_native_batch_norm_legit.no_stats": lambda x, w, b, training, _, eps: [
            F.batch_norm(x, None, None, w, b, training, eps=eps)
        ],
        "native_dropout": lambda x, p, training: [F.dropout(x, p, training is not False)],
        "max_pool1d": _max_pool(F.max_pool1d),
        "max_pool2d": _max_pool(F.max_pool2d),
        "max_pool2d_with_indices": lambda x, size, step, pad, dilation, ceil: [
            _max_pool(F.max_pool2d)(x, size, step, pad, dilation, ceil)
        ],
        "avg_pool2d": lambda x, size, step, pad, ceil, counts_pad: F.avg_pool2d(
            x, *map(_sizes, (size, step, pad)), ceil, counts_pad
        ),
        "adaptive_avg_pool2d _adaptive_avg_pool2d": _binary(F.adaptive_avg_pool2d),
        "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": (
            lambda x, size, factors: F.interpolate(x, size, factors)
        ),
        "upsample_linear1d.vec": _upsample("linear"),
        "upsample_bilinear2d.vec": _upsample("bilinear"),
        "upsample_bicubic2d.vec": _upsample("bicubic"),
        "upsample_trilinear3d.vec": _upsample("trilinear"),
        "adaptive_max_pool2d": lambda x, size: [F.adaptive_max_pool2d(x, size)],
        **{
            name: _unary(getattr(F, name))
            for name in ("relu", "sigmoid", "silu", "mish", "hardswish", "hardsigmoid")
        },
        "gelu": lambda x, *, approximate: F.gelu(x, approximate),
        "leaky_relu": F.leaky_relu,
        "hardtanh": F.hardtanh,
        "elu": lambda x, alpha, scale, inner: _scaled(
            xp.where(x > 0, x, F.elu(_scaled(x, inner), alpha)), scale
        ),
        "softplus": F.softplus,
        "log_sigmoid": _unary(F.logsigmoid),
        "_softmax": lambda x, axis, widens: F.softmax(widened(x) if widens else x, axis),
        "_log_softmax": lambda x, axis, widens: F.log_softmax(widened(x) if widens else x, axis),
        "cross_entropy_loss": _cross_entropy,
        "binary_cross_entropy_with_logits": lambda x, y, weight, positive, how: (
            F.binary_cross_entropy_with_logits(
                x, y, weight, reduction=_REDUCTIONS[how], pos_weight=positive
            )
        ),
    }
)

# The results that a rule gives, where the operator has more.
RESULTS = {
    "_native_batch_norm_legit_functional": (0, 3, 4),
    "_native_batch_norm_legit_no_training": (0,),
    "_native_batch_norm_legit.no_stats": (0,),
    "adaptive_max_pool2d": (0,),
    "max_pool2d_with_indices": (0,),
    "native_dropout": (0,),
    "native_group_norm": (0,),
    "native_layer_norm": (0,),
}
