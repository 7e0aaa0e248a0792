"""transformers' loop, with the forward pass, the backward pass and the update replaced."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME

from snuggrad.core.errors import InputError
from snuggrad.core.settings import config, offload_or_setting, settings
from snuggrad.core.signals import uninterrupted
from snuggrad.core.tiers import OffloadArgument
from snuggrad.frontend.jit.budget import Memory, as_budget
from snuggrad.frontend.jit.plan import Plan
from snuggrad.memory import release_cache
from snuggrad.runtime.registry import get_device
from snuggrad.transformers import arguments
from snuggrad.transformers.optimizer import Mirror, require_kind, unwrapped
from snuggrad.transformers.programs import Data
from snuggrad.transformers.shapes import unchanged_chance
from snuggrad.transformers.steps import Steps
from snuggrad.transformers.tracing import Batch
from snuggrad.transformers.weights import Fetching, PagingOut

_AROUND_THE_UPDATE = "on_pre_optimizer_step", "on_optimizer_step"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """It takes the arguments of transformers' own, and two more.

    `memory`, such as `"8GB"`, bounds what training and evaluation take on the device. What does not
    fit goes where `offload` allows: by default to the host, and then to the disk of `output_dir`.
    """

    def __init__(
        self, *args: Any, memory: Memory = None, offload: OffloadArgument = None, **kwargs: Any
    ) -> None:
        given = inspect.signature(transformers.Trainer.__init__).bind(self, *args, **kwargs)
        arguments.check_constructor(type(self), Trainer, given.arguments)
        self._budget, self._offload = as_budget(memory), offload
        self._steps: Steps | None = None
        self._data: Data | None = None  # while a call is under way
        self._gradients = contextlib.ExitStack()  # while callbacks may see them
        self._batches = 0  # since the last update
        if (own := given.arguments.get("args")) is not None:
            for note in arguments.check(own, _device_for(own)):
                warnings.warn(note, stacklevel=2)
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:  # by accelerate's launcher
            raise InputError("snuggrad's Trainer runs on one device, without DeepSpeed or FSDP.")
        self._has_own_optimizer = bool(self.optimizer or self.optimizer_cls_and_kwargs)
        if self.optimizer is not None:
            unwrapped(self.optimizer)
        if self.optimizer_cls_and_kwargs is not None:
            require_kind(self.optimizer_cls_and_kwargs[0])

    def plan(self, target: Any = None) -> Plan:
        """The plan that training starts with, as `jit` gives it. It runs and moves nothing.

        `target` names another machine, such as `"h100"`, and the model may then be on `meta`.
        """
        with self._running(self.train_dataset, self._train_batch_size), unchanged_chance():
            batches, count = self.get_batch_samples(iter(self.get_train_dataloader()), 1, "cpu")
            self.create_optimizer()
            self._mirror()
            modes = {x: x.training for x in self.model.modules()}
            try:
                batch = self._training_batch(batches[0], count, 1)
                return self._engine().plan(batch, self._source(), self._is_whole(), target)
            finally:
                for module, mode in modes.items():
                    module.training = mode

    # Each call that computes has the weights only until it ends.

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._batches = 0
        with self._running(self.train_dataset, self._train_batch_size):
            return super()._inner_training_loop(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        with self._running(
            getattr(dataloader, "dataset", None), self.args.per_device_eval_batch_size
        ):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    @contextlib.contextmanager
    def _running(self, dataset: Any, rows: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._data is None:
                args, steps = self.args, self._engine()
                arguments.check(args, steps.device)
                stack.enter_context(config(**self._settings(steps.device)))
                stack.enter_context(mock.patch.object(args, "_setup_devices", torch.device("cpu")))
                call = functools.partial(_fetching, self.callback_handler.call_event)
                stack.enter_context(mock.patch.object(self.callback_handler, "call_event", call))
                stack.enter_context(steps.within_budget())
                stack.callback(uninterrupted, steps.finish)
                stack.callback(self._gradients.close)
            stack.enter_context(mock.patch.object(self, "_data", Data(dataset, rows)))
            yield

    def _settings(self, device: str) -> dict[str, Any]:
        args, now = self.args, settings()
        folder = now.offload or Path(args.output_dir)
        return {
            "device": device,
            "offload": offload_or_setting(folder if self._offload is None else self._offload),
            "tf32": now.tf32 if args.tf32 is None else args.tf32,
            "deterministic": now.deterministic or args.full_determinism,
        }

    def _engine(self) -> Steps:
        if self._steps is None or self._steps.model is not self.model:  # as after `model_init`
            device, predict = _device_for(self.args), super().prediction_step
            self._steps = Steps(self, device, self._budget, self._traced_loss, predict)
        return self._steps

    def _source(self) -> Data:
        assert self._data is not None
        return self._data

    def _mirror(self) -> Mirror:
        name = "" if self._has_own_optimizer else arguments.name_of(self.args.optim)
        return self._engine().follow(unwrapped(self.optimizer), arguments.STATE_DTYPES.get(name))

    # The step.

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """The forward and backward passes and, if the step has one batch, the update too."""
        if self._data is None:
            raise InputError("training_step runs only within train(), as it may update the model.")
        steps, window = self._engine(), self.current_gradient_accumulation_steps
        batch = self._training_batch(inputs, num_items_in_batch, window)
        self._mirror()
        steps.seed(self.args.seed, self.state.global_step, self._batches)
        self._batches += 1
        return steps.train(batch, self._data, self._is_whole(), self._batches == 1)

    def _training_batch(self, inputs: Any, count: Any, window: int) -> Batch:
        self.model.train()
        return Batch(
            inputs, count if count is None else torch.as_tensor(count), torch.tensor(window)
        )

    def _traced_loss(self, model: Any, inputs: Any, count: Any, window: Any) -> Any:
        """What transformers' own step would differentiate, with its scaling."""
        losses = []
        with (
            mock.patch.object(self.accelerator, "backward", lambda loss, **_: losses.append(loss)),
            mock.patch.object(self, "current_gradient_accumulation_steps", window, create=True),
        ):
            super().training_step(model, inputs, count)
        return losses[0]

    def _is_watched(self) -> bool:
        """Whether other code expects to see the gradients before or after the update."""
        optimizer, plain = unwrapped(self.optimizer), transformers.TrainerCallback
        hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        return bool(hooks) or any(
            getattr(getattr(callback, name), "__func__", None) is not getattr(plain, name)
            for callback in self.callback_handler.callbacks
            for name in _AROUND_THE_UPDATE
        )

    def _is_whole(self) -> bool:
        return self.args.gradient_accumulation_steps == 1 and not self._is_watched()

    def _clip_grad_norm(self, model: Any) -> None:
        """The step clips."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float:
        """The loop calls this just before PyTorch's optimizer, which finds no gradients."""
        steps, self._batches = self._engine(), 0
        if self._is_watched():
            steps.update(steps=False)
            self._show_gradients()
        elif not self._is_whole():
            steps.update()
        self.optimizer._is_overflow = steps.was_skipped  # so that the schedule waits
        return steps.norm

    def _show_gradients(self) -> None:
        """Until the step's end. They are hidden from the `step` of PyTorch's optimizer alone."""
        steps, optimizer, stack = self._engine(), unwrapped(self.optimizer), self._gradients
        shown = stack.enter_context(contextlib.ExitStack())

        def show(*_: Any) -> None:
            shown.enter_context(steps.showing_gradients())

        def update(*_: Any) -> None:
            shown.close()
            if not steps.was_skipped:
                self._mirror()
                steps.update(clips=False)

        def zero_grad(*args: Any, **kwargs: Any) -> None:
            stack.close()
            self.model.zero_grad(*args, **kwargs)

        show()
        stack.enter_context(optimizer.register_step_pre_hook(update))
        handle = stack.enter_context(optimizer.register_step_post_hook(show))
        optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
        stack.enter_context(mock.patch.object(self.model, "zero_grad", zero_grad))

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        outer = self._data or Data(None, 0)
        with self._running(outer.dataset, outer.rows):
            if not self._batches:
                self._engine().drop_sums()
            return self._engine().predict(Batch(inputs, prediction_loss_only, ignore_keys), outer)

    # PyTorch's side stays on the host, in one piece and not compiled.

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self.args._n_gpu = min(self.args.n_gpu, 1)
        own = {"device_placement": False, "mixed_precision": "no", "dynamo_backend": "no"}
        given = super()._build_accelerator_args(**kwargs)
        return {name: x for name, x in given.items() if name != "dynamo_plugin"} | own

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """The weights go straight to snuggrad, and may not fit on the device together."""

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> Any:
        """The 8-bit and paged kinds of AdamW need no other library here."""
        is_adam = arguments.name_of(args.optim) in arguments.STATE_DTYPES
        plain = transformers.training_args.OptimizerNames.ADAMW_TORCH
        is_other = is_adam and args.optim != "adamw_torch_fused"
        with mock.patch.object(args, "optim", plain if is_other else args.optim):
            return transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)

    # Checkpoints are transformers' own files.

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        release_cache(self._engine().device)  # the weights come back in the arena's place
        super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._mirror().save(Path(output_dir, OPTIMIZER_NAME))
        torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        optimizer, scheduler = Path(checkpoint, OPTIMIZER_NAME), Path(checkpoint, SCHEDULER_NAME)
        if optimizer.is_file() and scheduler.is_file():
            self._mirror().load(optimizer)
            self.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))

    def _save_scaler(self, output_dir: str) -> None:
        if (scaler := self._engine().scaler).enabled:
            torch.save(scaler.state_dict(), Path(output_dir, SCALER_NAME))

    def _load_scaler(self, checkpoint: str) -> None:
        if (path := Path(checkpoint, SCALER_NAME)).is_file():
            self._engine().scaler.load_state_dict(torch.load(path, weights_only=True))

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with PagingOut():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        self._engine().finish()
        with PagingOut():
            super()._load_best_model()


def _fetching(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with Fetching():
        return function(*args, **kwargs)


def _device_for(args: Any) -> str:
    return get_device("cpu" if args.use_cpu else None).name
