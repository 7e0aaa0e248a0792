"""What `target=` means for an export: the device that plans and tunes it, and where it runs."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.core.named_targets import NAMED as CARDS
from snuggrad.core.named_targets import find_target
from snuggrad.core.settings import settings
from snuggrad.core.target import Target
from snuggrad.export import processors
from snuggrad.export.bundle import Cpu, OpenCl
from snuggrad.runtime.device import Device
from snuggrad.runtime.host import MetaDevice
from snuggrad.runtime.registry import get_device

TargetArgument = Target | str | os.PathLike[str] | None
_CHOICES = f"cpu, opencl[:N], {', '.join(processors.NAMED)}, or an OpenCL device saved as JSON"


@dataclass(frozen=True)
class Destination:
    device: Device
    platform: Cpu | OpenCl

    @property
    def is_present(self) -> bool:
        return not isinstance(self.device, MetaDevice)


def find_destination(target: TargetArgument, own: str) -> Destination:
    """`own` is the device of the function, which is the default."""
    if target is None:
        target = "cpu" if own in ("reference", "meta") else own
    name = target.lower() if isinstance(target, str) else ""
    if name in processors.NAMED:
        described = processors.target_of(name, settings().threads)
        return Destination(MetaDevice(described), Cpu(processors.NAMED[name], described.cores))
    if name == "cpu":
        if processors.system(processor := processors.this_one()) == "windows":
            raise InputError(f"An export does not run on Windows. Give a target: {_CHOICES}.")
        return Destination(cpu := get_device(name), Cpu(processor, cpu.target.cores))
    if re.fullmatch(r"opencl(:\d+)?", name):
        device: Any = get_device(name)
        return Destination(device, OpenCl(device.target.name, device.has_exact_half))
    if isinstance(target, Target) or (name not in CARDS and os.path.isfile(target)):
        if (described := find_target(target)).language == "opencl":
            return Destination(MetaDevice(described), OpenCl(described.name))
        target = described.name
    raise InputError(f"There is no export for {str(target)!r}. The target may be {_CHOICES}.")
