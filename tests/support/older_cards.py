"""Gives a GPU the capabilities and the shared memory of an older card, and runs its code as PTX."""

import contextlib
import dataclasses
from unittest import mock

from snuggrad.core.named_targets import NAMED
from snuggrad.runtime.registry import get_device


def like(target, card):
    """`target`, with its own cores and memory."""
    fields = "architecture", "local_bytes", "has_bfloat16"
    return dataclasses.replace(target, **{x: getattr(NAMED[card], x) for x in fields})


@contextlib.contextmanager
def as_card(card):
    """Programs must be both built and called within it."""
    from snuggrad.runtime.cuda import compiler
    from snuggrad.runtime.cuda.driver import driver_version

    device = get_device("cuda")
    own, older = device._target, like(device._target, card)
    # A driver reads no PTX that is newer than itself. NVRTC then assembles the same instructions.
    is_read = compiler.version() <= driver_version()
    output = (older.architecture, "PTX") if is_read else (own.architecture, "CUBIN")
    with mock.patch.multiple(
        device,
        _target=older,
        _with_tf32=dataclasses.replace(older, allows_tf32=True),
        compiler=f"{device.compiler} as {older.architecture}",
        compile=lambda source: device.load(source, compiler.compile_cuda(source.text, *output)),
    ):
        yield
