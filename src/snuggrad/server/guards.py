"""Decides who may ask, and how much: the API key, web pages, and the size of a request."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request

from snuggrad.server.errors import ApiError, quoted
from snuggrad.server.options import ServerOptions

BODY_SECONDS = 60.0  # for a request's body to arrive
DRAIN_SECONDS = 2.0  # for the body of one that is refused


def check_key(headers: Headers, options: ServerOptions) -> None:
    if options.api_key is None:
        return
    scheme, _, given = headers.get("authorization", "").partition(" ")
    keys = given.strip().encode("latin-1"), options.api_key.encode()
    ours, theirs = (hashlib.sha256(key).digest() for key in keys)  # hides the length too
    if not hmac.compare_digest(ours, theirs) or scheme.lower() != "bearer":
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise ApiError(message, status=401, code="invalid_api_key")


def check_origin(headers: Headers, options: ServerOptions) -> None:
    """Any page that the user visits can make the browser post to this machine."""
    origin = headers.get("origin")
    if origin is not None and not {origin, "*"} & set(options.origins):
        message = f"Web pages of {quoted(origin)} may not call this server. See --allow-origin."
        raise ApiError(message, status=403, code="origin_not_allowed")


def check_host(headers: Headers, options: ServerOptions) -> None:
    """For a server on the loopback: a page can point its own name there (DNS rebinding)."""
    if options.api_key is not None or (host := headers.get("host")) is None:
        return
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name.rpartition(".")[2] != "localhost":
            ipaddress.ip_address(name)
    except ValueError:
        raise ApiError(
            f"Without --api-key, this server answers to localhost, not to {quoted(host)}.",
            status=403,
            code="host_not_allowed",
        ) from None


async def read_body(request: Request, limit: int) -> bytes:
    """It counts the bytes as they come, since a chunked request declares no length."""
    message = f"The request is larger than {limit:,} bytes, the server's --max-request."
    too_large = ApiError(message, status=413, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise ApiError(f"The Content-Encoding {quoted(encoding)} is not supported.", status=415)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        message = f"The request did not arrive within {BODY_SECONDS:g} seconds."
        raise ApiError(message, status=408) from None
    request.state.is_read = True
    return bytes(body)


async def drain(request: Request) -> None:
    """Drops what is left of a body. A client that is cut off as it sends never reads why."""
    if getattr(request.state, "is_read", False) or "expect" in request.headers:
        return
    with contextlib.suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(DRAIN_SECONDS):
            while (await request.receive()).get("more_body"):
                pass
