"""`snuggrad chat`: a conversation in the terminal."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import io
import json
import re
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer

from snuggrad.cli.model_options import Context, ModelOptions, SamplingOptions, with_option_groups
from snuggrad.core.errors import InputError, SnuggradError
from snuggrad.models.generation.engine import Engine
from snuggrad.models.generation.request import Request
from snuggrad.models.sampling import Sampling
from snuggrad.models.tokenizer import Tokenizer

MAX_LINE = 4 << 20  # characters; about a million tokens
HELP = """\
/clear  Start a new conversation
/retry  Send the last message again
/quit   Leave, as does the end of the input
Ctrl-C stops a reply."""
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline


@with_option_groups
def chat(
    options: ModelOptions,
    drawing: SamplingOptions,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    context: Context = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens of a reply.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object for each reply.")
    ] = False,
) -> None:
    """Talk with a language model. Each line is a message, and /help lists the commands."""
    sampling, template = drawing.sampling(), drawing.template_options()
    opening = [] if system is None else [{"role": "system", "content": system}]
    with options.starting() as start:
        tokenizer = start.checkpoint.tokenizer
        tokenizer.encode_chat([*opening, {"role": "user", "content": "Hello"}], **template)
        engine = start.load(
            lambda model: Engine(model, 1, context, options.memory, start.tune, grows=True),
            lambda engine: engine.compile(sampling=sampling),
        )
        engine.submit([0], 0, sampling)  # so that a bad schema fails now
        start.finish()
        talk = Conversation(engine, tokenizer, sampling, template, opening, max_tokens, as_json)
        is_typed = bool(sys.stdin) and sys.stdin.isatty()
        failures = talk.run(_typed_lines() if is_typed else _piped_lines())
    if failures and not is_typed:
        raise InputError(f"{failures} of the piped lines got no answer.")


@dataclass
class Conversation:
    """Each turn submits all of it, and the engine finds the earlier turns in its prefix cache."""

    engine: Engine
    tokenizer: Tokenizer
    sampling: Sampling
    template_options: dict[str, Any]
    opening: list[dict[str, str]]
    max_tokens: int | None
    as_json: bool
    turns: list[dict[str, str]] = field(default_factory=list)
    last_message: str | None = None
    is_answered: bool = False  # whether `turns` ends with that message and its reply

    def run(self, lines: Iterator[str]) -> int:
        """Gives the number of lines that failed. A failure changes nothing of the conversation."""
        failures = 0
        for line in lines:
            try:
                match line.strip():
                    case "":
                        pass
                    case "/quit" | "/exit":
                        break
                    case "/help":
                        _note(HELP)
                    case "/clear":
                        self.turns, self.is_answered = [], False
                        _note("The conversation is cleared.")
                    case "/retry":
                        self._retry()
                    case word if re.fullmatch("/[a-z]+", word):
                        raise InputError(f"There is no command {word}.\n{HELP}")
                    case _:
                        self.last_message, self.is_answered = line, False
                        self._answer(self.turns, line)
            except SnuggradError as error:
                _note(str(error))
                failures += 1
        return failures

    def _retry(self) -> None:
        if self.last_message is None:
            raise InputError("There is no message to send again.")
        if (seed := self.sampling.seed) is not None:  # or the reply would be the same
            self.sampling = dataclasses.replace(self.sampling, seed=seed + 1)
        self._answer(self.turns[:-2] if self.is_answered else self.turns, self.last_message)

    def _answer(self, earlier: list[dict[str, str]], message: str) -> None:
        turns, context = [*earlier, {"role": "user", "content": message}], self.engine.context
        with _interrupts() as interrupts:
            ids = self.tokenizer.encode_chat(self.opening + turns, **self.template_options)
            if len(ids) > context:
                remedy = "/clear and then /retry sends it alone" if earlier else "Shorten it"
                raise InputError(
                    f"The context is full: with this message the conversation has {len(ids):,} "
                    f"tokens, of at most {context:,}. It was not sent, and nothing is dropped. "
                    f"{remedy}."
                )
            request = self.engine.submit(ids, self.max_tokens or context, self.sampling, True)
            while not (request.is_done or interrupts):
                self.engine.step()
                self._show("".join(token.text for token in request.take()))
            self.engine.cancel(request)
            self._show("\n")
        if request.error:
            raise request.error
        if request.tokens:
            reply = "".join(token.text for token in request.tokens)
            self.turns, self.is_answered = [*turns, {"role": "assistant", "content": reply}], True
        self._conclude(request)

    def _show(self, text: str) -> None:
        if not self.as_json:
            sys.stdout.buffer.write(harmless(text).encode(sys.stdout.encoding, "replace"))
            sys.stdout.flush()

    def _conclude(self, request: Request) -> None:
        tokens = request.tokens
        reason = (tokens[-1].finish_reason if tokens else None) or "interrupted"
        if self.as_json:
            result = {
                "text": "".join(token.text for token in tokens),
                "token_ids": [token.id for token in tokens],
                "finish_reason": reason,
                "prompt_tokens": len(request.prompt),
                "cached_tokens": request.cached_tokens,
            }
            print(json.dumps(result), flush=True)
        if reason == "interrupted":
            _note("The reply was stopped." if tokens else "Stopped. /retry sends it again.")
        elif reason == "length" and len(tokens) == self.max_tokens:
            _note(f"The reply was cut at --max-tokens {self.max_tokens}.")
        elif reason == "length":
            full = f"The context of {self.engine.context:,} tokens is full"
            _note(f"{full}, so the reply was cut. /clear starts a new conversation.")


def harmless(text: str) -> str:
    """Control characters are spelled out, since they could move the cursor or set the clipboard."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def _note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _interrupts() -> Iterator[list[int]]:
    """Collects each Ctrl-C, so that a reply ends between two steps and the cache stays whole."""
    received: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        signal.signal(signal.SIGINT, previous)


def _typed_lines() -> Iterator[str]:
    if is_on_screen := sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and a history
    _note("Type a message, or /help.")
    while True:
        try:
            if not is_on_screen:
                print("\n> ", end="", file=sys.stderr, flush=True)
            yield input("\n> " if is_on_screen else "")
        except KeyboardInterrupt:
            _note("\n/quit leaves.")
        except UnicodeDecodeError:
            _note(f"That line is not valid {sys.stdin.encoding}.")
        except EOFError:
            _note("")
            return


def _piped_lines() -> Iterator[str]:
    """A line that is not UTF-8 keeps its bytes as surrogates, which the tokenizer refuses."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    with contextlib.suppress(OSError):  # under nohup it is open only for writing
        while sys.stdin and (line := sys.stdin.readline(MAX_LINE + 1)):
            if len(line) > MAX_LINE:
                raise InputError(f"A piped line is longer than {MAX_LINE:,} characters.")
            yield line.removesuffix("\n")
