"""Encodes TMA's tensor maps, for the sizes of one call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from cuda.bindings import driver as cu

from snuggrad.core.index import Var, evaluate
from snuggrad.loops.ir import TensorMap
from snuggrad.runtime.cuda.driver import checked

Encoder = Callable[[int], Any]  # from the address of a buffer to the driver's tensor map


def encoder_of(array: TensorMap, symbols: Mapping[Var, int]) -> Encoder:
    """All layers of a model share an encoder, so that each costs only the driver's call."""
    sizes, itemsize = [evaluate(size, symbols) for size in array.sizes], array.dtype.itemsize
    if min(sizes) < 1:
        return lambda address: cu.CUtensorMap()  # the driver refuses it, and no kernel reads it
    steps = (1, *array.steps, 1) if array.steps else (1,) * len(sizes)
    encode = cu.cuTensorMapEncodeIm2col if array.steps else cu.cuTensorMapEncodeTiled
    box = [evaluate(size, symbols) for size in array.box]
    corners = list(array.firsts), list(array.overhangs)
    arguments = (
        [cu.cuuint64_t(size) for size in sizes],
        [cu.cuuint64_t(evaluate(stride, symbols) * itemsize) for stride in array.strides],
        *((*corners, *box) if array.steps else ([cu.cuuint32_t(n) for n in box],)),
        [cu.cuuint32_t(step) for step in steps],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    kind, start = cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, array.start * itemsize
    return lambda address: checked(encode(kind, len(sizes), address + start, *arguments))
