"""A CPU's OpenCL driver, beside tinygrad on the same one: `python benchmarks/pocl.py [PART ...]`.

GPT-2 has its real architecture with seeded weights. A call decodes a few tokens, one at a time.
"""

import importlib.util
from pathlib import Path

import numpy as np
import workloads
from harness import Report, chosen_parts
from processes import Contender, Field

TOKENS = [464, 3616, 286, 1204]
LAYERS, HEADS, CONTEXT = 12, 12, 128


def field_of(report, tune):
    """tinygrad is shown the loader that pyopencl brings, and with it the `pocl` extra's driver."""
    bundled = Path(importlib.util.find_spec("pyopencl").origin).with_name(".libs")
    patterns = {"OPENCL_PATH": "libOpenCL*", "OCL_ICD_VENDORS": "libpocl*"}
    paths = {name: str(path) for name, glob in patterns.items() for path in bundled.glob(glob)}
    return Field(report, [Contender("tinygrad", DEV="CL", **paths)], tune, device="opencl")


def tinygrad_decoder(shapes):
    from tinygrad import Tensor, TinyJit, Variable

    weights = {name: Tensor(x).realize() for name, x in workloads.seeded(shapes).items()}
    caches = [Tensor.zeros(2, HEADS, CONTEXT, 64).contiguous().realize() for _ in range(LAYERS)]

    def norm(x, name):
        return x.layernorm() * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def affine(x, name):
        return x.linear(weights[f"{name}.weight"], weights[f"{name}.bias"])

    @TinyJit
    def step(token, at):
        x = weights["wte.weight"][token : token + 1] + weights["wpe.weight"][at : at + 1]
        for block, cache in zip((f"h.{n}" for n in range(LAYERS)), caches, strict=True):
            parts = affine(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").reshape(
                3, HEADS, 1, 64
            )
            cache[:, :, at : at + 1].assign(parts[1:]).realize()
            seen = cache[:, :, : at + 1]
            attended = parts[0].scaled_dot_product_attention(seen[0], seen[1])
            x = (x + affine(attended.reshape(1, -1), f"{block}.attn.c_proj")).contiguous()
            inner = affine(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc").gelu().contiguous()
            x = (x + affine(inner, f"{block}.mlp.c_proj")).contiguous()
        return (norm(x, "ln_f") @ weights["wte.weight"].T)[0].realize()

    token, at = Variable("token", 0, 50256), Variable("at", 0, CONTEXT - 1)
    return lambda x, n: step(token.bind(x), at.bind(n))


def our_model():
    from snuggrad.models import GPT2, GPT2Config

    return GPT2(GPT2Config())


def our_decoder(shapes):
    from snuggrad.models.generation.stepper import Stepper

    model = our_model()
    model.load_state_dict(workloads.seeded(shapes))
    return Stepper(model, CONTEXT, workloads.tune_seconds()).logits


def decoding(library, shapes):
    step = (tinygrad_decoder if library == "tinygrad" else our_decoder)(shapes)
    return lambda: np.stack([step(token, n).numpy().ravel() for n, token in enumerate(TOKENS)])


def kernels(report, tune):
    field, options = field_of(report, tune), {"calls": 2, "rounds": 3}
    field.compare("matmul 1024³", workloads.matmul, 1024, 1024, 1024, **options)
    field.compare("conv 3x3, 1x64x56x56 to 64", workloads.conv, 1, 64, 56, 64, **options)


def gpt2(report, tune):
    name, shapes = f"GPT-2, {len(TOKENS)} tokens", workloads.shapes_of(our_model)
    field_of(report, tune).compare(name, decoding, shapes, rounds=3)


if __name__ == "__main__":
    report = Report("OpenCL on the CPU, float32")
    parts, tune = chosen_parts(__doc__, [kernels, gpt2])
    for part in parts:
        part(report, tune)
    report.print()
