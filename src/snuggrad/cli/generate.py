"""`snuggrad generate`."""

from __future__ import annotations

import enum
import json
import math
import sys
import time
from typing import Annotated, Any

import typer

import snuggrad as sg
from snuggrad.cli.progress import progress_bars
from snuggrad.core.dtypes import as_dtype
from snuggrad.core.errors import InputError
from snuggrad.core.settings import settings
from snuggrad.core.units import format_bytes
from snuggrad.models.checkpoint import Checkpoint
from snuggrad.models.generation import Generator, Sampling, check_length
from snuggrad.models.hub import read_tokenizer
from snuggrad.runtime.registry import get_device


class Precision(enum.StrEnum):
    float32 = enum.auto()
    bfloat16 = enum.auto()
    float16 = enum.auto()


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue.")] = "The meaning of life is",
    model: Annotated[
        str, typer.Option(help="A Hugging Face id, or a folder.")
    ] = "openai-community/gpt2",
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda[:N], opencl[:N] or reference.")
    ] = None,
    dtype: Annotated[
        Precision, typer.Option(help="Of weights and activations.")
    ] = Precision.float32,
    max_tokens: Annotated[int, typer.Option(min=0, help="The most new tokens.")] = 64,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=0, help="Draw from this many tokens; 0 is all.")] = 50,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the draws repeatable.")] = None,
    tune: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Search for faster kernels.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Continue a text with a GPT-2 model."""
    if not math.isfinite(temperature):
        raise InputError(f"The temperature must be a finite number, not {temperature}.")
    chosen = get_device(device)
    with sg.config(tune=settings().tune if tune is None else tune):
        seconds = settings().tune
    checkpoint, tokenizer = Checkpoint(model), read_tokenizer(model)
    ids = _encoded(prompt, tokenizer, checkpoint)
    with progress_bars(), sg.config(tune=0):  # the budget is for the model's programs alone
        generator = Generator(checkpoint.load(as_dtype(dtype.value), chosen.name), seconds)
        new: list[int] = []
        times, shown = [], ""
        for token in generator.generate(ids, max_tokens, Sampling(temperature, top_k, seed)):
            times.append(time.perf_counter())
            new.append(token)
            if token in checkpoint.stop_tokens:
                break
            if not as_json:
                shown = _stream(prompt + tokenizer.decode(new).rstrip("\ufffd"), shown)
    text = prompt + tokenizer.decode(new)
    speed = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0
    peak = sg.memory.stats(chosen.name).peak_bytes
    if as_json:
        print(
            json.dumps(
                {"text": text, "token_ids": new, "tokens_per_second": speed, "peak_bytes": peak}
            )
        )
        return
    _stream(text + "\n", shown)
    plan = generator.plan()
    summary = {
        "device": f"{chosen.name} ({chosen.target.name}), {dtype.value}",
        "kernels": f"{len(plan.kernels)} for each token, {sg.counters().compiles} compiled",
        "temporaries": f"{format_bytes(plan.unshared_bytes)} unshared, "
        f"{format_bytes(plan.arena_bytes)} planned",
        "peak memory": format_bytes(peak),
        "speed": f"{speed:.1f} tokens/s",
    }
    if len(new) < max_tokens and new[-1] not in checkpoint.stop_tokens:
        summary["stopped"] = f"the context of {generator.context} tokens is full"
    print(*(f"\n{name:<12} {value}" for name, value in summary.items()), sep="", file=sys.stderr)


def _encoded(prompt: str, tokenizer: Any, checkpoint: Checkpoint) -> list[int]:
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise InputError("The prompt is not valid UTF-8.") from None
    ids: list[int] = tokenizer.encode(prompt).ids
    if not ids and checkpoint.start_token is not None:
        ids = [checkpoint.start_token]
    check_length(ids, checkpoint.config.n_positions)
    if max(ids) >= checkpoint.config.vocab_size:
        raise InputError(
            f"The tokenizer gave the id {max(ids)}, which the model's vocabulary lacks."
        )
    return ids


def _stream(text: str, shown: str) -> str:
    """Print what `text` has beyond `shown`."""
    sys.stdout.buffer.write(text[len(shown) :].encode(sys.stdout.encoding, "replace"))
    sys.stdout.flush()
    return text
