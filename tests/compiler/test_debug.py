import itertools
import json
import re

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg

SIZE = 64
LAUNCH = r"([\d.]+) us +([\d.]+) GB/s +([\d.]+) GFLOP/s"


def printed(capsys, level):
    a = sample(SIZE, SIZE)
    with sg.config(debug=level):
        assert_close(sg.jit(lambda x: x @ x)(sg.asarray(a)), a @ a)
    output = capsys.readouterr()
    assert not output.out
    return output.err


def test_each_level_adds_to_the_one_before(compiled, capsys):
    texts = [printed(capsys, level) for level in range(6)]
    assert not texts[0]
    assert re.fullmatch(rf"{compiled}\S*: \d+ kernels, arena .*\n", texts[1])
    assert all(a.count("\n") < b.count("\n") for a, b in itertools.pairwise(texts))
    microseconds, _, rate = map(float, re.findall(LAUNCH, texts[2])[-1])
    assert microseconds * rate * 1e3 == pytest.approx(2 * SIZE**3, rel=0.1, abs=100 * microseconds)
    source = {"cpu": "define ", "opencl": "__kernel", "cuda": "__global__"}[compiled.split(":")[0]]
    assert source in texts[3] and source not in texts[2]
    assembly = r"\.globl|\.entry|does not show its assembly"
    assert re.search(assembly, texts[4]) and not re.search(assembly, texts[3])
    assert "does not show" not in texts[4] or compiled.startswith("opencl")


def test_a_profile_has_every_launch_and_runs_each_once(compiled, tmp_path):
    count, x = sg.asarray(np.zeros(3, np.float32)), sg.asarray(sample(SIZE, SIZE))

    @sg.jit
    def step(count, x):
        count += 1
        return x @ x @ x

    before = sg.counters().launches
    with sg.profile(tmp_path / "trace.json"):
        kept = [step(count, x) for _ in range(3)]
    launches = sg.counters().launches - before
    step(count, x)
    assert count.tolist() == [4, 4, 4]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (process,) = [e["pid"] for e in events if e["ph"] == "M" and e["args"]["name"] == x.device]
    kernels = [e for e in events if e["ph"] == "X" and e["pid"] == process]
    assert len(kernels) == launches and all(e["dur"] > 0 for e in kernels)
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(kernels))
    used = [e["args"]["used"] for e in events if e["ph"] == "C" and e["pid"] == process]
    assert used[-1] - used[1] == (len(kept) - 1) * 4 * SIZE**2


def test_a_profile_is_written_after_an_error_and_a_bad_path_fails_first(tmp_path):
    with pytest.raises(ZeroDivisionError), sg.profile(tmp_path / "trace.json"):
        raise ZeroDivisionError
    assert "traceEvents" in json.loads((tmp_path / "trace.json").read_text())
    with pytest.raises(sg.SnuggradError, match="missing"), sg.profile(tmp_path / "missing" / "a"):
        pytest.fail("the block ran")
