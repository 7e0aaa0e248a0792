"""Wraps a kernel that a user wrote in one that takes its arguments as generated kernels do.

The wrapper passes inputs as pointers to const, and any other use of them is made an error. So the
device's own compiler refuses a kernel that could change a value.
"""

from __future__ import annotations

from dataclasses import dataclass

from snuggrad.core.dtypes import DType, Kind
from snuggrad.fusion.kernel import Kernel, Literal, Load, UserSource

_OPENCL = """\
{text}
#pragma clang diagnostic error "-Wincompatible-pointer-types"
#pragma clang diagnostic error "-Wint-conversion"
__kernel void {entry}({parameters}) {{
{body}
}}
"""

# One kernel cannot call another here, so the user's becomes a plain function.
_CUDA = """\
#undef __global__
#undef __launch_bounds__
#define __global__ __device__
#define __launch_bounds__(...)
#line 1
{text}
struct sg_input {{
  const char* at;
  template <class T> __device__ operator const T*() const {{ return (const T*)at; }}
}};
struct sg_output {{
  char* at;
  template <class T> __device__ operator T*() const {{ return (T*)at; }}
}};
extern "C" __attribute__((global)) void {entry}({parameters}) {{
{body}
}}
"""


@dataclass(frozen=True)
class AsWritten:
    """The config of a user's kernel: the threads of a work-group along each axis."""

    group: tuple[int, ...]


def entry_name(name: str) -> str:
    return f"launch_{name}"


def alone(name: str, text: str, language: str) -> str:
    """The user's text under a wrapper that does nothing, to see whether it builds."""
    template = _CUDA if language == "cuda" else _OPENCL
    return template.format(text=text, entry=entry_name(name), parameters="int sg_0", body="")


def wrapped(kernel: Kernel, language: str) -> str:
    anchor, is_cuda = kernel.anchor_as(UserSource), language == "cuda"
    written, operands = {store.operand for store in kernel.stores}, range(len(kernel.operands))
    space, lines = "" if is_cuda else "__global ", list[str]()

    def address(n: int) -> str:
        return f"sg_{n}" if is_cuda else f"sg_{n} + sg_at_{n}"

    def passed(argument: int | Literal | Load) -> str:
        match argument:
            case Literal(dtype, bits):
                name, kind = f"sg_number_{len(lines)}", _c_type(dtype, is_cuda)
                word = "unsigned long long" if is_cuda else "ulong"
                lines.append(f"union {{ {word} bits; {kind} sg_value; }} {name} = {{{bits:#x}u}};")
                return f"{name}.sg_value"
            case Load(dtype, operand):
                return f"*({space}const {_c_type(dtype, is_cuda)}*)({address(operand)})"
        if is_cuda:
            return f"{'sg_output' if argument in written else 'sg_input'}{{{address(argument)}}}"
        return f"({space}{'const ' * (argument not in written)}void*)({address(argument)})"

    call = f"{anchor.user.name}({', '.join(map(passed, anchor.arguments))});"
    parameters = (f"{space}char* sg_{n}" + f", ulong sg_at_{n}" * (not is_cuda) for n in operands)
    return (_CUDA if is_cuda else _OPENCL).format(
        text=anchor.user.text,
        entry=entry_name(anchor.user.name),
        parameters=", ".join(parameters),
        body="\n".join(f"  {line}" for line in (*lines, call)),
    )


def _c_type(dtype: DType, is_cuda: bool) -> str:
    if dtype.is_float:
        return {4: "float", 8: "double"}[dtype.itemsize]
    name = {1: "char", 2: "short", 4: "int", 8: "long long" if is_cuda else "long"}[dtype.itemsize]
    return f"{'unsigned' if dtype.kind is Kind.UNSIGNED else 'signed'} {name}"
