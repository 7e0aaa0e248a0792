"""Finds what steers autograd from outside the graph, which export would drop in silence."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from snuggrad.pytorch.assignments import DataAssignments
from snuggrad.pytorch.frames import before_each_call
from snuggrad.pytorch.names import Missing

_TENSOR_HOOK = "a hook on a tensor's gradient"
_patching = threading.RLock()


def module_hooks(module: Any) -> Missing:
    shared = torch.nn.modules.module
    places = [
        path or "the model"
        for path, x in module.named_modules()
        if x._backward_hooks or x._backward_pre_hooks
    ]
    if shared._global_backward_hooks or shared._global_backward_pre_hooks:
        places.append("every module")
    return [("a backward hook", place) for place in places]


def histories(constants: dict[str, Any]) -> Missing:
    what = "an attribute that was computed from a weight before the call (detach it)"
    return [(what, path) for path, x in constants.items() if torch.is_tensor(x) and x.grad_fn]


def tensor_hooks(state: dict[str, Any]) -> Missing:
    return [
        (_TENSOR_HOOK, path)
        for path, x in state.items()
        if x._backward_hooks or x._post_accumulate_grad_hooks
    ]


@contextlib.contextmanager
def watching_autograd(module: Any) -> Iterator[Missing]:
    """Lists what the code in the block asks of autograd that a graph cannot hold.

    Export does not record `inference_mode`, so in the block that acts as `no_grad`.
    """
    lost: Missing = []
    tracer, inference = threading.get_ident(), torch.inference_mode
    enter, leave = inference.__enter__, inference.__exit__

    def enter_as_no_grad(self: Any) -> None:
        if threading.get_ident() != tracer:
            enter(self)
            return
        self.was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(not self.mode)

    def leave_as_no_grad(self: Any, *error: Any) -> None:
        if threading.get_ident() == tracer:
            torch.set_grad_enabled(self.was_enabled)
        else:
            leave(self, *error)

    with (
        _patching,
        inference(False),
        torch.enable_grad(),
        mock.patch.multiple(inference, __enter__=enter_as_no_grad, __exit__=leave_as_no_grad),
        _TensorCalls(lost) as calls,
        before_each_call(module, calls.restart),
    ):
        yield lost


class _TensorCalls(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, lost: Missing) -> None:
        super().__init__()
        self.lost = lost
        self.restart()

    def restart(self) -> None:
        self.assignments = DataAssignments()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tensor = kwargs or {}, torch.Tensor
        if func in (tensor.register_hook, tensor.register_post_accumulate_grad_hook):
            self.note(_TENSOR_HOOK)
            return torch.utils.hooks.RemovableHandle(torch.utils.hooks.OrderedDict())
        if func == tensor.data.__get__ and _is_model(_caller()):
            return self.assignments.seen(args, args[0].detach())  # export cannot trace `.data`
        if func is torch._assert_async and len(args) == 1 and not kwargs:
            return func(*args, "")  # export drops an assertion that has no message
        if func == tensor.grad_fn.__get__:
            if {"register_hook", "register_prehook"} & {*_caller().f_code.co_names}:
                self.note(_TENSOR_HOOK)
        elif func in (tensor.backward, torch.autograd.backward):
            self.note("a call of backward (use torch.autograd.grad or torch.utils.checkpoint)")
        elif func == tensor.data.__set__ and _is_model(_caller()):
            if obstacle := self.assignments.assign(*args):
                self.note(f"an assignment to .data {obstacle}")
            return None
        elif func in (tensor.requires_grad_, tensor.requires_grad.__set__):
            wanted = [*args[1:], *kwargs.values(), True][0]
            is_weight = isinstance(args[0], torch.nn.Parameter)
            if wanted != args[0].requires_grad and (is_weight or not wanted):
                self.note("a change of requires_grad (use detach)")
        if torch.compiler.is_dynamo_compiling():  # the body of a `torch.cond`
            return func(*args, **kwargs)
        if self.assignments.is_misused(func, args, kwargs):
            self.note("an assignment to .data whose old or new value is still in use")
        return self.assignments.seen((args, kwargs), func(*args, **kwargs))

    def note(self, what: str) -> None:
        if _is_model(frame := _caller()):
            self.lost.append((what, f"{frame.f_code.co_qualname} (line {frame.f_lineno})"))


def _is_model(frame: Any) -> bool:
    return not frame.f_globals.get("__name__", "").startswith("snuggrad.pytorch.")


def _caller() -> Any:
    """The innermost frame that is not PyTorch's, this file's or a function mode's."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith("torch.") or (
        frame.f_globals is globals()
        or frame.f_globals is vars(contextlib)
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return frame
