"""Dynamo's symbolic sizes as formulas, and the layout of a tensor in terms of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.printers import PythonPrinter

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
Values = Mapping[str, Any]  # of the symbols: numbers, or our dynamic sizes

_NAMESPACE = {"math": math, "torch": torch}


@dataclass(frozen=True)
class Formula:
    code: CodeType
    symbols: frozenset[str]


def with_formulas(nest: Any) -> Any:
    """`nest` with a formula in place of each symbolic number."""

    def formula(x: Any) -> Any:
        if not isinstance(x, SYMBOLIC):
            return x
        code = compile(PythonPrinter().doprint(x.node.expr), "<size>", "eval")
        if symbols := frozenset(map(str, x.node.expr.free_symbols)):
            return Formula(code, symbols)
        return eval(code, _NAMESPACE)

    return torch.fx.node.map_aggregate(nest, formula)


def evaluated(nest: Any, values: Values) -> Any:
    return torch.fx.node.map_aggregate(
        nest, lambda x: eval(x.code, _NAMESPACE, values) if type(x) is Formula else x
    )


def leaves_of(nest: Any) -> list[Any]:
    leaves: list[Any] = []
    torch.fx.node.map_aggregate(nest, leaves.append)
    return leaves


def symbols_in(nest: Any) -> set[str]:
    return {name for x in leaves_of(nest) if type(x) is Formula for name in x.symbols}


def hint_of(x: Any) -> Any:
    """A number's value in the call that Dynamo traced. Asking for it adds no guard."""
    return x.node.hint if isinstance(x, SYMBOLIC) else x


def are_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(
        statically_known_true(x == y) for x, y in zip(a, b, strict=True)
    )


@dataclass(frozen=True)
class Layout:
    """A tensor whose elements fill their memory, with the axes in any order."""

    shape: tuple[Any, ...]
    order: tuple[int, ...]  # of the axes in memory, from the outermost
    dtype: Any
    device: Any
    own_strides: tuple[int, ...] | None  # if fixed, they also settle those of the axes of size one

    @classmethod
    def of(cls, fake: Any) -> Layout:
        """An axis that has one element, or repeats it, keeps its place."""
        sizes, strides = ([*map(hint_of, x)] for x in (fake.shape, fake.stride()))
        moving = [n for n in range(fake.ndim) if sizes[n] != 1 and strides[n]]
        by_stride = iter(sorted(moving, key=lambda n: -strides[n]))
        order = tuple(next(by_stride) if n in moving else n for n in range(fake.ndim))
        is_fixed = all(type(x) is int for x in (*fake.shape, *fake.stride())) and is_dense(fake)
        shape, own = with_formulas(tuple(fake.shape)), tuple(strides) if is_fixed else None
        return cls(shape, order, fake.dtype, fake.device, own)

    def stored_shape(self, values: Values) -> tuple[Any, ...]:
        shape = evaluated(self.shape, values)
        return tuple(shape[axis] for axis in self.order)

    def strides(self, values: Values) -> tuple[int, ...]:
        stored = [max(size, 1) for size in self.stored_shape(values)]
        return self.own_strides or tuple(math.prod(stored[n + 1 :]) for n in self.places)

    @property
    def places(self) -> tuple[int, ...]:
        """Where each axis is in `order`."""
        return tuple(map(self.order.index, range(len(self.order))))
