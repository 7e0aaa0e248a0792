"""`snuggrad quantize`: quantises a language model once, and saves it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from snuggrad.cli.model_options import Precision, Quantization, Revision
from snuggrad.cli.progress import progress_bars
from snuggrad.core.dtypes import as_dtype
from snuggrad.core.units import format_bytes
from snuggrad.models import load, save
from snuggrad.models.saved import empty_folder


def quantize(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, a folder or a GGUF file.")],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder, which --model takes.")],
    to: Annotated[Quantization, typer.Option(help="The kind of the packed weights.")],
    dtype: Annotated[
        Precision | None, typer.Option(help="Of norms and activations; by default the model's.")
    ] = None,
    revision: Revision = None,
    device: Annotated[str | None, typer.Option(help="The one that does the quantising.")] = None,
) -> None:
    """Quantise a language model and save it, so that it loads without being quantised again."""
    folder = empty_folder(folder)  # before the long work
    with progress_bars(f"Quantising {model}"):
        precision = as_dtype(dtype.value) if dtype else None
        made = load(model, precision, to.value, device=device, revision=revision)
        save(made, folder)
    size = format_bytes(sum(x.stat().st_size for x in folder.iterdir()))
    print(f"Saved {size} in {folder}: {made.precision}.", file=sys.stderr)
