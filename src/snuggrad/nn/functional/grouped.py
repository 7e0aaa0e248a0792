"""Routing for a grouped matmul: tokens are sorted into tiles that each belong to one expert.

The product is then `tiles @ weights[owners]`, which reads the weights in place
(`fusion/batch_gather.py`) and skips the padding (`generators/matmul/grouped.py`). No shape depends
on the routing, so one memory plan serves every call.
"""

from __future__ import annotations

from collections.abc import Callable

from snuggrad.core.index import ceil_divide, high, minimum
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.sizes import as_size, shown
from snuggrad.frontend.tensor import Tensor

UNSORTED_CHOICES = 2  # for each expert, up to which matrix-vector products cost less than a GEMM
ROW_MULTIPLE = 8  # of a tile's height


class Tiles:
    """Each expert's tokens are padded to whole tiles, a quarter taller than the mean group.

    So most experts need one tile, and no routing needs more than 1.8 for each. With few choices, as
    in decoding, each is a tile of one row, and nothing is sorted.
    """

    def __init__(self, choices: Tensor, experts: int) -> None:
        """`choices` of (tokens, k) has each token's experts, of which no two are the same."""
        self._shape, device = choices.shape, choices.device
        tokens, k = map(as_size, choices.shape)
        self.owners = choices.reshape(shown(tokens * k))  # each tile's expert
        self._is_sorted = high(tokens * k) > UNSORTED_CHOICES * experts
        if not self._is_sorted:
            return
        tall = ceil_divide(5 * tokens * k, 4 * experts * ROW_MULTIPLE) * ROW_MULTIPLE
        height = shown(-minimum(-minimum(tall, tokens), -1))
        count = shown(minimum(tokens * k, ceil_divide(9 * experts, 5) - 1))

        # A counting sort: a token's place in its group is the number of earlier ones there.
        numbers = xp.arange(experts, device=device)
        is_chosen = (choices[:, None, :] == numbers[:, None]).any(-1).astype(xp.int32)
        earlier = xp.cumulative_sum(is_chosen, axis=0, dtype=xp.int32) - is_chosen
        sizes = is_chosen.sum(0).astype(xp.int64)
        ends = xp.cumulative_sum(own_tiles := (sizes + (height - 1)) // height)
        starts = (ends - own_tiles) * height
        self._places = starts[choices] + xp.take_along_axis(earlier, choices, axis=1)

        # The tiles that are left over go to the last expert, and have no rows.
        tiles = xp.arange(count, device=device)
        self.owners = (ends[:-1] <= tiles[:, None]).sum(-1)
        self._lengths = (starts + sizes)[self.owners] - tiles * height
        sources = xp.zeros((count * height,), dtype=xp.int64, device=device)
        sources[self._places] = xp.arange(shown(tokens), device=device)[:, None]
        self._sources = sources.reshape(count, height)

    def dispatch(self, x: Tensor) -> Tensor:
        """From (tokens, features) to (tiles, height, features). Padding repeats the first token."""
        if self._is_sorted:
            return x[self._sources]
        repeated = xp.broadcast_to(x[:, None], (*self._shape, x.shape[1]))
        return repeated.reshape(self.owners.shape[0], 1, x.shape[1])

    def multiply(self, x: Tensor, product: Callable[[Tensor], Tensor]) -> Tensor:
        """`product(x)`, with zeros as padding. Masking `x` lets its gradient skip them too."""
        return self._masked(product(self._masked(x))) if self._is_sorted else product(x)

    def collect(self, y: Tensor) -> Tensor:
        """From (tiles, height, features) to (tokens, k, features)."""
        if self._is_sorted:
            return y.reshape(y.shape[0] * y.shape[1], y.shape[2])[self._places]
        return y.reshape(*self._shape, y.shape[2])

    def _masked(self, x: Tensor) -> Tensor:
        """The comparison has the whole shape, so that it is inlined where a GEMM can see it."""
        rows = xp.broadcast_to(xp.arange(x.shape[1], device=x.device)[:, None], x.shape)
        return xp.where(rows < self._lengths[:, None, None], x, 0)
