"""What the matchers share: a view of the graph that respects the tape.

A matcher follows the tape wherever there is one, so the operands that it finds are the tracked
ones. It cannot see through `detach`, `no_grad` or a custom gradient, so those keep their meaning.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from snuggrad.core.dtypes import DType
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.tape import TapeEntry, Tracked, detached

_OPAQUE = None, ()


def definition(node: Node) -> tuple[Any, tuple[Node, ...]]:
    """The operation or gradient rule that made `node`, and its operands."""
    if type(node) is not Tracked:
        inputs = node.inputs  # first, since another thread may compute the node meanwhile
        return node.op, inputs
    entry = node.record
    if type(entry) is not TapeEntry or not node.inputs[0].inputs:  # a leaf, or computed already
        return _OPAQUE
    if type(entry.how) is ops.Reshape and entry.inputs[0].shape == node.shape:
        return _OPAQUE  # where `grad` collects a gradient
    return entry.how, entry.inputs


def is_same(a: Node, b: Node) -> bool:
    """Whether they have the same value and the same place on the tape."""
    if type(a) is Tracked and type(b) is Tracked:
        return a.record is b.record and detached(a) is detached(b)
    return a is b


def behind(node: Node, kinds: Any) -> Node:
    """`node` without the operations of these `kinds` that were last applied to it."""
    while isinstance((found := definition(node))[0], kinds):
        node = found[1][0]
    return node


def uncast(node: Node, dtypes: Container[DType] | None = None) -> Node:
    """`node` without its last casts from floats, or from the given `dtypes`."""
    while type((found := definition(node))[0]) is ops.Cast:
        source = found[1][0].dtype
        if not (source.is_float if dtypes is None else source in dtypes):
            break
        node = found[1][0]
    return node


def fill_of(node: Node) -> Node | None:
    """The fill that every element of `node` equals, if there is one."""
    while True:
        op, inputs = definition(node)
        if isinstance(op, ops.Fill):
            return node
        is_widened = type(op) is ops.Cast and node.dtype.is_float and not node.dtype.is_half
        if not (isinstance(op, ops.View) or (is_widened and inputs[0].dtype.is_float)):
            return None
        node = inputs[0]


def number_of(node: Node) -> float | None:
    """The value of every element, if it is known before the program runs."""
    op, inputs = definition(node)
    if type(op) is ops.Cast and inputs[0].dtype.is_integer and not node.dtype.is_half:
        node = inputs[0]
    if fill := fill_of(node):
        match fill.op:
            case ops.Scalar(value) if type(value) in (float, int):  # and not a stand-in of `jit`
                return float(fill.dtype.decode(fill.dtype.encode(value)))
            case ops.Constant(bits):
                return float(fill.dtype.decode(bits))
    return None


def tolerance_of(dtype: DType) -> float:
    """The relative error of a coefficient that is the product of a few rounded numbers."""
    return 2.0 ** ((2 if dtype.is_half else 4) - dtype.digits)
