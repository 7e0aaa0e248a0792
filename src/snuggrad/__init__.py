"""snuggrad: a lazy tensor compiler that plans its memory and tunes its own kernels."""

import importlib
from typing import Any as _Any

from snuggrad import memory, nn, optim, random
from snuggrad.core.activity import counters
from snuggrad.core.errors import OutOfMemoryError, SnuggradError
from snuggrad.core.settings import config, set_defaults
from snuggrad.core.target import Target
from snuggrad.engine.profile import profile
from snuggrad.frontend import array_api as _array_api
from snuggrad.frontend.array_api import *  # noqa: F403
from snuggrad.frontend.autograd import custom_gradient, grad, value_and_grad
from snuggrad.frontend.buffer import Buffer
from snuggrad.frontend.dlpack import from_dlpack
from snuggrad.frontend.files import load, save
from snuggrad.frontend.jit import jit
from snuggrad.frontend.kernel import kernel
from snuggrad.frontend.modes import autocast, enable_grad, no_grad
from snuggrad.frontend.plan import Plan, Spec
from snuggrad.frontend.sizes import Dim
from snuggrad.frontend.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "Buffer",
    "Dim",
    "OutOfMemoryError",
    "Plan",
    "SnuggradError",
    "Spec",
    "Target",
    "Tensor",
    "autocast",
    "config",
    "counters",
    "custom_gradient",
    "enable_grad",
    "from_dlpack",
    "grad",
    "jit",
    "kernel",
    "load",
    "memory",
    "nn",
    "no_grad",
    "optim",
    "profile",
    "random",
    "save",
    "set_defaults",
    "value_and_grad",
]
__all__ += _array_api.__all__


def __getattr__(name: str) -> _Any:
    """These are written on this namespace or need optional libraries, so they load when used."""
    if name in ("distributed", "models", "onnx"):
        return importlib.import_module(f"snuggrad.{name}")
    if name == "from_torch":
        return importlib.import_module("snuggrad.pytorch").from_torch
    raise AttributeError(f"module 'snuggrad' has no attribute {name!r}")
