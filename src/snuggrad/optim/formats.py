"""How an optimizer stores an entry of its state: in full, in bfloat16, or in 8 bits.

The short formats round stochastically. At beta2=0.999 a second moment changes by a thousandth in a
step, which rounding to nearest would undo every time.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snuggrad.core.dtypes import (
    DType,
    bfloat16,
    float32,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint32,
)
from snuggrad.core.errors import InputError
from snuggrad.core.index import high
from snuggrad.core.operators import Op
from snuggrad.frontend.base.handle import value_of, wrap
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph import build
from snuggrad.graph.formula import Term, apply, where

MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
BLOCK = 256  # consecutive elements that share an offset
DROPPED = 20  # of a float32's 23 bits of mantissa, in 8-bit codes
_NAN, _MAGNITUDE = 0x7FC00000, 0x7FFFFFFF  # bits of a float32
_STEP_STRIDE, _ELEMENT_STRIDE = 0x9E3779B9, 0x6A09E667  # the golden ratio and sqrt(2), times 2**32

State = dict[str, Tensor]


@dataclass(frozen=True)
class Format:
    """The entry `name` as one tensor in full precision. In all formats, zeros stand for zero."""

    name: str

    def dtypes(self, dtype: DType) -> dict[str, DType]:
        """The tensors that it stores, for a parameter whose update is computed in `dtype`."""
        return {self.name: int64 if self.name == "step" else dtype}

    def decoded(self, stored: Mapping[str, Tensor]) -> Tensor:
        return stored[self.name].copy()

    def encoded(self, state: Mapping[str, Tensor]) -> State:
        """The tensors to store, given a parameter's state in full precision."""
        return {self.name: state[self.name]}


@dataclass(frozen=True)
class Bfloat16(Format):
    def dtypes(self, dtype: DType) -> dict[str, DType]:
        return {self.name: bfloat16}

    def encoded(self, state: Mapping[str, Tensor]) -> State:
        value = _cast(_term(state[self.name]), float32)
        bits = apply(Op.SHIFT_LEFT, _levels(value, state["step"], 16), 16)
        size = _bitcast(bits, float32)
        return {self.name: wrap(_cast(where(value < 0, -size, size), bfloat16).node)}


@dataclass(frozen=True)
class Blockwise(Format):
    """8-bit floats with three bits of mantissa, whose range ends at each block's largest value.

    A value's level is its float32 bits, shifted right. Its code is the level less the block's
    offset. So the values that can be stored do not move when a block's largest does, as they would
    with a scale, and a moment that is at rest is not rounded again at every step.

    Signed codes span a factor of 2**16, below which a value becomes zero. Unsigned codes span
    2**32, below which it is rounded up: a second moment of zero would blow up the update.
    """

    is_signed: bool

    def dtypes(self, dtype: DType) -> dict[str, DType]:
        return {self.codes: self._dtype, self.offsets: int16}

    @property
    def codes(self) -> str:
        return f"{self.name}_codes"

    @property
    def offsets(self) -> str:
        return f"{self.name}_offsets"

    @property
    def _dtype(self) -> DType:
        return int8 if self.is_signed else uint8

    def decoded(self, stored: Mapping[str, Tensor]) -> Tensor:
        codes = _cast(_term(stored[self.codes]), int32)
        offsets = _cast(_spread(_term(stored[self.offsets]), codes), int32)
        levels = (apply(Op.ABS, codes) if self.is_signed else codes) + offsets
        value = _bitcast(apply(Op.SHIFT_LEFT, levels, DROPPED), float32)
        if self.is_signed:
            value = where(codes < 0, -value, where(codes > 0, value, 0))
        return wrap(value.node)

    def encoded(self, state: Mapping[str, Tensor]) -> State:
        """Only the 16-bit levels are read twice, so only they can become a temporary."""
        value = _cast(_term(state[self.name]), float32)
        levels = sizes = _cast(_levels(value, state["step"], DROPPED), int16)
        if self.is_signed:
            levels = where(value < 0, -sizes, sizes)
            sizes = apply(Op.ABS, levels)
        offsets = apply(Op.MAXIMUM, _block_maxima(sizes) - self._dtype.highest, 0)
        codes = apply(Op.MAXIMUM, sizes - _spread(offsets, sizes), 0)
        codes = where(levels < 0, -codes, codes) if self.is_signed else codes
        return {self.codes: wrap(_cast(codes, self._dtype).node), self.offsets: wrap(offsets.node)}


def checked_state_dtype(given: Any) -> str:
    name = "float32" if given is None else given.name if isinstance(given, DType) else given
    if not isinstance(name, str) or name not in ("float32", "bfloat16", "int8"):
        raise InputError(f"state_dtype must be float32, bfloat16 or int8, not {given!r}.")
    return name


def moment_format(name: str, state_dtype: str) -> Format:
    """For one of Adam's moments, of which only the first can be negative."""
    if state_dtype == "int8":
        return Blockwise(name, is_signed=name == "exp_avg")
    return Bfloat16(name) if state_dtype == "bfloat16" else Format(name)


def saved_format(name: str, saved: Mapping[str, Any]) -> Format:
    """The format in which a state dict has this entry. Floats of any width read as they are."""
    return moment_format(name, "int8" if f"{name}_codes" in saved else "float32")


def stored_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of the stored tensor with this name, for a parameter or a shard of this `shape`."""
    if name in (f"{moment}_offsets" for moment in MOMENTS):
        return (-(-math.prod(shape) // BLOCK),)
    return () if name == "step" else shape


def _levels(value: Term, step: Tensor, dropped: int) -> Term:
    """The bits of the magnitude, less the last `dropped`, rounded stochastically.

    The dither is a Weyl sequence in the step and the place in the block. It needs no random state,
    is the same on any shard of whole blocks, and adds up to less error than independent draws.
    """
    like = value.node
    places = Term(build.reshape(build.arange(like.size, like.device), like.shape))
    phase = _cast(_term(step), uint32) * _STEP_STRIDE
    dither = (_cast(places, uint32) & (BLOCK - 1)) * _ELEMENT_STRIDE + phase
    bits = apply(Op.MINIMUM, _bitcast(value, uint32) & _MAGNITUDE, _NAN)  # a NaN must not carry
    return apply(Op.SHIFT_RIGHT, bits + apply(Op.SHIFT_RIGHT, dither, 32 - dropped), dropped)


def _block_maxima(x: Term) -> Term:
    size = high(x.node.size)
    blocks = -(-size // BLOCK)
    padded = build.pad(build.reshape(x.node, (size,)), 0, 0, -size % BLOCK, 0)
    largest = build.reduce(Op.MAXIMUM, build.reshape(padded, (blocks, BLOCK)), [1])
    return Term(build.reshape(largest, (blocks,)))


def _spread(offsets: Term, like: Term) -> Term:
    """For each element of `like`, the offset of its block."""
    blocks = offsets.node.size
    repeated = build.broadcast(build.reshape(offsets.node, (blocks, 1)), (blocks, BLOCK))
    flat = build.narrow(build.reshape(repeated, (blocks * BLOCK,)), 0, 0, like.node.size)
    return Term(build.reshape(flat, like.node.shape))


def _term(x: Tensor) -> Term:
    return Term(value_of(x))


def _cast(x: Term, dtype: DType) -> Term:
    return Term(build.cast(x.node, dtype))


def _bitcast(x: Term, dtype: DType) -> Term:
    return Term(build.bitcast(x.node, dtype))
