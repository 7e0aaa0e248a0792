"""Layers and activations, which stay whole so that they reach the fast families."""

from __future__ import annotations

import math
import operator
from typing import Any

from snuggrad.frontend.control_flow import scan
from snuggrad.nn.functional.dense import with_bias
from snuggrad.nn.functional.precision import widened
from snuggrad.pytorch.rules.common import (
    F,
    Rule,
    along_axis,
    binary,
    differentiable,
    is_size,
    scaled,
    unary,
    unsigned,
    written,
    xp,
)

_MOST_HALVINGS = 32


def _added_to(product: Rule) -> Rule:
    def rule(bias: Any, a: Any, b: Any, *, beta: Any, alpha: Any) -> Any:
        beta, alpha = (x if a.dtype.is_float else int(x) for x in (beta, alpha))
        return with_bias(scaled(product(a, b), alpha), scaled(bias, beta) if beta else None)

    return rule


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


@differentiable(lambda g, _, x, divisor: (g / divisor, None))
def _with_divided_gradient(x: Any, divisor: Any) -> Any:
    return x.copy()


def _by_frequency(weight: Any, ids: Any) -> Any:
    """`weight`, whose rows get the mean of their gradients in place of the sum."""
    counts = xp.index_add(xp.zeros(len(weight), dtype=xp.int32), 0, unsigned(ids.reshape(-1)), 1)
    return _with_divided_gradient(weight, xp.maximum(counts, 1)[:, None])


def _embedding(weight: Any, ids: Any, padding: int, by_frequency: bool) -> Any:
    weight = _by_frequency(weight, ids) if by_frequency else weight
    return F.embedding(ids, weight, None if padding < 0 else padding)


def _embedding_bag(
    weight: Any,
    ids: Any,
    offsets: Any,
    by_frequency: bool,
    mode: int,
    _sparse: bool,
    scales: Any,
    has_end: bool,
    padding: int,
) -> Any:
    result = F.embedding_bag(
        ids,
        _by_frequency(weight, ids) if by_frequency else weight,
        offsets,
        mode=("sum", "mean", "max")[mode],
        per_sample_weights=scales,
        include_last_offset=has_end,
        padding_idx=None if padding < 0 else padding,
    )
    return [result]


def _embedding_renorm(weight: Any, ids: Any, most: float, order: float) -> Any:
    rows = weight[ids.reshape(-1)]
    norms = xp.vector_norm(rows, 1, keepdims=True, ord=order)
    rows = xp.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    return written(weight, ids.reshape(-1), rows)


def _trilinear(a: Any, b: Any, c: Any, *axes: Any) -> Any:
    """The product of three tensors that each lack some axes, summed over some."""
    *lacking, summed = axes
    letters = "abcdefghijklmnopqrstuvwxyz"[: a.ndim + len(lacking[0])]
    first, second, third, result = (
        "".join(x for n, x in enumerate(letters) if n not in gone) for gone in (*lacking, summed)
    )
    return xp.einsum(f"{first},{second},{third}->{result}", a, b, c)


def _matrix_exp(x: Any) -> Any:
    """Taylor's series of a fraction of `x`, squared as often as that fraction was halved.

    The identity is added last, since it would round the small terms away.
    """
    x, eye = widened(x), xp.eye(x.shape[-1], dtype=x.dtype.computed_as)
    if is_size(x.size, 0):
        return x
    norms = abs(x.detach()).sum(-2, keepdims=True).max(-1, keepdims=True)
    halvings = xp.maximum(xp.ceil(xp.log2(norms)), 0)
    rest = small = x * xp.where(halvings > _MOST_HALVINGS, math.nan, 2.0**-halvings)
    for n in range(18 if x.dtype is xp.float64 else 10, 1, -1):
        rest = small + small @ rest / n

    def squared(rest: Any, turn: Any) -> Any:
        own = xp.where(turn < halvings, rest, 0)
        return rest + own + own @ own, None

    return scan(squared, rest, xp.arange(_MOST_HALVINGS))[0] + eye


RULES: dict[str, Rule] = {
    "mm bmm matmul": binary(operator.matmul),
    "addmm addmv": _added_to(operator.matmul),
    "linear": lambda x, w, bias: with_bias(x @ (w.T if w.ndim == 2 else w), bias),
    "scaled_dot_product_attention": _attention,
    **{
        name: unary(getattr(F, name))
        for name in ("relu", "silu", "mish", "hardswish", "hardsigmoid")
    },
    "sigmoid": lambda x: F.sigmoid(x if x.dtype.is_float else x.astype(xp.float32)),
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
    "addbmm": _added_to(lambda a, b: xp.tensordot(a, b, ((0, 2), (0, 1)))),
    "_trilinear": lambda a, b, c, in_a, in_b, in_c, summed, _unrolled: _trilinear(
        a, b, c, in_a, in_b, in_c, summed
    ),
    "embedding": _embedding,
    "embedding_renorm": _embedding_renorm,
    "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
    "linalg_matrix_exp": _matrix_exp,
}

# The results that a rule gives, where the operator has more.
RESULTS = {
    "_embedding_bag": (0,),
    "_embedding_bag_forward_only": (0,),
}
