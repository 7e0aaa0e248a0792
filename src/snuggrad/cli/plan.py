"""`snuggrad plan`: a model's memory plan, without running it."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import typer

import snuggrad as sg
from snuggrad.cli.model_job import ModelJob, Training
from snuggrad.cli.model_options import Precision, Quantization, Revision
from snuggrad.cli.onnx_file import Bounds, Dims, is_onnx, onnx_planner
from snuggrad.cli.options import OffloadFolder, UsesHost, offload_advice, offload_from
from snuggrad.cli.progress import stage
from snuggrad.core.dtypes import as_dtype
from snuggrad.core.errors import InputError, OutOfMemoryError
from snuggrad.core.named_targets import NAMED, find_target
from snuggrad.core.target import Target
from snuggrad.core.tiers import tiers_below
from snuggrad.core.units import format_bytes, parse_bytes
from snuggrad.frontend.jit.largest import largest_fitting
from snuggrad.frontend.jit.plan import Plan
from snuggrad.runtime.capacity import usable_bytes
from snuggrad.runtime.registry import get_device

MAX_BATCH = 1 << 20
MAX_RANK = 1 << 14
_FIGURES = (
    *("peak_bytes", "resident_bytes"),
    *(field.name for field in dataclasses.fields(Plan) if field.repr),
    *("seconds", "limited_by"),
)

Planner = Callable[[int, int | None], Plan]  # of a batch and a budget


class StateDType(enum.StrEnum):
    float32 = enum.auto()
    bfloat16 = enum.auto()
    int8 = enum.auto()


def plan(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, a folder, a GGUF or ONNX file.")],
    revision: Revision = None,
    train: Annotated[
        bool, typer.Option("--train", help="A step of AdamW, not a forward pass.")
    ] = False,
    lora: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_RANK, metavar="RANK", help="Train only LoRA adapters."),
    ] = None,
    state_dtype: Annotated[StateDType | None, typer.Option(help="Of AdamW's moments.")] = None,
    batch: Annotated[int, typer.Option(min=1, max=MAX_BATCH, help="Sequences at once.")] = 1,
    tokens: Annotated[
        int | None, typer.Option(min=1, help="In each sequence; by default the whole context.")
    ] = None,
    dims: Dims = None,
    bounds: Bounds = None,
    dtype: Annotated[
        Precision | None,
        typer.Option(help="By default the model's. Weights that train stay in float32."),
    ] = None,
    quantize: Annotated[Quantization | None, typer.Option(help="Pack the weights.")] = None,
    target: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(NAMED)}, or a file from `snuggrad devices --json`."),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(help="A budget, such as 3GB. Also finds the largest batch.")
    ] = None,
    uses_host: UsesHost = False,
    folder: OffloadFolder = None,
    html: Annotated[Path | None, typer.Option(help="Write the plan as a page.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say how much memory a model needs, from its config alone. Exits with 1 if it does not fit."""
    budget = None if memory is None else parse_bytes(memory)
    machine = None if target is None else find_target(target)
    precision, training = as_dtype(dtype.value) if dtype else None, None
    if train or lora or state_dtype:
        training = Training(lora, state_dtype.value if state_dtype else None)
    place, offload = _Place.of(machine, budget), offload_from(uses_host, folder)
    offloads = bool(tiers_below(offload, place.is_host))
    with sg.config(offload=offload):
        if is_onnx(model):
            if revision:
                raise InputError("--revision is for models on the Hub, not ONNX files.")
            if training or tokens or quantize:
                raise InputError(
                    "An ONNX file takes no --train, --lora, --state-dtype, --tokens or --quantize. "
                    "Use --dim."
                )
            plan_for, has_batch = onnx_planner(model, dims, precision, machine, bounds)
        elif dims or bounds:
            raise InputError(
                "--dim is for ONNX files, and so is --bound. Use --batch and --tokens."
            )
        else:
            job = ModelJob(model, revision, tokens, precision, quantize, training)
            if training and quantize and not lora:
                print("Without --lora, only the norms and biases train.", file=sys.stderr)
            if not (offloads or html):
                _require_room_for(job.state_bytes(), place, as_json)
            plan_for, has_batch = functools.partial(job.plan, target=machine), True
        with stage(f"Planning a batch of {batch} for {place.name}"):
            found = _least_if_refused(plan_for, batch, budget)
            found = dataclasses.replace(found, budget_bytes=place.budget_bytes)
            text = str(found)  # which may measure the device
        if html:
            found.save(html)
        if not as_json:
            print(text, *[place.advice] * (not found.fits and not offloads), sep="\n", flush=True)
        largest = None
        if budget is not None and has_batch and not offloads:  # with which nearly any batch fits
            largest = _largest_batch(plan_for, batch, budget, found)
            if not as_json:
                print(f"The largest batch that fits in {format_bytes(budget)} is {largest}.")
    if as_json:
        figures = {name: getattr(found, name) for name in _FIGURES}
        print(json.dumps(figures | {"kernels": len(found.kernels), "largest_batch": largest}))
    raise typer.Exit(0 if found.fits else 1)


@dataclasses.dataclass(frozen=True)
class _Place:
    """The card or the device that is planned for."""

    name: str
    is_host: bool
    limit_bytes: int
    budget_bytes: int | None

    @staticmethod
    def of(target: Target | None, budget: int | None) -> _Place:
        if target:
            limit = target.memory_bytes
            return _Place(target.name, target.is_cpu, limit, limit if budget is None else budget)
        device = next(x for x in map(get_device, (None, "cpu")) if x.name != "meta")
        return _Place(device.name, device.target.is_cpu, usable_bytes(device), budget)

    @property
    def advice(self) -> str:
        return offload_advice(self.is_host)


def _require_room_for(state: Mapping[str, int], place: _Place, as_json: bool) -> None:
    """Ends the command if state alone is too large, since planning that would take long."""
    room = place.limit_bytes if place.budget_bytes is None else place.budget_bytes
    if (total := sum(state.values())) <= room:
        return
    parts = " and ".join(f"{format_bytes(nbytes)} of {name}" for name, nbytes in state.items())
    print(
        f"It does not fit in {format_bytes(room)} on {place.name}, with any batch: it has {parts}.",
        place.advice,
        sep="\n",
        file=sys.stderr if as_json else sys.stdout,
    )
    if as_json:
        known = {"device": place.name, "fits": False, "state_bytes": total, "largest_batch": 0}
        known |= {"limit_bytes": place.limit_bytes, "budget_bytes": place.budget_bytes}
        print(json.dumps(dict.fromkeys((*_FIGURES, "kernels")) | known))
    raise typer.Exit(1)


def _least_if_refused(plan_for: Planner, batch: int, budget: int | None) -> Plan:
    try:
        return plan_for(batch, budget)
    except OutOfMemoryError as error:
        if error.required_bytes is None:
            raise
        return dataclasses.replace(plan_for(batch, error.required_bytes), fits=False)


def _largest_batch(plan_for: Planner, batch: int, budget: int, found: Plan) -> int:
    def attempt(size: int) -> None:
        with stage(f"Trying a batch of {size}"):
            if not (tried := plan_for(size, budget)).fits:
                error = OutOfMemoryError()
                error.required_bytes = tried.peak_bytes  # which tells the search where to look
                raise error

    known, most = (batch, MAX_BATCH) if found.fits else (0, batch - 1)
    return largest_fitting(attempt, known, most, found)
