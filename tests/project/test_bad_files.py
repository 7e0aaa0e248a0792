"""A bad file gets one message, and a write that fails leaves the old file."""

import dataclasses
import json
import os
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import CUDA_TARGET, run_python
from hypothesis import given, settings
from hypothesis import strategies as st

import snuggrad as sg
from snuggrad.cli import cache
from snuggrad.cli.pack import pack, read_problem
from snuggrad.cli.run import _write as write_outputs
from snuggrad.core import files
from snuggrad.core.named_targets import find_target
from snuggrad.planning import pack as packing
from snuggrad.search import export

EXPORT = Path(__file__).parents[1] / "formats/0.1.0/tuning.json"
WORDS = ["tensor", "dict", "list", "w", "cuda", "opencl", "llvm", "sm_80", "sm_", "sm_x", "sm_1"]
SCALARS = (
    st.sampled_from([*WORDS, None, True, 0, 1, 3, -1, 2**23, 10**400]) | st.floats() | st.text()
)
JSON = st.recursive(
    SCALARS,
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(max_size=2), x, max_size=2),
    max_leaves=5,
)
fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)))


def mutated(data, value):
    """`value`, with one part replaced or removed."""
    if not (isinstance(value, dict | list) and value and data.draw(st.integers(0, 9)) < 9):
        return data.draw(SCALARS | JSON)
    copy = value.copy()
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if data.draw(st.integers(0, 9)) == 9:
        del copy[key]
    else:
        copy[key] = mutated(data, value[key])
    return copy


def outcome(read):
    """What `read` gives, or None after a short message. Any other error fails the test."""
    try:
        return read()
    except sg.SnuggradError as error:
        assert str(error) and len(str(error)) < 2000
        return None


@fuzz
@given(st.data())
def test_fuzzed_tuning_exports(data):
    document = json.loads(EXPORT.read_bytes())
    document["configs"] = document["configs"][:2]
    text = json.dumps(mutated(data, document)).encode()
    if parsed := outcome(lambda: export.parse_export(text, document["snuggrad"])):
        again = export.format_export(parsed[0], "this").encode()
        assert export.parse_export(again, "this") == (parsed[0], [])


@fuzz
@given(data=st.data())
def test_fuzzed_targets(tmp_path, data):
    document = {"default": "a", "devices": {"a": dataclasses.asdict(CUDA_TARGET)}}
    document = data.draw(st.sampled_from([document["devices"]["a"], document]))
    (path := tmp_path / "target.json").write_text(json.dumps(mutated(data, document)))
    function, x = sg.jit(lambda x: (x @ x).sum(0)), sg.Spec((64, 64), sg.float16)
    if plan := outcome(lambda: function.plan(x, target=path)):
        assert plan.peak_bytes > 0


@fuzz
@given(
    st.lists(
        st.lists(
            st.sampled_from([*"0159a", "", '"', "\0", "-1", "9" * 18]) | st.text(max_size=3),
            min_size=3,
            max_size=5,
        ),
        max_size=4,
    )
)
def test_fuzzed_csv(tmp_path, rows):
    lines = ["id,lower,upper,size", "first,0,2,8", *map(",".join, rows)]
    (path := tmp_path / "p.csv").write_text("\n".join(lines), "utf-8")
    if problem := outcome(lambda: read_problem(path)):
        assert len(packing.pack(problem.buffers, 0)) == len(problem.ids) > 0


@fuzz
@given(data=st.data())
def test_fuzzed_checkpoint_structures(tmp_path, data):
    """In format 1, where no checksum stands before the reader of the structure."""
    parts = {
        "snuggrad.structure": ["dict", [["a", ["tensor", "w"]], [1, ["tuple", [2, ["list", []]]]]]],
        "snuggrad.checksums": {"w": zlib.crc32(bytes(8))},
    }
    key = data.draw(st.sampled_from(list(parts)))
    metadata = {k: json.dumps(mutated(data, x) if k == key else x) for k, x in parts.items()}
    path = tmp_path / "x.safetensors"
    safetensors.numpy.save_file({"w": np.zeros(1)}, path, metadata | {"snuggrad.format": "1"})
    outcome(lambda: sg.load(path, "reference"))


@pytest.mark.parametrize(
    "text, message",
    [
        ("[" * 100_000, "cannot be read as JSON"),
        (" " * (2 << 20), "larger than 1 MiB"),
        ('{"default": "a", "devices": []}', "lists none"),
        ('{"default": 0, "devices": {"a": {}}}', "`default` must be one of"),
        ('"devices"', "must be a JSON object"),
    ],
    ids=["nested", "large", "empty", "default", "string"],
)
def test_bad_targets(tmp_path, text, message):
    (path := tmp_path / "target.json").write_text(text)
    with pytest.raises(sg.SnuggradError, match=message):
        find_target(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_bad_arrays_and_endless_files_are_refused_quickly_under_a_cap(tmp_path):
    start = "{'descr': '<f4', 'fortran_order': False, 'shape': "
    shapes = [f"({10**n},)}}" for n in (9, 15, 30)] + ["(-1,)}", "(3,", "(" * 5000, "-" * 5000]
    for n, header in enumerate([*(start + x for x in shapes), "{[]: 1}", "'''"]):
        prefix = b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little")
        (tmp_path / f"{n}.npy").write_bytes(prefix + header.encode())
    (tmp_path / "long.npy").write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{")
    code = """
        import pathlib, resource, sys, time, snuggrad as sg
        from snuggrad.cli.pack import read_problem
        from snuggrad.cli.run import _read
        from snuggrad.core.named_targets import find_target
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
        folder = pathlib.Path(sys.argv[1])
        cases = [(_read, x) for x in folder.iterdir()]
        with open(endless := folder / "endless", "wb") as file:
            file.truncate(1 << 30)
        for read, path in [*cases, (read_problem, endless), (find_target, endless)]:
            start = time.process_time()
            try:
                read(path)
            except sg.SnuggradError as error:
                print(error)
            assert time.process_time() - start < 2
    """
    assert len(run_python(code, tmp_path).stdout.splitlines()) == 12


def write_profile(path):
    with sg.profile(path):
        pass


def write_export(path):
    export.pin(export.parse_export(EXPORT.read_bytes(), "a later one")[0])
    cache.export(path)


WRITERS = {
    "save": lambda path: sg.save({"x": np.zeros(100)}, path),
    "plan": lambda path: sg.jit(lambda x: x + 1).plan(sg.ones(2)).save(path),
    "profile": write_profile,
    "pack": lambda path: pack(path, 0, path),
    "run": lambda path: write_outputs(path, {"x": np.zeros(100)}),
    "export": write_export,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_leaves_the_old_file(tmp_path, disk_cache, monkeypatch, name):
    def full_disk(descriptor):
        os.ftruncate(descriptor, 3)
        raise OSError(28, "No space left on device")

    (folder := tmp_path / "out").mkdir()
    (path := folder / "file").write_bytes(old := b"id,lower,upper,size\na,0,1,8\n")
    with monkeypatch.context() as patch, pytest.raises(sg.SnuggradError, match="No space left"):
        patch.setattr(os, "fsync", full_disk)
        WRITERS[name](path)
    assert (path.read_bytes(), os.listdir(folder)) == (old, ["file"])
    WRITERS[name](path)
    assert path.read_bytes() != old and os.listdir(folder) == ["file"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs links and pipes")
def test_links_and_pipes_are_written_through(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "file")
    files.write_text(link, "new")
    assert link.is_symlink() and (tmp_path / "file").read_text() == "new"
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        files.write_text(pipe, "new")
        assert reader.read() == "new" and pipe.is_fifo()
