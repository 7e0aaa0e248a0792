"""`snuggrad run`: inference with an ONNX model."""

from __future__ import annotations

import json
import statistics
import time
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from snuggrad.cli.onnx_file import Bounds, Dims, bounds_from, load_onnx, named_values, random_inputs
from snuggrad.cli.options import OffloadFolder, UsesHost, offload_from
from snuggrad.core import files
from snuggrad.core.errors import InputError
from snuggrad.core.units import format_bytes

if TYPE_CHECKING:
    from snuggrad.onnx import Model

TIMED_CALLS = 5
Arrays = dict[str, NDArray[Any]]


def run(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=FILE.npy", help="Once for each input."),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Write the outputs as an .npz file.")] = None,
    dims: Dims = None,
    bounds: Bounds = None,
    device: Annotated[str | None, typer.Option(help="Such as cpu, opencl or cuda.")] = None,
    tune: Annotated[float | None, typer.Option(min=0, help="Seconds of kernel search.")] = None,
    memory: Annotated[str | None, typer.Option(help="A budget, such as 3GB.")] = None,
    uses_host: UsesHost = False,
    folder: OffloadFolder = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Run an ONNX model. With no inputs, time it on seeded random ones and report its memory."""
    if inputs and dims:
        raise InputError("--dim is for random inputs, so it cannot go with --input.")
    arrays = {name: _read(file) for name, file in named_values("--input", inputs).items()}
    offload = offload_from(uses_host, folder)
    net = load_onnx(
        model, device=device, dims=bounds_from(bounds), tune=tune, memory=memory, offload=offload
    )
    arrays = arrays or random_inputs(net, dims)
    results, first = _timed(net, arrays)
    if output:
        _write(output, results)
    figures = {} if inputs else _measured(net, arrays, first)
    if as_json:
        kinds = {name: {"dtype": x.dtype.name, "shape": x.shape} for name, x in results.items()}
        print(json.dumps({"device": net.device, "outputs": kinds} | figures))
        return
    for name, x in results.items():
        print(f"{name}: {x.dtype} {x.shape}")
    if figures:
        _report(net.device, **figures)


def _read(file: str) -> NDArray[Any]:
    try:
        with open(file, "rb") as stream:
            return np.lib.format.read_array(stream)
    except Exception as error:  # NumPy passes on whatever Python's parser or its allocator raises
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{file} cannot be read as an .npy file: {cause}") from None


def _write(path: Path, results: Arrays) -> None:
    """`np.savez` takes names as keywords, so it could not write an output called `file`."""
    with files.replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, x in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                is_foreign = x.dtype.name == "bfloat16"  # which the format does not have
                np.lib.format.write_array(stream, x.astype(np.float32) if is_foreign else x)


def _timed(net: Model, arrays: Arrays) -> tuple[Arrays, float]:
    start = time.perf_counter()
    results = {name: x.numpy() for name, x in net(**arrays).items()}
    return results, time.perf_counter() - start


def _measured(net: Model, arrays: Arrays, first: float) -> dict[str, Any]:
    from snuggrad.onnx.values import ValuesNeeded

    latency = statistics.median(_timed(net, arrays)[1] for _ in range(TIMED_CALLS))
    try:
        plan = net.plan(**arrays)
    except ValuesNeeded:
        plan = None
    return {
        "first_call_seconds": first,
        "latency_seconds": latency,
        "peak_bytes": plan and plan.peak_bytes,
        "state_bytes": plan and plan.state_bytes,
    }


def _report(
    device: str,
    first_call_seconds: float,
    latency_seconds: float,
    peak_bytes: int | None,
    state_bytes: int,
) -> None:
    print(f"First call on {device}: {first_call_seconds:.2f} s")
    print(f"Latency: {latency_seconds * 1e3:.2f} ms (the median of {TIMED_CALLS} calls)")
    if peak_bytes is None:
        print("Peak memory: not planned, since a loop's shapes depend on the inputs' values")
    else:
        weights = format_bytes(state_bytes)
        print(f"Peak memory: {format_bytes(peak_bytes)}, of which weights take {weights}")
