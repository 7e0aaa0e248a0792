"""Models that are written on the public API."""

from snuggrad.models.checkpoint import load
from snuggrad.models.from_config import blank
from snuggrad.models.gpt2 import GPT2, GPT2Config
from snuggrad.models.lora import add_lora, load_lora, merge_lora, save_lora
from snuggrad.models.resnet import ResNet
from snuggrad.models.sampling import Token
from snuggrad.models.saved import save

__all__ = [
    "GPT2",
    "GPT2Config",
    "ResNet",
    "Token",
    "add_lora",
    "blank",
    "load",
    "load_lora",
    "merge_lora",
    "save",
    "save_lora",
]
