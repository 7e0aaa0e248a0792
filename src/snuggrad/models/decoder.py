"""What all language models share: attention over a KV cache, the loss, and `generate`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, overload

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.dtypes import DType
from snuggrad.core.errors import ShapeError
from snuggrad.frontend.base.context import require
from snuggrad.frontend.base.sizes import as_size
from snuggrad.models.generation.prompts import Generator, is_list_of_prompts
from snuggrad.models.kv_cache import PAGE, Cache, TokenCache
from snuggrad.models.origin import Origin, precision_of
from snuggrad.models.sampling import Token
from snuggrad.models.tokenizer import Messages, Tokenizer
from snuggrad.nn import functional as F


class Decoder(nn.Module):
    """Calling it on tokens of (..., position) gives logits of (..., position, vocabulary)."""

    PREFIX: ClassVar[str]  # of names in a file, which some files have and some do not
    TABLE: ClassVar[str]  # the name of the tokens' embedding
    offloads = False  # whether it was loaded with `offload`
    longrope_switch: int | None = None  # past this length, all keys of a sequence change
    origin: Origin | None = None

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

    @property
    def precision(self) -> str:
        """A line for people: the dtype, the packed kinds, and what was converted at load."""
        return precision_of(self, self.dtype, self.origin)

    def forward(self, tokens: sg.Tensor) -> sg.Tensor:
        return self.logits(self.hidden(tokens))

    def loss(self, tokens: sg.Tensor, targets: sg.Tensor) -> sg.Tensor:
        """The mean cross-entropy. Each target is the token that follows the one in its place."""
        return F.cross_entropy(self(tokens).reshape(-1, self.vocabulary), targets.reshape(-1))

    def pool_shape(self, pages: int) -> tuple[int, ...]:
        layers, heads, features = self._cached
        return pages, layers, 2, heads, PAGE, features

    def _positions(self, tokens: sg.Tensor, cache: Cache | None) -> sg.Tensor:
        """Each token's place in its sequence. The result broadcasts to the shape of `tokens`."""
        if cache is not None:
            own = cache.positions()  # the last page's padding may pass the context
            return sg.minimum(own, self.context - 1) if self.context % PAGE else own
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

    @overload
    def generate(
        self, prompt: Sequence[Any], max_tokens: int = 64, **sampling: Any
    ) -> list[Any]: ...

    def generate(self, prompt: Any, max_tokens: int = 64, **sampling: Any) -> Any:
        """The continuation of a text, the reply to a list of messages, or the ids that follow ids.

        A list of such prompts runs as a batch, and gives a list. It is greedy unless given a
        `temperature`. It ends after one of `stop_tokens`, before one of the strings in `stop`,
        after `max_tokens`, or when the context is full. Messages may come with `tools` and
        `template_options` for the chat template.
        """
        is_list = is_list_of_prompts(prompt)
        replies = self._own_generator().generate(
            list(prompt) if is_list else [prompt], max_tokens, sampling
        )
        return replies if is_list else replies[0]

    def stream(self, prompt: Any, max_tokens: int = 64, **sampling: Any) -> Iterator[Token]:
        """Like `generate` for one prompt, but it yields each token as soon as it is known."""
        return self._own_generator().stream(prompt, max_tokens, sampling)

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        target: sg.Target | str | os.PathLike[str] | None = None,
        context: int | None = None,
        memory: int | str | None = None,
        tune: float = 0,
    ) -> None:
        """Write it as a C library that generates token ids, for sequences up to `context`."""
        from snuggrad.models.generation.export import export_model

        export_model(self, folder, target, context, memory, tune)

    def _own_generator(self) -> Generator:
        if self._generator is None:
            self._generator = Generator(self)
        return self._generator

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
    keys, values = pairs
    if cache is not None:
        cache.write(layer, sg.stack(pairs) if isinstance(pairs, tuple) else pairs)
        keys, values = cache.read(layer)
    seen = None
    if window or not (cache is None or isinstance(cache, TokenCache)):
        places = sg.arange(keys.shape[-2], device=query.device)
        own = places[:, None] if cache is None else cache.positions()[:, None, :, None]
        seen = (places <= own) & (places > own - window) if window else places <= own
    is_causal = cache is None and seen is None
    mixed = F.scaled_dot_product_attention(
        query, keys, values, seen, dropout, is_causal, scale=scale, enable_gqa=True
    ).swapaxes(-3, -2)
    return mixed.reshape(*mixed.shape[:-2], mixed.shape[-2] * mixed.shape[-1])
