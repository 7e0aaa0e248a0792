"""The processors that an export can be compiled for, and how its C code recognises them."""

from __future__ import annotations

import dataclasses

from snuggrad.core.target import Target
from snuggrad.runtime.cpu.compiler import Processor, this_processor
from snuggrad.runtime.cpu.device import describe

USUAL_THREADS = 4  # of a processor that is not at hand

_V1 = "+sse2"
_V2 = _V1 + ",+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+sahf"
_V3 = _V2 + ",+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt,+movbe"
_V4 = _V3 + ",+avx512f,+avx512cd,+avx512bw,+avx512dq,+avx512vl"
_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
NAMED = {
    "x86-64": Processor(_X86, "x86-64", _V1),
    "x86-64-v2": Processor(_X86, "x86-64-v2", _V2),
    "x86-64-v3": Processor(_X86, "x86-64-v3", _V3),
    "x86-64-v4": Processor(_X86, "x86-64-v4", _V4),
    "aarch64": Processor(_ARM, "generic", "+neon"),
    "aarch64-dotprod": Processor(_ARM, "generic", "+neon,+dotprod,+lse"),
}

# The features whose instructions LLVM may choose for our kernels, by the word that lists them.
# For x86 that is CPUID's leaf, subleaf and register, and for Arm the number of Linux's HWCAP.
_EAX, _EBX, _ECX, _EDX = range(4)
_WORDS = {
    "x86_64": {
        (1, 0, _ECX): {"sse3": 0, "pclmul": 1, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19}
        | {"sse4.2": 20, "movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29},
        (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "adx": 19}
        | {"avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
        (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11}
        | {"avx512bitalg": 12, "avx512vpopcntdq": 14},
        (7, 0, _EDX): {"avx512fp16": 23},
        (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
        (7, 1, _EDX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, "egpr": 21},
        (0x80000001, 0, _ECX): {"sahf": 0, "lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16}
        | {"tbm": 21},
    },
    "aarch64": {(1, 0, 0): {"lse": 8, "fullfp16": 10, "dotprod": 20}},
}


def architecture(processor: Processor) -> str:
    return processor.triple.partition("-")[0].replace("arm64", "aarch64")


def system(processor: Processor) -> str:
    return next((x for x in ("linux", "darwin", "windows") if x in processor.triple), "unknown")


def needs(processor: Processor) -> dict[str, tuple[int, int, int, int]]:
    """The word and the bit of each feature that its code may use."""
    features = processor.features.split(",")
    return {
        name: (*word, bit)
        for word, bits in _WORDS.get(architecture(processor), {}).items()
        for name, bit in bits.items()
        if f"+{name}" in features
    }


def this_one() -> Processor:
    """This machine's, with no feature that `needs` would miss."""
    own = this_processor()
    if architecture(own) == "x86_64":
        return dataclasses.replace(own, features=own.features.replace("+avx10.2", "-avx10.2"))
    if system(own) == "darwin":
        return dataclasses.replace(own, name="apple-m1", features="")
    features = ",".join(f"+{x}" for x in needs(own))  # a name would imply many more
    return Processor(own.triple, "generic", features)


def obstacle(processor: Processor) -> str | None:
    """Why this machine cannot run its code."""
    own = this_processor()
    if (architecture(own), system(own)) != (architecture(processor), system(processor)):
        return f"it is compiled for {processor.triple}, and this machine is {own.triple}"
    if missing := [x for x in needs(processor) if x not in needs(own)]:
        return f"this processor lacks {', '.join(missing)}"
    return None


def target_of(name: str, threads: int) -> Target:
    """Nothing in it depends on this machine."""
    return dataclasses.replace(
        describe(NAMED[name]),
        name=name,
        cores=threads or USUAL_THREADS,
        memory_bytes=1 << 46,
        max_buffer_bytes=1 << 46,
        cache_bytes=8 << 20,
        core_cache_bytes=512 << 10,
    )
