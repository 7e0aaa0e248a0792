"""Autotunes the work-group size of a kernel that a user wrote, on scratch data."""

from __future__ import annotations

import contextlib
import itertools
import math

import numpy as np

from snuggrad.core.activity import totals
from snuggrad.core.errors import DeviceError
from snuggrad.core.index import high
from snuggrad.core.lru import Lru
from snuggrad.core.settings import settings
from snuggrad.fusion.kernel import Kernel, Load, UserSource
from snuggrad.generators.config import powers_of_two
from snuggrad.generators.families import generate
from snuggrad.generators.user_kernel import AsWritten
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device, KernelRefused, Launch, Region
from snuggrad.runtime.kernels import load_kernels

MAX_CANDIDATES = 32
_found: Lru[tuple[Device, Kernel], AsWritten] = Lru(256)


def choose_group(kernel: Kernel, device: Device) -> AsWritten:
    user = kernel.anchor_as(UserSource).user
    groups = [user.group] if user.group else _allowed_groups(kernel, device)
    if len(groups) == 1 or settings().deterministic:
        return AsWritten(groups[0])
    key = device, kernel
    return _found.get(key) or _found.put(key, _fastest(kernel, device, [*map(AsWritten, groups)]))


def _allowed_groups(kernel: Kernel, device: Device) -> list[tuple[int, ...]]:
    """The candidates that the driver allows this kernel, which may be fewer than the device's."""
    threads, most = kernel.anchor_as(UserSource).user.threads, device.target.max_threads
    while True:
        groups = candidates(threads, most, device.max_group_sizes)
        largest = generate(kernel, AsWritten(max(groups, key=math.prod)), device.target)
        (loaded,) = load_kernels(device, [generate(kernel, AsWritten(groups[0]), device.target)])
        try:
            device.check_limits(largest, loaded)
            return groups
        except KernelRefused:
            if not (most := most // 2):
                raise


def candidates(
    threads: tuple[int, ...], most: int, along_axes: tuple[int, ...]
) -> list[tuple[int, ...]]:
    """Groups that divide `threads`: along each axis, the largest up to each power of two."""
    sizes = [
        {next(d for d in range(bound, 0, -1) if n % d == 0) for bound in powers_of_two(1, limit)}
        for n, limit in zip(threads, (min(x, most) for x in along_axes), strict=False)
    ]
    legal = [group for group in itertools.product(*sizes) if math.prod(group) <= most]
    least = min(32, max(map(math.prod, legal)) // 2)  # fewer leave most of a warp idle
    worthwhile = [group for group in legal if math.prod(group) >= least]
    # Neighbours along the first axis tend to read neighbouring memory, so wide groups come first.
    worthwhile.sort(key=lambda group: (-min(group[0], 16), -math.prod(group), group))
    return worthwhile[:MAX_CANDIDATES]


def _fastest(kernel: Kernel, device: Device, configs: list[AsWritten]) -> AsWritten:
    scratch, times = _scratch(kernel, device), {}
    (loaded,) = load_kernels(device, [generate(kernel, configs[0], device.target)])
    regions = [Region(buffer.block, 0) for buffer in scratch]
    for config in configs:
        launch = Launch(generate(kernel, config, device.target), loaded, regions)
        with device.lock, contextlib.suppress(DeviceError):  # a driver may refuse a large group
            replay = device.record([launch])
            times[config] = min(replay.time() for _ in range(3))
            totals.candidates_timed += 1
    return min(times, key=times.__getitem__, default=configs[-1])


def _scratch(kernel: Kernel, device: Device) -> list[Buffer]:
    """Buffers of zeros, which are valid as indices, and the scalar arguments of a real call."""
    anchor = kernel.anchor_as(UserSource)
    numbers = [x for x in anchor.arguments if not isinstance(x, int)]
    pairs = zip(numbers, anchor.user.samples, strict=True)
    bits = {x.operand: sample for x, sample in pairs if isinstance(x, Load)}
    buffers = [Buffer(device, high(x.size), x.dtype) for x in kernel.operands]
    for n, buffer in enumerate(buffers):
        words = np.full(buffer.size, bits.get(n, 0), f"u{buffer.dtype.itemsize}")
        buffer.write(words.view(buffer.dtype.numpy))
    return buffers
