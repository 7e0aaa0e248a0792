"""What a tensor names in place of a value when its elements are divided among the ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from snuggrad.core.shapes import Shape
from snuggrad.graph.node import Input, Node

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


class Sharding(Protocol):
    """How one tensor is divided. All but `own_part` are collectives."""

    def gathered(self, shard: Node) -> Node:
        """The whole value."""

    def own_part(self, whole: Node) -> Node:
        """This rank's shard of a value that all ranks have."""

    def mean_part(self, whole: Node) -> Node:
        """This rank's shard of the mean over the ranks."""

    def of_each_rank(self, number: Node) -> Node:
        """A vector of the number that each rank gives."""


class Sharded(Node):
    """It has the whole tensor's shape, and is never part of a graph.

    Reading the tensor gathers its value, and writing it changes `shard`. That is a tensor of its
    own, which programs take as their input, and whose `.grad` is the shard of the gradient.
    """

    __slots__ = ("shard", "sharding")

    def __init__(self, shard: Tensor, sharding: Sharding, shape: Shape) -> None:
        Node.__init__(self, Input(-1), (), shape, shard._node.dtype, shard._node.device)
        self.shard, self.sharding = shard, sharding
