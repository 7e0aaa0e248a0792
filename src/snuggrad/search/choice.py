"""Chooses a config for every kernel of a program: from a search, a stored winner, or the default.

A warm start needs neither the search nor the generators, so they are imported only when used.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from snuggrad.core.settings import settings
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Call, Kernel, Map
from snuggrad.planning.plan import MemoryPlan
from snuggrad.runtime.device import Device
from snuggrad.search import results
from snuggrad.search.workload import Tunable, is_searchable

if TYPE_CHECKING:
    from snuggrad.generators.config import Config
    from snuggrad.generators.user_kernel import AsWritten

_collected: contextvars.ContextVar[list[Tunable] | None]
_collected = contextvars.ContextVar("programs", default=None)
_preferred: contextvars.ContextVar[type[Config] | None]
_preferred = contextvars.ContextVar("family", default=None)


def searched(
    program: Tunable, device: Device, seconds: float
) -> tuple[MemoryPlan, dict[Kernel, Config | None]]:
    """The plan after a search of up to `seconds`, and the configs that the search chose."""
    if (programs := _collected.get()) is not None:
        programs.append(program)
    if seconds and not settings().deterministic:
        from snuggrad.search.autotune import autotune, is_due
        from snuggrad.search.testbed import Testbed

        if is_due(program, device, seconds):
            with contextlib.closing(Testbed(device)) as testbed:
                tuned = autotune([program], testbed, seconds)
            return tuned.plans[0], {x.kernel: x.config for x in tuned.outcomes}
    return program.plan, {}


def choose_configs(
    plan: MemoryPlan, device: Device, found: Mapping[Kernel, Config | None]
) -> dict[Kernel, Config | AsWritten | None]:
    """None stands for a kernel's default. Those that were not `found` get their stored winners."""
    calls: defaultdict[Kernel, list[Call]] = defaultdict(list)
    for call in plan.calls:
        calls[call.kernel].append(call)
    return {k: found.get(k) or _unsearched(own, device) for k, own in calls.items()}


@contextlib.contextmanager
def collecting_programs() -> Iterator[list[Tunable]]:
    """Collect the programs that this thread builds, to tune them together."""
    token = _collected.set(programs := list[Tunable]())
    try:
        yield programs
    finally:
        _collected.reset(token)


@contextlib.contextmanager
def preferring(family: type[Config] | None) -> Iterator[None]:
    """In the programs that this thread builds, use the family's default wherever it applies."""
    token = _preferred.set(family)
    try:
        yield
    finally:
        _preferred.reset(token)


def _config_of_whole(call: Call, target: Target) -> Config | None:
    """A slice of a kernel takes that kernel's config, so that it sums in the same order."""
    if call.whole is None or isinstance(call.whole.anchor, Map):
        return None
    from snuggrad.generators.families import default_configs

    config = results.stored_config(call.whole, target) or default_configs(call.whole, target)[0]
    return config if config.is_legal(call.kernel, target) else None


def _unsearched(calls: Sequence[Call], device: Device) -> Config | AsWritten | None:
    """The config, without a search, of the one kernel that all `calls` launch."""
    if not is_searchable(kernel := calls[0].kernel):
        from snuggrad.search.work_group_size import choose_group

        return choose_group(kernel, device)
    target = device.target
    if kernel.images:
        from snuggrad.generators.opencl_images import image_config

        return results.stored_config(kernel, target) or image_config(kernel, target)
    if (family := _preferred.get()) and family.applies(kernel, target):
        return family.default(kernel, target)
    stored = results.stored_config(kernel, target) or results.pinned_with_offsets(calls, target)
    return stored or _config_of_whole(calls[0], target)
