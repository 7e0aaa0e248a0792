"""Neural network layers, with PyTorch's names, defaults and state-dict keys."""

from snuggrad.nn import functional

__all__ = ["functional"]
