"""Packed weights: their values, their products, and what they take."""

import gguf
import numpy as np
import pytest

import snuggrad as sg
from snuggrad.models.quantize import GGUF_KINDS, KINDS, Quantized, linear

# Where a block's float16 fields start.
FLOATS = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


integer_product = sg.no_grad()(linear)


def packed(kind, shape, device=None):
    """A random matrix, and its values. Every bit of a GGUF block is random but its floats'."""
    random, weight = np.random.default_rng(0), Quantized(kind, sg.zeros(shape, device=device))
    if kind not in GGUF_KINDS:
        made = Quantized(kind, sg.zeros(shape, device="reference"))
        made.quantize(random.standard_normal(shape, np.float32))
        weight.load_state_dict({name: x.numpy() for name, x in made.state_dict().items()})
        return weight, made.dequantized().numpy()
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    for at in FLOATS.get(kind, (0,)):
        floats = random.standard_normal((len(blocks), 1)).astype(np.float16) / 256
        blocks[:, at : at + 2] = floats.view(np.uint8)
    weight.fill(blocks := blocks.reshape(*shape[:-1], -1))
    return weight, gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind])


def rounded(x):
    blocks = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % 32)])
    blocks = blocks.reshape(*x.shape[:-1], -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    steps = np.rint(blocks / np.where(scales > 0, scales, 1))
    return (steps * scales).reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


def assert_product(ours, x, matrix):
    """Within float32's rounding of the terms' sizes."""
    x, matrix = x.astype(np.float64), matrix.astype(np.float64).mT
    assert (np.abs(ours - x @ matrix) <= 1e-6 * (np.abs(x) @ np.abs(matrix))).all()


def activations(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@pytest.mark.parametrize("kind", GGUF_KINDS)
def test_blocks_dequantize_to_what_gguf_gives(kind):
    weight, values = packed(kind, (21, 512), "cpu")
    rows = np.array([[20, 0], [3, 17]])
    assert np.array_equal(weight.dequantized(sg.asarray(rows, device="cpu")).numpy(), values[rows])
    assert np.array_equal(weight.to("reference").dequantized().numpy(), values)
    bits = sum(x.numpy().nbytes for x in weight.buffers()) * 8 / values.size
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    assert bits <= size * 8 / weights + 0.125


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_gives_the_same_bits_in_any_batch(kind):
    (weight, values), x = packed(kind, (40, 512), "cpu"), activations(23, 512)
    x[1, :32], x[2] = 0, x[2] * 1e20
    product = sg.jit(
        lambda x: integer_product(x, weight), dynamic={"x": {0: sg.Dim("rows", max=64)}}
    )
    whole = product(sg.asarray(x, device="cpu")).numpy()
    assert_product(whole, rounded(x), values)
    for count in (1, 2, 4, 7):
        assert np.array_equal(product(sg.asarray(x[-count:], device="cpu")).numpy(), whole[-count:])


@pytest.mark.parametrize("place", ["reference", "cpu"])
def test_chosen_experts_are_read_in_place(place):
    (weight, values), x = packed("Q4_K", (3, 20, 256), place), activations(4, 1, 256)
    chosen = np.array([2, 0, 2, 1])
    ours = integer_product(sg.asarray(x, device=place), weight, sg.asarray(chosen, device=place))
    assert_product(ours.numpy(), rounded(x), values[chosen])


def test_nothing_is_rounded_while_gradients_are_recorded():
    (weight, values), x = packed("int4", (20, 72), "cpu"), activations(5, 72)
    x, gradient = sg.asarray(x, device="cpu").requires_grad_(), activations(5, 20)
    (linear(x, weight) * sg.asarray(gradient, device="cpu")).sum().backward()
    assert_product(linear(x, weight).numpy(), x.numpy(), values)
    assert_product(x.grad.numpy(), gradient, values.T)


def test_a_state_dict_is_the_same_on_every_device():
    plain, _ = packed("Q5_K", (21, 256), "reference")
    other = Quantized("Q5_K", sg.zeros((21, 256), device="cpu"))
    other.load_state_dict(plain.state_dict())
    for name, x in other.state_dict().items():
        assert np.array_equal(x.numpy(), getattr(plain, name).numpy())
    with pytest.raises(IndexError):  # a row of the padding
        other.dequantized(sg.asarray([21], device="cpu")).numpy()


def test_what_does_not_fit_is_refused():
    weight = Quantized("Q4_0", like := sg.zeros((4, 64), device="reference"))
    for call, message in [
        (lambda: Quantized("Q2_K", like), "not 'Q2_K'"),
        (lambda: Quantized("Q4_K", like), "blocks of 256"),
        (lambda: weight.fill(np.zeros((4, 35), np.uint8)), r"takes uint8 \(4, 36\)"),
        (lambda: weight.quantize(np.zeros((4, 64))), "cannot be made from floats"),
        (lambda: linear(like[:, :40], weight), r"shape \(4, 40\)"),
    ]:
        with pytest.raises(sg.SnuggradError, match=message):
            call()
