"""What cards without Hopper's instructions get: planned anywhere, and run on any newer GPU."""

import attention_cases
import convolution_cases
import pytest
from helpers import assert_close, plan_of, sample
from older_cards import as_card

import snuggrad as sg
from snuggrad.core.named_targets import NAMED
from snuggrad.fusion.kernel import Attention, Contraction
from snuggrad.generators.families import default_configs, generate
from snuggrad.runtime.registry import get_device

DTYPES = {"t4": sg.float16, "rtx3060": sg.bfloat16}
ROWS = {"x": {0: sg.Dim("rows", max=400)}}
PRODUCTS = {
    "matmul": (lambda x, y, z: [x @ y + z], [(2, 200, 152), (2, 152, 264), (264,)], None),
    "turned": (lambda x, y: [x.T @ y.T], [(328, 136), (75, 328)], None),
    "odd matmul": (lambda x, y: [x @ y], [(131, 203), (203, 77)], None),
    "cut lines": (lambda x, y: [x[:, :43] @ y[:43, :51]], [(70, 48), (48, 56)], None),
    "bands": (lambda x, y: [x @ y], [(1400, 40), (40, 2600)], None),
    "dynamic": (lambda x, y: [x @ y, x.T @ x], [(333, 72), (72, 1100)], ROWS),
}
CONVOLUTIONS = "same", "strided", "few channels"
ATTENTIONS = "causal", "wide", "ragged and grouped", "masked", "odd sizes", "dropout", "everything"


def program(name, dtype):
    """A function, its arguments, and its dynamic axes."""
    if name in ATTENTIONS:
        case = attention_cases.CASES[name]
        return attention_cases.with_gradients(case), attention_cases.inputs_of(case, dtype), None
    if name in CONVOLUTIONS:
        *shapes, options = convolution_cases.FETCHED[name]
        function = convolution_cases.with_gradients(convolution_cases.convolution(options))
        dynamic = None
    else:
        function, shapes, dynamic = PRODUCTS[name]
    return function, [sample(*x, dtype=dtype, seed=n) for n, x in enumerate(shapes)], dynamic


def defaults(name, dtype, target):
    function, arrays, dynamic = program(name, dtype)
    calls = plan_of(function, *arrays, target=target, dynamic=dynamic).calls
    kernels = [x.kernel for x in calls if isinstance(x.kernel.anchor, Contraction | Attention)]
    return {kernel: default_configs(kernel, target)[0] for kernel in kernels}


@pytest.mark.parametrize("name", [*PRODUCTS, *CONVOLUTIONS, *ATTENTIONS])
@pytest.mark.parametrize("card", DTYPES)
def test_results_match_the_reference(compiled, card, name):
    own = get_device().target
    if not compiled.startswith("cuda") or (card != "t4" and not own.has_mma):
        pytest.skip(f"needs a GPU that is as new as the {card}")
    function, arrays, dynamic = program(name, DTYPES[card])
    with as_card(card):
        actual = sg.jit(function, dynamic=dynamic)(*arrays)
    with sg.config(device="reference"):
        expected = function(*map(sg.asarray, arrays))
    if name in ATTENTIONS:
        attention_cases.assert_each_close(actual, expected, 3e-3 if card == "t4" else 2e-2)
    else:
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["matmul", "same", "causal"])
@pytest.mark.long("same")
def test_sm_75_has_tensor_cores_for_float16_only(name):
    target = NAMED["t4"]
    assert all("Tiled" in repr(x) for x in defaults(name, sg.bfloat16, target).values())
    pytest.importorskip("cuda.bindings.nvrtc")
    from snuggrad.runtime.cuda.compiler import compile_cuda

    for kernel, config in defaults(name, sg.float16, target).items():
        source = generate(kernel, config, target)
        assert "m16n8k8" in source.text
        assert source.local_bytes <= target.local_bytes
        assert compile_cuda(source.text, target.architecture)


def test_lines_of_odd_length_are_still_copied_asynchronously():
    target = NAMED["rtx3060"]
    ((kernel, config),) = defaults("cut lines", sg.bfloat16, target).items()
    text = generate(kernel, config, target).text
    assert "cp.async" in text
    assert not any(f"{operand}[" in text for operand in ("p0", "p1"))
