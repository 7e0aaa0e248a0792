"""Compiles CUDA C with NVRTC, which needs neither a GPU nor a toolkit."""

from __future__ import annotations

from cuda.bindings import nvrtc

from snuggrad.core.errors import CompileError

OPTIONS = ("--fmad=false",)  # a value computed twice must not depend on what was fused into it


def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def architectures() -> list[int]:
    return list(nvrtc.nvrtcGetSupportedArchs()[1])


def compile_cuda(text: str, architecture: str, output: str = "CUBIN") -> bytes:
    """`output` is "CUBIN" or "PTX"."""
    if architecture == "sm_90":
        architecture = "sm_90a"  # enables Hopper's own instructions, such as wgmma
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    try:
        options = [option.encode() for option in (f"-arch={architecture}", *OPTIONS)]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompileError(f"NVRTC refused a kernel: {log[:-1].decode()}\n{text}")
        code = bytearray(getattr(nvrtc, f"nvrtcGet{output}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{output}")(program, code)
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
