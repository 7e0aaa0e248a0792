"""`snuggrad tune`: autotunes a model's kernels."""

from __future__ import annotations

import contextlib
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

import snuggrad as sg
from snuggrad.cli.model_options import Precision, Quantization, Revision
from snuggrad.cli.onnx_file import Dims, is_onnx, load_onnx, random_inputs
from snuggrad.cli.progress import progress_bars
from snuggrad.core.decisions import KNOBS
from snuggrad.core.dtypes import as_dtype
from snuggrad.core.errors import InputError
from snuggrad.core.settings import settings
from snuggrad.fusion.inspect import kernel_name
from snuggrad.models.generation.programs import PREFILL_SHARE
from snuggrad.models.generation.sizing import GPU_CHUNK
from snuggrad.models.generation.stepper import Stepper
from snuggrad.runtime.device import Device
from snuggrad.runtime.disk_cache import SEARCHES, cache_root
from snuggrad.runtime.host import MetaDevice, ReferenceDevice
from snuggrad.runtime.registry import get_device

if TYPE_CHECKING:  # other commands start sooner without the search
    from snuggrad.search import tune as search
    from snuggrad.search.decisions import Change
    from snuggrad.search.testbed import Testbed

COMPARING_SHARE = 0.04  # of the budget, for timing the whole model before and after
USUAL_LENGTH = 128  # tokens of the prompt on which a language model is timed


@dataclass(frozen=True)
class Work:
    name: str
    share: float  # of the budget
    call: Callable[[], object]


def tune(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, a folder, a GGUF or ONNX file.")],
    revision: Revision = None,
    seconds: Annotated[float, typer.Option(help="The budget for the whole model.")] = 60,
    device: Annotated[str | None, typer.Option(help="cpu, cuda[:N] or opencl[:N].")] = None,
    dtype: Annotated[
        Precision | None, typer.Option(help="Of a language model; by default its own.")
    ] = None,
    quantize: Annotated[
        Quantization | None, typer.Option(help="Pack a language model's weights.")
    ] = None,
    dims: Dims = None,
    width: Annotated[int | None, typer.Option(min=1, help="Of the beam; by default 3.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Search for a model's fastest kernels, and keep them for every later run."""
    from snuggrad.search.testbed import Testbed

    chosen = get_device(device)
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds must be a positive number, not {seconds}.")
    if isinstance(chosen, ReferenceDevice | MetaDevice):
        raise InputError(f"{chosen.name} has no kernels to tune. Use cpu, cuda or opencl.")
    if not settings().cache:
        raise InputError("The disk cache is switched off, so no result would be kept.")
    try:
        SEARCHES.write("a test of the folder", b"")
    except OSError as error:
        raise InputError(f"The cache {cache_root()} cannot be written: {error.strerror}.") from None
    tuning = sg.config(tune=0, deterministic=False, tune_width=width or settings().tune_width)
    with progress_bars(f"Tuning {model}"), tuning, contextlib.closing(Testbed(chosen)) as testbed:
        if is_onnx(model):
            if dtype or quantize:
                raise InputError("--dtype and --quantize are for language models, not ONNX files.")
            if revision:
                raise InputError("--revision is for models on the Hub, not ONNX files.")
            works = _onnx_work(model, chosen, dims)
        else:
            if dims:
                raise InputError("--dim is for ONNX files, not language models.")
            works = _language_work(model, revision, chosen, dtype, quantize)
        start, due, programs = time.monotonic(), 0.0, []
        for work in works:
            due += work.share * seconds
            programs.append(_tuned(work, testbed, work.share * seconds, start + due))
    counts = sg.counters()
    report = {
        "device": chosen.name,
        "seconds": time.monotonic() - start,
        "candidates_timed": counts.candidates_timed,
        "compiles": counts.compiles,
        "programs": programs,
    }
    if as_json:
        print(json.dumps(report))
        return
    for program in programs:
        _print_program(program)
    print(
        f"Timed {counts.candidates_timed} candidates on {chosen.name} in {report['seconds']:.1f} s."
        f" The results are in {cache_root()}.",
        file=sys.stderr,
    )


def _onnx_work(path: str, device: Device, dims: list[str] | None) -> list[Work]:
    net = load_onnx(path, device=device.name)
    inputs = random_inputs(net, dims)
    return [Work("One call", 1, lambda: sg.realize(list(net(**inputs).values())))]


def _language_work(
    name: str,
    revision: str | None,
    device: Device,
    dtype: Precision | None,
    quantize: Quantization | None,
) -> list[Work]:
    net = sg.models.load(
        name,
        as_dtype(dtype.value) if dtype else None,
        quantize,
        device=device.name,
        revision=revision,
    )
    stepper = Stepper(net, length := min(GPU_CHUNK + 1, net.context))
    programs, arguments = stepper.programs, stepper.arguments(0, min(USUAL_LENGTH, length - 1))
    sizes = [max(min(most, length - 1), 1) for most in programs.chunk_bounds]
    share = PREFILL_SHARE / len(sizes)
    return [
        *(Work(f"Reading {n} tokens", share, partial(stepper.prefill, [0] * n)) for n in sizes),
        Work("Decoding a token", 1 - PREFILL_SHARE, partial(programs.decode, *arguments)),
    ]


def _tuned(work: Work, testbed: Testbed, seconds: float, due: float) -> dict[str, Any]:
    """The default and the tuned program differ in a setting, so both stay compiled."""

    from snuggrad.search.autotune import autotune
    from snuggrad.search.choice import collecting_programs
    from snuggrad.search.results import stored_decisions

    def timed(use_tuned: bool, calls: int = 1) -> float:
        with sg.config(use_tuned=use_tuned):
            start = time.perf_counter()
            for _ in range(calls):
                work.call()
            sg.synchronize()
            return (time.perf_counter() - start) / calls

    with collecting_programs() as programs:
        building = timed(False)
    one = timed(False)
    calls = max(min(int(0.01 / one), 32), 1)  # a GPU's queue hides the time that Python takes
    rounds = max(min(int(COMPARING_SHARE * seconds / (2 * calls * one)), 25), 3)
    left = due - time.monotonic() - building / 2 - 2 * rounds * calls * one
    stored = stored_decisions(testbed.target)
    programs = [replace(x, plan=(stored and x.replan(stored, False)) or x.plan) for x in programs]
    tuned = autotune(programs, testbed, seconds, used=seconds - max(left, seconds / 2))
    timed(True)
    turns = [(timed(False, calls), timed(True, calls)) for _ in range(rounds)]
    before, after = map(statistics.median, zip(*turns, strict=True))
    low, gain, high = statistics.quantiles([a / b for a, b in turns], method="inclusive")
    outcomes = sorted(tuned.outcomes, key=lambda x: -x.launches * x.history.default_seconds)
    return {
        "name": work.name,
        "before_seconds": before,
        "after_seconds": after,
        "gain": gain,
        "noise": (high - low) / 2,
        "kernels": [*map(_row, outcomes)],
        "decisions": [*map(_change, tuned.changes)],
    }


def _change(change: Change) -> dict[str, Any]:
    return {
        "family": change.site.family,
        "kind": change.site.kind,
        "shape": change.site.shape,
        "knobs": {KNOBS[change.site.family]: change.option},
        "before_seconds": change.before_seconds,
        "after_seconds": change.after_seconds,
    }


def _row(outcome: search.Outcome) -> dict[str, Any]:
    history, config = outcome.history, outcome.config
    return {
        "name": kernel_name(outcome.kernel),
        "launches": outcome.launches,
        "before_seconds": history.default_seconds or None,
        "after_seconds": history.best_seconds or None,
        "roofline_share": history.floor_seconds / history.best_seconds
        if history.floor_seconds
        else None,
        "candidates": len(history.ratios),
        "config": config and repr(config),
    }


def _print_program(program: dict[str, Any]) -> None:
    before, after = program["before_seconds"], program["after_seconds"]
    gain = f"{program['gain']:.2f}x (noise {program['noise']:.2f})"
    print(f"{program['name']}: {_time(before)} before, {_time(after)} after, {gain}")
    rows: list[Sequence[str]] = [("Kernel", "Launches", "Before", "After", "Roofline", "Tried")]
    for x in program["kernels"]:
        share = "-" if x["roofline_share"] is None else f"{x['roofline_share']:.0%}"
        times = map(_time, (x["before_seconds"], x["after_seconds"]))
        rows.append((x["name"], str(x["launches"]), *times, share, str(x["candidates"])))
    width = max(len(row[0]) for row in rows)
    for name, *cells in rows:
        print(f"  {name:<{width}}", *(f"{cell:>10}" for cell in cells))
    for x in program["decisions"]:
        ((knob, option),), shape = x["knobs"].items(), "x".join(map(str, x["shape"]))
        times = map(_time, (x["before_seconds"], x["after_seconds"]))
        print(f"  {x['family']}({knob}={option}) for {shape} {x['kind']}:", " to ".join(times))


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
