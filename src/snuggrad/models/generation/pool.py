"""The device's memory for the pages of a KV cache."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import snuggrad as sg
from snuggrad.engine.realize import buffer_of
from snuggrad.frontend.base.handle import value_of, wrap
from snuggrad.frontend.base.operands import allocated
from snuggrad.graph.node import Data, Node
from snuggrad.runtime.buffer import Buffer, Parked
from snuggrad.runtime.registry import get_device

if TYPE_CHECKING:
    from snuggrad.models.decoder import Decoder


def page_bytes(model: Decoder) -> int:
    return math.prod(model.pool_shape(1)) * model.dtype.itemsize


class Pool:
    def __init__(self, model: Decoder) -> None:
        self._model, self._pages = model, 0
        self._tensor: sg.Tensor | None = None
        self._parked: Parked | None = None

    @property
    def tensor(self) -> sg.Tensor:
        assert self._tensor is not None
        return self._tensor

    def grow_to(self, pages: int) -> None:
        """The new pages are zeros. For a moment it takes the memory of both sizes."""
        model, device = self._model, get_device(self._model.device)
        node, new = allocated(model.pool_shape(pages), model.dtype, device.name)
        if self._tensor is None:
            _clear(new, 0, new.size // pages)
        elif type(old := self._buffer()) is type(new) is Buffer:
            new.view(0, old.size, new.dtype).fill_from(old)
            _clear(new, old.size, new.size // pages)
        else:  # offloaded
            _clear(new, 0, new.size // pages)
            grown = wrap(node)
            grown[: self._pages] = self._tensor
            sg.realize(grown)
            node = value_of(grown)
        self._tensor, self._pages = wrap(node), pages

    def drop(self) -> None:
        self._tensor, self._parked, self._pages = None, None, 0

    def park(self) -> None:
        """Between runs its memory counts as cached, and is freed if anything else needs it."""
        if self._tensor is not None:
            buffer, self._tensor = self._buffer(), None
            self._parked = Parked(buffer) if type(buffer) is Buffer else None

    def reclaim(self) -> bool:
        """Whether it still has its contents."""
        parked, self._parked = self._parked, None
        if parked and (buffer := parked.reclaimed()):
            shape = self._model.pool_shape(self._pages)
            self._tensor = wrap(Node(Data(buffer), (), shape, buffer.dtype, buffer.device.name))
        return self._tensor is not None

    def _buffer(self) -> Buffer:
        return buffer_of(value_of(self.tensor))


def _clear(buffer: Buffer, start: int, page: int) -> None:
    """Zeros from `start` on, by copies that double. A kernel would serve one size only."""
    if type(buffer) is not Buffer:
        buffer.receive(lambda piece: piece.fill(0))
        return

    def part(first: int, size: int) -> Buffer:
        return buffer.view(first * buffer.dtype.itemsize, size, buffer.dtype)

    part(start, page).receive(lambda piece: piece.fill(0))
    done = page
    while size := min(done, buffer.size - start - done):
        part(start + done, size).fill_from(part(start, size))
        done += size
