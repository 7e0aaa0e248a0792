"""Prints OpenCL C in which any parameter may be an image (texture), addressed by flat offset."""

from __future__ import annotations

from snuggrad.core.dtypes import float16, float32
from snuggrad.core.errors import VerificationError
from snuggrad.core.image import CHANNELS
from snuggrad.loops import ir
from snuggrad.loops.opencl import OpenClPrinter

_HELPERS = """\
static int2 texel(int offset, int width) { return (int2)(offset / 4 % width, offset / 4 / width); }
static float channel(float4 t, int n) { return n & 2 ? (n & 1 ? t.w : t.z) : (n & 1 ? t.y : t.x); }\
"""


class SplitTexel(VerificationError):
    """A thread would write only part of a texel, which images do not allow."""


def print_opencl(function: ir.Function) -> str:
    return _ImagePrinter(function).source()


class _ImagePrinter(OpenClPrinter):
    def __init__(self, function: ir.Function) -> None:
        super().__init__(function)
        self.images = {function.parameters[n]: image for n, image in function.images.items()}

    def opening(self) -> list[str]:
        return [_HELPERS, *super().opening()] if self.images else super().opening()

    def parameter(self, memory: ir.Memory) -> tuple[str, str]:
        if memory not in self.images:
            return super().parameter(memory)
        access = "__write_only" if memory.is_written else "__read_only"
        return f"{access} image2d_t {memory.name}, u64 {memory.name}_at", ""

    def load(self, load: ir.Load, result: ir.Value) -> list[str]:
        memory, offset, valid = load.memory, load.offset, load.valid
        if memory not in self.images:
            return super().load(load, result)
        is_whole = self.access_width(memory, offset, valid, result.lanes) >= CHANNELS
        lanes: list[str] = []
        for lane in range(0, result.lanes, CHANNELS if is_whole else 1):
            name, at = f"w{next(self.numbers)}", self.index(offset, lane)
            guard = f"(float4)(0); if {self.holds(valid, lane)} {name} = " if valid else ""
            self.line(f"float4 {name} = {guard}read_imagef({self._place(memory, at)});")
            lanes += [f"{name}.{c}" for c in "xyzw"] if is_whole else [f"channel({name}, {at})"]
        if memory.dtype is float16:  # the image functions take and give float32, and lose nothing
            lanes = [self.convert_half(x, float32, float16) for x in lanes]
        return self.declare(result.name, result.dtype, lanes)

    def store(self, store: ir.Store) -> None:
        memory, offset, valid = store.memory, store.offset, store.valid
        if memory not in self.images:
            return super().store(store)
        values = self.values[store.value]
        if self.access_width(memory, offset, valid, len(values)) < CHANNELS:
            raise SplitTexel(f"{self.function.name} writes part of a texel of {memory.name}.")
        if memory.dtype is float16:
            values = [self.convert_half(x, float16, float32) for x in values]
        for lane in range(0, len(values), CHANNELS):
            guard = f"if {self.holds(valid, lane)} " if valid else ""
            place, texel = self._place(memory, self.index(offset, lane)), values[lane:][:CHANNELS]
            self.line(f"{guard}write_imagef({place}, (float4)({', '.join(texel)}));")

    def _place(self, memory: ir.Memory, offset: str) -> str:
        return f"{memory.name}, texel({offset}, {self.images[memory].width})"
