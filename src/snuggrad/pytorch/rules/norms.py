"""The norms. Their means and inverse deviations cost nothing unless they are read."""

from __future__ import annotations

import math
from typing import Any

from snuggrad.nn.functional.precision import widened
from snuggrad.pytorch.rules.common import F, Rule, xp


def _statistics(x: Any, axes: Any, eps: float, keepdims: bool = False) -> list[Any]:
    x = widened(x)
    return [x.mean(axes, keepdims=keepdims), 1 / xp.sqrt(xp.var(x, axes, keepdims=keepdims) + eps)]


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> list[Any]:
    axes = tuple(range(-len(shape), 0))
    return [F.layer_norm(x, shape, weight, bias, eps), *_statistics(x.detach(), axes, eps, True)]


def _group_norm(
    x: Any, weight: Any, bias: Any, batch: Any, channels: int, _area: Any, groups: int, eps: float
) -> list[Any]:
    rows = x.reshape(batch, groups, channels // groups * math.prod(x.shape[2:]))
    return [F.group_norm(x, groups, weight, bias, eps), *_statistics(rows, 2, eps)]


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> list[Any]:
    """The result, the statistics of the batch, and the new running ones."""
    mean, var = (None if y is None else y.detach().copy() for y in (mean, var))
    result = F.batch_norm(x, mean, var, weight, bias, training, momentum, eps)
    own = _statistics(x.detach(), (0, *range(2, x.ndim)), eps) if training else [xp.zeros(0)] * 2
    return [result, *own, mean, var]


def _with_update(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float
) -> list[Any]:
    results = _batch_norm(x, weight, bias, mean, var, True, momentum, eps)
    return [*results[:3], xp.zeros(0, dtype=xp.uint8), *results[3:]]  # with cuDNN's workspace


RULES: dict[str, Rule] = {
    "layer_norm": F.layer_norm,
    "rms_norm": F.rms_norm,
    "group_norm": F.group_norm,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda x, w, b, mean, var, momentum, eps: _batch_norm(
        x, w, b, mean, var, False, momentum, eps
    ),
    "_native_batch_norm_legit.no_stats": lambda x, w, b, training, momentum, eps: _batch_norm(
        x, w, b, None, None, training, momentum, eps
    ),
    "_batch_norm_with_update_functional": _with_update,
}
