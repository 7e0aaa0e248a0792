"""Loads a program's kernels, and builds a smaller config of any that the driver refuses.

A target's limits are the device's. A kernel may be allowed less, which shows only once it is built
or launched. Every config of a kernel takes the same arguments, so nothing else changes.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from snuggrad.core.errors import CompileError
from snuggrad.core.index import Var
from snuggrad.core.target import Target
from snuggrad.engine.program import LaunchStep
from snuggrad.fusion.kernel import Kernel, UserSource
from snuggrad.generators.source import Source
from snuggrad.runtime.device import Device, KernelRefused, Launch, Loaded, Region
from snuggrad.runtime.kernels import load_kernels

LEAST_LOCAL_BYTES = 4096
_Built = tuple[Source, Loaded]


class LoadedKernels:
    def __init__(
        self,
        steps: Sequence[LaunchStep],
        device: Device,
        linked: Mapping[Source, Loaded] | None = None,
    ) -> None:
        self._device, self._target = device, device.target
        self._kernels = {step.source: step.kernel for step in steps}
        self._built: dict[Source, _Built]  # what stands for each of the program's sources
        self._untried: dict[Source, Iterator[Source]] = {}
        sources = [*self._kernels]
        if linked:
            self._built = {source: (source, linked[source]) for source in sources}
            return
        try:
            self._built = dict(zip(sources, self._checked(sources), strict=True))
        except KernelRefused:
            self._built = {source: self._accepted(source, source) for source in sources}

    def launch(
        self, source: Source, arguments: Sequence[Region], sizes: Mapping[Var, int]
    ) -> Launch:
        smaller = functools.partial(self._smaller, source)
        return Launch(*self._built[source], arguments, smaller, sizes)

    def _checked(self, sources: Sequence[Source]) -> list[_Built]:
        built = list(zip(sources, load_kernels(self._device, sources), strict=True))
        for source, loaded in built:
            self._device.check_limits(source, loaded)
        return built

    def _smaller(self, first: Source, refused: Source, refusal: KernelRefused) -> _Built:
        if self._built[first][0] is refused:  # or another launch of it has been refused before
            self._built[first] = self._accepted(first, self._next(first, refusal))
        return self._built[first]

    def _accepted(self, first: Source, source: Source) -> _Built:
        """`source`, or the next of the smaller ones that builds and is within its own limits."""
        refusals: list[KernelRefused] = []
        failed_build = None
        while True:
            loaded = None
            try:
                (loaded,) = load_kernels(self._device, [source])
                self._device.check_limits(source, loaded)
                break
            except KernelRefused as refusal:
                refusals.append(refusal)
                failed_build = failed_build or (None if loaded else refusal)
            source = self._next(first, refusals[0])
        if failed_build:  # which may be a fault of ours, and not a matter of size
            log = str(failed_build).partition(first.text)[0].strip()
            warnings.warn(f"{first.name} falls back to a smaller config. {log}", stacklevel=2)
        return source, loaded

    def _next(self, first: Source, refusal: KernelRefused) -> Source:
        if first not in self._untried:
            self._untried[first] = smaller_sources(self._kernels[first], first, self._target)
        if source := next(self._untried[first], None):
            return source
        raise refusal from None


def smaller_sources(kernel: Kernel | None, refused: Source, target: Target) -> Iterator[Source]:
    """The defaults for ever smaller devices. Subgroups go first, then threads and local memory."""
    from snuggrad.generators.families import generate
    from snuggrad.generators.opencl_images import usable_defaults

    if kernel is None or isinstance(kernel.anchor, UserSource):
        return
    seen = {refused}
    for smaller in _smaller_targets(replace(target, subgroup=1), refused.threads):
        with contextlib.suppress(CompileError):  # no config of the family is that small
            for config in usable_defaults(kernel, smaller)[:1]:
                if (source := generate(kernel, config, smaller)) not in seen:
                    seen.add(source)
                    yield source


def _smaller_targets(target: Target, threads: int) -> Iterator[Target]:
    yield target
    while threads > 1 or target.local_bytes > LEAST_LOCAL_BYTES:
        if threads > 1:
            yield (target := replace(target, max_threads=(threads := threads // 2)))
        if target.local_bytes > LEAST_LOCAL_BYTES:
            yield (target := replace(target, local_bytes=target.local_bytes // 2))
