"""Layers and activations, which stay whole so that they reach the fast families."""

from __future__ import annotations

import math
import operator
from typing import Any

from snuggrad.nn.functional.dense import with_bias
from snuggrad.nn.functional.precision import widened
from snuggrad.pytorch.rules.common import (
    F,
    Rule,
    along_axis,
    binary,
    scaled,
    unary,
    xp,
)


def _addmm(bias: Any, a: Any, b: Any, *, beta: Any, alpha: Any) -> Any:
    return with_bias(scaled(a @ b, alpha), scaled(bias, beta) if beta else None)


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


def _avg_pool(pool: Rule) -> Rule:
    return lambda x, size, step, pad, ceil, counts_pad: pool(
        x, *map(_sizes, (size, step, pad)), ceil, counts_pad
    )


def _grid_sample(x: Any, grid: Any, mode: int, padding: int, aligns: bool) -> Any:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return F.grid_sample(x, grid, modes[mode], paddings[padding], aligns)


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


def _safe_softmax(x: Any, axis: int, dtype: Any) -> Any:
    """A row of -inf gives zeros."""
    is_masked = xp.all(x == -math.inf, axis, keepdims=True)
    return xp.where(is_masked, 0, F.softmax(xp.where(is_masked, 0, x.astype(dtype)), axis))


def _softmax(function: Rule) -> Rule:
    return along_axis(lambda x, axis, widens: function(widened(x) if widens else x, axis))


RULES: dict[str, Rule] = {
    "mm bmm matmul": binary(operator.matmul),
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
    "max_pool3d": _max_pool(F.max_pool3d),
    "max_pool3d_with_indices": lambda x, size, step, pad, dilation, ceil: [
        _max_pool(F.max_pool3d)(x, size, step, pad, dilation, ceil)
    ],
    "avg_pool2d": _avg_pool(F.avg_pool2d),
    "avg_pool3d": _avg_pool(F.avg_pool3d),
    "adaptive_avg_pool3d _adaptive_avg_pool3d": binary(F.adaptive_avg_pool3d),
    "adaptive_avg_pool2d _adaptive_avg_pool2d": binary(F.adaptive_avg_pool2d),
    "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": (
        lambda x, size, factors: F.interpolate(x, size, factors)
    ),
    "upsample_linear1d.vec": _upsample("linear"),
    "upsample_bilinear2d.vec": _upsample("bilinear"),
    "upsample_bicubic2d.vec": _upsample("bicubic"),
    "upsample_trilinear3d.vec": _upsample("trilinear"),
    "adaptive_max_pool2d": lambda x, size: [F.adaptive_max_pool2d(x, size)],
    "adaptive_max_pool3d": lambda x, size: [F.adaptive_max_pool3d(x, size)],
    "grid_sampler grid_sampler_2d grid_sampler_3d": _grid_sample,
    "affine_grid_generator": F.affine_grid,
    **{
        name: unary(getattr(F, name))
        for name in ("relu", "sigmoid", "silu", "mish", "hardswish", "hardsigmoid")
    },
    "gelu": lambda x, *, approximate: F.gelu(x, approximate),
    "leaky_relu": F.leaky_relu,
    "hardtanh": F.hardtanh,
    "elu": lambda x, alpha, scale, inner: scaled(
        xp.where(x > 0, x, F.elu(scaled(x, inner), alpha)), scale
    ),
    "softplus": F.softplus,
    "log_sigmoid": unary(F.logsigmoid),
    "_softmax": _softmax(F.softmax),
    "_log_softmax": _softmax(F.log_softmax),
    "_safe_softmax": along_axis(_safe_softmax),
}

# The results that a rule gives, where the operator has more.
RESULTS = {
    "_native_batch_norm_legit_functional": (0, 3, 4),
    "_native_batch_norm_legit_no_training": (0,),
    "_native_batch_norm_legit.no_stats": (0,),
    "adaptive_max_pool2d": (0,),
    "adaptive_max_pool3d": (0,),
    "max_pool2d_with_indices": (0,),
    "max_pool3d_with_indices": (0,),
    "native_dropout": (0,),
    "native_group_norm": (0,),
    "native_layer_norm": (0,),
    "nll_loss2d_forward": (0,),
    "nll_loss_forward": (0,),
}
