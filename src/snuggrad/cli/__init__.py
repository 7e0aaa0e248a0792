"""The `snuggrad` command. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import copy
import gc
import sys
from typing import Annotated

import typer

from snuggrad import __version__
from snuggrad.cli import cache
from snuggrad.cli.chat import chat
from snuggrad.cli.devices import devices
from snuggrad.cli.export import export
from snuggrad.cli.generate import generate
from snuggrad.cli.pack import pack
from snuggrad.cli.plan import plan
from snuggrad.cli.quantize import quantize
from snuggrad.cli.run import run
from snuggrad.cli.serve import serve
from snuggrad.cli.tune import tune
from snuggrad.core.errors import SnuggradError
from snuggrad.core.garbage import promote_all
from snuggrad.core.system import prepare_streams

GC_THRESHOLD = 20_000  # new objects between collections; Python's 700 slow each import

app = typer.Typer(
    help="A lazy tensor compiler that plans its memory and tunes its own kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(chat)
app.command()(serve)
app.command()(run)
app.command()(plan)
app.command()(tune)
app.command()(quantize)
app.command()(export)
app.command()(pack)
app.command()(devices)
app.add_typer(cache.app, name="cache")


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"snuggrad {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None: ...


def _app_for(arguments: list[str]) -> typer.Typer:
    """With only the command that they name, since typer takes long to prepare all of them."""
    commands = app.registered_commands
    if not (named := [x for x in commands if x.callback and x.callback.__name__ in arguments[:1]]):
        return app
    narrowed = copy.copy(app)
    narrowed.registered_commands, narrowed.registered_groups = named, []
    return narrowed


def main() -> None:
    prepare_streams()
    promote_all()
    gc.set_threshold(GC_THRESHOLD)
    try:
        # Without the last option, `*` and `%x%` in a prompt would expand.
        _app_for(sys.argv[1:])(prog_name="snuggrad", windows_expand_args=False)
    except SnuggradError as error:
        sys.exit(f"snuggrad: {error}")
    finally:
        gc.freeze()  # or the interpreter would walk all the modules as it exits
