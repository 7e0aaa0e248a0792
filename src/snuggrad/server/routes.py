"""The routes, and the life of a request from its first byte to its last."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from snuggrad.models.generation.engine import Engine
from snuggrad.server import guards
from snuggrad.server.engine_thread import EngineThread, Ticket
from snuggrad.server.errors import ApiError, quoted
from snuggrad.server.options import ServerOptions
from snuggrad.server.parameters import Job, Reader
from snuggrad.server.replies import Reply

READERS = 2  # threads that parse and tokenise; each may take a hundred times a request's size
PIECE = 1 << 16  # bytes written at once, so that a slow reader is not taken for a stalled one
_log = logging.getLogger("snuggrad.server")


class Routes:
    def __init__(
        self, engine: Engine, driver: EngineThread, options: ServerOptions, is_local: bool
    ) -> None:
        self._model, self._driver = engine.model, driver
        self._options, self._is_local = options, is_local
        self._capacity = engine.max_batch + options.queue
        self._reader = Reader(engine.model, engine.sampler, engine.context, self._capacity, options)
        self._readers = ThreadPoolExecutor(READERS, "snuggrad-reader")
        self._card = {"id": options.name, "object": "model", "created": int(time.time())}
        self._card |= {"owned_by": "snuggrad", "max_model_len": engine.context}
        self._held = 0  # sequences, from the first byte of their request to the last of the reply
        self._tickets: set[Ticket] = set()
        self._closed: ApiError | None = None

    def app(self) -> ASGIApp:
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/v1/completions", self._generating(self._reader.completion), methods=["POST"]),
            Route("/v1/chat/completions", self._generating(self._reader.chat), methods=["POST"]),
        ]
        handlers = {ApiError: _refuse, HTTPException: _refuse}
        routed = Starlette(routes=routes, exception_handlers=handlers)  # type: ignore[arg-type]
        routed.router.redirect_slashes = False

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope, receive)
            try:
                guards.check_origin(request.headers, self._options)
                if self._is_local:
                    guards.check_host(request.headers, self._options)
                if scope["path"] != "/health":
                    guards.check_key(request.headers, self._options)
            except ApiError as error:
                await (await _refuse(request, error))(scope, receive, send)
            else:
                await routed(scope, receive, send)

        if not (origins := self._options.origins):
            return guarded
        return CORSMiddleware(guarded, origins, ["GET", "POST"], allow_headers=["*"])

    def close(self, why: ApiError) -> None:
        """The engine's thread has ended, so every request gets this error."""
        self._closed = why
        for ticket in self._tickets:
            ticket.put(why)
        self._readers.shutdown(wait=False)

    def _check_open(self) -> None:
        if self._closed:
            raise ApiError(self._closed.message, status=503)

    async def _health(self, request: Request) -> Response:
        self._check_open()
        return _json({"status": "ok", "held": self._held} | self._driver.load)

    async def _models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def _one_model(self, request: Request) -> Response:
        self._reader.check_name(request.path_params["name"])
        return _json(self._card)

    def _generating(self, read: Callable[[bytes], Job]) -> Callable[[Request], Awaitable[Any]]:
        async def endpoint(request: Request) -> ASGIApp:
            return lambda scope, receive, send: self._generate(request, read, send)

        return endpoint

    async def _generate(self, request: Request, read: Callable[[bytes], Job], send: Send) -> None:
        with contextlib.suppress(ClientDisconnect), _as_api_error(), self._holding(1):
            data = await guards.read_body(request, self._options.max_request)
            await _unless_it_leaves(request, self._answer(data, read, send))

    async def _answer(self, data: bytes, read: Callable[[bytes], Job], send: Send) -> None:
        self._check_open()
        job = await asyncio.get_running_loop().run_in_executor(self._readers, read, data)
        reply = Reply(job, self._options.name, self._model)
        with self._holding(len(job.orders) - 1), self._submitted(job) as ticket:
            await (_stream if job.streams else _send_whole)(ticket, reply, send)

    @contextlib.contextmanager
    def _holding(self, count: int) -> Iterator[None]:
        if self._held + count > self._capacity:
            raise ApiError(
                f"The server is full: it holds {self._capacity} sequences, of which "
                f"{self._options.queue} are its --queue. Try again shortly.",
                status=429,
                code="rate_limit_exceeded",
            )
        self._held += count
        try:
            yield
        finally:
            self._held -= count

    @contextlib.contextmanager
    def _submitted(self, job: Job) -> Iterator[Ticket]:
        self._check_open()
        self._tickets.add(ticket := Ticket(job.orders))
        self._driver.submit(ticket)
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)
            self._driver.cancel(ticket)


async def _unless_it_leaves(request: Request, work: Coroutine[Any, Any, None]) -> None:
    """Cancels `work` if the client goes away. After the body, that is all there is to receive."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
    await asyncio.wait([working])
    if not working.cancelled():
        working.result()


async def _send_whole(ticket: Ticket, reply: Reply, send: Send) -> None:
    news = await ticket.take()
    left = len(ticket.orders) - sum(x.is_done for x in news)
    while left:
        news += (more := await ticket.take())
        left -= sum(x.is_done for x in more)
    body = await asyncio.to_thread(lambda: json.dumps(reply.whole(news)).encode())
    await _start(send, {"content-type": "application/json", "content-length": str(len(body))})
    await _write(send, body, is_last=True)


async def _stream(ticket: Ticket, reply: Reply, send: Send) -> None:
    """Server-sent events. The status waits until the engine has accepted the request."""
    news = await ticket.take()
    headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
    await _start(send, headers | {"x-accel-buffering": "no"})
    try:
        with _as_api_error():
            await _write(send, _events(reply.first_chunks()))
            while True:
                for one in news:
                    await _write(send, _events(reply.chunks(one)))
                if reply.is_done:
                    break
                news = await ticket.take()
            end = _events(reply.last_chunks()) + b"data: [DONE]\n\n"
    except ApiError as error:
        end = _events([error.body()])
    await _write(send, end, is_last=True)


def _events(chunks: list[dict[str, Any]]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


async def _start(send: Send, headers: dict[str, str]) -> None:
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


async def _write(send: Send, data: bytes, is_last: bool = False) -> None:
    for start in range(0, len(data), PIECE):
        piece, has_more = data[start : start + PIECE], not is_last or start + PIECE < len(data)
        await send({"type": "http.response.body", "body": piece, "more_body": has_more})


@contextlib.contextmanager
def _as_api_error() -> Iterator[None]:
    """A bug is logged, and fails its own request only."""
    try:
        yield
    except (ApiError, ClientDisconnect):
        raise
    except Exception as error:
        _log.exception("A request failed.")
        raise ApiError(f"The request failed: {error!r}", status=500) from None


async def _refuse(request: Request, error: ApiError | HTTPException) -> Response:
    await guards.drain(request)
    if isinstance(error, ApiError):
        return _json(error.body(), error.status, error.headers())
    message = f"{error.detail}: {request.method} {quoted(request.scope['path'])}."
    if error.status_code == 404:
        message += " The routes are /v1/chat/completions, /v1/completions, /v1/models and /health."
    return _json(ApiError(message).body(), error.status_code, dict(error.headers or {}))


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a message may quote a lone surrogate, which UTF-8 cannot hold."""
    return Response(json.dumps(value), status, headers, "application/json")
