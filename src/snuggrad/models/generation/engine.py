"""The scheduler: continuous batching, chunked prefill, and preemption when pages run out."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from snuggrad.core.errors import InputError, OutOfMemoryError, SnuggradError
from snuggrad.core.signals import uninterrupted
from snuggrad.core.units import format_bytes, parse_bytes
from snuggrad.frontend.base.context import ambient
from snuggrad.frontend.base.versions import Version
from snuggrad.frontend.jit.function import Stamp
from snuggrad.models.generation import sizing
from snuggrad.models.generation.launcher import Launcher
from snuggrad.models.generation.pages import BlockTable, Pages
from snuggrad.models.generation.pool import Pool, page_bytes
from snuggrad.models.generation.request import Request, checked_count, checked_prompt
from snuggrad.models.kv_cache import PAGE, pages_for
from snuggrad.models.sampling import Sampler, Sampling, TextStream, Token

if TYPE_CHECKING:
    from snuggrad.models.decoder import Decoder

STEPS_AHEAD = 16  # launched before a token is read, so that a GPU never waits for Python
FIRST_PAGES = 16  # of a pool that grows


class Engine:
    """Serves requests within what was planned. One thread drives it, by calling `step`.

    When pages run out, the youngest request gives its own back and waits, and is later read again.
    """

    def __init__(
        self,
        model: Decoder,
        max_batch: int = 32,
        context: int | None = None,
        memory: int | str | None = None,
        tune: float = 0,
        *,
        runs: Sequence[sizing.Run] = (),
        grows: bool = False,
    ) -> None:
        """It plans, and allocates nothing. The weights need not have their values yet.

        For a server, the pool gets what `memory` leaves, and is allocated at once unless it
        `grows`. Given the `runs` that are to come, it is planned for those and always grows.
        """
        self.model, self.grows = model, grows or bool(runs)
        self.sampler = Sampler(model.vocabulary, model.device, max_batch)
        limit = None if memory is None else parse_bytes(memory)
        reserved = self.sampler.nbytes
        if runs:
            self._wanted_pages = sizing.bounds_for(model, runs, max_batch).pages
            self.programs = sizing.for_runs(model, runs, max_batch, tune, reserved)
        else:
            self.programs = sizing.for_serving(model, context, max_batch, tune, reserved, limit)
        self.context, self.max_batch = self.programs.bounds.context, max_batch
        self.ahead = 1 if sizing.is_host(model) or sizing.offloads(model) else STEPS_AHEAD
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.pages, self._pool = Pages(), Pool(model)
        self._stamp: Stamp = []
        self._glance: object = None  # at the modules' attributes and the settings
        self._launcher = Launcher(self.programs, self.sampler)
        self._news: dict[Request, None] = {}
        self._cancelled: deque[Request] = deque()
        self._is_reserved = self._is_stepping = self._is_checked = False

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def suits(self, runs: Sequence[sizing.Run], batch: int) -> bool:
        """Whether it serves them about as well as one that is planned for them."""
        return (
            max(run.length(self.model) for run in runs) <= self.context
            and batch <= self.max_batch
            and sizing.bounds_for(self.model, runs, batch).pages <= self._wanted_pages
        )

    def compile(self, prompt_length: int | None = None, sampling: Sampling | None = None) -> None:
        """Build the programs that such a request needs, or all. It needs no weights' values."""
        if not self._is_reserved:
            for function, arguments in self.programs.calls(prompt_length):
                function.compile(*arguments)
            self.sampler.compile(sampling)

    def reserve(self) -> None:
        """Compile everything, and allocate the whole pool."""
        if not self._is_reserved:
            self.compile()
            self._grow_to(self.programs.bounds.pages)
            self._is_reserved = True

    def summary(self) -> dict[str, str]:
        bounds = self.programs.bounds
        pool = format_bytes(bounds.pages * page_bytes(self.model))
        return {
            "context": f"{bounds.context:,} tokens",
            "KV cache": f"{pool}, for {bounds.pages * PAGE:,} tokens in pages of {PAGE}",
            "batch": f"up to {bounds.batch} sequences",
            "prefill": f"chunks of {bounds.chunk} tokens",
        }

    def submit(
        self,
        prompt: Any,
        max_tokens: int,
        sampling: Sampling,
        is_chat: bool = False,
        has_text: bool = True,
    ) -> Request:
        """The reply to a chat is a text of its own, and any other continues that of `prompt`."""
        model, ids = self.model, checked_prompt(prompt, self.model.vocabulary, self.context)
        count = min(checked_count(max_tokens), self.context + 1 - len(ids))
        draws = self.sampler.start(sampling, ids, model.tokenizer, model.stop_tokens)
        tokenizer = model.tokenizer if has_text or sampling.stop else None
        text = TextStream(tokenizer, () if is_chat else ids, sampling.stop, model.stop_tokens)
        request = Request(ids, count, draws, text, is_done=not count)
        if count:
            self.waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        self.cancel_later([request])
        self.settle()

    def cancel_later(self, requests: Sequence[Request]) -> None:
        """Any thread may call it. It takes effect at the next `step` or `settle`."""
        self._cancelled.extend(requests)

    def settle(self) -> None:
        """Ends the cancelled requests. An idle pool that grows gives its memory up if need be."""
        if not self._is_stepping and (self._cancelled or self.is_idle):
            uninterrupted(self._settle)

    def _settle(self) -> None:
        while self._cancelled:
            self._finish(self._cancelled.popleft())
        if self.grows and self.is_idle:
            self._pool.park()

    def step(self) -> list[Request]:
        """At most one chunk's worth of prefill, and then decoding. Gives those that have news.

        An error ends the running requests. It is raised too, unless it is one of our own.
        """
        self.settle()
        try:
            self._news, self._is_stepping = {}, True
            if not self.is_idle:
                self._prepare()
                self._prefill()
                self._decode()
        except SnuggradError as error:
            self._abandon(error)
        except BaseException as error:
            self._abandon(InputError(f"Generation was cut short by {type(error).__name__}."))
            raise
        finally:
            self._is_stepping = False
            self.settle()
        return list(self._news)

    def _prepare(self) -> None:
        if not self.grows:
            self.reserve()
        if not self._pool.reclaim():
            self._drop_pool()
        self._is_checked = False
        if (glance := (Version.current, ambient())) != self._glance:
            self._check_model()
            self._glance = glance

    def _check_model(self) -> None:
        """Before a page is looked for or published. It is too slow to do for every token."""
        if not self._is_checked and (stamp := self.programs.stamp()) != self._stamp:
            self.pages.forget()
            self._stamp = stamp
        self._is_checked = True

    def _prefill(self) -> None:
        budget = self.programs.bounds.chunk
        while budget > 0 and (request := self._next_to_read()):
            table = request.table
            count = min(self.programs.chunk_for(request.unread), request.unread)
            end = table.length + count
            ids, pages = request.ids[table.length : end], table.pages[: pages_for(end)]
            self.programs.prefill(ids, pages, self._pool.tensor, len(request.ids) - 1)
            table.length, budget = end, budget - pages_for(count) * PAGE
            self._check_model()
            self.pages.publish(table, request.ids)

    def _next_to_read(self) -> Request | None:
        """Prompts are read one after the other, so that each finds what it shares with the last."""
        while not (self.running and self.running[-1].unread):
            if not (self.waiting and len(self.running) < self.max_batch and self._admit()):
                return None
        return self.running[-1]

    def _admit(self) -> bool:
        self._check_model()
        request, length = self.waiting[0], len(self.waiting[0].ids)
        salt = b"long" if length > (self.model.longrope_switch or length) else b""
        table = self.pages.longest_prefix(request.ids, length - 1, salt)
        # With room for the next steps of all, it is not preempted at once.
        planned = length + min(self.ahead, request.remaining - 1)
        if not self._has_room(self.pages.needed(table, planned) + len(self.running)):
            if self.running:
                return False
            self._drop_pool()  # a larger one did not fit beside it
            self._grow_to(pages_for(length + request.remaining - 1))
            table = self.pages.longest_prefix(request.ids, length - 1, salt)
        request.table = table
        self.running.append(self.waiting.popleft())
        self.pages.claim(table)
        self.pages.extend(table, length)
        if not request.tokens:
            request.cached_tokens = table.length
        return True

    def _has_room(self, count: int) -> bool:
        """For so many more pages. If cached ones do not suffice, the pool grows if it may."""
        least, most = self.pages.used + count, self.programs.bounds.pages
        if self.pages.count < least <= most:
            doubled = max(1 << (least - 1).bit_length(), FIRST_PAGES)
            with contextlib.suppress(OutOfMemoryError):
                self._grow_to(most if sizing.offloads(self.model) else min(doubled, most))
        return least <= self.pages.count

    def _decode(self) -> None:
        batch = [request for request in self.running if not request.unread]
        steps = self._steps_for(batch)
        for request in batch:
            while request in self.running and not self._extend(request, steps):
                self._preempt(self.running[-1])
        if not (batch := [request for request in batch if request in self.running]):
            return
        choices = self._launcher.launch(batch, steps, self._pool.tensor)
        if any(request.table.length % PAGE + steps >= PAGE for request in batch):
            self._check_model()  # while the device is busy
        for choice in choices:
            for request, token in zip(batch, choice.read(), strict=True):
                if not request.is_done:
                    self._deliver(request, token)

    def _deliver(self, request: Request, token: Token | SnuggradError) -> None:
        self._news[request] = None
        if isinstance(token, SnuggradError):
            self._finish(request, token)
            return
        is_last = request.add(token)
        if not request.table.length % PAGE:
            self.pages.publish(request.table, request.ids)
        if is_last:
            self._finish(request)
        elif request.table.length == self.model.longrope_switch:  # so it is read again
            self._preempt(request)

    def _steps_for(self, batch: list[Request]) -> int:
        """Running ahead must not delay a first token, or the rest of a prompt."""
        if len(batch) < len(self.running) or any(x.draws.needs_host or not x.tokens for x in batch):
            return 1
        limits = [(self.model.longrope_switch or 0) - request.table.length for request in batch]
        return min([self.ahead, *(x.remaining for x in batch), *(x for x in limits if x > 0)])

    def _extend(self, request: Request, steps: int) -> bool:
        table = request.table
        missing = pages_for(length := table.length + steps) - len(table.pages)
        if has_room := missing <= 0 or self._has_room(missing):
            self.pages.extend(table, length)
        return has_room

    def _preempt(self, request: Request) -> None:
        self._leave(request)
        self.waiting.appendleft(request)

    def _finish(self, request: Request, error: SnuggradError | None = None) -> None:
        if request in self.running:
            self._leave(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        request.error, request.is_done = request.error or error, True

    def _leave(self, request: Request) -> None:
        self.running.remove(request)
        self._launcher.forget()
        self.pages.release(request.table)
        self.sampler.release(request.draws)
        request.table = BlockTable(b"")

    def _abandon(self, error: SnuggradError) -> None:
        """With none running, the error is that of the first that waits."""
        failed, self.running = self.running, []
        self._launcher.forget()
        if not failed and self.waiting:
            failed = [self.waiting.popleft()]
        for request in failed:
            self.sampler.release(request.draws)
            request.error, request.is_done, self._news[request] = error, True, None
        self.pages.release_all()

    def _grow_to(self, count: int) -> None:
        self._pool.grow_to(count)
        self.pages.grow_to(count)

    def _drop_pool(self) -> None:
        self.pages = Pages()
        self._pool.drop()
