"""Prints loop code as OpenCL C 1.2. Each buffer is two arguments: a block, and a byte offset."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.dtypes import DType, float16, float64
from snuggrad.loops import ir
from snuggrad.loops.c import CPrinter, index_dtype

_BUILT_IN = {"8": "char", "16": "short", "32": "int", "64": "long"}

# These work without cl_khr_fp16, which most drivers lack.
_FLOAT16_HELPERS = """\
static float from_half(u16 bits) { return vload_half(0, (const __private half*)&bits); }
static u16 to_half(float x) { u16 y; vstore_half_rte(x, 0, (__private half*)&y); return y; }\
"""


class OpenClPrinter(CPrinter):
    language = "OpenCL C"
    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"
    uses_float16 = False

    def opening(self) -> list[str]:
        function = self.function
        threads = function.thread.high + 1
        # Threads that share nothing may be grouped as the driver sees fit.
        is_alone = threads == 1 and not function.locals
        required_size = f"__attribute__((reqd_work_group_size({threads}, 1, 1)))"
        dtypes = {x.dtype for x in (*self.values, *function.parameters)}
        parameters = [self.parameter(memory) for memory in function.parameters]
        return [
            "#pragma OPENCL FP_CONTRACT OFF",
            *(["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] if float64 in dtypes else []),
            self.typedefs("long"),
            *([_FLOAT16_HELPERS] if self.uses_float16 else []),
            "__kernel" if is_alone else f"__kernel {required_size}",
            f"void {function.name}({', '.join(taken for taken, _ in parameters)}) {{",
            *(
                f"  __local {self.type(m.dtype)} {m.name}[{m.size}] __attribute__((aligned(16)));"
                for m in function.locals
            ),
            *(line for _, line in parameters if line),
            f"  {self.type(index_dtype(function.group))} group = "
            + ("get_global_id(0);" if is_alone else "get_group_id(0);"),
            f"  i32 thread = {0 if is_alone else 'get_local_id(0)'};",
        ]

    def parameter(self, memory: ir.Memory) -> tuple[str, str]:
        """How the kernel takes `memory`, and the line that then names it."""
        name, pointer = memory.name, self.pointer(memory)
        return (
            f"__global char* restrict {name}_block, u64 {name}_at",
            f"  {pointer} {name} = ({pointer})({name}_block + {name}_at);",
        )

    def pointer(self, memory: ir.Memory, kind: str | None = None) -> str:
        const = "" if memory.is_written else "const "
        return f"{const}__{memory.space.value} {kind or self.type(memory.dtype)}*"

    def built_in(self, dtype: DType) -> str:
        name = self.type(dtype)
        return ("u" if name[0] == "u" else "") + _BUILT_IN.get(name[1:], name)

    def wide_access(self, memory: ir.Memory, offset: str, count: int) -> tuple[str, str, list[str]]:
        kind = f"{self.built_in(memory.dtype)}{count}"
        place = f"*({self.pointer(memory, kind)})({memory.name} + {offset})"
        return kind, place, [f".s{number:x}" for number in range(count)]

    def zero(self, kind: str) -> str:
        return f"({kind})(0)"

    def reinterpret(self, value: str, source: DType, dtype: DType) -> str:
        return f"as_{self.built_in(dtype)}({value})"

    def convert_half(self, value: str, source: DType, dtype: DType) -> str:
        self.uses_float16 = True
        return f"{'to_half' if dtype is float16 else 'from_half'}({value})"

    def function_call(self, name: str, dtype: DType, arguments: Sequence[str]) -> str:
        return f"{name}({', '.join(arguments)})"
