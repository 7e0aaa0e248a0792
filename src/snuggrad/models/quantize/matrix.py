"""A packed matrix, or a stack of them, as a module."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.errors import InputError
from snuggrad.frontend.base.handle import value_of, wrap
from snuggrad.frontend.base.versions import VersionedDict
from snuggrad.fusion.weight_packing import BLOCK_PANEL, WORD
from snuggrad.models.quantize import gguf_blocks
from snuggrad.models.quantize.kinds import GGUF_KINDS, KINDS, OWN_KINDS
from snuggrad.models.quantize.panels import Panels
from snuggrad.models.quantize.rounding import quantized_parts
from snuggrad.nn import functional as F
from snuggrad.nn.module import overwrite

PIECE = 1 << 20  # weights that are converted at once


class Quantized(nn.Module):
    """A matrix of (outputs, inputs), or a stack of (experts, outputs, inputs). It starts as zeros.

    Its buffers are the parts that `kinds.py` describes. On a CPU they lie in panels, which integer
    dot products read in place. A state dict has them in the plain order.
    """

    codes: sg.Tensor
    scales: sg.Tensor
    leasts: sg.Tensor  # the minimums, under the key that stored state dicts have

    _state_aliases: ClassVar[Mapping[str, str]] = {"minimums": "leasts"}
    _is_packed = True

    def __init__(self, kind: str, like: sg.Tensor, is_transposed: bool = False) -> None:
        """With `is_transposed`, `like` and what `quantize` takes are (..., inputs, outputs)."""
        if kind not in KINDS:
            raise InputError(f"A packed matrix may be {', '.join(KINDS)}, but not {kind!r}.")
        self.kind, self.is_transposed = kind, is_transposed
        self.shape = (like.mT if is_transposed else like).shape
        self.outputs, self.inputs = self.shape[-2:]
        if kind in GGUF_KINDS and self.inputs % KINDS[kind].block:
            raise InputError(
                f"{kind} has blocks of {KINDS[kind].block}, which do not divide a row of "
                f"{self.inputs} weights."
            )
        self._layouts = self._layouts_on(like.device)
        for name, layout in self._layouts.items():
            dtype = KINDS[kind].parts[name].dtype
            self.register_buffer(
                name, sg.zeros(layout.stored_shape, dtype=dtype, device=like.device)
            )

    @property
    def device(self) -> str:
        return self.codes.device

    @property
    def minimums(self) -> sg.Tensor:
        return self._layouts["leasts"].plain(self.leasts)

    def fill(self, blocks: NDArray[np.uint8]) -> None:
        """From a GGUF tensor of this kind, as (..., outputs, the bytes of a row)."""
        self._require(GGUF_KINDS, "be filled with GGUF's blocks")
        row = self.inputs // KINDS[self.kind].block * gguf_blocks.block_bytes(self.kind)
        if blocks.dtype != np.uint8 or blocks.shape != (*self.shape[:-1], row):
            raise InputError(
                f"A {self.kind} matrix of {self.shape} takes uint8 {(*self.shape[:-1], row)}, not "
                f"{blocks.dtype} {blocks.shape}."
            )
        self._write(blocks, lambda rows: gguf_blocks.parts_of(rows, self.kind))

    def quantize(self, weight: NDArray[Any]) -> None:
        """A piece at a time, so that the device never holds the whole matrix in floats."""
        self._require(OWN_KINDS, "be made from floats")

        def parts_of(rows: NDArray[Any]) -> dict[str, NDArray[Any]]:
            parts = quantized_parts(sg.asarray(rows, device=self.device), self.kind)
            sg.realize(parts)
            return {name: part.numpy() for name, part in parts.items()}

        self._write(weight.swapaxes(-1, -2) if self.is_transposed else weight, parts_of)

    def assign(self, weight: sg.Tensor) -> None:
        """Like `quantize`, but lazily, for a weight that is itself lazy."""
        self._require(OWN_KINDS, "be made from floats")
        parts = quantized_parts(weight.mT if self.is_transposed else weight, self.kind)
        overwrite((x, self._layouts[name].stored(parts[name])) for name, x in self.named_buffers())

    def dequantized(self, chosen: sg.Tensor | None = None) -> sg.Tensor:
        """All of it in float32, lazily, or the rows or experts that are `chosen`."""
        return self.padded(chosen)[..., : self.inputs]

    def padded(self, chosen: sg.Tensor | None = None) -> sg.Tensor:
        """Like `dequantized`, but a row has whole blocks."""

        def part(name: str, x: sg.Tensor) -> sg.Tensor:
            plain = self._layouts[name].plain
            if chosen is None:
                return plain(x)
            is_stack = len(self.shape) > 2
            return plain(F.embedding(chosen, x)) if is_stack else F.embedding(chosen, plain(x))

        parts = {name: value_of(part(name, x)) for name, x in self.named_buffers()}
        return wrap(KINDS[self.kind].dequantized(parts))

    def _write(
        self, matrices: NDArray[Any], parts_of: Callable[[NDArray[Any]], Mapping[str, NDArray[Any]]]
    ) -> None:
        own = dict(self.named_buffers())
        stored = {name: np.empty(x.shape, x.dtype.numpy) for name, x in own.items()}
        step = max(PIECE // self.inputs // BLOCK_PANEL, 1) * BLOCK_PANEL
        for place in np.ndindex(self.shape[:-2]):
            for start in range(0, self.outputs, step):
                for name, part in parts_of(matrices[place][start : start + step]).items():
                    layout = self._layouts[name]
                    first, piece = start // layout.width, layout.stored(part)
                    stored[name][place][first : first + len(piece)] = piece
        overwrite((own[name], array) for name, array in stored.items())

    def _require(self, kinds: Iterable[str], what: str) -> None:
        if self.kind not in kinds:
            raise InputError(f"A {self.kind} matrix cannot {what}. Only {', '.join(kinds)} can.")

    def _layouts_on(self, device: str) -> dict[str, Panels]:
        kind, width = KINDS[self.kind], BLOCK_PANEL if device == "cpu" else 1
        weights = math.ceil(self.inputs / kind.block) * kind.block
        layouts = {
            name: Panels(
                (*self.shape[:-1], weights // part.weights, part.length),
                width,
                WORD if name in ("codes", "highs") else 1,
            )
            for name, part in kind.parts.items()
        }
        return VersionedDict(layouts)  # which `jit` need not compare on every call

    def _state_layouts(self) -> Iterable[tuple[str, Panels]]:
        return self._layouts.items()

    def _after_move(self) -> None:
        if (layouts := self._layouts_on(self.device)) != self._layouts:
            for name, x in list(self.named_buffers()):
                self.register_buffer(name, layouts[name].stored(self._layouts[name].plain(x)))
            self._layouts = layouts
