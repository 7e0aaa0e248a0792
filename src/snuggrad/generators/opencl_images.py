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
    defaults = default_configs(kernel, target)
    if not kernel.images:
        return defaults
    return [x for default in defaults if (x := _with_whole_texels(default, kernel, target))]


@functools.lru_cache(maxsize=512)
def image_config(kernel: Kernel, target: Target) -> Config | None:
    """The preferred one of them, if there is any."""
    found = (_with_whole_texels(x, kernel, target) for x in default_configs(kernel, target))
    return next(filter(None, found), None)


def _with_whole_texels(default: Config, kernel: Kernel, target: Target) -> Config | None:
    """The default, or the nearest to it with wider stores."""
    waiting = [default]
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
