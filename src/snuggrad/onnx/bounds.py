"""Turns the values that are read between stages into dynamic sizes, and chooses their bounds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.errors import ShapeError
from snuggrad.core.index import Size, Var, symbol
from snuggrad.onnx.cut import Read, unused

LEAST_DEFAULT = 1024  # for a lone size. Those of a shape multiply, so they get no such margin.
_OPEN = (1 << 31) - 1  # from here on, a number stands for the end of any axis


class Bounds:
    """A size has the bound that `dims` gives, or its natural one, or else one that grows."""

    def __init__(self, dims: Mapping[str, int]) -> None:
        self._given, self._grown = dims, dict[str, int]()
        self._has_margins = True
        self.in_use = dict(dims)

    def tighten(self) -> bool:
        """Give up the margins of the bounds that grow. False if there are none."""
        had_margins = self._has_margins and bool(self._grown)
        if had_margins:
            self._has_margins, self._grown = False, {}
        return had_margins

    def largest(self, read: Read) -> int | None:
        """For a lone size, its value in a plan that is made without data."""
        name = read.count or read.name
        limits = [x for x in (self._given.get(name), read.most) if x is not None]
        return min(limits) if limits else self._grown.setdefault(name, LEAST_DEFAULT)

    def sizes(self, read: Read, array: NDArray[Any], known: dict[Var, int]) -> list[Any]:
        """The elements of `array`, with a symbol for each that is a size. It adds to `known`."""
        values: list[Any] = array.reshape(-1).tolist()
        if not read.is_size or array.dtype.name not in ("int32", "int64", "float32", "float64"):
            return values
        return [self._size(read, n, value, array, known) for n, value in enumerate(values)]

    def _size(
        self, read: Read, n: int, value: Any, array: NDArray[Any], known: dict[Var, int]
    ) -> Any:
        whole, is_lone = read.count or read.name, array.size == 1
        # In a shape, 0 and -1 have meanings of their own, and 1 broadcasts.
        is_special = value in ((0, -1) if is_lone else (0, -1, 1)) and not read.count
        limit = 1 << np.finfo(array.dtype).nmant if array.dtype.kind == "f" else _OPEN // 4
        if is_special or not abs(value) < (np.inf if read.count else limit) or value % 1:
            return value
        name, size = whole if is_lone else f"{whole}[{n}]", int(abs(value))
        if size > (most := self._given.get(whole, size)):
            raise ShapeError(
                f"{read.label}: the size {whole!r} is {size}, but dims bounds it by {most}."
            )
        if whole not in self._given and read.most is None:
            most = self._grow(name, size, is_lone)
        else:
            most = max(self.largest(read) or 0, size)
        self.in_use[whole] = max(self.in_use.get(whole, 0), most) if not is_lone else most
        own = symbol(unused(name, [x.text for x in known]), read.least, most)
        known[own] = size
        signed: Size = own * (-1 if value < 0 else 1)
        return signed

    def _grow(self, name: str, size: int, is_lone: bool) -> int:
        if size > self._grown.get(name, 0):
            roomy = max(2 * size, LEAST_DEFAULT) if is_lone else size
            self._grown[name] = 1 << (roomy - 1).bit_length() if self._has_margins else size
        return self._grown[name]
