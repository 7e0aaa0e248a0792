"""Data-parallel training (DDP), which can shard the state and the weights (ZeRO stages 1 and 3)."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from snuggrad.core.errors import CaptureError, InputError
from snuggrad.core.units import parse_bytes
from snuggrad.distributed.averaging import Averager
from snuggrad.distributed.collective_step import buckets, exchanged, pieces
from snuggrad.distributed.sharding import EqualParts, own_part, whole
from snuggrad.distributed.transport import Kind
from snuggrad.distributed.world import joined, size
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.context import active, no_grad
from snuggrad.frontend.base.handle import flush, make_sharded, shard_of, value_of, wrap
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph.node import Constant
from snuggrad.nn.module import overwrite
from snuggrad.optim.formats import BLOCK, Format, State, stored_shape
from snuggrad.optim.optimizer import Group, Optimizer, as_tensor


class DataParallel(Optimizer):
    """Wraps `optimizer`, whose groups and state it takes over.

    Every rank starts from the parameters of rank 0. `backward` then leaves the mean over the ranks
    in each `.grad`, sent in buckets of about `bucket` bytes that overlap with the backward pass.
    With `shard`, each rank keeps the state for its shard of every parameter, and updates only that.
    With `shard="all"`, it keeps only that shard of the parameter and of its gradient too.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        shard: bool | Literal["all"] = False,
        bucket: int | str = "25MB",
    ) -> None:
        _check(optimizer, shard)
        self._rule, self._averager = optimizer, Averager(parse_bytes(bucket))
        self._is_sharded = bool(shard) and joined() is not None
        self._shards_weights = self._is_sharded and shard == "all"
        self.defaults, self.param_groups = optimizer.defaults, optimizer.param_groups
        self.state = optimizer.state
        self._adopt(self.param_groups)
        if self._is_sharded:
            groups = {x: group for group in self.param_groups for x in group["params"]}
            self.state = {x: self._own_state(own, x, groups[x]) for x, own in self.state.items()}
            optimizer.state = {x: {} for x in self.state}

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """A block in which `backward` only adds up this rank's gradients, and sends nothing.

        With `shard="all"` it changes nothing, since no rank has room for whole gradients.
        """
        return self._averager.paused()

    def state_names(self, group: Group) -> list[str]:
        return self._rule.state_names(group)

    def update(self, value: Tensor, gradient: Tensor, state: State, group: Group) -> Tensor:
        return self._rule.update(value, gradient, state, group)

    def _format(self, name: str, group: Group) -> Format:
        return self._rule._format(name, group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        super().add_param_group(param_group)
        self._adopt(self.param_groups[-1:])

    def state_dict(self) -> dict[str, Any]:
        """A plain optimizer's state dict.

        With `shard`, all ranks must call it, and its tensors are on the CPU.
        """
        saved = super().state_dict()
        if self._is_sharded:
            for number, x in enumerate(self.state):
                state = saved["state"].get(number, {})
                for name in sorted(state):
                    if name != "step":
                        about = f"{name} of parameter {number}"
                        parts = exchanged(Kind.ALL_GATHER, [state[name]], about)
                        state[name] = _whole(parts, stored_shape(name, x.shape))
                    state[name] = state[name].to("cpu")
        return saved

    @no_grad()
    def _adopt(self, groups: Sequence[Group]) -> None:
        """One parameter at a time, so that a model whose weights are lazy is never whole."""
        if not joined():
            return
        group_of = {x: group for group in groups for x in group["params"]}
        self._averager.adopt(group_of)
        numbers = {x: number for number, x in enumerate(self.state)}
        for x, group in group_of.items():
            value = exchanged(Kind.BROADCAST, [x], f"a parameter of shape {x.shape}")
            overwrite([(x, value.reshape(x.shape))])
            if self._shards_weights:
                (length,), nbytes = self._state_shape(x, group), self._averager.bucket_bytes
                make_sharded(x, EqualParts(numbers[x], x.shape, length, nbytes))

    def _with_gradients(self) -> list[Tensor]:
        parameters = super()._with_gradients()
        if joined() and not self._shards_weights:
            self._averager.finish(parameters[::-1])
        return parameters

    def _writes(self, groups: Mapping[Tensor, Group]) -> Iterator[tuple[Tensor, Tensor]]:
        if not self._is_sharded:
            return super()._writes(groups)
        return self._shard_writes(groups) if self._shards_weights else self._gathered_writes(groups)

    def _shard_writes(self, groups: Mapping[Tensor, Group]) -> Iterator[tuple[Tensor, Tensor]]:
        for x, group in groups.items():
            shard = shard_of(x)
            assert shard.grad is not None
            value, writes = self._updated(x, shard, shard.grad, group)
            yield from [(shard, value), *writes]

    def _gathered_writes(self, groups: Mapping[Tensor, Group]) -> Iterator[tuple[Tensor, Tensor]]:
        for bucket in buckets(reversed(list(groups)), self._averager.bucket_bytes):
            parts = []
            for x in bucket:
                assert x.grad is not None
                shape = self._state_shape(x, groups[x])
                own = _own_part(x, shape), _own_part(x.grad, shape)
                part, writes = self._updated(x, *own, groups[x])
                parts.append(part)
                yield from writes
            about = f"new parameters of the shapes {[x.shape for x in bucket]}"
            gathered = exchanged(Kind.ALL_GATHER, parts, about)
            rows = gathered.reshape(size(), gathered.size // size())
            for x, piece in zip(bucket, pieces(rows, parts), strict=True):
                yield x, _whole(piece, x.shape)

    def _state_shape(self, x: Tensor, group: Group) -> tuple[int, ...]:
        """Shards of short moments are whole blocks, so that sharding does not change them."""
        unit = 1 if group.state_dtype == "float32" else BLOCK
        return (-(-x.size // (size() * unit)) * unit,) if self._is_sharded else x.shape

    def _own_state(self, state: Mapping[str, Any], x: Tensor, group: Group) -> dict[str, Any]:
        if not self._is_sharded:
            return dict(state)
        shape = self._state_shape(x, group)
        own = dict(state)
        for name in sorted(own.keys() - {"step"}):
            value, length = as_tensor(own[name]), stored_shape(name, shape)
            if value_of(value).op == Constant(0):  # lazy zeros stay so
                own[name] = xp.zeros(length, dtype=value.dtype, device=value.device)
            else:
                own[name] = _own_part(value, length)
                flush([own[name]])  # which frees the whole state
        return own


def _check(optimizer: Any, shard: Any) -> None:
    if shard not in (False, True, None, "all"):
        raise InputError(f'shard must be False, True or "all", not {shard!r}.')
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DataParallel):
        raise InputError(
            f"DataParallel takes an optimizer such as AdamW, not a {type(optimizer).__name__}."
        )
    if active.capture:
        raise CaptureError("DataParallel cannot be made inside jit. Make it before the call.")
    kind = type(optimizer)
    if kind.step is not Optimizer.step:
        raise InputError(f"DataParallel calls `update`, so it would skip {kind.__name__}.step.")
    rule = next(base for base in kind.__mro__ if "update" in vars(base))
    if shard and not vars(rule).get("is_elementwise"):
        raise InputError(
            f"With shard, {rule.__name__}.update gets a part of each parameter. If it treats every "
            "element by itself, say so in its class: `is_elementwise = True`."
        )


def _own_part(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return wrap(own_part(value_of(x), *shape))


def _whole(parts: Tensor, shape: tuple[int, ...]) -> Tensor:
    return wrap(whole(value_of(parts), shape))
