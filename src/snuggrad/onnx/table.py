"""The table of operators. A rule is a function on tensors, whose signature says what it supports.

Inputs come by position, with None for one that is left out, and attributes by their ONNX names, so
an attribute that later became an input is one parameter. Any other attribute is refused at load.
A parameter `outputs` is told how many the node has, and `like` the dtype of its first input.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import SnuggradError
from snuggrad.onnx.narrow import NARROW

Function = TypeVar("Function", bound=Callable[..., Any])

# An operator of another domain has that as a prefix. No file may use those of `OWN`.
MICROSOFT, OWN = "com.microsoft.", "snuggrad:"
DEQUANTIZERS = ("DequantizeLinear", MICROSOFT + "DequantizeLinear")

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {name.upper(): name for name in ("bool", "float16", "bfloat16", *_INTEGERS)}
_DTYPES |= {"FLOAT": "float32", "DOUBLE": "float64"}


class UnsupportedError(SnuggradError, NotImplementedError):
    """A valid model uses an operator, an attribute or a type that snuggrad does not have."""


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    since: int  # the first opset that it is for
    parameters: tuple[str, ...]
    on_host: frozenset[int]  # the inputs that it takes as Python numbers or lists
    draws: bool  # its result is random, so it is never folded
    is_raw: bool  # it takes values as they are, sequences too, and gives a list of such


RULES: dict[str, list[Rule]] = {}


def rule(
    *names: str,
    since: int = 1,
    host: str = "",
    attributes: str = "",
    draws: bool = False,
    is_raw: bool = False,
) -> Callable[[Function], Function]:
    """`host` names the parameters whose values must be known while the program is built.

    `attributes` names those that the function takes through `**`.
    """

    def register(function: Function) -> Function:
        parameters = (*inspect.signature(function).parameters, *attributes.split())
        on_host = frozenset(map(parameters.index, host.split()))
        for name in names:
            RULES.setdefault(name, []).append(
                Rule(function, since, parameters, on_host, draws, is_raw)
            )
        return function

    return register


def find_rule(name: str, opset: int) -> Rule | None:
    fitting = [found for found in RULES.get(name, []) if found.since <= opset]
    return max(fitting, key=lambda found: found.since, default=None)


def dtype_of(code: int) -> DType:
    kinds = onnx.TensorProto.DataType
    name = kinds.Name(code) if code in kinds.values() else str(code)
    if name not in _DTYPES:
        raise UnsupportedError(f"The dtype {name} is not supported.")
    return as_dtype(_DTYPES[name])


def holder_of(code: int) -> DType:
    """The dtype of the tensors that hold values of this type."""
    return NARROW[code].holder if code in NARROW else dtype_of(code)


def require_among(name: str, value: object, supported: Collection[object]) -> None:
    if value not in supported:
        raise UnsupportedError(f"{name}={value!r} is not supported.")
