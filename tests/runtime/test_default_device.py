"""A GPU becomes the default only if it is usable and passes the self-test."""

import dataclasses
import functools
import json
import sys
from types import SimpleNamespace

import pytest
from helpers import CUDA_TARGET, plan_of

import snuggrad as sg
from snuggrad.cli import self_test
from snuggrad.core.errors import DeviceError
from snuggrad.generators.families import FAMILIES, default_configs
from snuggrad.runtime import registry, vetting
from snuggrad.runtime.device import NoDevice

# It stands for the self-test's process. What it does depends on the device's number.
CHILD = """
import json, os, sys, time
device, extent, path = sys.argv[1:]
log = open(path, "w")
def note(**record): print(json.dumps({"test": "matmul", **record}), file=log, flush=True)
note()
behaviour = BEHAVIOURS[int(device.partition(":")[2])]
if behaviour == "crashes": sys.stderr.write("bad pointer"); sys.stderr.flush(); os._exit(3)
if behaviour == "is stopped": os.kill(os.getpid(), 15)
if behaviour == "hangs": time.sleep(600)
note(status=behaviour, detail="7 elements are wrong" * (behaviour == "failed"))
"""


@pytest.fixture
def machine(monkeypatch, disk_cache):
    """Gives a function that starts afresh, as a new process would, with such OpenCL GPUs."""
    tested, run = [], vetting.self_test
    monkeypatch.setattr(vetting, "self_test", lambda *x, **y: tested.append(x[0]) or run(*x, **y))
    monkeypatch.setattr(registry, "get_device", lambda name: SimpleNamespace(name=name))

    def start(*behaviours, cuda=NoDevice("cuda has no device."), version=1):  # noqa: B008
        def identify(index):
            if behaviours[index] == "unusable":
                raise DeviceError(f"opencl:{index} cannot be used: its driver has no compiler.")
            return f"GPU {index}, driver {version}"

        def backend(kind):
            if kind == "cuda":
                raise cuda
            return SimpleNamespace(find=lambda: [True] * len(behaviours), identify=identify)

        monkeypatch.setattr(registry, "_backend", backend)
        monkeypatch.setattr(
            registry, "_best_name", functools.cache(registry._best_name.__wrapped__)
        )
        monkeypatch.setattr(vetting, "_verdicts", {})
        monkeypatch.setattr(vetting, "COMMAND", ("-Sc", f"BEHAVIOURS = {behaviours}{CHILD}"))
        tested.clear()
        return tested

    return start


@pytest.mark.filterwarnings("error")
def test_a_driver_is_tested_once_and_again_after_an_update(machine):
    for version, expected in ((1, ["opencl:0"]), (1, []), (2, ["opencl:0"])):
        tested = machine("passed", "passed", version=version)
        assert registry._best_name() == "opencl:0"
        assert tested == expected


@pytest.mark.parametrize(
    ("behaviour", "words"),
    [
        ("failed", "matmul failed: 7 elements are wrong"),
        ("crashes", "matmul failed: the process ended with status 3. bad pointer"),
        ("unusable", "no compiler"),
    ],
)
def test_a_bad_gpu_is_passed_over_aloud(machine, behaviour, words):
    for _ in range(2):
        tested = machine(behaviour, "passed")
        with pytest.warns(UserWarning, match=f"opencl:0 .*{words}.* default device is opencl:1"):
            assert registry._best_name() == "opencl:1"
    assert not tested


@pytest.mark.long
def test_a_driver_that_hangs_is_given_up(machine, monkeypatch):
    machine("hangs")
    monkeypatch.setattr(vetting, "QUICK_SECONDS", 3)
    with pytest.warns(UserWarning, match="no answer in 3 seconds.* default device is cpu"):
        assert registry._best_name() == "cpu"


@pytest.mark.parametrize("behaviour", ["untried"] + ["is stopped"] * (sys.platform != "win32"))
def test_a_test_that_could_not_be_tried_is_no_verdict(machine, behaviour):
    for _ in range(2):
        tested = machine(behaviour)
        assert registry._best_name() == "opencl:0"
        assert tested == ["opencl:0"]


def test_a_failure_is_forgotten_when_the_library_changes(machine, monkeypatch):
    machine("failed")
    with pytest.warns(UserWarning, match="default device is cpu"):
        registry._best_name()
    monkeypatch.setattr(vetting, "library_digest", lambda: "a later release")
    machine("passed")
    assert registry._best_name() == "opencl:0"


def test_it_says_why_cuda_was_passed_over(machine):
    machine("passed", cuda=DeviceError("cuda needs a driver for CUDA 13."))
    with pytest.warns(UserWarning, match="driver for CUDA 13. The default device is opencl:0"):
        registry._best_name()


def test_ranks_share_out_only_the_sound_gpus(machine):
    machine("passed", "failed", "passed")
    with sg.config(device=None):
        names = [registry.local_device(rank).name for rank in range(3)]
    assert names == ["opencl:0", "opencl:2", "opencl:0"]


def test_the_self_test_reaches_every_family():
    found = set()
    hopper = dataclasses.replace(CUDA_TARGET, allows_tf32=True)
    for target in (registry.get_device("cpu").target, hopper):
        for case in self_test.CASES.values():
            for call in plan_of(case.function, *case.inputs(), target=target).calls:
                found.update(map(type, default_configs(call.kernel, target)))
    assert found == set(FAMILIES)


def test_the_self_test_notices_a_wrong_result(monkeypatch):
    def wrong(x):
        return x + (x.device != "reference") * 1e-3

    monkeypatch.setitem(self_test.CASES, "softmax", self_test.Case(wrong, [(5,)]))
    outcome, _ = self_test._tried("softmax", "cpu", None)
    assert str(outcome).startswith("softmax (CpuMap) failed: 5 of 5 elements are wrong. At (0,)")


@pytest.mark.long
def test_the_command_tests_a_device_in_a_process_of_its_own(command, disk_cache):
    status, text, _ = command("devices", "--check", "--device", "cpu", "--json")
    report = json.loads(text)
    assert not status
    assert {x["status"] for x in report["checks"]["cpu"]} == {"passed"}
    assert {"PackedMatmul", "BlockedAttention"} <= {x["families"] for x in report["checks"]["cpu"]}
    assert {"snuggrad", "llvmlite", "system", "cpu"} <= report["versions"].keys()


def test_the_command_fails_if_a_test_does(command, monkeypatch):
    failure = vetting.Outcome("sort", "failed", families="RankMerge", detail="it is not sorted")
    monkeypatch.setattr(sys.modules["snuggrad.cli.devices"], "_checked", lambda name: [failure])
    status, text, _ = command("devices", "--check", "--device", "cpu")
    assert status == 1
    assert "  sort (RankMerge) failed: it is not sorted\n" in text
    assert "compiles kernels" in command("devices", "--check", "--device", "reference")[0]
