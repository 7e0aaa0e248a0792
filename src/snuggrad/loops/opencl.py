"""Prints loop code as OpenCL C 1.2. Each buffer is two arguments: a block, and a byte offset."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.dtypes import DType, float16, float64
from snuggrad.loops import ir
from snuggrad.loops.c import CPrinter, in_lane, index_dtype

_BUILT_IN = {"8": "char", "16": "short", "32": "int", "64": "long"}

# The runtime defines NATIVE_HALF where cl_khr_fp16 rounds as the other conversions do.
NATIVE_HALF = "SG_NATIVE_HALF"
FLOAT16_HELPERS = f"""\
#ifdef {NATIVE_HALF}
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
static float from_half(u16 bits) {{ return (float)as_half(bits); }}
static u16 to_half(float x) {{ return as_ushort((half)x); }}
#else
static float from_half(u16 bits) {{ return vload_half(0, (const __private half*)&bits); }}
static u16 to_half(float x) {{ u16 y; vstore_half_rte(x, 0, (__private half*)&y); return y; }}
#endif\
"""
_SUBGROUP_SIZE = """\
#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#ifdef cl_intel_required_subgroup_size
__attribute__((intel_reqd_sub_group_size({})))
#endif\
"""
# OpenCL does not promise that a subgroup has consecutive local ids, so threads count by subgroup.
_THREAD_BY_SUBGROUP = "get_sub_group_id()*get_max_sub_group_size() + get_sub_group_local_id()"


class OpenClPrinter(CPrinter):
    language = "OpenCL C"
    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"
    uses_float16 = False

    def opening(self) -> list[str]:
        function = self.function
        threads = function.thread.high + 1
        # Threads that share nothing may be grouped as the driver sees fit.
        is_alone = threads == 1 and not function.local_bytes
        thread = _THREAD_BY_SUBGROUP if function.subgroup > 1 else "get_local_id(0)"
        required_size = f"__attribute__((reqd_work_group_size({threads}, 1, 1)))"
        dtypes = {x.dtype for x in (*self.values, *function.parameters)}
        parameters = [self.parameter(memory) for memory in function.parameters]
        return [
            "#pragma OPENCL FP_CONTRACT OFF",
            *(["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] if float64 in dtypes else []),
            self.typedefs("long"),
            *([FLOAT16_HELPERS] if self.uses_float16 else []),
            *([_SUBGROUP_SIZE.format(function.subgroup)] if function.subgroup > 1 else []),
            "__kernel" if is_alone else f"__kernel {required_size}",
            f"void {function.name}({', '.join(taken for taken, _ in parameters)}) {{",
            *map(self.local, function.locals),
            *(line for _, line in parameters if line),
            f"  {self.type(index_dtype(function.group))} group = "
            + ("get_global_id(0);" if is_alone else "get_group_id(0);"),
            f"  i32 thread = {0 if is_alone else thread};",
        ]

    def local(self, memory: ir.Memory) -> str:
        if not memory.size:  # C has no empty arrays
            return f"  {self.pointer(memory)} {memory.name} = 0;"
        array = f"{self.type(memory.dtype)} {memory.name}[{memory.size}]"
        return f"  __local {array} __attribute__((aligned(16)));"

    def parameter(self, memory: ir.Memory) -> tuple[str, str]:
        """How the kernel takes `memory`, and the line that then names it."""
        name, pointer = memory.name, self.pointer(memory)
        return (
            f"__global char* restrict {name}_block, u64 {name}_at",
            f"  {pointer} {name} = ({pointer})({name}_block + {name}_at);",
        )

    def holds(self, conditions: ir.Conditions, lane: int) -> str:
        """Clang warns of a constant beside `&&`, and some drivers print that to the terminal."""
        at_lane = [in_lane(x, lane) for x in conditions]
        if any(isinstance(x, int) and x < 0 for x in at_lane):
            return "(0)"
        varying = tuple(x for x in at_lane if not isinstance(x, int))
        return super().holds(varying, lane) if varying else "(1)"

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

    def exchange(self, value: str, dtype: DType, distance: int) -> str:
        shuffled = self.type(dtype) if dtype.itemsize >= 4 else "i32"  # as every driver can
        return f"sub_group_shuffle_xor(({shuffled}){value}, {distance}u)"

    def function_call(self, name: str, dtype: DType, arguments: Sequence[str]) -> str:
        return f"{name}({', '.join(arguments)})"
