"""`snuggrad cache`: inspects and clears the disk cache, and exports and imports tuning results."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import snuggrad as sg
from snuggrad.core import files
from snuggrad.core.errors import InputError
from snuggrad.core.settings import settings
from snuggrad.core.units import format_bytes
from snuggrad.runtime.disk_cache import PARTS, PINS, SEARCHES, WINNERS, cache_root

if TYPE_CHECKING:  # other commands start sooner without the search
    from snuggrad.search.results import Winner

app = typer.Typer(help="Look at the disk cache, clear it, or ship tuning results.")
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command()
def info(as_json: AsJson = False) -> None:
    """Show where the cache is, what it holds, and the devices that it has tuning results for."""
    from snuggrad.search import export as exports

    sizes = {part.name: [status.st_size for _, status in part.files()] for part in PARTS}
    parts = {name: {"entries": len(x), "bytes": sum(x)} for name, x in sizes.items()}
    with sg.config(cache=True):
        tuned = _by_device(exports.all_winners())
    total, limit, is_on = sum(map(sum, sizes.values())), settings().cache_limit, settings().cache
    if as_json:
        where = {"folder": str(cache_root()), "enabled": is_on}
        counts = {"bytes": total, "limit_bytes": limit, "parts": parts, "tuned": tuned}
        print(json.dumps(where | counts))
        return
    state = "" if is_on else ", switched off"
    print(f"{cache_root()}: {format_bytes(total)} of at most {format_bytes(limit)}{state}")
    for name, part in parts.items():
        print(f"  {name:<9}{part['entries']:>7} entries {format_bytes(part['bytes']):>10}")
    for device, count in tuned.items():
        print(f"Tuned kernels for {device}: {count}")


@app.command()
def clear(
    keep_tuning: Annotated[
        bool, typer.Option("--keep-tuning", help="Keep the results of searches, and the pins.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove what the cache holds. Other files in its folder stay."""
    parts = [x for x in PARTS if not (keep_tuning and x in (WINNERS, SEARCHES, PINS))]
    sizes = [status.st_size for part in parts for _, status in part.files()]
    try:
        for part in parts:
            part.clear()
    except OSError as error:
        raise InputError(f"{error.filename} cannot be removed: {error.strerror}.") from None
    summary = f"Removed {len(sizes)} entries, {format_bytes(sum(sizes))}, from {cache_root()}."
    _finish(as_json, {"entries": len(sizes), "bytes": sum(sizes)}, summary)


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="The JSON file to write.")],
    as_json: AsJson = False,
) -> None:
    """Write every tuning result to a file, and pin them here as an import will elsewhere."""
    from snuggrad.search import export as exports

    if not (winners := exports.all_winners()):
        raise InputError(f"{cache_root()} has no tuning results. Run `snuggrad tune` first.")
    files.write_text(file, exports.format_export(winners, sg.__version__))
    exports.pin(winners)
    _finish(as_json, {"configs": _by_device(winners)}, f"Wrote {_described(winners)} to {file}.")


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="A file from `snuggrad cache export`.")],
    as_json: AsJson = False,
) -> None:
    """Check a file of tuning results, and pin them. A faulty file changes nothing."""
    from snuggrad.search import export as exports

    try:
        with file.open("rb") as stream:
            data = stream.read(exports.MAX_BYTES + 1)
        winners, left_out = exports.parse_export(data, sg.__version__)
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{file} cannot be imported: {error}.") from None
    exports.pin(winners)
    lines = [f"Left out, as another version wrote it: {reason}." for reason in left_out]
    summary = "\n".join([*lines, f"Pinned {_described(winners)}."])
    _finish(as_json, {"configs": _by_device(winners), "left_out": left_out}, summary)


def _by_device(winners: Sequence[Winner]) -> dict[str, int]:
    return dict(Counter(winner.device for winner in winners))


def _described(winners: Sequence[Winner]) -> str:
    counts = _by_device(winners).items()
    parts = (f"{count} config{'' if count == 1 else 's'} for {device}" for device, count in counts)
    return " and ".join(parts) or "no configs"


def _finish(as_json: bool, result: dict[str, Any], summary: str) -> None:
    print(summary, file=sys.stderr)
    if as_json:
        print(json.dumps(result))
