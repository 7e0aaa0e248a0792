"""Options that several commands share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from snuggrad.core.errors import OutOfMemoryError
from snuggrad.core.settings import config, offload_or_setting
from snuggrad.core.tiers import Offload, tiers_below
from snuggrad.runtime.registry import get_device

UsesHost = Annotated[
    bool, typer.Option("--offload", help="Keep what does not fit in the host's memory.")
]
OffloadFolder = Annotated[
    Path | None, typer.Option("--offload-to", metavar="FOLDER", help="Offload to this disk too.")
]


def offload_from(uses_host: bool, folder: Path | None) -> Offload:
    return offload_or_setting(folder or uses_host or None)


def offload_advice(is_host: bool) -> str:
    if is_host:
        return "--offload-to FOLDER would help: it keeps what does not fit on disk."
    return "--offload would help: it keeps what does not fit in the host's memory."


@contextlib.contextmanager
def offloading(offload: Offload, device: str | None) -> Iterator[None]:
    """Puts the setting in force. If it does nothing on `device`, a refusal names the option."""
    try:
        with config(offload=offload):
            yield
    except OutOfMemoryError as error:
        if tiers_below(offload, is_host := get_device(device).name == "cpu"):
            raise
        raise OutOfMemoryError(f"{error}\n{offload_advice(is_host)}") from None
