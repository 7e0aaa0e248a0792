"""The registry of back ends and devices. A back end is imported only when it is asked for."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Protocol, cast

from snuggrad.core.errors import DeviceError
from snuggrad.core.forks import acquire_all, at_fork, fork_safe_lock, release_all
from snuggrad.core.settings import settings
from snuggrad.runtime.device import Device, NoDevice
from snuggrad.runtime.host import MetaDevice, ReferenceDevice
from snuggrad.runtime.vetting import fault_of

EXTRAS = {
    "cuda": "the `cuda` extra, or `cuda12` for a driver older than 580",
    "opencl": "the `opencl` extra, or `pocl` for a CPU driver too",
}
FORK_PATIENCE = 10.0  # seconds, after which the child goes without a device that is still busy

_devices: dict[str, Device] = {}
_lock = fork_safe_lock()


class Backend(Protocol):
    """A module for a kind of device of which there may be several."""

    def find(self) -> list[bool]:
        """For each device, whether it is a GPU. Raises DeviceError, with the cause, if none."""

    def identify(self, index: int) -> str:
        """Names the device and its driver, without opening it. Raises DeviceError if unusable."""

    def open_device(self, index: int) -> Device: ...


def _backend(kind: str) -> Backend:
    try:
        return cast(Backend, importlib.import_module(f"snuggrad.runtime.{kind}.device"))
    except ImportError as error:
        raise NoDevice(f"{kind} is not available ({error}). Install {EXTRAS[kind]}.") from None


def device_names(kind: str) -> list[str]:
    """Every device of a back end in `EXTRAS`. Raises DeviceError, with the cause, if none."""
    return [f"{kind}:{index}" for index in range(len(_backend(kind).find()))]


def driver_of(name: str) -> str:
    """Identifies a device and its driver. Raises DeviceError if it is missing or unusable."""
    kind, _, index = (name := full_name(name)).partition(":")
    if kind not in EXTRAS:
        return name
    if name not in (names := device_names(kind)):
        raise DeviceError(f"There is no {name}. This machine has {', '.join(names)}.")
    return _backend(kind).identify(int(index))


def _sound_gpus(kind: str, reasons: list[str]) -> Iterator[str]:
    """Those that pass the self-test. For any GPU that is passed over, it adds the reason."""
    try:
        are_gpus = _backend(kind).find()
    except DeviceError as error:
        reasons += [] if isinstance(error, NoDevice) else [str(error)]
        return
    for name in (f"{kind}:{index}" for index, is_gpu in enumerate(are_gpus) if is_gpu):
        try:
            if not (fault := fault_of(name, driver_of(name), get_device)):
                yield name
                continue
            reasons.append(f"{name} is not used, since in its self-test, {fault.rstrip('.')}.")
        except DeviceError as error:
            reasons.append(str(error))


@functools.cache
def _best_name() -> str:
    reasons: list[str] = []
    best = next((name for kind in EXTRAS for name in _sound_gpus(kind, reasons)), "cpu")
    if reasons:
        advice = "Run `snuggrad devices --check` for more, or set SNUGGRAD_DEVICE to choose one."
        warnings.warn(f"{' '.join(reasons)} The default device is {best}. {advice}", stacklevel=2)
    return best


def get_device(name: str | None = None) -> Device:
    """With no name: the device of the settings, else a sound CUDA or OpenCL GPU, else `cpu`."""
    name = (settings().device or _best_name()) if name is None else name
    if device := _devices.get(name):
        return device
    with _lock:
        if (full := full_name(name)) not in _devices:
            _devices[full] = _open(full)
        return _devices.setdefault(name, _devices[full])


def full_name(name: str) -> str:
    """Such as `cuda:0` for `cuda`, whether or not that device is present."""
    found = re.fullmatch(r"(cpu|reference|meta)|(cuda|opencl)(?::([0-9]{1,4}))?", str(name))
    if not found:
        raise DeviceError(
            f"Unknown device {name!r}. Use cpu, cuda[:N], opencl[:N], reference or meta."
        )
    return found[1] or f"{found[2]}:{int(found[3] or 0)}"


def local_device(number: int) -> Device:
    """The default device for a local rank: those of the default kind are assigned round-robin."""
    name = settings().device or _best_name()
    if not settings().device and name != "cpu":
        sound = [*_sound_gpus(name.partition(":")[0], [])] or [name]
        name = sound[number % len(sound)]
    elif name in EXTRAS:
        are_gpus = _backend(name).find()
        alike = [index for index, is_gpu in enumerate(are_gpus) if is_gpu == are_gpus[0]]
        name = f"{name}:{alike[number % len(alike)]}"
    return get_device(name)


def _open(name: str) -> Device:
    if name == "reference":
        return ReferenceDevice()
    if name == "meta":
        return MetaDevice()
    if name == "cpu":
        from snuggrad.runtime.cpu.device import CpuDevice

        return CpuDevice()
    driver_of(name)
    kind, index = name.split(":")
    return _backend(kind).open_device(int(index))


def open_devices() -> list[Device]:
    return list(dict.fromkeys([*_devices.values()]))


def usable_devices() -> list[Device]:
    """Those that are open, but for any that a fork has made unusable."""
    return [device for device in open_devices() if device.is_usable]


class _Fork(threading.local):
    """A fork waits until no other thread is at work on a device that the child could use."""

    def __init__(self) -> None:
        self._held: list[Any] = []

    def before(self) -> None:
        self._held = acquire_all(self._locks, FORK_PATIENCE)

    def in_parent(self) -> None:
        release_all(self._held)

    def in_child(self) -> None:
        busy = [x for x in usable_devices() if not set(x.fork_locks()) <= set(self._held)]
        release_all(self._held)
        for device in usable_devices():
            device.after_fork()
        for device in busy:
            device.refuse("a fork at which another thread was using it")

    def _locks(self) -> Iterator[Any]:
        yield _lock
        for device in sorted(usable_devices(), key=id):
            yield from device.fork_locks()


@atexit.register
def _finish_work() -> None:
    """Wait for every device at exit, before Python frees memory that queued work may use."""
    for device in open_devices():
        with contextlib.suppress(DeviceError), device.lock:
            device.synchronize()


_fork = _Fork()
at_fork(before=_fork.before, after_in_parent=_fork.in_parent, after_in_child=_fork.in_child)
