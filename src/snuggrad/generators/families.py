"""The registry of families, and code generation from a kernel and a config to source text."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from snuggrad.core.dtypes import float64
from snuggrad.core.errors import DTypeError
from snuggrad.core.target import Target
from snuggrad.fusion.inspect import kernel_name, verify_kernel
from snuggrad.fusion.kernel import Kernel, UserSource
from snuggrad.generators import attention
from snuggrad.generators.config import Config
from snuggrad.generators.dependent_launch import with_dependent_launch
from snuggrad.generators.draw import PivotDraw
from snuggrad.generators.elementwise.cpu_transpose import CpuTranspose
from snuggrad.generators.elementwise.map import CpuMap, GpuMap
from snuggrad.generators.frame import Frame
from snuggrad.generators.matmul.cpu import PackedMatmul
from snuggrad.generators.matmul.cpu_blocks import BlockScaledMatmul
from snuggrad.generators.matmul.direct import DirectMatmul
from snuggrad.generators.matmul.hopper import HopperMatmul
from snuggrad.generators.matmul.skinny import SkinnyMatmul
from snuggrad.generators.matmul.tf32 import Tf32Matmul
from snuggrad.generators.matmul.tiled import TiledMatmul
from snuggrad.generators.matmul.warp import WarpMatmul
from snuggrad.generators.reduce.cpu_columns import StreamedRows
from snuggrad.generators.reduce.cpu_stencil import TiledStencil
from snuggrad.generators.reduce.row_sweep import RowSweep
from snuggrad.generators.reduce.warp_gemv import WarpGemv
from snuggrad.generators.scan_sort import RankMerge, SerialScan
from snuggrad.generators.scatter import OwnedScatter
from snuggrad.generators.source import Source
from snuggrad.generators.user_kernel import AsWritten, entry_name, wrapped
from snuggrad.loops.builder import Builder
from snuggrad.loops.inspect import verify_function
from snuggrad.loops.ir import Function
from snuggrad.loops.printers import print_function

# The first that applies to a kernel gives its default.
FAMILIES: tuple[type[Config], ...] = (
    CpuTranspose,
    CpuMap,
    GpuMap,
    TiledStencil,
    StreamedRows,
    WarpGemv,
    RowSweep,
    BlockScaledMatmul,
    PackedMatmul,
    SkinnyMatmul,
    HopperMatmul,
    *attention.FAMILIES,
    WarpMatmul,
    Tf32Matmul,
    TiledMatmul,
    DirectMatmul,
    OwnedScatter,
    SerialScan,
    RankMerge,
    PivotDraw,
)


def default_configs(kernel: Kernel, target: Target) -> list[Config]:
    """The default of each family that applies, the preferred one first."""
    return [family.default(kernel, target) for family in FAMILIES if family.applies(kernel, target)]


def build_function(kernel: Kernel, config: Config, target: Target) -> Function:
    verify_kernel(kernel)
    if not target.has_float64 and any(value.dtype is float64 for value in kernel.values):
        raise DTypeError(f"{target.name} has no float64. Use float32, or another device.")
    code = Builder(target)
    config.build(Frame(kernel, code))
    function = replace(code.finish(kernel_name(kernel)), images=kernel.images)
    if config.ALLOWS_DEPENDENT_LAUNCH:
        function = with_dependent_launch(function, kernel, target)
    verify_function(function)
    return function


@functools.lru_cache(maxsize=512)
def generate(kernel: Kernel, config: Config | AsWritten, target: Target) -> Source:
    if isinstance(config, AsWritten):
        user, text = kernel.anchor_as(UserSource).user, wrapped(kernel, target)
        axes = tuple((n // each, each) for n, each in zip(user.threads, config.group, strict=True))
        groups, threads = map(math.prod, zip(*axes, strict=True))
        return Source(entry_name(user.name), text, groups, threads, 0, axes=axes)
    function = build_function(kernel, config, target)
    return Source(
        function.name,
        print_function(function, target),
        function.group.high + 1,
        function.thread.high + 1,
        function.local_bytes,
        function.tensor_maps,
        images=tuple(function.images.items()),
        is_dependent_launch=function.is_dependent_launch,
        subgroup=function.subgroup,
    )
