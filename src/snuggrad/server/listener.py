"""Starts and stops a server: its socket, uvicorn's thread and the engine's."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import json
import socket
import time
from concurrent import futures
from typing import Any, Self

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from snuggrad.core.background import in_background
from snuggrad.core.errors import DeviceError, InputError, SnuggradError
from snuggrad.models.generation.engine import Engine
from snuggrad.server.engine_thread import EngineThread
from snuggrad.server.errors import ApiError
from snuggrad.server.options import ServerOptions
from snuggrad.server.routes import Routes

STALL_SECONDS = 60.0  # for which a client may leave its reply unread, or send no request
GRACE_SECONDS = 3  # for the last replies to be written
BACKLOG = 2048


def listening_socket(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on port {port} of {host}: {cause}. Choose another --port or --host."
        ) from None


class Server:
    """It serves, on threads of its own, while its `with` block lasts."""

    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self._socket = listening_socket(options.host, options.port)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.is_local = ipaddress.ip_address(host).is_loopback
        self._driver = EngineThread(engine)
        self._routes = Routes(engine, self._driver, options, self.is_local)
        config = uvicorn.Config(
            self._routes.app(),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        self._refusal: ApiError | None = None

    def __enter__(self) -> Self:
        self._driving = in_background(self._driver.run)
        self._serving = in_background(lambda: asyncio.run(self._serve()))
        while not (self._uvicorn.started or self._serving.done()):
            time.sleep(0.01)
        return self

    def wait(self) -> None:
        """Until a thread dies, whose error it raises. Windows gives Ctrl-C only between waits."""
        threads = self._driving, self._serving
        while not futures.wait(threads, 0.2, futures.FIRST_COMPLETED).done:
            pass
        if isinstance(error := self._driving.done() and self._driving.exception(), SnuggradError):
            raise DeviceError(f"The engine failed, so the server has stopped: {error}")
        for thread in threads:
            if thread.done():
                thread.result()

    def __exit__(self, *_: object) -> None:
        self._driver.stop()
        futures.wait([self._driving])
        futures.wait([self._serving])
        self._socket.close()

    async def _serve(self) -> None:
        """The end of the engine's thread, for whatever reason, ends the requests and the server."""

        def on_end(driving: asyncio.Future[None]) -> None:
            error = driving.exception()
            why = f"The engine failed: {error}" if error else "The server is shutting down."
            self._routes.close(ApiError(why, status=500 if error else 503))
            self._uvicorn.should_exit = True

        asyncio.wrap_future(self._driving).add_done_callback(on_end)
        await self._uvicorn.serve([self._socket])


class _Connection(H11Protocol):
    """Drops a client that stalls, which uvicorn would keep for ever."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        with contextlib.suppress(OSError):  # asyncio leaves Nagle's delay on for such a socket
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reading = self._writing = self.loop.call_later(STALL_SECONDS, self._drop_if_silent)

    def on_response_complete(self) -> None:
        self._reading.cancel()
        self._reading = self.loop.call_later(STALL_SECONDS, self._drop_if_silent)
        super().on_response_complete()

    def _drop_if_silent(self) -> None:
        if not self.cycle or self.cycle.response_complete:
            self.transport.abort()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing = self.loop.call_later(STALL_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._writing.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._reading.cancel()
        self._writing.cancel()

    def send_400_response(self, msg: str) -> None:
        """What is not even HTTP gets OpenAI's error form too."""
        if not (self.cycle and self.cycle.response_started and not self.cycle.response_complete):
            body = json.dumps(ApiError(msg).body())
            head = "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close"
            self.transport.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        self.transport.close()
