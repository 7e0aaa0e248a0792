"""Training steps on the CPU, beside PyTorch: `python benchmarks/training.py [gpt] [resnet]`.

Both start from the same weights and see the same batch, so their losses are compared first. The
peers are written with PyTorch's fused operators and optimizers. Memory is the growth of each
process's peak RSS, which for snuggrad includes the compiler's.
"""

import operator

import numpy as np
import workloads
from harness import Report, chosen_parts
from processes import Field, pytorch

SMALL = {"vocab_size": 256, "n_positions": 256, "n_embd": 256, "n_layer": 4, "n_head": 4}
RATE = 1e-4


def our_step(loss_of, optimizer, *arrays):
    import snuggrad as sg

    @sg.jit
    def step(*inputs):
        loss = loss_of(*inputs)
        loss.backward()
        optimizer.step()
        return loss

    inputs = [sg.asarray(x) for x in arrays]
    return lambda: step(*inputs).item()


def torch_step(loss_of, shapes, *arrays):
    import torch

    weights = workloads.seeded(shapes)
    for name, x in weights.items():
        weights[name] = workloads.channels_last(x).requires_grad_("running" not in name)
    optimizer = torch.optim.AdamW(
        [x for x in weights.values() if x.requires_grad], RATE, fused=True
    )
    inputs = [workloads.channels_last(x) for x in arrays]

    def step():
        loss = loss_of(weights, *inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def torch_gpt_loss(weights, tokens, run=operator.call):
    """`run` calls each block, and may be a checkpoint."""
    f = workloads.functional("torch")

    def norm(x, name):
        return f.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def affine(x, name):
        return f.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    def layer(x, block):
        parts = affine(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").split(x.shape[-1], -1)
        heads = (part.unflatten(-1, (SMALL["n_head"], -1)).transpose(1, 2) for part in parts)
        attended = f.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + affine(attended.transpose(1, 2).flatten(2), f"{block}.attn.c_proj")
        inner = affine(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        return x + affine(f.gelu(inner, approximate="tanh"), f"{block}.mlp.c_proj")

    x = f.embedding(tokens[:, :-1], weights["wte.weight"]) + weights["wpe.weight"]
    for n in range(SMALL["n_layer"]):
        x = run(layer, x, f"h.{n}")
    logits = f.linear(norm(x, "ln_f"), weights["wte.weight"])
    return f.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def small_gpt():
    from snuggrad.models import GPT2, GPT2Config

    return GPT2(GPT2Config(**SMALL))


def gpt_step(library, shapes, batch):
    tokens = np.random.default_rng(0).integers(0, 256, (batch, SMALL["n_positions"] + 1))
    if library == "torch":
        return torch_step(torch_gpt_loss, shapes, tokens)
    from snuggrad.optim import AdamW

    model = small_gpt()
    model.load_state_dict(workloads.seeded(shapes))
    optimizer = AdamW(model.parameters(), RATE)
    return our_step(lambda x: model.loss(x[:, :-1], x[:, 1:]), optimizer, tokens)


def resnet_step(library, shapes, batch):
    data, loss = (
        (workloads.normal(batch, 3, 224, 224), np.arange(batch)),
        workloads.functional(library),
    )
    if library == "torch":
        return torch_step(
            lambda w, x, y: loss.cross_entropy(workloads.torch_resnet(w, x, True), y), shapes, *data
        )
    from snuggrad.optim import AdamW

    model = workloads.our_resnet(18, shapes)
    optimizer = AdamW(model.parameters(), RATE)
    return our_step(lambda x, y: loss.cross_entropy(model(x), y), optimizer, *data)


def measure(report, tune, name, *work):
    field = Field(report, pytorch(), tune)
    field.compare(name, *work, tolerance=2e-3, rounds=3, calls=2)
    ours, peer = field.ours[0].memory(), min(x.memory() for x in field.peers)
    report.add("  memory", f"{ours / 1e6:.0f} MB", f"{peer / 1e6:.0f} MB (torch)", peer / ours)


def gpt(report, tune):
    shapes = workloads.shapes_of(small_gpt)
    measure(report, tune, "the small GPT, 16 x 256 tokens", gpt_step, shapes, 16)


def resnet(report, tune):
    shapes = workloads.resnet_shapes(18)
    measure(report, tune, "ResNet-18, 8 x 224²", resnet_step, shapes, 8)


if __name__ == "__main__":
    report = Report("A training step with AdamW on the CPU, float32")
    parts, tune = chosen_parts(__doc__, [gpt, resnet])
    for part in parts:
        part(report, tune)
    report.print()
