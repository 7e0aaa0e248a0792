"""Runs PyTorch's functions on fake tensors, and records them as operators that have rules.

It listens below autocast, so the casts are explicit, and with autograd off, so that attention,
norms and losses arrive whole. Their gradients are then our own fused ones.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from snuggrad.pytorch.backend.aliases import Alias, ValueGraph
from snuggrad.pytorch.backend.options import Unsupported
from snuggrad.pytorch.backend.sizes import SYMBOLIC, are_equal, hint_of, leaves_of
from snuggrad.pytorch.names import name_of
from snuggrad.pytorch.rules import RULES

aten = torch.ops.aten

AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_ARITHMETIC = {op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div)}
_QUERIES = {aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset, aten.size}
_QUERIES |= {aten.stride, aten.numel, aten.dim, aten.storage_offset, aten.is_contiguous}
_QUERIES |= {aten.sym_is_contiguous, aten.is_same_size, aten._assert_tensor_metadata}
_QUERIES |= {aten.is_strides_like_format, aten.is_non_overlapping_and_dense}
_QUERIES |= {torch.ops.prim.device, torch.ops.prim.layout}


@dataclass(frozen=True)
class OwnRule:
    """As the target of a node."""

    rule: Any
    __name__ = "a branch or an autograd.Function"

    def __call__(self) -> None:
        """FX takes only what can be called."""


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.values = ValueGraph()
        self._autocast: list[str] = []  # the devices on which it is on
        self._fresh: list[Any] = []  # the alias of the last result, if a factory made it
        self.inputs: dict[Alias, Any] = {}  # each with its placeholder
        # The inputs that it adds: a tensor that the code makes from a list, or a changing float.
        self.made: dict[Alias, Any] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """To one call of a function of PyTorch's."""
        self._autocast, self._fresh = [*filter(torch.is_autocast_enabled, AUTOCAST_KEYS)], []
        with torch._C._AutoDispatchBelowAutograd(), self:
            yield

    def add_input(self, like: Any, requires_grad: bool) -> Any:
        fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        node = self.values.placeholder(fake, requires_grad)
        self.inputs[self.values.name(fake, Alias(node))] = node
        return fake

    @property
    def placeholders(self) -> list[Any]:
        return [*self.inputs.values(), *(x.node for x in self.made)]

    def add_call(self, rule: Any, args: Any, likes: Any) -> tuple[Any, ...]:
        """A call of a rule that is no operator's. It gives new tensors like these."""
        results = tuple(map(torch.empty_like, likes))
        call = self.values.add(OwnRule(rule), args, {}, results, not torch.is_grad_enabled())
        self._name_results(results, call)
        return results

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.overloadpacket in _QUERIES:
            return op(*args, **kwargs)
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            return self._constant(args[0])
        if op is aten.detach.default and self.values.alias_of(args[0]) in self._fresh:
            # A factory such as `zeros` detaches its own result, which stops no gradient.
            self.values.name(result := op(*args), self._fresh[0])
            return result
        if op in _ARITHMETIC and isinstance(args[1], torch.SymFloat):
            return self._with_changing_float(op, *args, **kwargs)
        if torch.is_grad_enabled() and _has_sparse_gradient(op, args, kwargs):
            raise Unsupported(f"{op} with a sparse gradient")
        if (name := name_of(op)) in _REWRITES:
            with self:
                return _REWRITES[name](*args, **kwargs)
        is_composite, schema = _has_kernel(op, "CompositeImplicitAutograd"), op._schema
        may_alias = any(x.alias_info for x in schema.arguments)
        if name in RULES and not schema.is_mutable and not (is_composite and may_alias):
            return self._record(op, args, kwargs, is_composite)
        if schema.is_mutable and not is_composite and (pure := _without_mutation(op)):
            return self._mutate(op, pure, args, kwargs)
        return self._decompose(op, args, kwargs, is_composite)

    def _record(self, op: Any, args: Any, kwargs: Any, is_composite: bool) -> Any:
        values, no_grad = self.values, not torch.is_grad_enabled() or op is aten.detach.default
        if not all(values.alias_of(x) for x in leaves_of((args, kwargs)) if torch.is_tensor(x)):
            raise Unsupported(f"{op} on a tensor from outside the graph")
        if op.overloadpacket in (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy):
            raise Unsupported(str(op))  # it depends on memory that the graph does not see
        with self._casting(op, is_composite):
            with enable_python_dispatcher():
                result = op(*args, **kwargs)
            if is_cast := self._autocast and torch.is_tensor(result) and result.is_floating_point():
                result = result.to(_dtype_under_autocast(op, args, kwargs))
        if any(torch.is_tensor(x) and x.layout != torch.strided for x in leaves_of(result)):
            raise Unsupported(f"{op} with a sparse result")
        if is_cast:
            with self:  # autocast would have met the operators inside it
                args = [_as_float(x, result.dtype) for x in args]
        node = values.add(op, args, kwargs, result, no_grad)
        if isinstance(result, (*SYMBOLIC, int, float)):
            raise Unsupported(str(op))
        if op.is_view:
            if not torch.is_tensor(result):
                raise Unsupported(str(op))
            parent = values.alias_of(args[0])
            assert parent
            values.name(result, Alias(node, parent, node, parent.base.version))
        else:
            self._name_results(result, node)
        self._fresh = [values.alias_of(result)] if _is_factory(op) else []
        return result

    def _name_results(self, result: Any, node: Any) -> None:
        if torch.is_tensor(result) and not self.values.alias_of(result):
            self.values.name(result, Alias(node))
        for n, x in enumerate(result) if isinstance(result, tuple | list) else ():
            self._name_results(x, self.values.add(operator.getitem, (node, n), {}, x))

    def _decompose(self, op: Any, args: Any, kwargs: Any, is_composite: bool) -> Any:
        function = _decompositions().get(op) or (op.decompose if is_composite else None)
        result = NotImplemented
        if function:
            try:
                with self._casting(op, is_composite), enable_python_dispatcher(), self:
                    result = function(*args, **kwargs)
            except Unsupported as error:
                raise Unsupported(str(op)) if error.what.startswith("prims.") else error from None
        if result is NotImplemented:
            raise Unsupported(str(op))
        return result

    def _mutate(self, op: Any, pure: Any, args: Any, kwargs: Any) -> Any:
        outs = [x.name for x in op._schema.arguments if x.is_out]
        target = (
            [kwargs[name] for name in outs] if outs[1:] else kwargs[outs[0]] if outs else args[0]
        )
        with self:
            new = pure(*args, **{name: x for name, x in kwargs.items() if name not in outs})
        if torch.Tag.inplace_view in op.tags:
            self._restride(op, target, new, args, kwargs)
            return target
        for old, own in zip(leaves_of(target), leaves_of(new), strict=True):
            if not are_equal(old.shape, own.shape):
                raise Unsupported(f"{op} that resizes its result")
            with self:
                own = own.to(old.dtype)
            alias = self.values.alias_of(old)
            assert alias
            node = self.values.add(aten.alias.default, (own,), {}, old, not torch.is_grad_enabled())
            self.values.write(alias, node, no_grad=not torch.is_grad_enabled())
        return (tuple(target) if outs[1:] else target) if op._schema.returns else None

    def _restride(self, op: Any, tensor: Any, view: Any, args: Any, kwargs: Any) -> None:
        """An operator such as `squeeze_` makes the tensor a view of what it was."""
        old, new = self.values.alias_of(tensor), self.values.alias_of(view)
        assert old and new
        if old in self.inputs:
            raise Unsupported(f"{op} on an input")
        before = aten.alias.default(tensor)
        for node in self.values.graph.nodes:
            if node.meta["val"] is tensor:
                node.meta["val"] = before
        if op is not aten.detach_.default:
            op(*args, **kwargs)
        self.values.name(tensor, new)

    def _constant(self, real: Any) -> Any:
        if isinstance(real, FakeTensor):
            raise Unsupported("a tensor that is made from symbolic numbers")
        fake = self._made(real, real.shape, real.dtype, real.device)
        with self:
            return fake.clone()

    def _with_changing_float(self, op: Any, x: Any, number: Any, **kwargs: Any) -> Any:
        """The number becomes an input, so that one program serves every value."""
        dtype = torch.result_type(x, 1.0)
        tensor = self._made(number, (), torch.promote_types(dtype, torch.float32), x.device)
        with self:
            return op(x, tensor, **kwargs).to(dtype)

    def _made(self, source: Any, shape: Any, dtype: Any, device: Any) -> Any:
        fake = torch.empty(shape, dtype=dtype, device=device)
        self.made[self.values.name(fake, Alias(self.values.placeholder(fake)))] = source
        return fake

    @contextlib.contextmanager
    def _casting(self, op: Any, is_composite: bool) -> Iterator[None]:
        """Autocast reaches into a composite operator for which it has no policy."""
        before = self._autocast
        self._autocast = devices = [
            x for x in before if is_composite and not _has_kernel(op, AUTOCAST_KEYS[x])
        ]
        for device in devices:
            torch.set_autocast_enabled(device, True)
        try:
            yield
        finally:
            self._autocast = before
            for device in devices:
                torch.set_autocast_enabled(device, False)


def _dtype_under_autocast(op: Any, args: Any, kwargs: Any) -> Any:
    """Only autograd takes a composite operator apart above autocast, so it is asked.

    It gets plain sizes, since it would fix symbolic ones.
    """

    def plain(x: Any) -> Any:
        if torch.is_tensor(x):
            return torch.empty([*map(plain, x.shape)], dtype=x.dtype, device=x.device)
        return 2 if isinstance(x, SYMBOLIC) and hint_of(x) is None else hint_of(x)

    args, kwargs = torch.fx.node.map_aggregate((args, kwargs), plain)
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        return op(*args, **kwargs).dtype


def _has_sparse_gradient(op: Any, args: Any, kwargs: Any) -> bool:
    given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
    return given.get("sparse") is True or given.get("sparse_grad") is True


def _as_float(x: Any, dtype: Any) -> Any:
    return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x


@functools.cache
def _has_kernel(op: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


@functools.cache
def _is_factory(op: Any) -> bool:
    has_options = any(x.name == "pin_memory" for x in op._schema.arguments)
    return has_options and op is not aten._to_copy.default


@functools.cache
def _decompositions() -> Any:
    return _core_aten_decompositions_post_autograd()


@functools.cache
def _without_mutation(op: Any) -> Any:
    """The operator that returns what `op` writes to its first argument, or to `out`."""

    def signature(x: Any) -> list[str]:
        return [str(a.type) for a in x._schema.arguments if not a.is_out]

    if op.namespace != "aten" or any(x.is_write and not x.is_out for x in op._schema.arguments[1:]):
        return None
    name = op.overloadpacket.__name__
    name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    for packet in filter(None, (getattr(aten, x, None) for x in (f"{name}_functional", name))):
        for other in (getattr(packet, overload) for overload in packet.overloads()):
            if not other._schema.is_mutable and signature(other) == signature(op):
                return other
    return None


def _batch_norm(
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float,
    eps: float,
    _uses_cudnn: bool,
) -> Any:
    """Its schema does not say that it writes to the statistics."""
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)[0]
    operands = x, weight, bias, mean, var
    if not training:
        return aten._native_batch_norm_legit_no_training(*operands, momentum, eps)[0]
    result, _, _, *moved = aten._native_batch_norm_legit_functional(*operands, True, momentum, eps)
    with torch.no_grad():
        mean.copy_(moved[0])
        var.copy_(moved[1])
    return result


def _dropout(x: Any, p: float, training: bool) -> Any:
    return aten.native_dropout(x, p, True)[0] if training and p else x


def _split_with_sizes(x: Any, sizes: Any, dim: int = 0) -> list[Any]:
    """Each part is a view of its own."""
    ends = [sum(sizes[:n]) for n in range(len(sizes) + 1)]
    return [aten.slice(x, dim, ends[n], ends[n + 1]) for n in range(len(sizes))]


def _split(x: Any, size: Any, dim: int = 0) -> list[Any]:
    count = max(-(-x.shape[dim] // size), 1) if size else 1
    return [aten.slice(x, dim, n * size, (n + 1) * size) for n in range(count)]


_REWRITES: dict[str, Any] = {
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    "dropout_": lambda x, p, on: x.copy_(_dropout(x, p, on)) if on and p else x,
    "split_with_sizes": _split_with_sizes,
    "split.Tensor": _split,
    "prims.fma": lambda a, b, c: a * b + c,  # Dynamo's spelling of `addcmul_`
    "unbind.int": lambda x, dim=0: [x.select(dim, n) for n in range(x.shape[dim])],
}
