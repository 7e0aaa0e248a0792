"""The FlashAttention families, forward and backward. None of them materialises the scores."""

from snuggrad.generators.attention.cpu import BlockedAttention
from snuggrad.generators.attention.cpu_decode import CpuDecoding
from snuggrad.generators.attention.gpu_decode import GpuDecoding
from snuggrad.generators.attention.hopper import HopperAttention
from snuggrad.generators.attention.tiled import TiledAttention
from snuggrad.generators.attention.warp import WarpAttention
from snuggrad.generators.config import Config

# The first that applies to a kernel gives its default.
FAMILIES: tuple[type[Config], ...] = (
    CpuDecoding,
    BlockedAttention,
    GpuDecoding,
    HopperAttention,
    WarpAttention,
    TiledAttention,
)
