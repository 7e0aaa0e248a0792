"""The shapes and options that convolutions are tested with."""

import snuggrad as sg
from snuggrad.nn import functional as F

CONVOLUTIONS = {
    "same": ((2, 16, 7, 6), (5, 16, 3, 3), {"padding": 1}),
    "few channels": ((2, 3, 11, 9), (4, 3, 7, 7), {"padding": 3, "stride": 2}),
    "strided": ((2, 17, 8, 7), (6, 17, 3, 3), {"padding": 1, "stride": 2}),
    "unequal steps": ((1, 2, 13, 9), (3, 2, 4, 5), {"padding": (3, 0), "stride": (3, 2)}),
    "steps past the filter": ((2, 4, 9, 10), (3, 4, 1, 2), {"stride": (2, 3)}),
    "patches": ((2, 3, 9, 8), (5, 3, 4, 4), {"stride": 4}),
    "dilated": ((1, 4, 12, 11), (2, 4, 3, 2), {"dilation": 2, "stride": (1, 2), "padding": 1}),
    "grouped": ((2, 6, 7, 7), (9, 2, 3, 3), {"groups": 3, "stride": 2, "padding": 1}),
    "depthwise": ((2, 6, 7, 7), (6, 1, 3, 3), {"groups": 6, "padding": 1}),
    "strided depthwise": ((2, 4, 7, 8), (8, 1, 3, 3), {"groups": 4, "stride": 2}),
    "wide depthwise": ((2, 3, 9, 37), (6, 1, 3, 5), {"groups": 3, "padding": 2}),
    "wide grouped": ((1, 6, 5, 70), (9, 2, 3, 3), {"groups": 3, "stride": 2, "padding": 1}),
    "narrow groups": ((2, 24, 9, 5), (12, 4, 3, 3), {"groups": 6, "padding": 1}),
    "many pixels": ((2, 16, 46, 45), (3, 16, 3, 3), {"padding": 1}),
    "line": ((2, 5, 14), (3, 5, 3), {"stride": 2, "padding": 4}),
    "volume": ((1, 2, 5, 6, 4), (3, 2, 3, 2, 3), {"stride": 2, "padding": 1}),
}


FETCHED = {
    "same": ((4, 64, 14, 12), (96, 64, 3, 3), {"padding": 1}),
    "valid": ((3, 128, 9, 11), (64, 128, 3, 3), {}),
    "strided": ((5, 64, 14, 13), (128, 64, 3, 3), {"padding": 1, "stride": 2}),
    "pointwise strided": ((4, 128, 14, 14), (64, 128, 1, 1), {"stride": 2}),
    "ragged channels": ((3, 40, 9, 10), (72, 40, 3, 3), {"padding": 1}),
    "dilated": ((2, 64, 15, 15), (64, 64, 3, 3), {"padding": 2, "dilation": 2}),
    "few channels": ((3, 3, 32, 30), (64, 3, 7, 7), {"padding": 3, "stride": 2}),
    "long sums": ((64, 64, 14, 14), (64, 64, 3, 3), {"padding": 1}),
    "line": ((3, 80, 50), (64, 80, 3), {"padding": 1}),
    "volume": ((2, 64, 5, 6, 7), (64, 64, 3, 3, 3), {"padding": 1}),
}


def with_gradients(f):
    def run(x, weights):
        def loss(x, weights):
            result = f(x, weights)
            mix = sg.arange(result.size, device=x.device).reshape(result.shape) % 7 - 3
            return (result * mix.astype(x.dtype)).sum()

        return f(x, weights), *sg.grad(loss, argnums=(0, 1))(x, weights)

    return run


def convolution(options):
    return lambda x, weights: getattr(F, f"conv{x.ndim - 2}d")(x, weights, **options)
