"""Linear maps, embeddings and dropout."""

from __future__ import annotations

from snuggrad import random
from snuggrad.core.dtypes import float32, int64, uint32, uint64
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import wrap
from snuggrad.frontend.base.operands import filled, tensor_node
from snuggrad.frontend.base.sizes import as_shape
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph.build import cast
from snuggrad.graph.dropout import is_kept, level_of, scale_of
from snuggrad.graph.formula import Term
from snuggrad.nn.functional.precision import widened


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    return with_bias(input @ weight.T, bias)


def with_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return product
    return product + (bias.astype(product.dtype) if active.autocast else bias)


def check_ids(ids: Tensor, what: str) -> None:
    if not tensor_node(ids).dtype.is_integer:
        raise DTypeError(f"{what} takes integer ids, not {ids.dtype}.")


def checked_ids(ids: Tensor, count: int) -> Tensor:
    """The same ids, looked up so that one outside `range(count)` is an error."""
    return xp.arange(count, device=ids.device)[ids.astype(uint64)]


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. A negative id is out of range.

    The row `padding_idx` gets no gradient.
    """
    check_ids(input, "embedding")
    rows = weight[input.astype(uint64)]
    if padding_idx is None:
        return rows
    if not -len(weight) <= padding_idx < len(weight):
        raise InputError(f"padding_idx is {padding_idx}, but there are {len(weight)} rows.")
    is_padding = input.astype(int64) == padding_idx % len(weight)
    return xp.where(is_padding[..., None], rows.detach(), rows)


def one_hot(input: Tensor, num_classes: int) -> Tensor:
    check_ids(input, "one_hot")
    classes = xp.arange(num_classes, device=input.device)
    return (checked_ids(input, num_classes)[..., None] == classes).astype(int64)


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with the probability `p`, and scale the others to keep the mean."""
    return _dropped(input, p, training, input.shape)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Like `dropout`, but of whole channels of (batch, channels, height, width)."""
    if input.ndim != 4:
        raise ShapeError(f"dropout2d takes 4 dimensions, not the shape {input.shape}.")
    return _dropped(input, p, training, (*input.shape[:2], 1, 1))


def _dropped(input: Tensor, p: float, training: bool, shape: tuple[int, ...]) -> Tensor:
    check_probability(p)
    if not training or p == 0:
        return input
    return with_dropout(input, p, shape)[0]


def with_dropout(input: Tensor, p: float, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The result, and a mask of this `shape` that says what is kept."""
    threshold = cast(filled(level_of(p), (), float32, input.device), uint32)
    kept = wrap(is_kept(*random.dropout_seeds(as_shape(shape), input.device), Term(threshold)).node)
    return xp.where(kept, widened(input) * scale_of(p), 0).astype(input.dtype), kept


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise InputError(f"The probability of dropout must be from 0 to 1, not {p}.")
