"""Refuses a model whose next call would differ from the one that export records.

Export runs `forward` once, so a counter or a draw from NumPy becomes a constant. Right after that
call the model is called again, outside the graph. It must compute the same, and leave the same
Python state. So a cache that the first call fills is fine.
"""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree

from snuggrad.pytorch.fingerprints import ONE_CALL, Fingerprints
from snuggrad.pytorch.names import Missing
from snuggrad.pytorch.python_state import Snapshot

_STATE = "Python state that changes from call to call (keep it in a buffer)"
_CHANCE = "random numbers that are not PyTorch's (use torch.rand)"
_FORWARD = "the model's forward"
# The words of the Mersenne Twister's state that give the least and the greatest draw.
_EXTREMES = 0, 0x12DD9BB3


@contextlib.contextmanager
def checking_second_call(module: Any, settled: dict[str, object]) -> Iterator[Missing]:
    """Checks the call of `module` in the block, and then puts its attributes back.

    `settled` gets the numbers, flags and strings that the call replaces.
    """
    check, before = _Check(module, settled), Snapshot(module)
    try:
        with mock.patch.object(module, "_call_impl", check.call):
            yield check.lost
    finally:
        before.restore()


@dataclass(frozen=True)
class _Outcome:
    results: list[object]
    state: Snapshot


class _Check:
    def __init__(self, module: Any, settled: dict[str, object]) -> None:
        self.module, self.settled = module, settled
        self.lost: Missing = []
        self.prints = Fingerprints()
        self.plain_call = module._call_impl
        self.is_inside = False
        self.paths = {*self.state()}

    def state(self) -> dict[str, Any]:
        module = self.module
        return dict(module.named_parameters()) | dict(module.named_buffers())

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_inside:
            return self.plain_call(*args, **kwargs)
        self.is_inside = True
        self.leaves, self.structure = pytree.tree_flatten((args, kwargs))
        self.chance = random.getstate(), _numpy_state()
        self.initial = Snapshot(self.module)
        self.start(self.leaves)
        with self.prints:
            result = self.plain_call(*args, **kwargs)
        first = self.outcome(result)
        self.settled.update(first.state.plain_changes(self.initial))
        self.compare(first)
        return result

    def start(self, leaves: list[Any]) -> None:
        for n, x in enumerate(leaves):
            if isinstance(x, torch.Tensor):
                self.prints.name(x, f"argument {n}", ONE_CALL)
        state = {path: x for path, x in self.state().items() if path in self.paths}
        for path, x in state.items():
            if x.layout == torch.strided:
                self.prints.name(x, path, path)
        self.weights = {path: self.prints.of(x) for path, x in state.items()}

    def outcome(self, result: Any) -> _Outcome:
        results = [self.prints.of(x) for x in pytree.tree_leaves(result)]
        return _Outcome(results, Snapshot(self.module, self.prints.of))

    def compare(self, first: _Outcome) -> None:
        if _numpy_state() != self.chance[1]:
            self.lost.append((_CHANCE, "numpy.random"))
            return
        try:
            if random.getstate() != self.chance[0]:
                if not self.ignores_draws(first):
                    self.lost.append((_CHANCE, "Python's random"))
            else:
                self.lost += [(_STATE, place) for place in self.changes(first)]
        except Exception as error:  # the model's own code
            self.lost.append((f"a second call, which raises {error!r}", _FORWARD))
        finally:
            first.state.restore()

    def ignores_draws(self, first: _Outcome) -> bool:
        """Layer drop draws a number even when it is off. Then the extremes change nothing."""
        version, words, gauss = after = random.getstate()
        used = set()
        try:
            for word in _EXTREMES:
                random.setstate((version, (*[word] * 511, *words[511:624], 0), gauss))
                if self.changes(first):
                    return False
                used.add(random.getstate()[1][-1])
        finally:
            random.setstate(after)
        return len(used) == 1  # a draw of an integer rejects the greatest, and may choose anything

    def changes(self, first: _Outcome) -> list[str]:
        """Calls the model again, and names what differs."""
        state = self.state()
        changing = {
            path
            for path, before in self.weights.items()
            if path not in state or self.prints.of(state[path]) != before
        }
        self.prints.expire({ONE_CALL, *changing}, kept=set())
        # A copy of a weight goes stale with training, unless it is still part of its graph.
        trained = {path for path, x in state.items() if x.requires_grad}
        self.prints.expire(trained, kept=self.prints.addresses_with_history())
        with _untraced(self.leaves):
            leaves = [x.clone() if isinstance(x, torch.Tensor) else x for x in self.leaves]
            args, kwargs = pytree.tree_unflatten(leaves, self.structure)
            self.start(leaves)
            with self.prints:
                result = self.plain_call(*args, **kwargs)
        second = self.outcome(result)
        places = first.state.differences(second.state)
        if not places and first.results != second.results:
            return self.initial.differences(Snapshot(self.module)) or [_FORWARD]
        return places


@contextlib.contextmanager
def _untraced(leaves: list[Any]) -> Iterator[None]:
    sizes = getattr(torch._guards.detect_fake_mode(leaves), "shape_env", None)
    with (
        disable_proxy_modes_tracing(),
        sizes.ignore_fresh_unbacked_symbols() if sizes else contextlib.nullcontext(),
        # Export has a hook there, which looks each new buffer up in its graph.
        mock.patch.dict(torch.nn.modules.module._global_buffer_registration_hooks, clear=True),
    ):
        yield


def _numpy_state() -> bytes:
    return pickle.dumps(np.random.get_state(legacy=False))
