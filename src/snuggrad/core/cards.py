"""Common NVIDIA cards, as their maker's data sheets and architecture papers give them."""

from __future__ import annotations

from dataclasses import dataclass

from snuggrad.core.target import Target

# The shared memory that one block may ask for, in KiB, by compute capability.
_LOCAL_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
PCIE3, PCIE4, PCIE5 = 15.75, 31.5, 63.0  # GB/s each way, over 16 lanes


@dataclass(frozen=True)
class Card:
    """Its rates are peaks at the boost clock."""

    name: str
    capability: int
    cores: int  # SMs
    gigahertz: float
    memory_gib: float  # less the sixteenth that ECC takes of GDDR, where it is on by default
    cache_mib: int
    memory_gb_per_second: float
    float32_tflops: float
    half_tflops: float  # dense, on tensor cores, with float32 accumulators
    bus_gb_per_second: float

    @property
    def target(self) -> Target:
        """The driver and its context take a fortieth of the memory, and at least 512 MiB."""
        whole = int(self.memory_gib * (1 << 30))
        usable = whole - max(whole // 40, 512 << 20) >> 20 << 20
        return Target(
            language="cuda",
            name=f"NVIDIA {self.name}",
            architecture=f"sm_{self.capability}",
            cores=self.cores,
            memory_bytes=usable,
            max_buffer_bytes=usable,
            cache_bytes=self.cache_mib << 20,
            local_bytes=_LOCAL_KIB[self.capability] << 10,
            max_threads=1024,
            subgroup=32,
            alignment=256,
            has_bfloat16=self.capability >= 80,
        )


CARDS = {
    "t4": Card("T4", 75, 40, 1.59, 15, 4, 320, 8.1, 65, PCIE3),
    "rtx3060": Card("RTX 3060", 86, 28, 1.78, 12, 3, 360, 12.7, 25.5, PCIE4),
    "rtx3070": Card("RTX 3070", 86, 46, 1.73, 8, 4, 448, 20.3, 40.6, PCIE4),
    "rtx3080": Card("RTX 3080", 86, 68, 1.71, 10, 5, 760, 29.8, 59.5, PCIE4),
    "rtx3090": Card("RTX 3090", 86, 82, 1.70, 24, 6, 936, 35.6, 71.2, PCIE4),
    "rtx4060": Card("RTX 4060", 89, 24, 2.46, 8, 24, 272, 15.1, 30.2, PCIE4 / 2),
    "rtx4070": Card("RTX 4070", 89, 46, 2.48, 12, 36, 504, 29.1, 58.3, PCIE4),
    "rtx4080": Card("RTX 4080", 89, 76, 2.51, 16, 64, 717, 48.7, 97.5, PCIE4),
    "rtx4090": Card("RTX 4090", 89, 128, 2.52, 24, 72, 1008, 82.6, 165.2, PCIE4),
    "rtx5080": Card("RTX 5080", 120, 84, 2.62, 16, 64, 960, 56.3, 112.6, PCIE5),
    "rtx5090": Card("RTX 5090", 120, 170, 2.41, 32, 96, 1792, 104.8, 209.5, PCIE5),
    "l4": Card("L4", 89, 58, 2.04, 22.5, 48, 300, 30.3, 121, PCIE4),
    "l40s": Card("L40S", 89, 142, 2.52, 45, 96, 864, 91.6, 362, PCIE4),
    "a10": Card("A10", 86, 72, 1.70, 22.5, 6, 600, 31.2, 125, PCIE4),
    "a100-40gb": Card("A100 40GB", 80, 108, 1.41, 40, 40, 1555, 19.5, 312, PCIE4),
    "a100": Card("A100", 80, 108, 1.41, 80, 40, 2039, 19.5, 312, PCIE4),
    "h100": Card("H100", 90, 132, 1.98, 80, 50, 3350, 67, 989, PCIE5),
    "h200": Card("H200", 90, 132, 1.98, 141, 50, 4800, 67, 989, PCIE5),
}


def nearest_card(target: Target) -> Card:
    """The card that is most like a GPU: by architecture, then by cores, then by memory."""
    return min(
        CARDS.values(),
        key=lambda card: (
            f"sm_{card.capability}" != target.architecture,
            abs(card.cores - target.cores),
            abs(card.target.memory_bytes - target.memory_bytes),
        ),
    )
