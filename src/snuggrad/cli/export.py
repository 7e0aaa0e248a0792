"""`snuggrad export`: compiles a model into a C library."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import snuggrad as sg
from snuggrad.cli.model_options import Precision, Quantization, Revision
from snuggrad.cli.onnx_file import Bounds, Dims, example_specs, is_onnx, load_onnx_for, open_sizes
from snuggrad.cli.progress import progress_bars
from snuggrad.core.dtypes import as_dtype
from snuggrad.core.errors import InputError
from snuggrad.core.settings import settings
from snuggrad.core.units import format_bytes
from snuggrad.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from snuggrad.export.layout import Layout


def export(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, a folder, a GGUF or ONNX file.")],
    output: Annotated[Path, typer.Option(metavar="FOLDER", help="Its name names the library.")],
    target: Annotated[
        str,
        typer.Option(
            "--target",
            "--device",
            help="cpu, opencl[:N], x86-64[-v2|-v3|-v4], aarch64[-dotprod], or an OpenCL device "
            "saved as JSON.",
        ),
    ] = "cpu",
    threads: Annotated[
        int | None, typer.Option(min=1, help="The most on a CPU: by default this one's, or 4.")
    ] = None,
    dims: Dims = None,
    bounds: Bounds = None,
    context: Annotated[
        int | None, typer.Option(min=2, help="Of a language model; by default up to 8192 tokens.")
    ] = None,
    dtype: Annotated[Precision | None, typer.Option(help="By default the model's own.")] = None,
    quantize: Annotated[
        Quantization | None, typer.Option(help="Pack a language model's weights.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(help="A budget for the plan, with the weights, such as 500MB.")
    ] = None,
    tune: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Search for faster kernels.")
    ] = None,
    revision: Revision = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Compile a model into a C library that needs no Python."""
    from snuggrad.export.destination import find_destination

    seconds = settings().tune if tune is None else tune
    kind = as_dtype(dtype.value) if dtype else None
    at_one: list[str] = []
    options = sg.config(threads=threads or settings().threads, tune=0, offload=False)
    with options, progress_bars(f"Exporting {model}"):
        destination = find_destination(target, "cpu")
        if tune and not destination.is_present:
            raise InputError(f"--tune needs the device itself, and {target} only describes one.")
        device = destination.device.name if destination.is_present else "cpu"
        if is_onnx(model):
            if quantize or context or revision:
                raise InputError("--quantize, --context and --revision are for language models.")
            described = destination.device.target
            net = load_onnx_for(described, model, device, bounds, kind, memory, seconds)
            layout = net._export(output, (), example_specs(net, dims), target)
            at_one = open_sizes(net, dims)
        else:
            if dims or bounds:
                raise InputError("--dim and --bound are for ONNX files, not language models.")
            from snuggrad.models.generation.export import export_model

            decoder = Checkpoint(model, revision).load(kind, device, quantize)
            layout = export_model(decoder, output, target, context, memory, seconds)
    if at_one:
        advice = "--bound NAME=SIZE makes a size dynamic, and --dim fixes it at another"
        print(f"The export takes only 1 for {', '.join(at_one)}. {advice}.", file=sys.stderr)
    report = _report(layout, output.expanduser())
    if as_json:
        print(json.dumps(report))
    else:
        print(_summary(report), file=sys.stderr)


def _report(layout: Layout, folder: Path) -> dict[str, Any]:
    bundle = layout.bundle
    return {
        "header": str(folder / f"{bundle.name}.h"),
        "library": next(map(str, folder.glob(f"lib{bundle.name}.*")), None),
        "kernels": len(bundle.kernels),
        "weights_bytes": bundle.weights.nbytes,
        "arena_bytes": layout.arena_bytes,
        "device_bytes": None if layout.threads else layout.device_bytes,
        "context": bundle.generation and bundle.generation.context,
    }


def _summary(report: dict[str, Any]) -> str:
    needs = f"an arena of {format_bytes(report['arena_bytes'])} beside them"
    if report["device_bytes"]:
        needs = f"{format_bytes(report['device_bytes'])} of the device"
    if report["context"]:
        needs += f", for a context of {report['context']:,} tokens"
    library = f"{report['library']} is linked" if report["library"] else "Build it with CMake"
    return (
        f"Exported {report['kernels']} kernels and {format_bytes(report['weights_bytes'])} of "
        f"weights. An instance takes {needs}.\n{library}. Start from {report['header']} and "
        "example.c."
    )
