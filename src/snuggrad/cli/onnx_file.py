"""What the commands that take an ONNX file share: loading it, and generating its inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError
from snuggrad.core.system import physical_memory
from snuggrad.core.target import Target
from snuggrad.models.gguf.names import is_gguf

if TYPE_CHECKING:
    from snuggrad.onnx import Model

Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="A named size of an ONNX file, else 1."),
]
Bounds = Annotated[
    list[str] | None,
    typer.Option(
        "--bound", metavar="NAME=SIZE", help="The most that a size of an ONNX file can be."
    ),
]


def is_onnx(model: str) -> bool:
    """Whether it names an ONNX file, rather than a language model."""
    path = Path(model)
    return (
        not is_gguf(path)
        if path.is_file()
        else path.suffix.lower() == ".onnx" and not path.is_dir()
    )


def _importer() -> ModuleType:
    try:
        from snuggrad.onnx import loading
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None
    return loading


def load_onnx(path: str | Path, **options: Any) -> Model:
    """Takes the options of `sg.onnx.load`."""
    return _of_tensors(_importer().load(path, **options))


def load_onnx_for(
    target: Target | None,
    path: str | Path,
    device: str,
    bounds: list[str] | None,
    dtype: DType | None,
    memory: int | str | None,
    tune: float | None = None,
) -> Model:
    """With the weights laid out for `target`."""
    options = bounds_from(bounds), dtype, memory, tune
    return _of_tensors(_importer().load_for(target, path, device, *options))


def _of_tensors(net: Model) -> Model:
    for name, port in (net.inputs | net.outputs).items():
        if port.is_sequence or port.is_optional:
            raise InputError(f"{name} is a sequence or an optional, so use sg.onnx.load in Python.")
    return net


def named_values(option: str, texts: list[str] | None) -> dict[str, str]:
    found = {}
    for text in texts or []:
        name, _, value = text.partition("=")
        if not value or name in found:
            raise InputError(f"{option} takes NAME=VALUE, once for each name, not {text!r}.")
        found[name] = value
    return found


def bounds_from(texts: list[str] | None) -> dict[str, int]:
    """As `dims` takes them."""
    given = named_values("--bound", texts)
    for name, size in given.items():
        if not size.isdecimal():
            raise InputError(f"--bound {name}={size} must give a number.")
    return {name: int(size) for name, size in given.items()}


def random_inputs(net: Model, dims: list[str] | None) -> dict[str, NDArray[Any]]:
    random, arrays = np.random.default_rng(0), {}
    for name, spec in _specs(net, _sizes(net, dims)).items():
        # Zeros and ones are valid as masks, and as positions in nearly any table.
        draw = random.normal if spec.dtype.is_float else functools.partial(random.integers, 2)
        try:
            if 16 * math.prod(spec.shape) > physical_memory():  # a draw of 8 bytes, and its copies
                raise MemoryError
            arrays[name] = np.asarray(draw(size=spec.shape)).astype(spec.dtype.numpy)
        except (MemoryError, ValueError):
            raise InputError(f"The input {name} of shape {spec.shape} is too large.") from None
    return arrays


def example_specs(net: Model, dims: list[str] | None) -> dict[str, sg.Spec]:
    """A size that has a bound is at that, unless `dims` gives it."""
    return _specs(net, net.dims | _sizes(net, dims))


def open_sizes(net: Model, dims: list[str] | None) -> list[str]:
    """The inputs' named sizes that have neither a bound nor a value."""
    return sorted(_names(net) - net.dims.keys() - _sizes(net, dims).keys())


def _names(net: Model) -> set[str]:
    return {n for port in net.inputs.values() for n in port.shape or () if isinstance(n, str)}


def onnx_planner(
    path: str | Path,
    dims: list[str] | None,
    dtype: DType | None,
    target: Target | None,
    bounds: list[str] | None = None,
) -> tuple[Callable[[int, int | None], sg.Plan], bool]:
    """A function of the batch and the budget, and whether the model takes any batch but 1.

    The batch is the first size of the inputs, where that has a name that `dims` leaves open.
    """

    @functools.cache
    def loaded(budget: int | None) -> Model:
        return load_onnx_for(target, path, "meta", bounds, dtype, budget)

    sizes = _sizes(loaded(None), dims)
    firsts = {port.shape[0] for port in loaded(None).inputs.values() if port.shape}
    batches = [x for x in firsts if isinstance(x, str) and x not in sizes]

    def plan_for(batch: int, budget: int | None) -> sg.Plan:
        if batch != 1 and not batches:
            raise InputError("--batch needs inputs whose first size has a name, and no --dim.")
        net = loaded(budget)
        return net.plan(*_specs(net, dict.fromkeys(batches, batch) | sizes).values(), target=target)

    return plan_for, bool(batches)


def _sizes(net: Model, dims: list[str] | None) -> dict[str, int]:
    names, given = _names(net), named_values("--dim", dims)
    for name, size in given.items():
        if name not in names or not size.isdecimal():
            known = ", ".join(sorted(names)) or "none"
            raise InputError(f"--dim {name}={size} must give a number to a named size: {known}.")
    return {name: int(size) for name, size in given.items()}


def _specs(net: Model, sizes: dict[str, int]) -> dict[str, sg.Spec]:
    specs = {}
    for name, port in net.inputs.items():
        if port.shape is None:
            raise InputError(f"The model gives no shape for {name}, so it needs a real input.")
        shape = [n if isinstance(n, int) else sizes.get(n or "", 1) for n in port.shape]
        specs[name] = sg.Spec(shape, port.dtype)
    return specs
