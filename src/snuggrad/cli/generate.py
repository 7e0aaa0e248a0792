"""`snuggrad generate`: text generation with a language model."""

from __future__ import annotations

import contextlib
import enum
import functools
import io
import json
import sys
import time
from typing import Annotated

import typer

import snuggrad as sg
from snuggrad.cli.options import OffloadFolder, UsesHost, offload_from, offloading
from snuggrad.cli.progress import progress_bars
from snuggrad.core.dtypes import as_dtype
from snuggrad.core.errors import InputError
from snuggrad.core.garbage import without_collection
from snuggrad.core.settings import settings
from snuggrad.core.units import format_bytes
from snuggrad.models.checkpoint import Checkpoint
from snuggrad.models.decoder import Decoder
from snuggrad.models.generation import Generator, Sampling, checked_prompt
from snuggrad.runtime.registry import get_device

EXAMPLE_PROMPT = "The meaning of life is"
MAX_PIPED_BYTES = 4 << 20  # about a million tokens


class Precision(enum.StrEnum):
    float32 = enum.auto()
    bfloat16 = enum.auto()
    float16 = enum.auto()


class Quantization(enum.StrEnum):
    int8 = enum.auto()
    int4 = enum.auto()


Revision = Annotated[
    str | None, typer.Option(help="A branch, a tag or a commit of a model on the Hub.")
]


def generate(
    prompt: Annotated[
        str | None,
        typer.Argument(
            help="A message to a chat model, or else a text to continue. With - or with none, "
            "it is read from a pipe.",
            show_default=False,
        ),
    ] = None,
    model: Annotated[
        str, typer.Option(help="A Hugging Face id, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    revision: Revision = None,
    chat: Annotated[
        bool | None, typer.Option(help="Use the chat template. By default, if there is one.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message of the chat.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda[:N], opencl[:N] or reference.")
    ] = None,
    dtype: Annotated[
        Precision | None, typer.Option(help="Of weights and activations; by default the model's.")
    ] = None,
    quantize: Annotated[Quantization | None, typer.Option(help="Pack the weights.")] = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="The most new tokens.")] = 64,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=0, help="Draw from this many tokens; 0 is all.")] = 50,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="And from the likeliest with this probability.")
    ] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the draws repeatable.")] = None,
    tune: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Search for faster kernels.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(help="The most of the device's memory to use, such as 8GB.")
    ] = None,
    uses_host: UsesHost = False,
    folder: OffloadFolder = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Answer a message, or continue a text, with a model of the Llama family or GPT-2."""
    sampling, prompt = Sampling(temperature, top_k, seed, top_p), _prompt_text(prompt)
    with sg.config(tune=settings().tune if tune is None else tune):
        seconds = settings().tune

    @functools.cache
    def generator_of(net: Decoder) -> Generator:
        return Generator(net, seconds, len(ids) + max_tokens)

    def compile_early(net: Decoder) -> None:
        if not seconds:  # a search needs a quiet machine
            generator_of(net).compile(len(ids))

    def text_of(tokens: list[int], is_final: bool = True) -> str:
        said = [token for token in tokens if token not in checkpoint.stop_tokens]
        decode = checkpoint.tokenizer.decode if is_final else checkpoint.tokenizer.settled
        return decode(said) if is_chat else prompt + decode(said, after=ids)

    new: list[int] = []
    times, shown = [], ""
    # Only the model's own jit tunes. A collection after the start-up would stall the second token.
    collector = contextlib.nullcontext() if seconds else without_collection()
    tiers = offloading(offload := offload_from(uses_host, folder), device)
    with sg.config(tune=0), tiers, collector, contextlib.ExitStack() as starting:
        starting.enter_context(progress_bars(f"Starting {model}"))
        chosen, checkpoint = get_device(device), Checkpoint(model, revision)
        if memory is not None:
            sg.memory.set_limit(memory, chosen.name)
        ids, is_chat = _encoded(prompt, checkpoint, chat, system)
        precision = as_dtype(dtype.value) if dtype else None
        net = checkpoint.load(precision, chosen.name, quantize, compile_early)
        generator = generator_of(net)
        for token in generator.generate(ids, max_tokens, sampling):
            times.append(time.perf_counter())
            starting.close()
            new.append(token)
            if token in checkpoint.stop_tokens:
                break
            if not as_json:
                shown = _stream(text_of(new, is_final=False), shown)
    stopped = None
    if not new or new[-1] not in checkpoint.stop_tokens:
        stopped = f"at --max-tokens {max_tokens}, before the end of the text"
        if len(new) < max_tokens:
            stopped = f"the context of {generator.context} tokens is full"
    text = text_of(new)
    speed = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0
    peak = sg.memory.stats(chosen.name).peak_bytes
    if as_json:
        print(
            json.dumps(
                {"text": text, "token_ids": new, "tokens_per_second": speed, "peak_bytes": peak}
            )
        )
        if stopped:
            print(f"stopped: {stopped}", file=sys.stderr)
        return
    _stream(text + "\n", shown)
    with sg.config(tune=0, offload=offload):
        plan = generator.plan()
    summary = {
        "device": f"{chosen.name} ({chosen.target.name})",
        "precision": f"{net.dtype}" + (f", {quantize} weights" if quantize else ""),
        "kernels": f"{len(plan.kernels)} for each token, {sg.counters().compiles} compiled",
        "temporaries": f"{format_bytes(plan.unshared_bytes)} unshared, "
        f"{format_bytes(plan.arena_bytes)} planned",
        "peak memory": format_bytes(peak),
        "speed": f"{speed:.1f} tokens/s",
    }
    if away := plan.host_bytes + plan.disk_bytes:
        fetched = format_bytes(plan.fetched_bytes)
        summary["offloaded"] = f"{format_bytes(away)}; each token fetches {fetched}"
    if stopped:
        summary["stopped"] = stopped
    print(*(f"\n{name:<12} {value}" for name, value in summary.items()), sep="", file=sys.stderr)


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
    prompt: str, checkpoint: Checkpoint, chat: bool | None, system: str | None
) -> tuple[list[int], bool]:
    """The prompt's tokens, and whether they are a conversation."""
    tokenizer, config = checkpoint.tokenizer, checkpoint.config
    if chat is None:
        chat = system is not None or tokenizer.chat_template is not None
    if not chat and system is not None:
        raise InputError("--system is part of a chat, so it cannot go with --no-chat.")
    said = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in said.items() if text is not None]
    ids = tokenizer.encode_chat(messages) if chat else tokenizer.encode(prompt)
    return checked_prompt(ids, config.vocab_size, checkpoint.context), chat


def _stream(text: str, shown: str) -> str:
    """Print what `text` has beyond `shown`."""
    sys.stdout.buffer.write(text[len(shown) :].encode(sys.stdout.encoding, "replace"))
    sys.stdout.flush()
    return text
