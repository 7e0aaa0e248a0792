"""Products for Hopper's families: dynamic sizes, odd sizes, split-K, and few rows."""

from convolution_cases import FETCHED, convolution, with_gradients

import snuggrad as sg

B, T, N = sg.Dim("b", max=6), sg.Dim("t", min=1, max=700), sg.Dim("n", max=300)
FEW, LONG, IMAGES = sg.Dim("few", max=40), sg.Dim("long", max=9000), sg.Dim("images", max=24)


def product(x, weights):
    return [x @ weights]


def linear(x, weights):
    return [(x @ weights.T + weights[:, 0]).tanh()]


def gram(x, weights):
    return [x.T @ weights]


def windows(name):
    (_, *image), filters, options = FETCHED[name]
    return with_gradients(convolution(options)), (IMAGES, *image), filters


# The function, and the shapes of its two arguments.
PRODUCTS = {
    "batch and length": (with_gradients(lambda x, w: x @ w.T), (B, T, 136), (200, 136)),
    "odd vocabulary": (with_gradients(lambda x, w: x @ w.T + w[:, 0]), (B, T, 72), (1001, 72)),
    "every size": (product, (B, T, N), (B, N, T)),
    "long sums": (gram, (LONG, 136), (LONG, 72)),
    "long odd sums": (product, (136, 5001), (5001, 72)),
    "few rows": (linear, (FEW, 1096), (523, 1096)),
    "few rows, turned": (product, (3, 5, 2048), (3, 2048, 328)),
    "few rows, long sums": (linear, (FEW, 20000), (256, 20000)),
    **{f"{name} convolution": windows(name) for name in ("same", "strided", "few channels")},
}


def dynamic_of(shapes):
    return {
        name: {n: size for n, size in enumerate(shape) if isinstance(size, sg.Dim)}
        for name, shape in zip(("x", "weights"), shapes, strict=True)
    }


def at_share(shape, share):
    return [max(round(x.max * share), x.min) if isinstance(x, sg.Dim) else x for x in shape]
