"""`snuggrad generate`: text generation with a language model."""

from __future__ import annotations

import contextlib
import io
import json
import sys
import time
from typing import Annotated, Any

import typer

import snuggrad as sg
from snuggrad.cli.model_options import ModelOptions, SamplingOptions, with_option_groups
from snuggrad.core.errors import InputError
from snuggrad.core.units import format_bytes
from snuggrad.models.checkpoint import Checkpoint
from snuggrad.models.generation.engine import Engine
from snuggrad.models.generation.request import checked_prompt
from snuggrad.models.generation.sizing import Run
from snuggrad.runtime.registry import get_device

EXAMPLE_PROMPT = "The meaning of life is"
MAX_PIPED_BYTES = 4 << 20  # about a million tokens


@with_option_groups
def generate(
    options: ModelOptions,
    drawing: SamplingOptions,
    prompt: Annotated[
        str | None,
        typer.Argument(
            help="A message to a chat model, or else a text to continue. With - or with none, "
            "it is read from a pipe.",
            show_default=False,
        ),
    ] = None,
    chat: Annotated[
        bool | None, typer.Option(help="Use the chat template. By default, if there is one.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message of the chat.")] = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="The most new tokens.")] = 64,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Answer a message, or continue a text, with a language model."""
    sampling, prompt = drawing.sampling(), _prompt_text(prompt)
    times: list[float] = []
    with options.starting() as start:
        ids, is_chat = _encoded(prompt, start.checkpoint, chat, system, drawing.template_options())
        engine = start.load(
            lambda model: Engine(model, 1, tune=start.tune, runs=[Run(len(ids), max_tokens)]),
            lambda engine: engine.compile(len(ids), sampling),
        )
        request = engine.submit(ids, max_tokens, sampling, is_chat)
        text = unshown = "" if is_chat else prompt
        while not request.is_done:
            engine.step()
            for token in request.take():
                times.append(time.perf_counter())
                start.finish()
                text += token.text
                if not as_json:
                    _show(unshown + token.text)
                    unshown = ""
        if request.error:
            raise request.error
    new, stopped = [token.id for token in request.tokens], None
    if not new or request.tokens[-1].finish_reason == "length":
        stopped = f"at --max-tokens {max_tokens}, before the end of the text"
        if len(new) < max_tokens:
            stopped = f"the context of {engine.context} tokens is full"
    speed = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0
    peak = sg.memory.stats(start.device).peak_bytes
    if as_json:
        print(
            json.dumps(
                {"text": text, "token_ids": new, "tokens_per_second": speed, "peak_bytes": peak}
            )
        )
        if stopped:
            print(f"stopped: {stopped}", file=sys.stderr)
        return
    _show(unshown + "\n")
    summary = _summary(engine, options, peak, speed) | ({"stopped": stopped} if stopped else {})
    print(*(f"\n{name:<12} {value}" for name, value in summary.items()), sep="", file=sys.stderr)


def _summary(engine: Engine, options: ModelOptions, peak: int, speed: float) -> dict[str, str]:
    with sg.config(tune=0, offload=options.offload):
        model, plan = engine.model, engine.programs.plan()
    summary = {
        "device": f"{model.device} ({get_device(model.device).target.name})",
        "precision": model.precision,
        "kernels": f"{len(plan.kernels)} for each token, {sg.counters().compiles} compiled",
        "temporaries": f"{format_bytes(plan.unshared_bytes)} unshared, "
        f"{format_bytes(plan.arena_bytes)} planned",
        "peak memory": format_bytes(peak),
        "speed": f"{speed:.1f} tokens/s",
    }
    if away := plan.host_bytes + plan.disk_bytes:
        fetched = format_bytes(plan.fetched_bytes)
        summary["offloaded"] = f"{format_bytes(away)}; each token fetches {fetched}"
    return summary


def _prompt_text(given: str | None) -> str:
    if given is not None and given != "-":
        return given
    data = b""
    if sys.stdin and (given or not sys.stdin.isatty()):
        with contextlib.suppress(OSError):  # under nohup it is open only for writing
            data = sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if len(data) > MAX_PIPED_BYTES:
        raise InputError(f"The piped prompt is longer than {MAX_PIPED_BYTES >> 20} MiB.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().removesuffix("\n")
    except UnicodeDecodeError:
        raise InputError("The piped prompt is not valid UTF-8.") from None
    if not text and (given or data):
        raise InputError("The piped prompt is empty.")
    return text or EXAMPLE_PROMPT


def _encoded(
    prompt: str,
    checkpoint: Checkpoint,
    chat: bool | None,
    system: str | None,
    options: dict[str, Any],
) -> tuple[list[int], bool]:
    """The prompt's tokens, and whether they are a conversation."""
    tokenizer, config = checkpoint.tokenizer, checkpoint.config
    if chat is None:
        chat = system is not None or tokenizer.chat_template is not None
    if not chat and system is not None:
        raise InputError("--system is part of a chat, so it cannot go with --no-chat.")
    if not chat and options:
        raise InputError("--template-option is for a chat template, which this prompt has none of.")
    said = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in said.items() if text is not None]
    ids = tokenizer.encode_chat(messages, **options) if chat else tokenizer.encode(prompt)
    return checked_prompt(ids, config.vocab_size, checkpoint.context), chat


def _show(text: str) -> None:
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
    sys.stdout.flush()
