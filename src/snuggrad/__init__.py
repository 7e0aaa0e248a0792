"""snuggrad: a lazy tensor compiler that plans its memory and tunes its own kernels."""

from snuggrad import memory, nn, random
from snuggrad.core.activity import counters
from snuggrad.core.errors import OutOfMemoryError, SnuggradError
from snuggrad.core.settings import config, set_defaults
from snuggrad.core.target import Target
from snuggrad.frontend import array_api as _array_api
from snuggrad.frontend.array_api import *  # noqa: F403
from snuggrad.frontend.autograd import custom_gradient, grad, value_and_grad
from snuggrad.frontend.jit import jit
from snuggrad.frontend.modes import autocast, enable_grad, no_grad
from snuggrad.frontend.plan import Plan
from snuggrad.frontend.sizes import Dim
from snuggrad.frontend.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "Dim",
    "OutOfMemoryError",
    "Plan",
    "SnuggradError",
    "Target",
    "Tensor",
    "autocast",
    "config",
    "counters",
    "custom_gradient",
    "enable_grad",
    "grad",
    "jit",
    "memory",
    "nn",
    "random",
    "no_grad",
    "set_defaults",
    "value_and_grad",
]
__all__ += _array_api.__all__
