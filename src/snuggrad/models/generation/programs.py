"""The programs of generation: prefill, decoding of one sequence, and decoding of a batch.

Positions, lengths and pages are run-time values, so no token and no prompt compiles anything.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import snuggrad as sg
from snuggrad.frontend.base.context import promise_valid_indices
from snuggrad.frontend.jit.function import Jitted, Stamp
from snuggrad.fusion.layout import FEW_ROWS
from snuggrad.models.kv_cache import PAGE, BatchCache, ChunkCache, TokenCache, pages_for
from snuggrad.runtime.registry import get_device

if TYPE_CHECKING:
    from snuggrad.models.decoder import Decoder

PREFILL_SHARE = 0.25  # of the time for tuning; the rest goes to decoding
LEAST_MIDDLE_CHUNK = 256  # tokens

Call = tuple[Jitted[..., Any], tuple[Any, ...]]


@dataclass(frozen=True)
class Bounds:
    context: int  # tokens of one sequence
    pages: int  # of the pool
    batch: int  # sequences that decode together
    chunk: int  # prompt tokens in one call, a multiple of PAGE


class Programs:
    def __init__(self, model: Decoder, bounds: Bounds, tune: float = 0) -> None:
        self.model, self.bounds = model, bounds
        self.chunk_bounds = _chunk_bounds(model, bounds.chunk)
        widest, rows = pages_for(bounds.context), sg.Dim("rows", min=2, max=max(bounds.batch, 2))
        width = sg.Dim("width", min=1, max=widest)
        paged: dict[str, Any] = {
            "pool": {0: sg.Dim("pages", min=1, max=bounds.pages)},
            "table": {1: width},
        }
        position = sg.Dim("position", max=bounds.context - 1)

        # The engine checks the prompt's ids and makes the tables, so no index can be bad.
        @sg.no_grad()
        def prefill(tokens: sg.Tensor, last: int, table: sg.Tensor, pool: sg.Tensor) -> None:
            """`tokens` is (page, token)."""
            promise_valid_indices()
            count = tokens.shape[0]
            model.hidden(tokens.reshape(1, count * PAGE), ChunkCache(pool, table, count, last))

        @sg.no_grad()
        def decode(
            token: sg.Tensor, position: int, page: int, table: sg.Tensor, pool: sg.Tensor
        ) -> sg.Tensor:
            promise_valid_indices()
            hidden = model.hidden(token[:, None], TokenCache(pool, table, position, page))
            return model.logits(hidden[:, 0]).astype(sg.float32)

        @sg.no_grad()
        def decode_batch(
            tokens: sg.Tensor, starts: sg.Tensor, steps: int, table: sg.Tensor, pool: sg.Tensor
        ) -> sg.Tensor:
            """The positions are `starts + steps`, so that a run of steps uploads them once."""
            promise_valid_indices()
            hidden = model.hidden(tokens[:, None], BatchCache(pool, table, starts + steps))
            return model.logits(hidden[:, 0]).astype(sg.float32)

        reading = tune * PREFILL_SHARE / len(self.chunk_bounds)
        decoding = tune * (1 - PREFILL_SHARE) / min(bounds.batch, 2)
        read = paged | {"last": position}
        alone = {"position": position, "page": sg.Dim("page", max=bounds.pages - 1)}
        together = {"tokens": {0: rows}, "starts": {0: rows}, "table": {0: rows, 1: width}}
        self._prefills: dict[int, Jitted[..., None]] = {}
        for most in self.chunk_bounds:
            chunk = {"tokens": {0: sg.Dim("chunk", min=1, max=most // PAGE)}}
            self._prefills[most] = sg.jit(prefill, tune=reading, dynamic=read | chunk)
        self.decode = sg.jit(decode, tune=decoding, dynamic=paged | alone)
        self.decode_batch = sg.jit(
            decode_batch, tune=decoding, dynamic=paged | together | {"steps": position}
        )

    def chunk_for(self, tokens: int) -> int:
        """How many tokens the next call takes of so many, with padding to a whole page."""
        return min(pages_for(tokens) * PAGE, self.bounds.chunk)

    def prefill(self, ids: Sequence[int], pages: Sequence[int], pool: sg.Tensor, last: int) -> None:
        """`ids` go into the last of `pages`. Decoding overwrites their padding.

        `last` is the position of the whole sequence's last token.
        """
        tokens = np.pad(ids, (0, -len(ids) % PAGE)).reshape(-1, PAGE)
        self._prefills[self._bound_of(tokens.size)](
            self.upload(tokens), last, self.upload([pages], np.int32), pool
        )

    def upload(self, values: Any, dtype: type = np.int64) -> sg.Tensor:
        return sg.asarray(np.asarray(values, dtype), device=self.model.device)

    def calls(self, prompt_length: int | None = None) -> list[Call]:
        """Those that a prompt of this length needs, or all. Decoding of one sequence is first."""
        model = self.model
        pool = sg.Spec(model.pool_shape(1), model.dtype, model.device)

        def ids(*shape: int, dtype: Any = sg.int64) -> sg.Spec:
            return sg.Spec(shape, dtype, model.device)

        calls: list[Call] = [(self.decode, (ids(1), 0, 0, ids(1, 1, dtype=sg.int32), pool))]
        if self.bounds.batch > 1:
            table = ids(2, 1, dtype=sg.int32)
            calls.append((self.decode_batch, (ids(2), ids(2), 0, table, pool)))
        sizes = {*self.chunk_bounds} if prompt_length is None else set()
        left = (prompt_length or 0) - 1
        while left > 0:
            left -= (size := self.chunk_for(left))
            sizes.add(self._bound_of(size))
        for size in sorted(sizes):
            arguments = ids(1, PAGE), 0, ids(1, 1, dtype=sg.int32), pool
            calls.append((self._prefills[size], arguments))
        return calls

    def plan(self) -> sg.Plan:
        """Of decoding one sequence."""
        function, arguments = self.calls(1)[0]
        return function.plan(*arguments)

    def stamp(self) -> Stamp:
        """It changes with the model's weights and settings, which outdates what is cached."""
        function, arguments = self.calls(1)[0]
        return function._stamp(*arguments)

    def _bound_of(self, size: int) -> int:
        return next(most for most in self.chunk_bounds if size <= most)


def _chunk_bounds(model: Decoder, chunk: int) -> tuple[int, ...]:
    """Hopper's tiles for a long prompt would leave most cores idle on a short one."""
    if not (model.dtype.is_half and get_device(model.device).target.has_wgmma):
        return (chunk,)
    middle = chunk // 4 // PAGE * PAGE
    shorter = (FEW_ROWS, middle) if middle >= LEAST_MIDDLE_CHUNK else (FEW_ROWS,)
    return (*(size for size in shorter if size < chunk), chunk)
