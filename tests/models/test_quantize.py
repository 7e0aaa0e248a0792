"""Packed weights: their values, their products, and what they take."""

import dataclasses

import gguf
import llvmlite.binding as llvm
import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, plan_of

import snuggrad as sg
from snuggrad.fusion.kernel import Contraction
from snuggrad.generators.families import default_configs, generate
from snuggrad.generators.matmul.cpu_blocks import BlockScaledMatmul
from snuggrad.models.quantize import GGUF_KINDS, KINDS, Quantized, linear
from snuggrad.runtime.cpu.compiler import Compiler, Processor
from snuggrad.runtime.cpu.device import describe
from snuggrad.runtime.registry import get_device

# Where a block's float16 fields start.
FLOATS = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


integer_product = sg.no_grad()(linear)
input_gradient = sg.grad(lambda x, weight: (linear(x, weight) ** 2).sum())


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


def kernel_of(kind, rows, target):
    weight, _ = packed(kind, (40, 256), "cpu")
    x = sg.zeros((rows, 256), device="cpu")
    return plan_of(lambda x: integer_product(x, weight), x, target=target).calls[-1].kernel


@pytest.mark.parametrize("kind", KINDS)
def test_integer_dot_products_serve_every_kind(kind):
    target = get_device("cpu").target
    for rows in (1, 9):
        assert BlockScaledMatmul.applies(kernel_of(kind, rows, target), target)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q6_K"])
def test_other_processors_give_the_same_bits(kind, monkeypatch):
    """Without VNNI, also where every product is the largest, which `pmaddubsw` could saturate."""
    device, (weight, _), x = get_device("cpu"), packed(kind, (40, 256), "cpu"), activations(5, 256)
    for name, part in weight.named_buffers():
        if name in ("codes", "highs"):
            part[0] = part.dtype.highest
    x[0], x[1] = 1, -1
    results = []
    for lacks in ({}, {"has_vnni": False}, {"has_vnni": False, "has_pmaddubsw": False}):
        monkeypatch.setattr(device, "_target", dataclasses.replace(device._target, **lacks))
        product = sg.jit(lambda x: integer_product(x, weight))
        results.append(product(sg.asarray(x, device="cpu")).numpy())
    assert all(np.array_equal(result, results[0]) for result in results)


def test_a_vector_product_with_one_scale_for_each_tensor_is_a_sum():
    def product(x, w, scale):  # as an ONNX model in QDQ form has it
        return (x.astype(sg.float32) * scale) @ (w.astype(sg.float32) * scale)

    arrays = np.ones((8, 64), np.int8), np.ones((64, 1), np.int8), np.float32(0.1)
    plan = plan_of(product, *map(sg.asarray, arrays), target=get_device("cpu").target)
    assert not any(isinstance(call.kernel.anchor, Contraction) for call in plan.calls)


def on_h100(kind, rows, function=integer_product):
    weight = Quantized(kind, sg.zeros((8192, 1024), device="meta"))
    x = sg.zeros((rows, 1024), dtype=sg.bfloat16, device="meta")
    kernels = [
        x.kernel for x in plan_of(lambda x: function(x, weight), x, target=CUDA_TARGET).calls
    ]
    return [(kernel, default_configs(kernel, CUDA_TARGET)[0]) for kernel in kernels]


@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_multiplies_on_tensor_cores(kind):
    def families(*arguments):
        return [type(config).__name__ for _, config in on_h100(kind, *arguments)]

    assert families(2048) == ["GpuMap", "HopperMatmul"]
    assert families(32) == ["WarpMatmul"]
    assert families(1) == ["WarpGemv"]
    in_training = families(2048, input_gradient)  # no temporary lives until the backward pass
    assert in_training == ["GpuMap", "HopperMatmul"] * 2


@pytest.mark.parametrize("offload", [False, True])
def test_a_budget_without_room_for_a_temporary_dequantises_in_the_product(offload):
    weight = Quantized("int4", sg.zeros((8192, 4096), device="meta"))
    x = sg.zeros((256, 4096), dtype=sg.bfloat16, device="meta")
    step = sg.jit(lambda x: input_gradient(x, weight), memory=8192 * 4096 * 2, offload=offload)
    assert step.plan(x, target="h100").fits


@pytest.mark.parametrize("kind", ["int4", "int8", "Q4_K"])
def test_a_gradient_of_many_rows_passes_through_packed_weights(compiled, kind):
    if compiled != "cuda":
        pytest.skip("only tensor cores take a dequantised temporary")
    weight, values = packed(kind, (320, 256))
    x = activations(200, 256).astype(sg.bfloat16.numpy)
    expected = 2 * (x.astype(np.float32) @ values.T) @ values
    actual = sg.jit(lambda x: input_gradient(x, weight))(x)
    assert_close(actual, expected.astype(sg.bfloat16.numpy))


@pytest.mark.parametrize("rows", [1, 32])
def test_the_widest_kind_compiles_for_cuda(rows):
    pytest.importorskip("cuda.bindings.nvrtc")
    from snuggrad.runtime.cuda.compiler import compile_cuda

    ((kernel, config),) = on_h100("Q5_K", rows)
    assert compile_cuda(generate(kernel, config, CUDA_TARGET).text, "sm_90").startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", [sg.bfloat16, sg.float16], ids=str)
@pytest.mark.parametrize("kinds", [*([kind] for kind in KINDS), ["Q4_K", "Q6_K"], ["int8", "int4"]])
def test_one_row_of_16_bits_rounds_no_weight(compiled, kinds, dtype):
    if compiled != "cuda":
        pytest.skip("only tensor cores treat 16-bit floats differently")
    weights, values = zip(*(packed(kind, (21, 4352)) for kind in kinds), strict=True)
    x = activations(1, 4352).astype(dtype.numpy)
    product = sg.jit(lambda x: [x.astype(sg.float32) @ own.dequantized().mT for own in weights])
    for ours, matrix in zip(product(sg.asarray(x)), values, strict=True):
        assert_product(ours.numpy(), x, matrix)


@pytest.mark.parametrize(("kind", "rows"), [("Q4_0", 1), ("Q5_K", 1), ("Q6_K", 3)])
def test_float_products_on_every_device(compiled, kind, rows):
    (weight, values), x = packed(kind, (21, 256)), activations(rows, 256)
    assert_product(linear(sg.asarray(x), weight).numpy(), x, values)


@pytest.mark.parametrize(
    ("kind", "triple", "name", "features", "instruction"),
    [
        ("Q4_0", "x86_64-linux-gnu", "haswell", "+sse2,+avx,+avx2,+fma,+f16c", "vpmaddubsw"),
        ("Q4_K", "x86_64-linux-gnu", "alderlake", "+sse2,+avx,+fma,+f16c,+avxvnni", "vpdpbusd"),
        ("Q8_0", "aarch64-linux-gnu", "neoverse-n1", "+neon,+dotprod", "sdot"),
    ],
)
def test_other_processors_use_their_dot_products(kind, triple, name, features, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = describe(processor := Processor(triple, name, features))
    kernel = kernel_of(kind, 3, target)
    source = generate(kernel, default_configs(kernel, target)[0], target)
    assert instruction in Compiler(processor).assembly(source.text)


def test_only_a_row_that_is_not_finite_gives_such_results():
    (weight, values), x = packed("Q8_0", (40, 256), "cpu"), activations(5, 256)
    x[0, 3], x[1, 70], x[2], x[3] = np.nan, -np.inf, 0, 1e-44
    ours = integer_product(sg.asarray(x, device="cpu"), weight).numpy()
    assert not np.isfinite(ours[:2]).any()
    assert (np.abs(ours[2:4]) < 1e-38).all()
    assert_product(ours[4:], rounded(x[4:]), values)
