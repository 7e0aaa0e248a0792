"""Learning-rate schedules. Each is a formula of a counter on the device, so `jit` can step it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import flush
from snuggrad.frontend.base.transaction import atomic, on_rollback
from snuggrad.frontend.base.versions import Stateful
from snuggrad.frontend.tensor import Tensor
from snuggrad.optim.hyperparameter import Hyperparameter
from snuggrad.optim.optimizer import Optimizer

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "SequentialLR",
    "StepLR",
]


class LRScheduler(Stateful):
    """A subclass sets its own attributes, calls this constructor, and defines `rate`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, groups = optimizer, optimizer.param_groups
        self.base_lrs: list[float] = [x.setdefault("initial_lr", x["lr"]) for x in groups]
        self._count = Hyperparameter(-1, groups[0].knob("lr").tensor.device)
        self.step()

    def rate(self, step: Tensor, base: float) -> Tensor | float:
        """The rate at `step`, a float tensor, for a group that started at `base`."""
        raise NotImplementedError

    @property
    def last_epoch(self) -> int:
        return int(self._count.get())

    @atomic
    def step(self) -> None:
        if active.capture:
            active.capture.watch((self, self.rate), "the schedule")
        knobs = [group.knob("lr") for group in self.optimizer.param_groups]
        self._count.set(self._count.follow(knobs[0].tensor.device) + 1)
        for knob, base in zip(knobs, self.base_lrs, strict=False):
            knob.set(self.rate(self._count.tensor.copy(), base))
        flush([self._count.tensor, *(knob.tensor for knob in knobs)])

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    @atomic
    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs)}

    @atomic
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "last_epoch" not in state_dict or len(state_dict.get("base_lrs", ())) != len(
            self.base_lrs
        ):
            raise InputError("A schedule's state dict has last_epoch, and base_lrs for each group.")
        on_rollback(functools.partial(self.base_lrs.__setitem__, slice(None), self.base_lrs[:]))
        self.base_lrs[:] = state_dict["base_lrs"]
        self._count.set(state_dict["last_epoch"] - 1)
        self.step()


def _positive(count: int, name: str) -> int:
    if not count > 0:
        raise InputError(f"{name} must be positive, not {count}.")
    return count


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(step)`. That gets an int or, under `jit`, a tensor."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[Any], Any]) -> None:
        if not callable(lr_lambda):
            raise InputError("lr_lambda must be one function, which serves every group.")
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: float) -> Any:
        return base * self.lr_lambda(step if active.capture else int(step))


class StepLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = _positive(step_size, "step_size"), gamma
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: float) -> Tensor:
        return base * self.gamma ** (step // self.step_size)


class ExponentialLR(StepLR):
    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class MultiStepLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, milestones: Sequence[int], gamma: float = 0.1) -> None:
        self.milestones, self.gamma = tuple(milestones), gamma
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: float) -> Tensor:
        passed = sum((step >= milestone for milestone in self.milestones), xp.zeros_like(step))
        return base * self.gamma**passed


class ConstantLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5) -> None:
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: float) -> Tensor:
        return xp.where(step < self.total_iters, base * self.factor, xp.full_like(step, base))


class LinearLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        self.start_factor, self.end_factor = start_factor, end_factor
        self.total_iters = _positive(total_iters, "total_iters")
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: float) -> Tensor:
        done = xp.minimum(step / self.total_iters, 1)
        return base * (self.start_factor + (self.end_factor - self.start_factor) * done)


class CosineAnnealingLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = _positive(T_max, "T_max"), eta_min
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: float) -> Tensor:
        return (
            self.eta_min + (base - self.eta_min) * (1 + (step * (math.pi / self.T_max)).cos()) / 2
        )


class SequentialLR(LRScheduler):
    """Each of `schedulers` in turn. At a milestone the next starts from its own step 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if len(schedulers) != len(milestones) + 1 or sorted(milestones) != list(milestones):
            raise InputError("SequentialLR needs rising milestones, one fewer than schedulers.")
        self.schedulers, self.milestones = tuple(schedulers), tuple(milestones)
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: float) -> Tensor:
        rate = xp.zeros_like(step)
        for scheduler, start in zip(self.schedulers, (0, *self.milestones), strict=True):
            rate = xp.where(step >= start, scheduler.rate(xp.maximum(step - start, 0), base), rate)
        return rate
