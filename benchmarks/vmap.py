"""Per-sample gradients through `vmap`, and `grid_sample`, on the CPU against PyTorch."""

import functools
import warnings

import numpy as np
import torch
from harness import Report, check, in_turns, seconds

import snuggrad as sg

BATCH = 64
RANDOM = np.random.default_rng(0)


def cnn(nn):
    return nn.Sequential(
        *[nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Flatten(), nn.Linear(64 * 8 * 8, 10)],
    )


def transformer(nn):
    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.norm = nn.Embedding(1000, 128), nn.LayerNorm(128)
            self.attention = nn.MultiheadAttention(128, 4, batch_first=True)
            self.mlp = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
            self.head = nn.Linear(128, 10)

        def forward(self, ids):
            x = self.tokens(ids)
            x = x + self.attention(x, x, x, need_weights=False)[0]
            return self.head((x + self.mlp(self.norm(x))).mean(1))

    return Transformer()


def per_sample(transforms, call, nn, model):
    def loss(weights, x, label):
        return nn.functional.cross_entropy(call(model, weights, x[None]), label[None])

    return transforms.vmap(transforms.grad(loss), (None, 0, 0))


def compare(report, work, ours, peer):
    def run():
        ours()
        sg.synchronize()

    report.add_times(work, *in_turns([lambda: seconds(run), lambda: seconds(peer)], 7), "PyTorch")


def gradients(report, make, inputs):
    model, peer, labels = make(sg.nn), make(torch.nn), RANDOM.integers(0, 10, BATCH)
    state = peer.state_dict()
    weights = {name: sg.asarray(x.numpy()) for name, x in state.items()}
    ours = sg.jit(per_sample(sg, sg.nn.utils.functional_call, sg.nn, model))
    ours = functools.partial(ours, weights, sg.asarray(inputs), sg.asarray(labels))
    theirs = per_sample(torch.func, torch.func.functional_call, torch.nn, peer)
    theirs = functools.partial(theirs, state, torch.tensor(inputs), torch.tensor(labels))
    found = ours()
    for name, expected in theirs().items():
        # As norms, since a ReLU or a maximum that rounds the other way moves single elements.
        check(
            name, sg.vector_norm(found[name].flatten(1), 1), expected.flatten(1).norm(dim=1), 1e-2
        )
    compare(report, f"{BATCH} gradients of a {make.__name__}", ours, theirs)


def sampling(report):
    arrays = RANDOM.normal(size=(4, 32, 96, 96)), RANDOM.uniform(-1, 1, (4, 96, 96, 2))
    arrays = [x.astype(np.float32) for x in arrays]
    for mode in "bilinear", "bicubic":
        ours, theirs = (
            functools.partial(function, *map(tensor, arrays), mode, align_corners=False)
            for function, tensor in (
                (sg.jit(sg.nn.functional.grid_sample), sg.asarray),
                (torch.nn.functional.grid_sample, torch.tensor),
            )
        )
        check(mode, ours(), theirs(), 1e-3)
        compare(report, f"grid_sample, {mode}", ours, theirs)


def main():
    sg.set_defaults(device="cpu")
    warnings.filterwarnings("ignore", "There is a performance drop")  # PyTorch loops over attention
    report = Report("vmap and grid_sample")
    gradients(report, cnn, RANDOM.normal(size=(BATCH, 3, 32, 32)).astype(np.float32))
    gradients(report, transformer, RANDOM.integers(0, 1000, (BATCH, 64)))
    sampling(report)
    report.print()


if __name__ == "__main__":
    main()
