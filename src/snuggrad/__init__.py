"""snuggrad: a lazy tensor compiler that plans its memory and tunes its own kernels."""

from snuggrad import memory, nn
from snuggrad.core.activity import counters
from snuggrad.core.errors import OutOfMemoryError, SnuggradError
from snuggrad.core.settings import config, set_defaults
from snuggrad.core.target import Target
from snuggrad.frontend import array_api as _array_api
from snuggrad.frontend.array_api import *  # noqa: F403
from snuggrad.frontend.jit import jit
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
    "config",
    "counters",
    "jit",
    "memory",
    "nn",
    "set_defaults",
]
__all__ += _array_api.__all__
