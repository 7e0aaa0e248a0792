"""Histograms."""

from __future__ import annotations

import math
from typing import Any

from snuggrad.pytorch.rules.common import Rule, is_size, widely, xp


def _bounds(x: Any, given: Any, margin: float) -> tuple[Any, Any]:
    """Those of the values, unless they are given. Equal ones move apart by `margin`."""
    if given or is_size(x.size, 0):
        first, last = xp.asarray(given or (0, 1), dtype=x.dtype)
    else:
        first, last = x.min(), x.max()
    margin = (first == last).astype(x.dtype) * margin
    return first - margin, last + margin


def _histc(x: Any, bins: int, low: float, high: float) -> Any:
    x = widely(x.detach().reshape(-1))
    first, last = _bounds(x, None if low == high else (low, high), 1)
    places = xp.minimum((x - first) * bins / (last - first), bins - 1)
    places = xp.where((x >= first) & (x <= last), places, bins).astype(xp.int64)
    return xp.index_add(xp.zeros(bins + 1, dtype=xp.int64), 0, places, 1)[:bins]


def _even_edges(x: Any, bins: int, bounds: Any) -> Any:
    (first, last), steps = _bounds(x.detach(), bounds, 0.5), xp.arange(bins + 1)
    return xp.where(steps == bins, last, first + (last - first) / bins * steps)


def _counted(points: Any, edges: Any, *, weight: Any, density: bool) -> Any:
    """`points` has a coordinate for each vector of `edges`. The last bin includes its end."""
    points, shape = points.detach(), [x.size - 1 for x in edges]
    places, is_inside, volumes = 0, True, xp.ones((), dtype=points.dtype)
    for x, own, bins in zip(xp.unstack(points, -1), edges, shape, strict=True):
        places = places * bins + xp.minimum(xp.searchsorted(own, x, side="right"), bins) - 1
        is_inside = (x >= own[0]) & (x <= own[-1]) & is_inside
        volumes = volumes[..., None] * xp.diff(own)
    size, weights = math.prod(shape), 1 if weight is None else weight.detach().reshape(-1)
    places = xp.where(is_inside, places, size).reshape(-1)
    counts = xp.index_add(xp.zeros(size + 1, dtype=points.dtype), 0, places, weights)[:size]
    return counts.reshape(shape) / counts.sum() / volumes if density else counts.reshape(shape)


def _histogram(x: Any, edges: Any, *, weight: Any, density: bool) -> Any:
    return _counted(x[..., None], [edges], weight=weight, density=density), edges.copy()


def _edges(points: Any, bins: Any, *, range: Any, weight: Any, density: bool) -> Any:
    return [
        _even_edges(points[..., n], count, range and range[2 * n : 2 * n + 2])
        for n, count in enumerate(bins)
    ]


RULES: dict[str, Rule] = {
    "histc": _histc,
    "histogram.bins_tensor": _histogram,
    "histogram.bin_ct": lambda x, bins, *, range, weight, density: _histogram(
        x, _even_edges(x, bins, range), weight=weight, density=density
    ),
    "_histogramdd_bin_edges": _edges,
    "_histogramdd_from_bin_tensors": _counted,
    "_histogramdd_from_bin_cts": lambda x, bins, *, range, weight, density: _counted(
        x, _edges(x, bins, range=range, weight=None, density=False), weight=weight, density=density
    ),
}
