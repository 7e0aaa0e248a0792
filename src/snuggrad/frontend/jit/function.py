"""`jit`: capture a function once for each kind of call, and replay its program after that."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from snuggrad.core.dtypes import Number
from snuggrad.core.errors import CaptureError, InputError, OutOfMemoryError
from snuggrad.core.forks import fork_safe_lock
from snuggrad.core.index import Var
from snuggrad.core.lru import Lru
from snuggrad.core.named_targets import find_target
from snuggrad.core.settings import config, offload_or_setting, settings
from snuggrad.core.signals import uninterrupted
from snuggrad.core.target import Target
from snuggrad.core.tiers import Offload, OffloadArgument
from snuggrad.engine.room import with_retries
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import active, ambient
from snuggrad.frontend.base.floats import FloatTape
from snuggrad.frontend.base.handle import Handle, value_of
from snuggrad.frontend.base.sizes import Dim
from snuggrad.frontend.jit.arguments import (
    Arguments,
    Repeat,
    quick_key,
    with_tensors,
    without_data,
    without_repeats,
)
from snuggrad.frontend.jit.budget import (
    Budget,
    Memory,
    Planned,
    allowed_offload,
    as_budget,
    evict_for,
    plan_trace,
)
from snuggrad.frontend.jit.build import compile_trace
from snuggrad.frontend.jit.capture import capture
from snuggrad.frontend.jit.check import require_same
from snuggrad.frontend.jit.dynamic import DynamicSpec, by_argument, dims_in
from snuggrad.frontend.jit.guards import Guards
from snuggrad.frontend.jit.largest import largest_fitting
from snuggrad.frontend.jit.parameters import Families, VaryingFloats
from snuggrad.frontend.jit.plan import Plan, combined
from snuggrad.frontend.jit.prepack import wanted_layouts
from snuggrad.frontend.jit.trace import STALE, Trace
from snuggrad.frontend.weight_layout import prepack
from snuggrad.runtime.device import while_locked

if TYPE_CHECKING:
    from snuggrad.frontend.jit.export import Entry

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
Stamp = list[object]

MAX_CAPTURES = 32
MAX_VARIANTS = 4  # for the same arguments: in training or evaluation, with or without gradients


@dataclasses.dataclass(frozen=True)
class _Options:
    memory: Budget
    tune: float | None
    dynamic: DynamicSpec
    check: bool
    offload: Offload | None


class Jitted(Generic[P, R]):
    """A function under `jit`. A call gives what the plain function would, or raises."""

    def __init__(self, function: Callable[P, R], options: _Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._signature = inspect.signature(function)
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._names = [
            name for name, p in self._signature.parameters.items() if p.kind in positional
        ]
        self._traces: Lru[Hashable, list[Trace]] = Lru(MAX_CAPTURES)
        self._families = Families(MAX_CAPTURES)
        self._floats: Lru[Hashable, VaryingFloats] = Lru(MAX_CAPTURES)
        self._lock = fork_safe_lock()
        self._captures = 0
        self._last_key: Any = ()
        self._recent: tuple[Any, Trace, Repeat] | None = None  # the last with a `quick_key`
        self._dynamic = by_argument(options.dynamic, self._signature)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if active.capture:
            active.capture.watch(self._function, "the inner function")
            if not active.capture.is_eager:
                return self._function(*args, **kwargs)
        if active.capture or active.substitutes or (active.differentiated and active.is_recording):
            args, kwargs = with_tensors((args, kwargs))
            return self._function(*args, **kwargs)  # what is around it must see its operations
        key = None if kwargs else quick_key(args)
        if key is not None and (recent := self._recent) and recent[0] == (key, ambient()):
            _, trace, repeat = recent
            if (found := repeat.sorted(args)) and trace.holds(found[0]):
                result = self._run(trace, found[0], trace.numbers, found[1])
                return self(*args, **kwargs) if result is STALE else result
        trace, arguments = self._trace(args, kwargs)
        if self._options.check:
            if trace.executable and not trace.guards.consumed:  # which is never replayed
                require_same(trace, self._capture(arguments, args, kwargs), arguments.tensors)
        elif key is not None:
            specs = [self._dynamic.get(name) for name in self._positional(len(args))[: len(args)]]
            if again := Repeat.of(args, specs, arguments):
                self._recent = (key, ambient()), trace, again
        result = self._run(trace, arguments.tensors, arguments.numbers, arguments.sizes)
        return self(*args, **kwargs) if result is STALE else result

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The kernels and the memory that this call would need. It runs and allocates nothing.

        A `Spec` may stand for any tensor. `target=` plans for a device that need not be present:
        `"h100"`, a `Target`, or the path of one that is saved as JSON.
        """
        target = _take_target(kwargs)
        trace, arguments = self._trace(*without_data((args, kwargs), self._function))
        planned = self._planned(trace, arguments.tensors, self._options.memory, target)
        return combined([part.plan for part in planned])

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Build the program for this call without running it. A `Spec` may stand for a tensor."""
        trace, arguments = self._trace(*without_data((args, kwargs), self._function))
        self._compile(trace, arguments.tensors)

    def prepack(self, *args: Any, **kwargs: Any) -> None:
        """Store the weights that such a call only reads in the layout that its kernels prefer.

        A weight keeps its shape and value. Reading or writing it restores its plain layout.
        """
        trace, _ = self._trace(*without_data((args, kwargs), self._function))
        for tensor, layout in wanted_layouts(trace):
            prepack(tensor, layout)
        self._traces, self._recent = Lru(MAX_CAPTURES), None

    def export(self, folder: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Write the program for this call as a C library, with the tensors that it uses.

        It runs nothing, and a `Spec` may stand for a tensor. `target=` is `"cpu"`, `"opencl"`, or a
        kind of processor such as `"x86-64-v3"` or `"aarch64"`; by default the function's device.
        """
        from snuggrad.frontend.jit.export import export  # which imports the whole compiler

        target = _named_target(kwargs)
        export(folder, [self._entry("run", args, kwargs)], target)

    def largest(self, name: str, /, *args: Any, **kwargs: Any) -> int:
        """The largest bound of the `Dim` called `name`, up to its own, with which this call fits.

        It takes `target=` as `plan` does, and `memory=` in place of the function's own budget.
        """
        dims = {dim.name: dim for dim in dims_in(self._dynamic)}
        if name not in dims:
            known = ", ".join(map(repr, dims)) or "none"
            raise InputError(f"`dynamic` has no Dim called {name!r}. It has {known}.")
        dim, target, budget = dims[name], _take_target(kwargs), self._options.memory
        if isinstance(kwargs.get("memory"), str | int | float | Mapping):
            budget = as_budget(kwargs.pop("memory"))
        args, kwargs = without_data((args, kwargs), self._function)

        def attempt(size: int) -> list[Planned]:
            arguments = self._arguments(args, kwargs, dataclasses.replace(dim, max=size))
            trace = self._capture(arguments, args, kwargs)
            for part in (planned := self._planned(trace, arguments.tensors, budget, target)):
                part.require_fit()
            return planned

        first, *others = attempt(least := min(max(dim.min, 1), dim.max))
        return largest_fitting(attempt, least, dim.max, None if others else first.plan)

    def _entry(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Entry:
        from snuggrad.frontend.jit.export import Entry

        positional = self._positional(len(args))
        in_order = {  # as the signature has them, with any dynamic one that has a default
            x: kwargs.get(x, own.default)
            for x, own in self._signature.parameters.items()
            if x not in positional[: len(args)]
            and (x in kwargs or (x in self._dynamic and own.default is not own.empty))
        }
        given = without_data(without_repeats((tuple(args), in_order | kwargs)), self._function)
        trace, arguments = self._trace(*given)
        return Entry.of(name, positional, trace, arguments, self._options.memory, self._seconds)

    @property
    def _seconds(self) -> float:
        return settings().tune if self._options.tune is None else self._options.tune

    def _stamp(self, *args: Any) -> Stamp:
        """Two are equal only if such a call would compute the same function of its arguments.

        Each write gives a tensor a new node, unless another library makes it.
        """
        trace, _ = self._trace(*without_data((args, {}), self._function))
        nodes = [value_of(x) for x in trace.captured]
        if any(x.reads_shared for x in nodes):
            return [object()]
        return [weakref.ref(trace.guards), *map(weakref.ref, nodes)]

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
            kept.bound[self] = Jitted(types.MethodType(self._function, instance), self._options)
        return kept.bound[self]

    def _run(
        self,
        trace: Trace,
        tensors: list[Handle],
        numbers: Sequence[Number],
        sizes: Mapping[Var, int],
    ) -> R:
        if not trace.executable:
            self._compile(trace, tensors)
        replay = _replay_offloading if trace.offload else Trace.replay
        result: R = with_retries(replay, self._plan_again, trace, tensors, numbers, sizes)
        return result

    def _offload(self, trace: Trace, tensors: list[Handle]) -> Offload:
        return allowed_offload(trace, tensors, offload_or_setting(self._options.offload))

    def _planned(
        self, trace: Trace, tensors: list[Handle], budget: Budget, target: Target | None = None
    ) -> list[Planned]:
        return plan_trace(trace, tensors, budget, self._offload(trace, tensors), target)

    def _plan_again(self, trace: Trace, tensors: list[Handle], *_: object) -> bool:
        if not while_locked(trace.devices, lambda: evict_for(trace, tensors)):
            self._compile(trace, tensors, was_refused=True)  # which raises if no plan fits
        return True

    def _compile(self, trace: Trace, tensors: list[Handle], was_refused: bool = False) -> None:
        def build() -> None:
            if was_refused or not trace.executable:  # or another thread was quicker
                memory, offload = self._options.memory, self._offload(trace, tensors)
                compile_trace(trace, tensors, memory, offload, self._seconds, was_refused)

        while_locked(trace.devices, build)

    def _positional(self, count: int) -> tuple[str, ...]:
        """The names of at least so many positional arguments."""
        return *self._names, *[f"argument {n}" for n in range(len(self._names), count)]

    def _arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], resized: Dim | None = None
    ) -> Arguments:
        named = [*zip(self._positional(len(args)), args, strict=False), *kwargs.items()]
        return Arguments(named, self._dynamic, resized)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Arguments]:
        arguments = self._arguments(args, kwargs)
        key = ambient(), len(args), arguments.key
        exact = (key, *map(float.hex, arguments.floats)) if arguments.floats else key
        for each in (key, exact) if arguments.floats else (key,):
            for trace in self._traces.get(each) or ():
                numbers = trace.numbers_for(arguments.floats)
                if numbers is not None and trace.holds(arguments.tensors):
                    arguments.numbers = numbers
                    return trace, arguments
        with self._lock:
            trace = plain = self._capture(arguments, args, kwargs)
            consumed = trace.guards.consumed
            if arguments.floats and not (self._options.check or trace.guards.has_grown or consumed):
                floats = self._floats.get(key) or self._floats.put(key, VaryingFloats())
                capture_with = functools.partial(self._capture, arguments, args, kwargs)
                trace = floats.generalised(trace, arguments.floats, capture_with)
            trace = self._families.adopt(trace)
            if trace.graph.parameters and not self._keeps_budget(trace, arguments.tensors):
                trace = plain  # constants can be folded, which may need less memory
            own = key if trace.tape else exact
            if not consumed:
                self._traces.put(own, [trace, *(self._traces.get(own) or ())][:MAX_VARIANTS])
            self._warn_of_churn(arguments.by_name(), consumed)
        arguments.numbers = trace.numbers_for(arguments.floats) or ()
        return trace, arguments

    def _keeps_budget(self, trace: Trace, tensors: list[Handle]) -> bool:
        try:
            if self._options.memory is not None and not trace.executable:
                self._planned(trace, tensors, self._options.memory)
        except OutOfMemoryError:
            return False
        return True

    def _capture(
        self,
        arguments: Arguments,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        tape: FloatTape | None = None,
    ) -> Trace:
        positional = len(args)
        guards = Guards()
        guards.watch(self._function, "the function")
        arguments.watch(guards)

        def run(stand_ins: list[Handle]) -> Any:
            values = arguments.rebuilt(stand_ins, tape.arguments() if tape else arguments.floats)
            before = pytree.flatten(values)
            function: Callable[..., R] = self._function
            result = function(
                *values[:positional], **dict(zip(keywords, values[positional:], strict=True))
            )
            after = pytree.flatten(values)
            if after[1] != before[1] or list(map(id, after[0])) != list(map(id, before[0])):
                raise CaptureError(
                    "The function changed a list or dict among its arguments, which a replay would "
                    "not do again. Return the new values, or write into the tensors: `x[...] = y`."
                )
            return result

        given = list(zip(arguments.tensors, arguments.shapes, strict=True))
        trace = uninterrupted(capture, run, given, guards, allows_ctrl_c=True)
        arguments.refuse_writes_to_arrays(trace.graph.state.values())
        trace.tape = tape
        return trace

    def _warn_of_churn(self, key: Any, consumed: str) -> None:
        self._captures += 1
        if self._captures == MAX_CAPTURES:
            changed = [
                now[0] for now, last in zip(key, self._last_key, strict=False) if now != last
            ]
            cause = " and ".join(changed) or consumed or "Python state that it uses"
            warnings.warn(
                f"jit has captured {getattr(self._function, '__name__', 'a function')} "
                f"{MAX_CAPTURES} times, as {cause} keeps changing. Pass changing numbers as "
                "tensors, and sizes through `dynamic`.",
                stacklevel=4,
            )
        self._last_key = key


def _replay_offloading(trace: Trace, *call: Any) -> Any:
    """Lazy inputs, and the copies that keep old values, may be offloaded too."""
    with config(offload=trace.offload):
        return trace.replay(*call)


def _named_target(kwargs: dict[str, Any]) -> Any:
    """A keyword `target` that names no device, such as a tensor of labels, is the function's."""
    is_ours = isinstance(kwargs.get("target", ...), Target | str | os.PathLike | None)
    return kwargs.pop("target") if is_ours else None


def _take_target(kwargs: dict[str, Any]) -> Target | None:
    return None if (given := _named_target(kwargs)) is None else find_target(given)


class _Methods:
    def __init__(self, instance: Any = None) -> None:
        self.instance = instance
        self.bound: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


@overload
def jit(
    function: Callable[P, R],
    /,
    *,
    memory: Memory = None,
    tune: float | None = None,
    dynamic: DynamicSpec | None = None,
    check: bool = False,
    offload: OffloadArgument = None,
) -> Jitted[P, R]: ...


@overload
def jit(
    *,
    memory: Memory = None,
    tune: float | None = None,
    dynamic: DynamicSpec | None = None,
    check: bool = False,
    offload: OffloadArgument = None,
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...


def jit(
    function: Any = None,
    /,
    *,
    memory: Memory = None,
    tune: float | None = None,
    dynamic: DynamicSpec | None = None,
    check: bool = False,
    offload: OffloadArgument = None,
) -> Any:
    """Compile a function of tensors, with its writes to them, into a program that is replayed.

    `memory`, such as `"3GB"`, bounds the peak of a call, with its inputs, state and outputs, on
    each device that it uses; `{"cuda": "3GB"}` bounds only those that it names. By default the
    bound is what the device has left. `tune` is the seconds of search for each program.
    `dynamic` names integer arguments, as in `{"position": Dim(...)}`, and axes of tensors, as in
    `{"x": {0: Dim(...)}}`, whose values may change without a new program. It reaches into
    dicts by their keys, as in `{"batch": {"x": {0: Dim(...)}}}`. With `check`, each call
    runs the function's Python again, and raises if the replay would not do the same.
    `offload=True` lets the planner keep what does not fit in the host's memory, and a folder also
    lets it use disk. `memory` may then name `"cpu"` and `"disk"` too.
    """
    with config(tune=tune or 0):  # which checks it
        tiers = None if offload is None else offload_or_setting(offload)
        options = _Options(as_budget(memory), tune, dynamic or {}, check, tiers)
    if function is None:
        return functools.partial(Jitted, options=options)
    return Jitted(function, options)
