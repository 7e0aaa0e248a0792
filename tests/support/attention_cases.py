"""The shapes and options that attention is tested with."""

import dataclasses

import numpy as np
from helpers import assert_close, largest, plan_of, sample

import snuggrad as sg
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.fusion.kernel import Attention
from snuggrad.graph import build
from snuggrad.graph.node import AttentionGradient
from snuggrad.nn import functional as F


@dataclasses.dataclass(frozen=True)
class Case:
    heads: int
    key_heads: int
    queries: int
    keys: int
    features: int
    diagonal: int | None = None
    bias: str = ""
    value_features: int = 0
    batch: int = 2
    scale: float = 0.2
    dtype: sg.DType = sg.float32  # the one for devices that treat all alike
    dropout: float = 0.0
    window: int = 0  # if set, each query has bounds, at most this far apart
    softcap: float = 0.0
    learns_bias: bool = False


CASES = {
    "causal": Case(2, 2, 384, 384, 64, diagonal=0, dtype=sg.bfloat16),
    "wide": Case(2, 2, 256, 320, 128, dtype=sg.float16),
    "ragged and grouped": Case(4, 2, 77, 201, 40, diagonal=124),
    "blind rows": Case(1, 1, 300, 100, 96, diagonal=-170, batch=1),
    "masked": Case(3, 1, 130, 275, 32, bias="holes"),
    "padded with the lowest float": Case(2, 2, 70, 300, 16, bias="lowest"),
    "odd sizes": Case(1, 1, 19, 7, 5, value_features=11, scale=-0.3),
    "widest": Case(1, 1, 40, 50, 256, diagonal=0, value_features=24),
    "too wide to fuse": Case(2, 1, 9, 12, 260, diagonal=0),
    "dropout": Case(4, 2, 150, 201, 64, diagonal=51, dtype=sg.bfloat16, dropout=0.1),
    "dropout and a mask": Case(2, 2, 45, 275, 24, bias="holes", dropout=0.5),
    "dropout in decoding": Case(1, 1, 2, 7000, 80, batch=1, dropout=0.3),
    "dropout, too wide to fuse": Case(2, 1, 9, 12, 260, dropout=0.3),
    "everything": Case(
        4, 2, 70, 290, 16, 250, "holes", dropout=0.2, window=200, softcap=1.5, learns_bias=True
    ),
    "everything, too wide to fuse": Case(
        2, 1, 9, 30, 260, 25, "holes", window=20, softcap=1.5, learns_bias=True
    ),
    "capped decoding in windows": Case(4, 2, 3, 300, 16, window=100, softcap=1.5),
    "one query": Case(6, 2, 1, 333, 64, dtype=sg.bfloat16),
    "few queries": Case(2, 1, 4, 75, 40, diagonal=71, bias="holes"),
    "split keys": Case(1, 1, 4, 7000, 80, diagonal=6990, bias="holes", batch=1),
}


def with_gradients(case):
    def function(gradient, *inputs):
        nodes = [node_of(x) for x in inputs]
        if case.bias:
            nodes[3] = build.broadcast(nodes[3], (*nodes[0].shape[:3], nodes[1].shape[2]))
        options = case.dropout, bool(case.window), case.softcap
        result = build.attention(nodes, case.scale, case.diagonal, True, *options)
        sources = (result, node_of(gradient), *result.inputs)
        gradients = (
            build.derive(AttentionGradient(result.op, n), sources, x.shape, x.dtype)
            for n, x in enumerate(nodes[: 3 + case.learns_bias])
        )
        return [wrap(node) for node in (result, *gradients)]

    return function


def inputs_of(case, dtype):
    queries, keys = (case.batch, case.heads, case.queries), (case.batch, case.key_heads, case.keys)
    own, other = case.features, case.value_features or case.features
    shapes = [(*queries, other), (*queries, own), (*keys, own), (*keys, other)]
    arrays = [sample(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]
    if case.bias == "holes":  # some scores, one whole row, and whole blocks
        bias = sample(*queries, case.keys, dtype=dtype)
        bias[bias.astype(np.float32) > 0.5] = bias[:, :, 3] = bias[..., 20:270] = -np.inf
        arrays.append(bias)
    if case.bias == "lowest":  # as transformers pads: the first keys of one text, and all of one
        bias = np.zeros((2, 1, 1, case.keys), dtype.numpy)
        bias[0, ..., :200] = bias[1] = sg.finfo(dtype).min
        arrays.append(bias)
    if case.window:  # they move along the keys, and some are empty or reach past an end
        lengths = np.random.default_rng(0).integers(-2, case.window, (*queries[::2], 1))[:, None]
        stops = np.linspace(case.window // 2, case.keys + 9, case.queries)[:, None] + 0 * lengths
        arrays += [x.astype(np.int32) for x in (stops - lengths, stops)]
    if case.dropout:
        words = np.random.default_rng(0).integers
        arrays += [words(2**32, size=x, dtype=np.uint32) for x in ((*queries, 1), (1, case.keys))]
    return arrays


def padded(g, q, k, v, is_token):
    """The result and the gradients, under a boolean mask of the keys alone."""

    def loss(*inputs):
        y = F.scaled_dot_product_attention(*inputs, is_token, enable_gqa=True)
        return (y * g).sum(), y

    gradients, y = sg.grad(loss, (0, 1, 2), has_aux=True)(q, k, v)
    return y, *gradients


def padded_inputs(batch, queries, keys, dtype):
    """The first text is padded on the right and the second on the left. A third is empty."""
    places, is_token = np.arange(keys), np.zeros((batch, 1, 1, keys), bool)
    is_token[:1], is_token[1:2] = places < keys // 3, (places >= keys // 2) & (places % 7 > 0)
    return [*inputs_of(Case(2, 1, queries, keys, 64, batch=batch), dtype), is_token]


def padded_dims():
    batch, queries, keys = sg.Dim("batch", max=3), sg.Dim("n", max=300), sg.Dim("m", max=300)
    dynamic = {x: {0: batch, 2: queries if x in "gq" else keys} for x in "gqkv"}
    return dynamic | {"is_token": {0: batch, 3: keys}}


def paged(query, pool, table, own, window):
    """A layer's attention on a pool of pages: (page, layer, key or value, head, place, feature)."""
    (batch, width), (heads, page, features) = table.shape, pool.shape[3:]
    keys, values = (
        pool[:, 1, n][table].swapaxes(1, 2).reshape(batch, heads, width * page, features)
        for n in range(2)
    )
    places = sg.arange(width * page)
    seen = (places <= own) & (places > own - window)
    return F.scaled_dot_product_attention(query, keys, values, seen, enable_gqa=True)


def paged_inputs(lengths, count, page, window, heads=(6, 2), features=24, dtype=sg.float32):
    """The last `count` tokens of each row are its queries. All that they do not see is NaN."""
    batch, width = len(lengths), -(-max(lengths) // page) + 1
    table = np.random.default_rng(0).permutation(batch * width).reshape(batch, width)
    pool = np.full((batch * width, 2, 2, heads[1], page, features), np.nan, dtype.numpy)
    for row, length in enumerate(lengths):
        places = np.arange(max(length - count + 1 - window, 0), length)
        pairs = sample(len(places), 2, heads[1], features, dtype=dtype, seed=row)
        pool[table[row, places // page], 1, :, :, places % page] = pairs
    own = np.reshape(lengths, (batch, 1, 1, 1)) - count + np.arange(count)[:, None]
    query = sample(batch, heads[0], count, features, dtype=dtype, seed=9)
    return query, pool, table.astype(np.int32), own, np.array(window)


def assert_each_close(actual, expected, tolerance, head_axes=(-2, -1)):
    """For a result and its gradients. The result is compared by row, and they by head.

    A row of a gradient is a multiple of the differences between each weight's gradient and their
    mean. These cancel, and for a query that sees one key they cancel entirely.
    """
    for n, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_close(ours, theirs, tolerance, scale=largest(theirs, head_axes) if n else 0)


def attention_kernels(function, *arrays, **options):
    calls = plan_of(function, *arrays, **options).calls
    return [call.kernel for call in calls if isinstance(call.kernel.anchor, Attention)]
