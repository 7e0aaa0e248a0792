"""`snuggrad devices`: lists the devices and their limits, and runs their self-tests."""

from __future__ import annotations

import dataclasses
import json
import platform
import sys
import textwrap
from typing import Annotated

import typer

from snuggrad import __version__
from snuggrad.core.errors import DeviceError, InputError
from snuggrad.core.target import Target
from snuggrad.core.units import format_bytes
from snuggrad.runtime.registry import EXTRAS, device_names, driver_of, full_name, get_device
from snuggrad.runtime.vetting import Outcome, self_test

PACKAGES = ("numpy", "llvmlite", "pyopencl", "cuda-bindings")  # whose versions a bug report needs


def devices(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Test each kind of kernel, and print what a bug report needs."
        ),
    ] = False,
    device: Annotated[str | None, typer.Option(help="With --check, test only this one.")] = None,
) -> None:
    """List each device with its limits, and what a missing back end needs."""
    targets, missing = _found()
    if device and not check:
        raise InputError("--device chooses the device for --check.")
    if device and get_device(device).name not in targets:
        raise InputError(f"--check needs a device that compiles kernels: {', '.join(targets)}.")
    tested = [full_name(device)] if device else [*targets] if check else []
    checks = {name: _checked(name) for name in tested}
    default = get_device().name  # after the checks, whose verdicts it goes by
    if as_json:
        found = {name: dataclasses.asdict(target) for name, target in targets.items()}
        report = {"default": default, "devices": found, "missing": missing}
        if check:
            report["versions"] = _versions() | {x: get_device(x).compiler for x in checks}
            report["checks"] = {x: [*map(dataclasses.asdict, own)] for x, own in checks.items()}
        print(json.dumps(report))
    else:
        if check:
            print(", ".join(f"{name} {version}" for name, version in _versions().items()))
        for name, target in targets.items():
            print(f"{name}{' (default)' if name == default else ''}: {target.name}")
            lines = (
                [f"driver: {get_device(name).compiler}", *checks[name]] if name in checks else []
            )
            print(textwrap.indent("\n".join(map(str, [_limits(target), *lines])), "  "))
        for reason in missing.values():
            print(reason)
    if any(x.status != "passed" for own in checks.values() for x in own):
        raise typer.Exit(1)


def _found() -> tuple[dict[str, Target], dict[str, str]]:
    """The devices that open, and the reason for each back end or device that does not."""
    targets, missing, names = {}, {}, ["cpu"]
    for kind in EXTRAS:
        try:
            names += device_names(kind)
        except DeviceError as error:
            missing[kind] = str(error)
    for name in names:
        try:
            targets[name] = get_device(name).target
        except DeviceError as error:
            missing[name] = str(error)
    return targets, missing


def _checked(name: str) -> list[Outcome]:
    print(f"Testing {name}", file=sys.stderr)
    return self_test(name, driver_of(name), is_quick=False)


def _versions() -> dict[str, str]:
    import importlib.metadata  # which every other command would wait for

    ours = {"snuggrad": __version__, "Python": platform.python_version()}
    found = (x for name in PACKAGES for x in importlib.metadata.distributions(name=name))
    return ours | {x.name: x.version for x in found} | {"system": platform.platform()}


def _limits(target: Target) -> str:
    sizes = target.memory_bytes, target.cache_bytes, target.max_buffer_bytes, target.local_bytes
    memory, cache, largest, local = map(format_bytes, sizes)
    stores = f"{memory} of memory, {cache} of cache"
    if target.is_cpu:
        return f"{target.cores} threads, {8 * target.vector_bytes}-bit vectors, {stores}"
    return (
        f"{target.cores} compute units, {stores}, largest buffer {largest}\n"
        f"work-groups of {target.max_threads} threads with {local} of local memory, "
        f"{f'subgroups of {target.subgroup}, ' if target.subgroup > 1 else ''}"
        f"{'with' if target.has_float64 else 'no'} float64"
    )
