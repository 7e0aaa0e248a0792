"""`snuggrad pack`: buffer assignment for live ranges in a CSV file."""

from __future__ import annotations

import csv
import json
import math
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TextIO

import typer

from snuggrad.core import files
from snuggrad.core.errors import InputError
from snuggrad.planning import pack as packing
from snuggrad.planning.lifetime import Lifetime, height, lower_bound

MAX_ROWS = 1_000_000
MAX_LINE = 1 << 20
MAX_TITLE_ROWS = 20
MAX_TOTAL = 2**62
COLUMNS = ("id", "lower", "upper", "size")


@dataclass(frozen=True)
class Problem:
    ids: list[str]
    buffers: list[Lifetime]


def pack(
    file: Annotated[Path, typer.Argument(help="A CSV file with the columns id,lower,upper,size.")],
    seconds: Annotated[float, typer.Option(min=0, help="When to stop searching.")] = 1.0,
    output: Annotated[Path | None, typer.Option(help="Write the rows to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Give each buffer an offset, so that no two that are live together overlap."""
    if not math.isfinite(seconds):
        raise InputError(f"--seconds must be a finite number, not {seconds}.")
    problem, start = read_problem(file), time.perf_counter()
    offsets = packing.pack(problem.buffers, seconds)
    taken = time.perf_counter() - start
    top, bound = height(problem.buffers, offsets), lower_bound(problem.buffers)
    if output:
        with files.replacing(output) as draft, draft.open("w", encoding="utf-8", newline="") as out:
            _write(problem, offsets, out)
    elif not as_json:
        _write(problem, offsets, sys.stdout)
    if as_json:
        summary = {"buffers": len(offsets), "height": top, "lower_bound": bound, "seconds": taken}
        print(json.dumps(summary | {"offsets": dict(zip(problem.ids, offsets, strict=True))}))
    print(
        f"{len(offsets):,} buffers fit in {top:,} bytes, {top / bound if bound else 1:.3f} times "
        f"the lower bound of {bound:,} ({taken:.1f} s)",
        file=sys.stderr,
    )


def read_problem(path: Path) -> Problem:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = []
            while line := file.readline(MAX_LINE + 1):
                lines.append(line)
                if len(line) > MAX_LINE:
                    raise InputError(f"{path}, line {len(lines)}: over {MAX_LINE:,} characters.")
                if len(lines) > MAX_ROWS + 1:
                    raise InputError(f"{path} has more than {MAX_ROWS:,} rows, the most it may.")
        return _parse(lines, path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a CSV file in UTF-8 ({error}).") from None


def _parse(lines: list[str], path: Path) -> Problem:
    is_header = re.compile("".join(rf"(?=.*\b{name}\b)" for name in COLUMNS), re.IGNORECASE).match
    title = next((n for n, line in enumerate(lines[:MAX_TITLE_ROWS]) if is_header(line)), 0)
    lines[:title] = [""] * title  # blanked, so that lines keep their numbers
    header = next((line for line in lines if line.strip()), "")
    reader = csv.reader(lines, delimiter=max(",;\t", key=header.count), skipinitialspace=True)
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    names = [name.lower() for name in next(rows, [])]
    if wrong := [name for name in COLUMNS if names.count(name) != 1]:
        raise InputError(
            f"{path}, line {max(reader.line_num, 1)}: the header must name each of "
            f"{', '.join(COLUMNS)} once, and does not name {wrong[0]!r} once."
        )
    columns = [names.index(name) for name in COLUMNS]
    first_lines: dict[str, int] = {}
    buffers = []
    for row in rows:
        try:
            if len(row) <= max(columns) or any(row[len(names) :]):
                raise InputError(f"it has {len(row)} cells, but the header has {len(names)}")
            name, *numbers = (row[column] for column in columns)
            buffers.append(_buffer(numbers))
            if first_lines.setdefault(name, reader.line_num) != reader.line_num:
                raise InputError(f"the id {name!r} is on line {first_lines[name]} too")
        except InputError as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}.") from None
    if len(buffers) > 1 and _is_total(name, buffers[-1], buffers[:-1]):
        raise InputError(
            f"{path}, line {first_lines[name]}: {name!r} holds the sums of the rows above, so it "
            "looks like a spreadsheet's total and not a buffer. Remove that row, or if it is a "
            "buffer, move it up."
        )
    if sum(buffer.size for buffer in buffers) > MAX_TOTAL:
        raise InputError(f"The sizes in {path} add up to more than 2**62.")
    return Problem(list(first_lines), buffers)


def _is_total(name: str, last: Lifetime, others: list[Lifetime]) -> bool:
    """Whether the last row is a spreadsheet's totals row.

    Three matching column sums prove it in any language. One may be chance, unless the id says so
    too.
    """
    sums = Lifetime(*(sum(getattr(x, column) for x in others) for column in COLUMNS[1:]))
    is_named = re.search(r"\b(totals?|sum)\b", name, re.IGNORECASE)
    return last.size == sums.size if is_named else last == sums and len(others) > 2


def _buffer(cells: list[str]) -> Lifetime:
    # "8.0" is whole. "8.000" may mean thousands, and in "8.1E+11" a spreadsheet has dropped digits.
    for name, cell in zip(COLUMNS[1:], cells, strict=True):
        if not re.fullmatch(r"[+-]?[0-9]{1,30}(\.00?)?", cell):
            raise InputError(f"{name} is {cell!r}, but must be a whole number in plain digits")
    lower, upper, size = (int(cell.partition(".")[0]) for cell in cells)
    if size < 0:
        raise InputError(f"size is {size}, but cannot be negative")
    if upper <= lower:
        raise InputError(f"upper ({upper}) must be greater than lower ({lower})")
    return Lifetime(lower, upper, size)


def _write(problem: Problem, offsets: list[int], file: TextIO) -> None:
    rows = zip(problem.ids, problem.buffers, offsets, strict=True)
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*COLUMNS, "offset"])
    writer.writerows((name, b.lower, b.upper, b.size, offset) for name, b, offset in rows)
