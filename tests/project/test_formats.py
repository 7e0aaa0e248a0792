"""Files that earlier versions wrote must open, and mean what they meant."""

from pathlib import Path

import numpy as np
import pytest
from formats import decided_programs, exported, saved_model, tuned_programs
from formats.write import OPTIMIZERS, Training, values
from helpers import assert_close

import snuggrad as sg
from snuggrad.export.processors import NAMED, obstacle
from snuggrad.search import results
from snuggrad.search.export import parse_export, pin

FOLDERS = sorted(x.parent for x in Path(__file__).parents[1].glob("formats/*/values.safetensors"))
each_version = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def assert_same(actual, expected):
    if isinstance(expected, sg.Tensor | np.ndarray):
        assert_close(actual, expected)
    elif isinstance(expected, dict):
        for key in expected:  # a later version may have more
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert type(actual) is type(expected) and actual == pytest.approx(expected)


def test_there_are_samples():
    assert FOLDERS and [*FOLDERS[0].parent.glob("export-*")]


@each_version
def test_every_kind_of_value_opens(folder):
    assert_same(sg.load(folder / "values.safetensors"), values())


@each_version
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_it_did_then(folder, name):
    with sg.config(device="reference"):
        saved, training = sg.load(folder / f"{name}.safetensors"), Training(name)
        for key, part in training.parts.items():
            part.load_state_dict(saved[key])
        sg.random.set_state(saved["random"])
        for _ in range(2):
            training.step()
        assert_same(training.state(), saved["two steps later"])


def test_a_saved_model_gives_what_it_gave_then():
    folders = sorted(FOLDERS[0].parent.glob("model-*"))
    assert folders
    with sg.config(device="reference"):
        for folder in folders:
            results = saved_model.results(sg.models.load(folder))
            assert_same(results, sg.load(folder / "results.safetensors"))


@pytest.mark.parametrize("folder", sorted(FOLDERS[0].parent.glob("export-*")), ids=lambda x: x.name)
def test_an_export_gives_what_it_gave_then(folder, compiled):
    kind = compiled.partition(":")[0]
    if kind == "cuda" or (kind == "cpu" and obstacle(NAMED["x86-64"])):
        pytest.skip("the samples are for OpenCL, and for Linux on x86-64")
    results = exported.results(sg.load_exported(folder / kind, device=compiled))
    assert_same(results, sg.load(folder / "results.safetensors"))


def test_the_first_tuning_export_still_matches_every_kernel(disk_cache):
    winners, left_out = parse_export((FOLDERS[0] / "kernels.json").read_bytes(), "a later one")
    assert not left_out
    pin(winners)
    for plan, target in tuned_programs.plans():
        for call in plan.calls:
            config = results.stored_config(call.kernel, target)
            assert config or results.pinned_with_offsets([call], target), call.kernel


@pytest.mark.parametrize(
    "file", sorted(FOLDERS[0].parent.glob("decisions-*")), ids=lambda x: x.name
)
def test_exported_decisions_still_match_their_sites(file, disk_cache):
    winners, left_out = parse_export(file.read_bytes(), "a later one")
    assert winners and not left_out
    pin(winners)
    met = {
        results.decision_of(site, target, 1).key
        for site, _, target in decided_programs.all_sites()
        if site.key in results.stored_decisions(target)
    }
    assert met == {x.key for x in winners}
