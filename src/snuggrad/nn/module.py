"""`Module`: an object whose attributes are parameters, buffers and other modules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import CaptureError, DTypeError, InputError
from snuggrad.core.settings import config, settings
from snuggrad.engine.realize import offload_behind
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import initialise, point_at, shard_of, sharded, value_of, wrap
from snuggrad.frontend.base.transaction import atomic
from snuggrad.frontend.base.versions import Stateful, VersionedDict
from snuggrad.frontend.ops.creation import asarray, realize
from snuggrad.frontend.tensor import Tensor


class Parameter(Tensor):
    """A tensor that a module lists among its parameters when it is one of its attributes."""

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        initialise(self, value_of(asarray(data)))
        self.requires_grad = requires_grad


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class StateLayout(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """In a state dict."""

    def plain(self, stored: Tensor) -> Tensor: ...

    def stored(self, plain: Any) -> Any: ...


class Module(Stateful):
    """Subclass it, assign parameters and modules as attributes, and define `forward`."""

    training: bool
    _buffers: dict[str, bool]  # whether each belongs in the state dict
    _state_aliases: ClassVar[Mapping[str, str]] = {}  # other keys that load, and what each means
    _is_packed: ClassVar[bool] = False  # its buffers are one format, whose dtypes `to` keeps
    forward: Callable[..., Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """So that a subclass works whether or not it calls `super().__init__()`."""
        module = super().__new__(cls)
        module.training, module._buffers = True, VersionedDict()
        return module

    def __init__(self) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active.capture:
            active.capture.watch((self, self.forward), type(self).__name__)
        return self.forward(*args, **kwargs)

    def _assign(self, name: str, value: Any) -> None:
        was_parameter = isinstance(vars(self).get(name), Parameter)
        if was_parameter and not (value is None or isinstance(value, Parameter)):
            raise DTypeError(
                f"{name} is a parameter, and would stop being one. Assign an nn.Parameter, or "
                f"write into it: `{name}[...] = value`."
            )
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # or a type checker would let any misspelled attribute pass
        __setattr__ = _assign

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that is no parameter. It moves with the module, and is saved if `persistent`."""
        self._buffers[name] = persistent
        setattr(self, name, tensor)

    def add_module(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise DTypeError(f"{name} must be a Module, not {type(module).__name__}.")
        setattr(self, name, module)

    def _members(self, kind: type) -> Iterator[tuple[str, Any]]:
        """The attributes of this kind, and those in lists, tuples and dicts, however nested."""
        return _inside(vars(self), kind)

    def _walk(
        self, prefix: str = "", above: tuple[Module, ...] = ()
    ) -> Iterator[tuple[str, Module]]:
        """Every module with the prefix of its names. One that is shared comes under each."""
        yield prefix, self
        for name, child in self._members(Module):
            if not any(child is x for x in (*above, self)):
                yield from child._walk(f"{prefix}{name}.", (*above, self))

    def _own_buffers(self, only_persistent: bool = False) -> Iterator[tuple[str, Tensor]]:
        for name, is_persistent in self._buffers.items():
            if (is_persistent or not only_persistent) and vars(self).get(name) is not None:
                yield name, vars(self)[name]

    def _named(
        self, own: Callable[[Module], Iterable[tuple[str, Any]]], recurse: bool = True
    ) -> Iterator[tuple[str, Any]]:
        modules = self._walk() if recurse else [("", self)]
        return ((prefix + name, x) for prefix, module in modules for name, x in own(module))

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _distinct(self._members(Module))

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        return _distinct((prefix[:-1], module) for prefix, module in self._walk())

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """A tied parameter comes once, under its first name."""
        return _distinct(self._named(lambda module: module._members(Parameter), recurse))

    def named_buffers(self, *, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return _distinct(self._named(Module._own_buffers, recurse))

    def children(self) -> Iterator[Module]:
        return (x for _, x in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (x for _, x in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (x for _, x in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (x for _, x in self.named_buffers(recurse=recurse))

    def _state(self) -> dict[str, Tensor]:
        return dict(self._named(lambda x: [*x._members(Parameter), *x._own_buffers(True)]))

    def _state_layouts(self) -> Iterable[tuple[str, StateLayout]]:
        """Its own tensors that lie in another order on their device than in a state dict."""
        return ()

    def _after_move(self) -> None:
        """`to` has moved its tensors, whose layouts may not suit their new device."""

    @atomic
    def state_dict(self) -> dict[str, Tensor]:
        """The values as they are now. Further training does not change them.

        Sharded parameters are gathered onto the CPU, so all ranks must call it then.
        """
        layouts = dict(self._named(lambda x: x._state_layouts()))
        state = {name: _snapshot(x) for name, x in self._state().items()}
        return state | {name: layout.plain(state[name]) for name, layout in layouts.items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Write tensors or arrays into this module's own. If anything is wrong, nothing changes."""
        own = self._state()
        aliases = dict(self._named(lambda x: x._state_aliases.items()))
        state_dict = {
            name[: name.rfind(".") + 1] + aliases[name] if name in aliases else name: x
            for name, x in state_dict.items()
        }
        loaded = {id(x) for name, x in own.items() if name in state_dict}  # a tie needs one name
        keys = IncompatibleKeys(
            [name for name, x in own.items() if id(x) not in loaded],
            [name for name in state_dict if name not in own],
        )
        faults = [
            f"{kind}: {', '.join(map(str, names))}"
            for kind, names in zip(("missing", "unexpected"), keys, strict=True)
            if names and strict
        ]
        layouts = dict(self._named(lambda x: x._state_layouts()))
        faults += [
            f"{name} has the shape {shape}, not {x.shape}"
            for name, x in (own | layouts).items()
            if name in state_dict and (shape := tuple(np.shape(state_dict[name]))) != x.shape
        ]
        if faults:
            raise InputError(
                f"The state dict does not fit this {type(self).__name__} ({'; '.join(faults)})."
            )
        state_dict |= {n: x.stored(state_dict[n]) for n, x in layouts.items() if n in state_dict}
        overwrite((x, state_dict[name]) for name, x in own.items() if name in state_dict)
        return keys

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call `function` on every module, children before their parent."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    @atomic
    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    @atomic
    def to(self, device: str | DType | None = None, dtype: DType | None = None) -> Self:
        """Move every tensor, and convert the floats. Each stays the same object, so ties hold."""
        if isinstance(device, DType):
            device, dtype = None, device
        if dtype is not None and not as_dtype(dtype).is_float:
            raise DTypeError(f"A module can only be converted to a float dtype, not {dtype}.")
        if active.capture:
            raise CaptureError("A module cannot be moved or converted inside jit.")
        tensors = [*self.parameters(), *self.buffers()]
        packed = {id(x) for own in self.modules() if own._is_packed for x in own.buffers()}
        for x in tensors + [x.grad for x in tensors if x.grad is not None]:
            wanted = dtype if x.dtype.is_float and id(x) not in packed else None
            point_at(x, value_of(asarray(x.detach(), dtype=wanted, device=device)))
        return self.apply(lambda module: module._after_move())

    def extra_repr(self) -> str:
        settings = vars(self).items()
        return ", ".join(
            f"{name}={value!r}"
            for name, value in settings
            if isinstance(value, int | float | str | tuple)
            and name != "training"
            and name[0] != "_"
        )

    def __repr__(self) -> str:
        lines = [f"\n({name}): {x!r}".replace("\n", "\n  ") for name, x in self._members(Module)]
        return f"{type(self).__name__}({self.extra_repr()}{''.join(lines)}{chr(10) * bool(lines)})"


@contextlib.contextmanager
def keeping_tensors(module: Module) -> Iterator[None]:
    """A block in which the tensors of `module` stand for others, so that none may be reassigned."""
    held = [
        (prefix + name, owner, name, x)
        for prefix, owner in module._walk()
        for name, x in vars(owner).items()
        if isinstance(x, Tensor)
    ]
    try:
        yield
    finally:
        lost = [(path, at, name, x) for path, at, name, x in held if vars(at).get(name) is not x]
        for _, owner, name, x in lost:
            vars(owner)[name] = x
    if lost:
        raise CaptureError(
            f"{type(module).__name__} assigns a new tensor to {lost[0][0]}, which would be lost "
            "under functional_call or Repeated. Write to it: `x += y`, or `x[...] = y`."
        )


@atomic
def overwrite(pairs: Iterable[tuple[Tensor, Any]]) -> None:
    """Give each tensor a value of its shape. It keeps its dtype, its device and its captures."""
    pairs = list(pairs)
    allowed = offload_behind([value_of(shard_of(x)) for x, _ in pairs], settings().offload)
    with config(offload=allowed):
        values = [(shard_of(x), _fitted(x, value)) for x, value in pairs]
    for x, value in values:
        point_at(x, value_of(value))


def _fitted(x: Tensor, value: Any) -> Tensor:
    """The value for `shard_of(x)`. A shard is cut before it goes to the device."""
    if whole := sharded(x):
        given = value if isinstance(value, Tensor) else asarray(value, device="cpu")
        realize(value := wrap(whole.sharding.own_part(value_of(given))))
    return asarray(value, dtype=x.dtype, device=x.device)


def _snapshot(x: Tensor) -> Tensor:
    return wrap(value_of(x)).to("cpu" if sharded(x) else None)


_HOLDERS = list, tuple, dict


def _inside(holder: Any, kind: type, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, kind):
            yield str(key), value
        elif isinstance(value, _HOLDERS) and value and id(value) not in above:
            inner = _inside(value, kind, (*above, id(value)))
            yield from ((f"{key}.{name}", x) for name, x in inner)


def _distinct(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    for name, x in named:
        if id(x) not in seen:
            seen.add(id(x))
            yield name, x
