"""Wraps a user's custom kernel in one that takes its arguments as generated kernels do.

The wrapper passes inputs as pointers to const, and any other use of them is made an error. So the
device's own compiler refuses a kernel that could change a value.
"""

from __future__ import annotations

from dataclasses import dataclass

from snuggrad.core.dtypes import DType, Kind
from snuggrad.core.target import Target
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
class _Dialect:
    """How a language spells the wrapper. In the patterns, `{n}` is the number of an operand."""

    template: str
    parameter: str
    input: str
    output: str
    scalar: str  # the first element of an operand
    long: str  # the 64-bit integer,
    word: str  # and the same without a sign

    def type(self, dtype: DType) -> str:
        if dtype.is_float:
            return {4: "float", 8: "double"}[dtype.itemsize]
        name = {1: "char", 2: "short", 4: "int", 8: self.long}[dtype.itemsize]
        return f"{'unsigned' if dtype.kind is Kind.UNSIGNED else 'signed'} {name}"


# By `Capabilities.user_kernel_language`.
_DIALECTS = {
    "cuda": _Dialect(
        _CUDA,
        parameter="char* sg_{n}",
        input="sg_input{{sg_{n}}}",
        output="sg_output{{sg_{n}}}",
        scalar="*(const {type}*)(sg_{n})",
        long="long long",
        word="unsigned long long",
    ),
    "opencl": _Dialect(
        _OPENCL,
        parameter="__global char* sg_{n}, ulong sg_at_{n}",
        input="(__global const void*)(sg_{n} + sg_at_{n})",
        output="(__global void*)(sg_{n} + sg_at_{n})",
        scalar="*(__global const {type}*)(sg_{n} + sg_at_{n})",
        long="long",
        word="ulong",
    ),
}


@dataclass(frozen=True)
class AsWritten:
    """The config of a user's kernel: the threads of a work-group along each axis."""

    group: tuple[int, ...]


def entry_name(name: str) -> str:
    return f"launch_{name}"


def alone(name: str, text: str, target: Target) -> str:
    """The user's text under a wrapper that does nothing, to see whether it builds."""
    template = _dialect(target).template
    return template.format(text=text, entry=entry_name(name), parameters="int sg_0", body="")


def wrapped(kernel: Kernel, target: Target) -> str:
    anchor, dialect = kernel.anchor_as(UserSource), _dialect(target)
    written, operands = {store.operand for store in kernel.stores}, range(len(kernel.operands))
    lines: list[str] = []

    def passed(argument: int | Literal | Load) -> str:
        match argument:
            case Literal(dtype, bits):
                name, kind = f"sg_number_{len(lines)}", dialect.type(dtype)
                fields = f"{dialect.word} bits; {kind} sg_value;"
                lines.append(f"union {{ {fields} }} {name} = {{{bits:#x}u}};")
                return f"{name}.sg_value"
            case Load(dtype, operand):
                return dialect.scalar.format(n=operand, type=dialect.type(dtype))
        return (dialect.output if argument in written else dialect.input).format(n=argument)

    call = f"{anchor.user.name}({', '.join(map(passed, anchor.arguments))});"
    return dialect.template.format(
        text=anchor.user.text,
        entry=entry_name(anchor.user.name),
        parameters=", ".join(dialect.parameter.format(n=n) for n in operands),
        body="\n".join(f"  {line}" for line in (*lines, call)),
    )


def _dialect(target: Target) -> _Dialect:
    language = target.capabilities.user_kernel_language
    assert language is not None, "sg.kernel refuses such a device"
    return _DIALECTS[language]
