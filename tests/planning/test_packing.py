"""Packing buffers into an arena, and the command that does it for a file."""

import csv
import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from snuggrad.cli.pack import MAX_ROWS, Problem, read_problem
from snuggrad.core.errors import InputError
from snuggrad.planning.lifetime import Lifetime, height, lower_bound, renumbered
from snuggrad.planning.pack import pack, pack_arenas, portfolio

PUBLIC = Path(
    os.environ.get("PACKING_PROBLEMS") or Path(__file__).parents[3] / "shared" / "packing"
)
needs_public = pytest.mark.skipif(not PUBLIC.is_dir(), reason=f"no packing problems at {PUBLIC}")

PROBLEMS = strategies.lists(
    strategies.builds(
        lambda lower, length, size: Lifetime(lower, lower + length, 64 * size),
        strategies.integers(-5, 30),
        strategies.integers(1, 12),
        strategies.integers(1, 1000),
    ),
    min_size=1,
    max_size=40,
)
ROWS = "id,lower,upper,size\na,0,3,2\nb,2,5,2\nc,4,6,3\n"
PARSED = Problem(list("abc"), [Lifetime(0, 3, 2), Lifetime(2, 5, 2), Lifetime(4, 6, 3)])


def assert_sound(buffers, offsets):
    lowers, uppers, sizes = np.array([(b.lower, b.upper, b.size) for b in buffers]).T
    starts = np.array(offsets)
    ends = starts + sizes
    assert starts.min() >= 0
    for n in range(len(buffers)):
        together = (lowers[:n] < uppers[n]) & (uppers[:n] > lowers[n])
        assert not (together & (starts[:n] < ends[n]) & (ends[:n] > starts[n])).any()


def run_pack(*arguments):
    line = [sys.executable, "-m", "snuggrad", "pack", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=60)


@hypothesis.settings(max_examples=60)
@hypothesis.given(PROBLEMS)
def test_every_member_is_sound_and_none_beats_the_whole(buffers):
    best = pack(buffers, seconds=0)
    for offsets in [best, *portfolio(renumbered(buffers))]:
        assert_sound(buffers, offsets)
        assert not any(offset % 64 for offset in offsets)
        assert lower_bound(buffers) <= height(buffers, best) <= height(buffers, offsets)


@hypothesis.given(PROBLEMS)
def test_renumbering_keeps_every_overlap(buffers):
    def overlaps(problem):
        return [
            a.lower < b.upper and b.lower < a.upper for a, b in itertools.product(problem, problem)
        ]

    assert overlaps(renumbered(buffers)) == overlaps(buffers)


def test_the_search_improves_on_the_portfolio_and_repeats_itself():
    draw = random.Random(1)
    starts = [draw.randrange(60) for _ in range(80)]
    buffers = [Lifetime(x, x + draw.randint(1, 20), draw.randint(1, 99) << 12) for x in starts]
    offsets = pack(buffers)
    assert_sound(buffers, offsets)
    assert height(buffers, offsets) < height(buffers, pack(buffers, seconds=0))
    assert offsets == pack(buffers)


def test_nothing_to_pack():
    assert pack([]) == []
    assert pack([Lifetime(0, 2, 0), Lifetime(0, 2, 8)]) == [0, 0]


@hypothesis.settings(max_examples=15)
@hypothesis.given(PROBLEMS)
def test_arenas_keep_to_the_cap(buffers):
    places = pack_arenas(buffers, 64_000)
    for arena in range(max(places)[0] + 1):
        inside = [(b, at) for b, (n, at) in zip(buffers, places, strict=True) if n == arena]
        assert_sound(*zip(*inside, strict=True))
        assert height(*zip(*inside, strict=True)) <= 64_000


@needs_public
def test_small_public_problems_are_solved_optimally():
    paths = sorted(PUBLIC.glob("omnimalloc-small/*.csv"))
    assert len(paths) == 7
    for path in paths:
        buffers = read_problem(path).buffers
        assert_sound(buffers, offsets := pack(buffers, seconds=60))
        assert height(buffers, offsets) == int(path.name.split(".")[1])


@needs_public
@pytest.mark.parametrize(
    ("name", "baseline"),
    [
        ("idealloc-somas/resnet50", 1.003),
        ("idealloc-somas/tiny_bert", 1.001),
        ("idealloc-iopddl/G_1", 1.004),
    ],
)
def test_real_traces_match_the_better_baseline(name, baseline):
    buffers = read_problem(PUBLIC / f"{name}.csv").buffers
    assert_sound(buffers, offsets := pack(buffers, seconds=0))
    assert height(buffers, offsets) <= baseline * lower_bound(buffers)


def test_the_command_writes_the_rows_with_offsets(tmp_path):
    (source := tmp_path / "in.csv").write_text(ROWS)
    printed = run_pack(source)
    rows = list(csv.reader(printed.stdout.splitlines()))
    assert [row[:4] for row in rows] == list(csv.reader(ROWS.splitlines()))
    assert rows[0][4] == "offset"
    assert_sound(PARSED.buffers, offsets := [int(row[4]) for row in rows[1:]])
    assert "fit in 5 bytes" in printed.stderr
    summary = json.loads(run_pack(source, "--json", "--output", tmp_path / "out.csv").stdout)
    assert (summary["height"], summary["lower_bound"]) == (5, 5)
    assert summary["offsets"] == dict(zip("abc", offsets, strict=True))
    assert (tmp_path / "out.csv").read_text() == printed.stdout


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + ROWS.replace("\n", "\r\n"),
        ROWS.replace(",", ";"),
        ROWS.replace("2", "2.0"),
        ROWS.replace(",", "\t"),
        ROWS.replace(",", " , "),
        ROWS.replace("id,lower,upper,size", "ID,Lower,UPPER,Size"),
        "\n,,,\n" + ROWS.replace("\n", "\n\n,,,\n"),
        ROWS.replace("\n", ",,\n"),
        "sep=;\nBuffers, by size;;;\n" + ROWS.replace(",", ";"),
        'size,note,upper,lower,id\n2,"x, y",3,0,a\n2,,5,2,b\n"3",,6,4,c',
    ],
)
def test_files_as_spreadsheets_save_them(text, tmp_path):
    (path := tmp_path / "in.csv").write_bytes(text.encode())
    assert read_problem(path) == PARSED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the header"),
        ("id,lower,size\n", "line 1: .* 'upper'"),
        (ROWS + "\nd,1,2\n", "line 6: it has 3 cells"),
        (ROWS + "d,1,2,1,024\n", "line 5: it has 5 cells"),
        (ROWS + "d,1,2,1.024\n", "line 5: size is '1.024'"),
        (ROWS + "d,1,2,-4\n", "line 5: size is -4"),
        (ROWS + "d,2,2,4\n", r"line 5: upper \(2\) must be greater"),
        (ROWS + "a,1,2,4\n", "line 5: the id 'a' is on line 2"),
        (ROWS + "Gesamt,6,14,7\n", "line 5: 'Gesamt' holds the sums"),
        (ROWS + "\nGrand Total,0,6,7\n", "line 6: 'Grand Total' holds the sums"),
        (ROWS + "Total,,,7\n", "line 5: lower is ''"),
        (ROWS + f"d,1,2,{2**63}\n", "add up to more"),
    ],
)
def test_a_bad_row_is_named_by_its_line(text, message, tmp_path):
    (path := tmp_path / "in.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_problem(path)


@pytest.mark.long
def test_unusable_files_get_one_line(tmp_path):
    (tmp_path / "long.csv").write_text(ROWS + "x,0,1,1\n" * MAX_ROWS)
    (tmp_path / "binary.csv").write_bytes(bytes(range(256)))
    for name, message in [("long", "1,000,000 rows"), ("binary", "UTF-8"), ("none", "No such")]:
        result = run_pack(tmp_path / f"{name}.csv")
        assert result.returncode == 1 and message in result.stderr
        assert len(result.stderr.splitlines()) == 1
