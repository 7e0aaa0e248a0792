"""The one thread that drives the engine, and the tickets by which the event loop talks to it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue

from snuggrad.core.errors import DeviceError, InputError
from snuggrad.models.generation.engine import Engine
from snuggrad.models.generation.request import Request
from snuggrad.models.sampling import Sampling, Token
from snuggrad.server.errors import ApiError

_log = logging.getLogger("snuggrad.server")


@dataclass(frozen=True)
class Order:
    """One sequence to generate."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    is_chat: bool


@dataclass(frozen=True)
class News:
    index: int  # of the order
    tokens: list[Token]
    is_done: bool
    cached_tokens: int


class Ticket:
    """The sequences of one HTTP request. Only the event loop calls its methods."""

    def __init__(self, orders: Sequence[Order]) -> None:
        self.orders, self.loop = orders, asyncio.get_running_loop()
        self._news: list[News] = []
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()

    async def take(self) -> list[News]:
        """All since the last call. The first call may give none: the engine has accepted it."""
        await self._has_news.wait()
        self._has_news.clear()
        if self._error:
            raise self._error
        news, self._news = self._news, []
        return news

    def put(self, news: News | ApiError | None) -> None:
        if isinstance(news, News):
            self._news.append(news)
        elif news:
            self._error = self._error or news
        self._has_news.set()


Post = list[tuple[Ticket, News | ApiError | None]]


class EngineThread:
    """It never waits for a client, so a slow one neither holds pages nor delays the others."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._requests: dict[Ticket, list[Request]] = {}
        self._owners: dict[Request, tuple[Ticket, int]] = {}
        self._post: Post = []
        self._is_stopping = False
        self.load = self._load()  # as of the last step

    def submit(self, ticket: Ticket) -> None:
        self._commands.put(functools.partial(self._submit, ticket))

    def cancel(self, ticket: Ticket) -> None:
        self._commands.put(functools.partial(self._cancel, ticket))

    def stop(self) -> None:
        self._is_stopping = True
        self._commands.put(lambda: None)

    def run(self) -> None:
        """Until `stop`. An error of the engine itself ends it, since its state is then unknown."""
        try:
            while not self._is_stopping:
                self._turn()
        finally:
            for ticket in list(self._requests):
                self._cancel(ticket)

    def _turn(self) -> None:
        if self._engine.is_idle:
            self._commands.get()()
        for _ in range(self._commands.qsize()):
            self._commands.get()()
        self._deliver()
        if not self._engine.is_idle:
            for request in self._engine.step():
                self._report(request)
            self._deliver()

    def _submit(self, ticket: Ticket) -> None:
        self._requests[ticket] = requests = []
        try:
            for index, x in enumerate(ticket.orders):
                requests.append(self._engine.submit(x.prompt, x.max_tokens, x.sampling, x.is_chat))
                self._owners[requests[-1]] = ticket, index
        except InputError as error:
            self._fail(ticket, ApiError(str(error)))
        except Exception as error:
            _log.exception("A request could not be submitted.")
            self._fail(ticket, ApiError(f"The request failed: {error!r}", status=500))
        else:
            self._post.append((ticket, None))
            for request in requests:
                if request.is_done:  # it asks for no tokens
                    self._report(request)

    def _report(self, request: Request) -> None:
        if request not in self._owners:  # another sequence of its ticket has failed
            return
        ticket, index = self._owners[request]
        if isinstance(request.error, DeviceError):  # every later request would fail too
            raise request.error
        if request.error:
            _log.error("A request failed: %s", request.error)
            self._fail(ticket, ApiError(str(request.error), status=500))
        else:
            news = News(index, request.take(), request.is_done, request.cached_tokens)
            self._post.append((ticket, news))

    def _fail(self, ticket: Ticket, error: ApiError) -> None:
        self._post.append((ticket, error))
        self._cancel(ticket)

    def _cancel(self, ticket: Ticket) -> None:
        for request in self._requests.pop(ticket, ()):
            del self._owners[request]
            if not request.is_done:
                self._engine.cancel(request)

    def _deliver(self) -> None:
        """The event loop is woken once for a step, however many sequences it served."""
        self.load = self._load()
        post, self._post = self._post, []
        if post:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                post[0][0].loop.call_soon_threadsafe(_hand_out, post)

    def _load(self) -> dict[str, int]:
        engine = self._engine
        return {
            "running": len(engine.running),
            "waiting": len(engine.waiting),
            "used_pages": engine.pages.used,
            "pages": engine.pages.count,
        }


def _hand_out(post: Post) -> None:
    for ticket, news in post:
        ticket.put(news)
