"""`snuggrad devices`: lists the devices and their limits."""

from __future__ import annotations

import dataclasses
import json
from typing import Annotated

import typer

from snuggrad.core.errors import DeviceError
from snuggrad.core.target import Target
from snuggrad.core.units import format_bytes
from snuggrad.runtime.registry import EXTRAS, device_names, get_device


def devices(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List each device with its limits, and what a missing back end needs."""
    targets, missing = {"cpu": get_device("cpu").target}, {}
    for kind in EXTRAS:
        try:
            targets |= {name: get_device(name).target for name in device_names(kind)}
        except DeviceError as error:
            missing[kind] = str(error)
    default = get_device().name
    if as_json:
        found = {name: dataclasses.asdict(target) for name, target in targets.items()}
        print(json.dumps({"default": default, "devices": found, "missing": missing}))
        return
    for name, target in targets.items():
        print(
            f"{name}{' (default)' if name == default else ''}: {target.name}\n  {_limits(target)}"
        )
    for reason in missing.values():
        print(reason)


def _limits(target: Target) -> str:
    sizes = target.memory_bytes, target.cache_bytes, target.max_buffer_bytes, target.local_bytes
    memory, cache, largest, local = map(format_bytes, sizes)
    stores = f"{memory} of memory, {cache} of cache"
    if target.is_cpu:
        return f"{target.cores} threads, {8 * target.vector_bytes}-bit vectors, {stores}"
    return (
        f"{target.cores} compute units, {stores}, largest buffer {largest}\n"
        f"  work-groups of {target.max_threads} threads with {local} of local memory, "
        f"{'with' if target.has_float64 else 'no'} float64"
    )
