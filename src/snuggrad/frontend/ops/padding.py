"""`pad`, with NumPy's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from snuggrad.core.dtypes import Number
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.core.index import Size, ceil_divide
from snuggrad.core.shapes import Shape, with_size
from snuggrad.frontend.base.context import require
from snuggrad.frontend.base.handle import Handle, wrap
from snuggrad.frontend.base.operands import as_number, filled, tensor_node
from snuggrad.frontend.base.sizes import as_shape
from snuggrad.frontend.ops.manipulation import flipped, repeated
from snuggrad.graph import build
from snuggrad.graph.node import Node

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(
    x: Handle,
    /,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    *,
    constant_values: Number = 0,
) -> Tensor:
    """Add margins. `pad_width` is one number for all, or a pair (before, after) for each axis."""
    node, value = tensor_node(x), as_number(constant_values)
    if mode not in _MODES:
        raise InputError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}.")
    if value is None:
        raise DTypeError(f"constant_values must be one number, not {constant_values!r}.")
    for axis, widths in enumerate(_widths(pad_width, len(node.shape))):
        if widths == (0, 0):
            continue
        if mode == "constant":
            shapes = (with_size(node.shape, axis, width) for width in widths)
            margins = [filled(value, shape, node.dtype, node.device) for shape in shapes]
        else:
            margins = _copied_margins(node, axis, widths, mode)
        node = build.concat([margins[0], node, margins[1]], axis)
    return wrap(node)


def _widths(given: Any, rank: int) -> list[Shape]:
    if as_number(given) is not None:
        return [as_shape([given, given])] * rank
    pairs = [as_shape(pair) for pair in given]
    if rank == 1 and list(map(len, pairs)) == [1, 1]:
        return [pairs[0] + pairs[1]]
    if list(map(len, pairs)) != [2] * rank:
        raise ShapeError(
            f"pad needs a pair (before, after) for each of the {rank} axes, first axis first, not "
            f"{given}. A flat list means one thing in NumPy and another in PyTorch."
        )
    return pairs


def _copied_margins(x: Node, axis: int, widths: Shape, mode: str) -> list[Node]:
    size, (before, after) = x.shape[axis], widths
    require(size - 1, lambda: ShapeError(f"An empty axis has nothing to pad with in mode {mode}."))
    if mode == "edge" or size == 1:
        ends = ((0, before), (size - 1, after))
        return [repeated(build.narrow(x, axis, at, 1), axis, width) for at, width in ends]
    if mode == "wrap":
        period = x
    else:
        skip = int(mode == "reflect")  # which does not repeat the elements at the ends
        require(size - 1 - skip, lambda: ShapeError("A dynamic axis needs 2 elements to reflect."))
        period = build.concat(
            [x, build.narrow(flipped(x, axis), axis, skip, size - 2 * skip)], axis
        )

    def covering(length: Size) -> Node:
        return repeated(period, axis, ceil_divide(length, period.shape[axis]))

    left = covering(before)
    return [
        build.narrow(left, axis, left.shape[axis] - before, before),
        build.narrow(covering(size + after), axis, size, after),
    ]
