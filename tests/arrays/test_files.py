"""`sg.save` and `sg.load`."""

import json
import math
import os
import pickle

import numpy as np
import pytest
import safetensors.numpy
from helpers import sample

import snuggrad as sg
from snuggrad.core import dtypes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def test_every_dtype_comes_back_bit_for_bit(path, device):
    arrays = {x.name: sample(3, 5, dtype=x) for x in dtypes.ALL}
    arrays |= {"empty": sample(0, 2), "single": np.array(-0.0)}
    sg.save({name: sg.asarray(x) for name, x in arrays.items()}, path)
    loaded = sg.load(path)
    assert list(loaded) == list(arrays)
    for name, x in arrays.items():
        y = loaded[name].numpy()
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())


def test_structure_comes_back(path):
    plain = {1: None, "1": [True, 2**64 - 1, 0.1, -math.inf, ("é\n", {})], "list": ["tensor", "a"]}
    clashing = {"a.b": sg.ones(1), "a": {"b": sg.zeros(1)}, "__metadata__": sample(2, 3).T}
    sg.save([plain, clashing], path)
    first, second = sg.load(path, device="reference")
    assert first == plain
    assert (second["a.b"].item(), second["a"]["b"].item(), second["a.b"].device) == (
        1,
        0,
        "reference",
    )
    assert second["__metadata__"].tolist() == sample(2, 3).T.tolist()
    sg.save(sg.arange(2), path)
    assert sg.load(path).tolist() == [0, 1]


def test_other_programs_share_the_format(path):
    sg.save({"h.0.weight": sg.ones(2)}, path)
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path)
    assert sg.load(path)["h.0.weight"].tolist() == [1, 1]


def test_load_and_save_to_the_same_path(path):
    sg.save({"x": sg.arange(1000)}, path)
    path.chmod(0o640)
    mode = path.stat().st_mode
    first = sg.load(path)
    sg.save({"x": first["x"] + 1}, path)
    assert (first["x"][-1].item(), sg.load(path)["x"][-1].item()) == (999, 1000)
    assert path.stat().st_mode == mode


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    sg.save({"x": 1}, path)
    with pytest.raises(sg.SnuggradError, match="model is a Linear"):
        sg.save({"model": sg.nn.Linear(1, 1)}, path)
    with pytest.raises(sg.SnuggradError, match="cannot be written"):
        sg.save({}, path.parent / "missing" / "x")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(sg.SnuggradError, match="No space left"):
        sg.save({"x": 2}, path)
    assert (sg.load(path), os.listdir(path.parent)) == ({"x": 1}, [path.name])


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: data[:-1], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: pickle.dumps({"x": 1}), "not a safetensors file"),
        (lambda data: data[:-1] + b"\x55", "x does not match its checksum"),
        (lambda data: data.replace(b'\\"dict', b'\\"duct'), "damaged"),
        (lambda data: data.replace(b'format":"2', b'format":"3'), "has the format '3'"),
        (lambda data: data.replace(b'format":"2', b'format":"1'), "damaged"),
        (lambda data: data.replace(b'"F32"', b'"I32"'), "header does not match"),
    ],
)
def test_damage_is_named(path, damage, message):
    with pytest.raises(sg.SnuggradError, match="There is no file"):
        sg.load(path)
    sg.save({"x": sg.ones(4)}, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(sg.SnuggradError, match=message):
        sg.load(path)


def test_big_endian_arrays_are_saved_by_value(path):
    sg.save([np.arange(3, dtype=">f4"), np.arange(3, dtype=">i8")], path)
    assert [x.tolist() for x in sg.load(path)] == [[0, 1, 2]] * 2


def holding_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "make",
    [
        *(lambda x=x: np.zeros(2, x) for x in ("c8", ">c16", "O", "U1", "M8[s]", "i1,i1")),
        lambda: 10**5000,
        lambda: {"\ud800": np.zeros(1)},
        holding_itself,
    ],
)
def test_what_would_not_load_replaces_nothing(path, make):
    sg.save({"x": 1}, path)
    with pytest.raises(sg.SnuggradError):
        sg.save({"x": make()}, path)
    assert (sg.load(path), os.listdir(path.parent)) == ({"x": 1}, [path.name])


def test_no_change_to_a_header_goes_unseen(path):
    sg.save({"lr": 0.125, "epoch": 3, "w": np.zeros((2, 3), np.float32)}, path)
    data = path.read_bytes()
    for place in range(len(data[: 8 + int.from_bytes(data[:8], "little")].rstrip())):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises(sg.SnuggradError):
            sg.load(path)


@pytest.mark.parametrize("version", ["1", "2", None])
@pytest.mark.parametrize("removed", ["header", "all"])
def test_a_header_without_its_checksum_is_refused(path, version, removed):
    sg.save({"w": np.zeros(2)}, path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() | {"snuggrad.format": version}
    rest = json.dumps({"tensors": json.loads(metadata["snuggrad.checksums"])["tensors"]})
    metadata["snuggrad.checksums"] = rest if removed == "header" else None
    kept = {key: text for key, text in metadata.items() if text}
    safetensors.numpy.save_file({"w": np.zeros(2)}, path, kept)
    with pytest.raises(sg.SnuggradError, match="damaged"):
        sg.load(path)
