"""What `snuggrad plan` plans for a language model: a forward pass, or a step of AdamW."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import snuggrad as sg
from snuggrad import optim
from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError
from snuggrad.core.target import Target
from snuggrad.models import add_lora, blank
from snuggrad.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Training:
    lora: int | None  # the adapters' rank; without them, all that is not quantised trains
    state_dtype: str | None


class ModelJob:
    def __init__(
        self,
        name: str,
        revision: str | None,
        tokens: int | None,
        dtype: DType | None,
        quantize: str | None,
        training: Training | None,
    ) -> None:
        checkpoint = Checkpoint(name, revision)
        self.tokens, self.dtype = tokens or checkpoint.context, dtype or checkpoint.dtype
        if self.tokens > checkpoint.context:
            raise InputError(
                f"--tokens is {self.tokens}, but the model's context is {checkpoint.context}."
            )
        stored = sg.float32 if training and not training.lora else self.dtype  # what trains is wide
        self.model = blank(name, stored, quantize, device="meta", revision=revision)
        self.optimizer = None
        if training:
            if training.lora:
                add_lora(self.model, training.lora)
            trained = [x for x in self.model.train().parameters() if x.requires_grad]
            self.optimizer = optim.AdamW(trained, state_dtype=training.state_dtype)

    def state_bytes(self) -> dict[str, int]:
        """What every plan must hold somewhere, whatever the batch. It takes no capture."""
        parts = {"weights": [*self.model.parameters(), *self.model.buffers()]}
        if self.optimizer:
            parts["optimizer state"] = [
                x for y in self.optimizer.state.values() for x in y.values()
            ]
        return {name: sum(x.size * x.dtype.itemsize for x in own) for name, own in parts.items()}

    def plan(self, batch: int, budget: int | None, target: Target | None) -> sg.Plan:
        ids = [sg.Spec((batch, self.tokens), sg.int64, "meta") for _ in range(2)]
        if self.optimizer:
            return sg.jit(self._step, memory=budget).plan(*ids, target=target)
        return sg.jit(self._forward, memory=budget).plan(ids[0], target=target)

    def _forward(self, tokens: sg.Tensor) -> sg.Tensor:
        with sg.no_grad():
            return self.model.forward(tokens)

    def _step(self, tokens: sg.Tensor, targets: sg.Tensor) -> sg.Tensor:
        assert self.optimizer
        dtype = self.dtype
        with sg.autocast(dtype) if dtype and dtype.is_half else contextlib.nullcontext():
            loss = self.model.loss(tokens, targets)
        loss.backward()
        self.optimizer.step()
        return loss
