"""The norms. All standardize over some axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.context import no_grad, require
from snuggrad.frontend.base.handle import node_of, value_of, wrap, write_later
from snuggrad.frontend.base.operands import promoted
from snuggrad.frontend.base.sizes import as_axes, as_size
from snuggrad.frontend.base.transaction import atomic
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph import composites
from snuggrad.graph.tape import detached
from snuggrad.nn.functional.precision import narrowed, widened

Axes = tuple[int, ...]


def _standardized(x: Tensor, axes: Axes, eps: float, centres: bool) -> Tensor:
    node = node_of(x)
    number = promoted([x, eps])[1]
    return wrap(composites.standardized(node, as_axes(axes, x.ndim), detached(number), centres))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _last_axes(input: Tensor, sizes: int | Sequence[int], *parameters: Tensor | None) -> Axes:
    shape = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ShapeError(f"A norm over {shape} cannot take an input of shape {input.shape}.")
    for x in parameters:
        if x is not None and x.shape != shape:
            raise ShapeError(f"A norm over {shape} cannot take a parameter of shape {x.shape}.")
    return tuple(range(-len(shape), 0))


def _by_channel(input: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    if input.ndim < 2:
        raise ShapeError(f"This norm takes (batch, channels, ...), not the shape {input.shape}.")
    for x in vectors:
        if x is not None and x.shape != input.shape[1:2]:
            raise ShapeError(f"A norm of {x.shape} channels cannot take the shape {input.shape}.")
    shape = (input.shape[1], *[1] * (input.ndim - 2))
    return [None if x is None else x.reshape(shape) for x in vectors]


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    axes = _last_axes(input, normalized_shape, weight, bias)
    return narrowed(_affine(_standardized(widened(input), axes, eps, True), weight, bias), input)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Without `eps`, it is the precision of the dtype that the norm is computed in."""
    x, axes = widened(input), _last_axes(input, normalized_shape, weight)
    eps = float(np.finfo(x.dtype.numpy).eps) if eps is None else eps
    return narrowed(_affine(_standardized(x, axes, eps, False), weight, None), input)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    scale, shift = _by_channel(input, weight, bias)
    if num_groups < 1 or input.shape[1] % num_groups:
        raise ShapeError(f"{num_groups} groups do not divide the channels of {input.shape}.")
    size = input.shape[1] // num_groups * math.prod(input.shape[2:])
    x = _standardized(widened(input).reshape(input.shape[0], num_groups, size), (2,), eps, True)
    return narrowed(_affine(x.reshape(input.shape), scale, shift), input)


@atomic
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """In training it uses the batch's own statistics, and moves the running ones towards them."""
    mean, variance, scale, shift = _by_channel(input, running_mean, running_var, weight, bias)
    x, axes = widened(input), (0, *range(2, input.ndim))
    if not training:
        if mean is None or variance is None:
            raise InputError("Outside training, batch_norm needs running_mean and running_var.")
        result = (x - mean) * (1 / (widened(variance) + eps).sqrt())
        return _affine(result, scale, shift).astype(input.dtype)
    count = math.prod(input.shape[axis] for axis in axes)
    require(
        as_size(count) - 2,
        lambda: ShapeError(
            f"Batch norm needs more than one value of each channel to train, not {input.shape}."
        ),
    )
    with no_grad():
        unbiased = wrap(composites.moments(node_of(x), axes, True)[1].node) * count / (count - 1)
        for running, now in (running_mean, x.mean(axes, keepdims=True)), (running_var, unbiased):
            if running is not None:
                moved = running + momentum * (now.reshape(running.shape) - running)
                write_later(running, value_of(moved.astype(running.dtype)))
    vectors = (
        xp.full((input.shape[1],), absent, dtype=x.dtype, device=x.device) if y is None else y
        for y, absent in ((weight, 1), (bias, 0))
    )
    factor, term = (node_of(y.astype(x.dtype).reshape(1, -1, *[1] * (x.ndim - 2))) for y in vectors)
    number = detached(promoted([x, eps])[1])
    node = composites.batch_normalized(node_of(x), factor, term, axes, number)
    return wrap(node).astype(input.dtype)


def normalize(input: Tensor, p: float = 2.0, axis: int = 1, eps: float = 1e-12) -> Tensor:
    """`input` divided by its `p`-norm along `axis`, or by `eps` if that is larger."""
    if not p > 0:
        raise InputError(f"The order of a norm must be positive, not {p}.")
    x = widened(input)
    return narrowed(x / xp.maximum(xp.vector_norm(x, axis, keepdims=True, ord=p), eps), input)
