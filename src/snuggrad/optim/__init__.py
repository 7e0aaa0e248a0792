"""Optimizers, schedules and loss scaling, with PyTorch's names and defaults."""

from snuggrad.optim import lr_scheduler
from snuggrad.optim.optimizer import Optimizer
from snuggrad.optim.rules import SGD, Adam, AdamW
from snuggrad.optim.scaler import GradScaler

__all__ = ["SGD", "Adam", "AdamW", "GradScaler", "Optimizer", "lr_scheduler"]
