"""What a memory budget costs in time on the CPU, beside PyTorch with and without checkpoints.

python benchmarks/budgets.py [gpt] [resnet] [plot]

`gpt` and `resnet` store their figures in docs/budgets.json, and `plot` draws docs/budgets.svg from
that, with matplotlib. Memory is the peak of all tensors in a step, weights and AdamW's state
included: snuggrad's plan, and the allocations that PyTorch's profiler records.
"""

import functools
import itertools
import json
import operator
from pathlib import Path

import numpy as np
import training
import workloads
from harness import Report, check, chosen_parts, in_turns, seconds
from processes import pytorch

FIGURES = Path(__file__).parents[1] / "docs/budgets.json"
SHARES = 1.0, 0.7, 0.4, 0.3  # of the arena that there is with no budget
OPTIONS = "PyTorch", "PyTorch, every block checkpointed"
GPT, RESNET = "The small GPT, 16 x 256 tokens", "ResNet-18, 8 x 224²"
ROUNDS = 2


def batch_of(model):
    if model == GPT:
        return [np.random.default_rng(0).integers(0, 256, (16, training.SMALL["n_positions"] + 1))]
    return [workloads.normal(8, 3, 224, 224), np.arange(8)]


def our_step(name, shapes, share, tune):
    import snuggrad as sg

    if name == GPT:
        model = training.small_gpt()
        model.load_state_dict(workloads.seeded(shapes))
    else:
        model = workloads.our_resnet(18, shapes)
    optimizer = sg.optim.AdamW(model.parameters(), training.RATE)
    x, *labels = map(sg.asarray, batch_of(name))

    def step():
        if name == GPT:
            loss = model.loss(x[:, :-1], x[:, 1:])
        else:
            loss = sg.nn.functional.cross_entropy(model(x), *labels)
        loss.backward()
        optimizer.step()
        return loss

    free = sg.jit(step).plan()
    return sg.jit(step, memory=free.resident_bytes + int(share * free.arena_bytes), tune=tune)


_steps = {}  # in PyTorch's processes


def prepare_torch(name, shapes, option):
    """The first step's loss."""
    from torch.utils.checkpoint import checkpoint

    checkpointed = functools.partial(checkpoint, use_reentrant=False)
    run = operator.call if option == OPTIONS[0] else checkpointed

    def resnet_loss(weights, x, y):
        return workloads.functional("torch").cross_entropy(
            workloads.torch_resnet(weights, x, True, run), y
        )

    loss = functools.partial(training.torch_gpt_loss, run=run) if name == GPT else resnet_loss
    _steps[option] = training.torch_step(loss, shapes, *batch_of(name))
    return _steps[option]()


def torch_seconds(option):
    return seconds(_steps[option])


def torch_bytes(name, shapes, option):
    from torch.profiler import profile

    with profile(profile_memory=True) as recorded:
        _steps[option]()
    events = [x for x in recorded.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = (x.nbytes() for x in sorted(events, key=lambda x: x.start_ns()))
    state = 3 * sum(x.nbytes for x in workloads.seeded(shapes).values())
    return max(itertools.accumulate(changes)) + state + sum(x.nbytes for x in batch_of(name))


def measure(report, tune, name, shapes):
    import snuggrad as sg

    peers = pytorch()
    sg.set_defaults(device="cpu")
    steps = [our_step(name, shapes, share, tune) for share in SHARES]
    losses = [step().item() for step in steps]
    # The faster of PyTorch's two processes goes on, to keep this short.
    for peer in peers:
        losses.append(peer.ask(prepare_torch, name, shapes, OPTIONS[0]))
    peer = min(peers, key=lambda peer: peer.ask(torch_seconds, OPTIONS[0]))
    losses.append(peer.ask(prepare_torch, name, shapes, OPTIONS[1]))
    check(f"{name}: the first loss", losses, [losses[-1]] * len(losses), 1e-3)
    later = [[] for _ in steps]
    timers = [
        *(
            functools.partial(seconds, lambda step=step, seen=seen: seen.append(step().item()))
            for step, seen in zip(steps, later, strict=True)
        ),
        *(functools.partial(peer.ask, torch_seconds, option) for option in OPTIONS),
    ]
    times, plans = in_turns(timers, ROUNDS), [step.plan() for step in steps]
    check(f"{name} under a budget", later, [later[0]] * len(later), 1e-3)
    sizes = [x.peak_bytes for x in plans] + [
        peer.ask(torch_bytes, name, shapes, x) for x in OPTIONS
    ]
    labels = [*(f"{share:.0%}" for share in SHARES), *OPTIONS]
    for label, size, taken in zip(labels, sizes, times, strict=True):
        setting = label if label in OPTIONS else f"{label} of the arena"
        work = f"{name}: {setting}, {size / 1e6:.0f} MB"
        report.add_times(work, taken, times[0], "no budget")
    figures = json.loads(FIGURES.read_text()) if FIGURES.exists() else {}
    figures[name] = {
        label: {"MB": round(size / 1e6), "ms": round(taken * 1e3)}
        for label, size, taken in zip(labels, sizes, times, strict=True)
    }
    FIGURES.write_text(json.dumps(figures, indent=1) + "\n")


def gpt(report, tune):
    measure(report, tune, GPT, workloads.shapes_of(training.small_gpt))


def resnet(report, tune):
    measure(report, tune, RESNET, workloads.resnet_shapes(18))


def plot(report, tune):
    import matplotlib
    from matplotlib.figure import Figure

    figures, figure = json.loads(FIGURES.read_text()), Figure((9, 3.6), layout="constrained")
    for number, (name, points) in enumerate(figures.items(), 1):
        axes = figure.add_subplot(1, len(figures), number)
        ours = {label: (x["MB"], x["ms"]) for label, x in points.items() if label not in OPTIONS}
        axes.plot(*zip(*ours.values(), strict=True), "o-", label="snuggrad, by share of its arena")
        for (label, point), rise in zip(ours.items(), itertools.cycle((-14, 7))):
            axes.annotate(label, point, (0, rise), textcoords="offset points", ha="center")
        for option, marker in zip(OPTIONS, "s^", strict=True):
            axes.plot(points[option]["MB"], points[option]["ms"], marker, label=option)
        right, top = (1.1 * max(x[unit] for x in points.values()) for unit in ("MB", "ms"))
        axes.set(title=name, xlabel="Peak memory, MB", ylabel="Training step, ms")
        axes.set(xlim=(0, right), ylim=(0, top))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "snuggrad"}):
        figure.savefig(FIGURES.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    report = Report("A training step under a memory budget, float32")
    parts, tune = chosen_parts(__doc__, [gpt, resnet, plot])
    for part in parts:
        part(report, tune)
    report.print()
