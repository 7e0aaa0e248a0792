"""Several ranks on this machine. A launch is slow, so each one serves several tests."""

import json
import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import rank_jobs
from helpers import run_python

import snuggrad as sg
from snuggrad import distributed as dist
from snuggrad import nn, optim

FOLDERS = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])


def launch(ranks, *arguments, device="cpu"):
    if not (mpiexec := shutil.which("mpiexec", path=FOLDERS)) or not find_spec("mpi4py"):
        pytest.skip("needs the `mpich` extra")
    command = [mpiexec, "-n", str(ranks), sys.executable, rank_jobs.__file__, *map(str, arguments)]
    variables = os.environ | {"SNUGGRAD_DEVICE": device}
    return subprocess.run(command, capture_output=True, text=True, timeout=230, env=variables)


def reports(ranks, *jobs, device="cpu"):
    result = launch(ranks, *jobs, device=device)
    assert not result.returncode, result.stderr
    lines = [line for line in result.stdout.splitlines() if line.startswith("{")]
    return {name: value for line in lines for name, value in json.loads(line).items()}


@pytest.fixture(scope="module")
def alone():
    """The losses of one process with a plain optimizer."""
    losses = rank_jobs.Run().losses()
    assert losses[-1] < 0.7 * losses[0]
    return losses


def assert_follows(losses, expected):
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)


@pytest.mark.long
def test_two_and_four_ranks_train_like_one_and_resume_each_other(alone, tmp_path):
    path = tmp_path / "run.safetensors"
    jobs = "kinds", "plain", "sharded", "variants", "memory", f"stage3_offloaded={tmp_path}"
    two = reports(2, *jobs, f"save={path}")
    four = reports(
        4, "plain", "sharded", "memory", f"resume={path}", "stage3_jitted", "stage3_memory"
    )
    assert_keeps_a_quarter(four.pop("stage3_memory"))
    for ranks, found in ((2, two), (4, four)):
        assert found.pop("state_share") == pytest.approx(1 / ranks, rel=0.05)
        for losses in found.values():
            assert_follows(losses, alone[-len(losses) :])
    assert {*two, *four} == {"plain", "sharded", "eager", "accumulated", "resumed", "jitted"}
    run, saved = rank_jobs.Run(), sg.load(path)
    for name, part in run.parts.items():
        part.load_state_dict(saved[name])
    assert_follows(run.losses(count=3), alone[3:])


def assert_keeps_a_quarter(found):
    assert [found["state"], found["held"]] == pytest.approx([1 / 4] * 2, rel=0.05)
    assert found["peak"] < 0.32  # of the weights, gradients and moments
    assert found["evaluation"] <= 6.1  # in weights: two of them, and two activations twice as large
    flights = " ".join(found["kernels"]).split("wait for all_gather")[1:16]
    assert all("contraction" in x.partition("all_gather")[2] for x in flights)


def test_sharded_weights_accumulate_resume_and_act_like_tensors(alone, tmp_path):
    path = tmp_path / "run.safetensors"
    jobs = f"stage3={path}", "short_moments", "sharded_tensors", "sharded_graphs"
    found = reports(2, *jobs, device="reference")
    run, saved = rank_jobs.Run(), sg.load(path)
    for name, part in run.parts.items():
        part.load_state_dict(saved[name])
    assert {*found} == {"eager", "accumulated", "resumed"}
    for losses in (*found.values(), run.losses(count=3)):
        assert_follows(losses, alone[-len(losses) :])


@pytest.mark.long
def test_three_ranks_on_the_reference_device():
    reports(
        3,
        "collectives",
        "in_pieces",
        "kinds",
        "gradients",
        "unsent",
        "changing",
        "halves",
        device="reference",
    )


@pytest.mark.long("opencl")
def test_two_ranks_on_each_device(compiled, alone):
    found = reports(2, "collectives", "sharded", device=compiled)
    assert_follows(found["sharded"], alone)


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_on_cuda_take_nccl(compiled, ranks, alone):
    if not compiled.startswith("cuda"):
        pytest.skip("NCCL is for CUDA")
    jobs = "over_nccl", "collectives", "kinds", "gradients", "sharded"
    for losses in reports(ranks, *jobs, "stage3_jitted", device=compiled).values():
        assert_follows(losses, alone)


def test_buckets_overlap_the_backward_pass_under_any_budget():
    found = reports(2, "budgets")
    assert len(found["tight"]) > len(found["free"])
    for names in found.values():
        # The loss and its gradient come first. The last bucket has nothing left to overlap.
        flights = " ".join(names).split("wait for all_reduce")[2:4]
        assert all("contraction" in x.partition("all_reduce")[2] for x in flights), names


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raise", ["rank 1 ends the job", "no such batch"]),
        ("early", ["no such option"]),
        ("kill", ["signal 9"]),
        ("exit", ["rank 0 is at all_reduce", "rank 1 is at the end of its program"]),
        ("shape", ["rank 0 is at all_reduce of 4 float32 (shape (4,))", "(shape (2, 2))"]),
        ("gradients", ["the gradients of parameters 0", "the gradients of parameters 1"]),
        ("stall", ["Rank 0 has waited 2 s for the others at all_reduce"]),
    ],
)
def test_a_failure_ends_the_job_with_its_cause(how, words):
    start = time.monotonic()
    result = launch(2, f"fail={how}", device="reference")
    assert result.returncode and "went on" not in result.stdout
    assert all(word in result.stdout + result.stderr for word in words), result
    assert time.monotonic() - start < 30


def test_without_a_launcher_the_world_is_one(alone, tmp_path):
    dist.init()
    dist.barrier()
    assert (dist.rank(), dist.size()) == (0, 1)
    rank_jobs.collectives()
    rank_jobs.gradients()
    rank_jobs.save(tmp_path / "run.safetensors")
    assert rank_jobs.Run(shard=True).losses() == alone
    run_python(
        "import sys, snuggrad as sg; sg.distributed.init(); assert 'mpi4py' not in sys.modules"
    )


def test_a_launched_script_must_call_init(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    with pytest.raises(sg.SnuggradError, match=r"Call sg.distributed.init\(\) first"):
        dist.all_reduce(sg.ones(2))


@pytest.mark.parametrize(
    ("variable", "words"),
    [
        ("OMPI_COMM_WORLD_SIZE", "2 ranks, but MPI has joined 1"),
        ("TORCHELASTIC_RUN_ID", "torchrun"),
    ],
)
def test_a_foreign_launcher_does_not_make_many_worlds_of_one(variable, words):
    pytest.importorskip("mpi4py")
    code = f"""
        import os, mpi4py.MPI, snuggrad as sg
        os.environ[{variable!r}] = "2"
        sg.distributed.init()
    """
    assert words in run_python(code, check=False).stderr


class Normalised(optim.SGD):
    def update(self, value, gradient, state, group):
        return value - gradient / gradient.abs().sum()


def dynamic(x):
    return sg.jit(dist.all_gather, dynamic={"x": {0: sg.Dim("n", max=8)}})(x)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: dist.all_reduce(1.5), "Expected a tensor"),
        (lambda x: dist.all_reduce(x, "avg"), "op must be one of 'sum', 'mean'"),
        (lambda x: dist.all_reduce(x > 0), "does not take bool"),
        (lambda x: dist.reduce_scatter(x.astype(sg.int32), "mean"), "does not take int32"),
        (lambda x: dist.reduce_scatter(x[0]), "first axis"),
        (lambda x: dist.broadcast(x, 1), "from 0 to 0, not 1"),
        (dynamic, "needs fixed sizes"),
        (lambda x: sg.jit(dist.barrier)(), "cannot be inside jit"),
        (lambda x: dist.init(timeout=0), "positive number of seconds"),
        (lambda x: dist.save(x, Path(__file__) / "x"), "cannot be written"),
        (lambda x: dist.DataParallel(nn.Linear(1, 1)), "not a Linear"),
        (lambda x: dist.DataParallel(optim.SGD([x]), bucket="big"), "amount of memory"),
        (lambda x: dist.DataParallel(Normalised([x]), shard=True), "is_elementwise"),
    ],
)
def test_bad_calls_name_their_cause(call, words):
    with pytest.raises(sg.SnuggradError, match=words):
        call(sg.ones(4))
