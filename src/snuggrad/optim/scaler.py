"""Loss scaling, which keeps small float16 gradients from becoming zero."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.context import active, no_grad, switched
from snuggrad.frontend.base.handle import flush, of_each_shard, shard_of, sharded
from snuggrad.frontend.base.transaction import atomic, on_rollback
from snuggrad.frontend.base.versions import Stateful
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.functional.precision import widened
from snuggrad.optim.hyperparameter import Hyperparameter
from snuggrad.optim.optimizer import Optimizer

_LARGEST_SCALE = 2.0**127  # in float32


class GradScaler(Stateful):
    """`scale(loss).backward()`, `step(optimizer)`, `update()`. Skipping is done on the device."""

    def __init__(
        self,
        *,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not (init_scale > 0 and 0 < backoff_factor < 1 < growth_factor and growth_interval > 0):
            raise InputError(
                "GradScaler needs 0 < backoff_factor < 1 < growth_factor, and a positive "
                "init_scale and growth_interval."
            )
        self.growth_factor, self.backoff_factor = growth_factor, backoff_factor
        self.growth_interval, self.enabled = growth_interval, enabled
        self._scale, self._good_steps, self._overflows = (
            Hyperparameter(x, None) for x in (init_scale, 0, 0)
        )
        self._unscaled: dict[Optimizer, Tensor] = {}  # until its step: whether it overflowed

    def _on(self, device: str) -> list[Tensor]:
        if active.capture:
            active.capture.watch(self, "the scaler")
        return [knob.follow(device) for knob in (self._scale, self._good_steps, self._overflows)]

    def _journal_unscaled(self) -> None:
        before = dict(self._unscaled)

        def restore() -> None:
            self._unscaled.clear()
            self._unscaled.update(before)

        on_rollback(restore)

    def scale(self, loss: Tensor) -> Tensor:
        if not self.enabled:
            return loss
        return widened(loss) * self._on(loss.device)[0].astype(loss.dtype.computed_as)

    @atomic
    @no_grad()
    @switched(may_flush=False)
    def unscale_(self, optimizer: Optimizer) -> None:
        """Bring the gradients to their true size, as clipping needs. Otherwise `step` does it."""
        if optimizer in self._unscaled:
            raise InputError("unscale_ has already been called since this optimizer's last step.")
        gradients = [x.grad for x in optimizer._with_gradients() if x.grad is not None]
        if self.enabled and gradients:
            _, _, overflows = self._on(home := self._scale.tensor.device)
            for g in (shards := [*map(shard_of, gradients)]):
                g *= (1 / self._scale.on(g.device)).astype(g.dtype.computed_as)
            are_finite = xp.stack([(g.abs() < math.inf).all().to(home) for g in shards])
            if cut := [g for g in gradients if sharded(g)]:
                are_finite = of_each_shard(cut[0], are_finite.all().to(cut[0].device)).to(home)
            self._journal_unscaled()
            self._unscaled[optimizer] = ~are_finite.all()
            self._overflows.set(overflows + self._unscaled[optimizer])

    @atomic
    def step(self, optimizer: Optimizer) -> None:
        """The optimizer's step, which changes nothing if any gradient is infinite or NaN."""
        if optimizer not in self._unscaled:
            self.unscale_(optimizer)
        self._journal_unscaled()
        optimizer._step(self._unscaled.pop(optimizer, None))

    @atomic
    def update(self) -> None:
        """Lower the scale after an overflow, and raise it after `growth_interval` good steps."""
        if self.enabled:
            scale, good_steps, overflows = tensors = self._on(self._scale.tensor.device)
            good, grown = xp.where(overflows > 0, 0, good_steps + 1), scale * self.growth_factor
            is_due = good >= self.growth_interval
            grown = xp.where(is_due & (grown <= _LARGEST_SCALE), grown, scale)
            self._scale.set(xp.where(overflows > 0, scale * self.backoff_factor, grown))
            self._good_steps.set(xp.where(is_due, 0, good))
            self._overflows.set(0)
            self._journal_unscaled()
            self._unscaled.clear()  # of optimizers whose step was left out
            flush(tensors)

    def get_scale(self) -> Any:
        return self._scale.get() if self.enabled else 1.0

    @atomic
    def state_dict(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in _OPTIONS}
        return {
            "scale": self._scale.get(),
            "_growth_tracker": int(self._good_steps.get()),
        } | options

    @atomic
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if missing := [name for name in self.state_dict() if name not in state_dict]:
            raise InputError(f"The state dict of the scaler lacks {', '.join(missing)}.")
        self._scale.set(state_dict["scale"])
        self._good_steps.set(state_dict["_growth_tracker"])
        vars(self).update({name: state_dict[name] for name in _OPTIONS})


_OPTIONS = "growth_factor", "backoff_factor", "growth_interval"
