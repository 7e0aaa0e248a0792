"""The kernels of quantised models and of `NonMaxSuppression` compile for a GPU that is not here."""

import numpy as np
import pytest
from helpers import CUDA_TARGET
from onnx_texts import integers, normal, parsed

from snuggrad.engine.control import spliced
from snuggrad.frontend.jit import function
from snuggrad.generators.families import default_configs, generate
from snuggrad.onnx import load

pytestmark = pytest.mark.peers  # for their time

NODES = {
    "dynamic": "q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z) y = Cast<to=1>(p)",
    "convolution": """q = QuantizeLinear(x, scale, zero) c = QLinearConv<pads=[1, 1]>(q, scale,
        zero, filters, scale, zero, scale, zero) y = DequantizeLinear(c, scale, zero)""",
    "4 bits": "y = com.microsoft.MatMulNBits<K=32, N=8, block_size=32>(x, codes, scales)",
    "suppression": """boxes = Transpose<perm=[0, 2, 1]>(x)
        kept = NonMaxSuppression(boxes, x, most, scale, scale) y = Cast<to=1>(kept)""",
}
WEIGHTS = {
    "w": integers(np.int8, 32, 24),
    "filters": integers(np.uint8, 8, 4, 3),
    "codes": integers(np.uint8, 8, 1, 16),
    "scales": normal(8),
    "scale": np.float32(0.1),
    "zero": np.uint8(120),
    "most": np.array([5]),
}


@pytest.mark.parametrize("case", NODES)
def test_the_kernels_compile_for_cuda(case, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    from snuggrad.runtime.cuda.compiler import compile_cuda

    parts, plan_trace = [], function.plan_trace

    def recorded(*arguments):
        parts.extend(planned := plan_trace(*arguments))
        return planned

    monkeypatch.setattr(function, "plan_trace", recorded)
    model = parsed(f"(float[1, 4, 32] x) => (float[] y) {{ {NODES[case]} }}", **WEIGHTS)
    load(model, device="meta").plan(normal(1, 4, 32), target=CUDA_TARGET)
    kernels = {call.kernel for part in parts for call in spliced(part.memory)[0].calls}
    assert kernels
    for kernel in kernels:
        source = generate(kernel, default_configs(kernel, CUDA_TARGET)[0], CUDA_TARGET)
        assert compile_cuda(source.text, "sm_90").startswith(b"\x7fELF")
