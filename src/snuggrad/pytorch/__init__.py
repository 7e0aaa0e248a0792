"""Imports PyTorch models. It is the only package that needs torch, and only when it is called."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.core.settings import config, offload_or_setting
from snuggrad.core.tiers import OffloadArgument
from snuggrad.frontend.jit.dynamic import DynamicSpec
from snuggrad.pytorch.module import Imported

__all__ = ["from_torch"]


def from_torch(
    module: Any,
    example_args: Sequence[Any] = (),
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic: DynamicSpec | None = None,
    device: str | None = None,
    *,
    offload: OffloadArgument = None,
    release: bool = False,
) -> Imported:
    """A `torch.nn.Module` or an `ExportedProgram` as an `nn.Module`, with a copy of its weights.

    A module is exported at each call with a new mode, set of arguments or shape. Examples have it
    exported at once, so that what is not supported raises here.
    `dynamic` names the axes that may have other sizes, as in `{"x": {0: Dim("batch", max=64)}}`.
    `offload` is that of `jit`, and holds for the weights and for every function that uses them.
    `release` moves each weight of `module` to PyTorch's meta device as soon as it is copied.
    """
    if importlib.util.find_spec("torch") is None:
        raise InputError("from_torch needs PyTorch: pip install torch.")
    from snuggrad.pytorch.convert import convert

    with config(offload=offload_or_setting(offload)):
        return convert(module, example_args, example_kwargs or {}, dynamic or {}, device, release)
