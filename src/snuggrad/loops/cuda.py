"""Prints loop code as CUDA C that needs no headers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from snuggrad.core.dtypes import DType, bfloat16, float16, float32, float64, int32, int64, uint32
from snuggrad.core.index import terms_of
from snuggrad.loops import ir, ptx
from snuggrad.loops.c import CPrinter, index_dtype

_PACK = "template <class T, int N> struct __align__(sizeof(T) * N) Pack { T at[N]; };"
_TENSOR_MAP = "struct __align__(64) TensorMap { u64 opaque[16]; };"
_REINTERPRET = {
    float32: "__int_as_float",
    float64: "__longlong_as_double",
    int32: "__float_as_int",
    int64: "__double_as_longlong",
}
_CONVERSIONS = {
    float32: 'float to_float32(u16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));',
    float16: 'u16 to_float16(float x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));',
}
_PAIRED = (
    "__device__ inline u32 to_bfloat16(float low, float high) { u32 y; "
    'asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y; }'
)


def print_cuda(function: ir.Function) -> str:
    return _Printer(function).source()


class _Printer(CPrinter):
    language = "CUDA C"
    barrier = "__syncthreads();"

    def __init__(self, function: ir.Function) -> None:
        super().__init__(function)
        self.helpers: dict[str, None] = {}

    def opening(self) -> list[str]:
        function = self.function
        arguments = [f"{self.pointer(m)} __restrict__ {m.name}" for m in function.parameters]
        arguments += [
            f"const __grid_constant__ TensorMap m{n}" for n in range(len(function.tensor_maps))
        ]
        bounds = f"{function.thread.high + 1}, {function.resident}".removesuffix(", 0")
        return [
            self.typedefs("long long"),
            _PACK,
            *([_TENSOR_MAP] if function.tensor_maps else []),
            *self.helpers,
            f'extern "C" __global__ void __launch_bounds__({bounds})',
            *([f"__cluster_dims__({function.cluster})"] if function.cluster > 1 else []),
            f"{function.name}({', '.join(arguments)}) {{",
            "  extern __shared__ __align__(1024) char scratch[];",
            *(
                f"  {self.pointer(m)} {m.name} = ({self.pointer(m)})(scratch + {m.start});"
                for m in function.locals
            ),
            f"  {self.type(index_dtype(function.group))} group = blockIdx.x;",
            "  i32 thread = threadIdx.x;",
            *self.dependent_launch_prologue(),
        ]

    def dependent_launch_prologue(self) -> Iterator[str]:
        if not self.function.is_dependent_launch:
            return
        for number, share in self.function.prefetched.items():
            start = f"(const char*){self.function.parameters[number].name}"
            start += f" + (i64)group * {share.stride}"
            yield f"  if (thread == 0 && group < {share.groups})"
            yield f'    asm volatile("{ptx.PREFETCH} [%0], {share.nbytes};" :: "l"({start}));'
        steps = ptx.WAIT_FOR_PREVIOUS_KERNEL, ptx.START_NEXT_KERNEL
        order = " ".join(steps[::-1] if self.function.triggers_early else steps)
        # Compilers move loads of constant data past any fence, but not past a branch.
        wait = f"{order} mov.u64 %0, %%clock64;"
        yield f'  i64 now; asm volatile("{wait}" : "=l"(now) :: "memory");'
        yield "  if (now < 0) return;"

    def pointer(self, memory: ir.Memory, kind: str | None = None) -> str:
        return f"{'' if memory.is_written else 'const '}{kind or self.type(memory.dtype)}*"

    def wide_access(self, memory: ir.Memory, offset: str, count: int) -> tuple[str, str, list[str]]:
        kind = f"Pack<{self.type(memory.dtype)}, {count}>"
        place = f"*({self.pointer(memory, kind)})({memory.name} + {offset})"
        return kind, place, [f".at[{number}]" for number in range(count)]

    def wide_load(self, memory: ir.Memory, offset: str, count: int) -> tuple[str, str, list[str]]:
        """Load 16-bit floats as words, or the compiler repacks each after a masked load."""
        if not memory.dtype.is_half:
            return self.wide_access(memory, offset, count)
        kind = f"Pack<u32, {count // 2}>"
        place = f"*({self.pointer(memory, kind)})({memory.name} + {offset})"
        return kind, place, [f".at[{n // 2}] >> {n % 2 * 16}" for n in range(count)]

    def zero(self, kind: str) -> str:
        return "{}"

    def reinterpret(self, value: str, source: DType, dtype: DType) -> str:
        return f"{_REINTERPRET[dtype]}({value})"

    def convert_half(self, value: str, source: DType, dtype: DType) -> str:
        self.helpers[f"__device__ inline {_CONVERSIONS[dtype]} return y; }}"] = None
        return f"to_{dtype}({value})"

    def function_call(self, name: str, dtype: DType, arguments: Sequence[str]) -> str:
        return f"{name}{'f' if dtype is float32 else ''}({', '.join(arguments)})"

    def exchange(self, value: str, dtype: DType, distance: int) -> str:
        return f"__shfl_xor_sync(0xffffffffu, {value}, {distance})"

    def expression(self, expression: ir.Expression, result: ir.Value) -> Sequence[str]:
        if isinstance(expression, ir.Convert) and result.dtype is bfloat16:
            return self.rounded_in_pairs(self.values[expression.argument], result.name)
        return super().expression(expression, result)

    def lanewise(self, call: ir.Lanewise, result: ir.Value) -> Sequence[str]:
        opcode = ptx.ptx_of(call.intrinsic, call.attributes)
        self.values[result] = self.declare(result.name, result.dtype, ["0"] * result.lanes)
        places = ", ".join(f"%{n}" for n in range(1 + len(call.arguments)))
        inputs = (self.operands(argument, "") for argument in call.arguments)
        text = opcode.format(places) if "{}" in opcode else f"{opcode} {places}"
        for output, *others in zip(self.operands(result, "="), *inputs, strict=True):
            self.line(f'asm("{text};" : {output} : {", ".join(others)});')
        return self.values[result]

    def rounded_in_pairs(self, lanes: Sequence[str], name: str) -> list[str]:
        """The instruction that rounds a single bfloat16 is several times slower."""
        self.helpers[_PAIRED] = None
        pairs = itertools.zip_longest(lanes[::2], lanes[1::2], fillvalue="0")
        words = self.declare(f"{name}_pair", uint32, [f"to_bfloat16({a}, {b})" for a, b in pairs])
        rounded = [text for word in words for text in (f"(u16){word}", f"(u16)({word} >> 16)")]
        return self.declare(name, bfloat16, rounded[: len(lanes)])

    def intrinsic(self, call: ir.IntrinsicCall) -> None:
        text = ptx.ptx_of(call.intrinsic, call.attributes)
        written = [self.operands(register, "+") for register in call.registers]
        read = [self.operands(operand, "") for operand in call.inputs]
        numbers = itertools.count()
        places = [", ".join(f"%{next(numbers)}" for _ in lanes) for lanes in (*written, *read)]
        outputs, inputs = (", ".join(itertools.chain(*x)) for x in (written, read))
        self.line(f'asm volatile("{text.format(*places)}" : {outputs} : {inputs} : "memory");')

    def operands(self, operand: Any, prefix: str) -> list[str]:
        """The constraint and the value, for each lane. Indices and local addresses have 32 bits."""
        match operand:
            case ir.Value() | ir.Register():
                kind = (
                    "f" if operand.dtype is float32 else "l" if operand.dtype.itemsize == 8 else "r"
                )
                return [f'"{prefix}{kind}"({name})' for name in self.values[operand]]
            case ir.TensorMap():
                return [f'"l"(&m{self.function.tensor_maps.index(operand)})']
            case ir.Address(memory, offset) if memory.space is ir.Space.GLOBAL:
                # Added to the pointer, the constant becomes the instruction's own offset.
                constant = dict(terms_of(offset)).get((), 0)
                return [f'"l"({memory.name} + {self.index(offset - constant)} + {constant})']
            case ir.Address(memory, offset):
                start = self.index(memory.start + offset * memory.dtype.itemsize)
                return [f'"r"((u32)__cvta_generic_to_shared(scratch) + {start})']
        return [f'"r"((u32){self.index(operand)})']
