"""Products with dynamic sizes, odd sizes and few rows, which TMA must fetch on Hopper."""

import pytest
from helpers import CUDA_TARGET, assert_close, plan_of, sample
from matmul_cases import PRODUCTS, at_share, dynamic_of

import snuggrad as sg
from snuggrad.fusion.kernel import Contraction
from snuggrad.generators.families import default_configs, generate
from snuggrad.generators.matmul.hopper import HopperMatmul
from snuggrad.generators.matmul.skinny import SkinnyMatmul


def kernels_of(name):
    function, *shapes = PRODUCTS[name]
    inputs = (sg.zeros(at_share(x, 0.5), dtype=sg.bfloat16, device="meta") for x in shapes)
    plan = plan_of(function, *inputs, target=CUDA_TARGET, dynamic=dynamic_of(shapes))
    return [call.kernel for call in plan.calls]


@pytest.mark.parametrize("name", PRODUCTS)
def test_tma_fetches_the_operands(name):
    products = [x for x in kernels_of(name) if isinstance(x.anchor, Contraction)]
    is_skinny = name.startswith("few rows")
    wide = [x for x in products if is_skinny or min(axis.high for axis in x.axes[1:]) >= 31]
    assert wide
    for kernel in wide:
        config = default_configs(kernel, CUDA_TARGET)[0]
        assert type(config) is (SkinnyMatmul if is_skinny else HopperMatmul)
        assert generate(kernel, config, CUDA_TARGET).tensor_maps


def test_a_dynamic_k_is_split_with_no_copy():
    product, _ = kernels_of("long sums")
    assert product.anchor.batch.extent == 8


def test_no_tile_runs_on_into_the_next_part_of_a_split_k():
    product, _ = kernels_of("few rows, long sums")
    config = SkinnyMatmul.default(product, CUDA_TARGET)
    assert product.anchor.k.extent % 128 == 64
    assert {x.block_k for x in (config, *config.variants(product, CUDA_TARGET))} == {64}


@pytest.mark.parametrize("name", PRODUCTS)
def test_one_program_serves_every_size(name, compiled):
    if compiled != "cuda":
        pytest.skip("only tensor cores treat 16-bit floats differently")
    function, *shapes = PRODUCTS[name]
    jitted = sg.jit(function, dynamic=dynamic_of(shapes))
    for share in (0.37, 1, 0, 0.09, 0.61):
        arrays = [(sample(*at_share(x, share)) / 8).astype(sg.bfloat16.numpy) for x in shapes]
        expected = function(*(sg.asarray(x, device="reference") for x in arrays))
        for ours, theirs in zip(jitted(*map(sg.asarray, arrays)), expected, strict=True):
            assert_close(ours, theirs)
