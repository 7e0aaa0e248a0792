"""Searches for the largest size with which a function fits."""

from __future__ import annotations

import math
from collections.abc import Callable

from snuggrad.core.errors import OutOfMemoryError
from snuggrad.frontend.jit.plan import Plan

LEAP = 16  # a size grows by this factor until one is refused
NEARLY = 0.92  # of a guess, for a rounder size to be tried in its place
MAX_GUESSES = 6  # that are refused, before bisection takes over


def largest_fitting(
    attempt: Callable[[int], object], least: int, most: int, like: Plan | None = None
) -> int:
    """A size for which `attempt` raises no OutOfMemoryError, but would for the next.

    `least` is known to fit. Plans take long, but memory is nearly linear in a size. So with `like`,
    a plan for any size, what refused sizes require says where to look. Without, it bisects.
    """
    ceiling, stride = most + 1, 0
    refused = [(0, like.state_bytes if like else 0)]
    while least + 1 < ceiling:
        size = (least + ceiling) // 2
        if ceiling > most:
            size = LEAP * max(least, 1)
        elif like and refused[-1][0] == ceiling and len(refused) <= MAX_GUESSES:
            guess = min(_crossing(refused[-2], refused[-1], like) or size, ceiling - 1)
            if stride == 0 and guess > least:  # sizes with small factors split best
                rounded = (guess - guess % unit for unit in (16, 4, 1))
                size, stride = next(x for x in rounded if x > max(least, NEARLY * guess)), 1
            elif stride > 1 and guess > least:
                size, stride = guess, 1
            else:
                size, stride = min(least + (stride or 1), size), 2 * (stride or 1)
        size = min(size, most)
        try:
            attempt(size)
            least = size
        except OutOfMemoryError as error:
            ceiling, stride = size, 0
            refused += [(size, error.required_bytes)] if error.required_bytes else []
    return least


def _crossing(first: tuple[int, int], second: tuple[int, int], like: Plan) -> int | None:
    """The size at which the line through two sizes and their bytes meets what is allowed."""
    allowed = min(like.limit_bytes - like.other_bytes, like.budget_bytes or math.inf)
    slope = (second[1] - first[1]) / (second[0] - first[0])
    return max(int(second[0] - (second[1] - allowed) / slope), 1) if slope > 0 else None
