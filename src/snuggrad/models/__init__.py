"""Models that are written on the public API."""

from snuggrad.models.checkpoint import load
from snuggrad.models.gpt2 import GPT2, GPT2Config
from snuggrad.models.resnet import ResNet

__all__ = ["GPT2", "GPT2Config", "ResNet", "load"]
