"""Single operations on a GPU beside PyTorch, which calls cuBLAS and cuDNN."""

import math
import statistics

import torch
from harness import check, in_turns, seconds
from torch.nn.attention import SDPBackend, sdpa_kernel

import snuggrad as sg

CALLS = 30  # back to back in one sample, so that the device does not wait for the host
ROWS = (16384, 4096)
HEADS = (4, 16, 4096, 128)


def products():
    """The GPT-2 step's products, forward and for both gradients, then square and ragged ones."""
    for k, n in [(768, 2304), (768, 3072), (3072, 768), (768, 50304)]:
        yield lambda F, x, w: x @ w, [(8192, k), (k, n)]
        yield lambda F, g, w: g @ w.T, [(8192, n), (k, n)]
        yield lambda F, x, g: x.T @ g, [(8192, k), (8192, n)]
    for m, k, n in [(4096, 4096, 4096), (3000, 1352, 2776), (4099, 4097, 4101), (5000, 1000, 7000)]:
        yield lambda F, a, b: a @ b, [(m, k), (k, n)]


def attention(F, q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


# A function of a `functional` module and the inputs, their shapes, their dtype, and the target.
PORTABLE = {
    "matmul 4096³ float32": (
        lambda F, a, b: a @ b,
        [(4096, 4096)] * 2,
        "float32",
        "0.85 (OpenCL 0.8)",
    ),
    "matrix-vector 14336x4096 bf16": (
        lambda F, a, b: a @ b,
        [(14336, 4096), (4096,)],
        "bfloat16",
        "",
    ),
    "copy 16384x4096 bf16": (lambda F, x: -x, [ROWS], "bfloat16", ""),
    "softmax 16384x4096 bf16": (lambda F, x: F.softmax(x, -1), [ROWS], "bfloat16", ""),
    "layer norm + GELU 16384x4096 bf16": (
        lambda F, x: F.gelu(F.layer_norm(x, x.shape[-1:]), approximate="tanh"),
        [ROWS],
        "bfloat16",
        "",
    ),
}
TENSOR_CORES = {
    "matmul 4096³ bf16": (lambda F, a, b: a @ b, [(4096, 4096)] * 2, "bfloat16", "0.95"),
    "causal attention 4x16x4096x128 bf16": (attention, [HEADS] * 3, "bfloat16", "0.8"),
    "conv 3x3 64x128x56x56 bf16": (
        lambda F, x, w: F.conv2d(x, w, padding=1),
        [(64, 128, 56, 56), (128, 128, 3, 3)],
        "bfloat16",
        "0.8",
    ),
}


def timer(function, synchronize):
    def calls():
        for _ in range(CALLS):
            function()
        synchronize()

    return lambda: seconds(calls) / CALLS


def inputs_of(shapes, dtype, device):
    theirs = [torch.randn(shape, device="cuda").to(getattr(torch, dtype)) for shape in shapes]
    arrays = (x.float().cpu().numpy() for x in theirs)
    return [sg.asarray(x, dtype=getattr(sg, dtype), device=device) for x in arrays], theirs


def some_rows(x):
    """Enough of a large result to see any fault, which is a pattern, without copying it all."""
    rows = x.reshape(-1, x.shape[-1])
    return rows[:: max(math.prod(x.shape) >> 22, 1) | 1]


def compare(name, function, shapes, dtype, device, tune):
    """The seconds that snuggrad and PyTorch take."""
    ours, theirs = inputs_of(shapes, dtype, device)
    jitted = sg.jit(lambda *inputs: function(sg.nn.functional, *inputs), tune=tune)
    expected = function(torch.nn.functional, *(x.float() for x in theirs))
    check(
        name,
        some_rows(jitted(*ours)).numpy(),
        some_rows(expected).cpu(),
        2e-5 if dtype == "float32" else 2e-2,
    )
    theirs = [x.to(memory_format=torch.channels_last) if "conv" in name else x for x in theirs]
    timers = [
        timer(lambda: jitted(*ours), sg.synchronize),
        timer(lambda: function(torch.nn.functional, *theirs), torch.cuda.synchronize),
    ]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return in_turns(timers, 5)


def measure_attention_backward(report, device, tune):
    """Each side's time for both passes, less that for the forward pass alone."""
    ours, theirs = inputs_of([HEADS] * 4, "bfloat16", device)

    def our_gradients(g, *inputs):
        return sg.grad(lambda *x: (attention(sg.nn.functional, *x) * g).sum(), (0, 1, 2))(*inputs)

    def their_gradients(g, *inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(attention(torch.nn.functional, *inputs), inputs, g)

    both = sg.jit(our_gradients, tune=tune)
    forward = sg.jit(lambda *inputs: attention(sg.nn.functional, *inputs), tune=tune)
    exact = their_gradients(*(x[:1].float() for x in theirs))
    for actual, expected in zip(both(*ours), exact, strict=True):
        check(
            "attention's gradient",
            actual[:1].numpy().reshape(16, -1),
            expected.cpu().reshape(16, -1),
            2e-2,
        )
    timers = [
        timer(lambda: both(*ours), sg.synchronize),
        timer(lambda: forward(*ours[1:]), sg.synchronize),
    ]
    timers.append(timer(lambda: their_gradients(*theirs), torch.cuda.synchronize))
    timers.append(
        timer(lambda: attention(torch.nn.functional, *theirs[1:]), torch.cuda.synchronize)
    )
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        a, b, c, d = in_turns(timers, 5)
    report.add_times(f"{device}: its backward pass", a - b, c - d, "cuDNN", "0.7")


def measure(report, device, tune):
    for name, (*work, target) in (
        PORTABLE | TENSOR_CORES if device == "cuda" else PORTABLE
    ).items():
        report.add_times(
            f"{device}: {name}", *compare(name, *work, device, tune), "PyTorch", target
        )
        if "attention" in name:
            measure_attention_backward(report, device, tune)
    if device == "cuda":
        times = [
            compare(str(shapes), f, shapes, "bfloat16", device, tune) for f, shapes in products()
        ]
        ratios = [theirs / ours for ours, theirs in times]
        report.add(
            f"cuda: {len(ratios)} bf16 products, geometric mean",
            "",
            "cuBLAS",
            statistics.geometric_mean(ratios),
            "0.95",
        )
        report.add("  the worst of them", "", "cuBLAS", min(ratios), "0.75")
