"""Single operations on a GPU beside eager PyTorch.

It calls cuBLAS for matmuls, cuDNN for convolutions and attention, and its own kernels for the rest.
"""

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


def convolution_nhwc(F, x, w):
    """On views of channels-last (NHWC) tensors, the layout in which cuDNN is fastest."""
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)


# A function of a `functional` module and the inputs, their shapes, their dtype, and whether the
# kernel is also measured after tuning.
PORTABLE = {
    "matmul 4096³ float32": (lambda F, a, b: a @ b, [(4096, 4096)] * 2, "float32", True),
    "matrix-vector 14336x4096 bf16": (
        lambda F, a, b: a @ b,
        [(14336, 4096), (4096,)],
        "bfloat16",
        False,
    ),
    "copy 16384x4096 bf16": (lambda F, x: -x, [ROWS], "bfloat16", False),
    "softmax 16384x4096 bf16": (lambda F, x: F.softmax(x, -1), [ROWS], "bfloat16", True),
    "layer norm + GELU 16384x4096 bf16": (
        lambda F, x: F.gelu(F.layer_norm(x, x.shape[-1:]), approximate="tanh"),
        [ROWS],
        "bfloat16",
        True,
    ),
}
TENSOR_CORES = {
    "matmul 4096³ bf16": (lambda F, a, b: a @ b, [(4096, 4096)] * 2, "bfloat16", False),
    "causal attention 4x16x4096x128 bf16": (attention, [HEADS] * 3, "bfloat16", True),
    "conv 3x3 64x128x56x56 bf16, channels last": (
        convolution_nhwc,
        [(64, 56, 56, 128), (128, 3, 3, 128)],
        "bfloat16",
        True,
    ),
    "the same, channels first": (
        lambda F, x, w: F.conv2d(x, w, padding=1),
        [(64, 128, 56, 56), (128, 128, 3, 3)],
        "bfloat16",
        False,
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


def labelled(work, tune):
    return f"{work}, tuned" if tune else work


def compare(name, function, shapes, dtype, device, tunes):
    """The seconds that snuggrad takes after each search, and last those that PyTorch takes."""
    ours, theirs = inputs_of(shapes, dtype, device)
    expected = some_rows(function(torch.nn.functional, *(x.float() for x in theirs))).cpu()
    timers = []
    for tune in tunes:
        jitted = sg.jit(lambda *inputs: function(sg.nn.functional, *inputs), tune=tune)
        actual = some_rows(jitted(*ours)).numpy()
        check(name, actual, expected, 2e-5 if dtype == "float32" else 2e-2)
        timers.append(timer(lambda jitted=jitted: jitted(*ours), sg.synchronize))
    timers.append(timer(lambda: function(torch.nn.functional, *theirs), torch.cuda.synchronize))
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
    report.add_times(labelled(f"{device}: its backward pass", tune), a - b, c - d, "cuDNN")


def measure(report, device, tunes):
    works = PORTABLE | TENSOR_CORES if device == "cuda" else PORTABLE
    for name, (*work, is_tuned) in works.items():
        *times, theirs = compare(name, *work, device, tunes if is_tuned else [0])
        for tune, ours in zip(tunes, times, strict=False):
            report.add_times(labelled(f"{device}: {name}", tune), ours, theirs, "PyTorch")
        for tune in tunes if "attention" in name else ():
            measure_attention_backward(report, device, tune)


def measure_products(report, tunes):
    rows = [compare(str(shapes), f, shapes, "bfloat16", "cuda", tunes) for f, shapes in products()]
    for column, tune in enumerate(tunes):
        ratios = [times[-1] / times[column] for times in rows]
        work = labelled(f"{len(ratios)} bf16 products, geometric mean", tune)
        report.add(work, "", "cuBLAS", statistics.geometric_mean(ratios))
        report.add("  the median", "", "cuBLAS", statistics.median(ratios))
        report.add("  the worst", "", "cuBLAS", min(ratios))
