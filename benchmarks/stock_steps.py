"""Six unmodified transformers models in training, beside PyTorch.

They go through `from_torch`, and with `--backend` also through our back end for `torch.compile`,
which keeps PyTorch's optimizer.

The peer is `torch.compile` with fused AdamW and channels-last images, and on a GPU with CUDA graphs
and `cudnn.benchmark`. On a GPU, steps run under bfloat16 autocast. Each side has a process and
empty caches of its own. They compile at once, and are timed in turn.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import Report, in_turns, seconds
from processes import Contender, own_growth

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

NAMES = "bert", "gpt2", "t5", "resnet", "qwen", "vit"
CACHES = "SNUGGRAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"
LOSS_TOLERANCE = 0.1  # relative, as the sides draw different masks
RATE = 1e-4


def halved(batch):
    """Half the tokens of each text, or else half of the images."""
    axis = int("input_ids" in batch)
    return {key: x.narrow(axis, 0, x.shape[axis] // 2).contiguous() for key, x in batch.items()}


def torch_step(model, batch, options, is_ours=False):
    import torch

    torch.backends.cudnn.benchmark = True
    device = options.device.replace("opencl", "cuda")
    batch = {key: x.to(device) for key, x in batch.items()}
    optimizer = torch.optim.AdamW(model.to(device).parameters(), RATE, fused=True)
    if is_ours:
        from snuggrad.pytorch.backend import compile_graph

        given = {"strict": True, "tune": options.tune}
        model = torch.compile(model, backend=compile_graph, options=given)
    elif not options.eager:
        model = torch.compile(model, mode=None if device == "cpu" else "reduce-overhead")

    @torch.set_grad_enabled(options.trains)
    def step():
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=options.is_mixed):
            loss = model(**batch).loss
        if options.trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return step


def our_step(original, whole, options, is_dynamic=False, is_halved=False):
    import snuggrad as sg

    sg.set_defaults(device=options.device)
    dynamic = {}
    for key, x in whole.items() if is_dynamic else ():
        names = ["batch", f"length{x.shape[1]}"] if x.ndim == 2 else ["batch"]
        dynamic[key] = {n: dim(label, x.shape[n]) for n, label in enumerate(names)}
    batch = halved(whole) if is_halved else whole
    model = sg.from_torch(original, example_kwargs=batch, dynamic=dynamic)
    optimizer = sg.optim.AdamW(model.parameters(), RATE)

    @sg.jit(dynamic=dynamic, tune=options.tune)
    def step(**batch):
        with sg.autocast(sg.bfloat16, enabled=options.is_mixed):
            loss = model(**batch).loss
        if options.trains:
            loss.backward()
            optimizer.step()
        return loss

    return functools.partial(step, **{key: sg.asarray(x.numpy()) for key, x in batch.items()})


@functools.cache
def dim(name, most):
    import snuggrad as sg

    return sg.Dim(name, min=min(most // 2, 8), max=most)


_steps = []  # the one of this process


def start(make, name, options, *arguments):
    """The first loss, and the seconds until then, which include importing the model."""
    import torch
    from stock_models import MODELS

    torch.manual_seed(0)
    model, batch = MODELS[name](options.size)
    cut = {key: x[:, : options.length] if x.ndim == 2 else x for key, x in batch.items()}
    batch = {key: x[: options.batch].clone() for key, x in cut.items()}
    own_growth(restart=True)
    began = time.perf_counter()
    _steps.append(make(model.train(options.trains), batch, options, *arguments))
    loss, took = _steps[0]().item(), time.perf_counter() - began
    for _ in range(2):  # CUDA graphs are recorded after the first step
        _steps[0]().item()
    return loss, took


def step_time(count):
    return seconds(lambda: [_steps[0]() for _ in range(count)][-1].item()) / count


def peak_bytes(library, device):
    if device == "cpu":
        return own_growth()
    ours = sys.modules.get("snuggrad")
    held = ours.memory.stats(device).peak_bytes if ours else 0
    return held + (sys.modules["torch"].cuda.max_memory_reserved() if library == "torch" else 0)


def race(sides, options):
    """For each side, its first step's seconds, a later step's, and its peak of memory."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as processes:
        field = [
            Contender(library, **{key: str(Path(folder, f"{key}{n}")) for key in CACHES})
            for n, (library, *_) in enumerate(sides)
        ]
        for contender, (_, *work) in zip(field, sides, strict=True):
            processes.callback(contender.close)
            contender.begin(start, *work)
        losses, firsts = zip(*(contender.answer() for contender in field), strict=True)
        if not all(abs(x - losses[0]) <= LOSS_TOLERANCE * losses[0] for x in losses):
            sys.exit(f"The first losses differ: {losses}")
        count = 1 if options.device == "cpu" else 10
        times = in_turns(
            [functools.partial(x.ask, step_time, count) for x in field], options.rounds
        )
        peaks = [x.ask(peak_bytes, x.library, options.device) for x in field]
    return firsts, times, peaks


def beside_the_peer(report, name, options):
    """Gives the ratio of each of our sides, by its name."""
    untuned = argparse.Namespace(**vars(options) | {"tune": 0})
    sides = {"peer": ("torch", torch_step, name, options)}
    sides["from_torch"] = "snuggrad", our_step, name, untuned
    if options.tune:
        sides["tuned"] = "snuggrad", our_step, name, options
    if options.backend:
        sides["back end"] = "torch", torch_step, name, options, True
    ours = dict(zip(sides, zip(*race([*sides.values()], options), strict=True), strict=True))
    peer = ours.pop("peer")
    for way, (began, step, peak) in ours.items():
        report.add_times(f"{name}, {way}", step, peer[1], "eager" if options.eager else "Inductor")
        report.add("  first step", f"{began:.1f} s", f"{peer[0]:.1f} s", peer[0] / began)
        report.add("  memory", f"{peak / 1e6:.0f} MB", f"{peer[2] / 1e6:.0f} MB", peer[2] / peak)
    return {way: peer[1] / step for way, (_, step, _) in ours.items()}


def beside_fixed_sizes(report, name, options):
    for where, is_halved in ("at the bound", False), ("at half of it", True):
        sides = [("snuggrad", our_step, name, options, x, is_halved) for x in (True, False)]
        report.add_times(f"{name}, dynamic, {where}", *race(sides, options)[1], "fixed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", choices=("tiny", "cpu", "full"), help="by default, the device's")
    parser.add_argument("--batch", type=int, help="at most this many examples")
    parser.add_argument("--length", type=int, help="at most this many tokens in each")
    parser.add_argument("--forward", dest="trains", action="store_false", help="only the loss")
    parser.add_argument("--dynamic", action="store_true", help="dynamic sizes beside fixed ones")
    parser.add_argument("--backend", action="store_true", help="our torch.compile back end too")
    parser.add_argument("--eager", action="store_true", help="the peer does not compile")
    parser.add_argument("--float32", action="store_true", help="without autocast on a GPU too")
    parser.add_argument("--tune", type=float, default=0, help="add a side with this much search")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    options.size = options.size or ("cpu" if options.device == "cpu" else "full")
    options.is_mixed = options.device != "cpu" and not options.float32
    work = "training steps" if options.trains else "forward passes"
    report = Report(f"Stock {work} on {options.device} ({options.size})")
    compare = beside_fixed_sizes if options.dynamic else beside_the_peer
    ratios = [compare(report, name, options) for name in options.models]
    if not options.dynamic:
        for way in ratios[0]:
            mean = statistics.geometric_mean(x[way] for x in ratios)
            report.add(f"geometric mean, {way}", "", "", mean)
    report.print()


if __name__ == "__main__":
    main()
