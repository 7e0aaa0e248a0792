"""Autotuning's decisions: every option is right, the plan's memory holds, and exports pin them."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from float_programs import FloatProgram
from formats.decided_programs import PROGRAMS, all_sites, sites
from helpers import CUDA_TARGET, assert_close, largest, plan_of, sample
from random_decisions import random_decisions
from rounding import wrong_value

import snuggrad as sg
from snuggrad.core.decisions import KNOBS, Decisions, Site
from snuggrad.core.target import TunedTarget
from snuggrad.engine import pipeline
from snuggrad.fusion import materialize
from snuggrad.generators.families import default_configs, generate
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device
from snuggrad.search import results, tune
from snuggrad.search.export import format_export


def arrays_of(name, dtype=sg.float32):
    function, shapes = PROGRAMS[name]
    arrays = [sample(*x, seed=n) / (x[0] ** 0.5 if n else 1) for n, x in enumerate(shapes)]
    return function, [x.astype(dtype.numpy) for x in arrays]


def others(asked, turn):
    """An option other than the default at every site, or in later turns at some of them."""
    rng, open_sites = random.Random(turn), [(x, q) for x, q in asked.items() if q.options]
    return {x.key: rng.choice(q.options) for x, q in open_sites if not turn or rng.random() < 0.5}


def store(chosen, asked, target):
    for site in asked:
        if site.key in chosen:
            results.store_winner(results.decision_of(site, target, chosen[site.key]))


def test_the_programs_have_options_of_every_family():
    assert {site.family for site, question, _ in all_sites() if question.options} == {*KNOBS}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("turn", [0, pytest.param(1, marks=pytest.mark.long)])
def test_other_options_give_the_same_values(fast_compiled, name, turn, monkeypatch):
    function, arrays = arrays_of(name)
    with sg.config(device="reference"):
        expected = sg.jit(function)(*arrays)
    default = sg.jit(function).plan(*arrays)
    chosen = others(sites(function, arrays, get_device().target), turn)
    monkeypatch.setattr(pipeline, "stored_decisions", lambda target: chosen)
    step = sg.jit(function, memory="1GB")
    assert turn or str(step.plan(*arrays)) != str(default)
    actual = step(*arrays)
    pairs = zip(actual, expected, strict=True) if type(actual) is list else [(actual, expected)]
    for ours, theirs in pairs:
        assert_close(ours, theirs, 1e-4, scale=largest(theirs, None))


@pytest.mark.parametrize("name", PROGRAMS)
def test_other_options_have_code_for_hopper(name):
    function, arrays = arrays_of(name, sg.bfloat16)
    decisions = Decisions(others(sites(function, arrays, CUDA_TARGET), 0))
    plan = plan_of(function, *arrays, target=TunedTarget.of(CUDA_TARGET, decisions))
    assert decisions.overruled
    for call in pipeline.spliced(plan)[0].calls:
        config = default_configs(call.kernel, CUDA_TARGET)[0]
        assert generate(call.kernel, config, CUDA_TARGET).text


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.long
def test_random_programs_are_right_under_random_decisions(fast_compiled, seed):
    program = FloatProgram(seed)
    with random_decisions(seed):
        actual = program.run(fast_compiled)
    assert not wrong_value(program, actual), program


def test_decisions_raise_the_peak_only_within_a_budget(disk_cache):
    function, arrays = arrays_of("product")
    target, default = get_device().target, sg.jit(function).plan(*arrays)
    asked = sites(function, arrays, target)
    store({x.key: 4 for x in asked if x.family == "SplitK"}, asked, target)
    roomy = sg.jit(function, memory="1GB").plan(*arrays)
    assert roomy.peak_bytes > default.peak_bytes
    assert sg.jit(function).plan(*arrays).peak_bytes == default.peak_bytes
    for budget, expected in (roomy.peak_bytes, roomy), (roomy.peak_bytes - 1, default):
        assert sg.jit(function, memory=budget).plan(*arrays).peak_bytes == expected.peak_bytes
    with sg.config(use_tuned=False):
        assert sg.jit(function, memory="1GB").plan(*arrays).peak_bytes == default.peak_bytes


def two_sites(x, w, a, b):
    return F.conv2d(x, w, padding=1), a @ b


@pytest.fixture
def stored_options(disk_cache):
    """The convolution's option needs no arena, and the product's a larger one than the defaults."""
    arrays = sample(1, 3, 32, 32), sample(4, 3, 3, 3), sample(128, 2048), sample(2048, 120)
    target, options = get_device().target, {"ChannelsFirst": True, "SplitK": 4}
    asked = sites(two_sites, arrays, target)

    def stored(family):
        store({x.key: options[family] for x in asked if x.family == family}, asked, target)

    return arrays, stored


def test_a_smaller_peak_holds_as_a_budget_and_beside_an_option_without_room(stored_options):
    arrays, stored = stored_options
    default = sg.jit(two_sites).plan(*arrays)
    stored("ChannelsFirst")
    lean = sg.jit(two_sites).plan(*arrays)
    assert lean.peak_bytes < default.peak_bytes
    stored("SplitK")
    assert sg.jit(two_sites, memory="1GB").plan(*arrays).peak_bytes > default.peak_bytes
    for budget in None, lean.peak_bytes:
        assert sg.jit(two_sites, memory=budget).plan(*arrays).kernels == lean.kernels


def test_a_decision_elsewhere_leaves_a_plan_in_the_cache(stored_options, monkeypatch):
    arrays, stored = stored_options
    stored("SplitK")

    def kernels():
        return sg.jit(lambda a, b: a @ b, memory="1000GB").plan(*arrays[2:]).kernels

    before = kernels()
    stored("ChannelsFirst")
    held = sg.asarray(sample(1 << 20))
    sg.realize(held)
    monkeypatch.delattr(pipeline, "_plan")
    assert kernels() == before


def test_threads_that_store_at_once_lose_no_decision(disk_cache):
    def store_one(n):
        with sg.config(cache=True, cache_dir=disk_cache):
            results.store_winner(results.decision_of(Site("SplitK", "", (n,)), CUDA_TARGET, 2))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(store_one, range(1, 41)))
    assert len(results.stored_decisions(CUDA_TARGET)) == 40


def wasteful(v, m):
    return (sg.tan(sg.tan(v)) + m).max(1)


@pytest.fixture
def with_a_poor_default(monkeypatch):
    """A tangent is computed again for every row. The kernels' own search is left out."""
    monkeypatch.setattr(materialize, "CHEAP", 100)
    monkeypatch.setattr(tune, "tune", lambda *_: [])
    monkeypatch.setattr(tune, "is_due", lambda *_: False)
    return sample(4096) / 8, sample(1024, 1)


def kernels_of(step, *arrays):
    assert_close(step(*arrays), wasteful(*map(sg.asarray, arrays)), 1e-4)
    before = sg.counters().launches
    step(*arrays).numpy()
    return sg.counters().launches - before


def test_a_search_overrules_a_poor_default_and_an_export_pins_that(
    with_a_poor_default, disk_cache, command, tmp_path
):
    arrays, file = with_a_poor_default, tmp_path / "tuning.json"

    def kernels(**options):
        return kernels_of(sg.jit(wasteful, **{"memory": "1GB"} | options), *arrays)

    assert kernels() == 1
    assert kernels(tune=200, memory=None) == 1, "its plan has no room"
    assert kernels(tune=200) == 2
    timed = sg.counters().candidates_timed
    assert kernels(tune=200) == kernels() == 2
    assert sg.counters().candidates_timed == timed
    with sg.config(deterministic=True):
        assert kernels() == 1
        assert command("cache", "export", file)[0] == command("cache", "clear")[0] == 0
        assert kernels() == 1
        assert command("cache", "import", file)[0] == 0
        assert kernels() == 2
    entries = json.loads(file.read_text("utf-8"))["configs"]
    assert {"enabled": True} in [x["knobs"] for x in entries if x["family"] == "Materialize"]


def test_a_search_needs_no_cache(with_a_poor_default):
    assert kernels_of(sg.jit(wasteful, memory="1GB", tune=200), *with_a_poor_default) == 2


@pytest.mark.parametrize("knobs", [{}, {"parts": 0}, {"parts": True}, {"parts": 2, "more": 1}])
def test_a_faulty_decision_is_not_imported(knobs, disk_cache, command, tmp_path):
    winner = results.decision_of(Site("SplitK", "float32", (1, 8, 8, 4096)), CUDA_TARGET, 2)
    document = json.loads(format_export([winner], sg.__version__))
    document["configs"][0]["knobs"] = knobs
    (file := tmp_path / "tuning.json").write_text(json.dumps(document), "utf-8")
    error, _, _ = command("cache", "import", file)
    assert "SplitK has one knob, 'parts'" in error
    assert not results.stored_decisions(CUDA_TARGET)
