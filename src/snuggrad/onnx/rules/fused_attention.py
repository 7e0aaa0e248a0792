"""ONNX Runtime's attention operators and its rotary embedding.

Their inputs are (batch, position, heads * features), and caches (batch, head, position, feature).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend.base.context import require
from snuggrad.frontend.base.sizes import as_size
from snuggrad.nn import functional as F
from snuggrad.onnx.rules.fused import plus
from snuggrad.onnx.rules.integer_products import matmul_to_float
from snuggrad.onnx.symbolic import greatest
from snuggrad.onnx.table import MICROSOFT, require_among, rule

Maybe = Tensor | None


def _heads(x: Tensor, count: int) -> Tensor:
    return sg.moveaxis(x.reshape(*x.shape[:2], count, x.shape[2] // count), 2, 1)


def _joined(x: Tensor) -> Tensor:
    batch, heads, length, features = x.shape
    return sg.moveaxis(x, 1, 2).reshape(batch, length, heads * features)


def _cut(x: Tensor, sizes: Sequence[Any]) -> list[Tensor]:
    if sum(sizes) != x.shape[-1]:
        raise ShapeError(f"{x.shape[-1]} features are not queries, keys and values of {sizes}.")
    return [x[..., sum(sizes[:n]) : sum(sizes[: n + 1])] for n in range(len(sizes))]


def _is_unmasked(mask: Tensor, batch: Any, keys: Any) -> Tensor:
    """A mask is of ones and zeros, or it is each row's end, and then perhaps each row's start."""
    if mask.ndim > 1:
        require_among("The rank of the mask", mask.ndim, (2, 3))
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    require_among("The length of the mask", mask.shape[0], (batch, 2 * batch))
    places, limits = sg.arange(keys), mask.reshape(-1, 1, 1, 1)
    is_seen = places < limits[:batch]
    return is_seen if mask.shape[0] == batch else is_seen & (places >= limits[batch:])


def _attended(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Maybe,
    bias: Maybe,
    past: Any,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
) -> Tensor:
    """The first `past` keys are from a cache, and the queries stand just after those."""
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    if mask is not None:
        hidden = sg.full((), mask_filter_value, dtype=query.dtype.computed_as)
        bias = plus(sg.where(_is_unmasked(mask, batch, keys), 0, hidden), bias)
    is_causal = bool(unidirectional) and as_size(past) == 0 and as_size(queries - keys) == 0
    if unidirectional and not is_causal:
        places = sg.arange(past, past + queries)[:, None]
        is_seen = sg.arange(keys) <= places
        if as_size(past + queries - keys) != 0:  # in ONNX Runtime the last query sees every key
            is_seen = is_seen | (places == places[-1:])
        bias = is_seen if bias is None else sg.where(is_seen, bias, -math.inf)
    return _joined(
        F.scaled_dot_product_attention(
            query, key, value, bias, is_causal=is_causal, scale=scale or None
        )
    )


def _self_attention(
    projected: Tensor,
    mask: Maybe,
    past: Maybe,
    bias: Maybe,
    *,
    num_heads: int,
    outputs: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> list[Tensor]:
    require_among("do_rotary", do_rotary, [0])
    require_among("past_present_share_buffer", past_present_share_buffer, [0])
    sizes = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    query, key, value = (_heads(x, num_heads) for x in _cut(projected, sizes))
    if past is not None:
        key, value = sg.concat([past[0], key], axis=2), sg.concat([past[1], value], axis=2)
    y = _attended(query, key, value, mask, bias, key.shape[2] - query.shape[2], **options)
    return [y, sg.stack([key, value])] if outputs > 1 else [y]


_OPTIONS = "unidirectional mask_filter_value scale"
_SELF_OPTIONS = f"{_OPTIONS} outputs do_rotary past_present_share_buffer"


@rule(MICROSOFT + "Attention", attributes=f"{_SELF_OPTIONS} qkv_hidden_sizes")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Maybe = None,
    mask: Maybe = None,
    past: Maybe = None,
    attention_bias: Maybe = None,
    *,
    num_heads: int,
    **options: Any,
) -> list[Tensor]:
    projected = plus(x @ weights, bias)
    return _self_attention(projected, mask, past, attention_bias, num_heads=num_heads, **options)


@rule(MICROSOFT + "QAttention", attributes=_SELF_OPTIONS)
def quantized_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Maybe = None,
    zero: Maybe = None,
    weight_zero: Maybe = None,
    past: Maybe = None,
    sums: Maybe = None,
    *,
    num_heads: int,
    **options: Any,
) -> list[Tensor]:
    projected = matmul_to_float(x, weight, x_scale, weight_scale, zero, weight_zero, bias, sums)
    return _self_attention(projected, mask, past, None, num_heads=num_heads, **options)


def _past_length(keys: Maybe, values: Maybe) -> Any:
    if (keys is None) != (values is None):
        raise InputError("It needs both past keys and past values, or neither.")
    return 0 if keys is None else keys.shape[2]


@rule(MICROSOFT + "MultiHeadAttention", attributes=_OPTIONS)
def multi_head_attention(
    query: Tensor,
    key: Maybe = None,
    value: Maybe = None,
    bias: Maybe = None,
    mask: Maybe = None,
    attention_bias: Maybe = None,
    past_key: Maybe = None,
    past_value: Maybe = None,
    *,
    num_heads: int,
    **options: Any,
) -> list[Tensor]:
    """An input of rank 5 is packed: (batch, position, head, the two or three of them, feature)."""
    parts: list[Tensor] = []
    for x in (x for x in (query, key, value) if x is not None):
        unpacked = sg.unstack(x, axis=3) if x.ndim == 5 else ()
        parts += [sg.moveaxis(part, 2, 1) for part in unpacked]
        parts += [] if unpacked else [_heads(x, num_heads) if x.ndim == 3 else x]
    if len(parts) != 3:
        raise InputError("It needs queries, keys and values.")
    if bias is not None:
        biases = _cut(bias, [num_heads * x.shape[3] for x in parts])
        # Keys and values that come in heads are from a cache, and have had theirs.
        for n in range(1 if key is not None and key.ndim == 4 else 3):
            parts[n] = parts[n] + biases[n].reshape(num_heads, 1, -1)
    (query, key, value), past = parts, _past_length(past_key, past_value)
    if past_key is not None and past_value is not None:
        key, value = sg.concat([past_key, key], axis=2), sg.concat([past_value, value], axis=2)
    return [_attended(query, key, value, mask, attention_bias, past, **options), key, value]


def _below(places: Tensor, length: Any) -> Tensor:
    """As indices that fail if they are negative, and do not count from the end."""
    return sg.where(places < 0, sg.full((), length, dtype=places.dtype), places)


def _rotated(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`places` is (batch, position). The tables' width says how many features turn."""
    if places.ndim != 2 or as_size(places.shape[1] - x.shape[2]) != 0:
        raise ShapeError(f"Positions of {places.shape} do not fit a sequence of {x.shape[2]}.")
    places = _below(places, cos.shape[0])
    half, wide = cos.shape[1], x.astype(x.dtype.computed_as)
    cos, sin = (sg.take(table, places, axis=0)[:, None].astype(wide.dtype) for table in (cos, sin))
    turning, axis = wide[..., : 2 * half], -1 if interleaved else -2
    pairs = turning.reshape(*x.shape[:-1], *((half, 2) if interleaved else (2, half)))
    a, b = sg.unstack(pairs, axis=axis)
    turned = sg.stack([a * cos - b * sin, b * cos + a * sin], axis=axis).reshape(turning.shape)
    return sg.concat([turned.astype(x.dtype), x[..., 2 * half :]], axis=-1)


@rule(MICROSOFT + "RotaryEmbedding")
def rotary(
    x: Tensor,
    places: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    require_among("is_packed_batching", is_packed_batching, [0])
    require_among("scale", scale, [1])
    heads = x if x.ndim == 4 else _heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if places.ndim < 2:  # only the first position is given
        places = places.reshape(1, 1) + sg.arange(heads.shape[2])
    if rotary_embedding_dim not in (0, 2 * cos.shape[1]):
        raise ShapeError(f"To turn {rotary_embedding_dim} features, a table cannot be {cos.shape}.")
    y = _rotated(heads, places, cos, sin, interleaved)
    return y if x.ndim == 4 else _joined(y)


def _appended(past: Maybe, new: Tensor, starts: Tensor, length: Any) -> Tensor:
    """A cache of this `length`: each row's past up to its start, then what is new, then zeros."""
    offsets = (sg.arange(length) - starts)[:, None, :, None]
    last = sg.full((), new.shape[2] - 1, dtype=sg.int64)
    rows = sg.arange(new.shape[0])[:, None, None]
    heads, places = sg.arange(new.shape[1])[:, None], sg.minimum(sg.maximum(offsets, 0), last)
    cache = sg.where((offsets >= 0) & (offsets <= last), new[rows, heads, places[..., 0]], 0)
    if past is None:
        return cache
    past = sg.pad(past, [(0, 0), (0, 0), (0, length), (0, 0)])[:, :, :length]
    return sg.where(offsets < 0, past, cache)


@rule(MICROSOFT + "GroupQueryAttention", host="total")
def group_query_attention(
    query: Tensor,
    key: Maybe,
    value: Maybe,
    past_key: Maybe,
    past_value: Maybe,
    last_places: Tensor,
    total: Any,
    cos: Maybe = None,
    sin: Maybe = None,
    position_ids: Maybe = None,
    attention_bias: Maybe = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> list[Tensor]:
    """Rows differ in length. In a first prompt they are padded at the end, and later not at all."""
    require_among("softcap", softcap, [0])
    require_among("smooth_softmax", smooth_softmax, (0, -1))
    require_among("qk_output", qk_output, [0])
    counts, total = (
        (num_heads, kv_num_heads, kv_num_heads),
        total[0] if isinstance(total, list) else total,
    )
    if key is None or value is None:
        query, key, value = _cut(query, [query.shape[2] // sum(counts) * n for n in counts])
    query, key, value = map(_heads, (query, key, value), counts)
    past, new = _past_length(past_key, past_value), sg.full((), query.shape[2], dtype=sg.int64)
    shortfall = f"{past} past and {key.shape[2]} new keys are not a total of {total}."
    require(as_size(past + key.shape[2] - total), lambda: ShapeError(shortfall))
    # The lookup fails for a row that is longer than `total`.
    last = sg.arange(total)[_below(last_places.reshape(-1, 1), total)]
    starts = sg.maximum(last + 1 - new, 0)
    places = starts + sg.arange(query.shape[2])
    if do_rotary:
        if cos is None or sin is None:
            raise InputError("do_rotary needs the tables of cosines and sines.")
        turns = places
        if position_ids is not None:  # of which a first prompt uses only the first
            is_first = new == sg.full((), total, dtype=sg.int64)
            counted = position_ids[0, 0] + sg.arange(position_ids.shape[1])
            turns = sg.where(is_first, counted, position_ids)
        query, key = (_rotated(x, turns, cos, sin, rotary_interleaved) for x in (query, key))
    length = greatest(total, past)
    key, value = (
        _appended(past_key, key, starts, length),
        _appended(past_value, value, starts, length),
    )
    keys, own = sg.arange(total), places[:, None, :, None]
    mask = keys <= sg.minimum(own, last[:, None, None])
    mask = mask & (keys > own - local_window_size) if local_window_size >= 0 else mask
    if attention_bias is not None:
        mask = sg.where(mask, attention_bias[..., :total], -math.inf)
    y = F.scaled_dot_product_attention(
        query, key[:, :, :total], value[:, :, :total], mask, scale=scale or None, enable_gqa=True
    )
    return [_joined(y), key, value]
