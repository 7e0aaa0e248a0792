"""Says what a node of Dynamo's graph is, and runs it under the modes that it was traced in."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from snuggrad.pytorch.backend.recorder import AUTOCAST_KEYS
from snuggrad.pytorch.backend.sizes import SYMBOLIC, leaves_of
from snuggrad.pytorch.tensors import DTYPES

# They act on autograd or on memory, where the dispatcher does not see it.
_UNSEEN = {"register_hook", "requires_grad_", "retain_grad", "backward", "record_stream"}
_UNSEEN |= {"share_memory_", "pin_memory", "grad", "_autograd_grad", "_set_data", "set_"}
# They change what the operators after them mean.
_TRANSFORMS = {
    "functorch": "a torch.func transform",
    "forward_ad": "forward-mode gradients",
    "inference_mode": "a block in inference mode",
    "saved_tensors_hooks": "hooks on saved tensors",
    "stream": "operations on streams",
}


def example_of(node: Any) -> Any:
    if node.op == "get_attr":
        return functools.reduce(getattr, node.target.split("."), node.graph.owning_module)
    return node.meta.get("example_value")


def has_tensors(nest: Any) -> bool:
    return any(map(torch.is_tensor, leaves_of(nest)))


def is_numbers(nest: Any) -> bool:
    plain = *SYMBOLIC, int, float, str, torch.dtype, torch.device
    return all(isinstance(x, plain) for x in leaves_of(nest))


def gives_sizes(node: Any) -> bool:
    """Whether it only gives numbers, which Dynamo knows as formulas."""
    is_operator = isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
    is_pure = not is_operator or str(node.target).startswith("aten.sym_")
    return is_pure and is_numbers(example_of(node))


def shown_name(node: Any) -> str:
    if node.op == "call_method":
        return f"Tensor.{node.target}"
    if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(node.target)
    return str(getattr(node.target, "__name__", node.target))


def transform_in(graph: Any) -> str | None:
    """A reason to leave the whole graph to PyTorch."""
    for node in graph.nodes:
        if node.op == "call_function" and not isinstance(
            node.target, torch._ops.HigherOrderOperator
        ):
            path = f"{getattr(node.target, '__module__', '')}.{shown_name(node)}"
            for word, what in _TRANSFORMS.items():
                if path.startswith("torch.") and word in path:
                    return f"a graph with {what}"
    return None


def obstacle_in(node: Any) -> str | None:
    """A reason to leave a node to PyTorch that shows without running it."""
    name = shown_name(node)
    attribute = node.args[1] if node.target in (getattr, setattr) else name.rpartition(".")[2]
    if node.op == "call_module" or attribute in _UNSEEN or node.kwargs.get("requires_grad"):
        return name
    operands = [*map(example_of, node.all_input_nodes)]
    for x in leaves_of([example_of(node), operands]):
        if torch.is_tensor(x):
            if type(x) not in (FakeTensor, torch.Tensor, torch.nn.Parameter) or x.is_nested:
                return f"{name} on a {type(x).__name__}"
            if x.layout != torch.strided or x.dtype not in DTYPES:
                return f"{name} on {x.dtype if x.layout == torch.strided else x.layout}"
            if x.device.type not in AUTOCAST_KEYS:
                return f"{name} on {x.device.type}"
    if _depends_on_values(operands):
        return "work with sizes or numbers that depend on a tensor's values"
    return name if _depends_on_values(example_of(node)) else None


def _depends_on_values(nest: Any) -> bool:
    kinds = torch.Tensor, *SYMBOLIC
    return any(isinstance(x, kinds) and free_unbacked_symbols(x) for x in leaves_of(nest))


def called(node: Any, values: Mapping[Any, Any]) -> Any:
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


@dataclass(frozen=True)
class Modes:
    has_grad: bool
    autocast: tuple[tuple[str, bool, Any], ...]  # for each device, whether it is on, and its dtype

    @classmethod
    def now(cls) -> Modes:
        each = (
            (x, torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in AUTOCAST_KEYS
        )
        return cls(torch.is_grad_enabled(), tuple(each))

    def without_autocast(self) -> Modes:
        return Modes(self.has_grad, tuple((x, False, dtype) for x, _, dtype in self.autocast))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = Modes.now()
        self._set()
        torch.autocast_increment_nesting()
        try:
            yield
        finally:
            before._set()
            if not torch.autocast_decrement_nesting():
                torch.clear_autocast_cache()

    def _set(self) -> None:
        torch._C._set_grad_enabled(self.has_grad)
        for device, is_on, dtype in self.autocast:
            torch.set_autocast_enabled(device, is_on)
            torch.set_autocast_dtype(device, dtype)
