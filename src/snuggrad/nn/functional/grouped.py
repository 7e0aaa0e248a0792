"""Routing for a grouped matmul: tokens are sorted into tiles that each belong to one expert.

The product is then `tiles @ weights[owners]`, which reads the weights in place
(`fusion/batch_gather.py`). No shape depends on the routing, so one memory plan serves every call.
"""

from __future__ import annotations

from snuggrad.core.index import ceil_divide, high, minimum
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.sizes import as_size, shown
from snuggrad.frontend.tensor import Tensor


class Tiles:
    """Each expert's tokens are padded to whole tiles, whose height is the mean group's.

    However the tokens are routed, that makes at most two tiles for each expert. If there are no
    more choices than that, as in decoding, each is a tile of one row, and nothing is sorted.
    """

    def __init__(self, choices: Tensor, experts: int) -> None:
        """`choices` of (tokens, k) has each token's experts, of which no two are the same."""
        tokens, self._k = choices.shape
        self._shape, rows = choices.shape, as_size(tokens * self._k)
        self._places: Tensor | None = None
        self.owners = choices.reshape(shown(rows))  # each tile's expert
        if high(rows) <= 2 * experts:
            return
        size = -minimum(-ceil_divide(rows, experts), -1)
        height, count = shown(size), shown(minimum(rows, 2 * experts - 1))
        numbers = xp.arange(experts, device=choices.device)
        is_chosen = (choices[:, None, :] == numbers[:, None]).any(-1).astype(xp.int32)
        earlier = xp.cumulative_sum(is_chosen, axis=0, dtype=xp.int32) - is_chosen
        tiles = (is_chosen.sum(0) + (height - 1)) // height
        ends = xp.cumulative_sum(tiles)
        # The tiles that are left over go to the last expert.
        self.owners = (ends[:-1] <= xp.arange(count, device=choices.device)[:, None]).sum(-1)
        self._places = (ends - tiles)[choices] * height + xp.take_along_axis(
            earlier, choices, axis=1
        )
        sources = xp.full((count * height,), -1, dtype=xp.int64, device=choices.device)
        sources[self._places] = xp.arange(tokens, device=choices.device)[:, None]
        self._sources = sources.reshape(count, height)

    def dispatch(self, x: Tensor) -> Tensor:
        """From (tokens, features) to (tiles, height, features), with zeros as padding."""
        if self._places is None:
            repeated = xp.broadcast_to(x[:, None], (*self._shape, x.shape[1]))
            return repeated.reshape(self.owners.shape[0], 1, x.shape[1])
        return xp.where(self._sources[..., None] >= 0, x[self._sources], 0)

    def collect(self, y: Tensor) -> Tensor:
        """From (tiles, height, features) to (tokens, k, features)."""
        if self._places is None:
            return y.reshape(*self._shape, y.shape[2])
        return y.reshape(y.shape[0] * y.shape[1], y.shape[2])[self._places]
