"""Runs transformers' `generate` around an imported model, whose static cache stays on the device.

transformers chooses the tokens, on a stand-in without weights whose `forward` calls ours.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import FakeTensor
from transformers import cache_utils
from transformers.modeling_outputs import CausalLMOutputWithPast

from snuggrad.core.errors import InputError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.context import no_grad
from snuggrad.frontend.base.sizes import Dim
from snuggrad.frontend.jit.foreign import copy_of, is_array
from snuggrad.frontend.jit.function import jit
from snuggrad.frontend.tensor import Tensor
from snuggrad.pytorch.huggingface import STATIC_CACHE, cache_keyword
from snuggrad.pytorch.tensors import to_torch

LEAST_CAPACITY = 64
_BY_TOKEN = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "token_type_ids": -1}
_UNSUPPORTED = "output_attentions", "output_hidden_states", "cache", "past_key_values"


def generate(model: Any, host: Any, steps: dict[Any, Any], args: Any, kwargs: Any) -> Any:
    """`host` is the stand-in. `steps` keeps the programs from one call to the next."""
    _refuse_unsupported(host, kwargs)
    leaves, structure = pytree.flatten((args, kwargs))
    args, kwargs = pytree.unflatten(structure, map(_for_torch, leaves))
    keyword, new_tokens = cache_keyword(host), kwargs.get("max_new_tokens") or 0
    decoders: dict[int, tuple[Any, _Decoder]] = {}

    def forward(input_ids: Any = None, **inputs: Any) -> Any:
        """Guidance decodes a second sequence, which starts without a cache."""
        if (ledger := inputs.pop(keyword, None)) is None:
            ledger = cache_utils.DynamicCache()
        if id(ledger) not in decoders:
            decoders[id(ledger)] = ledger, _Decoder(model, host, steps, new_tokens)
        return decoders[id(ledger)][1].forward(ledger, {"input_ids": input_ids, **inputs})

    host.forward = functools.wraps(host.forward)(forward)
    # The stand-in cannot encode images ahead, so they go to `forward` with the prompt.
    host._prepare_multimodal_encoder_kwargs_for_generation = lambda model_kwargs: model_kwargs
    kwargs |= {keyword: cache_utils.DynamicCache(), "cache_implementation": None}
    with no_grad():
        return host.generate(*args, **kwargs | {"use_cache": True})


def _refuse_unsupported(host: Any, kwargs: Any) -> None:
    name = type(host).__name__
    if not hasattr(host, "generate") or host.config.is_encoder_decoder:
        raise InputError(f"`generate` is for transformers' decoder-only models, and not {name}.")
    for key in _UNSUPPORTED:
        if kwargs.get(key) not in (None, False):
            raise InputError(f"The `generate` of an imported model does not take {key}.")
    kinds = {type(x) for x in cache_utils.StaticCache(host.config, LEAST_CAPACITY).layers}
    is_plain = kinds <= {cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer}
    if not (is_plain and host._supports_default_dynamic_cache()):
        raise InputError(f"`generate` supports caches of keys and values, and {name} has another.")


def _for_torch(x: Any) -> Any:
    if isinstance(x, Tensor):
        return to_torch(x)
    return torch.as_tensor(x) if is_array(x) else x


class _Decoder:
    def __init__(self, model: Any, host: Any, steps: dict[Any, Any], new_tokens: int) -> None:
        self.keyword = cache_keyword(host)
        self._model, self._steps, self._new_tokens = model, steps, new_tokens
        self._limit = getattr(host.config.get_text_config(), "max_position_embeddings", None)
        self._device = next(model.parameters()).device
        self._layers: list[Tensor] = []  # each layer's keys, and its values
        self._capacity = 0

    def forward(self, ledger: Any, inputs: dict[str, Any]) -> Any:
        """transformers' cache holds only each row's number, which shows how it was reordered."""
        mask = inputs.pop("attention_mask", None)
        inputs = {key: x for key, x in inputs.items() if x is not None}
        batch, count = inputs["inputs_embeds" if "inputs_embeds" in inputs else "input_ids"].shape[
            :2
        ]
        if seen := ledger.get_seq_length():
            self._reorder(ledger.layers[0].keys[:, 0, 0, 0].long())
        self._reserve(seen + count)
        mask = torch.ones(batch, seen + count, dtype=torch.int64) if mask is None else mask
        inputs["attention_mask"] = torch.nn.functional.pad(mask, (0, self._capacity - seen - count))
        inputs[STATIC_CACHE] = {"length": torch.tensor(seen), "layers": self._layers}
        leaves, structure = pytree.flatten(inputs)
        if any(isinstance(x, FakeTensor) for x in leaves):
            raise InputError("This model's `generate` uses its weights outside `forward`.")
        moved = (copy_of(x, device=self._device) if is_array(x) else x for x in leaves)
        logits, made = self._step(count)(**pytree.unflatten(structure, moved))
        self._layers = self._layers or list(made)
        rows = torch.arange(float(batch)).reshape(-1, 1, 1, 1).expand(-1, 1, seen + count, 1)
        if not seen:
            ledger.update(rows, rows, 0)
        ledger.layers[0].keys = ledger.layers[0].values = rows
        return CausalLMOutputWithPast(logits=to_torch(logits), **{self.keyword: ledger})

    def _reorder(self, rows: Any) -> None:
        if rows.tolist() != list(range(self._layers[0].shape[0])):
            index = copy_of(rows, device=self._device)
            self._layers = [x[index] for x in self._layers]

    def _reserve(self, length: int) -> None:
        """Capacities are powers of two, so that few programs are needed."""
        if length > self._capacity:
            wanted = max(length + (0 if self._layers else self._new_tokens), LEAST_CAPACITY)
            capacity = 1 << (wanted - 1).bit_length()
            if self._limit and length <= self._limit:
                capacity = min(capacity, self._limit)
            more = (0, 0), (0, 0), (0, capacity - self._capacity), (0, 0)
            self._layers, self._capacity = [xp.pad(x, more) for x in self._layers], capacity

    def _step(self, count: int) -> Callable[..., Any]:
        """One program decodes, and one takes prompts of any length."""
        most = self._capacity - 1
        key = most if 1 < count < most else None
        if key not in self._steps:
            length = Dim("length", min=2, max=max(most, 2))
            dynamic = {name: {axis: length} for name, axis in _BY_TOKEN.items()}
            call = functools.partial(_call, self._model)
            self._steps[key] = jit(call, dynamic=dynamic if key else None)
        step: Callable[..., Any] = self._steps[key]
        return step


def _call(model: Any, /, **inputs: Any) -> Any:
    return model(**inputs)
