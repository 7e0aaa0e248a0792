"""Chooses the context, the pool of pages and the prefill chunk that fit in the device's memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from snuggrad.core.errors import InputError, OutOfMemoryError
from snuggrad.core.settings import settings
from snuggrad.core.units import format_bytes
from snuggrad.engine.room import taken_bytes
from snuggrad.models.generation.pool import page_bytes
from snuggrad.models.generation.programs import Bounds, Programs
from snuggrad.models.kv_cache import PAGE, pages_for
from snuggrad.runtime.capacity import usable_bytes
from snuggrad.runtime.registry import get_device

if TYPE_CHECKING:
    from snuggrad.models.decoder import Decoder

CPU_CHUNK, GPU_CHUNK = 512, 2048  # tokens; products gain little from more rows
UNSKIPPED_CHUNK = 128  # where idle work-groups run too, the shortest prompt costs a whole chunk
ARENA_SHARE = 0.25  # of what the weights leave, past which the chunk shrinks before the pool does
SLACK_SHARE = 1 / 128  # of the same, for the rounding of small blocks
AMPLE_SHARE = 1 / 16  # a pool within it needs no trial plan, which would delay the first token
USUAL_CONTEXT = 8192  # memory is planned for the longest run, so longer ones get other programs
OFFLOADED_CONTEXT = 128  # where a cache that is planned but unused would push weights out
LEAST_CONTEXT = 1024  # of a server that is not told one
TOKENS_EACH, POOL_SHARE = 2048, 0.5  # bound the pool of a server that is not told its memory


@dataclass(frozen=True)
class Run:
    prompt_length: int
    max_tokens: int

    def length(self, model: Decoder) -> int:
        return min(self.prompt_length + self.max_tokens, model.context)


def offloads(model: Decoder) -> bool:
    return bool(model.offloads or settings().offload)


def is_host(model: Decoder) -> bool:
    return model.device in ("cpu", "reference")


def _spare_bytes(model: Decoder, limit: int | None) -> int:
    """About what the weights leave, also before they are loaded."""
    device = get_device(model.device)
    weights = sum(x.size * x.dtype.itemsize for x in (*model.parameters(), *model.buffers()))
    usable = usable_bytes(device)
    return min(usable, limit or usable) - max(taken_bytes(device), weights)


def _largest_chunk(model: Decoder, context: int) -> int:
    skips_idle = get_device(model.device).target.capabilities.allows_conditional_barriers
    chunk = CPU_CHUNK if is_host(model) else GPU_CHUNK if skips_idle else UNSKIPPED_CHUNK
    return min(chunk, pages_for(context) * PAGE)


def bounds_for(model: Decoder, runs: Sequence[Run], batch: int) -> Bounds:
    """They are round, so that other runs find the same programs."""
    lengths = sorted(run.length(model) for run in runs)
    usual = OFFLOADED_CONTEXT if offloads(model) else USUAL_CONTEXT
    context = min(max(usual, round_up(lengths[-1])), model.context)
    pages = max(pages_for(context), round_up(sum(map(pages_for, lengths[-batch:]))) * (batch > 1))
    return Bounds(context, pages, batch, _largest_chunk(model, context))


def for_runs(
    model: Decoder, runs: Sequence[Run], batch: int, tune: float, reserved: int
) -> Programs:
    wanted, least = bounds_for(model, runs, batch), max(run.length(model) for run in runs)
    ample = AMPLE_SHARE * _spare_bytes(model, None) - reserved
    largest_buffer = get_device(model.device).target.max_buffer_bytes
    if wanted.pages * page_bytes(model) <= min(ample, largest_buffer):
        return Programs(model, wanted, tune)
    longest = max(run.prompt_length for run in runs)
    return _fitted(model, wanted, least, tune, reserved, None, longest)


def for_serving(
    model: Decoder, context: int | None, batch: int, tune: float, reserved: int, limit: int | None
) -> Programs:
    """Without a `limit`, the pool leaves room for others. Without a `context`, the pool sets it."""
    if context is not None and not 0 < context <= model.context:
        raise InputError(f"The context may be 1 to the model's {model.context}, not {context}.")
    least = context or min(LEAST_CONTEXT, model.context)
    context = context or (least if offloads(model) else model.context)
    pages = batch * pages_for(context)
    if offloads(model):
        pages = pages_for(context)
    elif limit is None:
        usual = max(pages_for(context), batch * pages_for(TOKENS_EACH))
        affordable = int(POOL_SHARE * _spare_bytes(model, None)) // page_bytes(model)
        pages = max(min(pages, usual, affordable), pages_for(least))
    wanted = _with_pages(Bounds(context, pages, batch, _largest_chunk(model, context)), pages)
    return _fitted(model, wanted, least, tune, reserved, limit, None)


def round_up(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _fitted(
    model: Decoder,
    wanted: Bounds,
    least_context: int,
    tune: float,
    reserved: int,
    limit: int | None,
    prompt_length: int | None,
) -> Programs:
    """Programs with the largest bounds up to `wanted` whose plans fit, beside `reserved` bytes.

    The pool always holds one whole context. With offloading the planner makes any bounds fit.
    """
    if offloads(model):
        return Programs(model, wanted, tune)
    spare, page = _spare_bytes(model, limit) - reserved, page_bytes(model)
    reserved += max(int(spare * SLACK_SHARE), 0)
    least_pages = pages_for(least_context)
    bounds = _with_pages(wanted, max(spare // page, least_pages))
    while True:
        programs = Programs(model, bounds, tune)
        plans = [function.plan(*arguments) for function, arguments in programs.calls(prompt_length)]
        plan = max(plans, key=lambda x: x.peak_bytes + x.other_bytes)
        arena = max(x.arena_bytes for x in plans)  # which they share
        needed = max(x.resident_bytes + x.other_bytes for x in plans) + arena + reserved
        excess = needed - (allowed := min(plan.limit_bytes, limit or plan.limit_bytes))
        largest_buffer = get_device(model.device).target.max_buffer_bytes
        pages = min(bounds.pages + min(-excess // page, 0), largest_buffer // page)
        if pages == bounds.pages:
            return programs
        if bounds.chunk > PAGE and (arena > ARENA_SHARE * spare or pages < least_pages):
            bounds = replace(bounds, chunk=max(bounds.chunk // 4 // PAGE, 1) * PAGE)
        elif bounds.pages > least_pages:
            bounds = _with_pages(bounds, max(pages, least_pages))
        else:
            raise _refusal(model, least_context, needed, allowed)


def _with_pages(bounds: Bounds, most: int) -> Bounds:
    pages = min(bounds.pages, most)
    tokens = pages * PAGE
    return Bounds(min(bounds.context, tokens), pages, bounds.batch, min(bounds.chunk, tokens))


def _refusal(model: Decoder, context: int, needed: int, allowed: int) -> OutOfMemoryError:
    cache = f"A KV cache of {context} tokens"
    nbytes = pages_for(context) * page_bytes(model)
    if needed <= allowed:
        largest = format_bytes(get_device(model.device).target.max_buffer_bytes)
        return OutOfMemoryError(
            f"{cache} takes {format_bytes(nbytes)}, but the largest buffer of {model.device} is "
            f"{largest}. Use fewer tokens."
        )
    error = OutOfMemoryError(
        f"The model does not fit in the {format_bytes(allowed)} of {model.device}: it needs "
        f"{format_bytes(needed)}. {cache} takes {format_bytes(nbytes)} of that. Allow that much, "
        "quantise the model, offload it, or use fewer tokens."
    )
    error.required_bytes = needed
    return error
