"""SGD, Adam and AdamW."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.tensor import Tensor
from snuggrad.optim.formats import MOMENTS, Bfloat16, Format, State, moment_format
from snuggrad.optim.optimizer import Group, Optimizer


def _with_decay(gradient: Tensor, decay: Tensor, value: Tensor) -> Tensor:
    """The decay is a run-time value, and zero times an infinite weight would be NaN."""
    return xp.where(decay == 0, gradient, gradient + decay * value)


class SGD(Optimizer):
    is_elementwise = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise InputError("nesterov needs a momentum, and no dampening.")
        numbers = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        options = {"dampening": dampening, "nesterov": nesterov, "maximize": maximize}
        super().__init__(params, numbers | options)

    def state_names(self, group: Group) -> list[str]:
        names = ["momentum_buffer", "step"] if group["dampening"] else ["momentum_buffer"]
        return names if group.knob("momentum").is_in_use() else []

    def update(self, value: Tensor, gradient: Tensor, state: State, group: Group) -> Tensor:
        lr, momentum, decay = (
            group.knob(name).on(value.device).astype(value.dtype)
            for name in ("lr", "momentum", "weight_decay")
        )
        g = _with_decay(-gradient if group["maximize"] else gradient, decay, value)
        if "momentum_buffer" in state:
            push = g
            if "step" in state:  # the first gradient is not dampened
                push = xp.where(
                    (state["step"] == 0) | (momentum == 0), g, g * (1 - group["dampening"])
                )
                state["step"] = state["step"] + 1
            velocity = state["momentum_buffer"] = momentum * state["momentum_buffer"] + push
            g = g + momentum * velocity if group["nesterov"] else velocity
        result: Tensor = value - lr * g
        return result


class Adam(Optimizer):
    """With a `state_dtype` of bfloat16 or int8, each moment takes two bytes a weight, or one."""

    is_elementwise = True
    _decouples_decay: ClassVar[bool] = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        state_dtype: DType | str | None = None,
    ) -> None:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        options = {"amsgrad": amsgrad, "maximize": maximize, "state_dtype": state_dtype}
        super().__init__(params, numbers | options)

    def state_names(self, group: Group) -> list[str]:
        names = ["step", "exp_avg", "exp_avg_sq"]
        return [*names, "max_exp_avg_sq"] if group["amsgrad"] else names

    def _format(self, name: str, group: Group) -> Format:
        if name == "residual" and group.state_dtype != "float32":
            return Bfloat16(name)
        return moment_format(name, group.state_dtype) if name in MOMENTS else Format(name)

    def update(self, value: Tensor, gradient: Tensor, state: State, group: Group) -> Tensor:
        def rounded(number: Tensor) -> Tensor:
            return number.astype(value.dtype)

        knobs = *map(group.knob, ("lr", "eps", "weight_decay")), *group.knob("betas")
        lr, eps, decay, beta1, beta2 = (knob.on(value.device) for knob in knobs)
        g = -gradient if group["maximize"] else gradient
        if self._decouples_decay:
            value = value * rounded(1 - lr * decay)
        else:
            g = _with_decay(g, rounded(decay), value)
        step = state["step"] = state["step"] + 1
        mean = state["exp_avg"] = state["exp_avg"] + rounded(1 - beta1) * (g - state["exp_avg"])
        square = rounded(beta2) * state["exp_avg_sq"] + rounded(1 - beta2) * g * g
        state["exp_avg_sq"] = square
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"] = xp.maximum(state["max_exp_avg_sq"], square)
        spread = square.sqrt() * rounded(1 / _bias_correction(beta2, step).sqrt()) + rounded(eps)
        result: Tensor = value - rounded(lr / _bias_correction(beta1, step)) * mean / spread
        return result


def _bias_correction(beta: Tensor, step: Tensor) -> Tensor:
    """`1 - beta**step`. Every parameter has a step of its own, and they share the logarithm."""
    return -xp.expm1(xp.log(beta) * step)


class AdamW(Adam):
    """Adam, with weight decay that shrinks the weights and stays out of the averages."""

    _decouples_decay = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        state_dtype: DType | str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            state_dtype=state_dtype,
        )
