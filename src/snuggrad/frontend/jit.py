"""`jit`: capture a function once for each kind of call, and replay its program after that."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from snuggrad.core.errors import CaptureError, InputError
from snuggrad.core.lru import Lru
from snuggrad.core.settings import config, settings
from snuggrad.engine.executable import make_executable
from snuggrad.engine.program import plan_graph
from snuggrad.frontend import tree
from snuggrad.frontend.arguments import Arguments, DynamicSpec
from snuggrad.frontend.capture import active, ambient
from snuggrad.frontend.guards import Guards
from snuggrad.frontend.handle import Handle
from snuggrad.frontend.plan import Plan, describe
from snuggrad.frontend.sizes import Dim
from snuggrad.frontend.trace import Trace, capture

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

MOST_CAPTURES = 32


class Jitted(Generic[P, R]):
    """A function under `jit`. A call gives what the plain function would, or raises."""

    def __init__(self, function: Callable[P, R], tune: float | None, dynamic: DynamicSpec) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._tune, self._dynamic = function, tune, dynamic
        self._signature = inspect.signature(function)
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._names = [
            name for name, p in self._signature.parameters.items() if p.kind in positional
        ]
        self._traces: Lru[Hashable, Trace] = Lru(MOST_CAPTURES)
        self._lock = threading.RLock()
        self._captures = 0
        self._last_key: Any = ()
        self._check_dynamic()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if active.capture:
            active.capture.watch(self._function, "the inner function")
            return self._function(*args, **kwargs)
        trace, arguments = self._trace(args, kwargs)
        if trace.executable is None:
            with self._lock, trace.device.lock:
                seconds = settings().tune if self._tune is None else self._tune
                trace.executable = trace.executable or make_executable(
                    trace.graph, trace.device, seconds
                )
        result: R = trace.replay(arguments.tensors, arguments.sizes)
        return result

    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """The kernels and the memory that this call would need. It compiles and runs nothing."""
        trace, _ = self._trace(args, kwargs)
        graph = trace.graph
        fresh = [node for slot, node in enumerate(graph.outputs) if slot not in graph.state]
        return describe(plan_graph(graph, trace.device.target), [*trace.inputs, *fresh])

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...

    @overload
    def __get__(
        self: Jitted[Concatenate[Any, Q], R], instance: object, owner: type
    ) -> Jitted[Q, R]: ...

    def __get__(self, instance: Any, owner: type) -> Any:
        """Each object keeps its own captures, so they go when it does."""
        if instance is None:
            return self
        kept = vars(instance).setdefault("_jitted_methods", _Methods(instance))
        if kept.instance is not instance:  # the object is a copy of another
            kept = vars(instance)["_jitted_methods"] = _Methods(instance)
        if self not in kept.bound:
            kept.bound[self] = Jitted(
                types.MethodType(self._function, instance), self._tune, self._dynamic
            )
        return kept.bound[self]

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Arguments]:
        names = itertools.chain(
            self._names, (f"argument {n}" for n in itertools.count(len(self._names)))
        )
        named = [*zip(names, args, strict=False), *kwargs.items()]
        arguments = Arguments(named, self._dynamic)
        key = ambient(), len(args), arguments.key
        trace = self._traces.get(key)
        if trace is None or not trace.guards.hold():
            with self._lock:
                trace = self._traces.put(key, self._capture(arguments, len(args), list(kwargs)))
                self._warn_of_churn(arguments.key)
        return trace, arguments

    def _capture(self, arguments: Arguments, positional: int, keywords: list[str]) -> Trace:
        guards = Guards()
        for value, name in [(self._function, "the function"), *arguments.objects]:
            guards.watch(value, name)

        def run(stand_ins: list[Handle]) -> Any:
            values = arguments.rebuilt(stand_ins)
            before = tree.flatten(values)
            function: Callable[..., R] = self._function
            result = function(
                *values[:positional], **dict(zip(keywords, values[positional:], strict=True))
            )
            after = tree.flatten(values)
            if after[1] != before[1] or list(map(id, after[0])) != list(map(id, before[0])):
                raise CaptureError(
                    "The function changed a list or dict among its arguments, which a replay would "
                    "not do again. Return the new values, or write into the tensors: `x[...] = y`."
                )
            return result

        return capture(run, list(zip(arguments.tensors, arguments.shapes, strict=True)), guards)

    def _warn_of_churn(self, key: Any) -> None:
        self._captures += 1
        if self._captures == MOST_CAPTURES:
            changed = [
                now[0] for now, last in zip(key, self._last_key, strict=False) if now != last
            ]
            warnings.warn(
                f"jit has captured {getattr(self._function, '__name__', 'a function')} "
                f"{MOST_CAPTURES} times, as {' and '.join(changed) or 'Python state that it uses'} "
                "keeps changing. Pass changing numbers as tensors, and sizes through `dynamic`.",
                stacklevel=4,
            )
        self._last_key = key

    def _check_dynamic(self) -> None:
        for name, spec in self._dynamic.items():
            if name not in self._signature.parameters:
                known = ", ".join(self._signature.parameters)
                raise InputError(
                    f"`dynamic` names {name!r}, but the function's arguments are: {known}."
                )
            if not all(
                isinstance(x, Dim) for x in (spec.values() if isinstance(spec, dict) else [spec])
            ):
                raise InputError(f"dynamic[{name!r}] must be a Dim, or a dict from axes to Dims.")


class _Methods:
    def __init__(self, instance: Any = None) -> None:
        self.instance = instance
        self.bound: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


@overload
def jit(
    function: Callable[P, R], /, *, tune: float | None = None, dynamic: DynamicSpec | None = None
) -> Jitted[P, R]: ...


@overload
def jit(
    *, tune: float | None = None, dynamic: DynamicSpec | None = None
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...


def jit(
    function: Any = None, /, *, tune: float | None = None, dynamic: DynamicSpec | None = None
) -> Any:
    """Compile a function of tensors, with its writes to them, into a program that is replayed.

    `tune` is the seconds of search for each program. `dynamic` names integer arguments, as in
    `{"position": Dim(...)}`, and axes of tensors, as in `{"x": {0: Dim(...)}}`, whose values may
    change without a new program.
    """
    if function is None:
        return functools.partial(jit, tune=tune, dynamic=dynamic)
    with config(tune=tune or 0):  # which checks it
        return Jitted(function, tune, dynamic or {})
