"""An all-reduce over threads of a work-group, with warp shuffles and then local memory."""

from __future__ import annotations

from snuggrad.core.dtypes import DType
from snuggrad.core.index import Size
from snuggrad.core.operators import Op
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Memory, Value, lane

RADIX = 16  # partial results that a thread reads in one round through local memory


class GroupReducer:
    """Reduces over `count` threads that are `spacing` apart. Both are powers of two."""

    def __init__(self, code: Builder, count: int, spacing: int) -> None:
        self.code, self.count, self.spacing = code, count, spacing
        self.own: Size = code.thread // spacing % count
        self._buffers: dict[tuple[DType, int], Memory] = {}

    def combine(self, op: Op, value: Value) -> Value:
        """Every thread of the work-group must reach this. All `count` threads get the same bits."""
        code, distance, end = self.code, self.spacing, self.spacing * self.count
        while distance < min(end, code.target.subgroup):
            value = compute(code, op, value, code.exchange(value, distance))
            distance *= 2
        while distance < end:
            radix = min(RADIX, end // distance)
            value = self._through_memory(op, value, distance, radix)
            distance *= radix
        return value

    def _through_memory(self, op: Op, value: Value, distance: int, radix: int) -> Value:
        code, thread, lanes = self.code, self.code.thread, value.lanes
        if (value.dtype, lanes) not in self._buffers:
            self._buffers[value.dtype, lanes] = code.local(value.dtype, (thread.high + 1) * lanes)
        buffer = self._buffers[value.dtype, lanes]
        code.store(buffer, thread * lanes + lane(lanes), value)
        code.barrier()
        # Threads less than `distance` apart agree already, so all read the first one's value.
        first = thread // (distance * radix) * (distance * radix) + thread % self.spacing
        parts = [
            code.load(buffer, (first + n * distance) * lanes + lane(lanes)) for n in range(radix)
        ]
        while len(parts) > 1:
            parts = [compute(code, op, a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        code.barrier()
        return parts[0]
