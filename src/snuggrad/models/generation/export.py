"""Exports a language model: prefill and greedy decoding of one sequence, on one KV cache."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.core.units import parse_bytes
from snuggrad.export.bundle import Generation
from snuggrad.export.destination import TargetArgument
from snuggrad.export.layout import Layout
from snuggrad.frontend.jit.export import export
from snuggrad.models.generation import sizing
from snuggrad.models.generation.programs import PREFILL_SHARE
from snuggrad.models.kv_cache import PAGE, ChunkCache, TokenCache, pages_for
from snuggrad.models.sampling.programs import BROKEN

if TYPE_CHECKING:
    from snuggrad.models.decoder import Decoder


def export_model(
    model: Decoder,
    folder: str | os.PathLike[str],
    target: TargetArgument,
    context: int | None,
    memory: int | str | None,
    tune: float,
) -> Layout:
    if context is not None and context < 2:
        raise InputError(f"An export's context must be 2 tokens or more, not {context}.")
    limit = None if memory is None else parse_bytes(memory)
    if context is None and limit is None:
        context = min(model.context, sizing.USUAL_CONTEXT)
    bounds = sizing.for_serving(model, context, 1, 0, 4 * model.vocabulary, limit).bounds
    context = min(bounds.context, sizing.USUAL_CONTEXT) if context is None else bounds.context
    pages, device = pages_for(context), model.device
    pool = sg.zeros(model.pool_shape(pages), dtype=model.dtype, device=device)
    table = sg.asarray(np.arange(pages, dtype=np.int32)[None], device=device)
    scores = sg.zeros((model.vocabulary,), device=device)

    @sg.no_grad()
    def prefill(tokens: sg.Tensor, last: int, width: int) -> None:
        count = tokens.shape[0]
        cache = ChunkCache(pool, table[:, :width], count, last)
        model.hidden(tokens.reshape(1, count * PAGE), cache)

    @sg.no_grad()
    def decode(token: sg.Tensor, position: int) -> dict[str, sg.Tensor]:
        page = position // PAGE
        hidden = model.hidden(
            token[:, None], TokenCache(pool, table[:, : page + 1], position, page)
        )
        scores[...] = model.logits(hidden[:, 0]).astype(sg.float32)[0]
        return {"next": sg.where(sg.isfinite(scores.max()), scores.argmax(), BROKEN)}

    def logits() -> dict[str, sg.Tensor]:
        return {"logits": scores}

    def entry(function: Any, share: float, dynamic: dict[str, Any], *example: Any) -> Any:
        jitted = sg.jit(function, memory=limit, tune=share * tune, dynamic=dynamic)
        return jitted._entry(function.__name__, example, {})

    chunk = min(bounds.chunk, pages * PAGE)
    reading = {
        "tokens": {0: sg.Dim("chunk", min=1, max=chunk // PAGE)},
        "last": sg.Dim("last", max=context - 1),
        "width": sg.Dim("width", min=1, max=pages),
    }
    decoding = {"position": sg.Dim("position", max=context - 1)}
    entries = [
        entry(prefill, PREFILL_SHARE, reading, sg.Spec((1, PAGE), sg.int64, device), 0, 1),
        entry(decode, 1 - PREFILL_SHARE, decoding, sg.Spec((1,), sg.int64, device), 0),
        entry(logits, 0, {}),
    ]
    stops, switch = tuple(model.stop_tokens), model.longrope_switch or 0
    limits = Generation(model.vocabulary, context, chunk, PAGE, stops, switch)
    return export(folder, entries, target, limits)
