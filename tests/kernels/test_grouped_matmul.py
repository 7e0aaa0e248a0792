"""Products with gathered matrices, and the tiles that route tokens to them."""

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, plan_of, sample

import snuggrad as sg
from snuggrad.fusion.kernel import Contraction
from snuggrad.generators.families import default_configs, generate
from snuggrad.generators.matmul.grouped import length_of_rows
from snuggrad.nn.functional.grouped import Tiles
from snuggrad.runtime.registry import get_device
from snuggrad.search.bench import Bench, arguments_of

EXPERTS = 5


def routed(x, weights, choices):
    tiles = Tiles(choices, len(weights))
    products = tiles.multiply(tiles.dispatch(x), lambda rows: rows @ weights[tiles.owners].mT)
    return tiles.collect(products)


def routings(tokens):
    """Even, all to the first two or the last two, and at random."""
    numbers = np.arange(tokens)[:, None]
    yield (numbers + np.arange(2)) % EXPERTS
    yield numbers * 0 + [0, 1]
    yield numbers * 0 + [4, 3]
    yield sample(tokens, EXPERTS).argsort(1)[:, :2]


def products_in(plan):
    return [x.kernel for x in plan.calls if isinstance(x.kernel.anchor, Contraction)]


@pytest.mark.long("opencl")
@pytest.mark.parametrize("most", [3, 70])
def test_any_routing_of_any_length_gives_the_products_and_their_gradients(device, most):
    def step(x, weights, choices, upstream):
        x, weights = (y.detach().requires_grad_() for y in (x, weights))
        (result := routed(x, weights, choices)).backward(upstream)
        return result.detach(), x.grad, weights.grad

    length = {0: sg.Dim("tokens", max=most)}
    step = sg.jit(step, dynamic=dict.fromkeys(("x", "choices", "upstream"), length))
    for tokens in {0, 1, most // 2, most}:
        x, upstream = sample(tokens, 20), sample(tokens, 2, 36)
        for choices in routings(tokens):
            weights, gradient = sample(EXPERTS, 36, 20), np.zeros((EXPERTS, 36, 20), np.float32)
            weights[np.setdiff1d(range(EXPERTS), choices)] = np.nan  # which must stay unseen
            np.add.at(gradient, choices, upstream[..., None] * x[:, None, None])
            expected = (
                np.einsum("ti,tkoi->tko", x, weights[choices]),
                np.einsum("tko,tkoi->ti", upstream, weights[choices]),
                gradient,
            )
            actual = step(*map(sg.asarray, (x, weights, choices, upstream)))
            for ours, theirs in zip(actual, expected, strict=True):
                assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize(("experts", "k"), [(1, 1), (2, 2), (5, 1), (16, 1)])
def test_the_most_wasteful_routing_has_enough_tiles(experts, k):
    """Each group but the last has one row more than whole tiles hold."""
    for tokens in (33, 64, 128, 205):
        with sg.config(device="reference"):
            x, first = sg.asarray(sample(tokens, 1)), np.arange(k)
            height = Tiles(sg.zeros((tokens, k), dtype=sg.int64), experts).dispatch(x).shape[1]
            extra = (tokens - experts) // height
            sizes = [1 + height * (n < extra) for n in range(experts)]
            own = np.repeat(np.arange(experts), sizes)[:tokens]
            own = np.pad(own, (0, tokens - len(own)))
            choices, weights = (own[:, None] + first) % experts, sample(experts, 1, 1)
            expected = x.numpy()[:, None] * weights[choices, 0]
            assert_close(routed(x, sg.asarray(weights), sg.asarray(choices)), expected)


@pytest.mark.parametrize("rows", [1, 9])
def test_a_matrix_that_is_not_there_is_an_error(fast_device, rows):
    x, weights = sg.asarray(sample(2, rows, 8)), sg.asarray(sample(3, 8, 8))
    with pytest.raises(sg.SnuggradError, match="out of range"):
        (x @ weights[sg.asarray([1, 2]) + 1]).numpy()


def test_a_product_that_is_also_used_unmasked_skips_nothing():
    def both(x, weights, owners, lengths):
        product = x @ weights[owners]
        rows = sg.broadcast_to(sg.arange(9)[:, None], product.shape)
        return sg.where(rows < lengths[:, None, None], product, 0), product

    arguments = sample(2, 9, 8), sample(3, 8, 8), np.array([2, 0]), np.array([0, 4])
    (kernel,) = products_in(plan_of(both, *arguments, target=CUDA_TARGET))
    assert length_of_rows(kernel) is None


def large_case(dtype):
    return sample(160, 64, dtype=dtype), sample(EXPERTS, 96, 64, dtype=dtype), next(routings(160))


@pytest.mark.long("opencl")
def test_other_configs_agree_with_the_default(compiled):
    device, (kernel,) = get_device(), products_in(plan_of(routed, *large_case(sg.float32)))
    assert length_of_rows(kernel) is not None
    bench = Bench(device, arguments_of(kernel), is_cold=False)
    for default in default_configs(kernel, device.target):
        for config in (default, *list(default.neighbours(kernel, device.target))[::4]):
            source = generate(kernel, config, device.target)
            assert bench.measure(source, cutoff=0) is not None, config


def test_tensor_cores_fetch_the_chosen_matrix_in_place():
    pytest.importorskip("cuda.bindings.nvrtc")
    from snuggrad.runtime.cuda.compiler import compile_cuda

    (kernel,) = products_in(plan_of(routed, *large_case(sg.bfloat16), target=CUDA_TARGET))
    assert kernel.lookups and length_of_rows(kernel) is not None
    text = generate(kernel, default_configs(kernel, CUDA_TARGET)[0], CUDA_TARGET).text
    assert "mma.sync" in text
    assert compile_cuda(text, "sm_90").startswith(b"\x7fELF")
