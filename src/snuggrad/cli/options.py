"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from snuggrad.core.settings import offload_or_setting
from snuggrad.core.tiers import Offload

UsesHost = Annotated[
    bool, typer.Option("--offload", help="Keep what does not fit in the host's memory.")
]
OffloadFolder = Annotated[
    Path | None, typer.Option("--offload-to", metavar="FOLDER", help="Offload to this disk too.")
]


def offload_from(uses_host: bool, folder: Path | None) -> Offload:
    return offload_or_setting(folder or uses_host or None)
