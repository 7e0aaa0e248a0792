"""Data-parallel training (DDP), with optional sharding of the optimizer's state (ZeRO stage 1)."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from snuggrad.core.errors import CaptureError, InputError
from snuggrad.core.units import parse_bytes
from snuggrad.distributed.averaging import Averager
from snuggrad.distributed.collective_step import buckets, exchanged, pieces
from snuggrad.distributed.transport import Kind
from snuggrad.distributed.world import joined, rank, size
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.context import active, no_grad
from snuggrad.frontend.base.handle import flush
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.module import overwrite
from snuggrad.optim.formats import BLOCK, Format, State, stored_shape
from snuggrad.optim.optimizer import Group, Optimizer, as_tensor


class DataParallel(Optimizer):
    """Wraps `optimizer`, whose groups and state it takes over.

    Every rank starts from the parameters of rank 0. `backward` then leaves the mean over the ranks
    in each `.grad`, sent in buckets of about `bucket` bytes that overlap with the backward pass.
    With `shard`, each rank keeps the state for its shard of every parameter, and updates only that.
    """

    def __init__(
        self, optimizer: Optimizer, *, shard: bool = False, bucket: int | str = "25MB"
    ) -> None:
        _check(optimizer, shard)
        self._rule, self._averager = optimizer, Averager(parse_bytes(bucket))
        self._is_sharded = shard and joined() is not None
        self.defaults, self.param_groups = optimizer.defaults, optimizer.param_groups
        self.state = optimizer.state
        self._adopt(list(self.state))
        if self._is_sharded:
            groups = {x: group for group in self.param_groups for x in group["params"]}
            self.state = {x: self._own_state(own, x, groups[x]) for x, own in self.state.items()}
            optimizer.state = {x: {} for x in self.state}

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """A block in which `backward` only adds up this rank's gradients, and sends nothing."""
        return self._averager.paused()

    def state_names(self, group: Group) -> list[str]:
        return self._rule.state_names(group)

    def update(self, value: Tensor, gradient: Tensor, state: State, group: Group) -> Tensor:
        return self._rule.update(value, gradient, state, group)

    def _format(self, name: str, group: Group) -> Format:
        return self._rule._format(name, group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        super().add_param_group(param_group)
        self._adopt(self.param_groups[-1]["params"])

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
    def _adopt(self, parameters: Sequence[Tensor]) -> None:
        if joined():
            self._averager.adopt(parameters)
            for x in parameters:
                value = exchanged(Kind.BROADCAST, [x], f"a parameter of shape {x.shape}")
                overwrite([(x, value.reshape(x.shape))])

    def _with_gradients(self) -> list[Tensor]:
        parameters = super()._with_gradients()
        if joined():
            self._averager.finish(parameters[::-1])
        return parameters

    def _writes(self, groups: Mapping[Tensor, Group]) -> Iterator[tuple[Tensor, Tensor]]:
        if not self._is_sharded:
            yield from super()._writes(groups)
            return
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
        own = {
            k: v if k == "step" else _own_part(as_tensor(v), stored_shape(k, shape))
            for k, v in state.items()
        }
        flush(x for x in own.values() if isinstance(x, Tensor))  # frees the unsharded state
        return own


def _check(optimizer: Any, shard: bool) -> None:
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
    """This rank's shard of the flattened elements, padded with zeros."""
    (length,) = shape
    part = x.reshape(x.size)[rank() * length : (rank() + 1) * length]
    return xp.concat([part, xp.zeros(length - part.size, dtype=x.dtype, device=x.device)])


def _whole(parts: Tensor, shape: tuple[int, ...]) -> Tensor:
    return parts.reshape(parts.size)[: math.prod(shape)].reshape(shape)
