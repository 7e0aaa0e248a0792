"""The steps of random float programs. Each maps (batch, length, features) to the same three axes.

A step keeps values near one, so that halves neither overflow nor vanish. It never changes a dynamic
axis, nor chooses by its size, so a seed gives one program at every size.
"""

import math

import snuggrad as sg
from snuggrad.nn import functional as F

UNARY = [
    *[sg.tanh, sg.sin, F.sigmoid, F.silu, F.gelu, F.softplus, F.elu, F.relu],
    lambda x: F.gelu(x, "tanh"),
    lambda x: 0.5 * x * (1 + sg.erf(x / math.sqrt(2))),
    lambda x: 0.5 * x * (1 + sg.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    lambda x: sg.exp(-x * x),
    lambda x: sg.log(1 + x * x),
    lambda x: x / sg.sqrt(1 + x * x),
]
BINARY = [sg.add, sg.subtract, sg.multiply, sg.maximum, lambda x, y: x / (1 + y * y)]


def _along(axis, part):
    return (*[slice(None)] * axis, part)


def activation(draw, x):
    return draw.choice(UNARY)(x)


def combine(draw, x):
    return draw.choice(BINARY)(x, draw.like(x, [axis for axis in range(3) if draw.chance(0.7)]))


def scale_by_argument(draw, x):
    gain = draw.gain()
    return x * gain if draw.chance(0.5) else x / (1 + gain * gain) - gain


def residual(draw, x):
    return x + draw.choice([activation, normalise, softmax, scan])(draw, x)


def cast(draw, x):
    return x.astype(draw.choice([sg.float32, sg.float32, draw.dtype, sg.bfloat16, sg.float16]))


def linear(draw, x):
    features, outputs = x.shape[2], draw.side()
    weight = draw.operand((outputs, features), x.dtype, features**-0.5)
    return F.linear(x, weight, draw.operand((outputs,), x.dtype) if draw.chance(0.5) else None)


def batched_product(draw, x):
    """Over the length, which may be dynamic, and then over the features."""
    gram = x.mT @ draw.like(x, [0, 1, 2]) / math.sqrt(draw.bound(x, 1))
    return x @ gram / math.sqrt(x.shape[2])


def reduce(draw, x):
    axis = draw.choice([0, 1, 2])
    function = draw.choice([sg.mean, sg.mean, sg.var, sg.max, sg.min])
    total = function(x, axis, keepdims=True)
    return total if axis != draw.dynamic_axis and draw.chance(0.3) else x - total


def scan(draw, x):
    axis = draw.choice([1, 2])
    return x.cumsum(axis) / draw.bound(x, axis)


def softmax(draw, x):
    return draw.choice([F.softmax, F.log_softmax, _spelled_softmax])(x, draw.choice([1, 2, 2]))


def _spelled_softmax(x, axis):
    powers = (x - x.max(axis, keepdims=True)).exp()
    return powers / powers.sum(axis, keepdims=True)


def normalise(draw, x):
    shape, eps = x.shape[2:], draw.choice([1e-2, 0.1])
    weight, bias = (draw.operand(shape, x.dtype) for _ in range(2))
    centred = x - x.mean(2, keepdims=True)
    return draw.choice(
        [
            lambda: F.layer_norm(x, shape, weight, bias, eps),
            lambda: F.rms_norm(x, shape, weight, eps),
            lambda: centred / sg.sqrt((centred * centred).mean(2, keepdims=True) + eps) + bias,
            lambda: x / sg.sqrt((x * x).mean(2, keepdims=True) + eps) * weight,
        ]
    )()


def transpose(draw, x):
    return x.swapaxes(*draw.random.sample(draw.fixed_axes, 2))


def cut(draw, x):
    axis = draw.choice(draw.fixed_axes)
    start = min(draw.choice([0, 1, 3, 8, 16]), x.shape[axis] // 2)
    return x[_along(axis, slice(start, None, draw.choice([1, 1, 1, 2, -1])))]


def join(draw, x):
    axis = draw.choice(draw.fixed_axes)
    if draw.chance(0.5):
        return sg.concat([x, draw.like(x, [0, 1, 2])[_along(axis, slice(8))]], axis)
    return sg.pad(x, [(draw.choice([0, 1, 8]), 1) if a == axis else (0, 0) for a in range(3)])


def gather(draw, x):
    axis = draw.choice(draw.fixed_axes)
    size = x.shape[axis]
    if draw.chance(0.5):
        return sg.take(x, draw.indices((min(draw.side(), 2 * size),), size), axis)
    return sg.take_along_axis(x, draw.like(x, [0, 1, 2], below=size), axis)


def scatter(draw, x):
    axis = draw.choice(draw.fixed_axes)
    size, base = x.shape[axis], draw.like(x, [0, 1, 2])
    if draw.chance(0.4):
        return sg.index_add(base, axis, draw.indices((size,), size), x)
    if draw.chance(0.5):
        return sg.scatter_add(base, axis, draw.like(x, [0, 1, 2], below=size), x)
    key, result = _along(axis, slice(draw.random.randrange(size), None, 2)), x.copy()
    result[key] = base[key]
    return result


def attention(draw, x):
    """With keys from `x` itself or from elsewhere, and heads that may share them."""
    batch, length, _ = x.shape
    size = draw.choice([32, 64, 64, 128, 40] if draw.is_large else [1, 4, 8, 17, 32])
    key_heads, group = draw.choice([(1, 1), (2, 1), (1, 2)] + ([] if draw.is_large else [(2, 3)]))

    def heads(count):
        weight = draw.operand((x.shape[2], count * size), x.dtype, x.shape[2] ** -0.5)
        return (x @ weight).reshape(batch, length, count, size).swapaxes(1, 2)

    query, most = heads(key_heads * group), draw.bound(x, 1)
    if draw.chance(0.3):
        key, value, most_keys = heads(key_heads), heads(key_heads), most
    else:
        most_keys = draw.side()
        shape = draw.bound(x, 0), key_heads, most_keys, size
        key, value = (draw.operand(shape, x.dtype)[:batch] for _ in range(2))
        if draw.chance(0.3):
            key, value = _through_pages(draw, shape, batch, x.dtype)
    if draw.may_write and draw.dynamic_axis is None and draw.chance(0.5):
        key, value, most_keys = *_through_caches(draw, key, value), None
    mask, kind = None, draw.choice(["none", "causal", "boolean", "additive", "range"])
    if kind == "range":  # every query sees some key
        own = draw.indices((draw.bound(x, 0), 1, most, 1), most_keys or 9)[:batch, :, :length]
        own, places = own % sg.full((), key.shape[2]), sg.arange(key.shape[2])
        mask = (places <= own) & (places > own - draw.choice([1, 7, 1000]))
    if most_keys and kind in ("boolean", "additive"):
        rows = draw.choice([1, most])
        if kind == "boolean":  # every query sees the first key
            mask = (draw.indices((rows, most_keys), 3) > 0) | (sg.arange(most_keys) == 0)
        else:
            mask = draw.operand((rows, most_keys), x.dtype)
        mask = mask[: length if rows > 1 else 1, : key.shape[2]]
    scale, is_spelled = draw.choice([size**-0.5, size**-0.5, 0.11]), draw.chance(0.4)
    softmax, fill = draw.choice([F.softmax, _spelled_softmax]), draw.choice([-math.inf, -1e4])
    cap = draw.choice([2, 30]) if is_spelled and draw.chance(0.3) else 0
    if draw.is_oracle:  # a gradient through the maximum would cancel the rounding that it measures
        softmax, is_spelled = F.softmax, True
    if is_spelled:
        y = _spelled_attention(query, key, value, mask, kind == "causal", scale, cap, softmax, fill)
    else:
        y = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=kind == "causal", scale=scale, enable_gqa=group > 1
        )
    return y.swapaxes(1, 2).reshape(batch, length, key_heads * group * size)


def _through_pages(draw, shape, batch, dtype):
    """Keys and values of that shape, gathered from a pool by a table that may repeat pages."""
    (rows, heads, keys, size), page = shape, draw.choice([4, 12, 16, 64])
    width = -(-keys // page)
    pool = draw.operand((width + 1, 2, heads, page, size), dtype)
    table = draw.indices((rows, width), width + 1)[:batch]
    for n in range(2):
        pages = pool[:, n][table].swapaxes(1, 2)
        yield pages.reshape(batch, heads, width * page, size)[:, :, :keys]


def _through_caches(draw, *news):
    """Writes keys and values into KV caches at a position that moves, and reads up to there."""
    batch, heads, count, size = news[0].shape
    start = draw.position()
    for new in news:
        cache = draw.state((batch, heads, count + draw.LAST_POSITION, size), new.dtype)
        cache[:, :, start : start + count] = new
        yield cache[:, :, : start + count]


def _spelled_attention(query, key, value, mask, is_causal, scale, cap, softmax, fill):
    if (group := query.shape[1] // key.shape[1]) > 1:
        shape = *key.shape[:2], group, *key.shape[2:]
        key, value = (
            sg.broadcast_to(x[:, :, None], shape).reshape(*query.shape[:2], *key.shape[2:])
            for x in (key, value)
        )
    scores = query @ key.mT * scale
    scores = sg.tanh(scores / cap) * cap if cap else scores
    if is_causal:
        mask = sg.arange(key.shape[2]) <= sg.arange(query.shape[2])[:, None]
    if mask is not None:
        scores = sg.where(mask, scores, fill) if mask.dtype is sg.bool else scores + mask
    return softmax(scores, -1) @ value


def image_layers(draw, x):
    """The length becomes one or two spatial axes, and the features become channels."""
    batch, length, channels = x.shape
    heights = [n for n in range(2, length // 2 + 1) if length % n == 0]
    space = (length,)
    if heights and draw.chance(0.85):
        height = draw.choice(heights)
        space = height, length // height
    image = (x.mT if draw.chance(0.6) else x).reshape(batch, channels, *space)
    image = draw.choice([convolve, convolve, convolve, pool])(draw, image)
    if draw.chance(0.5):
        image = draw.choice([convolve, pool, normalise_image, activation])(draw, image)
    return image.reshape(batch, image.shape[1], math.prod(image.shape[2:])).mT


def convolve(draw, x):
    channels, space = x.shape[1], x.shape[2:]
    groups = draw.choice([1, 1, 1, *(n for n in (2, 3, channels) if channels % n == 0)])
    outputs = groups * max(min(draw.side(), 128) // groups, 1)
    window = [draw.choice([1, 2, 3, 3] if draw.is_large else [1, 2, 3, 3, 5]) for _ in space]
    stride, dilation = ([draw.choice([1, 1, 1, 2, most]) for _ in space] for most in (3, 1))
    reach = [(size - 1) * apart + 1 for size, apart in zip(window, dilation, strict=True)]
    scale = (channels // groups * math.prod(window)) ** -0.5
    bias = draw.operand((outputs,), x.dtype) if draw.chance(0.5) else None
    if draw.chance(0.25) and math.prod(space) * math.prod(stride) < 1000:
        weight = draw.operand((channels, outputs // groups, *window), x.dtype, scale)
        padding = [draw.random.randint(0, (n - 1) // 2) for n in reach]
        extra = [draw.random.randrange(step) for step in stride]
        function = F.conv_transpose1d if len(space) == 1 else F.conv_transpose2d
        return function(x, weight, bias, stride, padding, extra, groups, dilation)
    weight = draw.operand((outputs, channels // groups, *window), x.dtype, scale)
    padding = [
        max(draw.choice([0, 1, n // 2]), (n - size + 1) // 2)
        for n, size in zip(reach, space, strict=True)
    ]
    function = F.conv1d if len(space) == 1 else F.conv2d
    return function(x, weight, bias, stride, padding, dilation, groups)


def pool(draw, x):
    space, kind = x.shape[2:], draw.choice(["max", "avg", "avg", "adaptive_avg"])
    function = getattr(F, f"{kind}_pool{len(space)}d")
    if kind == "adaptive_avg":
        return function(x, [draw.random.randint(1, min(size, 4)) for size in space])
    window = [min(draw.choice([2, 3]), size) for size in space]
    stride = [draw.choice([1, 2, 3]) for _ in space]
    padding = [draw.random.randint(0, size // 2) for size in window]
    options = {"count_include_pad": draw.chance(0.5)} if kind == "avg" else {}
    return function(x, window, stride, padding, ceil_mode=draw.chance(0.3), **options)


def normalise_image(draw, x):
    channels = x.shape[1]
    weight, bias = (draw.operand((channels,), x.dtype) for _ in range(2))
    if draw.chance(0.5) or math.prod(x.shape[2:]) == 1:
        groups = draw.choice([n for n in (1, 2, 4, channels) if channels % n == 0])
        return F.group_norm(x, groups, weight, bias, eps=1e-2)
    running = [draw.state((channels,), x.dtype) if draw.may_write else None for _ in range(2)]
    return F.batch_norm(x, *running, weight, bias, training=True, eps=1e-2)


def in_scan(step, draw, x):
    """Long enough, at times, for a budget to checkpoint it and for its weights to be packed."""

    def body(carry, gain):
        return (carry + gain * x) / 2, step(draw, carry)

    gains = draw.operand((draw.choice([1, 2, 3, 10]),), x.dtype)
    return sg.scan(body, x, gains, reverse=draw.chance(0.5))[1].mean(0)


def in_cond(step, draw, x):
    def taken():
        results.append(step(draw, x))
        return results[0]

    results = []
    return sg.cond(draw.indices((), 4), taken, lambda: sg.ones_like(results[0]))


STEPS = [
    *[activation, combine, linear, attention, image_layers] * 3,
    *[normalise, cut, scale_by_argument] * 2,
    *[residual, cast, batched_product, reduce, scan, softmax, transpose, join, gather, scatter],
]
