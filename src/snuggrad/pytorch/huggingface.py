"""Has the models of transformers choose the code that can be exported."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

STATIC_CACHE = "static_cache"  # the keyword under which `generate` passes it


@contextlib.contextmanager
def exportable(module: Any, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """In the block, a model makes no KV cache unless the call asks for one.

    Its experts run as one grouped product, and not in a loop over those that were chosen.
    """
    with contextlib.ExitStack() as stack:
        for config in _configs(module):
            if vars(config).get("use_cache"):
                stack.enter_context(mock.patch.dict(vars(config), use_cache=False))
            if "_experts_implementation_internal" in vars(config):
                grouped = {"_experts_implementation_internal": "grouped_mm"}
                stack.enter_context(mock.patch.dict(vars(config), grouped))
        if STATIC_CACHE in kwargs:
            stack.enter_context(mock.patch.dict(vars(module), forward=_with_static_cache(module)))
        yield


def cache_keyword(module: Any) -> str:
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


def _with_static_cache(module: Any) -> Callable[..., Any]:
    """A `forward` that takes the cache as tensors. It gives the logits, and any that it made.

    A layer with a sliding window keeps all its keys too, and its mask hides the old ones.
    """
    from transformers import cache_utils

    plain, keyword = module.forward, cache_keyword(module)

    def forward(**inputs: Any) -> Any:
        state, capacity = inputs.pop(STATIC_CACHE), inputs["attention_mask"].shape[1]
        cache, given = cache_utils.StaticCache(module.config, capacity), state["layers"]
        layers: list[Any] = [cache_utils.StaticLayer(capacity) for _ in cache.layers]
        cache.layers = layers
        for layer, keys, values in zip(layers, given[::2], given[1::2], strict=False):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values, layer.cumulative_length = (
                keys,
                values,
                state["length"].clone(),
            )
        logits = plain(**inputs, **{keyword: cache}).logits
        used = [x for x in layers if x.is_initialized and not given]
        return logits, [x for layer in used for x in (layer.keys, layer.values)]

    return forward


def _configs(module: Any) -> list[Any]:
    found = (vars(x).get("config") for x in module.modules())
    return list({id(x): x for x in found if hasattr(x, "get_text_config")}.values())
