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
from snuggrad.frontend.base.context import autocast, enable_grad, no_grad
from snuggrad.frontend.base.sizes import Dim
from snuggrad.frontend.base.spec import Spec
from snuggrad.frontend.buffer import Buffer
from snuggrad.frontend.control_flow import cond, scan, while_loop
from snuggrad.frontend.dlpack import from_dlpack
from snuggrad.frontend.exported import load_exported
from snuggrad.frontend.jit.function import jit
from snuggrad.frontend.jit.plan import Plan
from snuggrad.frontend.serialization import load, save
from snuggrad.frontend.tensor import Tensor
from snuggrad.frontend.user_kernel import kernel
from snuggrad.frontend.vmap import vmap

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
    "cond",
    "config",
    "counters",
    "custom_gradient",
    "enable_grad",
    "from_dlpack",
    "grad",
    "jit",
    "kernel",
    "load",
    "load_exported",
    "memory",
    "nn",
    "no_grad",
    "optim",
    "profile",
    "random",
    "save",
    "scan",
    "set_defaults",
    "value_and_grad",
    "vmap",
    "while_loop",
]
__all__ += _array_api.__all__


def __getattr__(name: str) -> _Any:
    """These are written on this namespace or need optional libraries, so they load when used."""
    if name in ("distributed", "models", "onnx"):
        return importlib.import_module(f"snuggrad.{name}")
    if name == "from_torch":
        return importlib.import_module("snuggrad.pytorch").from_torch
    raise AttributeError(f"module 'snuggrad' has no attribute {name!r}")
