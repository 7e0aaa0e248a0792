"""The small GPT's step on one-thread ranks, beside one process: `python benchmarks/distributed.py`.

The global batch is the same. The ranks and the lone process take turns within one job, and those
that have no turn sleep.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import Report, in_turns, seconds

import snuggrad as sg
from snuggrad import distributed as dist
from snuggrad import optim
from snuggrad.models import GPT2, GPT2Config

SMALL = {"vocab_size": 256, "n_positions": 256, "n_embd": 256, "n_layer": 4, "n_head": 4}
BATCH = 16


def trainer(wrap, tokens):
    sg.random.seed(0)
    model = GPT2(GPT2Config(**SMALL))
    optimizer = wrap(optim.AdamW(model.parameters(), 1e-4))

    @sg.jit
    def step():
        loss = model.loss(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        optimizer.step()
        return loss

    return step, optimizer


def state_bytes(optimizer):
    tensors = (x for state in optimizer.state.values() for x in state.values())
    return sum(x.size * x.dtype.itemsize for x in tensors)


def timed(step, is_on_turn=True):
    dist.barrier()
    return seconds(lambda: (is_on_turn and step().item(), dist.barrier()))


def measure(options):
    sg.set_defaults(device="cpu", threads=1)
    dist.init()
    rank, size = dist.rank(), dist.size()
    tokens = np.random.default_rng(0).integers(0, 256, (BATCH, SMALL["n_positions"] + 1))
    alone, whole = trainer(lambda x: x, sg.asarray(tokens))
    part = sg.asarray(tokens[rank::size])
    shared, optimizer = trainer(lambda x: dist.DataParallel(x, shard=options.shard), part)
    for _ in range(2):
        loss = dist.all_reduce(shared(), "mean").item()
        if rank == 0 and not abs(loss - (expected := alone().item())) <= 1e-4:
            raise SystemExit(f"The ranks' loss is {loss}, but one process has {expected}.")
    times = in_turns([lambda: timed(shared), lambda: timed(alone, rank == 0)], options.rounds)
    if rank == 0:
        report = Report(f"The small GPT on {size} one-thread ranks")
        report.add_times("step", *times, "one process")
        ours, theirs = state_bytes(optimizer), state_bytes(whole)
        report.add(
            "optimizer state", f"{ours / 1e6:.1f} MB", f"{theirs / 1e6:.1f} MB", theirs / ours
        )
        report.print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=(2, 4, 8, 16), default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shard", action="store_true")
    parser.add_argument("--is-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.is_rank:
        return measure(options)
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(options.ranks)]
    sys.exit(subprocess.call([*launcher, sys.executable, *sys.argv, "--is-rank"]))


if __name__ == "__main__":
    main()
