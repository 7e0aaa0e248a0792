"""`snuggrad export`: compiles a model into a C library."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import snuggrad as sg
from snuggrad.cli.model_options import Precision, Quantization, Revision
from snuggrad.cli.onnx_file import Bounds, Dims, example_specs, is_onnx, load_onnx_for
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
) -> None:
    """Compile a model into a C library that needs no Python."""
    from snuggrad.export.destination import find_destination

    seconds = settings().tune if tune is None else tune
    kind = as_dtype(dtype.value) if dtype else None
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
        else:
            if dims or bounds:
                raise InputError("--dim and --bound are for ONNX files, not language models.")
            from snuggrad.models.generation.export import export_model

            decoder = Checkpoint(model, revision).load(kind, device, quantize)
            layout = export_model(decoder, output, target, context, memory, seconds)
    print(_summary(layout, output), file=sys.stderr)


def _summary(layout: Layout, folder: Path) -> str:
    bundle = layout.bundle
    needs = f"An instance takes {format_bytes(layout.device_bytes)} of the device."
    if layout.threads:
        needs = f"An instance takes an arena of {format_bytes(layout.arena_bytes)} beside them."
    if bundle.generation:
        needs += f" Its context is {bundle.generation.context:,} tokens."
    library = next((x.name for x in folder.glob(f"lib{bundle.name}.*")), None)
    linked = f"{library} is linked" if library else "No library is linked, so build it with CMake"
    return (
        f"{folder} has {len(bundle.kernels)} kernels and {format_bytes(bundle.weights.nbytes)} of "
        f"weights. {needs}\n{linked}. Start from {bundle.name}.h and example.c."
    )
