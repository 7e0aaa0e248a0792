"""`snuggrad serve`: a language model behind OpenAI's HTTP API."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

import snuggrad as sg
from snuggrad.cli.model_options import Context, ModelOptions, SamplingOptions, with_option_groups
from snuggrad.core.errors import InputError
from snuggrad.core.units import format_bytes, parse_bytes
from snuggrad.models.generation.engine import Engine
from snuggrad.models.sampling import Sampling
from snuggrad.models.tokenizer import Tokenizer
from snuggrad.runtime.registry import get_device
from snuggrad.server.options import ServerOptions

if TYPE_CHECKING:
    from snuggrad.server.listener import Server

KEY_VARIABLE = "SNUGGRAD_API_KEY"
OPENAI_SAMPLING = SamplingOptions(temperature=1.0, top_k=0)


@with_option_groups
def serve(
    options: ModelOptions,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    name: Annotated[
        str | None, typer.Option(help="The model's name in the API. By default, --model.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(help=f"Clients must send it. Or set {KEY_VARIABLE}.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Web pages from there may call it. Repeatable."),
    ] = None,
    context: Context = None,
    max_batch: Annotated[
        int, typer.Option(min=1, max=1024, help="The most sequences that run together.")
    ] = 32,
    queue: Annotated[
        int, typer.Option(min=0, help="So many more may wait. Any others get a 429.")
    ] = ServerOptions.queue,
    max_request: Annotated[str, typer.Option(help="The largest body of a request.")] = "4MB",
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most new tokens, unless a request says.")
    ] = None,
    drawing: SamplingOptions = OPENAI_SAMPLING,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the address and the plan as one JSON object.")
    ] = False,
) -> None:
    """Serve a language model with OpenAI's API. The sampling options are a request's defaults."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise InputError("The server needs `pip install 'snuggrad[serve]'`.")
    from snuggrad.server.listener import Server, listening_socket

    serving = ServerOptions(
        name or options.model,
        host,
        port,
        queue,
        parse_bytes(max_request),
        _checked_key(os.environ.get(KEY_VARIABLE) if api_key is None else api_key),
        tuple(origin.removesuffix("/") for origin in allow_origin or ()),
        max_tokens,
        drawing.values(),
        drawing.template_options(),
    )
    sampling = Sampling(**serving.sampling)  # a request may bring the temperature for the rest
    listening_socket(host, port).close()  # a port that is taken fails before the long wait
    with options.starting() as start:
        _try_tokenizer(start.checkpoint.tokenizer, serving)
        engine = start.load(
            lambda model: Engine(model, max_batch, context, options.memory, start.tune),
            Engine.compile,
        )
        engine.submit([0], 0, sampling)  # so that a bad schema fails now
        with contextlib.suppress(InputError):  # or the first schema would wait for its index
            engine.submit([0], 0, Sampling(json_schema={"type": "object"}))
        engine.reserve()
        start.finish()
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with contextlib.suppress(KeyboardInterrupt), Server(engine, serving) as server:
                _announce(server, engine, serving, as_json)
                server.wait()
        finally:
            signal.signal(signal.SIGTERM, previous)


def _checked_key(key: str | None) -> str | None:
    """An empty one, as from a variable that was never set, must not leave the server open."""
    if key is not None and not (key.isascii() and key.isprintable() and key.split() == [key]):
        raise InputError("The API key must be one or more ASCII characters, with no spaces.")
    return key


def _try_tokenizer(tokenizer: Tokenizer, serving: ServerOptions) -> None:
    """Its files are read now, and a bad template option fails once and not for each request."""
    tokenizer.encode("Hello")
    if serving.template_options:
        tokenizer.encode_chat([{"role": "user", "content": "Hello"}], **serving.template_options)


def _announce(server: Server, engine: Engine, serving: ServerOptions, as_json: bool) -> None:
    model, memory = engine.model, sg.memory.stats(engine.model.device)
    plan = {
        "model": serving.name,
        "device": f"{model.device} ({get_device(model.device).target.name}), {model.dtype}",
        "memory": f"{format_bytes(memory.used_bytes)} allocated, "
        f"within a limit of {format_bytes(memory.limit_bytes)}",
        **engine.summary(),
        "queue": f"{serving.queue} more sequences may wait",
    }
    if as_json:
        print(json.dumps({"url": f"{server.url}/v1"} | plan), flush=True)
    else:
        print(*(f"{name:<12} {value}" for name, value in plan.items()), sep="\n", file=sys.stderr)
        print(f"Serving on {server.url}/v1", flush=True)
    if not (server.is_local or serving.api_key):
        print("Anyone who can reach this address can use it. See --api-key.", file=sys.stderr)
