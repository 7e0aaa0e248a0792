"""The families for attention and its gradients. None of them stores the scores."""

from snuggrad.generators.config import Config
from snuggrad.generators.hopper_attention import HopperAttention

# The first that applies to a kernel gives its default.
FAMILIES: tuple[type[Config], ...] = (HopperAttention,)
