"""Windows of random geometry: what TMA is told, and what the kernels compute."""

import random

import pytest
from convolution_cases import convolution, with_gradients
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.core.index import evaluate
from snuggrad.core.shapes import unflatten
from snuggrad.fusion.kernel import Contraction
from snuggrad.generators.gpu.tma_pipeline import patches_in


def random_convolution(rng, channels, groups=1):
    rank = rng.choice([1, 2, 2, 2, 3])
    taps, steps, dilations, margins = (
        [rng.choice(values) for _ in range(rank)]
        for values in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2], [0, 0, 1, 3])
    )
    space = [(n - 1) * apart + rng.randint(1, 9) for n, apart in zip(taps, dilations, strict=True)]
    inputs, outputs = rng.choices(channels, k=2)
    shapes = (rng.choice([1, 2, 8]), groups * inputs, *space), (groups * outputs, inputs, *taps)
    options = {"stride": steps, "padding": margins, "dilation": dilations, "groups": groups}
    return with_gradients(convolution(options)), shapes


def fetched_from(patches, at):
    """The offset that TMA reads for a point, or None where it gives a zero."""
    pixel = at[patches.batch] * patches.pixel.extent + at[patches.pixel]
    image, *windows = unflatten(pixel, (patches.images, *(slide.count for slide in patches.slides)))
    *_, channel = k = unflatten(at[patches.k], tuple(x.extent for x in patches.digits))
    taps, offset = dict(zip(patches.digits, k, strict=True)), image * patches.image_stride
    for slide, window in zip(patches.slides, windows, strict=True):
        position = slide.first + window * slide.step + taps.get(slide.tap, 0) * slide.dilation
        if not 0 <= position < slide.size:
            return None
        offset += position * slide.stride
    return patches.start + offset + channel if channel < patches.channels else None


def test_patches_name_the_elements_that_the_load_does():
    rng, matched = random.Random(0), 0
    for _ in range(15):
        f, shapes = random_convolution(rng, [3, 32, 40, 64, 128])
        with sg.config(device="meta"):
            plan = plan_of(f, *(sg.ones(s, dtype=sg.float16) for s in shapes), target=CUDA_TARGET)
        for kernel in (x.kernel for x in plan.calls if isinstance(x.kernel.anchor, Contraction)):
            anchor = kernel.anchor
            for ref, axis in ((anchor.left, anchor.row), (anchor.right, anchor.column)):
                if patches := patches_in(kernel, ref, axis, anchor.k):
                    load, matched = kernel.values[ref], matched + bool(patches.digits[1:])
                    for _ in range(40):
                        at = {x: rng.choice([x.high, rng.randint(0, x.high)]) for x in kernel.axes}
                        is_valid = all(evaluate(condition, at) >= 0 for condition in load.valid)
                        expected = evaluate(load.offset, at) if is_valid else None
                        assert fetched_from(patches, at) == expected, (shapes, patches)
    assert matched >= 12


@pytest.mark.parametrize("seed", range(8))
def test_random_geometries(fast_device, seed):
    rng = random.Random(seed)
    is_wide = fast_device == "cuda"  # enough channels for tensor cores
    channels, groups = ([3, 32, 40, 64], 1) if is_wide else ([1, 2, 5, 16], rng.choice([1, 1, 3]))
    f, shapes = random_convolution(rng, channels, groups)
    arrays = [sample(*shape, dtype=sg.bfloat16 if is_wide else sg.float32) for shape in shapes]
    with sg.config(device="reference"):
        expected = f(*map(sg.asarray, arrays))
    for ours, theirs in zip(sg.jit(f)(*map(sg.asarray, arrays)), expected, strict=True):
        assert_close(ours, theirs)


def test_a_dynamic_batch_and_width(fast_device):
    def f(x, weights):
        layer = convolution({"stride": 2, "padding": 1})
        return sg.value_and_grad(lambda *x: layer(*x).tanh().sum(), (0, 1))(x, weights)

    sizes = {0: sg.Dim("batch", min=1, max=4), 3: sg.Dim("width", min=3, max=12)}
    jitted = sg.jit(f, dynamic={"x": sizes})
    for batch, width in (1, 3), (3, 8), (4, 11):
        arrays = sample(batch, 3, 6, width), sample(5, 3, 3, 3) / 4
        with sg.config(device="reference"):
            loss, gradients = f(*map(sg.asarray, arrays))
        ours = jitted(*map(sg.asarray, arrays))
        for actual, expected in zip((ours[0], *ours[1]), (loss, *gradients), strict=True):
            assert_close(actual, expected, 1e-4)
