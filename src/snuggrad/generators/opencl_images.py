"""Chooses the config of a kernel that uses OpenCL images: each thread writes whole texels."""

from __future__ import annotations

import functools

from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.config import Config
from snuggrad.generators.families import default_configs, generate
from snuggrad.loops.opencl_images import SplitTexel

MAX_TRIED = 8
WIDTHS = ("lanes", "thread_columns")  # the knobs that set the width of a thread's stores


def usable_defaults(kernel: Kernel, target: Target) -> list[Config]:
    """Like `default_configs`, for a kernel that may use images."""
    if not kernel.images:
        return default_configs(kernel, target)
    config = image_config(kernel, target)
    return [config] if config else []


@functools.lru_cache(maxsize=512)
def image_config(kernel: Kernel, target: Target) -> Config | None:
    """The default, or the nearest to it with wider stores. None if there is no such config."""
    waiting = default_configs(kernel, target)
    for _, config in zip(range(MAX_TRIED), waiting, strict=False):
        try:
            generate(kernel, config, target)
        except SplitTexel:
            wider = (
                x for x in config.neighbours(kernel, target) if _width(config) < _width(x) <= 4
            )
            waiting += wider
        else:
            return config
    return None


def _width(config: Config) -> int:
    return max(getattr(config, knob, 1) for knob in WIDTHS)
