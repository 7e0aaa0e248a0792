"""Sizes that change from call to call under `jit`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn, SupportsIndex

from snuggrad.core import index
from snuggrad.core.errors import CaptureError, DTypeError, InputError, ShapeError
from snuggrad.core.index import Expr, Size, is_nonnegative
from snuggrad.core.shapes import Shape
from snuggrad.frontend.base.context import require


@dataclass(frozen=True)
class Dim:
    """A size or an integer argument that may be anything from `min` to `max`, both included."""

    name: str
    _: KW_ONLY
    max: int
    min: int = 0

    def __post_init__(self) -> None:
        if not 0 <= operator.index(self.min) <= operator.index(self.max):
            raise InputError(
                f"Dim {self.name!r} needs 0 <= min <= max, not {self.min} and {self.max}."
            )

    @functools.cached_property
    def symbol(self) -> index.Var:
        return index.symbol(str(self.name), int(self.min), int(self.max))


@dataclass(frozen=True)
class DerivedDim(Dim):
    """An axis whose size is an expression. Each symbol in it must also be an argument's own."""

    size: Any = None

    @classmethod
    def of(cls, size: Expr) -> DerivedDim:
        return cls(repr(size), size, min=max(size.low, 0), max=max(size.high, 0))

    @functools.cached_property
    def symbol(self) -> Any:
        return self.size


def _arithmetic(combine: Callable[[Size, Size], Size]) -> Callable[[Dynamic, Any], Any]:
    def method(self: Dynamic, other: Any) -> Any:
        if not isinstance(other, Dynamic | int):
            return self._as_float(other)
        return shown(combine(self.size, as_size(other)))

    return method


def _divided(a: Size, b: Size) -> tuple[Size, Size]:
    require(
        b - 1,
        lambda: ShapeError(f"A dynamic size can only be divided by a positive number, not {b}."),
    )
    return index.divide(a, b)


class Dynamic:
    """What a function under `jit` sees in place of such an integer.

    It does arithmetic, slices and shapes tensors, and joins their operations. Python cannot branch
    on it, since one program must serve every value.
    """

    def __init__(self, size: Expr) -> None:
        self.size = size

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(lambda a, b: b - a)
    __floordiv__ = _arithmetic(lambda a, b: _divided(a, b)[0])
    __rfloordiv__ = _arithmetic(lambda a, b: _divided(b, a)[0])
    __mod__ = _arithmetic(lambda a, b: _divided(a, b)[1])
    __rmod__ = _arithmetic(lambda a, b: _divided(b, a)[1])

    def _as_float(self, other: Any) -> Any:
        if not isinstance(other, Dynamic | int | float):
            return NotImplemented
        raise CaptureError(
            f"{self} is dynamic, so Python can only add, subtract, multiply and floor-divide it, "
            "with integers. For more, make it a tensor first: sg.asarray(n)."
        )

    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _as_float

    def __neg__(self) -> Any:
        return self * -1

    def _exceeds(self, other: Any, sign: int, margin: int) -> Any:
        """Whether `sign * (self - other) >= margin`, if the bounds settle it."""
        if not isinstance(other, Dynamic | int):
            return self.__index__() if isinstance(other, float) else NotImplemented
        room = sign * (self.size - as_size(other)) - margin
        return is_nonnegative(room) or (False if is_nonnegative(-1 - room) else self.__index__())

    def __lt__(self, other: Any) -> Any:
        return self._exceeds(other, -1, 1)

    def __le__(self, other: Any) -> Any:
        return self._exceeds(other, -1, 0)

    def __gt__(self, other: Any) -> Any:
        return self._exceeds(other, 1, 1)

    def __ge__(self, other: Any) -> Any:
        return self._exceeds(other, 1, 0)

    def __eq__(self, other: Any) -> Any:
        return self._exceeds(other, 1, 0) and self._exceeds(other, -1, 0)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> NoReturn:
        raise CaptureError(
            f"{self} is dynamic, so Python cannot branch on it or use it as a plain number. "
            "Use tensor operations such as sg.where, or leave it out of `dynamic`."
        )

    def __repr__(self) -> str:
        return repr(self.size)


SizeLike = SupportsIndex  # an int, or a `Dynamic`
ShapeLike = SizeLike | Iterable[SizeLike]


def shown(size: Size) -> Any:
    """A size as users see it."""
    return size if isinstance(size, int) else Dynamic(size)


def as_size(size: SizeLike) -> Size:
    return size.size if isinstance(size, Dynamic) else as_integer(size, "A size or a position")


def as_integer(value: SupportsIndex, what: str) -> int:
    if not hasattr(value, "__index__"):
        raise DTypeError(f"{what} must be an integer, not {value!r}.")
    return operator.index(value)


def as_sizes(sizes: ShapeLike) -> Shape:
    return tuple(map(as_size, sizes)) if isinstance(sizes, Iterable) else (as_size(sizes),)


def as_shape(sizes: ShapeLike) -> Shape:
    shape = as_sizes(sizes)
    for size in shape:
        require(size, lambda: ShapeError(f"The shape {shape} has a negative size."))
    return shape


def as_axis(axis: int, rank: int) -> int:
    if not -rank <= as_integer(axis, "An axis") < rank:
        raise ShapeError(f"Axis {axis} is out of range for {rank} dimensions.")
    return int(axis) % rank


def as_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    found = tuple(as_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes]))
    if len(set(found)) < len(found):
        raise ShapeError(f"The axes {axes} name one twice.")
    return found
