"""Losses. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from collections.abc import Callable

from snuggrad.core.dtypes import int64
from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.autograd import custom_gradient
from snuggrad.frontend.base.operands import tensor_node
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.functional.activations import log_softmax, logsigmoid, shifted
from snuggrad.nn.functional.dense import check_ids, checked_ids
from snuggrad.nn.functional.precision import behind_barrier, narrowed, widened


def reduced(losses: Tensor, reduction: str, like: Tensor, count: Tensor | None = None) -> Tensor:
    match reduction:
        case "none":
            return narrowed(losses, like)
        case "sum":
            return narrowed(losses.sum(), like)
        case "mean":
            return narrowed(losses.mean() if count is None else losses.sum() / count, like)
    raise InputError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")


def _pair(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Shapes must be equal: (n, 1) against (n,) would broadcast to a loss that nobody meant."""
    if input.shape != target.shape:
        raise ShapeError(f"The input has the shape {input.shape}, but the target {target.shape}.")
    x = widened(input)
    return x, xp.astype(target, x.dtype)


def _classes_last(input: Tensor, weight: Tensor | None) -> Tensor:
    if not tensor_node(input).shape:
        raise ShapeError("The input needs an axis of classes.")
    x = input.permute(0, *range(2, input.ndim), 1) if input.ndim > 2 else input
    if weight is not None and weight.shape != x.shape[-1:]:
        raise ShapeError(f"There are {x.shape[-1]} classes, but weights of shape {weight.shape}.")
    return x


def _is_target(x: Tensor, target: Tensor) -> Tensor:
    """A comparison fuses into the kernel of a row, where a gather or a scatter would not."""
    return xp.arange(x.shape[-1], device=x.device) == target[..., None]


def _picked(x: Tensor, target: Tensor) -> Tensor:
    return xp.where(_is_target(x, target), widened(x), 0).sum(-1)


def _negative_log_likelihood_gradient(
    g: Tensor, _: Tensor, x: Tensor, target: Tensor
) -> tuple[Tensor, None]:
    """It keeps two numbers per row from the forward pass, and nothing as large as the logits."""
    top = widened(x).detach().max(-1, keepdims=True)
    total = (widened(x) - top).exp().sum(-1, keepdims=True)
    probabilities = (behind_barrier(x) - top).exp() * (1 / total)
    return g[..., None] * (probabilities - _is_target(x, target).astype(probabilities.dtype)), None


@custom_gradient(_negative_log_likelihood_gradient)
def _negative_log_likelihood(x: Tensor, target: Tensor) -> Tensor:
    x = shifted(widened(x), -1)
    return x.exp().sum(-1).log() - _picked(x, target)


def _weighted(
    loss: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's weighted loss, the sum of the weights, and which rows are ignored."""
    check_ids(target, "A loss over classes")
    if target.shape != x.shape[:-1]:
        raise ShapeError(
            f"With {x.shape[-1]} classes on axis 1 of the input, the target must have the shape "
            f"{x.shape[:-1]}, not {target.shape}."
        )
    target, dtype = target.astype(int64), x.dtype.computed_as
    is_ignored = target == ignore_index
    target = checked_ids(xp.where(is_ignored, 0, target), x.shape[-1])
    weights = xp.where(is_ignored, 0, 1 if weight is None else weight[target]).astype(dtype)
    return xp.where(is_ignored, 0, weights * loss(x, target)), weights.sum(), is_ignored


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """For logits of (batch, classes, ...), and targets that are class ids or probabilities."""
    if not 0 <= label_smoothing <= 1:
        raise InputError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    x = _classes_last(input, weight)
    classes = x.shape[-1]

    def weighted_logs() -> Tensor:
        logs = log_softmax(widened(x))
        return logs if weight is None else logs * weight

    if tensor_node(target).dtype.is_float:
        probabilities = _classes_last(_pair(input, target)[1], None)
        probabilities = (
            probabilities * (1 - label_smoothing)
            + xp.full_like(probabilities, label_smoothing) / classes
        )
        return reduced(-(probabilities * weighted_logs()).sum(-1), reduction, input)
    losses, count, is_ignored = _weighted(_negative_log_likelihood, x, target, weight, ignore_index)
    if label_smoothing:
        uniform = xp.where(is_ignored, 0, -weighted_logs().mean(-1))
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform
    return reduced(losses, reduction, input, count)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    x = _classes_last(input, weight)
    losses, count, _ = _weighted(_picked, -x, target, weight, ignore_index)
    return reduced(losses, reduction, input, count)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    x, y = _pair(input, target)
    return reduced((x - y) ** 2, reduction, input)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    x, y = _pair(input, target)
    return reduced((x - y).abs(), reduction, input)


def _huber(input: Tensor, target: Tensor, delta: float) -> Tensor:
    if not delta > 0:
        raise InputError(f"The width of the quadratic part must be positive, not {delta}.")
    x, y = _pair(input, target)
    distance = (x - y).abs()
    near = xp.where(distance < delta, x - y, 0)  # or the gradient could be 0 * inf
    return xp.where(distance < delta, 0.5 * near**2, delta * (distance - 0.5 * delta))


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    return reduced(_huber(input, target, delta), reduction, input)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return reduced(_huber(input, target, beta) / beta, reduction, input)


def _floored_logs(x: Tensor) -> tuple[Tensor, Tensor]:
    return xp.maximum(x.log(), -100), xp.maximum(xp.log1p(-x), -100)


def _binary_gradient(g: Tensor, _: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    of_one, of_zero = _floored_logs(x)
    return g * (x - y) / xp.maximum(x * (1 - x), 1e-12), g * (of_zero - of_one)


@custom_gradient(_binary_gradient)
def _binary(x: Tensor, y: Tensor) -> Tensor:
    of_one, of_zero = _floored_logs(x)
    return (y - 1) * of_zero - y * of_one


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """For probabilities. As in PyTorch, a logarithm is never less than -100."""
    losses = _binary(*_pair(input, target))
    return reduced(losses if weight is None else losses * weight, reduction, input)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    x, y = _pair(input, target)
    positive = y if pos_weight is None else y * pos_weight
    losses = (y - 1) * logsigmoid(-x) - positive * logsigmoid(x)
    return reduced(losses if weight is None else losses * weight, reduction, input)


def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """`input` holds logarithms. The reduction "batchmean" gives the divergence of one sample."""
    x, y = _pair(input, target)
    losses = y.exp() * (y - x) if log_target else y * (xp.where(y == 0, 1, y).log() - x)
    if reduction == "batchmean":
        return narrowed(losses.sum() / (x.shape[0] if x.ndim else 1), input)
    return reduced(losses, reduction, input)
