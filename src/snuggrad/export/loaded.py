"""Opens an export in this process. Its programs run on the engine, like those that `jit` builds."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import DeviceError, IndexingError, InputError
from snuggrad.core.index import Var
from snuggrad.engine.binding import Binding
from snuggrad.engine.faults import Marker
from snuggrad.export import manifest, processors, weights
from snuggrad.export.bundle import Cpu, Function, Stored
from snuggrad.export.folder import CODE
from snuggrad.generators.source import Source
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.cpu.device import CpuDevice
from snuggrad.runtime.device import Device, Loaded
from snuggrad.runtime.registry import full_name, get_device


class LoadedExport:
    def __init__(self, folder: str | os.PathLike[str], device: str | None) -> None:
        folder = Path(folder).expanduser()
        try:
            self.bundle, digest = manifest.read_manifest(folder / manifest.FILE)
            self.device = self._device(folder, device)
            linked = self._linked(folder / CODE, digest)
            data = weights.map_weights(folder / weights.FILE, self.bundle.weights)
        except OSError as error:
            raise InputError(
                f"{folder} is no whole export: {error.filename} cannot be read ({error.strerror})."
            ) from None
        self.buffers = [_uploaded(x, data, self.device) for x in self.bundle.stored]
        with self.device.lock:
            self.functions = [LoadedFunction(x, self.device, linked) for x in self.bundle.functions]

    def _device(self, folder: Path, name: str | None) -> Device:
        platform = self.bundle.platform
        kind = "cpu" if isinstance(platform, Cpu) else "opencl"
        if not full_name(name or kind).startswith(kind):
            raise DeviceError(f"{folder} is an export for {kind}, so it cannot run on {name}.")
        if isinstance(platform, Cpu) and (reason := processors.obstacle(platform.processor)):
            raise DeviceError(f"{folder} cannot run here: {reason}.")
        return get_device(name or kind)

    def _linked(self, path: Path, digest: str) -> dict[Source, Loaded] | None:
        if not isinstance(self.device, CpuDevice) or not (sources := [*self.bundle.kernels]):
            return None
        if manifest.digest(code := path.read_bytes()) != digest:
            raise InputError(f"{path} is damaged, or another export's.")
        loaded = self.device.load_all([x.text for x in sources], code)
        return dict(zip(sources, loaded, strict=True))


def _uploaded(stored: Stored, data: np.ndarray, device: Device) -> Buffer:
    buffer = Buffer(device, stored.nbytes // stored.dtype.itemsize, stored.dtype)
    own = data[stored.offset :][: stored.nbytes] if stored.offset else np.zeros(stored.nbytes, "u1")
    buffer.write(own.view(stored.dtype.numpy))
    return buffer


class LoadedFunction:
    def __init__(
        self, function: Function, device: Device, linked: Mapping[Source, Loaded] | None
    ) -> None:
        self.function, self.device, program = function, device, function.program
        self._numbers = [*map(DType.decode, program.parameters, function.numbers)]
        marker = Marker() if function.reports_faults else None
        self._program = Binding(program, device, (), marker, linked=linked)
        self._test = function.index_test and Binding(
            function.index_test, device, (), None, linked=linked
        )

    def test(self, inputs: Sequence[Buffer], sizes: Mapping[Var, int]) -> None:
        """Raises if `run` would write state from a bad value. Both need the device's lock."""
        for buffer in inputs:
            buffer.check()
        if self._test and self._test.run(inputs, self._numbers, sizes)[0].read()[0]:
            raise IndexingError(f"{self.function.bad_index}\nThe call has changed nothing.")

    def run(self, inputs: Sequence[Buffer], sizes: Mapping[Var, int]) -> list[Buffer]:
        outputs = self._program.run(inputs, self._numbers, sizes)
        if self.function.reports_faults and any(x.is_faulty() for x in outputs):
            raise IndexingError(self.function.bad_index)
        return outputs
