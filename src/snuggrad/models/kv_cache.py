"""The paged KV cache, as a model's layers see it during one call.

The pool is (page, layer, keys or values, head, position in the page, feature). A block table has a
row for each sequence, which lists its pages in order. Attention reads the pages in place.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass

import snuggrad as sg

PAGE = 16  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True)
class Cache(abc.ABC):
    """The three kinds of call differ in where their tokens go."""

    pool: sg.Tensor
    table: sg.Tensor  # (sequence, page)

    @abc.abstractmethod
    def positions(self) -> sg.Tensor:
        """Of the call's tokens. It broadcasts to (sequence, token)."""

    def furthest(self) -> sg.Tensor:
        """The position of each sequence's last token, which a later call may bring."""
        return self.positions()

    @abc.abstractmethod
    def write(self, layer: int, pairs: sg.Tensor) -> None:
        """`pairs` is (keys or values, sequence, head, token, feature)."""

    def read(self, layer: int) -> tuple[sg.Tensor, sg.Tensor]:
        """Keys and values of (sequence, head, position, feature). They end in unused positions."""
        (rows, width), (*_, heads, _, features) = self.table.shape, self.pool.shape
        keys, values = (
            self.pool[:, layer, n][self.table]
            .swapaxes(1, 2)
            .reshape(rows, heads, width * PAGE, features)
            for n in range(2)
        )
        return keys, values


@dataclass(frozen=True)
class ChunkCache(Cache):
    """For prefill: the tokens fill the last `count` pages of one sequence."""

    count: int
    last: int

    def furthest(self) -> sg.Tensor:
        return sg.arange(self.last, self.last + 1, device=self.pool.device)[None]

    def positions(self) -> sg.Tensor:
        end = self.table.shape[1] * PAGE
        return sg.arange(end - self.count * PAGE, end, device=self.pool.device)[None]

    def write(self, layer: int, pairs: sg.Tensor) -> None:
        _, _, heads, _, features = pairs.shape
        by_page = sg.moveaxis(pairs.reshape(2, heads, self.count, PAGE, features), 2, 0)
        self.pool[self.table[0, self.table.shape[1] - self.count :], layer] = by_page


@dataclass(frozen=True)
class TokenCache(Cache):
    """For decoding one sequence. Its place is a value of the launch, so it needs no scatter."""

    position: int
    page: int

    def positions(self) -> sg.Tensor:
        return sg.arange(self.position, self.position + 1, device=self.pool.device)[None]

    def write(self, layer: int, pairs: sg.Tensor) -> None:
        self.pool[self.page, layer, :, :, self.position % PAGE] = pairs[:, 0, :, 0]

    def read(self, layer: int) -> tuple[sg.Tensor, sg.Tensor]:
        keys, values = super().read(layer)
        return keys[:, :, : self.position + 1], values[:, :, : self.position + 1]


@dataclass(frozen=True)
class BatchCache(Cache):
    """For decoding one token of each of several sequences."""

    own: sg.Tensor  # each one's position

    def positions(self) -> sg.Tensor:
        return self.own[:, None]

    def write(self, layer: int, pairs: sg.Tensor) -> None:
        own, device = self.positions(), self.pool.device
        pages = sg.take_along_axis(self.table, own // PAGE, axis=1)[..., None]
        kinds, heads = sg.arange(2, device=device), sg.arange(pairs.shape[2], device=device)
        rows = pairs[:, :, :, 0].swapaxes(0, 1)
        self.pool[pages, layer, kinds[:, None], heads, own[..., None] % PAGE] = rows
