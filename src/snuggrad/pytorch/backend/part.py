"""A part of Dynamo's graph as a function of PyTorch's tensors. It finds the programs for a call."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from snuggrad.core.errors import OutOfMemoryError, SnuggradError
from snuggrad.core.index import Var, evaluate, symbol
from snuggrad.core.lru import Lru
from snuggrad.frontend.base.sizes import shown
from snuggrad.pytorch.backend.joint import Joint, joint_of
from snuggrad.pytorch.backend.launcher import overlap
from snuggrad.pytorch.backend.options import Options, Unsupported
from snuggrad.pytorch.backend.programs import Call, Programs
from snuggrad.pytorch.backend.recording import Recording, Returned
from snuggrad.pytorch.backend.sizes import Formula, Values, evaluated

MAX_VARIANTS = 64
MAX_CALLS = 256  # sets of sizes whose layouts are kept
STEADY_CALLS = 32  # after so many in a row, sizes get their own programs, whose kernels are faster

_shape, _dtype, _requires_grad = map(operator.attrgetter, ("shape", "dtype", "requires_grad"))


@dataclass(eq=False)
class _Variant:
    """The graph for symbols within bounds, or with fixed values."""

    symbols: dict[str, Any]  # each a `Var`, or a number
    wanted: tuple[bool, ...]
    joint: Joint
    programs: Programs | None = None

    def sizes_for(self, values: Values) -> dict[Var, int] | None:
        sizes = {}
        for name, own in self.symbols.items():
            if isinstance(own, Var) and own.low <= values[name] <= own.high:
                sizes[own] = values[name]
            elif isinstance(own, Var) or own != values[name]:
                return None
        is_valid = all(evaluate(x, sizes) >= 0 for x in self.joint.requirements)
        return sizes if is_valid else None


class Part:
    """It is called with the values of `symbols`, and then with its tensors."""

    __name__ = "part"  # for FX

    def __init__(
        self,
        recording: Recording,
        symbols: Sequence[str],
        in_pytorch: Callable[[Values, Sequence[Any]], Any],
        options: Options,
    ) -> None:
        self._recording, self._symbols, self._options = recording, symbols, options
        self._in_pytorch = in_pytorch
        self._written = {x.input for x in recording.writes.values()}
        self._variants: list[_Variant] = []
        self._calls: Lru[Any, Call] = Lru(MAX_CALLS)
        self._latest: Call | None = None
        self._streak = 0
        self._apart: list[Any] = []  # the addresses and strides that were last found not to overlap

    def __call__(self, *args: Any) -> Any:
        recording, given = self._recording, args[len(self._symbols) :]
        values = dict(zip(self._symbols, args, strict=False))
        tensors = [*given, *self._made(values)] if recording.made else given
        wanted = tuple(map(_requires_grad, given)) if recording.is_differentiated else ()
        try:
            _check_modes(recording.device)
            self._check(call := self._call_for(values, wanted), tensors)
        except Unsupported as error:
            self._options.leave_to_pytorch([error.what])
            return self._in_pytorch(values, given)
        results = call(tensors)
        for n, write in recording.writes.items():
            if results[n] is not None:
                with torch.enable_grad():
                    tensors[write.input].copy_(results[n])
        found = functools.partial(_returned, tensors, results, values)
        return torch.fx.node.map_aggregate(recording.returned, found)

    def variant_for(
        self, values: Values, wanted: tuple[bool, ...], is_exact: bool = False
    ) -> _Variant:
        """Raises `Unsupported` if a rule refuses these sizes."""
        exact = {name: values[name] for name in self._recording.symbols}
        for x in sorted(self._variants, key=lambda x: x.symbols != exact):
            is_fit = x.symbols == exact if is_exact else x.sizes_for(values) is not None
            if is_fit and x.wanted == wanted:
                return x
        bounded, found = {name: _bounded(name, x) for name, x in exact.items()}, None
        if bounded != exact and not is_exact:
            # A rule or a formula may need to know a size, and then each gets its own programs.
            with contextlib.suppress(SnuggradError, TypeError, AssertionError):
                found = self._lowered(bounded, wanted)
        if found is None or found.sizes_for(values) is None:
            found = self._lowered(exact, wanted)
        self._variants = [*self._variants[1 - MAX_VARIANTS :], found]
        return found

    def _lowered(self, symbols: dict[str, Any], wanted: tuple[bool, ...]) -> _Variant:
        values = {name: shown(x + 0) if isinstance(x, Var) else x for name, x in symbols.items()}
        joint = self._options.applied(joint_of, self._recording, values, wanted)
        return _Variant(symbols, wanted, joint)

    def _call_for(self, values: Values, wanted: tuple[bool, ...]) -> Call:
        # A `checkpoint` around the call repeats it under hooks, and must get the same saved values.
        may_repeat = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        key = wanted, may_repeat, *map(values.__getitem__, self._recording.symbols)
        call = self._calls.get(key)
        self._streak = self._streak + 1 if call and call is self._latest else 1
        if not call or (self._streak == STEADY_CALLS and not may_repeat):
            call = self._calls.put(key, self._new_call(values, wanted, is_exact=bool(call)))
        self._latest = call
        return call

    def _new_call(self, values: Values, wanted: tuple[bool, ...], is_exact: bool) -> Call:
        variant = self.variant_for(values, wanted, is_exact)
        sizes = variant.sizes_for(values) or {}
        try:
            if variant.programs is None:
                given = self._recording, variant.joint, self._options
                variant.programs = self._options.applied(Programs, *given)
        except OutOfMemoryError:
            if not sizes:
                raise
            self._variants.remove(variant)  # it was planned for its bounds
            return self._new_call(values, wanted, is_exact=True)
        return Call(variant.programs, values, sizes)

    def _made(self, values: Values) -> list[Any]:
        made, layouts = self._recording.made, self._recording.inputs
        return [
            x
            if torch.is_tensor(x)
            else torch.full((), evaluated(x, values), dtype=own.dtype, device=own.device)
            for x, own in zip(made, layouts[-len(made) :], strict=True)
        ]

    def _check(self, call: Call, tensors: Sequence[Any]) -> None:
        if [*map(_shape, tensors)] != call.shapes or [*map(_dtype, tensors)] != call.dtypes:
            raise Unsupported("a graph whose tensors are not as Dynamo expected")
        if self._written:
            places = [
                call,
                *map(torch.Tensor.data_ptr, tensors),
                *map(torch.Tensor.stride, tensors),
            ]
            if places != self._apart and overlap(tensors, self._written):
                raise Unsupported("a graph that writes to inputs that share memory")
            self._apart = places


def _check_modes(device: Any) -> None:
    """Those that a caller may have entered, and that Dynamo's graph does not show."""
    if forward_ad._current_level >= 0:
        raise Unsupported("a graph with forward-mode gradients")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # Its replays would use temporaries and sizes that we have since given up.
        raise Unsupported("a call inside torch.cuda.graph")


def _bounded(name: str, value: Any) -> Any:
    """A size may grow to the next power of two before it needs new programs."""
    if type(value) is not int or value < 2:
        return value
    return symbol(name, 2, max(1 << (value - 1).bit_length(), 4))


def _returned(tensors: Sequence[Any], results: Sequence[Any], values: Values, x: Any) -> Any:
    if type(x) is not Returned:
        return evaluated(x, values) if type(x) is Formula else x
    tensor = (tensors if x.is_input else results)[x.number]
    for view in x.views:
        args, kwargs = evaluated((view.args, view.kwargs), values)
        with torch.set_grad_enabled(not view.no_grad):
            tensor = view.op(tensor, *args, **kwargs)
    return tensor
