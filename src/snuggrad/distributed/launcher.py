"""Finds out whether a launcher started this process, and starts MPI if so."""

from __future__ import annotations

import faulthandler
import os
import sys
from types import TracebackType
from typing import Any

from snuggrad.core.system import KILL_SIGNAL
from snuggrad.distributed.channel import DistributedError

# Launchers tell each process how many there are, or at least that it is one of several.
SIZE_VARIABLES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"
RANK_VARIABLES = "PMIX_RANK", "PMI_RANK"


def is_launched() -> bool:
    """A lone task of Slurm's is just a shell or a script, which need not have MPI."""
    for name in SIZE_VARIABLES:
        if name in os.environ:
            return name != "SLURM_STEP_NUM_TASKS" or os.environ[name] != "1"
    return any(name in os.environ for name in RANK_VARIABLES)


def end_loudly_before_mpi() -> None:
    """Make an error before MPI starts end in a signal, since launchers ignore a plain exit then."""
    earlier_hook, process = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier_hook(kind, error, trace)
        if "mpi4py.MPI" not in sys.modules and os.getpid() == process:
            sys.stdout.flush()
            sys.stderr.flush()
            os.kill(process, KILL_SIGNAL)

    sys.excepthook = hook


def communicators(timeout: float) -> tuple[Any, Any]:
    """Communicators for all ranks and for this machine's, separate from the script's own."""
    # MPI waits here for every rank, and holds the GIL, so only a C thread can keep the time.
    faulthandler.dump_traceback_later(timeout, exit=True, file=2)
    try:
        return _wait_for_all_ranks()
    finally:
        faulthandler.cancel_dump_traceback_later()


def _wait_for_all_ranks() -> tuple[Any, Any]:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistributedError(
            f"MPI cannot be loaded ({error}). Install the `mpi` extra and your cluster's MPI, or "
            "the `mpich` extra, which brings one."
        ) from None
    found = MPI.COMM_WORLD.Get_size()
    name = next((name for name in SIZE_VARIABLES if name in os.environ), None)
    if name and os.environ[name] != str(found):
        raise DistributedError(
            f"{name} says that there are {os.environ[name]} ranks, but MPI has joined {found}. "
            f"Use the launcher of the MPI that mpi4py has loaded, {MPI.get_vendor()[0]}."
        )
    return MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
