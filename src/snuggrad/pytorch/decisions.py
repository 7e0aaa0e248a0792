"""Answers the model's Python when it asks for a tensor's value, which a trace does not have.

A value that follows from constants is computed. A truth value is chosen, and the graph gets an
assertion that it was right, so that each way through the model can be exported in turn.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes

from snuggrad.pytorch.constants import constant_value
from snuggrad.pytorch.frames import before_each_call, caller, place_of

MAX_CHOICES = 256
aten, Tensor = torch.ops.aten, torch.Tensor
_READS = Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__float__, Tensor.__index__
_COMPARISONS = {torch.equal: torch.eq, torch.allclose: torch.isclose}
_COMPARISONS |= {Tensor.equal: torch.eq, Tensor.allclose: torch.isclose}


def marker(number: int) -> str:
    """The message of the assertion for a choice."""
    return f"snuggrad's choice {number}"


class Decisions(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Makes the choices in `wanted`, and after those answers False."""

    def __init__(self, wanted: Sequence[bool] = ()) -> None:
        super().__init__()
        self.choices = list(wanted)
        self.places: list[str] = []  # of each choice
        self.settled: dict[str, object] = {}  # the plain Python state that this way changes
        self._constants: list[Any] = []  # for each read, its value or None
        self._reads = self._chosen = 0

    @contextlib.contextmanager
    def answering(self, module: Any) -> Iterator[None]:
        """Each call of `module` in the block gets the same answers."""
        as_bool, tracer = torch.SymBool.__bool__, threading.get_ident()

        def restart() -> None:
            self._reads = self._chosen = 0

        def truth(condition: Any) -> bool:
            try:
                return bool(as_bool(condition))
            except GuardOnDataDependentSymNode:
                if threading.get_ident() != tracer:
                    raise
                asker, test = _asker(), condition.node.expr
                if asker == "torch.nn.functional" and getattr(test, "rel_op", "") in ("==", "!="):
                    # A loss compares the lengths of `x[mask]` and `y[mask]`.
                    is_equal: bool = test.rel_op == "=="
                    if not any(side.is_number for side in test.args):
                        torch._check(condition if is_equal else torch.sym_not(condition))
                        return is_equal
                if asker.partition(".")[0] in ("torch", "snuggrad"):
                    raise  # PyTorch's own code has ways to go on without an answer
            flag = torch.scalar_tensor(condition, dtype=torch.bool)
            choice = self._choose(flag)
            torch._check(condition if choice else torch.sym_not(condition))
            return choice

        with (
            before_each_call(module, restart),
            mock.patch.object(torch.SymBool, "__bool__", truth),
            self,
        ):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the body of a `torch.cond`
            return func(*args, **kwargs)
        if not (args and isinstance(x := args[0], FakeTensor)):
            return func(*args, **kwargs)
        if func is Tensor.__format__:
            return "..."
        if func in _COMPARISONS:
            if func.__name__ == "equal" and x.shape != args[1].shape:
                return False
            func, x = Tensor.__bool__, _COMPARISONS[func](*args, **kwargs).all()
        elif func is not Tensor.__bool__ and func not in _READS:
            return func(*args, **kwargs)
        if (value := self._constant(x)) is not None:
            with _for_real():
                return func(value)
        if func is Tensor.__bool__ and x.numel() == 1:
            return self._choose(x.detach().reshape(()).bool())
        return func(x)

    def _constant(self, x: Any) -> Any:
        if self._reads == len(self._constants):
            self._constants.append(_traced_constant(x))
        self._reads += 1
        return self._constants[self._reads - 1]

    def _choose(self, flag: Any) -> bool:
        number, self._chosen = self._chosen, self._chosen + 1
        if number == len(self.choices):
            if number == MAX_CHOICES:
                raise RuntimeError(f"It branches on values more than {MAX_CHOICES} times.")
            self.choices.append(False)
        if number == len(self.places):
            self.places.append(place_of(caller()))
        aten._assert_async.msg(flag == self.choices[number], marker(number))
        return self.choices[number]


def _asker() -> str:
    """The module that wants a truth value."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__bool__":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", ""))


def _traced_constant(x: Any) -> Any:
    mode = proxy_tensor.get_proxy_mode()
    if not (slot := mode and proxy_tensor.get_proxy_slot(x, mode.tracer, None)):
        return None
    node = slot.proxy.node
    with _for_real():
        if _is_draw_below_zero(node):
            return torch.zeros(tuple(x.shape), dtype=torch.bool)
        return constant_value(node, {}, mode.tracer.root)


def _is_draw_below_zero(node: Any) -> bool:
    """Layer drop that is off."""
    if node.target is not aten.lt.Scalar or type(node.args[1]) not in (int, float):
        return False
    x, bound = node.args
    draw = x.args[0] if x.target is aten.detach.default else x
    return bool(draw.target is aten.rand.default and len(x.users) == 1 and bound <= 0)


@contextlib.contextmanager
def _for_real() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield
