"""What stands in for functions that export cannot trace, mostly since they read values."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch.nn import functional

_library = torch.library.Library("snuggrad", "FRAGMENT")


def declared(schema: str, shapes: Any) -> Any:
    """An operator that only stands in graphs. `shapes` makes a tensor like its result."""
    name = _library.define(schema)
    torch.library.register_fake(f"snuggrad::{name}", shapes, lib=_library)
    return getattr(torch.ops.snuggrad, name).default


def _ctc_shape(x: Any, *options: Any) -> Any:
    return x.new_empty(() if options[4] else x.shape[1:-1])


def _narrow_shape(x: Any, axis: int, _start: Any, length: Any) -> Any:
    return x.new_empty([length if n == axis % x.ndim else size for n, size in enumerate(x.shape)])


CTC_LOSS = declared(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
    "int blank, int reduction, bool zero_infinity) -> Tensor",
    _ctc_shape,
)
_NARROW = declared(
    "narrow(Tensor x, int dim, Tensor start, SymInt length) -> Tensor", _narrow_shape
)


def _ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int | str = "mean",
    zero_infinity: bool = False,
) -> Any:
    how = reduction if isinstance(reduction, int) else functional._Reduction.get_enum(reduction)
    lengths = map(_as_tensor, (input_lengths, target_lengths))
    return CTC_LOSS(log_probs, targets, *lengths, blank, how, zero_infinity)


def _as_tensor(lengths: Any) -> Any:
    """`torch.tensor` would fix a dynamic size among them."""
    if torch.is_tensor(lengths):
        return lengths
    parts = (x if torch.is_tensor(x) else torch.full((), x, dtype=torch.int64) for x in lengths)
    return torch.stack([*parts])


def _narrow(input: Any, dim: int, start: Any, length: Any) -> Any:
    if not torch.is_tensor(start):
        return torch.narrow(input, dim, start, length)
    return _NARROW(input, dim, start, length)


def _masked_select(input: Any, mask: Any, **options: Any) -> Any:
    """Export bounds the result by the size of `input`, even if the mask is larger."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask), **options)


def _cov(input: Any, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    rows = torch.atleast_2d(input if input.is_floating_point() else input.float())
    rows = rows if aweights is None else rows.to(torch.promote_types(rows.dtype, aweights.dtype))
    counts, trust = (
        rows.new_ones(rows.shape[1]) if x is None else x.reshape(rows.shape[1])
        for x in (fweights, aweights)
    )
    weights = (counts * trust).to(rows.dtype)
    total = weights.sum()
    if rows.shape[1] and not (fweights is None and aweights is None):
        is_valid = (counts >= 0).all() & (trust >= 0).all() & (total > 0)
        torch._assert_async(is_valid, "The weights of cov must not be negative, nor all zero.")
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * trust).sum() / total
    return (centred @ (centred * weights).T / (total - lost).clamp(min=0)).to(rows.dtype).squeeze()


def _corrcoef(input: Any) -> Any:
    if not (covariances := _cov(input)).ndim:
        return covariances / covariances
    deviations = covariances.diagonal().sqrt()
    return (covariances / deviations[:, None] / deviations).clamp(-1, 1)


def _combinations(input: Any, r: int = 2, with_replacement: bool = False) -> Any:
    if input.ndim != 1 or r <= 0:
        return torch.combinations(input, r, with_replacement)
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = torch.tensor([*choose(range(len(input)), r)], dtype=torch.int64, device=input.device)
    return input[places.reshape(-1, r)]


def _unique_consecutive(input: Any, *, dim: int | None = None, **options: Any) -> Any:
    """Export gives the result a wrong shape if the axis is negative."""
    dim = dim + input.ndim if dim is not None and -input.ndim <= dim < 0 else dim
    return torch.unique_consecutive(input, dim=dim, **options)


def _gaussian_nll_loss(
    input: Any, target: Any, var: Any, *, full: bool, eps: float, reduction: str
) -> Any:
    var = var if torch.is_tensor(var) else torch.full_like(input, var)
    var = var[..., None] if var.shape == input.shape[:-1] and input.ndim else var
    torch._assert_async(~(var < 0).any(), "The variance must not be negative.")
    var = torch.where(var < eps, var - var.detach() + eps, var)  # which keeps its gradient
    losses = (var.log() + (input - target) ** 2 / var + full * math.log(math.tau)) / 2
    return (losses, losses.mean(), losses.sum())[functional._Reduction.get_enum(reduction)]


def _unchunked(function: Any) -> Any:
    """Our planner decides what is stored."""
    return lambda *args, **kwargs: function(*args, **{**kwargs, "options": None})


_STAND_INS: dict[Any, Any] = {
    torch.unique_consecutive: _unique_consecutive,
    torch.Tensor.unique_consecutive: _unique_consecutive,
    functional.gaussian_nll_loss: _gaussian_nll_loss,
    torch.cov: _cov,
    torch.Tensor.cov: _cov,
    torch.corrcoef: _corrcoef,
    torch.Tensor.corrcoef: _corrcoef,
    torch.combinations: _combinations,
    torch.masked_select: _masked_select,
    torch.Tensor.masked_select: _masked_select,
    functional.ctc_loss: _ctc_loss,
    torch.ctc_loss: _ctc_loss,
    torch.narrow: _narrow,
    torch.Tensor.narrow: _narrow,
}
if chunked := getattr(functional, "linear_cross_entropy", None):  # older versions lack it
    _STAND_INS[chunked] = _unchunked(chunked)


class StandIns(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _STAND_INS.get(func, func)(*args, **(kwargs or {}))
