"""`snuggrad run`."""

from __future__ import annotations

import statistics
import time
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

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
    dims: Annotated[
        list[str] | None,
        typer.Option("--dim", metavar="NAME=SIZE", help="A named size of random inputs, else 1."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="Such as cpu, opencl or cuda.")] = None,
    tune: Annotated[float | None, typer.Option(min=0, help="Seconds of kernel search.")] = None,
    memory: Annotated[str | None, typer.Option(help="A budget, such as 3GB.")] = None,
) -> None:
    """Run an ONNX model. With no inputs, time it on seeded random ones and report its memory."""
    try:
        from snuggrad.onnx import load
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None
    if inputs and dims:
        raise InputError("--dim is for random inputs, so it cannot go with --input.")
    arrays = {name: _read(file) for name, file in _pairs("--input", inputs).items()}
    net = load(model, device=device, tune=tune, memory=memory)
    arrays = arrays or _random_inputs(net, _pairs("--dim", dims))
    results, first = _timed(net, arrays)
    if output:
        _write(output, results)
    for name, x in results.items():
        print(f"{name}: {x.dtype} {x.shape}")
    if not inputs:
        _report(net, arrays, first)


def _pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    found = {}
    for text in texts or []:
        name, _, value = text.partition("=")
        if not value or name in found:
            raise InputError(f"{option} takes NAME=VALUE, once for each name, not {text!r}.")
        found[name] = value
    return found


def _read(file: str) -> NDArray[Any]:
    try:
        with open(file, "rb") as stream:
            return np.lib.format.read_array(stream)
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read as an .npy file: {error}") from None


def _write(path: Path, results: Arrays) -> None:
    """`np.savez` takes names as keywords, so it could not write an output called `file`."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, x in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                    is_foreign = x.dtype.name == "bfloat16"  # which the format does not have
                    np.lib.format.write_array(stream, x.astype(np.float32) if is_foreign else x)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def _random_inputs(net: Model, dims: dict[str, str]) -> Arrays:
    names = {n for port in net.inputs.values() for n in port.shape or () if isinstance(n, str)}
    for name, size in dims.items():
        if name not in names or not size.isdecimal():
            known = ", ".join(sorted(names)) or "none"
            raise InputError(f"--dim {name}={size} must give a number to a named size: {known}.")
    random, arrays = np.random.default_rng(0), {}
    for name, port in net.inputs.items():
        if port.shape is None:
            raise InputError(f"The model gives no shape for {name}, so it needs --input.")
        shape = [n if isinstance(n, int) else int(dims.get(n or "", 1)) for n in port.shape]
        # Zeros and ones are valid as masks, and as positions in nearly any table.
        values = random.normal(size=shape) if port.dtype.is_float else random.integers(0, 2, shape)
        arrays[name] = np.asarray(values).astype(port.dtype.numpy)
    return arrays


def _timed(net: Model, arrays: Arrays) -> tuple[Arrays, float]:
    start = time.perf_counter()
    results = {name: x.numpy() for name, x in net(**arrays).items()}
    return results, time.perf_counter() - start


def _report(net: Model, arrays: Arrays, first: float) -> None:
    from snuggrad.onnx.values import ValuesNeeded

    latency = statistics.median(_timed(net, arrays)[1] for _ in range(TIMED_CALLS))
    print(f"First call on {net.device}: {first:.2f} s")
    print(f"Latency: {latency * 1e3:.2f} ms (the median of {TIMED_CALLS} calls)")
    try:
        plan = net.plan(**arrays)
    except ValuesNeeded:
        print("Peak memory: not planned, since shapes or branches depend on the inputs' values")
    else:
        weights = format_bytes(plan.state_bytes)
        print(f"Peak memory: {format_bytes(plan.peak_bytes)}, of which weights take {weights}")
