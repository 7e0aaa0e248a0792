"""Bucketed all-reduce of gradients, overlapped with the backward pass that produces them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence

from snuggrad.distributed.collective_step import buckets, exchanged, pieces
from snuggrad.distributed.transport import Kind
from snuggrad.distributed.world import size
from snuggrad.frontend.autograd import after_backward
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import Handle, gradient_of, node_of, point_at, value_of
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph.tape import GradientError, Tracked
from snuggrad.nn.functional.precision import widened


class Averager:
    """It lives as long as its parameters, so no rank's behaviour depends on garbage collection."""

    def __init__(self, bucket_bytes: int) -> None:
        self.bucket_bytes = bucket_bytes
        self._parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._numbers: dict[int, int] = {}  # by id; they name the parameters between ranks
        self._averaged: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._is_paused = [False]  # in a list, for captures to watch

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """Take the parameters over from any other averager. Jitted functions then capture again."""
        for x in parameters:
            for other in _averagers:
                other._parameters.pop(id(x), None)
            self._parameters[id(x)], self._numbers[id(x)] = x, len(self._numbers)
        _averagers[:] = [x for x in dict.fromkeys([*_averagers, self]) if x._parameters]
        after_backward[:] = [x.after_backward for x in _averagers]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused[0] = self._pause(), True
        try:
            yield
        finally:
            self._is_paused[0] = before

    def after_backward(self, tensors: Sequence[Handle]) -> None:
        """`tensors` are in the order of their first use, so the last has its gradient first."""
        ours = [self._parameters[id(x)] for x in reversed(tensors) if id(x) in self._parameters]
        if not ours:
            return
        for x in ours:
            self._averaged.pop(id(_mark(x)), None)
        if not self._pause():  # an earlier, paused backward may have reached others
            earlier = [x for x in self._parameters.values() if gradient_of(x) is not None]
            self.finish([*dict.fromkeys([*ours, *earlier])])

    def finish(self, parameters: Sequence[Tensor]) -> None:
        """Average what is not known to be averaged. Doing that twice changes nothing."""
        self._average([x for x in parameters if id(_mark(x)) not in self._averaged])

    def _pause(self) -> bool:
        if active.capture:
            active.capture.watch(self._is_paused, "no_sync")
        return self._is_paused[0]

    def _average(self, parameters: Sequence[Tensor]) -> None:
        for bucket in buckets(parameters, self.bucket_bytes):
            gradients = [_gradient(x) for x in bucket]
            if any(isinstance(node_of(g), Tracked) for g in gradients):
                raise GradientError(
                    "Gradients that DataParallel averages cannot be differentiated again. Take "
                    "the inner gradient with sg.grad."
                )
            numbers = ", ".join(str(self._numbers.get(id(x), "?")) for x in bucket)
            about = f"the gradients of parameters {numbers}"
            total = exchanged(Kind.ALL_REDUCE, [widened(g) for g in gradients], about)
            for x, g, piece in zip(bucket, gradients, pieces(total, gradients), strict=True):
                point_at(g, value_of((piece / size()).astype(g.dtype).reshape(g.shape)))
                self._averaged[id(_mark(x))] = _mark(x)


_averagers: list[Averager] = []


def _gradient(x: Tensor) -> Tensor:
    gradient = gradient_of(x)
    assert gradient is not None
    return gradient


def _mark(x: Tensor) -> object:
    """A marker that a gradient is averaged. Outside a capture, a replay may change it unseen."""
    return _gradient(x) if active.capture else value_of(_gradient(x))
