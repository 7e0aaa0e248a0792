"""`load_exported`: calls an export from Python, on tensors."""

from __future__ import annotations

import os
import reprlib
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from snuggrad.core.dtypes import uint8
from snuggrad.core.errors import CaptureError, DTypeError, InputError, ShapeError
from snuggrad.core.index import Expr, Size, Var, evaluate
from snuggrad.core.signals import uninterrupted
from snuggrad.engine.realize import buffer_of
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import Handle, value_of, wrap
from snuggrad.frontend.base.ownership import take_ownership
from snuggrad.frontend.jit.foreign import copy_of, is_array
from snuggrad.frontend.jit.trace import is_view
from snuggrad.graph import build
from snuggrad.graph.node import Data, Node
from snuggrad.planning.plan import Home
from snuggrad.runtime.buffer import Buffer

if TYPE_CHECKING:
    from snuggrad.export.bundle import Function, Port, Route
    from snuggrad.export.loaded import LoadedFunction
    from snuggrad.frontend.tensor import Tensor


def load_exported(folder: str | os.PathLike[str], *, device: str | None = None) -> Exported:
    """An instance of what `export` or `snuggrad export` wrote. It runs the folder's machine code.

    `device` chooses among OpenCL devices.
    """
    return Exported(folder, device)


class Exported:
    """Call it as the function that was exported. Arguments that were compiled in may be left out.

    `state` has the tensors that calls change, by name. `functions` has each function of the header.
    """

    def __init__(self, folder: str | os.PathLike[str], device: str | None) -> None:
        from snuggrad.export.loaded import LoadedExport  # which imports LLVM

        loaded = LoadedExport(folder, device)
        self.device, self._generation = loaded.device.name, loaded.bundle.generation
        pairs = list(zip(loaded.bundle.stored, loaded.buffers, strict=True))
        stored = [_tensor(buffer, x.shape) for x, buffer in pairs]
        state = {x.name: stored[n] for n, (x, _) in enumerate(pairs) if x.is_state}
        self.state: Mapping[str, Tensor] = types.MappingProxyType(state)
        unused = _tensor(Buffer(loaded.device, 0, uint8), (0,))
        self.functions: dict[str, Callable[..., Any]] = {
            x.function.name: _Caller(
                x, [unused if n is None else stored[n] for n in x.function.stored]
            )
            for x in loaded.functions
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._generation:
            raise InputError("This is a language model. Call its `generate` with token ids.")
        return self.functions["run"](*args, **kwargs)

    def generate(self, ids: Sequence[int], max_tokens: int = 64) -> list[int]:
        """Of a language model: the ids that follow greedily, up to a stop token."""
        if not (limits := self._generation):
            raise InputError("This export is no language model. Call it as a function.")
        if not all(isinstance(x, int | np.integer) for x in ids):
            raise InputError(
                "An export has no tokenizer, so the prompt must be a list of token ids."
            )
        own = [*map(int, ids)]
        if not 0 < (start := len(own)) <= limits.context:
            raise InputError(f"The prompt must have 1 to {limits.context} tokens, not {start}.")
        while len(own) < start + max_tokens and len(own) <= limits.context:
            last, page = len(own) - 1, limits.page
            if len(own) == start or last == limits.longrope_switch:
                for at in range(0, last, limits.chunk):
                    tokens = np.array(own[at : min(at + limits.chunk, last)], np.int64)
                    tokens = np.pad(tokens, (0, -len(tokens) % page)).reshape(-1, page)
                    self.functions["prefill"](tokens, last, at // page + len(tokens))
            chosen = self.functions["decode"](np.array(own[-1:], np.int64), last)["next"].item()
            if chosen < 0:
                raise InputError("The model's logits are not finite.")
            own.append(chosen)
            if chosen in limits.stop_tokens:
                break
        return own[start:]


def _tensor(buffer: Buffer, shape: tuple[int, ...]) -> Tensor:
    return wrap(Node(Data(buffer), (), shape, buffer.dtype, buffer.device.name))


def _label(route: Route) -> str:
    return str(route[0]) + "".join(f"[{key!r}]" for key in route[1:])


class _Caller:
    def __init__(self, loaded: LoadedFunction, stored: Sequence[Handle]) -> None:
        self._loaded, self._function, self._stored = loaded, loaded.function, stored
        self._device = loaded.device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.capture:
            raise CaptureError("An export is compiled already, so it cannot be called under jit.")
        function, given = self._function, _by_route(self._function, args, kwargs)
        arguments = [self._argument(x, given[x.route]) for x in function.arguments]
        sizes = _sizes(function, given, arguments)
        tensors = [*arguments, *self._stored]
        written = [tensors[slot] for slot in function.program.state.values()]
        ids = [*map(id, tensors)]
        if any(ids.count(id(x)) > 1 for x in written):
            raise CaptureError("The function writes to a tensor that it is given twice.")

        def buffers() -> list[Buffer]:
            return [buffer_of(value_of(x)) for x in tensors]

        def commit() -> list[Buffer]:
            has_moved = sum([take_ownership(x) for x in written])
            return self._loaded.run(buffers() if has_moved else inputs, sizes)

        with self._device.lock:
            self._loaded.test(inputs := buffers(), sizes)
            outputs = uninterrupted(commit) if written else commit()
        return self._returned(tensors, outputs, sizes)

    def _argument(self, port: Port, value: Any) -> Handle:
        name, device = _label(port.route), self._device.name
        is_own = isinstance(value, Handle) and not is_view(value)
        if self._function.writes(port) and not is_own:
            raise CaptureError(f"The function writes to {name}, so pass a tensor that is no view.")
        value = np.asarray(value) if isinstance(value, np.generic) else value
        tensor = copy_of(value, name, device) if is_array(value) else value
        if not isinstance(tensor, Handle):
            raise DTypeError(f"{name} must be a tensor or an array, not {type(value).__name__}.")
        if (node := value_of(tensor)).dtype is not port.dtype:
            raise DTypeError(f"{name} must be {port.dtype}, not {node.dtype}.")
        if node.device != device:
            raise InputError(f"{name} is on {node.device}, but the export is on {device}.")
        return tensor

    def _returned(self, tensors: list[Handle], outputs: list[Buffer], sizes: dict[Var, int]) -> Any:
        from snuggrad.export.bundle import Result

        made: dict[int, Handle] = {}

        def result(leaf: Any) -> Any:
            if not isinstance(leaf, Result):
                return evaluate(leaf, sizes) if isinstance(leaf, Expr) else leaf
            port = self._function.results[leaf.number]
            shape = tuple(evaluate(x, sizes) for x in port.shape)
            if port.place.home is Home.INPUT:  # a later call may write to it
                return wrap(build.reshape(value_of(tensors[port.place.at]), shape))
            return made.setdefault(port.place.at, _tensor(outputs[port.place.at], shape))

        leaves, structure = pytree.flatten(self._function.returned)
        return pytree.unflatten(structure, map(result, leaves))


def _by_route(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Route, Any]:
    from snuggrad.export.bundle import route_of

    names, constants = function.positional, dict(function.constants)
    needed = [*(x.route for x in function.arguments), *dict(function.integers)]
    known = f"The export takes: {', '.join(map(_label, needed)) or 'nothing'}."
    named = dict(zip(names, args, strict=False))
    if len(args) > len(names) or kwargs.keys() & named:
        raise InputError(f"An argument is unknown, or given twice. {known}")
    given: dict[Route, Any] = {}
    for name, value in (named | kwargs).items():
        leaves, structure = pytree.flatten(value)
        for path, leaf in zip(pytree.paths(structure), leaves, strict=True):
            given[route_of([name, *path])] = leaf
    if absent := [_label(x) for x in needed if x not in given]:
        raise InputError(f"No value is given for {', '.join(absent)}. {known}")
    for route in given.keys() - needed:
        if route not in constants:
            raise InputError(f"The export takes no {_label(route)}. Leave it out.")
        if repr(given[route]) != constants[route]:
            raise InputError(
                f"{_label(route)} is compiled in, so pass {constants[route]} in its place, not "
                f"{reprlib.repr(given[route])}."
            )
    return given


def _sizes(
    function: Function, given: dict[Route, Any], arguments: Sequence[Handle]
) -> dict[Var, int]:
    seen: list[tuple[str, Size, Any]] = []
    for route, size in function.integers:
        if not isinstance(given[route], int | np.integer):
            raise InputError(f"{_label(route)} must be an integer, not {given[route]!r}.")
        seen.append((_label(route), size, int(given[route])))
    for port, tensor in zip(function.arguments, arguments, strict=True):
        name, shape = _label(port.route), value_of(tensor).shape
        if len(shape) != len(port.shape):
            raise ShapeError(f"{name} must have the shape {port.shape}, not {shape}.")
        seen += [(f"Axis {n} of {name}", x, shape[n]) for n, x in enumerate(port.shape)]
    sizes: dict[Var, int] = {}
    for what, size, value in seen:
        if isinstance(size, Var):
            if not size.low <= value <= size.high:
                raise ShapeError(
                    f"{what} is {value}, but {size.text!r} goes from {size.low} to {size.high}."
                )
            sizes.setdefault(size, value)
    for what, size, value in seen:
        if (expected := evaluate(size, sizes)) != value:
            raise ShapeError(f"{what} must be {expected}, not {value}.")
    for condition, message in function.requirements:
        if evaluate(condition, sizes) < 0:
            raise ShapeError(message)
    return sizes
