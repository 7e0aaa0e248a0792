"""The programs of a run: a whole step, or accumulation and an update; and evaluation."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from snuggrad import memory, optim, random
from snuggrad.core.dtypes import uint64
from snuggrad.core.settings import config
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import no_grad
from snuggrad.frontend.base.handle import point_at, value_of
from snuggrad.frontend.base.spec import Spec
from snuggrad.frontend.jit.budget import Memory, as_budget
from snuggrad.frontend.jit.function import Jitted, jit
from snuggrad.frontend.jit.plan import Plan
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph.node import Data as Stored
from snuggrad.nn.functional.precision import widened
from snuggrad.nn.utils import clip_grad_norm_
from snuggrad.pytorch.tensors import DTYPES, from_tensor
from snuggrad.runtime.offloaded import Offloaded
from snuggrad.transformers.optimizer import Mirror, require_parameters_of
from snuggrad.transformers.programs import Data, Program, Programs
from snuggrad.transformers.tracing import Batch, Step, Traced
from snuggrad.transformers.weights import Link, Weights, empty, moved_out

LEAST_LIMIT = 2 << 20  # below this, the allocator's slabs outweigh the tensors in them


class Steps:
    """`loss` and `prediction` are the trainer's functions of a model and a batch, in PyTorch."""

    def __init__(
        self,
        trainer: Any,
        device: str,
        budget: Memory,
        loss: Callable[..., Any],
        prediction: Callable[..., Any],
    ) -> None:
        self.trainer, self.model, self.device, self._budget = trainer, trainer.model, device, budget
        self.weights, self._loss = Weights(device), loss
        self.mirror: Mirror | None = None
        self.scaler = optim.GradScaler(enabled=trainer.args.mixed_precision == "fp16")
        self.norm, self.was_skipped = 0.0, False  # of the last update
        self._stream = random.new_stream(0, 0, device)
        self._sums: dict[Tensor, Tensor] = {}  # each parameter's gradient so far
        self._reached: set[int] = set()  # the parameters that have one, by number
        self._training: dict[Any, Any] = {}  # the programs that depend on the optimizer
        self._predictions = Programs(trainer, self.weights, prediction, self._predicting)

    @contextlib.contextmanager
    def within_budget(self) -> Iterator[None]:
        """`memory=` bounds each program, and this limit all that the programs leave behind."""
        budget, before = as_budget(self._budget), memory.stats(self.device).limit_bytes
        own = budget.get(self.device) if isinstance(budget, Mapping) else budget
        if own is None:
            yield
            return
        memory.release_cache(self.device)
        stats, values = memory.stats(self.device), (value_of(x).op for x in self._state())
        buffers = (x.buffer for x in values if isinstance(x, Stored))
        held = sum(x.block.nbytes for x in buffers if not isinstance(x, Offloaded))
        limit = stats.used_bytes + max(max(own, LEAST_LIMIT) - held, stats.cached_bytes)
        try:
            memory.set_limit(min(before, limit), self.device)
            yield
        finally:
            memory.set_limit(before, self.device)

    def follow(self, optimizer: Any, state_dtype: str | None) -> Mirror:
        """Catch up with what Python has done to the model and the optimizer."""
        require_parameters_of(self.model, optimizer)
        self.weights.follow(Step(self.trainer))
        if self.mirror is None or not self.mirror.mirrors(optimizer, self.weights):
            self.mirror = Mirror(optimizer, self.weights, state_dtype)
            self._training.clear()
        self.mirror.follow()
        return self.mirror

    def seed(self, *numbers: int) -> None:
        """Dropout depends only on these, so that a resumed run draws the same masks."""
        key = hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()
        for x, value in (self._stream.key, int.from_bytes(key)), (self._stream.counter, 0):
            point_at(x, value_of(xp.asarray(np.array(value, uint64.numpy), device=self.device)))

    def plan(self, batch: Batch, data: Data, is_whole: bool, target: Any) -> Plan:
        program, rest = self._program(batch, data, is_whole, True)
        with random.drawing_from(self._stream):
            return program.function.plan(self._specs(batch), *rest, target=target)

    def train(self, batch: Batch, data: Data, is_whole: bool, is_first: bool) -> Any:
        """The batch's loss. It updates the weights if `is_whole`, or else adds to the sums."""
        program, rest = self._program(batch, data, is_whole, is_first)
        if not program.is_compiled:
            what = "A training step" if is_whole else "The gradients of one batch"
            plan = self.plan(batch, data, is_whole, None)
            _announce(f"{what}, for {_sizes(batch, program.traced)}", plan)
            if not is_whole:
                trained = (n for n, x in enumerate(self._parameters()) if x.ours.requires_grad)
                plan = self._updater(True, True).plan(tuple(trained), self._max_norm())
                _announce("The update", plan)
        loss, reached, *update = self._run(program, batch, *rest)
        self._reached = {*reached} if is_first or is_whole else {*reached, *self._reached}
        if is_whole:
            self._note_update(*update)
        return moved_out(loss)

    def update(self, *, clips: bool = True, steps: bool = True) -> None:
        """From the sums. Clipping alone leaves its result in them."""
        self._take()
        reached = tuple(sorted(self._reached))
        norm, is_skipped = self._updater(clips, steps)(reached, self._max_norm())
        if clips:
            self._note_update(norm, is_skipped)

    @contextlib.contextmanager
    def showing_gradients(self) -> Iterator[None]:
        """In the block they are the `.grad` of PyTorch's parameters, which may be changed."""
        weights = self._parameters()
        links = {
            n: Link.showing(weights[n].name, self._sums[weights[n].ours]) for n in self._reached
        }
        try:
            for n, link in links.items():
                weights[n].theirs.grad = link.theirs
            yield
            for n, link in links.items():
                if (gradient := weights[n].theirs.grad) is None:
                    self._reached.remove(n)
                elif gradient is not link.theirs:
                    link.theirs.copy_(gradient)
                link.take()
        finally:
            for n, link in links.items():
                weights[n].theirs.grad = None
                link.drop()

    def drop_sums(self) -> None:
        """Between two steps, their memory is better used for something else."""
        for x in self._sums.values():
            if isinstance(value_of(x).op, Stored):
                empty(x)

    def predict(self, batch: Batch, data: Data) -> Any:
        self.weights.follow(Step(self.trainer))
        leaves, structure = pytree.flatten(self._run(self._predictions.find(batch, data), batch))
        return pytree.unflatten(
            structure, (moved_out(x) if isinstance(x, Tensor) else x for x in leaves)
        )

    def finish(self) -> None:
        """Give the weights back. Only the optimizer's state stays."""
        self.drop_sums()
        self.weights.give_back()

    def _program(
        self, batch: Batch, data: Data, is_whole: bool, is_first: bool
    ) -> tuple[Program, tuple[Any, ...]]:
        if is_whole not in self._training:
            wrap = self._stepping if is_whole else self._accumulating
            self._training[is_whole] = Programs(self.trainer, self.weights, self._loss, wrap)
        for x in () if is_whole else (link.ours for link in self._parameters()):
            if x.requires_grad and x not in self._sums:
                self._sums[x] = xp.zeros_like(x)
        rest = self._max_norm() if is_whole else np.array(is_first)
        return self._training[is_whole].find(batch, data), (rest,)

    def _updater(self, clips: bool, steps: bool) -> Any:
        if (key := (clips, steps)) not in self._training:
            self._training[key] = self._jit(functools.partial(self._updating, clips, steps))
        return self._training[key]

    def _run(self, program: Program, batch: Batch, *rest: Any) -> Any:
        with random.drawing_from(self._stream):
            if not program.is_compiled:  # before any weight moves, since it may not fit
                program.function.compile(self._specs(batch), *rest)
                program.is_compiled = True
            self._take()
            tensors = tuple(from_tensor(x, "The batch", self.device) for x in batch.tensors)
            return program.function(tensors, *rest)

    def _take(self) -> None:
        self.weights.take()
        if self.mirror is not None:
            self.mirror.take()

    def _specs(self, batch: Batch) -> tuple[Spec, ...]:
        return tuple(Spec(tuple(x.shape), DTYPES[x.dtype], self.device) for x in batch.tensors)

    def _max_norm(self) -> float:
        return float(self.trainer.args.max_grad_norm or 0)

    def _parameters(self) -> list[Link]:
        return [self.weights.links[id(x)] for x in self.model.parameters()]

    def _state(self) -> Iterator[Tensor]:
        yield from (link.ours for link in self.weights.links.values())
        for state in self.mirror.ours.state.values() if self.mirror is not None else ():
            yield from state.values()

    def _note_update(self, norm: Tensor, is_skipped: Tensor | None) -> None:
        assert self.mirror is not None
        self.norm, self.was_skipped = float(norm), is_skipped is not None and bool(is_skipped)
        if not self.was_skipped:
            weights = self._parameters()
            self.mirror.stepped.update(weights[n].ours for n in self._reached)

    # What follows runs under `jit`.

    def _jit(self, function: Callable[..., Any], dynamic: Any = None) -> Jitted[..., Any]:
        @functools.wraps(function)
        def with_all_state(*arguments: Any) -> Any:
            for x in self._state():
                value_of(x)  # so that the plan counts it, and may move it out of the way
            with config(device=self.device):
                return function(*arguments)

        return jit(with_all_state, memory=self._budget, dynamic=dynamic)

    def _stepping(self, traced: Traced) -> Jitted[..., Any]:
        def training_step(tensors: Sequence[Tensor], max_norm: float) -> Any:
            loss, reached = self._backward(traced(tensors))
            norm, is_skipped = self._clip(max_norm)
            self._step(is_skipped)
            return loss, reached, norm, is_skipped

        return self._jit(training_step, traced.dynamic)

    def _accumulating(self, traced: Traced) -> Jitted[..., Any]:
        def accumulate(tensors: Sequence[Tensor], is_first: Tensor) -> Any:
            result = self._backward(traced(tensors))
            with no_grad():
                for x, total in self._sums.items():
                    before = xp.where(is_first, 0, total)
                    total[...], x.grad = before if x.grad is None else before + x.grad, None
            self._drop_gradients()
            return result

        return self._jit(accumulate, traced.dynamic)

    def _updating(self, clips: bool, steps: bool, reached: Sequence[int], max_norm: float) -> Any:
        parameters = self._parameters()
        weights = [parameters[n].ours for n in reached]
        for x in weights:
            x.grad = self._sums[x].copy()
        norm, is_skipped = self._clip(max_norm) if clips else (None, None)
        if steps:
            self._step(is_skipped)
        else:
            for x in weights:
                self._sums[x][...], x.grad = x.grad, None
        return norm, is_skipped

    def _predicting(self, traced: Traced) -> Jitted[..., Any]:
        def predict(tensors: Sequence[Tensor]) -> Any:
            with no_grad():
                return traced(tensors)

        return self._jit(predict, traced.dynamic)

    def _backward(self, loss: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        self.scaler.scale(loss).backward()
        weights = enumerate(self._parameters())
        return loss.detach(), tuple(n for n, x in weights if x.ours.grad is not None)

    def _clip(self, max_norm: float) -> tuple[Tensor, Tensor | None]:
        """The gradients' norm, and with float16 whether they have overflowed."""
        assert self.mirror is not None
        self.scaler.unscale_(self.mirror.ours)
        is_skipped = self.scaler._unscaled.get(self.mirror.ours)
        self.scaler.update()
        weights = [link.ours for link in self._parameters()]
        if max_norm > 0:
            return clip_grad_norm_(weights, max_norm), is_skipped
        squares = [(widened(x.grad) ** 2).sum() for x in weights if x.grad is not None]
        return xp.stack(squares).sum().sqrt(), is_skipped

    def _step(self, is_skipped: Tensor | None) -> None:
        assert self.mirror is not None
        self.mirror.ours._step(is_skipped)
        self._drop_gradients()

    def _drop_gradients(self) -> None:
        for link in self.weights.links.values():
            if link.ours.requires_grad:
                link.ours.grad = None


def _sizes(batch: Batch, traced: Traced) -> str:
    key, shape = max(zip(batch.keys, traced.spec, strict=True), key=lambda x: len(x[1]))
    sizes = (str(x) if isinstance(x, int) else f"up to {x.max}" for x in shape)
    return f"{key} of shape ({', '.join(sizes)})"


def _announce(title: str, plan: Plan) -> None:
    tqdm.write("\n".join([f"{title}:", *plan._summary()]))
    sys.stdout.flush()  # compiling takes a while
