"""Replaces a CPU's gathers, which take one element at a time, with vector loads and shuffles."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.index import Size, evaluate, substitute, variables
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Memory, Value, lane


def load_shuffled(
    code: Builder, memory: Memory, offset: Size, valid: Sequence[Size], size: Size | None
) -> Value | None:
    """The same as a stable `code.load`, for short strides, reversals and repeats. Else None.

    Every vector that it reads lies between the first and the last element that is asked for, or
    else within the memory's `size`, if that is known.
    """
    own = next((var for var in variables(offset) if var.name == "lane"), None)
    if own is None or own.extent == 1 or (own.high + 1) * memory.dtype.itemsize > 64:
        return None
    first, lanes, valid = substitute(offset, {own: 0}), own.high + 1, code.unproven(valid)
    if variables(offset - first) != {own} or code.lanes_of(first) > 1:
        return None
    if (is_masked := code.lanes_of(*valid) > 1) and size is None:
        return None
    places = [evaluate(offset - first, {own: number}) for number in range(lanes)]
    width = min(lanes, max(places) - min(places) + 1)
    starts: list[int] = []
    for place in sorted(places):
        if not starts or place >= starts[-1] + width:
            starts.append(min(place, max(places) + 1 - width))
    if places == list(range(lanes)) or len(starts) > lanes * 3 // 4:
        return None
    # Neighbouring loads from one aligned vector then become one.
    skew = first % lanes if size is not None and size % lanes == 0 else None
    if isinstance(skew, int) and 0 <= skew + min(places) <= skew + max(places) < lanes:
        starts, width = [-skew], lanes

    def vector_at(start: int) -> Value:
        at = first + start + lane(width)
        inside = (at, size - 1 - at) if is_masked and size is not None else valid
        return code.load(memory, at, inside, True)

    vectors = list(map(vector_at, starts))
    result = code.shuffle(vectors[:1], (min(place - starts[0], width - 1) for place in places))
    for start, vector in zip(starts[1:], vectors[1:], strict=True):
        picks = (
            lanes + place - start if 0 <= place - start < width else number
            for number, place in enumerate(places)
        )
        result = code.shuffle([result, vector], picks)
    return code.select(code.holds(valid) if is_masked else None, result, 0)
