"""`snuggrad tune` and `snuggrad cache`."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import plan_of, sample
from tiny_gpt2 import write_tiny_gpt2

import snuggrad as sg
from snuggrad.generators.elementwise.map import CpuMap
from snuggrad.generators.families import default_configs
from snuggrad.runtime.registry import get_device
from snuggrad.search import beam, results, tune

FIRST_EXPORT = Path(__file__).parents[1] / "formats" / "0.1.0" / "tuning.json"
SOME_CPU = sg.Target("llvm", "znver4", "znver4", 2, 1 << 33, 1 << 33, 32 << 20, 4 << 20, 64, 32)


@pytest.fixture
def folder(tmp_path):
    return write_tiny_gpt2(tmp_path)


@pytest.fixture
def run(command, disk_cache):
    def run(*arguments):
        status, out, _ = command(*arguments, "--json")
        assert status == 0
        return json.loads(out)

    run.plain = command
    return run


@pytest.fixture
def short(monkeypatch):
    """Only the largest kernel of a program is searched, and not for long."""
    monkeypatch.setattr(beam, "ROUND", 1)
    monkeypatch.setattr(tune, "is_at_roofline", lambda history: False)
    monkeypatch.setattr(beam, "MIN_GAIN", 0.3)
    monkeypatch.setattr(tune, "MIN_PART", 0)  # one stalled timing could dwarf that kernel's
    monkeypatch.setattr(tune._Tuner, "_gain", first_only(tune._Tuner._gain))


def first_only(gain):
    return lambda self, search: gain(self, search) * (search is next(iter(self.searches.values())))


@pytest.mark.long
def test_a_language_model_is_tuned_once_for_generate_too(run, folder, short):
    options = "--seconds", 400, "--width", 1
    before = sg.counters().candidates_timed
    first = run("tune", folder, *options)
    assert first["candidates_timed"] > before
    assert [x["name"] for x in first["programs"]] == ["Reading 39 tokens", "Decoding a token"]
    for program in first["programs"]:
        assert program["before_seconds"] > 0 < program["after_seconds"]
        assert any(x["config"] for x in program["kernels"])
        assert all(x["after_seconds"] <= x["before_seconds"] for x in program["kernels"])
    status, out, _ = run.plain("tune", folder, *options)
    assert status == 0 and "Decoding a token: " in out and "Roofline" in out and "%" in out
    with sg.config(tune_width=1):
        run("generate", "Hello", "--model", folder, "--tune", 400, "--max-tokens", 2)
    assert sg.counters().candidates_timed == first["candidates_timed"]


def test_an_onnx_file_is_tuned(run, tmp_path, short):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["": 17]>
        net (float[n, 64] x) => (float[n, 64] y) { y = Softmax(x) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "net.onnx")
    (program,) = run("tune", path, "--dim", "n=48", "--width", 1)["programs"]
    assert [(x["name"], bool(x["config"])) for x in program["kernels"]] == [("rows_48x64", True)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["a.onnx"], "a.onnx"),
        (["a.onnx", "--dtype", "float16"], "for language models"),
        (["a", "--dim", "n=1"], "for ONNX files"),
        (["a", "--seconds", "nan"], "positive number"),
        (["a", "--device", "reference"], "no kernels to tune"),
    ],
)
def test_tune_refuses_bad_input(run, options, message):
    assert message in run.plain("tune", *options)[0]


def test_nothing_is_tuned_or_imported_that_could_not_be_kept(run, disk_cache):
    disk_cache.write_text("a file where the folder should be")
    for arguments in (["tune", "a"], ["cache", "import", FIRST_EXPORT]):
        assert "cannot be written" in run.plain(*arguments)[0]
        with sg.config(cache=False):
            assert "switched off" in run.plain(*arguments)[0]


def test_an_export_gives_another_machine_the_same_bits(run, tmp_path):
    x, target, file = sample(5, 3000), get_device().target, tmp_path / "tuning.json"
    (call,) = plan_of(lambda x: x.sum(1), x).calls

    def win(lanes):
        default = default_configs(call.kernel, target)[0]
        config = next(c for c in default.variants(call.kernel, target) if c.lanes == lanes)
        results.store_winner(results.winner_of(call.kernel, target, config))

    def bits(**settings):
        with sg.config(**settings):
            return sg.jit(lambda x: x.sum(1))(sg.asarray(x)).numpy().tobytes()

    assert "no tuning results" in run.plain("cache", "export", file)[0]
    default, timed = bits(), sg.counters().candidates_timed
    win(lanes=1)
    assert bits(deterministic=True, tune=60) == default != (exported := bits())
    assert sum(run("cache", "export", file)["configs"].values()) == 1
    assert bits(deterministic=True) == exported
    with sg.config(cache_dir=tmp_path / "elsewhere"):
        assert bits() == default
        run("cache", "import", file)
        assert bits() == exported
        win(lanes=2)
        assert bits(deterministic=True) == exported != bits()
    assert sg.counters().candidates_timed == timed


def test_the_first_format_is_still_imported_and_used(run):
    assert sum(run("cache", "import", FIRST_EXPORT)["configs"].values()) >= 1
    kernel = plan_of(lambda x: x.T + x, sample(512, 512), target=SOME_CPU).calls[0].kernel
    assert results.stored_config(kernel, SOME_CPU) == CpuMap(8, 16, 1, 16)


def edited(top=(), **changes):
    document = json.loads(FIRST_EXPORT.read_text()) | {"snuggrad": sg.__version__} | dict(top)
    if changes:
        document["configs"] = [document["configs"][0], document["configs"][0] | changes]
    return json.dumps(document).encode()


KNOBS = {"lanes": 8, "height": 16, "width": 1, "tasks": 16}
FAULTY = {
    "not JSON": lambda: FIRST_EXPORT.read_bytes()[:-9],
    "is not JSON": lambda: b"[" * 100_000,
    "not written by": lambda: b"[]",
    "version 2": lambda: edited({"version": 2}),
    "no list": lambda: edited({"configs": 3}),
    "`kernel` must be a digest": lambda: edited(kernel="../../x"),
    "`shape` must be": lambda: edited(shape=[0]),
    "no family 'os.system'": lambda: edited(family="os.system"),
    "'lanes' that can be 3": lambda: edited(knobs=KNOBS | {"lanes": 3}),
    "'lanes' that can be 8.0": lambda: edited(knobs=KNOBS | {"lanes": 8.0}),
    "no knob 'code'": lambda: edited(knobs=KNOBS | {"code": "ret void"}),
    "also needs": lambda: edited(knobs={"lanes": 8}),
    "second one": lambda: edited(knobs=KNOBS | {"lanes": 4}),
}


@pytest.mark.parametrize("message", FAULTY)
def test_a_faulty_export_is_refused_whole(run, tmp_path, message):
    (file := tmp_path / "bad.json").write_bytes(FAULTY[message]())
    assert message in run.plain("cache", "import", file)[0]
    assert run("cache", "info")["tuned"] == {}


def test_what_only_another_version_had_is_left_out_by_name(run, tmp_path):
    (file := tmp_path / "old.json").write_bytes(edited({"snuggrad": "0.0.1"}, family="Gone"))
    report = run("cache", "import", file)
    assert report["left_out"] == ["config 2: there is no family 'Gone'"]
    assert sum(report["configs"].values()) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_that_windows_saved_again(run, tmp_path, encoding):
    (file := tmp_path / "w.json").write_text(FIRST_EXPORT.read_text(), encoding, newline="\r\n")
    assert run("cache", "import", file) == run("cache", "import", FIRST_EXPORT)


def test_info_and_clear(run, disk_cache):
    assert run("cache", "info")["bytes"] == run("cache", "clear")["entries"] == 0
    sg.jit(lambda x: x * 5.5)(sg.asarray(np.ones(77))).numpy()
    run("cache", "import", FIRST_EXPORT)
    info = run("cache", "info")
    assert info["bytes"] == sum(x.stat().st_size for x in disk_cache.glob("*/*"))
    assert all(info["parts"][x]["entries"] for x in ("kernels", "plans", "sources", "pinned"))
    assert str(disk_cache) in run.plain("cache", "info")[1]
    (stranger := disk_cache / "kernels" / "notes.txt").write_text("mine")
    run("cache", "clear", "--keep-tuning")
    kept = run("cache", "info")
    assert (kept["tuned"], kept["parts"]["plans"]["entries"]) == (info["tuned"], 0)
    run("cache", "clear")
    assert list(disk_cache.glob("*/*")) == [stranger]
