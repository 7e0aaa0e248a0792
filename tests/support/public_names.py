"""Lists what users rely on. After a change that is meant, run this file."""

import dataclasses
import inspect
import types
from pathlib import Path

import typer

import snuggrad as sg
from snuggrad import cli
from snuggrad.core.settings import Settings

PINNED = Path(__file__).parents[1] / "public_names.txt"
LOADED_LATE = "distributed", "from_torch", "models", "onnx"
# These classes serve the compiler too, so only some of their members are promised.
ONLY = {
    "DType": {"itemsize", "name", "numpy"},
    "Dim": {"max", "min", "name"},
    "GPT2": {"forward", "generate", "loss", "stream"},
    "GPT2Config": set(),
    "Target": set(),
}
NO_OPERATORS = {"__del__", "__init__", "__init_subclass__", "__post_init__", "__repr__", "__str__"}
NO_OPERATORS |= {"__delattr__"}


def public_names():
    """A line for each name, method, setting and option."""
    roots = {f"sg.{name}": getattr(sg, name) for name in (*sg.__all__, *LOADED_LATE)}
    roots["sg.jit()"] = type(sg.jit(print))
    lines = [line for name, value in roots.items() for line in _described(name, value)]
    lines += [f"setting {x.name}={x.default!r}" for x in dataclasses.fields(Settings)]
    return sorted({*lines, *_options("snuggrad", typer.main.get_command(cli.app))})


def _described(name, value):
    if isinstance(value, types.ModuleType):
        for key in value.__all__:
            yield from _described(f"{name}.{key}", getattr(value, key))
    elif isinstance(value, type):
        yield from _class(name, value)
    else:
        yield name + _parameters(value)


def _class(name, kind):
    """A member that comes from another public class is listed only there."""
    roots = sg.nn.Module, sg.optim.Optimizer, sg.optim.lr_scheduler.LRScheduler, sg.Tensor
    bases = [x for x in roots if x in kind.__mro__[1:]]
    own = [x for x in kind.__mro__ if x.__module__.startswith("snuggrad")]
    own = [x for x in own if not any(x in base.__mro__ for base in bases)]
    is_made_by_users = not name.endswith(")")
    yield name + is_made_by_users * _parameters(kind) + "".join(f": {x.__name__}" for x in bases)
    keys = {key for x in own for key in (*vars(x), *vars(x).get("__annotations__", ()))}
    for key in ONLY.get(kind.__name__, keys - NO_OPERATORS):
        member = getattr(kind, key, None)
        if not key.startswith("_") or (key.endswith("__") and _is_written_by_us(member)):
            yield f"{name}.{key}" + (_parameters(member) if inspect.isroutine(member) else "")


def _is_written_by_us(member):
    """What `dataclass` and its like generate differs between versions of Python."""
    code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
    return bool(code) and Path(code.co_filename).is_relative_to(Path(sg.__file__).parent)


def _parameters(value):
    try:
        signature = getattr(value, "_options", None) or inspect.signature(value)
    except (TypeError, ValueError):  # a constant, or a class with a built-in constructor
        return ""
    plain = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    return str(inspect.Signature(plain))


def _options(name, command):
    yield name
    for parameter in command.params:
        yield f"{name} {' '.join([*parameter.opts, *parameter.secondary_opts])}"
    for key, inner in getattr(command, "commands", {}).items():
        yield from _options(f"{name} {key}", inner)


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_names()) + "\n", "utf-8")
