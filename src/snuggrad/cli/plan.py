"""`snuggrad plan`: a model's memory plan, without running it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import snuggrad as sg
from snuggrad import optim
from snuggrad.cli.generate import Precision, Quantization, Revision
from snuggrad.cli.onnx_file import Dims, is_onnx, onnx_planner
from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import InputError, OutOfMemoryError
from snuggrad.core.named_targets import find_target
from snuggrad.core.target import Target
from snuggrad.core.units import format_bytes, parse_bytes
from snuggrad.frontend.base.spec import Spec
from snuggrad.frontend.jit.largest import largest_fitting
from snuggrad.frontend.jit.plan import Plan
from snuggrad.models.checkpoint import Checkpoint, convert
from snuggrad.models.quantize import quantize_layers

MAX_BATCH = 1 << 20


def plan(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, a folder, or an ONNX file.")],
    revision: Revision = None,
    train: Annotated[
        bool, typer.Option("--train", help="A step of AdamW, not a forward pass.")
    ] = False,
    batch: Annotated[int, typer.Option(min=1, max=MAX_BATCH, help="Sequences at once.")] = 1,
    tokens: Annotated[
        int | None, typer.Option(min=1, help="In each sequence; by default the whole context.")
    ] = None,
    dims: Dims = None,
    dtype: Annotated[
        Precision | None,
        typer.Option(
            help="By default the model's. With --train, of autocast over float32 weights."
        ),
    ] = None,
    quantize: Annotated[Quantization | None, typer.Option(help="Pack the weights.")] = None,
    target: Annotated[
        str | None, typer.Option(help="h100, or a file from `snuggrad devices --json`.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(help="A budget, such as 3GB. Also finds the largest batch.")
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write the plan as a page.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say how much memory a model needs, from its config alone. Exits with 1 if it does not fit."""
    budget = None if memory is None else parse_bytes(memory)
    machine = None if target is None else find_target(target)
    precision = as_dtype(dtype.value) if dtype else None
    if is_onnx(model):
        if revision:
            raise InputError("--revision is for models on the Hub, not ONNX files.")
        if train or tokens or quantize:
            raise InputError("An ONNX file takes no --train, --tokens or --quantize. Use --dim.")
        plan_for, has_batch = onnx_planner(model, dims, precision, machine)
    elif dims:
        raise InputError("--dim is for ONNX files. Use --batch and --tokens.")
    else:
        plan_for = _planner(
            Checkpoint(model, revision), tokens, precision, quantize, train, machine
        )
        has_batch = True

    def attempt(size: int) -> None:
        print(f"Trying a batch of {size}", file=sys.stderr)
        if not (tried := plan_for(size, budget)).fits:
            error = OutOfMemoryError()
            error.required_bytes = tried.peak_bytes  # which tells the search where to look
            raise error

    try:
        found = plan_for(batch, budget)
    except OutOfMemoryError as error:
        found = dataclasses.replace(
            plan_for(batch, error.required_bytes), fits=False, budget_bytes=budget
        )
    if html:
        found.save(html)
    if not as_json:
        print(found, flush=True)
    largest = None
    if budget is not None and has_batch:
        known, most = (batch, MAX_BATCH) if found.fits else (0, batch - 1)
        largest = largest_fitting(attempt, known, most, found)
    if as_json:
        print(json.dumps(_figures(found) | {"largest_batch": largest}))
    elif budget is not None and has_batch:
        print(f"The largest batch that fits in {format_bytes(budget)} is {largest}.")
    raise typer.Exit(0 if found.fits else 1)


def _planner(
    checkpoint: Checkpoint,
    tokens: int | None,
    dtype: DType | None,
    quantize: str | None,
    train: bool,
    machine: Target | None,
) -> Callable[[int, int | None], Plan]:
    if (length := tokens or checkpoint.context) > checkpoint.context:
        raise InputError(f"--tokens is {length}, but the model's context is {checkpoint.context}.")
    function = _function(checkpoint, dtype or checkpoint.dtype or sg.float32, quantize, train)

    def plan_for(size: int, limit: int | None) -> Plan:
        ids = [Spec((size, length), sg.int64, "meta") for _ in range(1 + train)]
        return sg.jit(function, memory=limit).plan(*ids, target=machine)

    return plan_for


def _function(
    checkpoint: Checkpoint, dtype: DType, quantize: str | None, train: bool
) -> Callable[..., sg.Tensor]:
    if train and quantize:
        raise InputError("Packed weights are frozen, so --quantize cannot go with --train.")
    model = checkpoint.blank("meta")
    if not train:
        quantize_layers(model, quantize, model.TABLE)
        convert(model.eval(), dtype)

        def forward(tokens: sg.Tensor) -> sg.Tensor:
            with sg.no_grad():
                return model.forward(tokens)

        return forward
    optimizer = optim.AdamW(model.parameters())

    def step(tokens: sg.Tensor, targets: sg.Tensor) -> sg.Tensor:
        with sg.autocast(dtype) if dtype.is_half else contextlib.nullcontext():
            loss = model.loss(tokens, targets)
        loss.backward()
        optimizer.step()
        return loss

    return step


def _figures(found: Plan) -> dict[str, object]:
    names = [field.name for field in dataclasses.fields(found) if field.repr]
    figures = {name: getattr(found, name) for name in ("peak_bytes", "resident_bytes", *names)}
    return figures | {"kernels": len(found.kernels)}
