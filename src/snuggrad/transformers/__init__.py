"""transformers' `Trainer`, with each step planned and run by snuggrad."""

from snuggrad.transformers.trainer import Trainer

__all__ = ["Trainer"]
