"""For `jit(check=True)`: whether running the function's Python again gives the same program.

The comparison is exact, so it needs no tolerance, and it comes before anything runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from snuggrad.core.errors import CaptureError
from snuggrad.frontend.base.handle import Handle
from snuggrad.frontend.base.sizes import Dynamic
from snuggrad.frontend.jit.snapshots import plain_key
from snuggrad.frontend.jit.trace import Trace
from snuggrad.graph.structure import structure_of
from snuggrad.graph.walk import topological


def require_same(kept: Trace, fresh: Trace, arguments: list[Handle]) -> None:
    if difference := next(_differences(kept, fresh, arguments), None):
        raise CaptureError(
            f"A replay would differ from the plain call: the function now {difference}. It depends "
            "on Python state that jit cannot watch, such as a clock. "
            "Pass what changes as an argument."
        )


def _differences(kept: Trace, fresh: Trace, arguments: list[Handle]) -> Iterator[str]:
    for (before, _), (now, origin) in itertools.zip_longest(
        _operations(kept), _operations(fresh), fillvalue=(None, "")
    ):
        if before != now:
            yield f"computes something else near {origin}" if origin else "computes something else"
    if effects_of(kept) != effects_of(fresh):
        yield "returns or changes something else"
    written = set(kept.graph.state.values())
    pairs = zip(kept.tensors_of(arguments), fresh.tensors_of(arguments), strict=True)
    for slot, (old, new) in enumerate(pairs):
        if old is not new and (slot in written or old.numpy().tobytes() != new.numpy().tobytes()):
            yield f"uses another tensor of shape {new.shape}"


def _operations(trace: Trace) -> Iterator[tuple[Any, str]]:
    """Each entry of the structure, with its source line or that of its first reader."""
    order = topological(trace.roots)
    lines = {x: node.origin for node in reversed(order) for x in node.inputs}
    origins = (node.origin or lines.get(node, "") for node in order)
    return itertools.zip_longest(structure_of(order, trace.roots), origins, fillvalue="")


def effects_of(trace: Trace) -> tuple[Any, ...]:
    leaves, structure = trace.returned
    returned = [x.size if isinstance(x, Dynamic) else plain_key(x) or x for x in leaves]
    return returned, structure, trace.graph.state, trace.gradients, len(trace.inputs)
