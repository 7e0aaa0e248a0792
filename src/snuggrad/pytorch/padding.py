"""Runs operators on tensors whose length depends on values, under `jit`.

`nonzero` or a mask gives a tensor of the greatest length that it could have, and its true length
as a number on the device. The rows past that repeat the first, so that they are harmless to compute
with, and whatever sums or stores rows leaves them out. If there is no first row, they may hold
anything, so they then pass no gradient and are no indices.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from snuggrad.core.errors import CaptureError
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active
from snuggrad.frontend.tensor import Tensor
from snuggrad.pytorch.names import name_of
from snuggrad.pytorch.program import Unfinished
from snuggrad.pytorch.rules import RULES
from snuggrad.pytorch.rules.common import Rule, at, xp

# If the result of one of these still has the padded axis, each row has stayed on its own.
_ROW_BY_ROW = {
    "_to_copy",
    "clone",
    "alias",
    "detach",
    "snuggrad.stop_gradient",
    "full_like",
    "full",
}
_ROW_BY_ROW |= {"permute", "unsqueeze", "squeeze.dims", "expand", "select.int", "one_hot"}
_ROW_BY_ROW |= {"linear", "mm", "addmm", "gelu", "silu", "dropout"}
_ROW_BY_ROW |= {"sum.dim_IntList", "mean.dim", "amax", "amin", "argmax", "argmin", "logsumexp"}
_ROW_BY_ROW |= {"linalg_vector_norm", "any.dim"}
_AXIS_AT = {"slice.Tensor": 1, "cat": 1, "_softmax": 1, "_log_softmax": 1}
_AXIS_AT |= {"softmax.int": 1, "log_softmax.int": 1}
_LOOKUPS = {"index.Tensor", "index_select", "embedding", "gather"}
_EXTREMES = {"python.sym_max": xp.maximum, "python.sym_min": xp.minimum}
_SIZED = {"expand", "full", "view", "_unsafe_view"}


@dataclass(frozen=True)
class Padded(Unfinished):
    data: Any
    axis: int
    length: Any  # a tensor

    def map(self, function: Rule) -> Self:
        return replace(self, data=function(self.data))

    @property
    def is_real(self) -> Any:
        """For each row, in a shape that broadcasts against `data`."""
        rows = xp.arange(self.data.shape[self.axis]) < self.length
        return rows.reshape(-1, *[1] * (self.data.ndim - self.axis - 1))


@dataclass(frozen=True)
class Length(Unfinished):
    """The size of a padded axis."""

    length: Any
    most: Any


def with_padding(rule: Rule, node: Any) -> Rule:
    """`rule`, which under `jit` also takes and makes padded tensors, if the call `node` may."""
    values = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
    leaves = torch.utils._pytree.tree_leaves(values)
    if not any(map(_depends_on_values, leaves)):
        return rule
    sizes = values[0].shape if torch.is_tensor(values[0]) else ()
    axes = [n for n, size in enumerate(sizes) if _depends_on_values(size)]
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return _Call(rule, name_of(node.target), axes[0] if len(axes) == 1 else None, is_pointwise)


def _depends_on_values(x: Any) -> bool:
    if torch.is_tensor(x):
        return any(map(_depends_on_values, x.shape))
    is_symbolic = isinstance(x, torch.SymInt | torch.SymBool | torch.SymFloat)
    return is_symbolic and bool(free_unbacked_symbols(x.node._expr))


@dataclass(frozen=True)
class _Call:
    rule: Rule
    name: str
    axis: int | None  # the one axis of the result that depends on values
    is_pointwise: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not active.capture:
            return self.rule(*args, **kwargs)
        if self.name in ("index.Tensor", "index_put") and (
            self.name == "index.Tensor" or isinstance(args[2], Padded)
        ):
            args = args[0], _without_masks(args[1]), *args[2:]
        if self.name == "nonzero" and isinstance(args[0], Tensor):
            return _nonzero(args[0])
        if self.name == "masked_select" and all(isinstance(x, Tensor) for x in args):
            x, mask = xp.broadcast_arrays(*args)
            rows = _nonzero(mask.reshape(-1))
            return _held(replace(rows, data=x.reshape(-1)[rows.data[:, 0]]))
        if self.name == "unique_consecutive" and _is_vector(args[0]):
            return _runs(args[0])
        if self.name == "python.getitem":
            return self.rule(*args)
        if self.name in ("scalar_tensor", "full") and isinstance(args[-1], Tensor | Length):
            number = _as_number(args[-1]).astype(kwargs["dtype"])
            return xp.broadcast_to(number, args[0] if self.name == "full" else ())
        unfinished = [x for x in pytree.leaves_of(args) if isinstance(x, Unfinished)]
        if not unfinished:
            return self.rule(*args, **kwargs)
        if self.name.startswith("python."):
            return self._arithmetic(*args)
        if self.name not in _SIZED:
            args = tuple(map(_as_number, args))
        if not (padded := [x for x in pytree.leaves_of(args) if isinstance(x, Unfinished)]):
            return self.rule(*args, **kwargs)
        result = self._reading(*args, **kwargs)
        if result is None and self.axis is not None:
            result = self._keeping(args, kwargs, padded[0])
        if result is None:
            raise CaptureError(
                f"Under jit, {self.name} cannot take a tensor whose length depends on values, as "
                "from `nonzero` or a mask. Keep the shape with torch.where, or run without jit."
            )
        return result

    def _plain(self, *args: Any, **kwargs: Any) -> Any:
        return self.rule(*_mapped(_whole, args), **kwargs)

    def _arithmetic(self, *args: Any) -> Any:
        factors = [x for x in args if not isinstance(x, Length | Tensor)]
        result = _EXTREMES.get(self.name, self.rule)(*map(_as_number, args))
        return (
            Length(result, self._plain(*args)) if self.name == "python.mul" and factors else result
        )

    def _keeping(self, args: Any, kwargs: Any, first: Any) -> Padded | None:
        """For an operator whose result is padded too."""
        name, axis, x = self.name, self.axis, args[0]
        assert axis is not None
        if name in ("view", "_unsafe_view") and isinstance(x, Padded):
            if (x.axis, axis) == (0, 1) and x.data.ndim + 1 == len(args[1]):
                return _in_groups(x, args[1])
            data = self._plain(*args)
            if math.prod(data.shape[:axis]) != math.prod(x.data.shape[: x.axis]):
                return None
            before, after = math.prod(x.data.shape[x.axis + 1 :]), math.prod(data.shape[axis + 1 :])
            return Padded(data, axis, x.length * before // after)
        if name in _LOOKUPS or name == "one_hot":
            args = _mapped(_as_index, args)
        if name in _LOOKUPS and isinstance(x, Tensor):
            return _held(Padded(self._plain(*args, **kwargs), axis, first.length))
        if name == "cat":
            is_apart = all(isinstance(y, Padded) and y.axis != args[1] % y.data.ndim for y in x)
        elif name in _AXIS_AT or name == "gather":
            is_apart = isinstance(x, Padded) and x.axis != args[1] % x.data.ndim
        elif name in ("layer_norm", "rms_norm"):
            is_apart = isinstance(x, Padded) and x.axis < x.data.ndim - len(args[1])
        else:
            is_apart = self.is_pointwise or name in _ROW_BY_ROW
        if not is_apart:
            return None
        args = _mapped(lambda y: _held_unless(first.length > 0, y), args)
        return Padded(self._plain(*args, **kwargs), axis, first.length)

    def _reading(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """For an operator that leaves the padding out. None if this is not one."""
        match self.name, x, args:
            case "sym_size.int", Padded(), (axis,):
                size = x.data.shape[axis]
                return Length(x.length, size) if axis % x.data.ndim == x.axis else size
            case "select.int", Padded(), (axis, int(place)) if axis % x.data.ndim == x.axis:
                index = x.length + place if place < 0 else xp.full((), place)
                index = xp.where((index >= 0) & (index < x.length), index, x.data.shape[axis])
                return x.data[at(x.data, axis, index)]
            case "sym_numel", Padded(), _:
                others = (n for axis, n in enumerate(x.data.shape) if axis != x.axis)
                return Length(x.length * math.prod(others), x.data.size)
            case "sum.dim_IntList" | "any" | "any.dim" | "any.dims", Padded(), _ if (
                self.axis is None
            ):
                return self.rule(_filled(x, 0), *args, **kwargs)
            case "mean" | "mean.dim", Padded(), _ if self.axis is None:
                if x.data.dtype.is_half:  # which cannot count the rows
                    x = x.map(lambda data: data.astype(xp.float32))
                    kwargs = dict.fromkeys(kwargs.keys() & {"dtype"}, xp.float32)
                mean = self.rule(_filled(x, 0), *args, **kwargs)
                return mean * x.data.shape[x.axis] / x.length
            case "cross_entropy_loss" | "nll_loss_forward", Padded(axis=0), (
                Padded(axis=0) as labels,
                weight,
                how,
                ignored,
                *more,
            ) if labels.data.dtype.is_integer and (how or self.axis == 0):
                loss = self.rule(x.data, _filled(labels, ignored), weight, how, ignored, *more)
                return loss if how else Padded(loss, 0, x.length)
            case (
                "snuggrad.ctc_loss" | "masked_scatter",
                Tensor(),
                _,
            ):  # which read only what they need
                return self.rule(x, *(_filled(y, 0) if type(y) is Padded else y for y in args))
            case "index_add" | "index_copy", Tensor(), (axis, Padded() as index, source):
                spare, index = _with_spare_row(x, axis, index, wraps=False)
                whole = self._plain(spare, axis, index, source, **kwargs)
                return whole[at(x, axis, slice(-1))]
            case "index_put", Tensor(), (key, *more) if any(isinstance(y, Padded) for y in key):
                axis = next(n for n, y in enumerate(key) if isinstance(y, Padded))
                spare, index = _with_spare_row(x, axis, key[axis], wraps=True)
                key = *key[:axis], index, *key[axis + 1 :]
                return self._plain(spare, key, *more)[at(x, axis, slice(-1))]
        return None


def _nonzero(x: Any) -> Padded:
    length = xp.sum(x.astype(xp.bool), dtype=xp.int64)
    rows = Padded(RULES["nonzero_static"](x, size=x.size, fill_value=0), 0, length)
    return replace(rows, data=xp.where(rows.is_real, rows.data, rows.data[:1]))


def _is_vector(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 1


def _runs(x: Any) -> list[Any]:
    """The results of `unique_consecutive`."""
    is_first = (xp.arange(x.size) == 0) | (x != xp.roll(x, 1))
    starts, runs = _nonzero(is_first), xp.cumulative_sum(is_first) - 1
    firsts = starts.data[:, 0]
    counts = xp.index_add(xp.zeros_like(runs), 0, runs, xp.ones_like(runs))[runs[firsts]]
    return [replace(starts, data=x.detach()[firsts]), runs, replace(starts, data=counts)]


def _in_groups(x: Padded, shape: Any) -> Padded | None:
    """The view of the rows as `shape[0]` groups of equal length."""
    groups, _, *rest = shape
    if any(isinstance(n, Unfinished | Tensor) for n in (groups, *rest)):
        return None
    if tuple(rest) != x.data.shape[1:]:
        return None
    length, places = x.length // groups, xp.arange(x.data.shape[0] // groups)
    rows = xp.arange(groups)[:, None] * length + xp.where(places < length, places, 0)
    return Padded(x.data[rows], 1, length)


def _without_masks(key: Any) -> tuple[Any, ...]:
    parts = []
    for part in key:
        if isinstance(part, Tensor) and part.dtype is xp.bool:
            rows = _nonzero(part)
            parts += [replace(rows, data=rows.data[:, n]) for n in range(part.ndim)]
        else:
            parts.append(part)
    return tuple(parts)


def _held(x: Padded) -> Padded:
    """The padding passes no gradient back, which might be NaN."""
    return replace(x, data=_held_unless(x.is_real, x.data))


def _held_unless(condition: Any, x: Any) -> Any:
    is_tracked = isinstance(x, Tensor) and x.requires_grad
    return xp.where(condition, x, x.detach()) if is_tracked else x


def _as_index(x: Any) -> Any:
    if isinstance(x, Padded) and x.data.dtype.is_integer:
        return replace(x, data=xp.where(x.length > 0, x.data, xp.zeros_like(x.data)))
    return x


def _mapped(function: Rule, nest: Any) -> Any:
    leaves, structure = pytree.flatten(nest)
    return pytree.unflatten(structure, map(function, leaves))


def _filled(x: Padded, value: Any) -> Any:
    return xp.where(x.is_real, x.data, xp.full((), value, dtype=x.data.dtype))


def _with_spare_row(x: Any, axis: int, index: Padded, wraps: bool) -> tuple[Any, Any]:
    """`x` with one more row, and `index` with its padding sent there. A bad index stays bad."""
    size = x.shape[axis]
    places = xp.where(index.data < 0, index.data + size, index.data) if wraps else index.data
    places = xp.where((places < 0) | (places >= size), size + 1, places)
    spare = xp.concat([x, x.detach()[at(x, axis, slice(1))]], axis)
    return spare, xp.where(index.is_real, places, size)


def _whole(x: Any) -> Any:
    return x.data if isinstance(x, Padded) else x.most if isinstance(x, Length) else x


def _as_number(x: Any) -> Any:
    return x.length if isinstance(x, Length) else x
