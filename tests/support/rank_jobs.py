"""What each rank does in test_distributed.py: `mpiexec -n 2 python rank_jobs.py JOB ...`."""

import functools
import gc
import json
import os
import sys
import time
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import snuggrad as sg
from snuggrad import distributed as dist
from snuggrad import nn, optim
from snuggrad.core.system import KILL_SIGNAL
from snuggrad.nn import functional as F

BATCH, STEPS = 24, 6
CHECK = unittest.TestCase()


def collectives():
    rank, size = dist.rank(), dist.size()
    everyone = np.random.default_rng(0).standard_normal((size, 2 * size, 3)).astype(np.float32)
    total, own = everyone.sum(0), slice(2 * rank, 2 * rank + 2)

    def each(x):
        dist.all_reduce(x * 2)  # nothing reads it
        first, second = dist.all_reduce(x), dist.broadcast(x, root=size - 1)
        results = [first, second, dist.all_gather(x), dist.reduce_scatter(x, "mean")]
        return results[:: -1 if rank % 2 else 1]  # the ranks need them in different orders

    expected = [total, everyone[-1], everyone.reshape(-1, 3), total[own] / size]
    jitted = sg.jit(each)
    for function in (each, jitted, jitted):
        results = function(sg.asarray(everyone[rank]))[:: -1 if rank % 2 else 1]
        for ours, theirs in zip(results, expected, strict=True):
            assert_allclose(ours, theirs, atol=1e-6, strict=True)


def in_pieces():
    """As a collective of several GB goes, with a last piece that is shorter."""
    with mock.patch.object(dist.transport, "PIECE_BYTES", 16):
        collectives()


def huge():
    """Over 2 GiB, which takes 5 GB for each rank. It is run by hand, with Open MPI."""
    rank, size, count = dist.rank(), dist.size(), (1 << 29) + 8
    for collective, length, ends in [
        (dist.all_reduce, count, [sum(range(1, size + 1))] * 2),
        (dist.reduce_scatter, count, [sum(range(1, size + 1))] * 2),
        (dist.broadcast, count, [1, 1]),
        (dist.all_gather, count // size, [1, size]),
    ]:
        result = collective(sg.full(length, rank + 1.0))
        assert [result[0].item(), result[-1].item()] == ends
        del result
        sg.memory.release_cache()


def kinds():
    rank, size = dist.rank(), dist.size()

    @sg.jit
    def each(short, half, extremes):
        sums = dist.all_reduce(short), dist.all_reduce(half), dist.all_reduce(sg.ones(2) * rank)
        gathered = dist.all_gather(short[0] > 0), dist.all_gather(short[:0])
        return *sums, *gathered, dist.all_reduce(extremes, "max"), dist.all_reduce(short, "min")

    shorts = np.array([[100 * (n % 2), -n] for n in range(size)], np.int8)
    extremes = sg.asarray([rank, np.nan if rank == size - 1 else 0], dtype=sg.float32)
    half = sg.asarray([1 if rank else 256], dtype=sg.bfloat16)  # 256 + 1 would round to 256
    expected = [
        shorts.sum(0, dtype=np.int8),
        np.array([255 + size]).astype(sg.bfloat16.numpy),
        np.full(2, sum(range(size)), np.float32),
        shorts[:, 0] > 0,
        shorts[0, :0],
        np.array([size - 1, np.nan], np.float32),
        shorts.min(0),
    ]
    for ours, theirs in zip(each(sg.asarray(shorts[rank]), half, extremes), expected, strict=True):
        assert_array_equal(ours.numpy(), theirs, strict=True)


def gradients():
    """Each is that of the sum of all ranks' losses, whose weights are `rank + 1`."""
    rank, size = dist.rank(), dist.size()
    weights = sum(range(1, size + 1))
    cases = {
        dist.all_reduce: [weights] * size,
        dist.all_gather: [weights] * size,
        dist.reduce_scatter: range(1, size + 1),
        dist.broadcast: [weights * (rank == 0)] * size,
    }
    for collective, expected in cases.items():
        gradient = sg.jit(sg.grad(lambda x, f=collective: f(x).sum() * (rank + 1)))
        assert gradient(sg.ones(size)).tolist() == list(expected), collective


class Run:
    """The same global batches, on any number of ranks."""

    def __init__(self, shard=None, dtype=sg.float32, state_dtype=None):
        sg.random.seed(dist.rank())  # only rank 0's weights count
        self.model = nn.Sequential(nn.Linear(5, 33), nn.Tanh(), nn.Linear(33, 3)).to(dtype)
        self.optimizer = optim.AdamW(self.model.parameters(), lr=0.05, state_dtype=state_dtype)
        self.schedule = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.parts = {"model": self.model, "schedule": self.schedule}
        if shard is not None:
            self.optimizer = dist.DataParallel(self.optimizer, shard=shard, bucket=600)
        self.parts["optimizer"] = self.optimizer

    def batch(self):
        x = np.random.default_rng(self.schedule.last_epoch).standard_normal((BATCH, 5))
        x = x.astype(np.float32)[dist.rank() :: dist.size()]
        return sg.asarray(x, dtype=self.model[0].weight.dtype), sg.asarray(x[:, :3].argmax(1))

    def backward(self, x, y, share=1):
        loss = F.cross_entropy(self.model(x), y) * share
        loss.backward()
        return loss.detach()

    def finish(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        self.optimizer.step()
        self.schedule.step()

    def step(self, x, y):
        loss = self.backward(x, y)
        self.finish()
        return dist.all_reduce(loss, "mean")

    def losses(self, step=None, count=STEPS):
        step = step or sg.jit(self.step)
        return [step(*self.batch()).item() for _ in range(count)]

    def accumulating(self):
        backward, finish = sg.jit(self.backward), sg.jit(self.finish)

        def step(x, y):
            with self.optimizer.no_sync():
                first = backward(x[::2], y[::2], 0.5)
            loss = first + backward(x[1::2], y[1::2], 0.5)
            finish()
            return dist.all_reduce(loss, "mean")

        return step


def report(**values):
    if dist.rank() == 0:
        print(json.dumps(values), flush=True)


def plain():
    report(plain=Run(shard=False).losses())


def sharded():
    report(sharded=Run(shard=True).losses())


def variants():
    eager, accumulated = Run(shard=True), Run(shard=False)
    report(eager=eager.losses(eager.step))
    report(accumulated=accumulated.losses(accumulated.accumulating()))


def halves():
    """The residuals of half weights are cut like any state, and change no bit by that."""
    assert Run(False, sg.bfloat16).losses() == Run(True, sg.bfloat16).losses()


def unsent():
    """Gradients that `backward` did not average are averaged by the step, or by the scaler."""
    rank, size = dist.rank(), dist.size()
    w = nn.Parameter(sg.zeros(3))
    optimizer = dist.DataParallel(optim.SGD([w], lr=1))
    w.grad = sg.full(3, float(rank))
    optimizer.step()
    assert w.tolist() == [-(size - 1) / 2] * 3
    with optimizer.no_sync():
        (w.sum() * (np.inf if rank == size - 1 else 1)).backward()
    optim.GradScaler().step(optimizer)
    assert w.tolist() == [-(size - 1) / 2] * 3


def changing():
    """Captures notice a later wrapper, a later group, and parameters that only some batches use."""
    rank, mean = dist.rank(), (dist.size() - 1) / 2
    a, b = nn.Parameter(sg.zeros(2)), nn.Parameter(sg.full(2, float(rank)))
    backward = sg.jit(lambda x: (a * x).sum().backward(), check=True)
    backward(own := sg.asarray(float(rank)))
    a.grad = None
    dist.DataParallel(optim.Adam([a]))  # which the next replaces
    optimizer = dist.DataParallel(optim.SGD([a], lr=1, momentum=0.5), shard=True)
    optimizer.add_param_group({"params": [b]})
    with optimizer.no_sync():
        (b * own).sum().backward()
    backward(own)
    assert a.grad.tolist() == b.grad.tolist() == [mean] * 2
    optimizer.step()
    assert a.tolist() == b.tolist() == [-mean] * 2


def save(path, shard=True):
    run = Run(shard)
    run.losses(count=STEPS // 2)
    dist.save({name: part.state_dict() for name, part in run.parts.items()}, path)
    assert Path(path).exists()


def resume(path, shard=True):
    run, saved = Run(shard), sg.load(path)
    for name, part in run.parts.items():
        part.load_state_dict(saved[name])
    report(resumed=run.losses(count=STEPS - STEPS // 2))


def memory():
    w = nn.Parameter(sg.ones((1001, 999)))
    sg.realize(w)
    before = sg.memory.stats().used_bytes
    optimizer = dist.DataParallel(optim.Adam([w]), shard=True)

    @sg.jit
    def step():
        (w * w).sum().backward()
        optimizer.step()

    step()
    held = sg.memory.stats().used_bytes - step.plan().arena_bytes - before
    report(state_share=held / (2 * 4 * w.size))


def budgets():
    """One rank recomputes and the others do not, yet the collectives stay in step and overlap."""
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.Tanh())))
    optimizer = dist.DataParallel(optim.SGD(model.parameters()), bucket=2 * 33 * 32 * 4)

    def step(x):
        dist.all_reduce(model(x).sum()).backward()
        optimizer.step()

    x = sg.random.normal((2048, 32)) + dist.rank()
    free = sg.jit(step).plan(x)
    tight = sg.jit(step, memory=int(free.peak_bytes * 0.8) if dist.rank() == 0 else None)
    tight(x)
    weights = dist.all_gather(model[0].weight[None]).numpy()
    assert (weights == weights[0]).all()
    report(free=free.kernels, tight=tight.plan(x).kernels)


def stage3(path):
    eager, accumulated = Run("all"), Run("all")
    report(eager=eager.losses(eager.step))
    report(accumulated=accumulated.losses(accumulated.accumulating()))
    save(path, "all")
    resume(path, "all")


def stage3_jitted():
    report(jitted=Run("all").losses())


def stage3_offloaded(folder):
    """Only rank 0 offloads, and yet the collectives stay in step, and no bit changes."""

    def trained(**options):
        sg.random.seed(0)
        model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(12)))
        optimizer = dist.DataParallel(optim.Adam(model.parameters()), shard="all", bucket=1 << 16)
        x = sg.asarray(np.full((4, 128), dist.rank() + 1, np.float32))

        @sg.jit(**options)
        def step():
            model(x).sum().backward()
            optimizer.step()

        step(), step()
        return step.plan().disk_bytes, [weight.numpy() for weight in model.parameters()]

    away, weights = trained(**{} if dist.rank() else {"memory": "900kB", "offload": folder})
    assert bool(away) == (dist.rank() == 0)
    assert_array_equal(weights, trained()[1])


def short_moments():
    """Sharding changes no bit of them, and a state dict holds them whole."""
    for dtype, state_dtype in ((sg.float32, "int8"), (sg.bfloat16, "bfloat16")):
        runs = [Run(shard, dtype, state_dtype) for shard in (False, True, "all")]
        for run in runs:
            for x in run.model.parameters():
                x.grad = sg.ones_like(x) * sg.arange(x.shape[-1]).astype(dtype)
            run.optimizer.step()
            run.optimizer.load_state_dict(run.optimizer.state_dict())
        first, *others = (run.optimizer.state_dict()["state"][0] for run in runs)
        for state in others:
            assert {k: v.tolist() for k, v in state.items()} == {
                k: v.tolist() for k, v in first.items()
            }


def sharded_tensors():
    """A sharded parameter and its gradient are read and written like any tensor."""
    rank, size = dist.rank(), dist.size()
    model, mean = nn.Linear(5, 1, bias=False), (size - 1) / 2
    w, other = model.weight, nn.Parameter(sg.zeros(1))
    total = sg.jit(sg.no_grad()(lambda: model(sg.ones(5)).sum()))
    total()
    for value in (1, 2):  # the captures notice each wrapper
        optimizer = dist.DataParallel(optim.SGD([w], lr=1), shard="all")
        w[...] = value
        assert total().item() == 5 * value
    if rank == 0:  # none of this is a collective
        assert w.requires_grad and w.shape == (1, 5) and w.grad is None and "shape" in repr(w)
        sg.realize(w)
    ((w * rank).sum() + (w * 2).sum() + other.sum() * 3).backward()
    w.grad -= 2
    assert w.grad.tolist() == [[mean] * 5]
    assert_allclose(nn.utils.clip_grad_norm_([w, other], 100), np.sqrt(5 * mean**2 + 9), rtol=1e-6)
    assert nn.utils.clip_grad_norm_(w, 100, np.inf).item() == mean
    nn.utils.clip_grad_value_(w, 0.25)
    optimizer.step()
    assert model.state_dict()["weight"].tolist() == [[1.75] * 5]
    w.grad = sg.asarray([[np.inf, 1, 1, 1, 1]])  # only the first rank's shard overflows
    optim.GradScaler().step(optimizer)
    assert w.tolist() == [[1.75] * 5]
    model.to(sg.float64)
    assert w.dtype is sg.float64 and w.tolist() == [[1.75] * 5]
    with CHECK.assertRaisesRegex(sg.SnuggradError, "cannot be an argument"):
        sg.jit(sg.sum)(w)
    with CHECK.assertRaisesRegex(sg.SnuggradError, "cannot be differentiated again"):
        (w * w).sum().backward(create_graph=True)


def sharded_graphs():
    """Tied and reused weights, collectives among the gathers, and two steps in one capture."""

    def run(shard):
        sg.random.seed(0)
        table, w, b = (nn.Parameter(sg.random.normal(x) / 3) for x in ((7, 5), (5, 5), (5,)))
        optimizer = dist.DataParallel(optim.SGD([table, w, b], lr=0.1), shard=shard, bucket=100)

        @sg.jit(check=True, dynamic={"tokens": {0: sg.Dim("n", min=1, max=8)}})
        def steps(tokens):
            for _ in range(2):
                x = table[tokens]
                for _ in range(3):
                    x = (x @ w + b).tanh()
                    x = x - dist.all_reduce(x.mean(0), "mean") / 2
                F.cross_entropy(x @ table.T, tokens).backward()
                optimizer.step()
            return table[w.sum(1).argmax()].detach()

        found = [steps(sg.arange(n + dist.rank())).numpy() for n in (2, 3)]
        return np.concatenate([*found, *(x.numpy().ravel() for x in (table, w, b))])

    assert_allclose(run("all"), run(False), atol=1e-5)


def held_bytes():
    gc.collect()
    sg.memory.release_cache()
    return sg.memory.stats().used_bytes


def stage3_memory():
    """The weight comes first in each product, which is the harder order for a schedule."""
    before, x = held_bytes(), sg.ones((256, 8))

    def stepper(wrap):
        weights = [nn.Parameter(sg.random.normal((256, 256)) / 16) for _ in range(16)]
        optimizer = wrap(optim.AdamW(weights))

        def forward(x):
            return functools.reduce(lambda x, w: (w @ x).tanh(), weights, x)

        def step(x):
            forward(x).sum().backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()

        return sg.jit(step), sg.jit(sg.no_grad()(forward))

    alone = stepper(lambda optimizer: optimizer)[0].plan(x)
    step, forward = stepper(lambda x: dist.DataParallel(x, shard="all", bucket=4 * 256 * 256))
    step(x)
    plan, held = step.plan(x), held_bytes() - before
    wide = forward.plan(sg.ones((256, 512)))
    shares = {
        "held": held / alone.state_bytes,
        "state": plan.state_bytes / alone.state_bytes,
        "peak": plan.peak_bytes / (alone.state_bytes * 4 / 3),
        "evaluation": wide.arena_bytes / (4 * 256 * 256),
    }
    report(stage3_memory=shares | {"kernels": wide.kernels})


def over_nccl():
    assert type(dist.world.joined().transport).__name__ == "Nccl"


def fail(how):
    x, is_last = sg.ones(4), dist.rank() == dist.size() - 1
    weights, used = [nn.Parameter(x), nn.Parameter(x)], 0
    dist.DataParallel(optim.SGD(weights))
    if how == "stall":  # a start on a busy machine may take longer than this
        dist.world.joined().channel._timeout = 2
    match how if is_last else None:
        case "raise":
            raise KeyError("no such batch")
        case "kill":
            os.kill(os.getpid(), KILL_SIGNAL)
        case "exit":
            sys.exit()
        case "stall":
            time.sleep(100)
        case "gradients":
            used = 1
        case "shape":
            x = x.reshape(2, 2)
    sg.jit(dist.all_reduce)(x)
    weights[used].sum().backward()
    print("went on")


if __name__ == "__main__":
    if "fail=early" in sys.argv and os.getenv("PMI_RANK", os.getenv("OMPI_COMM_WORLD_RANK")) == "1":
        raise KeyError("no such option")
    if "over_nccl" in sys.argv:  # NCCL lets ranks share a GPU if it takes them for two machines
        os.environ |= {"NCCL_HOSTID": str(os.getpid()), "NCCL_SOCKET_IFNAME": "lo"}
        os.environ["NCCL_IB_DISABLE"] = "1"
    dist.init(timeout=200)
    for job in sys.argv[1:]:
        name, *arguments = job.split("=", 1)
        globals()[name](*arguments)
