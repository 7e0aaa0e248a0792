"""Six stock training steps through `torch.compile`: our back end beside Inductor.

Both use PyTorch's fused AdamW and the models' default dropout. On a GPU they run under bfloat16
autocast, and Inductor uses CUDA graphs. Each measurement has a process and empty caches of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from harness import Report, seconds

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from stock_models import MODELS

from snuggrad.pytorch.backend import compile_graph

BACKENDS = "snuggrad", "inductor"
CACHES = "SNUGGRAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"
WARM_UP = 3  # steps, since CUDA graphs are recorded after the first
LOSS_TOLERANCE = 0.1  # relative, as the two draw different masks


def measure(name, backend, options):
    """The first loss, the seconds that compiling adds to the first steps, and those of a step."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    device, is_gpu = options.device, options.device != "cpu"
    model, batch = MODELS[name](options.size)
    batch = {key: x.to(device) for key, x in batch.items()}
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 1e-4, fused=True)
    if backend == "snuggrad":
        given = {"strict": True, "tune": options.tune}
        model = torch.compile(model, backend=compile_graph, options=given)
    else:
        model = torch.compile(model, mode="reduce-overhead" if is_gpu else None)
    losses = []

    def steps(count):
        for _ in range(count):
            with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=is_gpu):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())  # which waits for the device

    first = sum(seconds(lambda: steps(1)) for _ in range(WARM_UP))
    count = 10 if is_gpu else 1
    step = statistics.median(seconds(lambda: steps(count)) / count for _ in range(options.rounds))
    return {"loss": losses[0], "compile": first - WARM_UP * step, "step": step}


def in_own_process(name, backend):
    with tempfile.TemporaryDirectory() as folder:
        caches = {key: str(Path(folder, key)) for key in CACHES}
        command = [sys.executable, *sys.argv, "--measure", name, backend]
        output = subprocess.check_output(command, env=os.environ | caches, text=True)
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of: {', '.join(MODELS)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", choices=("tiny", "cpu", "full"), help="by default, the device's")
    parser.add_argument("--tiny", dest="size", action="store_const", const="tiny")
    parser.add_argument("--tune", type=float, default=0, help="seconds of search for each program")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.size = options.size or ("cpu" if options.device == "cpu" else "full")
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"{', '.join(sorted(unknown))}: the models are {', '.join(MODELS)}")
    if options.measure:
        print(json.dumps(measure(*options.measure, options)))
        return
    report = Report(f"torch.compile on {options.device} ({options.size}), {torch.__version__}")
    ratios = {"step": [], "compile": []}
    for name in options.models or MODELS:
        ours, peer = (in_own_process(name, backend) for backend in BACKENDS)
        if not abs(ours["loss"] - peer["loss"]) <= LOSS_TOLERANCE * peer["loss"]:
            sys.exit(f"The first losses of {name} differ: {ours['loss']} and {peer['loss']}")
        for what, found in ratios.items():
            found.append(peer[what] / ours[what])
        report.add_times(f"{name}, step", ours["step"], peer["step"], "Inductor")
        times = f"{ours['compile']:.1f} s", f"{peer['compile']:.1f} s (Inductor)"
        report.add(f"{name}, compile", *times, ratios["compile"][-1])
    for what, found in ratios.items():
        report.add(f"geometric mean, {what}", "", "", statistics.geometric_mean(found))
    report.print()


if __name__ == "__main__":
    main()
