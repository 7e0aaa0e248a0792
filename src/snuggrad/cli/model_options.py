"""The options that `generate`, `chat` and `serve` share, and the one way they start a model."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import json
import sys
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import snuggrad as sg
from snuggrad.cli.options import OffloadFolder, UsesHost, offload_from, offloading
from snuggrad.cli.progress import progress_bars
from snuggrad.core.dtypes import as_dtype
from snuggrad.core.errors import InputError
from snuggrad.core.garbage import promote_all, without_collection
from snuggrad.core.settings import settings
from snuggrad.core.tiers import Offload
from snuggrad.models import hub
from snuggrad.models.checkpoint import Checkpoint
from snuggrad.models.decoder import Decoder
from snuggrad.models.sampling import Sampling
from snuggrad.models.tokenizer import checked_template_options
from snuggrad.runtime.registry import get_device

T = TypeVar("T")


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
Context = Annotated[
    int | None,
    typer.Option(min=1, help="The most tokens of a sequence. By default, as many as fit."),
]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each parameter that is a dataclass, as options of their own.

    The parameter's default, if it has one, gives the defaults of those options.
    """
    hints = typing.get_type_hints(command, include_extras=True)
    groups = {name: kind for name, kind in hints.items() if dataclasses.is_dataclass(kind)}
    flat = []

    def declare(name: str, hint: Any, default: Any) -> None:
        kind = inspect.Parameter.KEYWORD_ONLY
        flat.append(inspect.Parameter(name, kind, default=default, annotation=hint))

    for name, parameter in inspect.signature(command).parameters.items():
        if name not in groups:
            declare(name, hints[name], parameter.default)
            continue
        defaults = hints[name]() if parameter.default is parameter.empty else parameter.default
        for field, hint in typing.get_type_hints(hints[name], include_extras=True).items():
            declare(field, hint, getattr(defaults, field))

    @functools.wraps(command)
    def grouped(**values: Any) -> None:
        made = {
            name: hints[name](**{x.name: values.pop(x.name) for x in dataclasses.fields(kind)})
            for name, kind in groups.items()
        }
        command(**values, **made)

    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return grouped


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[str, typer.Option(help="A Hugging Face id, a folder or a GGUF file.")] = (
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    revision: Revision = None
    device: Annotated[str | None, typer.Option(help="cpu, cuda[:N], opencl[:N] or reference.")] = (
        None
    )
    dtype: Annotated[
        Precision | None, typer.Option(help="Of weights and activations; by default the model's.")
    ] = None
    quantize: Annotated[Quantization | None, typer.Option(help="Pack the weights.")] = None
    tune: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Search for faster kernels.")
    ] = None
    memory: Annotated[
        str | None, typer.Option(help="The most of the device's memory to use, such as 8GB.")
    ] = None
    uses_host: UsesHost = False
    folder: OffloadFolder = None

    @property
    def offload(self) -> Offload:
        return offload_from(self.uses_host, self.folder)

    @contextlib.contextmanager
    def starting(self) -> Iterator[Start]:
        """Puts the options in force, and opens the checkpoint. Run the model inside the block."""
        with sg.config(tune=settings().tune if self.tune is None else self.tune):
            seconds = settings().tune
        tiers = offloading(self.offload, self.device)
        with sg.config(tune=0), tiers, contextlib.ExitStack() as phase:  # only the engine tunes
            if not seconds:
                phase.enter_context(without_collection())
                phase.callback(promote_all)
            phase.enter_context(progress_bars(f"Starting {self.model}"))
            device, checkpoint = get_device(self.device).name, Checkpoint(self.model, self.revision)
            if self.memory is not None:
                sg.memory.set_limit(self.memory, device)
            yield Start(self, checkpoint, device, seconds, phase.close)


@dataclass(frozen=True)
class Start:
    """A model whose weights are not read yet, so that bad input can still be refused quickly."""

    options: ModelOptions
    checkpoint: Checkpoint
    device: str
    tune: float  # seconds
    finish: Callable[[], None]  # takes the progress bars away, and resumes Python's collector

    def load(self, engine_for: Callable[[Decoder], T], compile: Callable[[T], object]) -> T:
        """Reads the weights. The engine is made once, and compiled while they download and load."""
        engine_of = functools.cache(engine_for)

        def meanwhile(model: Decoder) -> None:
            if not self.tune:  # a search needs a quiet machine
                compile(engine_of(model))

        dtype = as_dtype(self.options.dtype.value) if self.options.dtype else None
        return engine_of(self.checkpoint.load(dtype, self.device, self.options.quantize, meanwhile))


@dataclass(frozen=True)
class SamplingOptions:
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.8
    top_k: Annotated[int, typer.Option(min=0, help="Draw from this many tokens; 0 is all.")] = 50
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="And from the likeliest with this probability.")
    ] = 1.0
    min_p: Annotated[
        float,
        typer.Option(min=0, max=1, help="And from those with this share of the top probability."),
    ] = 0.0
    repetition_penalty: Annotated[
        float, typer.Option(min=0, help="Above 1, tokens that have occurred are less likely.")
    ] = 1.0
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the draws repeatable.")] = None
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")
    ] = None
    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The reply is JSON that fits this schema.")
    ] = None
    template_option: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="For the chat template, such as enable_thinking=false. Repeatable.",
        ),
    ] = None

    def values(self) -> dict[str, Any]:
        """The arguments of `Sampling`."""
        values = dataclasses.asdict(self)
        del values["template_option"]
        return values | {"json_schema": self.json_schema and hub.read_json(self.json_schema)}

    def sampling(self) -> Sampling:
        """For a command whose temperature is final, so that an idle option is a mistake."""
        names = () if self.temperature else ("top_k", "top_p", "min_p", "seed")
        if idle := [x for x in names if getattr(self, x) != getattr(SamplingOptions, x)]:
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in idle)
            message = f"{flags} can have no effect at --temperature 0, which takes the likeliest."
            if self.min_p:
                raise InputError(message)
            print(message, file=sys.stderr)  # the others have always been accepted
        return Sampling(**self.values())

    def template_options(self) -> dict[str, Any]:
        """A value is read as JSON, or as Python's True or False, and otherwise is a string."""
        options = {}
        for given in self.template_option or ():
            name, equals, text = given.partition("=")
            if not (equals and name.isidentifier()):
                raise InputError(f"--template-option takes NAME=VALUE, unlike {given!r}.")
            try:
                options[name] = json.loads(text.lower() if text in ("True", "False") else text)
            except (ValueError, RecursionError):
                options[name] = text
        return dict(checked_template_options(options))
