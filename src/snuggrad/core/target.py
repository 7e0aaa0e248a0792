"""What the compiler knows about a device."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal, get_args

from snuggrad.core.capabilities import Capabilities, capabilities_of
from snuggrad.core.decisions import Decisions
from snuggrad.core.dtypes import DType, bfloat16, float16

Language = Literal["llvm", "cuda", "opencl"]
LANGUAGES: tuple[str, ...] = get_args(Language)


@dataclass(frozen=True)
class Target:
    """A device's limits and features. Fusion, generators and planning see this, never the device.

    On a CPU, a work-group is one task of the thread pool, and has a single thread.
    """

    language: Language
    name: str
    architecture: str  # LLVM's name for a CPU, or CUDA's `sm_90`
    cores: int  # threads of a CPU, or compute units of a GPU
    memory_bytes: int
    max_buffer_bytes: int
    cache_bytes: int  # the last level
    local_bytes: int  # local memory (CUDA's shared memory) that one work-group may use
    vector_bytes: int = 16
    vector_registers: int = 0  # CPUs only, also behind OpenCL
    core_cache_bytes: int = 0  # the largest cache that a CPU core has to itself
    max_threads: int = 1  # in one work-group
    subgroup: int = 1  # threads that can exchange registers with shuffles: a warp
    max_operands: int = 48  # buffers that one kernel may take
    alignment: int = 64
    has_float64: bool = True
    has_bfloat16: bool = False  # an instruction that rounds to it
    allows_tf32: bool = False  # the user lets tensor cores round float32 factors to 11 bits
    image_channel_bytes: int = 0  # 4 or 2 if matrices are kept in images, of float32 or float16
    image_width: int = 0  # the limit, in texels
    image_height: int = 0
    image_pitch: int = 1  # a row of an image takes a multiple of this many bytes
    has_vnni: bool = False  # x86's dot product of four bytes, at the full width of its vectors
    has_pmaddubsw: bool = False  # x86's of two bytes, likewise, whose sum saturates at 16 bits
    has_sdot: bool = False  # Arm's dot product of four signed bytes
    has_bfloat16_dot: bool = False  # AVX-512's of two bfloat16, where it is faster than two FMAs
    has_fma: bool = True  # x86 processors from before 2013, and many Atoms, do not
    converts_float16: bool = True  # to and from float32 with an instruction: F16C on x86

    @property
    def backend(self) -> str:
        """The name under which its capabilities and its printer are registered."""
        return "opencl-cpu" if self.is_cpu_driver else self.language

    @property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.backend, self.architecture)

    @property
    def decisions(self) -> Decisions | None:
        """What autotuning has chosen, if it is a `TunedTarget`."""
        return None

    @property
    def is_cpu(self) -> bool:
        return self.language == "llvm"

    @property
    def is_cpu_driver(self) -> bool:
        """OpenCL on a CPU, which is fastest with single-thread work-groups and explicit vectors."""
        return (
            self.language == "opencl" and self.vector_registers > 0 and not self.image_channel_bytes
        )

    @property
    def operand_alignment(self) -> int:
        """The bytes that generated code may take the address of an operand to be a multiple of."""
        return self.capabilities.operand_alignment

    def has_mma_for(self, dtype: DType) -> bool:
        """Whether warp-level tensor cores (`mma.sync`) multiply this 16-bit float."""
        is_float16 = dtype is float16 and self.capabilities.has_float16_mma
        return is_float16 or (dtype is bfloat16 and self.has_mma)

    @property
    def has_mma(self) -> bool:
        """Warp-level tensor cores for float16, bfloat16 and TF32 alike."""
        return self.capabilities.has_mma

    @property
    def uses_tf32(self) -> bool:
        return self.allows_tf32 and self.has_mma

    @property
    def has_wgmma(self) -> bool:
        """Hopper's warpgroup-level tensor cores (`wgmma`), with TMA and clusters."""
        return self.capabilities.has_wgmma

    @property
    def has_dependent_launch(self) -> bool:
        """Programmatic dependent launch: a kernel may start while the previous one still runs."""
        return self.capabilities.has_dependent_launch


@dataclass(frozen=True, kw_only=True)
class TunedTarget(Target):
    """A target for fusion and planning, whose passes ask it before they follow their formulas."""

    tuned: Decisions

    @classmethod
    def of(cls, target: Target, decisions: Decisions) -> TunedTarget:
        return cls(**{x.name: getattr(target, x.name) for x in fields(Target)}, tuned=decisions)

    @property
    def decisions(self) -> Decisions:
        return self.tuned
