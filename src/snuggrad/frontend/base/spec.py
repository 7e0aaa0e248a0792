"""`Spec`: the shape, dtype and device of a tensor that has no data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import DType, as_dtype, float32
from snuggrad.frontend.base.sizes import as_shape


@dataclass(frozen=True)
class Spec:
    """A tensor's shape and dtype, to plan with in its place.

    With no `device`, it is on that of the tensors that the function uses.
    """

    shape: Sequence[int]
    dtype: DType = float32
    device: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_shape(self.shape))
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
