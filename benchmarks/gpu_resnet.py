"""ResNet-50 at batch 64 in float16, beside `torch.compile` with channels-last tensors."""

import itertools

import numpy as np
import torch
from gpu_kernels import labelled, timer
from harness import check, in_turns
from torch.nn import functional as F

import snuggrad as sg
from snuggrad.models.resnet import ResNet

IMAGES = (64, 3, 224, 224)


def seeded_weights():
    """With norms that are not the identity, and keep the activations within float16's range."""
    random = np.random.default_rng(0)
    with sg.config(device="meta"):
        shapes = {name: x.shape for name, x in ResNet(50).state_dict().items()}

    def drawn(name, shape):
        if len(shape) > 1:
            return random.standard_normal(shape, np.float32) / np.prod(shape[1:]) ** 0.5
        return random.uniform(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-1, 1)), shape)

    return {name: np.asarray(drawn(name, shape), np.float16) for name, shape in shapes.items()}


def peer_forward(weights, x):
    def layer(x, conv, norm, stride=1):
        filters = weights[f"{conv}.weight"]
        x = F.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, count in enumerate((3, 4, 6, 3), 1):
        for n in range(count):
            block, stride = f"layer{stage}.{n}", 2 if stage > 1 and not n else 1
            y = layer(x, f"{block}.conv1", f"{block}.bn1").relu()
            y = layer(y, f"{block}.conv2", f"{block}.bn2", stride).relu()
            y = layer(y, f"{block}.conv3", f"{block}.bn3")
            x = x if n else layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = (x + y).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def on_peer(array):
    x = torch.from_numpy(array).cuda()
    return x.to(memory_format=torch.channels_last) if x.ndim == 4 else x


@torch.no_grad()
def measure(report, tunes):
    weights = seeded_weights()
    images = np.random.default_rng(1).standard_normal(IMAGES, np.float32).astype(np.float16)
    theirs, y = {name: on_peer(w) for name, w in weights.items()}, on_peer(images)
    expected = peer_forward({name: w.float() for name, w in theirs.items()}, y[:8].float()).cpu()
    compiled = torch.compile(lambda y: peer_forward(theirs, y))
    at_first, later = (reserved_by(lambda: compiled(y)) for _ in range(2))
    report.add("ResNet-50, reserved at the first call", "", f"{at_first / 1e6:.0f} MB")
    with sg.config(device="cuda"):
        model, x = ResNet(50).eval().to(sg.float16), sg.asarray(images)
        dtypes = {name: value.dtype for name, value in model.state_dict().items()}
        model.load_state_dict(
            {name: sg.asarray(weights[name], dtype=dtypes[name]) for name in dtypes}
        )
    # The budget is half of what the peer needs once it has compiled.
    for tune, memory in itertools.product(tunes, (None, later // 2 - 10**6)):
        forward = sg.jit(sg.no_grad()(lambda x: model(x)), tune=tune, memory=memory)
        check("ResNet-50", forward(x).numpy()[:8], expected, 1e-2)
        sg.memory.release_cache("cuda")
        sg.memory.reset_peak("cuda")
        timers = [
            timer(lambda forward=forward: forward(x), sg.synchronize),
            timer(lambda: compiled(y), torch.cuda.synchronize),
        ]
        work = labelled("ResNet-50, under a budget" if memory else "ResNet-50", tune)
        report.add_times(work, *in_turns(timers, 5), "torch.compile")
        held = sg.memory.stats("cuda").peak_bytes
        report.add("  memory", f"{held / 1e6:.0f} MB", f"{later / 1e6:.0f} MB", later / held)


def reserved_by(call):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_reserved()
