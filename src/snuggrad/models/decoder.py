"""What all language models share: attention over a KV cache, the loss, and `generate`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, overload

import numpy as np

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError, ShapeError
from snuggrad.core.settings import settings
from snuggrad.frontend.base.context import require
from snuggrad.frontend.base.handle import wrap
from snuggrad.frontend.base.operands import allocated
from snuggrad.frontend.base.sizes import as_size
from snuggrad.models.generation import Generator, Sampling, checked_prompt
from snuggrad.models.kv_cache import Cache
from snuggrad.models.tokenizer import Messages, Tokenizer
from snuggrad.nn import functional as F


class Decoder(nn.Module):
    """Calling it on tokens of (..., position) gives logits of (..., position, vocabulary)."""

    PREFIX: ClassVar[str]  # of names in a file, which some files have and some do not
    TABLE: ClassVar[str]  # the name of the tokens' embedding
    offloads = False  # whether it was loaded with `offload`

    def __init__(self, vocabulary: int, context: int, cached: tuple[int, int, int]) -> None:
        """`cached` is the KV cache's number of layers, its KV heads, and the head size."""
        self.vocabulary, self.context, self._cached = vocabulary, context, cached
        self.stop_tokens: tuple[int, ...] = ()
        self.tokenizer: Tokenizer | None = None
        self._generator: Generator | None = None

    def hidden(self, tokens: sg.Tensor, cache: Cache | None = None) -> sg.Tensor:
        """The last layer's output. With a `cache`, the tokens follow those that it holds."""
        raise NotImplementedError

    def logits(self, hidden: sg.Tensor) -> sg.Tensor:
        raise NotImplementedError

    @property
    def _last_norm(self) -> sg.Tensor:
        """A weight that is never quantised, so it tells the device and the activations' dtype."""
        raise NotImplementedError

    @property
    def device(self) -> str:
        return self._last_norm.device

    @property
    def dtype(self) -> DType:
        return self._last_norm.dtype

    def forward(self, tokens: sg.Tensor) -> sg.Tensor:
        return self.logits(self.hidden(tokens))

    def loss(self, tokens: sg.Tensor, targets: sg.Tensor) -> sg.Tensor:
        """The mean cross-entropy. Each target is the token that follows the one in its place."""
        return F.cross_entropy(self(tokens).reshape(-1, self.vocabulary), targets.reshape(-1))

    def new_cache(self, length: int) -> sg.Tensor:
        node, buffer = allocated(self.cache_shape(length), self.dtype, self.device)
        buffer.receive(lambda piece: piece.fill(0))  # a kernel would serve one length only
        return wrap(node)

    def cache_shape(self, length: int) -> tuple[int, ...]:
        layers, heads, features = self._cached
        return layers, 2, heads, length, features

    def _positions(self, tokens: sg.Tensor, cache: Cache | None) -> sg.Tensor:
        """Each token's place in its sequence. The result broadcasts to the shape of `tokens`."""
        if cache is not None:
            return cache.positions(tokens.shape[-1])
        end = tokens.shape[-1]
        require(
            self.context - as_size(end),
            lambda: ShapeError(f"{end} tokens do not fit in the context of {self.context}."),
        )
        return sg.arange(end, device=self.device)

    @overload
    def generate(self, prompt: str | Messages, max_tokens: int = 64, **sampling: Any) -> str: ...

    @overload
    def generate(
        self, prompt: Sequence[int] | sg.Tensor, max_tokens: int = 64, **sampling: Any
    ) -> list[int]: ...

    def generate(self, prompt: Any, max_tokens: int = 64, **sampling: Any) -> Any:
        """The continuation of a text, the reply to a list of messages, or the ids that follow ids.

        It is greedy unless given a `temperature`, with which `top_k`, `top_p` and `seed` apply.
        It ends after one of `stop_tokens`, after `max_tokens`, or when the context is full.
        """
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(x, dict) for x in prompt)
        if not (is_chat or isinstance(prompt, str)):
            return list(self._stream(prompt, max_tokens, Sampling(**sampling)))
        if self.tokenizer is None:
            raise InputError("Only a model from `load` has a tokenizer. Give token ids instead.")
        ids = self.tokenizer.encode_chat(prompt) if is_chat else self.tokenizer.encode(prompt)
        new = self._stream(ids, max_tokens, Sampling(**sampling))
        said = [token for token in new if token not in self.stop_tokens]
        return self.tokenizer.decode(said, after=() if is_chat else ids)

    def _stream(self, prompt: Any, max_tokens: int, sampling: Sampling) -> Iterator[int]:
        """Each new token as soon as it is known. Dropout is off meanwhile."""
        ids = checked_prompt(prompt, self.vocabulary, self.context)
        if not isinstance(max_tokens, int | np.integer) or max_tokens < 0:
            raise InputError(f"max_tokens must be a count, not {max_tokens!r}.")
        length = min(len(ids) + int(max_tokens), self.context)
        if self._generator is None or self._generator.context < length:
            self._generator = Generator(self, settings().tune, length)
        training = [module for module in self.modules() if module.training]
        self.eval()
        try:
            for token in self._generator.generate(ids, max_tokens, sampling):
                yield token
                if token in self.stop_tokens:
                    return
        finally:
            for module in training:
                module.training = True

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own programs."""
        return vars(self) | {"_generator": None}


def attend(
    query: sg.Tensor,
    pairs: sg.Tensor | tuple[sg.Tensor, sg.Tensor],
    cache: Cache | None,
    layer: int,
    *,
    scale: float | None = None,
    dropout: float = 0,
    window: int | None = None,
) -> sg.Tensor:
    """Causal attention, from (..., head, position, feature) to (..., position, all features).

    `pairs` are the keys and the values, which go into the `cache`. With a `window`, a
    query sees that many keys, its own included.
    """
    count, (keys, values) = query.shape[-2], pairs
    if cache is not None:
        keys, values = cache.extended(layer, sg.stack(pairs) if isinstance(pairs, tuple) else pairs)
    seen = None
    if window or (cache is not None and not (isinstance(count, int) and count == 1)):
        places = sg.arange(keys.shape[-2], device=query.device)
        own = places[keys.shape[-2] - count :, None]
        seen = (places <= own) & (places > own - window) if window else places <= own
    is_causal = cache is None and seen is None
    mixed = F.scaled_dot_product_attention(
        query, keys, values, seen, dropout, is_causal, scale=scale, enable_gqa=True
    ).swapaxes(-3, -2)
    return mixed.reshape(*mixed.shape[:-2], mixed.shape[-2] * mixed.shape[-1])
